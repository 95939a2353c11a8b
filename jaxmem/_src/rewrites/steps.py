"""A plan is a list of steps. Apply those to a program, and estimate what the result needs."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from jaxmem._src import compat, progress
from jaxmem._src.autodiff.convolutions import with_features_last
from jaxmem._src.autodiff.solvers import with_solvers_opened
from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.transforms import Transform
from jaxmem._src.compat import FlatFunction, Jaxpr
from jaxmem._src.cost.device import Device
from jaxmem._src.cost.estimate import Computation, Estimate, estimate
from jaxmem._src.jaxprs import walk

if TYPE_CHECKING:
    from jaxmem._src.rewrites.remedy import Remedy

T = TypeVar("T")


class Step(NamedTuple):
    """One change to a program. It is plain data, and means the same in every process.

    Attributes:
      action: names the `Remedy` that applies it.
      params: numbers, strings and tuples of them, which only that remedy reads.
      where: the path to the equation that it changes, or empty for the whole program.
    """

    action: str
    params: tuple[Any, ...] = ()
    where: walk.Path = ()


Steps = tuple[Step, ...]


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """A program with some steps applied. It has the same results and derivatives.

    Attributes:
      summary: a few words on what was done, for the table of options.
      details: one line for each change, which names the user's own line.
      risk: a note for the plan, which says when the gradient may differ from reverse mode's.
      by_hand: the line that does the same without jaxmem, if there is one.
      reasons: for a report, sentences that say what in the user's code allows or calls for it.
      stacked: sets of inputs that have become the rows of one array. The rewrite is right only for
        a derivative that perturbs all of a set or none of it.
      micro_batch: how many rows it takes at a time, if it accumulates a gradient over the batch.
      steps, remedies: the steps and their remedies' names. The planner fills these in.
    """

    fn: FlatFunction
    summary: str = ""
    details: tuple[str, ...] = ()
    _: dataclasses.KW_ONLY
    risk: str | None = None
    by_hand: str | None = None
    reasons: tuple[str, ...] = ()
    stacked: tuple[frozenset[int], ...] = ()
    micro_batch: int | None = None
    steps: Steps = ()
    remedies: tuple[str, ...] = ()

    def then(self, later: "Rewrite") -> "Rewrite":
        """Returns `later`, with this rewrite's summary, details and steps put before its own.

        `later` is a rewrite of this rewrite's program.
        """
        return Rewrite(
            later.fn,
            f"{self.summary}; {later.summary}" if self.steps else later.summary,
            self.details + later.details,
            risk=self.risk or later.risk,
            by_hand=None if self.steps else later.by_hand,
            reasons=self.reasons + later.reasons,
            stacked=self.stacked + later.stacked,
            micro_batch=self.micro_batch or later.micro_batch,
            steps=self.steps + later.steps,
            remedies=self.remedies + later.remedies[self.remedies[-1:] == later.remedies[:1] :],
        )


@dataclasses.dataclass(eq=False)
class Stage:
    """The program after some steps. A remedy starts from one stage, and leads to others.

    Stages form a tree whose root is the program as written. Each is traced only when it is asked
    for, and only once, however many searches pass through it.

    Attributes:
      remedies: those whose steps it can apply.
      least_plans: for the planner, its search for the least memory from here with some remedies.
    """

    original: Program
    transform: Transform
    device: Device
    donated: Sequence[int]
    remedies: "Sequence[Remedy]"
    rewrite: Rewrite
    least_plans: dict[Hashable, Any] = dataclasses.field(default_factory=dict, init=False)
    _made: dict[Hashable, Any] = dataclasses.field(default_factory=dict, init=False)

    def apply(self, steps: Steps) -> "Stage":
        """Returns the stage after these further steps. No gradient is traced for that."""
        stage = self
        for _, of_one_remedy in itertools.groupby(steps, key=lambda step: step.action):
            stage = stage.once(Stage._apply_remedy, tuple(of_one_remedy))
        return stage

    def _apply_remedy(self, steps: Steps) -> "Stage":
        remedy = next(each for each in self.remedies if each.action == steps[0].action)
        own = self.once(remedy.apply, steps)
        own = dataclasses.replace(own, steps=steps, remedies=own.remedies or (remedy.name,))
        return dataclasses.replace(self, rewrite=self.rewrite.then(own))

    def with_function(self, fn: FlatFunction) -> "Stage":
        """Returns a stage in which `fn` stands in for the program."""
        return dataclasses.replace(self, rewrite=dataclasses.replace(self.rewrite, fn=fn))

    def once(self, make: Callable[..., T], *args: Hashable) -> T:
        """Returns `make(self, *args)`, and caches the result for later calls."""
        if (key := (make, args)) not in self._made:
            self._made[key] = make(self, *args)
        return self._made[key]

    @functools.cached_property
    def program(self) -> Program:
        program = self.original
        if self.rewrite.steps:
            return program.rewritten(self.rewrite.fn)
        if not self.transform.parameters:
            program = dataclasses.replace(program, jaxpr=with_solvers_opened(program.jaxpr))
        # A rewrite may put a convolution into a loop, where XLA would leave it in a slow layout.
        if self.device.wants_features_last and walk.find(program.jaxpr, "conv_general_dilated"):
            return dataclasses.replace(program, jaxpr=with_features_last(program.jaxpr))
        return program

    @functools.cached_property
    def jaxpr(self) -> Jaxpr:
        """The program under its transform, such as its value and gradient."""
        progress.announce(f"Tracing {self.original.name}, {self.rewrite.summary}")
        return self.transform.trace(self.rewrite.fn, self.original)

    @functools.cached_property
    def irreversible_loops(self) -> Sequence[walk.Located]:
        """The loops that stop reverse mode. If there are any, `jaxpr` and `needs` raise."""
        try:
            _ = self.jaxpr
        except ValueError as error:
            is_while = compat.is_while_reversal_error(error)
            if is_while and (loops := self.transform.irreversible_loops(self.program)):
                return loops
            raise
        return ()

    @functools.cached_property
    def needs(self) -> Estimate:
        """The estimate for the program under its transform."""
        return estimate(self.jaxpr, self.device, self.donated)

    @functools.cached_property
    def value_needs(self) -> Estimate:
        """The estimate for the program with no transform."""
        return estimate((self.program if self.rewrite.steps else self.original).jaxpr, self.device)

    @property
    def one_run(self) -> Computation:
        """The program with no transform, which is quick to estimate whatever its loops are."""
        return (self.value_needs if self.transform.parameters else self.needs).main

    @property
    def launch_share(self) -> float:
        """The part of its time that goes into launching kernels, and not into their work."""
        return self.one_run.overhead / (self.one_run.seconds or 1)
