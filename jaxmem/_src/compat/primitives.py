"""Define a primitive of our own, and register its rules."""

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from jaxmem._src.compat.aliases import (
    Array,
    Arrays,
    Aval,
    BatchAxes,
    FlatFunction,
    Jaxpr,
    Primitive,
)
from jaxmem._src.compat.private import (
    MissingName,
    ad,
    batching,
    checkify,
    core,
    mlir,
    partial_eval,
)
from jaxmem._src.compat.tracing import tracing_openly

Rule = Callable[..., Any]


def new_primitive(
    name: str,
    abstract_eval: Rule,
    expand: FlatFunction,
    batched: Rule,
    jvp: Rule | None = None,
    transpose: Rule | None = None,
    dce: Rule | None = None,
) -> Primitive:
    """Defines a primitive with multiple results, and registers the rules that are given.

    Args:
      abstract_eval: returns the results' avals. The effects are those of the parameter `jaxpr` or
        `linear`, if it has one.
      expand: a JAX function that implements it. Evaluation, lowering and `checkify` use this.
      batched: `batched(args, axes, axis, **params)` returns the results and their batch axes.
      jvp, transpose: as in `jax.interpreters.ad`. Both are given, or neither.
      dce: `dce(used_outputs, eqn)` returns which inputs are used, and what is left of the equation.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True

    def with_effects(*avals: Aval, **params: Any) -> tuple[list[Aval], Any]:
        code = params.get("jaxpr", params.get("linear"))
        return [*abstract_eval(*avals, **params)], core.no_effects if code is None else code.effects

    primitive.def_effectful_abstract_eval(with_effects)
    _register_expansion(primitive, expand)
    _register_batching(primitive, batched)
    if jvp and transpose:
        ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = jvp, transpose
    if dce:
        partial_eval.dce_rules[primitive] = lambda used, *args: dce(used, args[-1])
    return primitive


def _register_expansion(primitive: Primitive, expand: Callable[..., Any]) -> None:
    expand = tracing_openly()(expand)
    primitive.def_impl(expand)
    mlir.register_lowering(primitive, mlir.lower_fun(expand))
    # From 0.12, a jaxpr with a high-level primitive (`searchsorted`) is expanded before lowering.
    primitive.to_lojax = expand  # type: ignore[method-assign]

    def check(*args: Any, **params: Any) -> Any:
        at = next(i for i, arg in enumerate(args) if isinstance(arg, checkify.Error))
        context, (error, checks, *operands) = args[:at], args[at:]
        jaxpr = jax.make_jaxpr(lambda *operands: list(expand(*operands, **params)))(*operands)
        return checkify.checkify_jaxpr(*context, jaxpr, checks, error, *operands)

    with contextlib.suppress(MissingName):  # `checkify` would then refuse the primitive
        checkify.error_checks[primitive] = check


@functools.cache
def basic_primitives() -> dict[str, Primitive]:
    """Returns JAX's basic primitives by name.

    `jax.extend` lists them too. But importing it adds settings to the key of every `jit` cache, so
    that all which the process has compiled would be compiled again.
    """
    names = "lax", "random", "prng", "pjit", "ad_checkpoint", "ad_util", "core", "dispatch"
    homes = tuple(f"jax._src.{name}" for name in names)
    modules = (module for name, module in [*sys.modules.items()] if name.startswith(homes))
    values = (value for module in modules for value in [*vars(module).values()])
    return {each.name: each for each in values if issubclass(type(each), Primitive)}


def threefry2x32(*keys_and_counts: Array) -> Arrays:
    return basic_primitives()["threefry2x32"].bind(*keys_and_counts)


class BatchAxis(NamedTuple):
    """The axis of the `vmap` that a batching rule serves."""

    name: Hashable
    size: int
    data: Any


def batched_aval(aval: Aval, axis: BatchAxis) -> Aval:
    return core.unmapped_aval(axis.size, 0, aval, axis.data.explicit_mesh_axis)


def batch_axis_first(x: Array, place: int | None, axis: BatchAxis) -> Array:
    """Moves the batch axis of `x` from `place` to the front, or broadcasts one if it has none.

    A new axis is sharded as the axis of the `vmap` is.
    """
    return batching.bdim_at_front(x, place, axis.size, axis.data.explicit_mesh_axis)


def batch_jaxpr(jaxpr: Jaxpr, axes: BatchAxes, axis: BatchAxis) -> tuple[Jaxpr, list[Any]]:
    """`jaxpr` under a `vmap`, and the batch axis of each output: None if it is not mapped."""
    mapped, out_axes = batching.batch_jaxpr2(jaxpr, axis.data, tuple(axes))
    return mapped, list(out_axes)


def _register_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:

    def adapted(data: Any, args: Arrays, axes: BatchAxes, **params: Any) -> Any:
        name = None if data.name is core.no_axis_name else data.name
        if name is None and all(axis is None for axis in axes):
            results = primitive.bind(*args, **params)
            return results, [None] * len(results)
        return rule(args, axes, BatchAxis(name, data.size, data), **params)

    batching.fancy_primitive_batchers[primitive] = adapted


def is_sharding_type_error(error: Exception) -> bool:
    return type(error).__name__ == "ShardingTypeError"
