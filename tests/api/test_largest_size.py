"""`jaxmem.largest_size`, and the search under it."""

import math

import jax.numpy as jnp
import pytest
from helpers import MIB, W, f32, gradient_peak, rollout, xla_memory
from jax import lax

import jaxmem
from jaxmem._src.cost import cards, xla
from jaxmem._src.planning.threshold import MOST, Probe, largest_that_fits

SHAPES = {
    "linear": lambda n: 5e7 + 1e5 * n,
    "square": lambda n: 1e6 + 4 * n * n,
    "root": lambda n: 1e6 * n**0.5,
    "stairs": lambda n: 1e6 * 2 ** math.ceil(math.log2(n)),
    "flat at first": lambda n: max(5e8, 10 * n),
    "only one": lambda n: 1e9 * n,
    "none": lambda n: 2e9 + n,
    "all": lambda n: 100,
}


@pytest.mark.parametrize("hides_fits", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_search_finds_the_threshold_in_few_probes(shape, hides_fits):
    peak, budget, asked = SHAPES[shape], 2**30, []

    def probe(size):
        asked.append(size)
        fits = peak(size) <= budget
        return Probe(fits, None if fits and hides_fits else int(peak(size)))

    size = largest_that_fits(probe, budget, 8, 0.01)
    assert size == 0 or peak(size) <= budget
    assert size == MOST or peak(int(1.01 * size) + 1) > budget
    assert len(asked) == len(set(asked)) <= 20


def test_the_largest_width_fits_by_xla_and_nothing_is_allocated():
    def loss(w):
        return rollout(w, 4)

    n = jaxmem.largest_size(loss, lambda n: (jnp.ones((n, 1000)),), "1TiB")
    assert (
        gradient_peak(loss, f32(n, 1000)) <= 2**40 < gradient_peak(loss, f32(int(1.011 * n), 1000))
    )


def test_xla_corrects_an_estimate_that_is_off(monkeypatch):
    for times in 3, 0.2:
        confirmed = lambda _, needs, *rest, times=times: xla.Confirmed(  # noqa: E731
            int(times * needs.peak_bytes), 0
        )
        monkeypatch.setattr(xla, "confirm", confirmed)
        n = jaxmem.largest_size(jnp.sum, lambda n: (f32(n),), MIB, grad=False)
        assert 0.98 <= times * 4 * n / MIB <= 1


def test_shrinking_allows_more_steps():
    def steps(n):
        return W, n

    def stacked(w, n):
        return rollout(w[:512], n) + jnp.sort(jnp.arange(n) * w[0])[0]

    plain = jaxmem.largest_size(stacked, steps, MIB, confirm=False)
    shrunk = jaxmem.largest_size(stacked, steps, MIB, shrink=True)
    assert shrunk > 20 * plain > 0
    assert jaxmem.shrink(stacked, MIB).plan(W, shrunk).peak_bytes <= MIB


def test_it_takes_the_options_of_inspect():
    def step(x, *, rate):
        return x * rate

    options = {"kwargs": {"rate": 2}, "grad": False, "donate_argnums": 0}
    n = jaxmem.largest_size(step, lambda n: (f32(n),), MIB, **options)
    assert 0.98 * MIB <= xla_memory(lambda x: x * 2, f32(n)).argument_size_in_bytes <= MIB


def test_it_says_where_size_one_does_not_fit():
    with pytest.raises(jaxmem.BudgetError, match="Not even size 1 fits") as caught:
        jaxmem.largest_size(lambda w, x: (w * x.sum()).sum(), lambda n: (W, f32(n)), 1000)
    assert caught.value.smallest_bytes > W.nbytes


def test_a_misspelt_option_is_named():
    with pytest.raises(jaxmem.JaxmemError, match="has_auxx"):
        jaxmem.largest_size(jnp.sum, lambda n: (f32(n),), MIB, has_auxx=True)


def test_it_says_where_no_size_is_too_large():
    with pytest.raises(jaxmem.JaxmemError, match="No size is too large"):
        jaxmem.largest_size(jnp.sum, lambda n: (W,), MIB)


def test_it_warns_where_the_answer_could_not_be_confirmed(monkeypatch):
    monkeypatch.setattr(cards, "compile_only_devices", lambda card, count=1: [])
    with pytest.warns(RuntimeWarning, match="estimate alone.*plugin"):
        n = jaxmem.largest_size(jnp.sum, lambda n: (f32(n),), MIB, device="t4")
    assert n == pytest.approx(MIB / 8, rel=0.02)


@pytest.mark.parametrize(
    ("fn", "make_args", "words"),
    [
        (jnp.sum, (W,), "make_args is a function"),
        (jnp.sum, f32, "tuple of all the arguments"),
        (lambda x: x.reshape(3, -1).sum(), lambda n: (f32(n),), "At size 8: Cannot trace"),
        (lambda x: lax.while_loop(jnp.any, jnp.sin, x).sum(), lambda n: (f32(n),), "shrink=True"),
    ],
)
def test_bad_input_gets_a_clear_error(fn, make_args, words):
    with pytest.raises(jaxmem.JaxmemError, match=words):
        jaxmem.largest_size(fn, make_args, MIB)


def layers(ws, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, ws)[0].sum()


def rows(n):
    return f32(24, 64, 64), f32(n, 64)


def test_a_multiple_is_the_largest_that_fits():
    any_size = jaxmem.largest_size(layers, rows, "8MiB")
    assert jaxmem.largest_size(layers, rows, "8MiB", multiple_of=64) == any_size // 64 * 64
    with pytest.raises(jaxmem.BudgetError, match="Not even size 4,096 fits"):
        jaxmem.largest_size(layers, rows, "8MiB", multiple_of=4096)


def test_accumulation_is_told_and_can_be_left_out():
    at_once = jaxmem.largest_size(layers, rows, "8MiB", shrink=True, remedies=["checkpoint-loop"])
    with pytest.warns(UserWarning, match=r"any batch fits .* micro-batches have up to \d+ rows"):
        most = jaxmem.largest_size(layers, rows, "8MiB", shrink=True)
    assert at_once < 4 * MIB / 256 < most < 8 * MIB / 256
    assert jaxmem.shrink(layers, "8MiB").plan(*rows(most)).confirmed


@pytest.mark.parametrize(
    ("options", "words"),
    [({"multiple_of": 0}, "positive int"), ({"remedies": ["tile"]}, "shrink=True")],
)
def test_options_that_make_no_sense_are_refused(options, words):
    with pytest.raises(jaxmem.JaxmemError, match=words):
        jaxmem.largest_size(layers, rows, "8MiB", **options)
