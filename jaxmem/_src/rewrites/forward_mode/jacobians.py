"""A function whose gradient is computed forwards, so that nothing is kept for a backward pass.

The function gets a `custom_jvp` rule that pushes a few unit tangents through it at a time, which
gives its whole Jacobian, and multiplies the incoming tangent by that. Reverse mode then has only
that product to transpose.
"""

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxmem._src import compat
from jaxmem._src.autodiff import transpose
from jaxmem._src.autodiff.custom import custom_jvp, mapped_as_in
from jaxmem._src.autodiff.opaque import Derivative, call_opaquely
from jaxmem._src.calls import arguments, gradient, wrapping
from jaxmem._src.calls.gradient import Objective
from jaxmem._src.calls.tracing import Program
from jaxmem._src.errors import JaxmemError, UsageError
from jaxmem._src.jaxprs import avals, effects, source, walk
from jaxmem._src.jaxprs.evaluate import FlatFunction, evaluate, retrace
from jaxmem._src.jaxprs.rules import Indices, jvp_with_zeros, moving_among
from jaxmem._src.rewrites.checkpoint_loop.reversal import in_both_modes
from jaxmem._src.rewrites.forward_mode.singularities import guarded_jvp, pushforward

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
        mode = ForwardMode(Objective(program, gradient.find_parameters(call, argnums), values))
        if reason := _leak(mode.objective) or mode.obstacle():
            raise JaxmemError(f"Forward mode cannot differentiate {program.name}: {reason}.")
        return wrapping.replacement(program, mode.function(chunk or DEFAULT_CHUNK))

    prepared = wrapping.PerSignature(prepare)

    @wrapping.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        call = arguments.Call.of(fn, args, kwargs)
        return prepared(call)(call)

    return wrapper


def _leak(objective: Objective) -> str | None:
    has_rules = walk.find(objective.program.jaxpr, "custom_jvp_call")
    leaks = has_rules and walk.holds_tracers(objective.trace_pushforward(objective.program))
    return gradient.LEAKY_RULE if leaks else None


class ForwardMode:
    """An objective, as forward mode differentiates it."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self._program = objective, objective.program
        self._pushforward = functools.cache(functools.partial(pushforward, self._program.jaxpr))

    def obstacle(self) -> str | None:
        """Why it cannot stand in for reverse mode here, or None if it can."""
        program = self._program
        if effect := effects.describe_first(program.jaxpr, program.user):
            return f"{effect} would be repeated in each pass"
        return self._obstacle_for(self.objective.parameters)

    def _obstacle_for(self, moving: Indices) -> str | None:
        program, outer = self._program, compat.outer_axes()
        if not outer and not walk.find(program.jaxpr, "custom_vjp_call"):
            return None
        for found in walk.equations(self._pushforward(moving).jaxpr):
            name = found.eqn.primitive.name
            if name == "custom_lin":
                return f"the custom_vjp at {self._place(found)} has a rule for reverse mode only"
            # A unit tangent goes into all lanes at once, so each would get the others' derivatives.
            if outer and outer & compat.axes_crossed(found.eqn):
                return f"the {name} at {self._place(found)} mixes the lanes of an outer axis"
        return None

    def _place(self, found: walk.Located) -> str:
        return source.place(self._program.user.stack(*found.tracebacks()))

    def risk(self) -> str | None:
        """Why it might give NaN where reverse mode does not."""
        if unknown := self._pushforward(self.objective.parameters).unknown:
            return (
                f"forward mode gives NaN if {min(unknown)} is singular in a part that is constant"
            )
        return None

    def function(self, chunk: int) -> FlatFunction:
        """The program, differentiated `chunk` directions at a time."""
        program, types = self._program, self._program.output_avals
        floats = [k for k, aval in enumerate(types) if avals.is_inexact(aval)]
        wanted = [k for k in floats if k < self.objective.values]

        def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            moving = [i for i in moving_among(tangents) if avals.elements(program.input_avals[i])]
            chosen = self._choose(moving)
            terms: list[list[Any]] = [[] for _ in types]
            if chosen:
                outputs, jacobians = self._jacobians(primals, chosen, wanted, chunk)
                direction = _flatten([tangents[i] for i in chosen])
                for k, jacobian in jacobians.items():
                    terms[k].append(_contract(jacobian, direction))
            else:
                outputs = program(*primals)
            # Derivatives that nobody announced are still right: JAX takes them in its usual way.
            others = [i for i in moving if i not in chosen]
            for inputs, results in (others, floats), (chosen, floats[len(wanted) :]):
                if inputs and results:
                    usual = _usual_tangents(program, primals, {i: tangents[i] for i in inputs})
                    for k in usual.keys() & results:
                        terms[k].append(usual[k])
            return [*map(compat.as_weak_as, outputs, types)], [
                sum(each[1:], each[0]) if each else SymbolicZero(jax.typeof(out).to_tangent_aval())
                for out, each in zip(outputs, terms, strict=True)
            ]

        custom = custom_jvp(lambda *inputs: program(*inputs), rule, maps_integers=True)
        return lambda *inputs: mapped_as_in(program.jaxpr, inputs, custom(*inputs))

    def _choose(self, moving: list[int]) -> Indices:
        """The inputs to differentiate forwards: the parameters, and any others if they are few."""
        objective, inputs = self.objective, self._program.input_avals
        parameters = tuple(i for i in moving if i in objective.parameters)
        others = sum(avals.real_numbers(inputs[i]) for i in moving if i not in parameters)
        if others > max(_MOST_UNPLANNED_DIRECTIONS, objective.parameter_count):
            warnings.warn(
                f"{self._program.name} is differentiated with respect to {others:,} numbers that "
                "its argnums did not name. In reverse mode, those take as much memory as without "
                "jaxmem.",
                stacklevel=2,
            )
            return parameters
        return parameters if others and self._obstacle_for(tuple(moving)) else tuple(moving)

    def _jacobians(
        self, primals: Sequence[Any], chosen: Indices, wanted: list[int], chunk: int
    ) -> tuple[list[Any], dict[int, Any]]:
        """The outputs, and for the `wanted` ones their derivative along each direction."""
        pushed, results = self._pushforward(chosen), len(self._program.output_avals)
        wanted = [k for k in wanted if k in pushed.moved]
        count = sum(avals.real_numbers(primals[i]) for i in chosen)
        passes = math.ceil(count / chunk)
        width = math.ceil(count / passes)
        gives_outputs = passes == 1 and pushed.is_separable

        def one_pass(first: Any, *primals: Any) -> list[Any]:
            def push(direction: Any) -> tuple[Sequence[Any], list[Any]]:
                units = _unit_tangents([primals[i] for i in chosen], direction)
                both = evaluate(pushed.jaxpr, *primals, *units)
                rows = [both[results + pushed.moved.index(k)] for k in wanted]
                return both[:results] if gives_outputs else [], rows

            directions = first + lax.iota(jnp.int32, width)
            try:
                outputs, rows = jax.vmap(push, out_axes=(None, 0))(directions)
            except TypeError as error:
                if compat.is_custom_vjp_error(error):
                    raise JaxmemError("Forward mode cannot pass through a custom_vjp.") from error
                raise
            return [*rows, *outputs]

        if passes == 1:
            found = _in_one_piece(functools.partial(one_pass, 0), *primals)
            jacobians, outputs = found[: len(wanted)], found[len(wanted) :]
        else:
            firsts = width * lax.iota(jnp.int32, passes)
            blocks = lax.map(lambda first: _in_one_piece(one_pass, first, *primals), firsts)
            jacobians = [lax.collapse(block, 0, 2)[:count] for block in blocks]
        if not gives_outputs:
            value = transpose.as_differentiated(
                transpose.without_reversals(self._program.jaxpr), chosen
            )
            outputs = _in_one_piece(transpose.as_it_is(value), *primals)
        return outputs, dict(zip(wanted, jacobians, strict=True))


def _in_one_piece(fn: FlatFunction, *args: Any) -> list[Any]:
    """`fn(*args)`. A higher derivative is guarded too, and can reverse any loop."""
    lift = functools.partial(in_both_modes, jvp=guarded_jvp)
    return call_opaquely(retrace(fn, avals.of(args)), Derivative(of_jaxpr=lift), *args)


def _unit_tangents(point: list[Any], direction: Any) -> list[Any]:
    """Tangents that are one at this index of `_flatten`'s order, and zero elsewhere."""
    tangents = []
    for x in avals.of(point):
        index = lax.iota(jnp.int32, x.size).reshape(x.shape)
        tangent = (index == direction).astype(x.dtype)
        if jnp.issubdtype(x.dtype, jnp.complexfloating):
            tangent += 1j * (index + x.size == direction).astype(x.dtype)
        tangents.append(compat.as_varying_as(tangent, x))
        direction -= avals.real_numbers(x)
    return tangents


def _flatten(arrays: list[Any]) -> Any:
    arrays = [*map(jnp.asarray, arrays)]
    parts = [part for x in arrays for part in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]
    widest = max((part.dtype for part in parts), key=lambda dtype: dtype.itemsize)
    return jnp.concatenate([jnp.ravel(part).astype(widest) for part in parts])


def _contract(jacobian: Any, direction: Any) -> Any:
    # Not a matrix product, which an accelerator may round to fewer digits.
    weights = lax.broadcast_in_dim(direction.astype(jacobian.dtype), jacobian.shape, (0,))
    return jnp.sum(jacobian * weights, axis=0)


def _usual_tangents(
    program: Program, primals: Sequence[Any], tangents: Mapping[int, Any]
) -> dict[int, Any]:
    """Of the outputs that have one. They cost nothing unless they are used."""
    jaxpr = program.jaxpr
    if walk.find(
        jaxpr, "while", "cond", "custom_vjp_call"
    ):  # JAX could not reverse, or map, the tangent
        jaxpr = retrace(in_both_modes(jaxpr), program.input_avals)
    return jax.checkpoint(lambda *args: jvp_with_zeros(jaxpr, *args)[1])(primals, tangents)
