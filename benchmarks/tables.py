"""A benchmark's results as plain data, and as a table in Markdown."""

import importlib.metadata
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypedDict

PUBLISHED = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"

# How a column's figures are printed.
WHOLE, TENTHS, RATIO, SHARE, ERROR, TEXT = "{:,.0f}", "{:,.1f}", "{:.2f}x", "{:.1%}", "{:.0e}", "{}"

Row = Sequence[Any]  # its name, and then a figure or None for each further column


class Table(TypedDict):
    jax: str
    columns: dict[str, str]  # from each title to its format
    rows: list[Row]


def benchmark(columns: dict[str, str], averaged: Sequence[str] = ()) -> Callable[[Any], Any]:
    """Marks a function that yields rows. The `averaged` columns get a geometric mean."""

    def mark(rows: Any) -> Any:
        rows.columns, rows.averaged = columns, averaged
        return rows

    return mark


def measure(rows: Any) -> Table:
    """Runs a benchmark, and prints each row as it comes."""
    table = Table(jax=importlib.metadata.version("jax"), columns=rows.columns, rows=[])
    print(markdown(table))
    for row in _with_means(rows):
        table["rows"].append([float(f"{x:.5g}") if isinstance(x, float) else x for x in row])
        print(markdown(table).splitlines()[-1], flush=True)
    print()
    return table


def _with_means(rows: Any) -> Iterator[Row]:
    seen = []
    for row in rows():
        seen.append(row)
        yield row
    if rows.averaged:
        columns = [*zip(rows.columns, zip(*seen, strict=True), strict=True)][1:]
        means = (
            statistics.geometric_mean(filter(None, figures)) if title in rows.averaged else None
            for title, figures in columns
        )
        yield "geometric mean", *means


def markdown(table: Table) -> str:
    forms = table["columns"].values()
    body = (
        ["" if x is None else form.format(x) for form, x in zip(forms, row, strict=True)]
        for row in table["rows"]
    )
    lines = table["columns"], ("---" if form == TEXT else "--:" for form in forms), *body
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def ratios(old: Table, new: Table) -> Table:
    """Returns each number of `new` over that in the same row and column of `old`."""
    name, *others = new["columns"]
    titles = [t for t in others if t in old["columns"] and new["columns"][t] not in (TEXT, ERROR)]
    before, after = (
        {row[0]: dict(zip(table["columns"], row, strict=True)) for row in table["rows"]}
        for table in (old, new)
    )
    rows: list[Row] = [
        [key, *(_ratio(after[key][title], before[key][title]) for title in titles)]
        for key in after
        if key in before
    ]
    return Table(jax=new["jax"], columns={name: TEXT} | dict.fromkeys(titles, RATIO), rows=rows)


def _ratio(new: float | None, old: float | None) -> float | None:
    return None if new is None or not old else new / old


def filled_in(page: str, results: dict[str, Table]) -> str:
    """Returns the page with each table between its `<!-- name -->` and the next `<!-- end -->`."""

    def block(match: re.Match[str]) -> str:
        name, table = match[1], results[match[1]]
        source = f"From `python -m benchmarks run {name}`, on JAX {table['jax']}."
        return f"<!-- {name} -->\n{markdown(table)}\n\n{source}\n<!-- end -->"

    return re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", block, page, flags=re.DOTALL)
