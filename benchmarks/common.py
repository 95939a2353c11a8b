"""What the benchmarks share."""

import importlib.util
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import psutil

MIB = 2**20
WORKLOADS = Path(__file__).parent / "workloads"


def workloads(folder=""):
    """Each module has build(scale) -> (fn, args), BUDGET_MIB, and a line marked "# culprit"."""
    for path in sorted((WORKLOADS / folder).rglob("*.py")):
        yield load(path)


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def timed(action, *args):
    start = time.perf_counter()
    result = jax.block_until_ready(action(*args))
    return result, time.perf_counter() - start


def compile_gradient(fn, args):
    return jax.jit(jax.value_and_grad(fn)).lower(*args).compile()


def peak_bytes(compiled):
    memory = compiled.memory_analysis()
    inputs = memory.argument_size_in_bytes - memory.alias_size_in_bytes
    return inputs + memory.output_size_in_bytes + memory.temp_size_in_bytes


def best_seconds(functions, args, rounds=3):
    """The best time of each. They take turns, so that a busy moment hits them all."""
    runs = [[timed(function, *args)[1] for function in functions] for _ in range(rounds)]
    return [min(column) for column in zip(*runs, strict=True)]


def in_fresh_process(action, *args):
    """A process never gives all its memory back, so each peak needs one of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(action, *args).result()


def rss():
    return psutil.Process().memory_info().rss


def peak_rss():
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
