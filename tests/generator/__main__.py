"""Check generated programs against plain JAX: `python -m tests.generator --seed 0 --count 100`."""

import argparse
import collections
import functools
import gc
import itertools
import os
import sys
import time
from pathlib import Path

_QUICK = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.generator", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument(
        "--count", type=int, default=100, help="programs, not counting skipped ones"
    )
    parser.add_argument("--only", default="", help="draw the rewrites whose name holds this text")
    parser.add_argument("--meshes", action="store_true", help="draw programs on four devices")
    parser.add_argument("--advice", action="store_true", help="check reports, and not results")
    parser.add_argument("--optimise", action="store_true", help="at XLA's default level: slower")
    parser.add_argument("--whole", action="store_true", help="do not make failing programs small")
    parser.add_argument("--verbose", action="store_true", help="print a line for each program")
    return parser.parse_args()


def main():
    options = parse()
    os.environ["JAXMEM_STRICT"] = "1"
    level = "" if options.optimise else _QUICK
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count=4 {level}"
    sys.path.insert(0, str(Path(__file__).parents[1]))
    gc.set_threshold(100_000, 50, 100)  # each full collection walks all of JAX's caches
    import jax

    from generator import advice, checking, drawing, on_meshes

    draw, check = functools.partial(drawing.draw, only=options.only), checking.check
    if kind := on_meshes if options.meshes else options.advice and advice:
        draw, check = kind.draw, kind.check
    tally = collections.Counter()
    for seed in itertools.count(options.seed):
        case, started = draw(seed), time.perf_counter()
        outcome = check(case)
        tally[outcome.kind] += 1
        if options.verbose or outcome.is_finding:
            seconds = time.perf_counter() - started
            print(f"seed {seed} ({seconds:.1f} s): {outcome.kind} {outcome.detail}", flush=True)
        if outcome.is_finding and not options.whole:
            case, outcome = checking.smallest(case, outcome, check)
            print(f"\n{case.script()}\n# {outcome.kind}: {outcome.detail}\n", flush=True)
        if tally.total() - tally["skipped"] >= options.count:
            break
        if tally.total() % 50 == 0:
            jax.clear_caches()  # each compiled program holds memory maps, of which there are few
    counts = ", ".join(f"{count} {kind}" for kind, count in tally.most_common())
    print(f"JAX {jax.__version__}, seeds {options.seed} to {seed}: {counts}")
    return int(tally.total() > tally["agrees"] + tally["skipped"])


if __name__ == "__main__":
    sys.exit(main())
