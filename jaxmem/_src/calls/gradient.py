"""The gradient of a program, as a program."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxmem._src import compat
from jaxmem._src.calls import arguments
from jaxmem._src.calls.tracing import Program
from jaxmem._src.errors import UsageError
from jaxmem._src.jaxprs import avals, walk
from jaxmem._src.jaxprs.evaluate import FlatFunction, retrace

# Such a function can be differentiated, but not from its jaxpr: the rule holds a stale tracer.
LEAKY_RULE = (
    "a custom derivative rule in it closes over one of its arguments, or over a value computed "
    "from one; pass that value to the rule's function as an argument"
)


@dataclasses.dataclass(frozen=True)
class Objective:
    """A program, and what in it is differentiated with respect to what."""

    program: Program
    parameters: tuple[int, ...]  # indices of the program's inputs
    values: int = 1  # how many of its outputs come before the auxiliary data
    batch: int = 1  # how many sets of parameters a `vmap` around the gradient takes at once

    @classmethod
    def of(
        cls, call: arguments.Call, program: Program, argnums: arguments.Argnums, has_aux: bool
    ) -> "Objective":
        _check_outputs(program, has_aux)
        return cls(program, find_parameters(call, argnums))

    @property
    def parameter_count(self) -> int:
        inputs = self.program.input_avals
        return sum(avals.real_numbers(inputs[i]) for i in self.parameters)

    def value_and_grad(self, fn: FlatFunction) -> FlatFunction:
        """The outputs of `fn`, a form of the program, and the gradients of the first one's sum."""

        def gradient(*inputs: Any) -> list[Any]:
            def loss(*parameters: Any) -> tuple[Any, list[Any]]:
                value, *aux = restricted(fn, inputs, self.parameters)(*parameters)
                return (jnp.sum(value) if jnp.ndim(value) else value), aux

            argnums = range(len(self.parameters))
            differentiate = jax.value_and_grad(loss, tuple(argnums), has_aux=True)
            (value, aux), grads = differentiate(*(inputs[i] for i in self.parameters))
            return [value, *aux, *grads]

        return gradient

    def trace_gradient(self, fn: FlatFunction) -> compat.Jaxpr:
        gradient, inputs = self.value_and_grad(fn), self.program.input_avals
        if self.batch > 1:
            axes = tuple(0 if i in self.parameters else None for i in range(len(inputs)))
            gradient = jax.vmap(gradient, axes)
            for i in self.parameters:
                inputs[i] = jax.ShapeDtypeStruct((self.batch, *inputs[i].shape), inputs[i].dtype)
        return retrace(gradient, inputs)

    def trace_pushforward(self, fn: FlatFunction) -> compat.Jaxpr:
        """All that forward mode does to a form of the program, whether it is needed or not."""

        def push(*inputs: Any) -> list[Any]:
            point = [inputs[i] for i in self.parameters]
            return jax.jvp(restricted(fn, inputs, self.parameters), point, point)[0]

        return retrace(push, self.program.input_avals)

    def irreversible_loops(self) -> list[walk.Located]:
        """The loops of unknown length that the gradient has to pass through."""
        linear_parts = []

        def linearize(*inputs: Any) -> list[Any]:
            point = [inputs[i] for i in self.parameters]
            value = restricted(lambda *xs: self.program(*xs)[:1], inputs, self.parameters)
            linear_parts.append(retrace(jax.linearize(value, *point)[1], point))
            return []

        retrace(linearize, self.program.input_avals)
        return walk.find(compat.without_dead_code(linear_parts[0]), "while")


def restricted(
    fn: Callable[..., Any], inputs: Sequence[Any], indices: Sequence[int]
) -> Callable[..., Any]:
    """`fn` as a function of its inputs at `indices`, with the others fixed."""

    def of_some(*chosen: Any) -> Any:
        replaced = dict(zip(indices, chosen, strict=True))
        return fn(*(replaced.get(i, value) for i, value in enumerate(inputs)))

    return of_some


def find_parameters(call: arguments.Call, argnums: arguments.Argnums) -> tuple[int, ...]:
    found = tuple(
        i for i in call.arrays_of(argnums) if avals.is_inexact(jax.typeof(call.arrays[i]))
    )
    if not found:
        raise UsageError(
            f"There is nothing to differentiate: argument {argnums} of "
            f"{call.name} holds no floats. Pass floats (1.0, not 1), or name "
            "another argument with argnums."
        )
    return found


def value_avals(program: Program, has_aux: bool) -> list[compat.Aval]:
    """The arrays that the program returns, less its auxiliary data."""
    if not has_aux:
        return program.result_avals
    parts, kind = program.outputs.children, program.outputs.kind
    if len(parts) != 2 or kind is None or not issubclass(kind, tuple | list):
        raise UsageError(f"With has_aux=True, {program.name} must return a pair: (value, aux).")
    return program.output_avals[: parts[0].size]


def _check_outputs(program: Program, has_aux: bool) -> None:
    values = value_avals(program, has_aux)
    if len(values) > 1:
        raise UsageError(
            f"A gradient needs one value, but {program.name} returns {len(values)} arrays. "
            "If it returns (value, aux), pass has_aux=True. To inspect it without a gradient, "
            "pass grad=False."
        )
    if not values or not jax.dtypes.issubdtype(values[0].dtype, jnp.floating):
        returned = avals.describe(values[0]) if values else "no array"
        raise UsageError(
            f"A gradient needs real floats, but {program.name} returns {returned}. "
            "To inspect it without a gradient, pass grad=False."
        )
