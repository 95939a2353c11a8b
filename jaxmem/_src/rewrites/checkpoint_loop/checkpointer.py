"""Replace loops by checkpointed ones, wherever in a program they stand."""

from collections.abc import Callable

from jaxmem._src import compat
from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.autodiff.transpose import has_custom_transpose, is_schedule
from jaxmem._src.compat import Array, Arrays, Equation
from jaxmem._src.jaxprs import primitives, walk
from jaxmem._src.jaxprs.evaluate import bind, evaluate, with_jaxprs
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.rewrites.checkpoint_loop import reversal
from jaxmem._src.rewrites.checkpoint_loop.branches import ReverseInBranches
from jaxmem._src.rewrites.checkpoint_loop.ladder import Binomial, Schedule
from jaxmem._src.rewrites.checkpoint_loop.nested import EACH_STEP, Nesting, nested_scan
from jaxmem._src.rewrites.keeping import Keep


class Checkpointer(Rewriter):
    def __init__(
        self,
        schedule_of: Callable[[Equation], Schedule | None],
        keep: Keep | None = None,
        is_in_rule: bool = False,
    ) -> None:
        super().__init__()
        self._schedule_of, self._keep = schedule_of, keep or Keep()
        self._scheduled = walk.Tally(self._is_scheduled)
        # In a JVP rule, a branch computes primals and tangents together. It is left as it is, so
        # that JAX can separate them.
        self._branches = Rewriter() if is_in_rule else ReverseInBranches()

    def _is_scheduled(self, eqn: Equation) -> bool:
        is_loop = primitives.is_loop(eqn)
        # A rule is traced anew for each derivative, so its loops have not all been vetted.
        return is_loop and self._schedule_of(eqn) is not None and not compat.has_side_effects(eqn)

    def is_target(self, eqn: Equation) -> bool:
        if has_custom_transpose(eqn):
            return bool(self._scheduled.within(eqn))
        return self._is_scheduled(eqn) or is_rule_over_a_loop(eqn)

    def replace(self, eqn: Equation, *args: Array) -> Arrays:
        if is_schedule(eqn):
            return evaluate(walk.inner_jaxprs(eqn)[0], *args, apply=self._reschedule)
        if has_custom_transpose(eqn):
            return bind(with_jaxprs(eqn, self.jaxpr), *args)
        if eqn.primitive.name == "custom_jvp_call":
            return Checkpointer(self._schedule_of, self._keep, is_in_rule=True).within_rule(eqn)(
                *args
            )
        schedule = self._schedule_of(eqn)
        if schedule == EACH_STEP or isinstance(schedule, Binomial):  # these reverse a step alone
            eqn = self._branches.within(eqn)
        if isinstance(schedule, Nesting):
            return nested_scan(
                loop := Loop.of(eqn), self.replacing_targets(loop.body), schedule, self._keep, *args
            )
        slots = schedule.slots if schedule else reversal.default_slots(Loop.of(eqn).length)
        return reversal.reversible(self.within(eqn), slots)(*args)

    def _reschedule(self, eqn: Equation, *args: Array) -> Arrays:
        return (self.replace if primitives.is_loop(eqn) else self.apply)(eqn, *args)


def is_rule_over_a_loop(eqn: Equation) -> bool:
    is_rule = eqn.primitive.name == "custom_jvp_call"
    return is_rule and bool(walk.find(eqn.params["call_jaxpr"], "scan", "while"))
