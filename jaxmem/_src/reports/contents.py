"""What a report holds, as plain data. Its views and its JSON form read nothing else."""

import dataclasses

from jaxmem._src.cost.holders import Holder
from jaxmem._src.cost.timeline import Moment
from jaxmem._src.cost.xla import Confirmed
from jaxmem._src.jaxprs.source import Stack


@dataclasses.dataclass(frozen=True)
class Finding:
    """A cause of high memory, or a mistake, and the lines that it is in."""

    code: str
    message: str
    bytes: int | None = None
    stack: Stack = ()


@dataclasses.dataclass(frozen=True)
class Option:
    """A way to lower the peak.

    Attributes:
      peak_bytes: None where the option does not apply.
      relative_time: its time, divided by that of the program as written.
      how: the line to type.
      why_not: why it does not apply or does not help.
      confirmed: whether `peak_bytes` rests on XLA's figure, and not on the estimate.
      reasons: what in the user's code allows or calls for it, with the line that does it by hand.
      seconds: its measured time. If that is None, `relative_time` is a prediction.
    """

    remedies: tuple[str, ...]
    summary: str
    peak_bytes: int | None = None
    relative_time: float | None = None
    recommended: bool = False
    how: str | None = None
    why_not: str | None = None
    confirmed: bool = False
    reasons: tuple[str, ...] = ()
    seconds: float | None = None

    @property
    def fits(self) -> bool:
        return self.recommended or bool(self.how and not self.why_not)


@dataclasses.dataclass(frozen=True, repr=False)
class Contents:
    """The fields of a `Report`."""

    name: str
    kind: str
    peak_bytes: int | None = None
    temp_bytes: int | None = None
    residual_bytes: int | None = None
    value_peak_bytes: int | None = None
    budget_bytes: int | None = None
    fits: bool | None = None
    confirmed: Confirmed | None = None
    holders: tuple[Holder, ...] = ()
    findings: tuple[Finding, ...] = ()
    options: tuple[Option, ...] = ()
    notes: tuple[str, ...] = ()
    roles: tuple[Holder, ...] = ()
    timeline: tuple[Moment, ...] = ()
    device: str | None = None
    unconfirmed_bytes: int = 0


def decisive_bytes(report: Contents) -> int | None:
    """Returns XLA's peak if known, and else the estimate. The verdict and the holders use it."""
    return (report.confirmed or report).peak_bytes
