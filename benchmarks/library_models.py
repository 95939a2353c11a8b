"""`shrink` on real libraries' models, beside the best rewrite by hand.

The budget is 1.25 times the bytes of that rewrite. Full sizes are only compiled, and smaller ones
are timed. Each module has build(is_full, by_hand) -> (loss, args).
"""

import os
import statistics
import sys
from pathlib import Path

import jax
import numpy as np
from common import MIB, best_seconds, compile_gradient, in_fresh_process, load, peak_bytes, timed
from jax.flatten_util import ravel_pytree

import jaxmem

os.environ["KERAS_BACKEND"] = "jax"
OVER_THE_HAND = 1.25


def at_full_size(path):
    module = load(path)
    by_hand, (loss, args) = (
        peak_bytes(compile_gradient(*module.build(True, True))),
        module.build(True),
    )
    jax.clear_caches()
    plain, compiling = timed(compile_gradient, loss, args)
    jax.clear_caches()
    plan, planning = timed(jaxmem.shrink(loss, int(OVER_THE_HAND * by_hand)).plan, *args)
    estimate = jaxmem.inspect(loss, args, budget=10**100).peak_bytes / peak_bytes(plain)
    print(
        f"{path.stem:14} plain {peak_bytes(plain) / MIB:6.0f} MiB, estimate {estimate:.2f}x  "
        f"by hand {by_hand / MIB:5.0f}  shrunk {plan.peak_bytes / MIB:5.0f}  "
        f"plan {planning:.0f} s, {planning / compiling:.1f}x",
        flush=True,
    )
    return planning / compiling


def time_over_the_hand(path):
    module = load(path)
    (hand_loss, hand_args), (loss, args) = module.build(False, True), module.build(False)
    by_hand = compile_gradient(hand_loss, hand_args)
    small = jaxmem.shrink(loss, int(OVER_THE_HAND * peak_bytes(by_hand)))
    ours = compile_gradient(small, args)
    seconds = best_seconds([lambda: ours(*args), lambda: by_hand(*hand_args)], (), rounds=5)
    got, want = (ravel_pytree(fn(*args)[1])[0] for fn in (ours, compile_gradient(loss, args)))
    print(
        f"{path.stem:14} by hand {peak_bytes(by_hand) / MIB:4.0f} MiB, {seconds[1]:.2f} s  "
        f"shrunk {peak_bytes(ours) / MIB:4.0f} MiB, {seconds[0] / seconds[1]:.2f}x  "
        f"error {np.linalg.norm(got - want) / np.linalg.norm(want):.0e}  "
        f"{'; '.join(small.plan(*args).changes)[:150]}",
        flush=True,
    )
    return seconds[0] / seconds[1]


if __name__ == "__main__":
    paths = [*map(Path, sys.argv[1:])] or sorted(Path(__file__).parent.glob("libraries/*.py"))
    for measure in time_over_the_hand, at_full_size:
        mean = statistics.geometric_mean(in_fresh_process(measure, path) for path in paths)
        print(f"jax {jax.__version__}: mean {mean:.2f}x\n")
