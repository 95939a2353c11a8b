"""A rewrite and what it costs: by the estimate at first, and by XLA once that has been asked."""

import dataclasses
import functools
from collections.abc import Sequence

from jaxmem._src import progress
from jaxmem._src.calls.tracing import Program
from jaxmem._src.compat import Jaxpr
from jaxmem._src.cost import attribution, bound, xla
from jaxmem._src.cost.estimate import Estimate
from jaxmem._src.cost.shares import Share, at_peak
from jaxmem._src.errors import UsageError
from jaxmem._src.jaxprs import source, walk
from jaxmem._src.rewrites.remedy import Rewrite

# On library code the estimate has been from 0.5 to 1.5 times XLA's figure.
_NEAR_MISS = 1.5
_FAR_OFF = 0.25  # if the estimate is off by more, XLA's buffers say what holds the memory


@dataclasses.dataclass(eq=False)
class Candidate:
    """A rewrite of a program under its transform, and the memory and the time that it needs.

    Attributes:
      jaxpr: the rewritten program under its transform, such as its value and gradient.
      donated: the inputs whose memory the outputs may take over.
      weakness, is_last_resort: as in the `Proposal` that it came from.
      confirmed: XLA's figures, once it has compiled this.
      refusal: XLA's error message, if it would not compile this for lack of memory.
      obstacle: why XLA could not be asked.
      native: the jaxpr that XLA compiles in place of `jaxpr`, if JAX traces the function
        differently without jaxmem.
    """

    program: Program
    rewrite: Rewrite
    jaxpr: Jaxpr
    estimate: Estimate
    donated: Sequence[int] = ()
    weakness: str | None = None
    is_last_resort: bool = False
    confirmed: xla.Confirmed | None = None
    refusal: str | None = None
    obstacle: str | None = None
    native: Jaxpr | None = None

    @property
    def needs_compiler(self) -> bool:
        """Whether only XLA can give a figure, as for automatic sharding or an unmodelled device."""
        return self.program.automatic_devices > 1 or not self.estimate.device.is_modelled

    @property
    def peak_bytes(self) -> int:
        """XLA's peak if it is known, and else the estimate. It compiles if `needs_compiler`."""
        if self.needs_compiler:
            self.confirm()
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

    @functools.cached_property
    def length(self) -> int:
        """The number of its equations, which decides how long it takes to compile."""
        return walk.Tally()(self.jaxpr)

    def fits(self, budget: int) -> bool:
        """Whether it fits, by XLA's figure if that is known and otherwise by the estimate."""
        return self.peak_bytes <= budget and not self.refusal

    def is_near(self, budget: int) -> bool:
        """Whether it fits, or misses by so little that the estimate may be at fault."""
        return self.estimate.peak_bytes <= _NEAR_MISS * budget or self.fits(budget)

    def surely_fits(self, budget: int) -> bool:
        """Whether it would fit, with a margin, even if XLA fused nothing and freed no array."""
        at_most = bound.all_bytes(self.jaxpr) * bound.margin(self.estimate.device)
        return at_most <= budget and self.fits(budget)

    def fits_when_compiled(self, budget: int, unless_sure: bool = False) -> bool:
        """Whether it fits by XLA's figure. `unless_sure` saves the compile if it surely fits."""
        if not (unless_sure and self.surely_fits(budget)):
            self.confirm()
        return self.fits(budget)

    def confirm(self, is_required: bool = False) -> None:
        """Ask XLA for its figure. Where it cannot be asked, raise if the figure `is_required`."""
        if not (self.has_verdict or self.obstacle):
            self.obstacle = xla.obstacle(self.jaxpr, self.estimate) or self._compile()
        if self.obstacle and is_required:
            raise UsageError(f"{self.program.name} cannot be compiled: {self.obstacle}.")

    def _compile(self) -> str | None:
        """Compiles it, and records XLA's figures or its refusal for lack of memory.

        Returns the reason for any other failure. That failure is raised instead if steps have been
        applied and the device is present, since the rewrite may then be at fault.
        """
        program, jaxpr = self.program, self.native or self.jaxpr
        progress.announce(f"Compiling {program.name}, {self.rewrite.summary}".rstrip(", "))
        try:
            self.confirmed = xla.confirm(jaxpr, self.estimate, program.shardings, self.donated)
        except xla.OutOfMemory as error:
            self.confirmed, self.refusal = error.confirmed, str(error)
        except Exception as error:  # JAX has no one type for what a backend cannot lower
            is_present = self.estimate.device.is_present
            if is_present and self.rewrite.steps:
                raise
            reason = source.summarise(error.__cause__ or error).partition("\n")[0].rstrip(".")
            return (
                f"{'' if is_present else 'without the card itself, '}compiling fails with {reason}"
            )
        return None

    def shares(self) -> list[Share]:
        """Returns the temporaries at the peak, from XLA's buffers if the estimate was far off."""
        is_off = self.confirmed and not self.refusal and self.is_misjudged
        own = self._xlas_shares if is_off and self.program.automatic_devices == 1 else None
        return at_peak(self.estimate) if own is None else own

    @functools.cached_property
    def _xlas_shares(self) -> list[Share] | None:
        progress.announce(f"Reading XLA's buffers for {self.program.name}")
        return attribution.at_peak(self.jaxpr, self.estimate, self.program.shardings, self.donated)

    def caveat(self) -> str | None:
        """Returns a note for the user if XLA refused to compile it, or its peak is an estimate.

        On a CPU an estimate gets a note only if there was an obstacle to asking XLA.
        """
        device = self.estimate.device
        if self.refusal:
            return f"XLA refuses to compile it, for lack of memory: {self.refusal}"
        if self.confirmed or not (device.is_accelerator or self.obstacle):
            return None
        reason = self.obstacle or "XLA was not asked"
        doubt = "" if device.is_modelled else f" The estimate can be far off on {device.name}."
        return f"This is jaxmem's estimate, and not XLA's figure: {reason}.{doubt}"
