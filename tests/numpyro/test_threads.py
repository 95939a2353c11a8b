import concurrent.futures
import contextvars
import functools
import sys
import time

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import HMC, SVI, Predictive, Trace_ELBO, autoguide, util
from numpyro.infer.util import get_potential_fn, potential_energy

import jaxmem
from jaxmem._src import compat
from jaxmem._src.numpyro import compat as numpyro_compat

KEY, POINT = jax.random.key(0), {"x": jnp.float32(3.0)}
ENERGY = pytest.approx(5.4189, abs=1e-3)


def model():
    numpyro.sample("x", dist.Normal())


def stand_in(model, args, kwargs, params, enum=False):
    return -params["x"]


def in_another_thread(fn):
    """It gets this thread's context variables, as under `asyncio.to_thread`."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return pool.submit(contextvars.copy_context().run, fn).result()


def from_a_kernel():
    kernel = HMC(model)
    kernel.init(KEY, 1, None, (), {})
    return kernel._potential_fn_gen()


def from_a_guide():
    guide = autoguide.AutoLaplaceApproximation(model)
    numpyro.handlers.seed(guide, 0)()
    return guide._potential_fn


SET_UPS = [
    lambda: functools.partial(util.potential_energy, model, (), {}),
    lambda: get_potential_fn(model, {})[0],
    from_a_kernel,
    from_a_guide,
]


@pytest.mark.parametrize("set_up", SET_UPS)
def test_only_what_this_thread_sets_up_keeps_the_replacement(set_up):
    with numpyro_compat.potential_energy_as(stand_in):
        ours, theirs = set_up(), in_another_thread(set_up)
        assert in_another_thread(lambda: theirs(POINT)) == ENERGY
    assert theirs(POINT) == ENERGY
    assert ours(POINT) == in_another_thread(lambda: ours(POINT)) == -3


def test_a_module_that_is_imported_meanwhile_gets_the_stock_function():
    names = {}
    with numpyro_compat.potential_energy_as(stand_in):
        exec("from numpyro.infer.util import potential_energy", names)
    assert names["potential_energy"] is potential_energy


def test_numpyro_is_put_back_after_an_error_in_a_nested_block():
    before = dict(vars(util))
    with numpyro_compat.potential_energy_as(stand_in):
        with pytest.raises(KeyError), numpyro_compat.potential_energy_as(print):
            raise KeyError
        assert util.potential_energy is stand_in
    assert (vars(util), type(util)) == (before, type(sys))


def test_a_hook_does_not_follow_the_context_into_another_thread():
    seen = []
    with compat.observing_equations(seen.append):
        in_another_thread(lambda: jax.make_jaxpr(lambda x: jax.lax.sin(x))(1.0))
    assert seen == []


def slow_model(size):
    time.sleep(0.02)  # lets another thread in while the handlers are on the stack
    numpyro.sample("x", dist.Normal(jnp.zeros(size)).to_event())
    time.sleep(0.02)


def assert_same_in_threads(fn, cases):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert [*pool.map(fn, cases)] == [*map(fn, cases)]


def test_threads_can_inspect_at_once():
    svi = SVI(slow_model, autoguide.AutoNormal(slow_model), numpyro.optim.SGD(1), Trace_ELBO())
    predictive = Predictive(slow_model, num_samples=3)
    cases = [(svi, (100,)), (slow_model, (10,)), (predictive, (50,)), (svi, (1000,))]
    assert_same_in_threads(lambda case: jaxmem.numpyro.inspect(*case).peak_bytes, cases)


def test_threads_can_share_a_shrunk_predictive():
    predictive = jaxmem.numpyro.shrink(Predictive(slow_model, num_samples=3), "1MiB")
    assert_same_in_threads(lambda size: predictive(KEY, size)["x"].tolist(), [1, 2, 3])
