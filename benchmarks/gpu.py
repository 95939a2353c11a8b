"""Reports and shrunk programs against the peak bytes that a GPU's allocator really reaches.

If the card is one that can be named, its figure is also compiled as it would be without the card.
"""

import sys

import jax
import numpy as np
from common import MIB, WORKLOADS, compile_gradient, in_fresh_process, load, timed
from jax.flatten_util import ravel_pytree

import jaxmem
from jaxmem._src.cost.cards import CARDS


def platform():
    return jax.default_backend(), jax.devices()[0].device_kind


def figures(path, name=None):
    """The estimate, and XLA's figure. With a name, the card is not used."""
    if name:
        jax.config.update("jax_platforms", "cpu")
    report = jaxmem.inspect(*load(path).build(), device=name, confirm=True)
    estimate, xla = report.peak_bytes / MIB, report.confirmed.peak_bytes / MIB
    return f"{estimate:.0f} MiB estimated, {xla:.0f} by XLA"


def measure(path, is_shrunk):
    """The allocator's peak cannot be reset, so each figure takes a process."""
    module = load(path)
    fn, args = module.build()
    limit = module.BUDGET_MIB * MIB
    gradient = compile_gradient(jaxmem.shrink(fn, limit) if is_shrunk else fn, args)
    device = jax.local_devices()[0]
    before = device.memory_stats()["peak_bytes_in_use"]
    grads = timed(gradient, *args)[0][1]
    peak = device.memory_stats()["peak_bytes_in_use"]
    # Tuning kernels while compiling can take more than the run, and then hides its peak.
    figure = f"{'' if peak > before else 'at most '}{peak / MIB:.0f} MiB"
    return limit, figure, timed(gradient, *args)[1], np.asarray(ravel_pytree(grads)[0])


if __name__ == "__main__":
    backend, kind = in_fresh_process(platform)
    if backend != "gpu":
        sys.exit("This benchmark needs a GPU.")
    for path in sorted(WORKLOADS.rglob("*.py")):
        _, plain, seconds, want = in_fresh_process(measure, path, False)
        print(f"{path.stem:30} {in_fresh_process(figures, path)}, real {plain}", end="; ")
        for name in (name for name, card in CARDS.items() if card.kind == kind):
            print(f"as {name}, {in_fresh_process(figures, path, name)}", end="; ")
        try:
            budget, small, own_seconds, got = in_fresh_process(measure, path, True)
        except jaxmem.BudgetError as error:
            print(f"refused: the least is {error.smallest_bytes / MIB:.0f} MiB")
            continue
        print(
            f"shrunk for {budget / MIB:.0f} MiB, real {small}, time {own_seconds / seconds:.2f}x, "
            f"error {np.linalg.norm(got - want) / np.linalg.norm(want):.0e}"
        )
