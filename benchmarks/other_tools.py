"""What jaxmem, print_saved_residuals and jax.experimental.roofline each say, over XLA's figure."""

import contextlib
import io
import math
import re
import statistics

import jax
from common import MIB, compile_gradient, peak_bytes, workloads
from jax.ad_checkpoint import print_saved_residuals
from jax.experimental import roofline

import jaxmem


def by_jaxmem(fn, args):
    return jaxmem.inspect(fn, args, confirm=False).peak_bytes


def by_saved_residuals(fn, args):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        print_saved_residuals(lambda first: fn(first, *args[1:]), args[0])
    arrays = re.findall(r"^[a-z]+(\d*)\[([\d,]*)\]", printed.getvalue(), re.MULTILINE)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, shape.split(","))))
        for bits, shape in arrays
    )


def by_roofline(fn, args):
    return roofline.roofline(jax.value_and_grad(fn))(*args)[1].peak_hbm_bytes


TOOLS = {"jaxmem": by_jaxmem, "print_saved_residuals": by_saved_residuals, "roofline": by_roofline}

if __name__ == "__main__":
    ratios = {tool: [] for tool in TOOLS}
    for module in workloads():
        fn, args = module.build()
        xla = peak_bytes(compile_gradient(fn, args))
        print(f"{module.__name__:30} XLA {xla / MIB:5.0f} MiB", end="")
        for tool, figure in TOOLS.items():
            try:
                ratios[tool].append(figure(fn, args) / xla)
                print(f"  {tool} {ratios[tool][-1]:.2f}x", end="")
            except Exception as error:
                print(f"  {tool} {type(error).__name__}", end="")
        print(flush=True)
    for tool, own in ratios.items():
        error = statistics.median(abs(ratio - 1) for ratio in own) if own else math.nan
        print(
            f"jax {jax.__version__}, {tool}: {len(own)} answers, median error {error:.0%}, from "
            f"{min(own, default=math.nan):.2f}x to {max(own, default=math.nan):.2f}x"
        )
