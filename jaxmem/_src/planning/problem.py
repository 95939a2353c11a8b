"""The one question that every entry point asks: what does this program need on this device?"""

import copy
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxmem._src import compat, progress
from jaxmem._src.calls import reading, tracing
from jaxmem._src.calls.arguments import Argnums, Call
from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.transforms import Transform, ValueAndGrad
from jaxmem._src.compat import FlatFunction, Jaxpr
from jaxmem._src.cost.device import Device, default_device
from jaxmem._src.cost.estimate import Estimate, estimate
from jaxmem._src.errors import JaxmemError
from jaxmem._src.jaxprs import walk
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.candidate import Candidate
from jaxmem._src.rewrites.registry import REMEDIES
from jaxmem._src.rewrites.remedy import Remedy, Rewrite
from jaxmem._src.sizes import Budget

_MOST_TO_WAIT_FOR = 20_000  # unrolled equations: compile time grows faster than their number
AS_WRITTEN = "as written"


class _Traced(NamedTuple):
    candidate: Candidate | None
    irreversible_loops: Sequence[walk.Located] = ()
    is_rewritable: bool = True


@dataclasses.dataclass(eq=False)
class Problem:
    """A program, what is done to it, where it runs, and how much memory it may take.

    Attributes:
      donated: the inputs whose memory the outputs may take over.
      call: what the program was traced from. It is traced again to explain a failure.
      remedies: the remedies that may be used, in the order of the registry.
      saves_anyway: whether to take any large saving that costs little time, also if the program
        fits. That is for a user who gave no budget.
      previous: the rewrite that gave this program, if it is not the user's own.
    """

    program: Program
    transform: Transform
    device: Device
    allowance: Allowance
    donated: Sequence[int] = ()
    call: Call | None = None
    remedies: Sequence[Remedy] = REMEDIES
    saves_anyway: bool = False
    previous: Candidate | None = None

    def __post_init__(self) -> None:
        self.device = self.device.compiling_with(self.program.compiler_options)
        self._measured: dict[FlatFunction, tuple[Jaxpr, Estimate]] = {}

    @classmethod
    def of_call(
        cls,
        call: Call,
        program: Program,
        budget: Budget | None,
        argnums: Argnums,
        has_aux: bool,
        grad: bool | None,
        donate_argnums: Argnums,
    ) -> tuple["Problem", bool]:
        """Builds the problem from the options that `inspect` and `shrink` share.

        Also returns whether `grad` is None, or agrees with what jaxmem would have guessed.
        """
        device, donated = default_device(), call.arrays_of(donate_argnums, "donate_argnums")
        guess, transform = (
            reading.is_to_be_differentiated(call, program, argnums, has_aux),
            Transform(),
        )
        if guess if grad is None else grad:
            transform = ValueAndGrad.of(call, program, argnums, has_aux)
        else:
            donated = sorted({*donated, *reading.own_donations(program)})
        allowance = Allowance(device.budget_bytes(budget))
        return cls(program, transform, device, allowance, donated, call), grad in (None, guess)

    def after(self, candidate: Candidate) -> "Problem":
        """The same problem, with a rewrite as its program."""
        program = self.program.rewritten(candidate.rewrite.fn)
        return dataclasses.replace(self, program=program, call=None, previous=candidate)

    def without_call(self) -> "Problem":
        """Returns a copy that is cheap to keep: it drops the call's arguments and cached traces."""
        return dataclasses.replace(self, call=None)

    def within(self, allowance: Allowance) -> "Problem":
        """The same problem with another allowance. What has been traced is kept."""
        return self._with(allowance=allowance)

    def allowing(self, remedies: Sequence[Remedy], saves_anyway: bool = False) -> "Problem":
        """The same problem with other remedies. What has been traced is kept."""
        return self._with(remedies=remedies, saves_anyway=saves_anyway)

    def _with(self, **changes: Any) -> "Problem":
        vars(twin := copy.copy(self)).update(changes)
        return twin

    @property
    def budget(self) -> int:
        """The part of the allowance that is left for one run of the program."""
        return self.allowance.for_program

    # The program as it is written

    @property
    def irreversible_loops(self) -> Sequence[walk.Located]:
        return self._traced.irreversible_loops

    @property
    def is_runnable(self) -> bool:
        """Whether JAX can transform the program as it is. It cannot reverse a `while_loop`."""
        return not self.irreversible_loops

    @property
    def is_rewritable(self) -> bool:
        """False if only the user's function can be differentiated, and not its jaxpr."""
        return self._traced.is_rewritable

    @property
    def unchanged(self) -> Candidate:
        """The candidate for the program with no further rewrite. Read it only if `is_runnable`."""
        assert self._traced.candidate is not None
        return self._traced.candidate

    @property
    def unchanged_peak(self) -> float:
        return self.unchanged.peak_bytes if self.is_runnable else math.inf

    @property
    def needs(self) -> Estimate:
        return self.unchanged.estimate

    @functools.cached_property
    def value_needs(self) -> Estimate:
        return estimate(self.program.jaxpr, self.device)

    def trace_now(self) -> "Problem":
        """Traces the program under its transform now, in case it cannot be traced later."""
        _ = self._traced
        return self

    @functools.cached_property
    def _traced(self) -> _Traced:
        if self.previous:
            return _Traced(self.previous)
        program, call = self.program, self.call
        if not self.transform.parameters:
            return _Traced(self._as_written(program, program.jaxpr))
        progress.announce(f"Tracing the gradient of {program.name}")
        try:
            jaxpr = self.transform.trace(program, program)
        except Exception as error:
            is_while = compat.is_while_reversal_error(error)
            if is_while and (loops := self.transform.irreversible_loops(program)):
                return _Traced(None, loops)
        else:
            if not walk.holds_tracers(jaxpr):
                return _Traced(self._as_written(program, jaxpr))

        if call is None:
            raise JaxmemError(f"JAX cannot differentiate the jaxpr of {program.name}.")

        # Differentiating the function itself either works, or fails with the user's frames.
        try:
            jaxpr = self.transform.trace(call.flat, program)
        except JaxmemError:
            raise
        except Exception as error:
            failure = f"JAX cannot differentiate {program.name}"
            raise tracing.explain(error, failure, call, program.user) from error
        return _Traced(self._as_written(call.flat, jaxpr), is_rewritable=False)

    def _as_written(self, fn: FlatFunction, jaxpr: Jaxpr) -> Candidate:
        needs = estimate(jaxpr, self.device, self.donated)
        return Candidate(self.program, Rewrite(fn, AS_WRITTEN), jaxpr, needs, self.donated)

    # What a rewrite of it costs

    def cost(self, rewrite: Rewrite) -> Candidate:
        """Traces a rewrite under the transform and estimates it, in the same way as the original.

        Reports and `shrink` both get their figures here, so that they agree.
        """
        if rewrite.fn not in self._measured:
            if rewrite.summary:
                progress.announce(f"Trying: {rewrite.summary}")
            jaxpr = self.transform.trace(rewrite.fn, self.program)
            self._measured[rewrite.fn] = jaxpr, estimate(jaxpr, self.device, self.donated)
        return Candidate(self.program, rewrite, *self._measured[rewrite.fn], self.donated)

    def whole_peak(self, candidate: Candidate) -> int:
        """Returns the candidate's peak together with everything else that shares the budget."""
        return self.allowance.peak(candidate.peak_bytes)

    def fits(self, candidate: Candidate) -> bool:
        """Whether the candidate fits, by XLA's figure if that is known and else by the estimate."""
        return candidate.fits(self.budget)

    def confirm_as_asked(self, candidate: Candidate, confirm: bool | None) -> None:
        """Compiles the candidate or not, as the `confirm` option of `inspect` says.

        With None it compiles, unless the candidate surely fits on a CPU or is very long.
        """
        if confirm is None and not (candidate.has_verdict or candidate.needs_compiler):
            if candidate.surely_fits(self.budget) and not self.device.is_accelerator:
                return
            if (length := walk.longest_stretch(candidate.jaxpr)) > _MOST_TO_WAIT_FOR:
                candidate.obstacle = (
                    f"its {length:,} unrolled operations could take minutes to compile. Pass "
                    "confirm=True to wait for that"
                )
        if confirm is not False:
            candidate.confirm(is_required=bool(confirm))

    def fits_as_asked(self, candidate: Candidate, confirm: bool | None) -> bool:
        """Whether the candidate fits. A fit is first checked with XLA, as `confirm` allows."""
        if self.fits(candidate):
            self.confirm_as_asked(candidate, confirm)
        return self.fits(candidate)
