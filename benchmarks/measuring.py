"""Load the programs, and measure their time and memory."""

import importlib
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

MIB = 2**20
SUBJECTS = Path(__file__).parent / "subjects"
Function = Callable[..., Any]


def paths(folder: str) -> list[Path]:
    return sorted((SUBJECTS / folder).rglob("*.py"))


def load(path: Path) -> ModuleType:
    parts = path.relative_to(SUBJECTS).with_suffix("").parts
    return importlib.import_module(".".join(["benchmarks.subjects", *parts]))


def timed(action: Function, *args: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    result = jax.block_until_ready(action(*args))
    return result, time.perf_counter() - start


def best_seconds(functions: Sequence[Function], args: Any, rounds: int = 3) -> list[float]:
    """The best time of each. They take turns, so that a busy moment hits them all."""
    runs = [[timed(function, *args)[1] for function in functions] for _ in range(rounds)]
    return [min(column) for column in zip(*runs, strict=True)]


def compile_call(fn: Function, args: Any) -> Any:
    return jax.jit(fn).lower(*args).compile()


def compile_gradient(fn: Function, args: Any) -> Any:
    return compile_call(jax.value_and_grad(fn), args)


def peak_mib(compiled: Any) -> float:
    memory = compiled.memory_analysis()
    inputs = memory.argument_size_in_bytes - memory.alias_size_in_bytes
    return (inputs + memory.output_size_in_bytes + memory.temp_size_in_bytes) / MIB


def relative_error(got: Any, want: Any) -> float:
    got, want = (ravel_pytree(tree)[0] for tree in (got, want))
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def in_fresh_process(action: Function, *args: Any) -> Any:
    """A process never gives all its memory back, so each peak needs one of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(action, *args).result()


def peak_resident_mib(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss / (MIB if sys.platform == "darwin" else 1024)
