"""Reports as a page, or as part of a notebook. The template escapes every string."""

import functools
import importlib.resources
from collections.abc import Sequence

import jinja2

from jaxmem._src.reports import charts, text
from jaxmem._src.reports.contents import Contents, decisive_bytes
from jaxmem._src.sizes import format_size


def page(reports: Sequence[Contents]) -> str:
    return _template().render(reports=reports, is_page=True).lstrip()


def fragment(reports: Sequence[Contents]) -> str:
    """Returns HTML that has no ids and styles only itself, so a notebook can show many reports."""
    return _template().render(reports=reports, is_page=False)


@functools.cache
def _template() -> jinja2.Template:
    folder = importlib.resources.files(__package__)
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["size"] = format_size
    helpers = {
        "basis_of_times": text.basis_of_times,
        "charts": charts,
        "claim_of": text.claim_of,
        "decisive_bytes": decisive_bytes,
        "lack_of_cure": text.lack_of_cure,
        "lack_of_figure": text.lack_of_figure,
        "need_of": text.need_of,
        "source_of": text.source_of,
        "time_of": text.time_of,
        "style": (folder / "page.css").read_text(encoding="utf-8"),
    }
    return environment.from_string((folder / "page.html").read_text(encoding="utf-8"), helpers)
