"""Keep custom rules for a second derivative, on versions of JAX whose `scan` would drop them.

To move constant work out of a differentiated scan, those inline each `custom_jvp` call in its body,
also the one with which a rule computes its primal output. A second derivative then goes through the
function and not its rule. The user's own scans do that too, but the scans that we add must not.
"""

import functools
from collections.abc import Callable

import jax

from jaxmem._src import compat
from jaxmem._src.autodiff.opaque import Derivative, call_opaquely
from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.autodiff.transpose import has_custom_transpose
from jaxmem._src.compat import Array, Arrays, Equation, FlatFunction, PyTree
from jaxmem._src.jaxprs import avals, walk
from jaxmem._src.jaxprs.evaluate import as_function, bind, evaluate, retrace


def shielded(fn: FlatFunction, *args: Array) -> Arrays:
    """`fn(*args)`, as a call that a scan around it cannot inline."""
    if not compat.hoisting_drops_custom_jvp():
        return fn(*args)
    jaxpr = retrace(fn, avals.of(args))
    if compat.has_side_effects(jaxpr) or walk.holds_tracers(jaxpr):
        return evaluate(jaxpr, *args)
    return call_opaquely(jaxpr, Derivative(of_jaxpr=as_function), *args)


def keeping_rules(body: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """The body of a scan, with a shield around each call that its rules make."""

    def kept(*args: PyTree) -> PyTree:
        jaxpr, shapes = compat.make_jaxpr(body, *args)
        results = _InBody().replacing_targets(jaxpr)(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return kept if compat.hoisting_drops_custom_jvp() else body


class _InRule(Rewriter):
    def is_target(self, eqn: Equation) -> bool:
        is_rule = eqn.primitive.name == "custom_jvp_call" and not has_custom_transpose(eqn)
        return is_rule and not compat.is_rule_of_smooth_function(eqn)

    def replace(self, eqn: Equation, *args: Array) -> Arrays:
        return shielded(functools.partial(bind, eqn), *args)


class _InBody(_InRule):
    def replace(self, eqn: Equation, *args: Array) -> Arrays:
        return _InRule().within_rule(eqn, is_aligned=False)(*args)
