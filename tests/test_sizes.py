from decimal import Decimal
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, f32, rollout
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmem
from jaxmem import JaxmemError
from jaxmem._src.sizes import UNLIMITED, format_budget, format_size, parse_size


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
        (np.uint64(2**64 - 1), 2**64 - 1),
        (np.float16(512), 512),
        (Fraction(9, 2), 4),
        (Decimal("2e9"), 2 * 10**9),
    ],
)
def test_sizes_are_read_as_people_type_them(size, count):
    assert parse(size) == count


@pytest.mark.parametrize(
    "size",
    [
        *("", "lots", "-1GB", "1,5G", "2 GB GB", "120%", "0%", "1e400%", "inf", True, [1]),
        *(0, 0.5, -3, -(10**400), float("inf"), float("nan"), Decimal("inf"), Decimal("nan")),
    ],
    ids=lambda size: repr(size)[:20],
)
def test_a_bad_size_is_refused_by_name(size):
    with pytest.raises(JaxmemError) as caught:
        parse(size)
    assert repr(size) in str(caught.value)


@pytest.mark.parametrize(
    "size",
    [10**400, 1e308, "1e400", "1e300EiB", "9" * 400, Fraction(10**400, 3), Decimal("1e999999")],
    ids=lambda size: repr(size)[:20],
)
def test_a_size_beyond_any_program_is_unlimited(size):
    assert parse(size) == UNLIMITED


def test_everything_fits_an_unlimited_budget():
    report = jaxmem.inspect(lambda w: rollout(w, 10**9), (f32(2**50),), budget=10**400)
    assert report.peak_bytes > 2**64
    assert "Fits the unlimited budget" in " ".join(str(report).split())
    assert "Fits the unlimited budget" in report.to_html()
    assert jaxmem.Report.from_dict(report.to_dict()) == report


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, budget: jaxmem.shrink(rollout, budget)(w),
        lambda w, budget: jaxmem.fori_loop(0, 5, lambda i, u: u * w, w, budget=budget).sum(),
        lambda w, budget: jaxmem.sum_map(jnp.sin, w, budget=budget),
    ],
)
def test_an_unlimited_budget_gives_the_same_gradient(fn):
    w = jnp.linspace(0.1, 0.9, 4)
    assert_close(jax.grad(fn)(w, 10**400), jax.grad(fn)(w, "1GiB"))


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
