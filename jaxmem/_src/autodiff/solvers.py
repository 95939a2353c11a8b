"""Open the iterative solves and root finders of a program that nobody will differentiate."""

from jaxmem._src import compat
from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.compat import Array, Arrays, Equation, Jaxpr
from jaxmem._src.jaxprs import high_level, primitives, walk
from jaxmem._src.jaxprs.evaluate import evaluate
from jaxmem._src.jaxprs.inlining import placed_at


def _code_of(eqn: Equation) -> Jaxpr | None:
    """Returns the code that a solve or a root finder runs. None for any other equation."""
    if compat.high_level_name(eqn) in high_level.ROOT_FINDING or compat.is_lineaxs_solve(eqn):
        return high_level.expansion(eqn)
    return eqn.params["jaxprs"].solve if eqn.primitive.name == "custom_linear_solve" else None


class _Opener(Rewriter):
    def is_target(self, eqn: Equation) -> bool:
        if eqn.primitive.name in primitives.CUSTOM_CALLS:  # Optimistix's rule hides its solves
            return any(map(self._targets, walk.inner_jaxprs(eqn)))
        return bool((code := _code_of(eqn)) and walk.find(code, *primitives.LOOPS))

    def replace(self, eqn: Equation, *args: Array) -> Arrays:
        if (code := _code_of(eqn)) is None:
            (inner,) = walk.inner_jaxprs(eqn)
            return evaluate(inner, *args, apply=self.apply)
        is_jaxs = eqn.primitive.name == "custom_linear_solve"
        operands = compat.solve_of(eqn, args)[1] if is_jaxs else args
        # The solver's own loop has no line of the user's, so it gets the line of the call.
        eqns = [
            placed_at(eqn, each) if each.primitive.name == "while" else each for each in code.eqns
        ]
        return evaluate(code, *operands, eqns=eqns, apply=self.apply)


def with_solvers_opened(jaxpr: Jaxpr) -> Jaxpr:
    """Replaces each such solve by its solver's own code, which a rewrite can then enter."""
    return _Opener().jaxpr(jaxpr)


def has_scan_in_solver(jaxpr: Jaxpr) -> bool:
    return len(walk.find(with_solvers_opened(jaxpr), "scan")) > len(walk.find(jaxpr, "scan"))
