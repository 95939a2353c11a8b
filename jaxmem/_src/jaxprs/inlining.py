"""A program as one straight line of equations."""

from collections.abc import Callable

from jax import lax

from jaxmem._src import compat
from jaxmem._src.compat import Array, Arrays, Atom, Equation, Jaxpr
from jaxmem._src.jaxprs import primitives, walk
from jaxmem._src.jaxprs.evaluate import bind, evaluate, input_avals, retrace
from jaxmem._src.jaxprs.source import UserCode


def inlined(
    jaxpr: Jaxpr, user: UserCode, opens: Callable[[Atom], bool] = lambda atom: False
) -> Jaxpr:
    """Without dead code and plain calls. Custom rules, checkpoints and shardings stay.

    Args:
      opens: for which operands `logsumexp` and `softmax` are inlined too.
    """

    def with_constant_maximum(eqn: Equation, *args: Array) -> Arrays:
        is_maximum = eqn.primitive.name == "reduce_max"
        return apply(eqn, *(lax.stop_gradient(args) if is_maximum else args))

    def apply(eqn: Equation, *args: Array) -> Arrays:
        is_opened = compat.is_normaliser(eqn) and opens(eqn.invars[0])
        if not is_opened and (not primitives.is_plain_call(eqn) or eqn.primitive.name == "remat2"):
            return bind(eqn, *args)
        (inner,) = walk.inner_jaxprs(eqn)
        eqns = [each if has_own_place(each) else _placed_at(eqn, each) for each in inner.eqns]
        within = with_constant_maximum if is_opened else apply
        return evaluate(inner, *args, eqns=eqns, apply=within)

    def has_own_place(eqn: Equation) -> bool:
        # A loop's traceback is part of its identity.
        return primitives.is_loop(eqn) or bool(user.stack(eqn.source_info.traceback))

    flat = retrace(lambda *args: evaluate(jaxpr, *args, apply=apply), input_avals(jaxpr))
    return compat.without_dead_code(flat)


def _placed_at(caller: Equation, eqn: Equation) -> Equation:
    return eqn.replace(source_info=eqn.source_info.replace(traceback=caller.source_info.traceback))
