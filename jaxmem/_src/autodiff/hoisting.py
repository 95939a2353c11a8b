"""Keep custom rules for a second derivative, on versions of JAX whose `scan` would drop them.

To hoist constant work out of a differentiated scan, those versions inline each `custom_jvp` call in
its body, even the call with which a rule computes its primal output. A second derivative then goes
through the function and not its rule. That happens in the user's own scans too, but it must not
happen in the scans that we add.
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
    """Returns `fn(*args)`, computed in a call that an enclosing scan cannot inline."""
    if not compat.hoisting_drops_custom_jvp():
        return fn(*args)
    jaxpr = retrace(fn, avals.of(args))
    if compat.has_side_effects(jaxpr) or walk.holds_tracers(jaxpr):
        return evaluate(jaxpr, *args)
    return call_opaquely(jaxpr, Derivative(of_jaxpr=as_function), *args)


def keeping_rules(body: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Returns a scan body in which the `custom_jvp` calls inside JVP rules are `shielded`."""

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
