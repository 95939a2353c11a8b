"""The base class of rewrites that recurse into calls, loops, branches and custom rules."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from jaxmem._src import compat
from jaxmem._src.autodiff.new_rules import with_rule
from jaxmem._src.autodiff.transpose import has_custom_transpose
from jaxmem._src.compat import Array, Arrays, Equation, FlatFunction, Indices, Jaxpr
from jaxmem._src.jaxprs import primitives, rules, walk
from jaxmem._src.jaxprs.evaluate import (
    as_function,
    bind,
    evaluate,
    in_place_of,
    input_avals,
    retrace,
    with_jaxprs,
)


class Rewriter:
    """Rewrites a jaxpr at any depth, and leaves all that surrounds the changes as it is.

    To replace single equations, override `is_target` and `replace`. To rewrite each jaxpr as a
    whole, override `function`, and call `within` on the equations that it keeps.
    """

    def __init__(self) -> None:
        self._targets = walk.Tally(self.is_target)
        self._rewritten: dict[Hashable, tuple[Jaxpr, Jaxpr]] = {}

    def is_target(self, eqn: Equation) -> bool:
        return False

    def replace(self, eqn: Equation, *args: Array) -> Arrays:
        """Compute the results of a target."""
        raise NotImplementedError

    def function(self, jaxpr: Jaxpr, context: Any = None) -> FlatFunction | None:
        """Returns the function that replaces `jaxpr`, or None to leave the jaxpr as it is."""
        return self.replacing_targets(jaxpr) if self._targets(jaxpr) else None

    def replacing_targets(self, jaxpr: Jaxpr) -> FlatFunction:
        return functools.partial(evaluate, jaxpr, apply=self.apply)

    def apply(self, eqn: Equation, *args: Array) -> Arrays:
        if self.is_target(eqn):
            return self.replace(eqn, *args)
        return bind(self.within(eqn) if self._targets.within(eqn) else eqn, *args)

    def jaxpr(self, jaxpr: Jaxpr, context: Hashable = None) -> Jaxpr:
        """Returns the rewritten jaxpr. A jaxpr that many equations call is rewritten only once."""
        if (key := (id(jaxpr), context)) not in self._rewritten:
            fn = self.function(jaxpr, context)
            new = in_place_of(jaxpr, retrace(fn, input_avals(jaxpr))) if fn else jaxpr
            self._rewritten[key] = jaxpr, new  # keeping the old jaxpr stops its id being reused
        return self._rewritten[key][1]

    def within(
        self, eqn: Equation, context_of: Callable[[Jaxpr], Hashable] = lambda jaxpr: None
    ) -> Equation:
        """Rewrites the jaxprs of a plain call, a loop or a branch. Leaves any other equation."""
        if eqn.primitive.name not in primitives.TRANSPARENT:
            return eqn
        return with_jaxprs(eqn, lambda jaxpr: self.jaxpr(jaxpr, context_of(jaxpr)))

    def within_rule(self, eqn: Equation, is_aligned: bool = True) -> FlatFunction:
        """Returns a `custom_jvp` or `custom_vjp` call as a function whose rule is rewritten.

        The rule is traced and rewritten only when JAX asks for it.
        """

        def derivative(perturbed: Indices) -> FlatFunction:
            rule = rules.trace_rule(eqn, perturbed)
            return self.function(rule) or as_function(rule)

        return with_rule(eqn, functools.partial(bind, eqn), derivative, is_aligned)


def is_users_rule(eqn: Equation) -> bool:
    is_rule = eqn.primitive.name in primitives.CUSTOM_CALLS
    return is_rule and not (compat.is_jaxs_own_rule(eqn) or has_custom_transpose(eqn))


class AlignedRules(Rewriter):
    """Prepares code for a `vmap` that the user has not asked for. `custom` says why."""

    def is_target(self, eqn: Equation) -> bool:
        return is_users_rule(eqn)

    def replace(self, eqn: Equation, *args: Array) -> Arrays:
        return self.within_rule(eqn)(*args)
