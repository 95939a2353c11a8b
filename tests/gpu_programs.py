"""Programs that XLA compiles quite differently for a GPU, each for one cause."""

import jax
import jax.numpy as jnp
import pytest
from helpers import f32
from jax.ad_checkpoint import checkpoint_name


def _pairs(x):
    return (1 / (1 + jnp.exp(x[:, None] - x))).mean()


def _noisy(w):
    return jnp.sin(w * jax.random.normal(jax.random.key(0), (8192, 8192))).sum()


def _offloaded(w, x):
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["h"],
        offload_src="device",
        offload_dst="pinned_host",
    )

    def layer(h, _):
        return jnp.sin(checkpoint_name(h, "h") * w), None

    return jax.lax.scan(jax.checkpoint(layer, policy=policy, prevent_cse=False), x, length=64)[
        0
    ].sum()


def _loops_in_turn(w):
    def loop(row):
        return jax.lax.fori_loop(0, 500, lambda i, u: jnp.sin(u * row), row).sum()

    return sum(map(loop, w))


def _density(width, x, data):
    return jax.nn.logsumexp(jax.scipy.stats.norm.logpdf(x[:, None], data, width), 1).sum()


def _outer_products(w, xs):
    each = jax.vmap(jax.grad(lambda w, x: jnp.tanh(x @ w).sum()), (None, 0))(w, xs)
    return jnp.sqrt((each**2).sum((1, 2)))


# Each with the MiB that XLA compiles it to for an A100, which test_cards.py checks.
GPU_PROGRAMS = {
    "fused into reductions": (_pairs, (f32(8000),), 2),
    "random draws need no scratch": (_noisy, (f32(8192),), 258),
    "offloaded to the host": (_offloaded, (f32(1024), f32(4096, 1024)), 64),
    "scheduled for memory": (_loops_in_turn, (f32(6, 20_000),), 77),
    "a softmax is stored": (_density, (f32(), f32(8000), f32(6000)), 183),
    "outer products are fused": (_outer_products, (f32(512, 512), f32(256, 512)), 3),
}

as_of_these_figures = pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="the figures are those of JAX 0.12"
)
