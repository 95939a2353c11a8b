"""XLA's own figure for a program, from compiling it without running it."""

import dataclasses
from collections.abc import Sequence

import jax

from jaxmem._src import compat
from jaxmem._src.errors import JaxmemError
from jaxmem._src.program import walk
from jaxmem._src.program.evaluate import evaluate, input_avals


@dataclasses.dataclass(frozen=True)
class Confirmed:
    peak_bytes: int
    temp_bytes: int


def can_compile(jaxpr: compat.Jaxpr) -> bool:
    """Whether the jaxpr stands alone, apart from any transformation that is under way."""
    return not walk.holds_tracers(jaxpr) and not compat.uses_outer_axis(jaxpr)


def confirm(jaxpr: compat.Jaxpr, constant_bytes: int, donated: Sequence[int] = ()) -> Confirmed:
    jitted = jax.jit(lambda *inputs: evaluate(jaxpr, *inputs), donate_argnums=tuple(donated))
    try:
        with jax.disable_jit(False):
            memory = jitted.lower(*input_avals(jaxpr)).compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        raise JaxmemError(f"XLA cannot compile this program: {error}") from error
    if memory is None:
        raise JaxmemError(
            f"The {jax.default_backend()} backend does not report a program's memory."
        )
    peak = (
        memory.temp_size_in_bytes
        + memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        - memory.alias_size_in_bytes
        + (0 if compat.xla_counts_constants() else constant_bytes)
    )
    return Confirmed(peak, memory.temp_size_in_bytes)
