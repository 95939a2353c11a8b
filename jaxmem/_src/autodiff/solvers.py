"""Open the iterative solves and root finders of a program that nobody will differentiate."""

import functools

from jaxmem._src import compat
from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.compat import Array, Arrays, Equation, Jaxpr
from jaxmem._src.jaxprs import avals, high_level, primitives, walk
from jaxmem._src.jaxprs.evaluate import evaluate, retrace
from jaxmem._src.jaxprs.inlining import placed_at


class _Opener(Rewriter):
    def is_target(self, eqn: Equation) -> bool:
        if compat.high_level_name(eqn) in high_level.ROOT_FINDING:
            body = high_level.expansion(eqn)
            return bool(body and walk.find(body, *primitives.LOOPS))
        is_solve = eqn.primitive.name == "custom_linear_solve"
        is_iterative = is_solve and walk.find(eqn.params["jaxprs"].solve, *primitives.LOOPS)
        return bool(is_iterative) or compat.is_lineaxs_solve(eqn)

    def replace(self, eqn: Equation, *args: Array) -> Arrays:
        solve, operands = high_level.expansion(eqn), [*args]
        if compat.is_lineaxs_solve(eqn):
            solve = retrace(functools.partial(eqn.primitive.impl, **eqn.params), avals.of(args))
        elif solve is None:
            solve, operands = compat.solve_of(eqn, args)
        # The solver's own loop has no line of the user's, so it gets the line of the call.
        eqns = [
            placed_at(eqn, each) if each.primitive.name == "while" else each for each in solve.eqns
        ]
        return evaluate(solve, *operands, eqns=eqns, apply=self.apply)


def with_solvers_opened(jaxpr: Jaxpr) -> Jaxpr:
    """Replaces each such solve by its solver's own code, which a rewrite can then enter."""
    return _Opener().jaxpr(jaxpr)


def has_scan_in_solver(jaxpr: Jaxpr) -> bool:
    return len(walk.find(with_solvers_opened(jaxpr), "scan")) > len(walk.find(jaxpr, "scan"))
