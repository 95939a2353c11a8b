"""NumPyro models for the tests."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import lax
from numpyro.contrib.control_flow import scan

WIDTH, STEPS = 1024, 400
Y = jnp.array([0.6, 0.9, 0.7, 0.4])


def settle(rate, steps=STEPS, width=WIDTH):
    """Keeps 3 MiB for its gradient."""
    start = jnp.linspace(0.1, 1.0, width)
    return lax.fori_loop(0, steps, lambda i, u: u + 1e-3 * jnp.sin(u * rate), start).mean()


def looped(y, steps=STEPS, width=WIDTH):
    rate = numpyro.sample("rate", dist.Normal(0.0, 1.0))
    noise = numpyro.sample("noise", dist.HalfNormal(1.0))
    level = numpyro.deterministic("level", settle(rate, steps, width))
    numpyro.sample("y", dist.Normal(level, noise), obs=y)


def halved(x):
    """x, by a loop of unknown length, on which any plain reverse-mode gradient raises."""
    return 8 * lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] / 2), (0, x))[1]


def unreversed(y):
    mean = numpyro.sample("mean", dist.Normal(0.0, 1.0))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(halved(mean), 1.0), obs=y)


def unreversed_with_switch(y):
    switch = numpyro.sample("switch", dist.Bernoulli(0.5))
    mean = numpyro.sample("mean", dist.Normal(0.0, 1.0))
    numpyro.sample("y", dist.Normal(halved(mean) + switch, 1.0).expand(y.shape).to_event(), obs=y)


def unreversed_subsampled(y):
    mean = numpyro.sample("mean", dist.Normal(0.0, 1.0))
    with numpyro.plate("rows", len(y), subsample_size=2):
        numpyro.sample("y", dist.Normal(halved(mean), 1.0), obs=numpyro.subsample(y, 0))


class Settling(dist.Distribution):
    support = dist.constraints.real

    def __init__(self, rate, width):
        self.rate, self.width = rate, width
        super().__init__()

    def log_prob(self, value):
        return -((value - settle(self.rate, width=self.width)) ** 2)


def loop_in_log_prob(y, width=2**16):
    rate = numpyro.sample("rate", dist.Normal(0.0, 1.0))
    numpyro.sample("y", Settling(rate, width), obs=y)


def column(x, y):
    weight = numpyro.sample("weight", dist.Normal(0.0, 1.0).expand([3, 1]).to_event())
    noise = numpyro.sample("noise", dist.HalfNormal(1.0))
    with numpyro.plate("rows", x.shape[0]):
        numpyro.sample("y", dist.StudentT(4.0, x @ weight, noise), obs=y)


def scanned(ys):
    scale = numpyro.sample("scale", dist.HalfNormal(1.0))

    def day(level, y):
        level = numpyro.sample("level", dist.Normal(level, 1.0))
        numpyro.sample("seen", dist.StudentT(4.0, level + jnp.zeros(y.shape), scale), obs=y)
        return level, None

    scan(day, 0.0, ys)


def hidden_markov(ys, states=8):
    means = numpyro.sample("means", dist.Normal(0.0, 1.0).expand([states]).to_event())

    def step(state, y):
        moves = dist.Categorical(logits=jnp.eye(states)[state])
        state = numpyro.sample("state", moves, infer={"enumerate": "parallel"})
        with numpyro.plate("sensors", y.shape[-1]):
            numpyro.sample("reading", dist.StudentT(4.0, means[state], 1.0), obs=y)
        return state, None

    scan(step, 0, ys)


def regression(x):
    slope = numpyro.sample("slope", dist.Normal(0.0, 1.0))
    numpyro.deterministic("line", slope * x)


def hierarchy(groups):
    centre = numpyro.sample("centre", dist.Normal(0.0, 1.0))
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    with numpyro.plate("groups", groups):
        numpyro.sample("effect", dist.Normal(centre, spread))


def factors(counts):
    score = numpyro.sample("score", dist.Normal().expand(counts.shape[:1]).to_event())
    load = numpyro.sample("load", dist.Normal().expand(counts.shape[1:]).to_event())
    rate = jnp.exp(jnp.tanh(jnp.outer(score, load)))
    numpyro.sample("counts", dist.Poisson(rate).to_event(), obs=counts)
