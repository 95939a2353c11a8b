"""Second derivatives. Each comes with its cure by hand, its arguments and a budget in MiB."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.sparse.linalg import cg

RNG = np.random.default_rng(0)


def normal(*shape):
    return jnp.asarray(RNG.normal(size=shape), "float32")


def twice_checkpointed(fn):
    return jax.checkpoint(jax.checkpoint(fn, prevent_cse=False), prevent_cse=False)


def reaction(k, by_hand=False):
    def step(u, _):
        return u + 0.2 * jax.nn.sigmoid(k) * (jnp.roll(u, 1) - u) + 1e-3 * u * (1 - u), None

    start = jnp.linspace(0, 1, len(k))
    if not by_hand:
        return (lax.scan(step, start, length=1500)[0] ** 2).sum()
    block = twice_checkpointed(lambda u, _: lax.scan(step, u, length=30))
    return (lax.scan(block, start, length=50)[0] ** 2).sum()


def gradient_of_gradient(k, v, by_hand=False):
    return jax.grad(lambda k: jnp.vdot(jax.grad(reaction)(k, by_hand), v))(k)


def gradient_penalty(k, by_hand=False):
    value, slope = jax.value_and_grad(reaction)(k, by_hand)
    return value + jnp.sum(slope**2)


def newton_by_jvp(k, by_hand=False):
    slope = jax.grad(functools.partial(reaction, by_hand=by_hand))
    return k - cg(lambda v: jax.jvp(slope, (k,), (v,))[1] + v, slope(k), maxiter=5)[0]


def newton_by_linearize(k, by_hand=False):
    if by_hand:
        return newton_by_jvp(k, by_hand)
    slope, product = jax.linearize(jax.grad(reaction), k)
    return k - cg(lambda v: product(v) + v, slope, maxiter=5)[0]


def newton_for_a_network(w, xs, by_hand=False):
    def loss(w, xs):
        return jnp.sum(jnp.tanh(jnp.tanh(xs @ w[0]) @ w[1].T - xs) ** 2) / 1e4

    def in_parts(fn):
        return lax.scan(lambda a, x: (a + fn(x), None), 0 * w, xs.reshape(40, -1, w.shape[1]))[0]

    def times_hessian(v):
        return in_parts(lambda x: jax.jvp(lambda w: jax.grad(loss)(w, x), (w,), (v,))[1])

    if by_hand:
        slope, product = in_parts(lambda x: jax.grad(loss)(w, x)), times_hessian
    else:
        slope, product = jax.linearize(lambda w: jax.grad(loss)(w, xs), w)
    return w - cg(lambda v: product(v) + 99 * v, slope, maxiter=5)[0]


def energy(layers, positions, senders, receivers, by_hand):
    nodes, width = len(positions), len(layers[0][1])

    def messages(h, w1, w2, s, r):
        distance = jnp.linalg.norm(positions[s] - positions[r], axis=-1, keepdims=True)
        basis = jnp.exp(-((distance - jnp.linspace(0, 4, width)) ** 2))
        sent = jax.nn.silu(jnp.concatenate([h[s], h[r], basis], -1) @ w1) @ w2
        return jax.ops.segment_sum(sent, r, nodes)

    def in_blocks(*shared):
        add = twice_checkpointed(lambda total, edges: (total + messages(*shared, *edges), None))
        edges = senders.reshape(20, -1), receivers.reshape(20, -1)
        return lax.scan(add, jnp.zeros((nodes, width)), edges)[0]

    h = jnp.ones((nodes, width))
    for w1, w2, w3 in layers:
        total = in_blocks(h, w1, w2) if by_hand else messages(h, w1, w2, senders, receivers)
        h = h + jnp.tanh(total @ w3 / 40)
    return jnp.sum(h**2) / width


def force_error(layers, positions, senders, receivers, by_hand=False):
    return jnp.mean(jax.grad(energy, 1)(layers, positions, senders, receivers, by_hand) ** 2)


def graph():
    layers = [(normal(96, 32) / 9, normal(32, 32) / 6, normal(32, 32) / 6) for _ in range(2)]
    senders = RNG.integers(0, 1000, 40_000)
    receivers = (senders + RNG.integers(1, 1000, 40_000)) % 1000
    return layers, normal(1000, 3), jnp.asarray(senders), jnp.asarray(receivers)


K = jnp.zeros(4096)
# The flag says whether it is a loss.
PROGRAMS = {
    "the gradient of a gradient": (gradient_of_gradient, False, lambda: (K, normal(4096)), 8),
    "a gradient penalty, as a loss": (gradient_penalty, True, lambda: (K,), 8),
    "Newton-CG by jvp": (newton_by_jvp, False, lambda: (K,), 8),
    "Newton-CG by linearize": (newton_by_linearize, False, lambda: (K,), 8),
    "Newton-CG for a network": (
        newton_for_a_network,
        False,
        lambda: (normal(2, 16, 256) / 8, normal(40_000, 16)),
        24,
    ),
    "training on forces, as a loss": (force_error, True, graph, 36),
    "training on forces, as a step": (jax.value_and_grad(force_error), False, graph, 36),
}
