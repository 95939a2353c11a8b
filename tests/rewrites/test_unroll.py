import jax
import jax.numpy as jnp
import pytest
from helpers import MIB, assert_close, f32, use_device
from jax import lax

import jaxmem
from jaxmem._src.cost import device
from jaxmem._src.jaxprs import walk


def epidemic(rates, unroll=1):
    def day(state, _):
        s, i = state
        new = 0.01 * jnp.exp(rates) * s * i.mean()
        return (s - new, i + new - 0.005 * i), jnp.log(new.sum())

    start = jnp.ones_like(rates), jnp.full_like(rates, 1e-3)
    return jnp.mean(lax.scan(day, start, length=1000, unroll=unroll)[1] ** 2)


RATES = jnp.linspace(-0.1, 0.1, 512)


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.slow
def test_short_steps_are_unrolled_within_their_blocks(is_whole, monkeypatch):
    use_device(monkeypatch, speeds=device.GPU.speeds, gains_by_unrolling=True)
    plain = jax.value_and_grad(epidemic)
    small = jaxmem.shrink(plain if is_whole else epidemic, MIB)
    assert small.plan(RATES).remedies == ("unroll", "checkpoint-loop")
    ours = small if is_whole else jax.value_and_grad(small)
    scans = walk.find(jax.make_jaxpr(ours)(RATES), "scan")
    innermost = (eqn for eqn, _ in scans if not walk.find(eqn.params["jaxpr"], "scan"))
    assert {eqn.params["unroll"] for eqn in innermost} == {16}
    assert_close(jax.jit(ours)(RATES), jax.jit(plain)(RATES))


def test_nothing_is_unrolled_on_a_cpu():
    assert jaxmem.shrink(epidemic, MIB).plan(RATES).remedies == ("checkpoint-loop",)


@pytest.mark.parametrize(
    ("loss", "size"), [(epidemic, 2**26), (lambda rates: epidemic(rates, unroll=2), 512)]
)
def test_long_steps_and_the_users_own_choice_are_left(loss, size):
    budget = 2000 * size
    report = jaxmem.inspect(loss, (f32(size),), budget=budget, confirm=False, device="h100")
    assert report.options[0].remedies == ("checkpoint-loop",)
