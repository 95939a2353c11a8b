"""Read, change and build jaxprs."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import jax
import numpy as np

from jaxmem._src.compat.aliases import Array, Arrays, Equation, Jaxpr, Primitive, PyTree
from jaxmem._src.compat.private import ad, core, literals, partial_eval, sharding_impls
from jaxmem._src.errors import JaxmemError

# JAX's own class for array literals. In older versions it is not a subclass of `np.ndarray`.
_LITERAL_ARRAY = getattr(literals, "TypedNdArray", None) or getattr(
    literals, "LiteralArray", np.ndarray
)


_JAXPR_TYPES = core.Jaxpr, Jaxpr
HOST_VALUES = int, float, complex, np.generic, np.ndarray, _LITERAL_ARRAY


def bind(eqn: Equation, args: Arrays) -> Any:
    params = eqn.primitive.get_bind_params(eqn.params)
    functions, params = params if isinstance(params, tuple) else ((), params)
    return eqn.primitive.bind(*functions, *args, **params)


def eval_jaxpr(closed: Jaxpr, *args: Array) -> Arrays:
    """Runs the jaxpr, and frees each array after its last use, as Python would."""
    return core.eval_jaxpr(closed.jaxpr, closed.consts, *args)


def make_jaxpr(fn: Callable[..., Any], *args: PyTree) -> tuple[Jaxpr, PyTree]:
    """The jaxpr of `fn`, and the shapes of its results. It is traced anew, with its loops kept."""
    # The fresh closure keeps `fn` and its jaxpr out of JAX's cache.
    with jax.disable_jit(False):
        traced: Any = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*args)
    return traced


def closed_over(jaxpr: Any, consts: Arrays) -> Jaxpr:
    """Closes an open jaxpr. From JAX 0.11, every jaxpr has its constants already."""
    closed: Any = jaxpr if hasattr(jaxpr, "consts") else Jaxpr(jaxpr, consts)
    return closed


def is_jaxpr(value: object) -> bool:
    return isinstance(value, _JAXPR_TYPES)


def consts_of(jaxpr: Jaxpr) -> Arrays:
    return getattr(jaxpr, "consts", ())


def in_form_of(model: Jaxpr, closed: Jaxpr) -> Jaxpr:
    """`closed`, made open if `model` is, so that it can take its place in an equation."""
    return closed if hasattr(model, "consts") else cast(Jaxpr, closed.jaxpr)


def with_equations(jaxpr: Jaxpr, eqns: Sequence[Equation]) -> Jaxpr:
    is_open = not hasattr(jaxpr, "consts")
    changed = (cast(Any, jaxpr) if is_open else jaxpr.jaxpr).replace(eqns=[*eqns])
    return changed if is_open else closed_over(changed, jaxpr.consts)


def without_dead_code(closed: Jaxpr) -> Jaxpr:
    jaxpr, _ = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.outvars), instantiate=True)
    return closed_over(jaxpr, closed.consts)


def inputs_used_for(jaxpr: Jaxpr, outputs: Collection[int]) -> list[int]:
    wanted = [k in outputs for k in range(len(jaxpr.outvars))]
    _, used = partial_eval.dce_jaxpr(jaxpr.jaxpr, wanted)
    return [i for i, is_used in enumerate(used) if is_used]


def jvp_jaxpr(jaxpr: Jaxpr, perturbed: Collection[int]) -> tuple[Jaxpr, tuple[int, ...]]:
    """Returns the JVP jaxpr for the `perturbed` inputs, and the outputs that get tangents."""
    is_perturbed = [i in perturbed for i in range(len(jaxpr.invars))]
    pushed, nonzero_outputs = ad.jvp_jaxpr(jaxpr, is_perturbed, False)
    return pushed, tuple(k for k, is_nonzero in enumerate(nonzero_outputs) if is_nonzero)


def is_transposable(primitive: Primitive) -> bool:
    return primitive in ad.primitive_transposes or primitive in ad.fancy_transposes


def function_name(jaxpr: Jaxpr) -> str:
    return jaxpr.jaxpr.debug_info.func_name


NAMELESS = "arrays"  # in the place of an argument's name


def argument_names(jaxpr: Jaxpr) -> list[str]:
    """Returns, for each input, the name of the argument that it is a leaf of."""
    paths = jaxpr.jaxpr.debug_info.safe_arg_names(len(jaxpr.invars))
    return [re.split(r"[.[]", path)[0] or NAMELESS for path in paths]


def arrays_in(closed: Jaxpr) -> list[Array]:
    """Returns the arrays that a jaxpr closes over. From 0.12 they are literals, at any depth."""
    return [*consts_of(closed), *(array for array, _ in core.jaxpr_const_args(closed.jaxpr))]


def full_text(jaxpr: Jaxpr) -> str:
    """Prints a jaxpr with all its equations' parameters, some of which `str` leaves out."""
    return jaxpr.pretty_print(custom_pp_eqn_rules=False, use_color=False)


def scan_layout(eqn: Equation) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carries."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    if "ft_in" in eqn.params:
        consts, carry, _ = eqn.params["ft_in"].unpack()
        return len(consts), len(carry)
    raise JaxmemError(f"jaxmem does not understand `scan` as JAX {jax.__version__} traces it.")


def sets_shardings(jit: Equation) -> bool:
    shardings = *jit.params["in_shardings"], *jit.params["out_shardings"]
    return not all(isinstance(each, sharding_impls.UnspecifiedValue) for each in shardings)


def shard_map_options(eqn: Equation) -> dict[str, Any]:
    """The keywords with which `jax.shard_map` makes such an equation."""
    options = {key: eqn.params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
    axes = eqn.params.get("newly_manual_axes", eqn.params.get("manual_axes", ()))
    return options | {"axis_names": frozenset(axes)}


def high_level_name(eqn: Equation) -> str | None:
    """Returns the name of the equation's high-level primitive, such as "CustomRoot", or None.

    From 0.12, some of JAX's own functions are traced to one such opaque primitive.
    """
    kind = type(eqn.params.get("_prim"))
    return kind.__name__ if kind.__module__.startswith("jax.") else None


def parameters_of_high_level(value: Any) -> list[Any] | None:
    """Returns the parameters of `value` if it is one of JAX's high-level primitives, or None.

    Compare these, since two such primitives are equal only if their jaxprs are the same object.
    """
    is_one = type(value).__module__.startswith("jax.") and hasattr(value, "in_avals_flat")
    return [*value.params.items()] if is_one else None


def expand(eqn: Equation, *args: Array) -> Arrays:
    """Computes a high-level primitive with ordinary ones. That loses its derivative rule."""
    return eqn.primitive.to_lojax(*args, **eqn.params)


def solve_of(eqn: Equation, operands: Sequence[Any]) -> tuple[Jaxpr, list[Any]]:
    """Returns the jaxpr that computes a `custom_linear_solve`, and its share of `operands`."""
    lengths = eqn.params["const_lengths"]
    first = lengths.matvec + lengths.vecmat
    return eqn.params["jaxprs"].solve, [
        *operands[first : first + lengths.solve],
        *operands[sum(lengths) :],
    ]
