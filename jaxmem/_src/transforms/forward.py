"""A function whose gradient is computed forwards, so that nothing is kept for a backward pass.

The function gets a `custom_jvp` rule that pushes a few unit tangents through it at a time, which
gives its whole Jacobian, and multiplies the incoming tangent by that. Reverse mode then has only
that product to transpose.
"""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxmem._src import compat
from jaxmem._src.errors import JaxmemError, UsageError
from jaxmem._src.program import arguments, avals, effects, gradient, source, walk, wrapping
from jaxmem._src.program.evaluate import FlatFunction
from jaxmem._src.program.gradient import Objective, restricted
from jaxmem._src.program.tracing import Program
from jaxmem._src.transforms.custom import custom_jvp
from jaxmem._src.transforms.linear import moving_among
from jaxmem._src.transforms.opaque import call_opaquely
from jaxmem._src.transforms.singularities import GuardSingularities

P = ParamSpec("P")
R = TypeVar("R")

DEFAULT_CHUNK = 32
_MOST_UNPLANNED_DIRECTIONS = 128


def forward_mode(
    fn: Callable[P, R],
    *,
    argnums: arguments.Argnums = 0,
    has_aux: bool = False,
    chunk: int | None = None,
) -> Callable[P, R]:
    """`fn`, with a gradient that is computed forwards and so keeps no step of any loop.

    The gradient takes about `chunk + 1` times the memory of the value, and time in proportion to
    the number of parameters. It also passes through `while_loop`, which reverse mode cannot.

    >>> def loss(rate):
    ...     return jax.lax.fori_loop(0, 10_000, lambda i, x: x - rate * x, 1.0)
    >>> print(f"{jax.grad(forward_mode(loss))(1e-4):.0f}")
    -3679

    Args:
      fn: a function that `jax.jit` could trace. As there, it is traced once for each shape of
        its arguments.
      argnums: the arguments that hold the parameters.
      has_aux: whether `fn` returns `(value, aux)`. No Jacobian is computed for `aux`.
      chunk: how many parameters to differentiate in one pass. The default is 32.

    Raises:
      JaxmemError: on a call, if `fn` has side effects, a collective over an outer axis, or a
        `custom_vjp` that its gradient passes through.
    """
    arguments.check_callable(fn, "forward_mode")
    arguments.as_positions(argnums)
    if chunk is not None and (not arguments.is_count(chunk) or chunk < 1):
        raise UsageError(f"chunk is a number of parameters, 1 or more, not {chunk!r}.")

    def prepare(call: arguments.Call, program: Program) -> Callable[[arguments.Call], Any]:
        values = len(gradient.value_avals(program, has_aux))
        objective = Objective(program, gradient.find_parameters(call, argnums), values)
        if reason := obstacle(objective) or _leak(objective):
            raise JaxmemError(f"Forward mode cannot differentiate {program.name}: {reason}.")
        return wrapping.replacement(program, forwards(objective, chunk or DEFAULT_CHUNK))

    prepared = wrapping.PerSignature(prepare)

    @wrapping.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        call = arguments.Call.of(fn, args, kwargs)
        return prepared(call)(call)

    return wrapper


def obstacle(objective: Objective) -> str | None:
    """Why forward mode cannot stand in for reverse mode here, or None if it can."""
    program = objective.program
    if effect := effects.describe_first(program.jaxpr, program.user):
        return f"{effect} would be repeated in each pass"
    outer = compat.outer_axes()
    if not outer and not walk.find(program.jaxpr, "custom_vjp_call"):
        return None
    guarded = GuardSingularities().function(program.jaxpr)
    for found in walk.equations(objective.trace_pushforward(guarded)):
        name = found.eqn.primitive.name
        if name == "custom_lin":
            return f"the custom_vjp at {_place(found, program)} has a rule for reverse mode only"
        # A unit tangent goes into every lane at once, so each would get the others' derivatives.
        if outer and outer & compat.axes_crossed(found.eqn):
            return f"the {name} at {_place(found, program)} mixes the lanes of an outer axis"
    return None


def _place(found: walk.Located, program: Program) -> str:
    return source.place(program.user.stack(*found.tracebacks()))


def _leak(objective: Objective) -> str | None:
    has_rules = walk.find(objective.program.jaxpr, "custom_jvp_call")
    leaks = has_rules and walk.holds_tracers(objective.trace_pushforward(objective.program))
    return gradient.LEAKY_RULE if leaks else None


def forwards(objective: Objective, chunk: int) -> FlatFunction:
    """The objective's program, differentiated `chunk` directions at a time."""
    program, values = objective.program, objective.values
    guarded = GuardSingularities().function(program.jaxpr)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        moving = list(moving_among(tangents))
        chosen = _choose(objective, moving)
        terms: list[list[Any]] = [[] for _ in program.output_avals]
        floats = [k for k, aval in enumerate(program.output_avals) if avals.is_inexact(aval)]
        wanted = [k for k in floats if k < values]
        if chosen:
            outputs, jacobians = _jacobians(guarded, primals, chosen, wanted, chunk)
            direction = _flatten([tangents[i] for i in chosen])
            for k, jacobian in zip(wanted, jacobians, strict=True):
                terms[k].append(_contract(jacobian, direction))
        else:
            outputs = program(*primals)
        # Derivatives that nobody announced are still right: JAX takes them in its usual way.
        others = [i for i in moving if i not in chosen]
        for inputs, results in (others, wanted), (moving, floats[len(wanted) :]):
            if inputs and results:
                usual = _usual_tangents(program, primals, tangents, inputs, results)
                for k, term in zip(results, usual, strict=True):
                    terms[k].append(term)
        return outputs, [
            sum(each[1:], each[0]) if each else SymbolicZero(jax.typeof(out).to_tangent_aval())
            for out, each in zip(outputs, terms, strict=True)
        ]

    return custom_jvp(lambda *inputs: program(*inputs), rule, maps_integers=True)


def _choose(objective: Objective, moving: list[int]) -> list[int]:
    """The inputs to differentiate forwards: the parameters, and any others if they are few."""
    inputs = objective.program.input_avals
    moving = [i for i in moving if avals.elements(inputs[i])]
    others = sum(avals.real_numbers(inputs[i]) for i in moving if i not in objective.parameters)
    if others <= max(_MOST_UNPLANNED_DIRECTIONS, objective.parameter_count):
        return moving
    warnings.warn(
        f"{objective.program.name} is differentiated with respect to {others:,} numbers that its "
        "argnums did not name. In reverse mode, those take as much memory as without jaxmem.",
        stacklevel=2,
    )
    return [i for i in moving if i in objective.parameters]


def _jacobians(
    fn: FlatFunction, primals: Sequence[Any], chosen: list[int], wanted: list[int], chunk: int
) -> tuple[list[Any], list[Any]]:
    """The outputs of `fn`, and for the `wanted` ones their derivative along each direction."""
    count = sum(avals.real_numbers(primals[i]) for i in chosen)
    passes = math.ceil(count / chunk)
    width = math.ceil(count / passes)

    def one_pass(first: Any, *primals: Any) -> list[Any]:
        along, point = restricted(fn, primals, chosen), [primals[i] for i in chosen]

        def push(direction: Any) -> tuple[Sequence[Any], list[Any]]:
            outputs, tangents = jax.jvp(along, point, _unit_tangents(point, direction))
            return outputs if passes == 1 else [], [tangents[k] for k in wanted]

        try:
            outputs, rows = jax.vmap(push, out_axes=(None, 0))(first + lax.iota(jnp.int32, width))
        except TypeError as error:
            if compat.is_custom_vjp_error(error):
                raise JaxmemError("Forward mode cannot pass through a custom_vjp.") from error
            raise
        return [*rows, *outputs]

    if passes == 1:
        results = call_opaquely(functools.partial(one_pass, 0), *primals)
        return results[len(wanted) :], results[: len(wanted)]
    firsts = width * lax.iota(jnp.int32, passes)
    blocks = lax.map(lambda first: call_opaquely(one_pass, first, *primals), firsts)
    jacobians = [block.reshape(passes * width, *block.shape[2:])[:count] for block in blocks]
    return call_opaquely(fn, *primals), jacobians


def _unit_tangents(point: list[Any], direction: Any) -> list[Any]:
    """Tangents that are one at this index of `_flatten`'s order, and zero elsewhere."""
    tangents = []
    for x in point:
        index = lax.iota(jnp.int32, x.size).reshape(x.shape)
        tangent = (index == direction).astype(x.dtype)
        if jnp.iscomplexobj(x):
            tangent += 1j * (index + x.size == direction).astype(x.dtype)
        tangents.append(tangent)
        direction -= avals.real_numbers(x)
    return tangents


def _flatten(arrays: list[Any]) -> Any:
    parts = [part for x in arrays for part in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]
    widest = max((part.dtype for part in parts), key=lambda dtype: dtype.itemsize)
    return jnp.concatenate([jnp.ravel(part).astype(widest) for part in parts])


def _contract(jacobian: Any, direction: Any) -> Any:
    # Not a matrix product, which an accelerator may round to fewer digits.
    weights = lax.broadcast_in_dim(direction.astype(jacobian.dtype), jacobian.shape, (0,))
    return jnp.sum(jacobian * weights, axis=0)


def _usual_tangents(
    program: Program,
    primals: Sequence[Any],
    tangents: Sequence[Any],
    inputs: list[int],
    results: list[int],
) -> list[Any]:
    @jax.checkpoint  # so that they cost nothing unless they are used
    def push(primals: Sequence[Any], moving: list[Any]) -> list[Any]:
        _, pushed = jax.jvp(
            restricted(program, primals, inputs), [primals[i] for i in inputs], moving
        )
        return [pushed[k] for k in results]

    return push(primals, [tangents[i] for i in inputs])
