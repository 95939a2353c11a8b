"""Each workload under its budget, beside plain jax.grad."""

import statistics

import jax
import numpy as np
from common import MIB, best_seconds, compile_gradient, peak_bytes, workloads
from jax.flatten_util import ravel_pytree

import jaxmem

if __name__ == "__main__":
    ratios = []
    for module in workloads():
        fn, args = module.build()
        try:
            small = compile_gradient(jaxmem.shrink(fn, module.BUDGET_MIB * MIB), args)
        except jaxmem.BudgetError as error:
            print(
                f"{module.__name__:30} refused: the least is {error.smallest_bytes / MIB:.0f} MiB"
            )
            continue
        plain = compile_gradient(fn, args)
        ours, theirs = best_seconds([small, plain], args)
        got, want = (ravel_pytree(gradient(*args)[1])[0] for gradient in (small, plain))
        ratios.append(ours / theirs)
        print(
            f"{module.__name__:30} {peak_bytes(plain) / MIB:5.0f} -> "
            f"{peak_bytes(small) / MIB:5.1f} MiB of {module.BUDGET_MIB:3}  time {ratios[-1]:.2f}x  "
            f"error {np.linalg.norm(got - want) / np.linalg.norm(want):.0e}"
        )
    print(f"jax {jax.__version__}: mean time {statistics.geometric_mean(ratios):.2f}x")
