import dataclasses

import jax
import jax.numpy as jnp
import pytest
from helpers import W, f32, gradient_peak, rollout

import jaxmem
from jaxmem._src.cost import xla
from jaxmem.testing import assert_fits

pytestmark = pytest.mark.filterwarnings("error:jaxmem")


@pytest.fixture
def misjudge(monkeypatch):
    """Makes XLA's figure a multiple of what it is, so that the estimate is far off."""
    confirm = xla.confirm

    def by(factor):
        def scaled(*args):
            figure = confirm(*args)
            return dataclasses.replace(figure, peak_bytes=int(factor * figure.peak_bytes))

        monkeypatch.setattr(xla, "confirm", scaled)

    return by


@pytest.mark.slow
@pytest.mark.parametrize("fn", [rollout, jax.grad(rollout)])
def test_a_low_estimate_passes_only_with_confirm_false(fn, misjudge):
    misjudge(10)
    with pytest.raises(AssertionError, match="XLA's own figure"):
        assert_fits(fn, (W,), "64MiB")
    assert_fits(fn, (W,), "64MiB", confirm=False)


def test_a_high_estimate_fails_only_with_confirm_false(misjudge):
    misjudge(0.1)
    assert_fits(rollout, (W,), "4MiB")
    with pytest.raises(AssertionError, match=r"limit is 4\.0 MiB"):
        assert_fits(rollout, (W,), "4MiB", confirm=False)


def test_the_limit_holds_to_the_byte():
    peak = gradient_peak(rollout, W)
    assert_fits(rollout, (W,), peak)
    with pytest.raises(AssertionError, match=f"{peak:,} bytes"):
        assert_fits(rollout, (W,), peak - 1)


def test_the_function_is_traced_once():
    calls = []

    def loss(w):
        calls.append(w)
        return rollout(w)

    assert_fits(loss, (W,), "14MiB")
    assert len(calls) == 1


def check_under_a_named_vmap(budget, **options):
    def check(w):
        assert_fits(lambda w: jax.lax.psum(rollout(w), "rows"), (w,), budget, **options)

    jax.vmap(check, axis_name="rows")(jnp.stack([W, W]))


def test_under_a_named_vmap_the_estimate_decides_with_a_warning():
    with pytest.warns(RuntimeWarning, match="only the estimate") as caught:
        check_under_a_named_vmap("1GiB")
    assert caught[0].filename == __file__
    with pytest.warns(RuntimeWarning), pytest.raises(AssertionError, match="limit is"):
        check_under_a_named_vmap("1MiB")
    check_under_a_named_vmap("1GiB", confirm=False)
    with pytest.raises(jaxmem.JaxmemError, match="cannot be compiled"):
        check_under_a_named_vmap("1GiB", confirm=True)


def test_a_kernel_that_this_backend_lacks_is_estimated_with_a_warning():
    with pytest.warns(RuntimeWarning, match="only the estimate.*no_such_kernel"):
        assert_fits(jax.ffi.ffi_call("no_such_kernel", f32(8)), (f32(8),), "1MiB", grad=False)


def test_a_program_whose_size_would_overflow_in_xla_fails_on_its_estimate():
    with pytest.warns(RuntimeWarning, match="too much"), pytest.raises(AssertionError, match="EiB"):
        assert_fits(lambda w: rollout(w, 10**9), (f32(2**31),), "1TiB")
