"""What is done to a program before it runs: nothing, or one kind of derivative."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxmem._src import compat
from jaxmem._src.calls import arguments
from jaxmem._src.calls.tracing import Program
from jaxmem._src.compat import Array, Arrays, Aval, FlatFunction, Indices, Jaxpr
from jaxmem._src.errors import UsageError
from jaxmem._src.jaxprs import avals, walk
from jaxmem._src.jaxprs.evaluate import restricted, retrace
from jaxmem._src.jaxprs.rules import vjp_of_floats

# The reason that we give if JAX can differentiate a function but not its jaxpr, because a custom
# rule in the jaxpr holds a stale tracer.
LEAKY_RULE = (
    "a custom derivative rule in it closes over one of its arguments, or over a value computed "
    "from one; pass that value to the rule's function as an argument"
)


@dataclasses.dataclass(frozen=True)
class Transform:
    """The identity: the program is run as it is. Subclasses differentiate it.

    Attributes:
      parameters: the inputs that are differentiated.
      values: how many outputs come before the auxiliary data.
      batch: how many sets of parameters a `vmap` around the derivative takes at once.
    """

    parameters: Indices = ()
    values: int = 1
    batch: int = 1

    def __call__(self, fn: FlatFunction, *inputs: Array) -> Arrays:
        return fn(*inputs)

    def trace(self, fn: FlatFunction, program: Program) -> Jaxpr:
        """Returns the jaxpr of `fn` under this transform. `fn` is the program or its rewrite."""
        if fn is program and not self.parameters:
            return program.jaxpr
        transformed, inputs = functools.partial(self, fn), program.input_avals
        if self.batch > 1:
            axes = tuple(0 if i in self.parameters else None for i in range(len(inputs)))
            transformed = jax.vmap(transformed, axes)
            for i in self.parameters:
                inputs[i] = jax.ShapeDtypeStruct((self.batch, *inputs[i].shape), inputs[i].dtype)
        return retrace(transformed, inputs)

    def parameter_count(self, program: Program) -> int:
        inputs = program.input_avals
        return sum(avals.real_numbers(inputs[i]) for i in self.parameters)

    def irreversible_loops(self, program: Program) -> list[walk.Located]:
        """The loops of unknown length that the first output's gradient has to pass through."""
        linear_parts = []

        def linearize(*inputs: Array) -> list[Array]:
            point = [inputs[i] for i in self.parameters]
            value = restricted(lambda *xs: program(*xs)[:1], inputs, self.parameters)
            linear_parts.append(retrace(jax.linearize(value, *point)[1], point))
            return []

        retrace(linearize, program.input_avals)
        return walk.find(compat.without_dead_code(linear_parts[0]), "while")


class ValueAndGrad(Transform):
    """Computes the outputs, and the gradient of the sum of the first output."""

    @classmethod
    def of(
        cls,
        call: arguments.Call,
        program: Program,
        argnums: arguments.Argnums,
        has_aux: bool,
        batch: int = 1,
    ) -> "ValueAndGrad":
        _check_outputs(program, has_aux)
        return cls(find_parameters(call, argnums), batch=batch)

    def __call__(self, fn: FlatFunction, *inputs: Array) -> Arrays:
        def loss(parameters: list[Array]) -> tuple[Array, list[Array]]:
            value, *aux = restricted(fn, inputs, self.parameters)(*parameters)
            return (jnp.sum(value) if jnp.ndim(value) else value), aux

        point = [inputs[i] for i in self.parameters]
        (value, aux), grads = jax.value_and_grad(loss, has_aux=True)(point)
        return [value, *aux, *grads]


class Vjp(Transform):
    """Computes the outputs and pulls back a cotangent for each, as part of a larger gradient."""

    def __call__(self, fn: FlatFunction, *inputs: Array) -> Arrays:
        outputs, pullback = vjp_of_floats(fn, inputs, self.parameters)
        # The results stand in for their cotangents, which have their size.
        return [*outputs, *pullback([2 * x for x in outputs if avals.is_inexact(x)])]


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


def value_avals(program: Program, has_aux: bool) -> list[Aval]:
    """Returns the types of the program's results, without its auxiliary data."""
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
            "If it returns (value, aux), pass has_aux=True. If no gradient is taken, "
            "pass grad=False."
        )
    if not values or not jax.dtypes.issubdtype(values[0].dtype, jnp.floating):
        returned = avals.describe(values[0]) if values else "no array"
        raise UsageError(
            f"A gradient needs real floats, but {program.name} returns {returned}. "
            "If no gradient is taken, pass grad=False."
        )
