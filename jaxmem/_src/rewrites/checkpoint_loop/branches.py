"""Reverse a `cond` that can skip its work inside the branch that is taken.

JAX passes the residuals of every branch out of a `cond`, so a branch that does nothing still has to
fill those of the others with zeros. A scan that stands in for a while loop does little else.
"""

import functools

from jax import lax

from jaxmem._src.autodiff.recompute import recomputed
from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.compat import Array, Arrays, Cotangents, Equation, Indices, Jaxpr
from jaxmem._src.jaxprs import avals, walk
from jaxmem._src.jaxprs.evaluate import bind, evaluate, retrace
from jaxmem._src.jaxprs.rules import holds_custom_vjp, pull_back

_LOPSIDED = 4  # a branch with this many times the equations of another does the real work


class ReverseInBranches(Rewriter):
    def is_target(self, eqn: Equation) -> bool:
        if eqn.primitive.name != "cond" or eqn.effects or eqn.params.get("branches_platforms"):
            return False
        lengths = [*map(walk.Tally(), eqn.params["branches"])]
        # Under a `vmap`, a `custom_vjp` in our pullback would see its cotangent in parts.
        return max(lengths) > _LOPSIDED * min(lengths) and not holds_custom_vjp(eqn)

    def replace(self, eqn: Equation, *args: Array) -> Arrays:
        def pull(known: Arrays, perturbed: Indices, cotangents: Cotangents) -> Arrays:
            def in_branch(branch: Jaxpr) -> Arrays:  # the first operand is the branch's index
                return pull_back(lambda _, *xs: evaluate(branch, *xs), known, perturbed, cotangents)

            branches = [functools.partial(in_branch, each) for each in eqn.params["branches"]]
            return lax.switch(known[0], branches)

        return recomputed(retrace(functools.partial(bind, eqn), avals.of(args)), pull)(*args)
