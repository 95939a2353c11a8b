"""The report that users hold: its JSON form, and its views, which are imported when needed."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import cattrs

from jaxmem._src.cost.holders import Label
from jaxmem._src.errors import UsageError
from jaxmem._src.jaxprs.source import Frame
from jaxmem._src.reports.contents import Contents

if TYPE_CHECKING:
    from rich.console import RenderableType

SCHEMA = 1

_JSON = cattrs.Converter(forbid_extra_keys=True, unstruct_collection_overrides={tuple: list})
_JSON.register_unstructure_hook(Label, str)
_JSON.register_structure_hook(Label, lambda text, _: Label(*text.split(": ", 1)))
_JSON.register_unstructure_hook(Frame, Frame._asdict)
_JSON.register_structure_hook(Frame, lambda fields, _: Frame(**fields))


class Report(Contents):
    """What `jaxmem.inspect` found. Print it, or read its fields; docs/api.md lists them."""

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON-ready data, which every later version of jaxmem can read."""
        return {"schema": SCHEMA, **_JSON.unstructure(self)}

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
            return _JSON.structure({key: data[key] for key in data.keys() - {"schema"}}, cls)
        except cattrs.BaseValidationError as error:
            faults = "; ".join(cattrs.transform_error(error))
            raise UsageError(f"This jaxmem report is damaged: {faults}") from error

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
