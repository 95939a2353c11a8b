"""From a list of steps to the rewritten program, and to what that costs."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from jaxmem._src.autodiff.convolutions import with_features_last
from jaxmem._src.calls.tracing import Program
from jaxmem._src.compat import FlatFunction
from jaxmem._src.cost.estimate import Estimate, estimate
from jaxmem._src.jaxprs import walk
from jaxmem._src.planning.candidate import Candidate
from jaxmem._src.planning.problem import AS_WRITTEN, Problem
from jaxmem._src.rewrites.registry import REMEDIES
from jaxmem._src.rewrites.remedy import Rewrite, Steps

T = TypeVar("T")


def apply(problem: Problem, steps: Steps) -> Rewrite:
    """The problem's program, with these steps applied in their order. No gradient is traced."""
    return Stage.first(problem).after(steps).rewrite


def cost(problem: Problem, steps: Steps) -> Candidate:
    """Applies the steps, traces the result under the problem's transform, and estimates it."""
    return problem.cost(apply(problem, steps))


class Stage:
    """The program after some steps, which is the `Start` for the remedy that comes next.

    The stages of a search form a tree, so that no steps are applied twice.
    """

    def __init__(self, problem: Problem, rewrite: Rewrite, is_first: bool = False) -> None:
        self.rewrite, self.transform, self.device = rewrite, problem.transform, problem.device
        self.is_only_remedy = len({remedy.name for remedy in problem.remedies}) == 1
        self._problem, self._is_first = problem, is_first
        self._made: dict[Hashable, Any] = {}

    @classmethod
    def first(cls, problem: Problem) -> "Stage":
        previous = problem.previous and problem.previous.rewrite
        return cls(problem, previous or Rewrite(problem.program, AS_WRITTEN), is_first=True)

    def after(self, steps: Steps) -> "Stage":
        stage = self
        for _, own in itertools.groupby(steps, key=lambda step: step.action):
            stage = stage.once(Stage._after_one_remedy, tuple(own))
        return stage

    def _after_one_remedy(self, steps: Steps) -> "Stage":
        known = *self._problem.remedies, *REMEDIES
        remedy = next(each for each in known if each.action == steps[0].action)
        own = dataclasses.replace(
            self.once(remedy.apply, steps), steps=steps, remedies=(remedy.name,)
        )
        return Stage(self._problem, self.rewrite.then(own) if self.rewrite.steps else own)

    def once(self, make: Callable[..., T], *args: Hashable) -> T:
        if (key := (make, args)) not in self._made:
            self._made[key] = make(self, *args)
        return self._made[key]

    @functools.cached_property
    def program(self) -> Program:
        program = self._problem.program
        if not self._is_first:
            return program.rewritten(self.rewrite.fn)
        # A rewrite may put a convolution into a loop, where XLA would leave it in a slow layout.
        is_due = self.device.wants_features_last and not self.rewrite.steps
        if is_due and walk.find(program.jaxpr, "conv_general_dilated"):
            return dataclasses.replace(program, jaxpr=with_features_last(program.jaxpr))
        return program

    @property
    def irreversible_loops(self) -> Sequence[walk.Located]:
        return self._problem.irreversible_loops if self._is_first else ()

    @property
    def needs(self) -> Estimate:
        return self._problem.needs if self._is_first else self._problem.cost(self.rewrite).estimate

    @functools.cached_property
    def value_needs(self) -> Estimate:
        is_first = self._is_first
        return self._problem.value_needs if is_first else estimate(self.program.jaxpr, self.device)

    def estimate(self, steps: Steps) -> Estimate:
        return self.after(steps).needs

    def estimate_of(self, fn: FlatFunction) -> Estimate:
        return self._problem.cost(Rewrite(fn)).estimate
