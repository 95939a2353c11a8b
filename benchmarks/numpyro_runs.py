"""The total that `jaxmem.numpyro.inspect` gives, against the peak of the real run."""

import resource
from collections.abc import Iterator

import jax
import numpyro
import psutil
from numpyro.infer import SVI

import jaxmem
from benchmarks.measuring import MIB, in_fresh_process, peak_resident_mib
from benchmarks.subjects.numpyro_runs import RUNS
from benchmarks.tables import RATIO, TEXT, WHOLE, Row, benchmark


@benchmark({"Run": TEXT, "Measured": WHOLE, "Predicted over measured": RATIO})
def numpyro_runs() -> Iterator[Row]:
    return (in_fresh_process(measure, name) for name in RUNS)


def measure(name: str) -> Row:
    numpyro.set_host_device_count(2)
    subject, args = RUNS[name]()
    predicted = jaxmem.numpyro.inspect(subject, args, confirm=False).peak_bytes / MIB
    before = psutil.Process().memory_info().rss / MIB
    if isinstance(subject, SVI):
        jax.block_until_ready(subject.run(jax.random.key(0), 3, *args, progress_bar=False))
    else:
        subject.run(jax.random.key(0), *args)
        jax.block_until_ready(subject.get_samples())
    rise = peak_resident_mib(resource.getrusage(resource.RUSAGE_SELF)) - before
    return name, rise, predicted / rise
