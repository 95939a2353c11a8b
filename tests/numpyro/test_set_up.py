"""NumPyro's forward runs: those that find the sites, and those for deterministic sites."""

import copy
import gc
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import MIB, assert_close, f32, recommended, xla_memory
from numpyro import handlers
from numpyro.infer import (
    HMC,
    MCMC,
    NUTS,
    SA,
    SVI,
    Trace_ELBO,
    autoguide,
    init_to_median,
    init_to_sample,
)

import jaxmem
from jaxmem._src.compat import eager
from jaxmem.numpyro import inspect, shrink

KEY = jax.random.key(0)
X, Y = np.linspace(-1, 1, 24_000, dtype="f").reshape(-1, 3), np.zeros(8000, "f")
DATA = jnp.asarray(X), jnp.asarray(Y)
slow = pytest.mark.slow
held = []


def layer(x, w, v):
    """Its hidden values take 8 MiB."""
    hidden = jnp.tanh(x @ w)
    held.append(max(each.nbytes for each in jax.live_arrays()))
    return hidden @ v / 256


def network(x, y, layer=layer):
    w = numpyro.sample("w", dist.Normal().expand([3, 256]).to_event())
    v = numpyro.sample("v", dist.Normal().expand([256]).to_event())
    mean = numpyro.deterministic("mean", layer(x, w, v))
    numpyro.sample("y", dist.Normal(mean, 30.0).to_event(), obs=y)


def pooled(x, y):
    """The first value of a site needs the hidden values."""
    w = numpyro.sample("w", dist.Normal().expand([3, 256]).to_event())
    numpyro.sample("level", dist.Normal(layer(x, w, w[0]).mean()))


@pytest.fixture
def largest_array():
    """Gives the size of the largest array that was alive in a run of `layer`."""
    gc.collect()
    if max((each.nbytes for each in jax.live_arrays()), default=0) > 2 * MIB:
        jax.clear_caches()  # they hold the arrays of other tests
        gc.collect()
    before = {id(each): each for each in jax.live_arrays()}
    live_arrays = jax.live_arrays
    held.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            jax, "live_arrays", lambda: [x for x in live_arrays() if id(x) not in before] or [X]
        )
        yield lambda: max(held)


def mcmc_of(model, strategy=init_to_sample, **options):
    fixed = {"step_size": 0.01, "adapt_step_size": False, "trajectory_length": 0.02}
    kernel = HMC(model, init_strategy=strategy, **fixed)
    return MCMC(kernel, num_warmup=1, num_samples=2, progress_bar=False, **options)


@slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: mcmc_of(network),
        lambda: mcmc_of(pooled, init_to_median),
        lambda: mcmc_of(network, num_chains=2, chain_method="vectorized"),
        lambda: mcmc_of(network, num_chains=2, chain_method=jax.vmap),
    ],
)
def test_a_sampler_is_set_up_without_its_large_arrays(make, largest_array):
    (small := shrink(make(), "4MiB")).run(KEY, *DATA)
    assert largest_array() < 2 * MIB
    (stock := make()).run(KEY, *DATA)
    assert largest_array() > 7 * MIB
    assert_close(small.get_samples(), stock.get_samples(), 1e-4)


@slow
@pytest.mark.parametrize("guide", [autoguide.AutoNormal, autoguide.AutoDiagonalNormal])
@pytest.mark.parametrize("model", [network, pooled])
def test_a_guide_is_set_up_and_a_loss_evaluated_without_them(model, guide, largest_array):
    def fit(svi):
        result = svi.run(KEY, 2, *DATA, progress_bar=False)
        return result.params, result.losses, svi.evaluate(result.state, *DATA)

    def make():
        return SVI(
            model, guide(model, init_loc_fn=init_to_median), numpyro.optim.SGD(1e-3), Trace_ELBO()
        )

    got = fit(small := shrink(make(), "4MiB"))
    assert largest_array() < 2 * MIB
    assert_close(got, fit(make()), 1e-4)
    twin = pickle.loads(pickle.dumps(small.guide))
    assert_close(twin.median(got[0]), small.guide.median(got[0]), 1e-6)


@slow
def test_a_jitted_part_with_a_small_result_is_not_run(monkeypatch):
    run, evaluate = [], eager.evaluate_now

    def spy(primitive, args, params):
        run.append(params.get("name"))
        return evaluate(primitive, args, params)

    monkeypatch.setattr(eager, "evaluate_now", spy)
    shrink(NUTS(network), "4MiB").init(KEY, 1, None, DATA, {"layer": jax.jit(layer)})
    assert run and "layer" not in run


@slow
def test_deterministic_sites_are_computed_within_the_budget():
    stock, small = NUTS(network), shrink(NUTS(network), "4MiB")
    z = [kernel.init(KEY, 1, None, DATA, {}).z for kernel in (stock, small)][-1]
    plain, fitted = (kernel.postprocess_fn(DATA, {}) for kernel in (stock, small))
    assert_close(fitted(z), plain(z), 1e-5)
    assert (
        xla_memory(fitted, z).temp_size_in_bytes < 4 * MIB < xla_memory(plain, z).temp_size_in_bytes
    )


@slow
def test_a_deterministic_site_that_cannot_fit_is_counted_and_refused():
    def model(x):
        scale = numpyro.sample("scale", dist.LogNormal())
        table = jnp.exp(-jnp.abs(x[:, None] - x) / scale)
        numpyro.deterministic("spread", jnp.linalg.cholesky(table)[-1, -1])

    x = jnp.arange(2000.0)
    report = inspect(NUTS(model), (x,), budget="8MiB")
    assert not report.fits and not any(option.recommended for option in report.options)
    small = shrink(mcmc_of(model), "8MiB")
    assert not inspect(small, (x,)).fits
    with pytest.raises(jaxmem.BudgetError, match="The run of model does not fit"):
        small.run(KEY, x)


@slow
def test_an_invalid_model_fails_as_the_stock_one_without_its_large_arrays(largest_array):
    def set_up(wrap):
        data = DATA[0] * jnp.nan, DATA[1]
        with pytest.raises(ValueError, match="invalid loc"):
            wrap(NUTS(network)).init(KEY, 1, None, data, {})
        svi = SVI(network, autoguide.AutoNormal(network), numpyro.optim.SGD(1e-3), Trace_ELBO())
        with pytest.raises(ValueError, match="invalid loc"):
            wrap(svi).init(KEY, *data)

    set_up(lambda subject: shrink(subject, "4MiB"))
    assert largest_array() < 2 * MIB
    set_up(lambda stock: stock)


def test_whoever_runs_a_shrunk_kernels_model_makes_no_large_array(largest_array):
    model = shrink(NUTS(network), "4MiB").model
    assert model == network and model.__name__ == "network" and copy.copy(model) == model
    sites = handlers.trace(handlers.seed(model, 0)).get_trace(*DATA)
    assert largest_array() < 2 * MIB
    expected = handlers.trace(handlers.seed(network, 0)).get_trace(*DATA)
    np.testing.assert_allclose(sites["mean"]["value"], expected["mean"]["value"], atol=1e-5)


def test_inspecting_a_gaussian_process_builds_no_square():
    def process(x):
        scale = numpyro.sample("scale", dist.LogNormal())
        cov = jnp.exp(-jnp.abs(x[:, None] - x) / scale)
        numpyro.sample("y", dist.MultivariateNormal(0.0, cov), obs=x)

    assert inspect(NUTS(process), (f32(10**6),)).peak_bytes > 4e12


def test_a_constant_that_is_invalid_is_still_found_while_tracing():
    def model():
        numpyro.sample(
            "b", dist.Normal(numpyro.sample("a", dist.Normal()), -1.0, validate_args=True)
        )

    with pytest.raises(jaxmem.JaxmemError, match="invalid scale"):
        inspect(model)


@pytest.mark.parametrize(
    "subject",
    [SA(network), mcmc_of(network, num_chains=2, chain_method="vectorized")],
    ids=["no gradient", "no uncompiled gradient"],
)
def test_the_forward_run_is_counted(subject):
    def steps(x, w, v):
        mean = x[:, :1] + jnp.zeros(256)
        for _ in range(6):
            mean = mean * 1.5
            mean = mean + 1
        return mean.max(1) * v[0]

    report = inspect(subject, (f32(10**5, 3), f32(10**5)), {"layer": steps}, budget="512MiB")
    assert not report.fits
    assert "the forward run that finds the sites" in report.notes[-1]


def mixture(y):
    mu = numpyro.sample("mu", dist.Normal().expand([50]))
    numpyro.factor("y", jax.nn.logsumexp(dist.Normal(mu).log_prob(y[:, None]), 1).sum())


def test_a_model_and_its_kernel_get_the_same_verdict():
    args = (f32(10**6),)
    gradient, whole = (inspect(each, args).peak_bytes for each in (mixture, NUTS(mixture)))
    assert gradient < 0.9 * whole
    for budget in gradient - 1, gradient, whole - 1, whole:
        reports = [inspect(each, args, budget=budget) for each in (mixture, NUTS(mixture))]
        assert [each.fits for each in reports] == [budget == whole] * 2
        assert all(map(recommended, reports[: 2 * (budget != whole)]))


def test_only_what_xla_has_compiled_is_called_its_figure():
    args = (f32(10**5),)
    assert "That is XLA's own figure" in str(inspect(mixture, args, confirm=True))
    assert "XLA" not in str(inspect(NUTS(mixture), args, confirm=True))
    mcmc = shrink(MCMC(NUTS(mixture), num_warmup=1, num_samples=10**5), "1GiB")
    assert " MiB is XLA's own figure" in str(inspect(mcmc, (f32(4 * 10**5),), confirm=True))


@pytest.mark.parametrize(("budget", "is_compiled"), [("2MiB", True), ("64MiB", False)])
def test_a_first_gradient_is_compiled_where_numpyros_checks_may_not_fit(budget, is_compiled):
    def loss(z):
        return jnp.sin(z["rate"] * jnp.arange(2.0**16)).sum()

    potential = shrink(NUTS(potential_fn=loss), budget, remedies=[]).jaxmem_potential
    fitted, _ = potential.prepare(loss, {"rate": jnp.ones(())})
    assert (fitted.plan.remedies, fitted.run is not None) == ((), is_compiled)
