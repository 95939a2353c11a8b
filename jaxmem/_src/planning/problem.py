"""The one question that every entry point asks: what does this program need on this device?

This is also the one place that decides when XLA is asked, since compiling is slow.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxmem._src import compat, progress
from jaxmem._src.autodiff.convolutions import with_features_last
from jaxmem._src.calls import reading, tracing
from jaxmem._src.calls.arguments import Argnums, Call
from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.transforms import Transform, ValueAndGrad
from jaxmem._src.compat import Array, FlatFunction, Jaxpr
from jaxmem._src.cost import attribution, bound, xla
from jaxmem._src.cost.device import Device, default_device
from jaxmem._src.cost.estimate import Estimate, estimate
from jaxmem._src.cost.shares import Share, at_peak
from jaxmem._src.errors import JaxmemError, UsageError
from jaxmem._src.jaxprs import source, walk
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.rewrites.remedy import Rewrite
from jaxmem._src.sizes import Budget

# On library code the estimate has been from 0.5 to 1.5 times XLA's figure.
_NEAR_MISS = 1.5
_MOST_TO_WAIT_FOR = 20_000  # equations in one stretch: XLA's time grows faster than their number
_FAR_OFF = 0.25  # an estimate that misses XLA's figure by more does not name the holders


@dataclasses.dataclass(eq=False)
class Candidate:
    """A rewrite under the problem's transform, and what that needs.

    Attributes:
      refusal: XLA's words, if it would not compile this for lack of memory.
      obstacle: why XLA could not be asked.
      shares: of the peak, by XLA's own buffers, once they have been read.
      native: what XLA is to compile, if the user's own JAX would not trace it to `jaxpr`.
    """

    rewrite: Rewrite
    jaxpr: Jaxpr
    estimate: Estimate
    confirmed: xla.Confirmed | None = None
    refusal: str | None = None
    obstacle: str | None = None
    shares: list[Share] | None = None
    native: Jaxpr | None = None

    @property
    def peak_bytes(self) -> int:
        """XLA's figure if it has given one, and otherwise the estimate."""
        if self.refusal and not self.confirmed:
            return max(self.estimate.peak_bytes, self.estimate.device.capacity() + 1)
        return (self.confirmed or self.estimate).peak_bytes

    @property
    def has_verdict(self) -> bool:
        """Whether XLA has compiled it, or refused to."""
        return bool(self.confirmed or self.refusal)

    @property
    def is_misjudged(self) -> bool:
        error = abs(self.peak_bytes - self.estimate.peak_bytes)
        return error > _FAR_OFF * min(self.peak_bytes, self.estimate.peak_bytes)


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
      previous: the rewrite that gave this program, if it is not the user's own.
      confirmer: XLA's figures from earlier problems, for a caller that meets a program again.
    """

    program: Program
    transform: Transform
    device: Device
    allowance: Allowance
    donated: Sequence[int] = ()
    call: Call | None = None
    previous: Candidate | None = None
    confirmer: xla.Confirmer | None = None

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
        """From the options that `inspect` and `shrink` share. Also whether `grad` is the guess."""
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
        """For keeping: it holds neither the arguments nor what has been traced."""
        return dataclasses.replace(self, call=None)

    def within(self, allowance: Allowance) -> "Problem":
        """The same problem with another allowance. What has been traced is kept."""
        twin = copy.copy(self)
        twin.allowance = allowance
        return twin

    @functools.cached_property
    def loopable_program(self) -> Program:
        """The program, in a form that stays fast when a rewrite puts it into a loop or a branch."""
        jaxpr = self.program.jaxpr
        if not (self.device.wants_features_last and walk.find(jaxpr, "conv_general_dilated")):
            return self.program
        return dataclasses.replace(self.program, jaxpr=with_features_last(jaxpr))

    def for_remedies(self) -> "Problem":
        if self.loopable_program is self.program:
            return self
        twin = copy.copy(self.trace_now())
        twin.program = self.loopable_program
        return twin

    @property
    def budget(self) -> int:
        """The part of the allowance that is left for one run of the program."""
        return self.allowance.for_program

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
        """The program with no further rewrite. It has to be runnable."""
        assert self._traced.candidate is not None
        return self._traced.candidate

    @property
    def unchanged_peak(self) -> float:
        return self.peak(self.unchanged) if self.is_runnable else math.inf

    @property
    def needs(self) -> Estimate:
        return self.unchanged.estimate

    @functools.cached_property
    def value_needs(self) -> Estimate:
        return estimate(self.program.jaxpr, self.device)

    def trace_now(self) -> "Problem":
        """For a caller whose function will not be traceable later."""
        _ = self._traced
        return self

    @functools.cached_property
    def _traced(self) -> _Traced:
        if self.previous:
            return _Traced(self.previous)
        program, call = self.program, self.call
        if not self.transform.parameters:
            return _Traced(self._as_written(program))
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
        def itself(*inputs: Array) -> list[Array]:
            return call.on(inputs[: len(call.arrays)]).arrays

        try:
            jaxpr = self.transform.trace(itself, program)
        except JaxmemError:
            raise
        except Exception as error:
            failure = f"JAX cannot differentiate {program.name}"
            raise tracing.explain(error, failure, call, program.user) from error
        return _Traced(self._as_written(itself, jaxpr), is_rewritable=False)

    def _as_written(self, fn: FlatFunction, jaxpr: Jaxpr | None = None) -> Candidate:
        jaxpr = jaxpr or self.transform.trace(fn, self.program)
        return Candidate(
            Rewrite(fn, summary="as written"), jaxpr, estimate(jaxpr, self.device, self.donated)
        )

    def measure(self, rewrite: Rewrite) -> Candidate:
        """Estimate a rewrite in the same way as the original, so that advice and fix agree."""
        if rewrite.fn not in self._measured:
            if rewrite.summary:
                progress.announce(f"Trying: {rewrite.summary}")
            jaxpr = self.transform.trace(rewrite.fn, self.program)
            self._measured[rewrite.fn] = jaxpr, estimate(jaxpr, self.device, self.donated)
        whole = self.previous.rewrite.then(rewrite) if self.previous else rewrite
        return Candidate(whole, *self._measured[rewrite.fn])

    def estimate(self, rewrite: Rewrite) -> Estimate:
        return self.measure(rewrite).estimate

    def confirm(self, candidate: Candidate, is_required: bool = False) -> None:
        """Ask XLA for its figure. Where it cannot be asked, raise if the figure `is_required`."""
        if not (candidate.has_verdict or candidate.obstacle):
            candidate.obstacle = xla.obstacle(candidate.jaxpr, candidate.estimate)
            candidate.obstacle = candidate.obstacle or self._compile(candidate)
        if candidate.obstacle and is_required:
            raise UsageError(f"{self.program.name} cannot be compiled: {candidate.obstacle}.")

    def _compile(self, candidate: Candidate) -> str | None:
        """Returns the reason, if it fails to compile through no fault of a rewrite."""
        program, confirm = self.program, self.confirmer or xla.confirm
        progress.announce(f"Compiling {program.name}, {candidate.rewrite.summary}".rstrip(", "))
        try:
            jaxpr = candidate.native or candidate.jaxpr
            candidate.confirmed = confirm(
                jaxpr, candidate.estimate, program.shardings, self.donated
            )
        except xla.OutOfMemory as error:
            candidate.confirmed, candidate.refusal = error.confirmed, str(error)
        except Exception as error:  # JAX has no one type for what a backend cannot lower
            if self.device.is_present and candidate.rewrite.remedies:
                raise
            reason = source.summarise(error.__cause__ or error).partition("\n")[0].rstrip(".")
            lack = "" if self.device.is_present else "without the card itself, "
            return f"{lack}compiling fails with {reason}"
        return None

    def confirm_as_asked(self, candidate: Candidate, confirm: bool | None) -> None:
        """By the option of `inspect`. The default is to compile wherever that could matter."""
        if confirm is None and not candidate.has_verdict:
            if self.surely_fits(candidate) and not self.device.is_accelerator:
                return
            length = walk.longest_stretch(candidate.jaxpr)
            if length > _MOST_TO_WAIT_FOR and not self.needs_compiler:
                candidate.obstacle = (
                    f"its {length:,} unrolled operations could take minutes to compile. Pass "
                    "confirm=True to wait for that"
                )
        if confirm is not False:
            self.confirm(candidate, is_required=bool(confirm))

    def fits_as_asked(self, candidate: Candidate, confirm: bool | None) -> bool:
        """Whether it fits. If the estimate says so, XLA is asked as `confirm` has it."""
        if self.fits(candidate):
            self.confirm_as_asked(candidate, confirm)
        return self.fits(candidate)

    @property
    def needs_compiler(self) -> bool:
        """Whether only XLA knows: how automatic axes are split, or the rules of this device."""
        return self.program.automatic_devices > 1 or not self.device.is_modelled

    def peak(self, candidate: Candidate) -> int:
        """The best figure so far."""
        if self.needs_compiler:
            self.confirm(candidate)
        return candidate.peak_bytes

    def shares(self, candidate: Candidate) -> list[Share]:
        """Of its temporaries at the peak: XLA's own, if the estimate has proved far off."""
        program, needs = self.program, candidate.estimate
        is_off = candidate.confirmed and not candidate.refusal and candidate.is_misjudged
        if candidate.shares is None and is_off and program.automatic_devices == 1:
            progress.announce(f"Reading XLA's buffers for {program.name}")
            placement = program.shardings, self.donated
            candidate.shares = attribution.at_peak(candidate.jaxpr, needs, *placement)
        return at_peak(needs) if candidate.shares is None else candidate.shares

    def whole_peak(self, candidate: Candidate) -> int:
        """With all that shares the budget."""
        return self.allowance.peak(self.peak(candidate))

    def fits(self, candidate: Candidate) -> bool:
        """By the best figure so far."""
        return self.peak(candidate) <= self.budget and not candidate.refusal

    def is_within_reach(self, candidate: Candidate) -> bool:
        """Whether it fits, or misses by so little that the estimate may be at fault."""
        return candidate.estimate.peak_bytes <= _NEAR_MISS * self.budget or self.fits(candidate)

    def surely_fits(self, candidate: Candidate) -> bool:
        """Whether it would fit with nothing fused or freed."""
        at_most = bound.all_bytes(candidate.jaxpr) * bound.margin(self.device)
        return max(at_most, candidate.peak_bytes) <= self.budget

    def fits_when_compiled(self, candidate: Candidate, unless_sure: bool = False) -> bool:
        """Whether it fits by XLA's figure. `unless_sure` saves the compile if it surely fits."""
        if not (unless_sure and self.surely_fits(candidate)):
            self.confirm(candidate)
        return self.fits(candidate)
