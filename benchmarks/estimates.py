"""How close inspect's temporaries are to XLA's, and its time beside compiling the gradient."""

import functools
import statistics

import jax
from common import MIB, compile_gradient, timed, workloads
from programs import PROGRAMS

import jaxmem


def compare(title, programs):
    ratios, times = [], []
    for name, (fn, args) in programs:
        jax.clear_caches()
        report, inspecting = timed(functools.partial(jaxmem.inspect, confirm=False), fn, args)
        jax.clear_caches()
        compiled, compiling = timed(compile_gradient, fn, args)
        xla = compiled.memory_analysis().temp_size_in_bytes
        ratios.append(report.temp_bytes / xla)
        times.append(inspecting / compiling)
        print(
            f"{name:36} XLA {xla / MIB:5.0f} MiB  estimate {ratios[-1]:.2f}x  time {times[-1]:.2f}x"
        )
    print(
        f"{title}, jax {jax.__version__}: median error "
        f"{statistics.median(abs(ratio - 1) for ratio in ratios):.1%}, from {min(ratios):.2f}x to "
        f"{max(ratios):.2f}x; mean time {statistics.geometric_mean(times):.2f}x\n"
    )


if __name__ == "__main__":
    compare("workloads", ((module.__name__, module.build()) for module in workloads()))
    compare("programs", PROGRAMS.items())
