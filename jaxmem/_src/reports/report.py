"""The report that users hold: its JSON form, and its views, which are imported when needed."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxmem._src.cost.holders import Holder, Label
from jaxmem._src.cost.timeline import Moment
from jaxmem._src.cost.xla import Confirmed
from jaxmem._src.errors import UsageError
from jaxmem._src.jaxprs.source import Frame
from jaxmem._src.reports.contents import Contents, Finding, Option

if TYPE_CHECKING:
    from rich.console import RenderableType

SCHEMA = 1


class Report(Contents):
    """What `jaxmem.inspect` found. Print it, or read its fields; docs/api.md lists them."""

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
        return {each.name: _plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, Frame):
        return value._asdict()
    if isinstance(value, Label):
        return str(value)
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


_FIELD_TYPES: dict[str, type] = dict.fromkeys(["holders", "parts", "roles"], Holder)
_FIELD_TYPES |= {"findings": Finding, "options": Option, "timeline": Moment}
_FIELD_TYPES |= {"confirmed": Confirmed, "label": Label, "stack": Frame}


def _load(kind: Any, data: Any) -> Any:
    if isinstance(data, list | tuple):
        return tuple(_load(kind, item) for item in data)
    if kind is None or data is None or isinstance(data, bool):
        return data
    if kind is Label:
        return Label(*data.split(": ", 1))
    return kind(**{key: _load(_FIELD_TYPES.get(key), value) for key, value in data.items()})
