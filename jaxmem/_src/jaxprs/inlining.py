"""A program as one straight line of equations."""

from collections.abc import Callable

from jax import lax

from jaxmem._src import compat
from jaxmem._src.compat import Array, Arrays, Equation, Jaxpr
from jaxmem._src.jaxprs import primitives, walk
from jaxmem._src.jaxprs.evaluate import bind, evaluate, input_avals, retrace
from jaxmem._src.jaxprs.source import UserCode


def inlined(
    jaxpr: Jaxpr, user: UserCode, opens: Callable[[Equation], bool] = lambda eqn: False
) -> Jaxpr:
    """Returns the jaxpr with its plain calls inlined and its dead code removed.

    Args:
      opens: which of the other calls are inlined too. By default custom rules, checkpoints and
        shardings all stay.
    """

    def with_constant_maximum(eqn: Equation, *args: Array) -> Arrays:
        is_maximum = eqn.primitive.name == "reduce_max"
        return apply(eqn, *(lax.stop_gradient(args) if is_maximum else args))

    def apply(eqn: Equation, *args: Array) -> Arrays:
        if _is_only_for_kernels(eqn):
            return evaluate(eqn.params["branches"][-1], *args[1:], apply=apply)
        is_plain = primitives.is_plain_call(eqn) and eqn.primitive.name != "remat2"
        if not is_plain and not opens(eqn):
            return bind(eqn, *args)
        (inner,) = walk.inner_jaxprs(eqn)
        eqns = [each if has_own_place(each) else placed_at(eqn, each) for each in inner.eqns]
        within = with_constant_maximum if compat.is_normaliser(eqn) else apply
        return evaluate(inner, *args, eqns=eqns, apply=within)

    def has_own_place(eqn: Equation) -> bool:
        # A loop keeps its own traceback, because that is how it is told from other loops.
        return primitives.is_loop(eqn) or bool(user.stack(eqn.source_info.traceback))

    flat = retrace(lambda *args: evaluate(jaxpr, *args, apply=apply), input_avals(jaxpr))
    return compat.without_dead_code(flat)


def is_only_for_derivatives(eqn: Equation) -> bool:
    """Whether it is a call that can be inlined in a program that nobody will differentiate."""
    if eqn.primitive.name == "remat2":  # once differentiated, it is a barrier to XLA's CSE
        return not eqn.params["differentiated"]
    return (
        eqn.primitive.name in primitives.CUSTOM_CALLS
        or eqn.primitive.name == primitives.OPAQUE_CALL
    )


def straight_line(jaxpr: Jaxpr, user: UserCode) -> Jaxpr:
    """Returns the jaxpr with its checkpoints, custom rules and opaque calls inlined too.

    This is for a rewrite that decides for itself what to compute twice.
    """
    return inlined(
        jaxpr, user, lambda eqn: eqn.primitive.name == "remat2" or is_only_for_derivatives(eqn)
    )


def _is_only_for_kernels(eqn: Equation) -> bool:
    """Whether it is a `platform_dependent` with a branch for Pallas alone, as in `jnp.diag`."""
    return eqn.params.get("branches_platforms") == (("mosaic",), None)


def placed_at(caller: Equation, eqn: Equation) -> Equation:
    return eqn.replace(source_info=eqn.source_info.replace(traceback=caller.source_info.traceback))
