"""The one question that every entry point asks: what does this program need on this device?"""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from jax import export

from jaxmem._src.calls import numpyro_mistakes, reading, tracing
from jaxmem._src.calls.arguments import Argnums, Call
from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.transforms import Transform, ValueAndGrad
from jaxmem._src.cost import shares
from jaxmem._src.cost.device import Device, default_device
from jaxmem._src.cost.estimate import Estimate
from jaxmem._src.errors import JaxmemError, UsageError
from jaxmem._src.jaxprs import avals, walk
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.candidate import Candidate
from jaxmem._src.rewrites import registry
from jaxmem._src.rewrites.remedy import Remedy, Role
from jaxmem._src.rewrites.steps import Rewrite, Stage, Steps
from jaxmem._src.sizes import Budget

_NEAR_MISS = 1.5  # on library code the estimate has been from 0.5 to 1.5 times XLA's figure


@dataclasses.dataclass(eq=False)
class Problem:
    """A program, what is done to it, where it runs, and how much memory it may take.

    Attributes:
      donated: the inputs whose memory the outputs may take over.
      call: what the program was traced from. It is traced again to explain a failure.
      remedies: the remedies that may be used, in the order of the registry.
      saves_anyway: whether to take any large saving that costs little time, also if the program
        fits. That is for a user who gave no budget.
      is_timed: whether to choose between the best candidates by running them.
      start: the stage that the remedies start from. At first it is the program as written.
    """

    program: Program
    transform: Transform
    device: Device
    allowance: Allowance
    donated: Sequence[int] = ()
    call: Call | None = None
    remedies: Sequence[Remedy] = registry.REMEDIES
    saves_anyway: bool = False
    is_timed: bool = False

    def __post_init__(self) -> None:
        for aval in self.program.input_avals:
            if any(map(export.is_symbolic_dim, getattr(aval, "shape", ()))):
                raise UsageError(
                    f"{self.program.name} is given {avals.describe(aval)}, whose shape is "
                    "symbolic. Memory can be planned only for fixed shapes."
                )
        self.device = self.device.compiling_with(self.program.compiler_options)
        as_written = Rewrite(self.program, "as written")
        self.start = Stage(
            self.program, self.transform, self.device, self.donated, registry.REMEDIES, as_written
        )

    @classmethod
    def of_call(
        cls,
        call: Call,
        program: Program,
        budget: Budget | None,
        argnums: Argnums = 0,
        has_aux: bool = False,
        grad: bool | None = None,
        donate_argnums: Argnums = (),
    ) -> "Problem":
        """Builds the problem from the options that `inspect` and `shrink` share."""
        if program.sites and not program.output_avals:
            raise UsageError(f"{program.name} returns nothing. {numpyro_mistakes.MODEL}")
        device, donated = default_device(), call.arrays_of(donate_argnums, "donate_argnums")
        if reading.is_loss(call, program, argnums, has_aux) if grad is None else grad:
            transform: Transform = ValueAndGrad.of(call, program, argnums, has_aux)
        else:
            transform, donated = Transform(), sorted({*donated, *reading.own_donations(program)})
        allowance = Allowance(device.budget_bytes(budget))
        return cls(program, transform, device, allowance, donated, call)

    def with_program(self, program: Program) -> "Problem":
        """The same question about `program`. It keeps nothing of the call, and no trace."""
        return dataclasses.replace(self, program=program, call=None)

    def within(self, allowance: Allowance) -> "Problem":
        return self.changing(allowance=allowance)

    def starting_from(self, stage: Stage) -> "Problem":
        """The same question about the program after some steps."""
        vars(twin := self.changing(start=stage, is_rewritable=True)).pop("unchanged", None)
        return twin

    def changing(self, **fields: Any) -> "Problem":
        """As `dataclasses.replace`, but it keeps what has been traced. So it is not for the
        program, the transform, the device or the donation.
        """
        vars(twin := copy.copy(self)).update(fields)
        return twin

    @property
    def budget(self) -> int:
        """The part of the allowance that is left for one run of the program."""
        return self.allowance.for_program

    @property
    def is_only_for_speed(self) -> bool:
        """Whether the user has named only remedies that save no memory, and so wants those."""
        return {remedy.role for remedy in self.remedies} == {Role.SPEEDS}

    # The program with no further steps
    @property
    def is_runnable(self) -> bool:
        """Whether JAX can transform the program as it is. It cannot reverse a `while_loop`."""
        return not (self.is_rewritable and self.start.irreversible_loops)

    @functools.cached_property
    def is_rewritable(self) -> bool:
        """False if JAX cannot differentiate the jaxpr, which a custom rule's closure can cause."""
        start = self.start
        with contextlib.suppress(Exception):  # `unchanged` then finds out why
            is_whole = not self.transform.parameters or start.irreversible_loops
            return bool(is_whole) or not walk.holds_tracers(start.jaxpr)
        return False

    @functools.cached_property
    def unchanged(self) -> Candidate:
        """The candidate that has no further steps. Read it only if `is_runnable`."""
        if self.is_rewritable:
            return Candidate(self.start)
        if self.call is None:
            raise JaxmemError(f"JAX cannot differentiate the jaxpr of {self.program.name}.")
        # Differentiating the function itself either works, or fails with the user's frames.
        failure = f"JAX cannot differentiate {self.program.name}"
        with tracing.explaining(failure, self.call, self.program.user):
            return Candidate(self.start.with_function(self.call.flat))

    @property
    def unchanged_peak(self) -> float:
        return self.unchanged.peak_bytes if self.is_runnable else math.inf

    @property
    def needs(self) -> Estimate:
        return self.unchanged.estimate

    def trace_now(self) -> "Problem":
        """Traces the program under its transform now, in case it cannot be traced later."""
        _ = self.is_runnable and self.unchanged
        return self

    # What a plan costs

    def cost(self, steps: Steps) -> Candidate:
        """Applies the steps, traces the result under the transform, and estimates it."""
        return Candidate(self.start.apply(steps))

    def whole_peak(self, candidate: Candidate) -> int:
        """Returns the candidate's peak together with everything else that shares the budget."""
        return self.allowance.peak(candidate.peak_bytes)

    def fits(self, candidate: Candidate, confirm: bool | None = False) -> bool:
        """Whether the candidate fits, by XLA's figure if that is known and else by the estimate.

        Args:
          confirm: whether to ask XLA first. None asks unless the candidate surely fits on a CPU.
        """
        if confirm is None:
            confirm = candidate.needs_compiler or not self.needs_no_compile(candidate)
        if confirm:
            candidate.confirm()
        return candidate.peak_bytes <= self.budget and not candidate.out_of_memory

    def fits_unchanged(self, confirm: bool | None) -> bool:
        """Whether it fits with no further steps. XLA is not asked if it is surely far over."""
        if not self.is_runnable:
            return False
        if self.device.is_accelerator and not self.fits(self.unchanged):
            held = shares.surely_held(self.needs) / self.program.automatic_devices
            is_in_doubt = held <= self.budget  # the estimate can be far too high
        else:
            is_in_doubt = self.is_near(self.unchanged)
        return is_in_doubt and self.fits(self.unchanged, confirm)

    def is_near(self, candidate: Candidate) -> bool:
        """Whether it fits, or misses by so little that the estimate may be at fault."""
        return candidate.expected_bytes <= _NEAR_MISS * self.budget or self.fits(candidate)

    def needs_no_compile(self, candidate: Candidate) -> bool:
        return not self.device.is_accelerator and candidate.upper_bound <= self.budget
