import logging
import pickle

import jax
import jax.numpy as jnp
import models
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from helpers import KIB, MIB, assert_close, xla_memory
from models import Y
from numpyro.infer import (
    HMC,
    HMCECS,
    MCMC,
    NUTS,
    SA,
    SVI,
    BarkerMH,
    DiscreteHMCGibbs,
    HMCGibbs,
    MixedHMC,
    Trace_ELBO,
    autoguide,
)
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.util import potential_energy

import jaxmem
from jaxmem.numpyro import shrink

pytestmark = pytest.mark.slow

KEY = jax.random.key(1)
FORWARD = {"remedies": ["forward-mode"]}


def mcmc_of(kernel, warmup=3, draws=3, **options):
    return MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False, **options)


def sample(kernel, *args, **options):
    mcmc = mcmc_of(kernel, **options)
    mcmc.run(KEY, *args)
    return mcmc.get_samples(), mcmc.get_extra_fields()


def short_hmc(model, **options):
    """With a fixed step, rounding errors do not grow into another trajectory."""
    fixed = {"step_size": 0.1, "adapt_step_size": False, "trajectory_length": 0.3}
    return HMC(model, **fixed, **options)


def step_bytes(kernel, key, *args):
    """XLA's figure for the temporaries of one step of a sampler."""
    state = jax.eval_shape(lambda: kernel.init(key, 3, None, args, {}))
    return xla_memory(lambda state: kernel.sample(state, args, {}), state).temp_size_in_bytes


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, logger="jaxmem")
    return caplog


@pytest.fixture(scope="module")
def stock_draws():
    return sample(NUTS(models.looped, step_size=0.1, adapt_step_size=False), Y)


@pytest.mark.parametrize(
    ("remedy", "words"), [("forward-mode", "forward mode"), ("checkpoint-loop", "checkpoint")]
)
def test_each_remedy_gives_the_stock_draws_and_logs_one_line(remedy, words, stock_draws, log):
    kernel = NUTS(models.looped, step_size=0.1, adapt_step_size=False)
    small = shrink(kernel, "512KiB", remedies=[remedy])
    assert_close(sample(small, Y), stock_draws, 2e-3)
    (line,) = log.messages
    assert words in line
    assert isinstance(small, NUTS)
    assert kernel._sample_fn is None
    assert numpyro.infer.util.potential_energy is potential_energy


def test_a_model_that_fits_runs_as_stock(stock_draws, log):
    small = shrink(NUTS(models.looped, step_size=0.1, adapt_step_size=False), "1GiB")
    jax.tree.map(np.testing.assert_array_equal, sample(small, Y), stock_draws)
    assert ["runs as it is" in line for line in log.messages] == [True]


def test_a_model_with_a_while_loop_samples_its_known_posterior():
    with pytest.raises(ValueError, match="Reverse-mode"):
        sample(NUTS(models.unreversed), Y)
    kernel = NUTS(models.unreversed, find_heuristic_step_size=True, dense_mass=[("mean",)])
    mean = sample(shrink(kernel, "1MiB"), Y, warmup=300, draws=3000)[0]["mean"]
    assert float(mean.mean()) == pytest.approx(float(Y.sum()) / 5, abs=0.05)
    assert float(mean.std()) == pytest.approx(5**-0.5, rel=0.1)


def flip(rng_key, gibbs_sites, hmc_sites):
    return {"switch": jax.random.bernoulli(rng_key).astype(gibbs_sites["switch"].dtype)}


COMPOSITES = {
    "HMCGibbs": (models.unreversed_with_switch, lambda k: HMCGibbs(k, flip, ["switch"])),
    "DiscreteHMCGibbs": (models.unreversed_with_switch, DiscreteHMCGibbs),
    "MixedHMC": (models.unreversed_with_switch, MixedHMC),
    "HMCECS": (models.unreversed_subsampled, HMCECS),
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_composite_kernels_give_the_draws_of_numpyros_forward_mode(name):
    model, compose = COMPOSITES[name]
    want = sample(compose(short_hmc(model, forward_mode_differentiation=True)), Y, draws=8)
    assert_close(sample(shrink(compose(short_hmc(model)), "1MiB", **FORWARD), Y, draws=8), want)


def test_a_shrunk_kernel_can_be_composed_and_shrunk_again():
    inner = shrink(short_hmc(models.unreversed_with_switch), "1MiB")
    for kernel in DiscreteHMCGibbs(inner), shrink(DiscreteHMCGibbs(inner), "2MiB"):
        state = jax.eval_shape(lambda k=kernel: k.sample(k.init(KEY, 3, None, (Y,), {}), (Y,), {}))
        assert set(state.z) == {"mean", "switch"}


def test_barker_and_potential_fn_kernels():
    def plain(z):
        return jnp.sum((z - Y) ** 2)

    def draws(kernel):
        mcmc = mcmc_of(kernel, draws=10)
        mcmc.run(KEY, init_params=jnp.zeros(4))
        return mcmc.get_samples()

    small = shrink(BarkerMH(potential_fn=lambda z: plain(models.halved(z))), "1MiB")
    assert_close(draws(small), draws(BarkerMH(potential_fn=plain)))
    assert step_bytes(shrink(BarkerMH(models.looped), "512KiB"), KEY, Y) < 512 * KIB


def test_enumeration_and_constraints_keep_their_density():
    def model(y):
        pick = numpyro.sample("pick", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
        rate = numpyro.sample("rate", dist.Beta(2.0, 3.0))
        numpyro.sample("y", dist.Normal(models.settle(rate) + pick), obs=y)

    got, want = (k.init(KEY, 3, None, (Y[0],), {}) for k in (shrink(NUTS(model), MIB), NUTS(model)))
    assert_close((got.potential_energy, got.z_grad), (want.potential_energy, want.z_grad))


@pytest.mark.parametrize("method", ["sequential", "vectorized", "parallel", jax.vmap])
def test_chains_give_the_stock_draws_and_share_the_budget(method):
    options = {"num_chains": 2, "chain_method": method}
    # One chain's gradient fits in this, and two do not.
    budget = int(1.5 * jaxmem.numpyro.inspect(models.looped, (Y,)).peak_bytes)
    small = shrink(short_hmc(models.looped), budget)
    assert_close(sample(small, Y, **options), sample(short_hmc(models.looped), Y, **options), 1e-3)
    shrunk = any(changes for changes, _ in small.jaxmem_potential.fitter._logged)
    assert shrunk == (method != "sequential")


def test_vectorized_chains_fit_by_xlas_figure():
    kernel = shrink(NUTS(models.looped), MIB, remedies=["checkpoint-loop"])
    assert step_bytes(kernel, jax.random.split(KEY, 4), Y) < MIB


def test_jit_model_args_with_an_integer_and_new_data():
    def draws(kernel):
        mcmc = mcmc_of(kernel, jit_model_args=True)
        for y in Y, 2 * Y:
            mcmc.run(KEY, y, 50)
            yield mcmc.get_samples()

    want = [*draws(short_hmc(models.looped, forward_mode_differentiation=True))]
    assert_close([*draws(shrink(short_hmc(models.looped), "512KiB"))], want, 1e-3)


def test_warmup_then_run_pickling_larger_data_and_arviz(log):
    import arviz

    def story(mcmc):
        mcmc.warmup(KEY, Y, 8)
        mcmc.run(KEY, Y, 8)
        first = mcmc.get_samples()
        mcmc = pickle.loads(pickle.dumps(mcmc))
        mcmc.run(KEY, Y, 400)
        return mcmc, (first, mcmc.get_samples())

    mcmc, got = story(shrink(mcmc_of(short_hmc(models.looped)), "512KiB"))
    assert_close(got, story(mcmc_of(short_hmc(models.looped)))[1], 1e-3)
    assert ["runs as it is" in line for line in log.messages] == [True, False]
    assert set(arviz.from_numpyro(mcmc).posterior) == {"rate", "noise", "level"}


def test_nothing_fits():
    with pytest.raises(jaxmem.BudgetError, match="The run of looped does not fit") as caught:
        sample(shrink(NUTS(models.looped), "8KiB"), Y)
    assert caught.value.smallest_bytes > caught.value.budget_bytes == 8 * KIB
    assert numpyro.infer.util.potential_energy is potential_energy
    with pytest.raises(jaxmem.BudgetError, match="dense mass"):
        sample(shrink(NUTS(models.hierarchy, dense_mass=True), "1GiB"), 200_000)


def test_the_budget_of_an_mcmc_covers_its_draws():
    mcmc, x = shrink(mcmc_of(short_hmc(models.regression), draws=1000), "4MiB"), jnp.ones(1000)
    with pytest.raises(jaxmem.BudgetError, match=r"~z\.line") as caught:
        mcmc.run(KEY, x)
    assert caught.value.smallest_bytes == pytest.approx(8e6, rel=0.01)
    mcmc.run(KEY, x, extra_fields=("~z.line",))
    assert set(mcmc.get_samples()) == {"slope"}


class Elsewhere(MCMCKernel):
    sample_field = "z"

    def init(self, rng_key, num_warmup, init_params, model_args, model_kwargs):
        return init_params

    def sample(self, state, model_args, model_kwargs):
        return state


def test_what_cannot_be_shrunk_is_refused():
    with pytest.raises(jaxmem.JaxmemError, match=r"shrink\(NUTS\(model\)\)"):
        shrink(models.looped)
    with pytest.raises(jaxmem.JaxmemError, match="takes no gradient"):
        shrink(SA(models.looped))
    with pytest.raises(jaxmem.JaxmemError, match="cannot reach the gradient"):
        shrink(Elsewhere()).init(KEY, 1, None, (), {})


def svi_of(model, guide=autoguide.AutoNormal, **options):
    return SVI(model, guide(model), optax.adam(0.05), Trace_ELBO(**options))


def fit(svi, *args, **options):
    result = svi.run(KEY, 5, *args, progress_bar=False, **options)
    return result.params, result.losses


def test_svi_gives_the_stock_fit_within_its_budget(log):
    small = shrink(svi_of(models.looped, num_particles=3), MIB)
    assert_close(fit(small, Y), fit(svi_of(models.looped, num_particles=3), Y))
    assert len(log.messages) == 1
    state = small.init(KEY, Y)
    assert xla_memory(small.update, state, Y).temp_size_in_bytes < MIB


def test_svi_covers_the_guides_setup_and_sets_up_the_users_guide():
    svi = svi_of(models.unreversed, autoguide.AutoMultivariateNormal)
    params, losses = fit(shrink(svi, MIB), Y, stable_update=True)
    assert np.isfinite(losses).all()
    assert set(svi.guide.median(params)) == {"mean"}


def counting(data):
    seen = numpyro.primitives.mutable("seen", {"rows": jnp.zeros(())})
    seen["rows"] = seen["rows"] + len(data["y"])
    level = models.settle(numpyro.param("rate", 0.5)) + jnp.stack(list(data.values()))[0]
    numpyro.sample("y", dist.Normal(level).to_event(), obs=data["y"])


def no_guide(*args):
    pass


@pytest.mark.parametrize("method", ["update", "stable_update"])
def test_svi_steps_outside_jit_with_mutable_state_and_new_batches(method):
    def steps(svi):
        state = svi.init(KEY, {"y": Y, "a": -Y})
        for shift in range(3):
            state, loss = getattr(svi, method)(state, {"y": Y + shift, "a": -Y})
        return svi.get_params(state), state.mutable_state, loss

    svi = SVI(counting, no_guide, numpyro.optim.Adam(0.05), Trace_ELBO())
    assert_close(steps(shrink(svi, "512KiB")), steps(svi))


def test_svi_steps_on_data_whose_values_the_model_reads():
    def model(y):
        models.looped(y[y > 0.5])

    small, stock, y = shrink(svi_of(model), MIB), svi_of(model), np.asarray(Y)
    got, want = (svi.update(svi.init(KEY, y), y)[1] for svi in (small, stock))
    assert_close(got, want)


def test_particles_that_do_not_fit_at_once():
    counts = jnp.ones((128, 128))
    svi = svi_of(models.factors, num_particles=32)
    report = jaxmem.numpyro.inspect(svi, (counts,), budget=MIB)
    assert [o.how for o in report.options if o.recommended] == [
        'jaxmem.numpyro.shrink(svi, "1MiB")'
    ]
    small = shrink(svi_of(models.factors, num_particles=32), MIB)
    assert_close(fit(small, counts), fit(svi, counts))
    assert xla_memory(small.update, small.init(KEY, counts), counts).temp_size_in_bytes < MIB


def tall(x, y):
    weights = numpyro.sample("weights", dist.Normal().expand([24]).to_event())
    with numpyro.plate("rows", len(y), subsample_size=50):
        mean = jnp.tanh(numpyro.subsample(x, 1) * weights).sum(1)
        numpyro.sample("y", dist.Normal(mean, 30.0), obs=numpyro.subsample(y, 0))


@pytest.mark.parametrize("degree", [1, 2])
def test_the_taylor_proxy_is_counted_and_keeps_to_the_budget(degree):
    data = jax.random.normal(KEY, (10_000, 24)), jnp.zeros(10_000)
    proxy = HMCECS.taylor_proxy({"weights": jnp.full(24, 0.1)}, degree)
    kernel = HMCECS(short_hmc(tall), num_blocks=5, proxy=proxy)
    report = jaxmem.numpyro.inspect(kernel, data, budget="4MiB")
    assert report.fits is False and "Taylor proxy" in str(report)
    small = shrink(kernel, "4MiB")
    assert jaxmem.numpyro.inspect(small, data).fits
    with jaxmem.guard(sum(x.nbytes for x in jax.live_arrays()) + 6 * 2**20):
        got = sample(small, *data)
    assert_close(got, sample(kernel, *data), 1e-2)


@pytest.mark.skipif(not hasattr(numpyro.infer, "Gibbs"), reason="needs NumPyro 0.22")
def test_the_blocks_of_a_gibbs_kernel_are_shrunk():
    def kernel(**options):
        blocks = [short_hmc(models.looped, **options) for _ in range(2)]
        return numpyro.infer.Gibbs([(blocks[0], ["rate"]), (blocks[1], ["noise"])])

    assert_close(sample(shrink(kernel(), "512KiB"), Y), sample(kernel(), Y), 2e-3)
