"""Each whole program under its budget, beside the program as written."""

import statistics
from pathlib import Path

import jax
import numpy as np
from common import MIB, best_seconds, load, peak_bytes
from jax.flatten_util import ravel_pytree

import jaxmem

if __name__ == "__main__":
    ratios = []
    for module in map(load, sorted(Path(__file__).parent.glob("whole_programs/*.py"))):
        fn, args = module.build()
        shrunk = jaxmem.shrink(fn, module.BUDGET_MIB * MIB, grad=False)
        small, plain = (jax.jit(each).lower(*args).compile() for each in (shrunk, fn))
        ours, theirs = best_seconds([small, plain], args)
        got, want = (ravel_pytree(each(*args))[0] for each in (small, plain))
        ratios.append(ours / theirs)
        print(
            f"{module.__name__:30} {peak_bytes(plain) / MIB:5.0f} -> "
            f"{peak_bytes(small) / MIB:5.1f} MiB of {module.BUDGET_MIB:3}  time {ratios[-1]:.2f}x  "
            f"error {np.linalg.norm(got - want) / np.linalg.norm(want):.0e}"
        )
    print(f"jax {jax.__version__}: mean time {statistics.geometric_mean(ratios):.2f}x")
