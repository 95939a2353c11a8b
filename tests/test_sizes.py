import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmem import JaxmemError
from jaxmem._src.memory import device
from jaxmem._src.sizes import format_budget, format_size, parse_size


def parse(size):
    return parse_size(size, capacity=lambda: 1000)


@pytest.mark.parametrize(
    ("size", "count"),
    [
        (4096, 4096),
        (2e9, 2 * 10**9),
        ("2 gb", 2 * 10**9),
        ("2GiB", 2 * 2**30),
        ("1.5G", 3 * 2**29),
        (" 512 mib ", 2**29),
        ("64Mi", 2**26),
        ("1e3", 1000),
        ("1_000 bytes", 1000),
        ("80%", 800),
    ],
)
def test_sizes_are_read_as_people_type_them(size, count):
    assert parse(size) == count


@pytest.mark.parametrize(
    "size",
    ["", "lots", "-1GB", "1,5G", "2 GB GB", "120%", "0%", 0, 0.5, -3, float("inf"), True, [1]],
)
def test_a_bad_size_is_refused_by_name(size):
    with pytest.raises(JaxmemError) as caught:
        parse(size)
    assert repr(size) in str(caught.value)


@pytest.mark.parametrize(
    ("count", "text"),
    [(0, "0 B"), (88_000, "86 KiB"), (1020 * 2**20, "1.0 GiB"), (10**14, "91 TiB")],
)
def test_sizes_print_with_few_figures(count, text):
    assert format_size(count) == text


@settings(derandomize=True, database=None)
@given(st.integers(1, 2**50))
def test_a_suggested_budget_is_just_above_the_figure(count):
    assert count <= parse(format_budget(count)) <= 1.12 * count


def test_a_container_limit_lowers_the_capacity(tmp_path, monkeypatch):
    unlimited, limited = tmp_path / "unlimited", tmp_path / "limited"
    unlimited.write_text("max\n")
    limited.write_text("1000000\n")
    monkeypatch.setattr(device, "_accelerator_stats", dict)
    monkeypatch.setattr(device, "_CONTAINER_LIMITS", (unlimited, tmp_path / "none", limited))
    assert device.budget_bytes(None) == 800_000
