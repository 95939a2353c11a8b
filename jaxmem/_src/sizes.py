"""Parse and format sizes in bytes."""

import decimal
import math
import numbers
import re
from collections.abc import Callable

from jaxmem._src.errors import UsageError

KIB = 2**10
MIB = 2**20
UNLIMITED = 10**100  # more than any program needs, and still far inside the range of a float

Budget = int | float | str

_PREFIXES = "KMGTPE"
_SIZE = re.compile(
    rf"(?P<number>(\d+\.?\d*|\.\d+)(e[+-]?\d+)?)\s*"
    rf"((?P<percent>%)|(?P<prefix>[{_PREFIXES}])(?P<suffix>B|iB?)?|B|bytes?)?",
    re.IGNORECASE,
)
_EXAMPLES = 'Write a number of bytes, or text such as "512MiB", "2 GB" or "80%".'


def parse_size(size: Budget, capacity: Callable[[], int]) -> int:
    """The bytes that `size` stands for. A percentage is of `capacity()`.

    The result is capped at `UNLIMITED`.
    """
    if isinstance(size, str):
        count = min(_parse_text(size, capacity), UNLIMITED)
    elif isinstance(size, decimal.Decimal):
        count = min(float(size), UNLIMITED) if size.is_finite() else math.nan
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        count = size
    else:
        raise UsageError(f"{size!r} is not a size. {_EXAMPLES}")
    if not 1 <= count < math.inf:
        raise UsageError(f"A size must be finite and at least one byte, not {size!r}. {_EXAMPLES}")
    return min(int(count), UNLIMITED)


def _parse_text(text: str, capacity: Callable[[], int]) -> float:
    match = _SIZE.fullmatch(text.strip().replace("_", ""))
    if match is None:
        raise UsageError(f"Cannot read {text!r} as a size. {_EXAMPLES}")
    number = float(match["number"])
    if match["percent"]:
        if number > 100:
            raise UsageError(f"{text!r} is more than the whole device. Give at most 100%.")
        return number / 100 * capacity()
    if not match["prefix"]:
        return number
    base = 1000 if (match["suffix"] or "").upper() == "B" else 1024
    return number * base ** (_PREFIXES.index(match["prefix"].upper()) + 1)


def format_size(count: float) -> str:
    """Formats bytes with two or three figures and a binary unit, such as "86 KiB" or "1.7 GiB"."""
    if count >= UNLIMITED:
        return "unlimited"
    number, unit = _scaled(count)
    return f"{number:.1f} {unit}" if number < 9.95 and unit != "B" else f"{number:,.0f} {unit}"


def format_need(count: int, limit: int) -> str:
    """Formats `count`, and says how far it is over `limit` if the two would read the same."""
    is_hidden = count > limit and format_size(count) == format_size(limit)
    return format_size(count) + (f", {format_size(count - limit)} too much" if is_hidden else "")


def format_budget(count: float, round_up: bool = True) -> str:
    """Formats `count` bytes as a budget to type, such as "512MiB", rounded up or down."""
    number, unit = _scaled(count)
    if number < 1 and unit != "B" and not round_up:  # write 1000MiB, and not the smaller 0.9GiB
        number, unit = number * 1024, _scaled(count / 2)[1]
    step = 0.1 if number < 10 else 1
    rounding = math.ceil if round_up else math.floor
    return f"{rounding(round(number / step, 9)) * step:g}{unit}"


def _scaled(count: float) -> tuple[float, str]:
    unit = "B"
    for prefix in _PREFIXES:
        if count < 999.5:
            break
        count, unit = count / 1024, f"{prefix}iB"
    return count, unit


def format_seconds(seconds: float) -> str:
    number, unit = (seconds, "s") if seconds >= 1 else (1000 * seconds, "ms")
    return f"{number:,.0f} {unit}" if number >= 10 else f"{number:.2g} {unit}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
