"""The estimate for a card against XLA's compile for it. It needs the extra `cuda`, and no GPU.

    python benchmarks/cards.py [CARD]

The GPU's rules were fitted to the first three groups on the A100. The libraries were held out.
"""

import os
import statistics
import sys
from pathlib import Path

os.environ |= {"JAX_PLATFORMS": "cpu", "KERAS_BACKEND": "jax"}

from common import MIB, load, workloads
from programs import PROGRAMS

import jaxmem

HERE = Path(__file__).parent


def compare(title, programs, card, grad=True):
    ratios = []
    for name, (fn, args) in programs:
        as_written = jaxmem.shrink(fn, 10**100, grad=grad, remedies=[], device=card)
        plan = as_written.plan(*args)
        assert plan.confirmed, plan
        report = jaxmem.inspect(fn, args, grad=grad, budget=10**100, confirm=False, device=card)
        ratios.append(report.peak_bytes / plan.peak_bytes)
        print(
            f"{name:36} XLA {plan.peak_bytes / MIB:7.1f} MiB  estimate {ratios[-1]:.2f}x",
            flush=True,
        )
    within = sum(0.5 <= ratio <= 2 for ratio in ratios)
    print(
        f"{title}: median error {statistics.median(abs(ratio - 1) for ratio in ratios):.1%}, from "
        f"{min(ratios):.2f}x to {max(ratios):.2f}x; {within} of {len(ratios)} within 2x\n"
    )


def built(folder, *options):
    return (
        (path.stem, load(path).build(*options)) for path in sorted((HERE / folder).glob("*.py"))
    )


if __name__ == "__main__":
    (card,) = sys.argv[1:] or ["a100-40gb"]
    compare("workloads", ((module.__name__, module.build()) for module in workloads()), card)
    compare("small programs", PROGRAMS.items(), card)
    compare("whole programs", built("whole_programs"), card, grad=False)
    compare("libraries", built("libraries", True), card)
