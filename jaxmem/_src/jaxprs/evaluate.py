"""Run a jaxpr again, as it is or with some of its equations replaced."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from jaxmem._src import compat
from jaxmem._src.compat import Equation, Jaxpr
from jaxmem._src.jaxprs import walk

FlatFunction = Callable[..., Sequence[Any]]

# Primitives that do nothing but run their jaxprs, so that equivalent ones can take their place.
TRANSPARENT = frozenset("jit closed_call eval_jaxpr remat2 scan while cond shard_map".split())


def bind(eqn: Equation, *args: Any) -> list[Any]:
    """Apply an equation's primitive to `args`."""
    if eqn.primitive.name == "custom_vjp_call":  # its rule may index them with a tracer
        args = tuple(
            jnp.asarray(x) if np.ndim(x) and not isinstance(x, jax.Array | jax.Ref) else x
            for x in args
        )
    params = eqn.primitive.get_bind_params(eqn.params)
    result = eqn.primitive.bind(*args, **params)
    return list(result) if eqn.primitive.multiple_results else [result]


@contextlib.contextmanager
def context_of(eqn: Equation) -> Iterator[None]:
    """What is traced in here has the equation's source lines, scopes and mesh."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def evaluate(
    jaxpr: Jaxpr,
    *args: Any,
    consts: Sequence[Any] | None = None,
    eqns: Sequence[Equation] | None = None,
    apply: Callable[..., Sequence[Any]] = bind,
) -> list[Any]:
    """Run `jaxpr`, computing each equation as `apply(eqn, *operands)`."""
    consts = compat.consts_of(jaxpr) if consts is None else consts
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns if eqns is None else eqns:
        with context_of(eqn):
            results = apply(eqn, *map(read, eqn.invars))
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def retrace(fn: FlatFunction, avals: Sequence[compat.Aval]) -> Jaxpr:
    # The fresh closure keeps `fn` and its jaxpr out of JAX's cache.
    with jax.disable_jit(False):
        return jax.make_jaxpr(lambda *args: list(fn(*args)))(*avals)


def in_place_of(model: Jaxpr, new: Jaxpr) -> Jaxpr:
    """`new`, fit to stand where `model` does in an equation, which may allow it no constants."""
    if new.constvars and not model.constvars:
        new = retrace(jax.jit(functools.partial(evaluate, new)), input_avals(new))
    return compat.in_form_of(model, new)


def input_avals(jaxpr: Jaxpr) -> list[compat.Aval]:
    return [var.aval for var in jaxpr.invars]


def with_jaxprs(eqn: Equation, change: Callable[[Jaxpr], Jaxpr]) -> Equation:
    if eqn.primitive.name == "shard_map":
        return _shard_map_with(eqn, change)
    changes = {key: change(value) for key, value in eqn.params.items() if compat.is_jaxpr(value)}
    if "branches" in eqn.params:
        changes["branches"] = tuple(map(change, eqn.params["branches"]))
    return eqn.replace(params=eqn.params | changes)


def _shard_map_with(eqn: Equation, change: Callable[[Jaxpr], Jaxpr]) -> Equation:
    """Its body can only be traced under another. A `jit` around that holds any new constants."""
    body, changed = eqn.params["jaxpr"], []

    def on_each_device(*args: Any) -> tuple[Any, ...]:
        changed.append(change(body))
        return tuple(evaluate(changed[0], *args))

    with context_of(eqn):
        mapped = jax.jit(jax.shard_map(on_each_device, **compat.shard_map_options(eqn)))
        (call,) = retrace(mapped, [atom.aval for atom in eqn.invars]).eqns
    return eqn if changed[0] is body else eqn.replace(primitive=call.primitive, params=call.params)


class Rewriter(abc.ABC):
    """Replaces chosen equations at any depth, and leaves all that surrounds them as it is."""

    def __init__(self) -> None:
        self._targets = walk.Tally(self.is_target)
        self._rewritten: dict[int, Jaxpr] = {}

    @abc.abstractmethod
    def is_target(self, eqn: Equation) -> bool: ...

    @abc.abstractmethod
    def replace(self, eqn: Equation, *args: Any) -> Sequence[Any]:
        """Compute the results of a target."""

    def function(self, jaxpr: Jaxpr) -> FlatFunction:
        return functools.partial(evaluate, jaxpr, apply=self.apply)

    def apply(self, eqn: Equation, *args: Any) -> Sequence[Any]:
        if self.is_target(eqn):
            return self.replace(eqn, *args)
        is_open = eqn.primitive.name in TRANSPARENT and self._targets.within(eqn)
        return bind(self.within(eqn) if is_open else eqn, *args)

    def within(self, eqn: Equation) -> Equation:
        """The equation, with the targets in its jaxprs replaced."""
        return with_jaxprs(eqn, self._jaxpr)

    def _jaxpr(self, jaxpr: Jaxpr) -> Jaxpr:
        if not self._targets(jaxpr):
            return jaxpr
        if id(jaxpr) not in self._rewritten:
            rewritten = retrace(self.function(jaxpr), input_avals(jaxpr))
            self._rewritten[id(jaxpr)] = in_place_of(jaxpr, rewritten)
        return self._rewritten[id(jaxpr)]
