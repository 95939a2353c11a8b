"""Run a jaxpr again, as it is or with some of its equations replaced."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmem._src import compat
from jaxmem._src.compat import (
    Array,
    Arrays,
    Atom,
    Aval,
    Equation,
    FlatFunction,
    Jaxpr,
    Literal,
    Primitive,
    Var,
)

T = TypeVar("T")


def bind(eqn: Equation, *args: Array) -> list[Array]:
    """Apply an equation's primitive to `args`."""
    if eqn.primitive is GROUP:
        return list(eqn.params["fn"](*args))
    if eqn.primitive.name == "custom_vjp_call":  # its rule may index an operand with a tracer
        is_jaxs = (isinstance(x, jax.Array | jax.Ref) or not np.ndim(x) for x in args)
        args = tuple(x if ok else jnp.asarray(x) for x, ok in zip(args, is_jaxs, strict=True))
    result = compat.bind(eqn, args)
    return list(result) if eqn.primitive.multiple_results else [result]


@contextlib.contextmanager
def context_of(eqn: Equation) -> Iterator[None]:
    """What is traced in here has the equation's source lines, scopes and mesh."""
    with compat.at_source(eqn.source_info.traceback, eqn.source_info.name_stack), eqn.ctx.manager:
        yield


def interpret(
    eqns: Iterable[Equation],
    values: dict[Any, Any],
    apply: Callable[..., Sequence[Any]],
    read: Callable[[Any], Any] | None = None,
) -> None:
    """Add the results of each equation to `values`, which need not be arrays."""
    read = read or functools.partial(value_of, values)
    for eqn in eqns:
        values.update(zip(eqn.outvars, apply(eqn, *map(read, eqn.invars)), strict=True))


def value_of(values: dict[Var, Array], atom: Atom) -> Array:
    return atom.val if isinstance(atom, Literal) else values[atom]


def in_context(apply: FlatFunction = bind) -> FlatFunction:
    """Wraps `apply(eqn, *args)` so that it runs in `context_of(eqn)`."""

    def placed(eqn: Equation, *args: Array) -> Arrays:
        with context_of(eqn):
            return apply(eqn, *args)

    return placed


def evaluate(
    jaxpr: Jaxpr,
    *args: Array,
    consts: Arrays | None = None,
    eqns: Sequence[Equation] | None = None,
    apply: FlatFunction = bind,
) -> list[Array]:
    """Run `jaxpr`, or other `eqns` in its place, computing each as `apply(eqn, *operands)`."""
    consts = compat.consts_of(jaxpr) if consts is None else consts
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    interpret(jaxpr.eqns if eqns is None else eqns, values, in_context(apply))
    return [value_of(values, atom) for atom in jaxpr.outvars]


def as_function(jaxpr: Jaxpr) -> FlatFunction:
    return functools.partial(evaluate, jaxpr)


def function_of(
    eqns: Sequence[Equation], inputs: list[Var], outputs: Sequence[Atom]
) -> FlatFunction:
    """Returns a stretch of a jaxpr as a function."""

    def run(*args: Array) -> list[Array]:
        interpret(eqns, values := dict(zip(inputs, args, strict=True)), in_context())
        return [value_of(values, atom) for atom in outputs]

    return run


GROUP = Primitive("jaxmem_group")  # it is never traced: `bind` calls its function


def group_equation(
    fn: FlatFunction, invars: Iterable[Any], outvars: Iterable[Any], like: Equation
) -> Equation:
    """An equation that stands for several, and that `bind` computes as `fn(*operands)`.

    It has the source line and the mesh of `like`. The equations in the group keep their own scopes.
    """
    return like.replace(
        primitive=GROUP,
        params={"fn": fn},
        invars=[*invars],
        outvars=[*outvars],
        effects=frozenset(),
        source_info=like.source_info.replace(name_stack=compat.empty_name_stack()),
    )


def checkpoint_as(eqn: Equation, fn: FlatFunction) -> FlatFunction:
    """Applies `jax.checkpoint` to `fn`, with the options of the checkpoint `eqn`."""
    prevents = bool(np.any(eqn.params["prevent_cse"]))
    return jax.checkpoint(fn, policy=eqn.params["policy"], prevent_cse=prevents)


def restricted(fn: Callable[..., T], inputs: Arrays, indices: Sequence[int]) -> Callable[..., T]:
    """`fn` as a function of its inputs at `indices`, with the others fixed."""

    def of_some(*chosen: Array) -> T:
        replaced = dict(zip(indices, chosen, strict=True))
        return fn(*(replaced.get(i, value) for i, value in enumerate(inputs)))

    return of_some


def jaxpr_of(eqn: Equation) -> Jaxpr:
    """Returns a jaxpr of this one equation, with its operands as inputs."""
    with compat.at_source(eqn.source_info.traceback, compat.empty_name_stack()), eqn.ctx.manager:
        return retrace(functools.partial(bind, eqn), [atom.aval for atom in eqn.invars])


def retrace(fn: FlatFunction, avals: Sequence[Aval]) -> Jaxpr:
    with compat.tracing_openly():
        return compat.make_jaxpr(lambda *args: list(fn(*args)), *avals)[0]


def in_place_of(model: Jaxpr, new: Jaxpr) -> Jaxpr:
    """Returns `new` in a form that can replace `model` as a parameter of an equation.

    If `model` has no constants, the equation may allow none, so those of `new` go into a `jit`.
    """
    if new.constvars and not model.constvars:
        new = retrace(jax.jit(as_function(new)), input_avals(new))
    return compat.in_form_of(model, new)


def input_avals(jaxpr: Jaxpr) -> list[Aval]:
    return [var.aval for var in jaxpr.invars]


def with_jaxprs(eqn: Equation, change: Callable[[Jaxpr], Jaxpr]) -> Equation:
    """The equation, with `change` applied to each jaxpr among its parameters."""
    if eqn.primitive.name == "shard_map":
        return _shard_map_with(eqn, change)
    changes: dict[str, Any] = {
        key: change(value) for key, value in eqn.params.items() if compat.is_jaxpr(value)
    }
    if "branches" in eqn.params:
        changes["branches"] = tuple(map(change, eqn.params["branches"]))
    return eqn.replace(params=eqn.params | changes)


def _shard_map_with(eqn: Equation, change: Callable[[Jaxpr], Jaxpr]) -> Equation:
    """Returns a `shard_map` equation with `change` applied to its body.

    The body can only be traced inside a `shard_map`. A changed one is wrapped in a `jit`, which
    holds any new constants.
    """
    body, changed = eqn.params["jaxpr"], []

    def on_each_device(*args: Array) -> tuple[Any, ...]:
        changed.append(change(body))
        return tuple(evaluate(changed[0], *args))

    with context_of(eqn):
        mapped = jax.jit(jax.shard_map(on_each_device, **compat.shard_map_options(eqn)))
        (call,) = retrace(mapped, [atom.aval for atom in eqn.invars]).eqns
    return eqn if changed[0] is body else eqn.replace(primitive=call.primitive, params=call.params)
