"""A model that NumPyro rejects is rejected when it is shrunk, with the same error."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import assert_close
from numpyro.infer import HMC, MCMC, SVI, Predictive, Trace_ELBO, autoguide

from jaxmem.numpyro import shrink

KEY, X = jax.random.key(0), jnp.linspace(0, 1, 1500)


def model(offset):
    """Its probabilities are a sum over a table that is too large to make."""
    slope = numpyro.sample("slope", dist.Normal())
    chance = offset + jnp.tanh(slope * X[:, None] - X).mean(1) / 4
    numpyro.sample("y", dist.Bernoulli(chance), obs=jnp.ones(1500, int))


def sample(wrap, offset):
    kernel = HMC(model, step_size=0.1, adapt_step_size=False, trajectory_length=0.1)
    mcmc = MCMC(wrap(kernel), num_warmup=1, num_samples=1, progress_bar=False)
    mcmc.run(KEY, offset)


def svi_of(model):
    return SVI(model, autoguide.AutoNormal(model), numpyro.optim.SGD(1e-4), Trace_ELBO())


def fit(wrap, offset):
    wrap(svi_of(model)).run(KEY, 1, offset, progress_bar=False)


def predict(wrap, offset):
    wrap(Predictive(model, {"slope": jnp.ones(1)}))(KEY, offset)


@pytest.mark.parametrize("run", [sample, fit, predict])
def test_an_invalid_argument_raises_as_in_stock_numpyro(run):
    with pytest.raises(ValueError, match="invalid probs") as stock:
        run(lambda subject: subject, 1.5)
    with pytest.raises(ValueError) as ours:
        run(lambda subject: shrink(subject, "2MiB"), 1.5)
    assert str(ours.value) == str(stock.value)


def test_an_uncompiled_update_sees_what_the_model_closes_over():
    settings = {}

    def tempered():
        with numpyro.handlers.scale(scale=settings["scale"]):
            model(0.5)

    def losses(svi):
        settings["scale"] = 1.0
        state = svi.init(KEY)
        return [svi.update(state)[1] for settings["scale"] in (1.0, 0.5)]

    assert_close(losses(shrink(svi_of(tempered), "2MiB")), losses(svi_of(tempered)))


def with_scale(scale):
    slope = numpyro.sample("slope", dist.Normal())
    numpyro.sample("y", dist.Normal(jnp.tanh(slope * X[:, None] - X).mean(1), scale), obs=X)


@pytest.mark.parametrize(
    "run",
    [
        lambda: shrink(MCMC(HMC(with_scale), num_warmup=1, num_samples=1), "2MiB").run(KEY, -X),
        lambda: shrink(Predictive(with_scale, {"slope": jnp.ones(5)}), "2MiB")(KEY, -X),
    ],
    ids=["MCMC", "Predictive"],
)
def test_so_does_invalid_data(run):
    with pytest.raises(ValueError, match=r"^Normal distribution got invalid scale"):
        run()


def test_and_a_bad_minibatch_in_an_uncompiled_update():
    svi = shrink(svi_of(model), "2MiB")
    state, _ = svi.update(svi.init(KEY, 0.5), 0.5)
    with pytest.raises(ValueError, match="invalid probs"):
        svi.update(state, 1.5)
