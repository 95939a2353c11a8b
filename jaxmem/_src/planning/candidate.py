"""What a rewritten program costs: by the estimate at first, and by XLA once that has been asked."""

import functools
from typing import NamedTuple

from jaxmem._src import progress
from jaxmem._src.compat import Jaxpr
from jaxmem._src.cost import attribution, bound, xla
from jaxmem._src.cost.shares import Share, at_peak
from jaxmem._src.errors import UsageError
from jaxmem._src.jaxprs import source, walk
from jaxmem._src.rewrites.steps import Stage

_FAR_OFF = 0.25  # if the estimate is off by more, XLA's buffers say what holds the memory


class Timing(NamedTuple):
    """A measured time, and that over the time of the program as written, if that can run."""

    seconds: float
    relative: float | None


class Candidate:
    """A stage that might become the plan, with the memory and the time that it needs.

    Attributes:
      weakness, is_last_resort, has_rival: as in the `Proposal` that it came from.
      confirmed: XLA's figures, once it has compiled this.
      out_of_memory: XLA's error message, if it would not compile this for lack of memory.
      why_unconfirmed: why XLA could not be asked.
      native: the jaxpr that XLA compiles in place of `jaxpr`, if JAX traces the function
        differently without jaxmem.
    """

    confirmed: xla.Confirmed | None = None
    out_of_memory: str | None = None
    why_unconfirmed: str | None = None
    native: Jaxpr | None = None
    timing: Timing | None = None
    has_rival = False

    def __init__(self, stage: Stage, weakness: str | None = None, is_last_resort: bool = False):
        self.stage, self.weakness, self.is_last_resort = stage, weakness, is_last_resort
        self.rewrite, self.jaxpr, self.estimate = stage.rewrite, stage.jaxpr, stage.needs

    @property
    def needs_compiler(self) -> bool:
        """Whether only XLA can give a figure, as for automatic sharding or an unmodelled device."""
        return self.stage.original.automatic_devices > 1 or not self.stage.device.is_modelled

    @property
    def peak_bytes(self) -> int:
        """XLA's peak if known, and else `expected_bytes`. It compiles if nothing else tells."""
        if self.needs_compiler and not self._is_split_evenly:
            self.confirm()
        if self.out_of_memory and not self.confirmed:
            return max(self.estimate.peak_bytes, self.stage.device.capacity() + 1)
        return self.confirmed.peak_bytes if self.confirmed else self.expected_bytes

    @property
    def expected_bytes(self) -> int:
        """The estimate, for one device.

        Automatic axes are taken to split all temporaries, but only for as long as XLA may still be
        asked. That spares a compile of each candidate, and decides no verdict.
        """
        peak, temp, program = (
            self.estimate.peak_bytes,
            self.estimate.temp_bytes,
            self.stage.original,
        )
        if self.why_unconfirmed or not self._is_split_evenly:
            return peak
        return int((peak - temp) * program.share_of_inputs) + temp // program.automatic_devices

    @property
    def _is_split_evenly(self) -> bool:
        return self.stage.device.is_modelled and self.stage.original.share_of_inputs < 1

    @property
    def upper_bound(self) -> float:
        """A peak that it surely stays under, even if XLA fuses nothing and frees no array."""
        return max(bound.all_bytes(self.jaxpr) * bound.margin(self.stage.device), self.peak_bytes)

    @property
    def has_verdict(self) -> bool:
        """Whether XLA has compiled it, or refused to."""
        return bool(self.confirmed or self.out_of_memory)

    @property
    def is_misjudged(self) -> bool:
        error = abs(self.peak_bytes - self.estimate.peak_bytes)
        return error > _FAR_OFF * min(self.peak_bytes, self.estimate.peak_bytes)

    @functools.cached_property
    def length(self) -> int:
        """The number of its equations, which decides how long it takes to compile."""
        return walk.Tally()(self.jaxpr)

    def confirm(self, is_required: bool = False) -> None:
        """Asks XLA for its figure. Where it cannot be asked, raises if the figure `is_required`."""
        if not (self.has_verdict or self.why_unconfirmed):
            self.why_unconfirmed = xla.why_not_ask(self.jaxpr, self.estimate) or self._compile()
        if self.why_unconfirmed and is_required:
            name = self.stage.original.name
            raise UsageError(f"{name} cannot be compiled: {self.why_unconfirmed}.")

    def _compile(self) -> str | None:
        """Compiles it, and records XLA's figures or its refusal for lack of memory.

        Returns the reason for any other failure. That failure is raised instead if steps have been
        applied and the device is present, since the rewrite may then be at fault.
        """
        stage, jaxpr = self.stage, self.native or self.jaxpr
        progress.announce(f"Compiling {stage.original.name}, {self.rewrite.summary}")
        try:
            placement = stage.original.shardings, stage.donated
            self.confirmed = xla.confirm(jaxpr, self.estimate, *placement)
        except xla.OutOfMemory as error:
            self.confirmed, self.out_of_memory = error.confirmed, str(error)
        except Exception as error:  # JAX has no one type for what a backend cannot lower
            if stage.device.is_present and self.rewrite.steps:
                raise
            reason = source.summarise(error.__cause__ or error).partition("\n")[0].rstrip(".")
            place = "" if stage.device.is_present else "without the card itself, "
            return f"{place}compiling fails with {reason}"
        return None

    def shares(self) -> list[Share]:
        """Returns the temporaries at the peak, from XLA's buffers if the estimate was far off."""
        is_off = self.confirmed and not self.out_of_memory and self.is_misjudged
        is_read = is_off and self.stage.original.automatic_devices == 1
        own = self.stage.once(_xlas_shares) if is_read else None
        return at_peak(self.estimate) if own is None else own

    def caveat(self) -> str | None:
        """Returns a note for the user if XLA refused to compile it, or its peak is an estimate.

        On a CPU an estimate gets a note only if something kept XLA from being asked.
        """
        device = self.stage.device
        if self.out_of_memory:
            return f"XLA refuses to compile it, for lack of memory: {self.out_of_memory}"
        if self.confirmed or not (device.is_accelerator or self.why_unconfirmed):
            return None
        reason = self.why_unconfirmed or "XLA was not asked"
        doubt = "" if device.is_modelled else f" The estimate can be far off on {device.name}."
        return f"This is jaxmem's estimate, and not XLA's figure: {reason}.{doubt}"


def _xlas_shares(stage: Stage) -> list[Share] | None:
    progress.announce(f"Reading XLA's buffers for {stage.original.name}")
    return attribution.at_peak(stage.jaxpr, stage.needs, stage.original.shardings, stage.donated)
