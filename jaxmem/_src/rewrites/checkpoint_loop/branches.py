"""Reverse a `cond` that can skip its work inside the branch that is taken.

JAX passes the residuals of every branch out of a `cond`, so a branch that does nothing still has to
fill those of the others with zeros. A scan that stands in for a while loop does little else.
"""

import functools
from collections.abc import Sequence
from typing import Any

from jax import lax

from jaxmem._src import compat
from jaxmem._src.autodiff.recompute import recomputed
from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.compat import Equation, Indices
from jaxmem._src.jaxprs import avals, rules, walk
from jaxmem._src.jaxprs.evaluate import bind, evaluate, retrace
from jaxmem._src.jaxprs.rules import holds_custom_vjp

_LOPSIDED = 4  # a branch with this many times the equations of another does the real work


class ReverseInBranches(Rewriter):
    def is_target(self, eqn: Equation) -> bool:
        if eqn.primitive.name != "cond" or eqn.effects or eqn.params.get("branches_platforms"):
            return False
        lengths = [*map(walk.Tally(), eqn.params["branches"])]
        # Under a `vmap`, a `custom_vjp` in our backward pass would see each lane apart.
        return max(lengths) > _LOPSIDED * min(lengths) and not holds_custom_vjp(eqn)

    def replace(self, eqn: Equation, *args: Any) -> Sequence[Any]:
        jaxpr = retrace(functools.partial(bind, eqn), avals.of(args))

        def pull(known: Sequence[Any], perturbed: Indices, cotangents: dict[int, Any]) -> Any:
            def in_branch(branch: compat.Jaxpr, known: Sequence[Any], cotangents: Any) -> Any:
                def taken(index: Any, *operands: Any) -> list[Any]:
                    return evaluate(branch, *operands)

                return rules.pull_back(taken, known, perturbed, cotangents)

            branches = [functools.partial(in_branch, each) for each in eqn.params["branches"]]
            return lax.switch(known[0], branches, known, cotangents)

        return recomputed(jaxpr, pull)(*args)
