import json

from benchmarks import tables
from benchmarks.tables import ERROR, RATIO, TEXT, WHOLE


def test_the_manual_shows_the_published_results():
    page, results = tables.PAGE.read_text("utf-8"), json.loads(tables.PUBLISHED.read_bytes())
    assert tables.filled_in(page, results) == page
    assert all(f"<!-- {name} -->" in page for name in results)


def test_a_table_gets_its_means_and_keeps_its_gaps():
    @tables.benchmark({"Model": TEXT, "MiB": WHOLE, "Time": RATIO}, averaged=["Time"])
    def rows():
        yield from [("a", 1234.4, 0.5), ("b", 2.0, 8.0), ("refused", 3.0, None)]

    assert tables.markdown(tables.measure(rows)).splitlines()[2:] == [
        "| a | 1,234 | 0.50x |",
        "| b | 2 | 8.00x |",
        "| refused | 3 |  |",
        "| geometric mean |  | 2.00x |",
    ]


def test_two_runs_are_compared_where_they_have_the_same_rows():
    columns = {"Model": TEXT, "MiB": WHOLE, "Error": ERROR}
    old = {"jax": "1", "columns": columns, "rows": [["a", 10, 1e-7], ["b", None, 0], ["c", 1, 0]]}
    new = {"jax": "2", "columns": columns, "rows": [["b", 4, 0], ["a", 5, 1e-6], ["d", 1, 0]]}
    assert tables.ratios(old, new)["rows"] == [["b", None], ["a", 0.5]]
