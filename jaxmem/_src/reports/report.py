"""A diagnosis as plain data, and its JSON form."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxmem._src.cost.holders import Holder
from jaxmem._src.cost.timeline import Moment
from jaxmem._src.cost.xla import Confirmed
from jaxmem._src.errors import UsageError
from jaxmem._src.jaxprs.source import Frame, Stack

if TYPE_CHECKING:
    from rich.console import RenderableType

SCHEMA = 1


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
      relative_time: predicted, over the time of the gradient as written.
      how: the line to type.
      why_not: why it does not apply or does not help.
    """

    remedies: tuple[str, ...]
    summary: str
    peak_bytes: int | None = None
    relative_time: float | None = None
    recommended: bool = False
    how: str | None = None
    why_not: str | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `jaxmem.inspect` found. Print it, or read its fields; docs/api.md lists them."""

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

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON-ready data, which every later version of jaxmem can read."""
        return {"schema": SCHEMA, **_plain(self)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Report":
        """The inverse of `to_dict`."""
        schema = data.get("schema") if isinstance(data, Mapping) else None
        if not isinstance(schema, int):
            raise UsageError(
                'This is not a jaxmem report: it has no "schema". In the output of '
                '`jaxmem report --format json`, each item of "reports" is one.'
            )
        if schema > SCHEMA:
            raise UsageError(f"This report has schema {schema}. Upgrade jaxmem to read it.")
        try:
            return _load(cls, {key: value for key, value in data.items() if key != "schema"})
        except (TypeError, AttributeError) as error:
            raise UsageError(f"This jaxmem report is damaged: {error}") from error

    def to_html(self) -> str:
        """The report as one page, which needs no network and no JavaScript."""
        from jaxmem._src.reports import html

        return html.page([self])

    def _repr_html_(self) -> str:
        from jaxmem._src.reports import html

        return html.fragment([self])

    def __rich__(self) -> "RenderableType":
        from jaxmem._src.reports import text

        return text.render(self)

    def __repr__(self) -> str:
        from jaxmem._src.reports import text

        return text.plain(self)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {
            field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)
        }
    if isinstance(value, Frame):
        return value._asdict()
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


_FIELD_TYPES: dict[str, type] = {
    "confirmed": Confirmed,
    "holders": Holder,
    "parts": Holder,
    "roles": Holder,
    "timeline": Moment,
    "stack": Frame,
    "findings": Finding,
    "options": Option,
}


def _load(kind: Any, data: Any) -> Any:
    if isinstance(data, list | tuple):
        return tuple(_load(kind, item) for item in data)
    if kind is None or data is None:
        return data
    return kind(**{key: _load(_FIELD_TYPES.get(key), value) for key, value in data.items()})
