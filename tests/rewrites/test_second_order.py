"""Second derivatives as they are written: of loops, of graphs, and of what has been shrunk."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KIB, MIB, assert_close, xla_memory
from jax import lax
from second_order import (
    K,
    V,
    forward_over_reverse,
    last_state,
    newton,
    newton_by_jvp,
    reaction,
    reverse_over_forward,
    reverse_twice,
)

import jaxmem


def trajectory(k):
    return ((reaction(k)[1] - 0.5) ** 2).mean(0).sum()


def in_a_branch(k):
    return lax.cond(k[0] < 1, last_state, jnp.sum, k)


def on_each_device(k):
    mesh = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,))
    own = jax.shard_map(
        lambda k: last_state(k)[None],
        mesh=mesh,
        in_specs=jax.P("i"),
        out_specs=jax.P("i"),
        check_vma=False,
    )
    return own(k).sum()


@pytest.mark.parametrize(
    ("order", "f", "budget"),
    [
        (reverse_twice, last_state, 700 * KIB),
        (reverse_twice, last_state, 250 * KIB),
        (reverse_twice, trajectory, 700 * KIB),
        (reverse_twice, in_a_branch, 700 * KIB),
        (forward_over_reverse, on_each_device, 700 * KIB),
        (newton, last_state, 700 * KIB),
        (newton_by_jvp, last_state, 700 * KIB),
    ],
)
@pytest.mark.slow
def test_no_pass_of_a_loop_keeps_all_its_steps(order, f, budget):
    assert budget < 403 * K.nbytes
    small = jaxmem.shrink(order(f), budget, grad=False)
    assert_close(small(K, V), jax.jit(order(f))(K, V), 1e-3)
    assert "checkpoint" in small.plan(K, V).changes[-1]


def test_a_backward_rule_with_an_effect_is_not_planned_as_a_program():
    calls = []

    @jax.custom_vjp
    def logged(k):
        return last_state(k)

    def backward(k, cotangent):
        jax.debug.callback(calls.append, cotangent)
        return (cotangent * jax.grad(last_state)(k),)

    logged.defvjp(lambda k: (last_state(k), k), backward)
    with pytest.raises(jaxmem.BudgetError):
        jaxmem.shrink(logged, "700KiB").plan(K)
    assert not calls


@pytest.mark.slow
def test_a_loss_with_a_gradient_penalty():
    def loss(k):
        return jnp.sum(jax.grad(last_state)(k) ** 2)

    small = jaxmem.shrink(loss, "700KiB")
    assert "the backward pass computes the loss again" in small.plan(K).changes
    scaled = [jax.jit(jax.value_and_grad(lambda k, f=f: jnp.log(f(k))))(K) for f in (small, loss)]
    assert_close(*scaled, 1e-3)
    assert xla_memory(small, K).temp_size_in_bytes < 700 * KIB


@pytest.mark.slow
@pytest.mark.parametrize("is_step", [False, True])
def test_a_graph_that_is_trained_on_its_forces(is_step):
    rng = np.random.default_rng(0)
    senders, receivers = rng.integers(0, 64, 8192), rng.integers(64, 128, 8192)

    def energy(w, x):
        h, gaps = jnp.ones((128, 16)), jnp.linalg.norm(x[senders] - x[receivers], axis=1)
        for each in w:
            edges = jnp.concatenate([h[senders], h[receivers], jnp.sin(gaps[:, None] * V[:16])], 1)
            h += jnp.tanh(jax.ops.segment_sum(jax.nn.silu(edges @ each), receivers, 128) / 99)
        return jnp.sum(h**2)

    def loss(w, x):
        return jnp.mean(jax.grad(energy, 1)(w, x) ** 2)

    args = [jnp.asarray(rng.normal(size=s) / 4, "float32") for s in ((2, 48, 16), (128, 3))]
    plain = jax.grad(loss)
    small = jaxmem.shrink(plain if is_step else loss, "2MiB")
    assert small.plan(*args).remedies == ("tile",)
    assert_close(jax.jit(small if is_step else jax.grad(small))(*args), jax.jit(plain)(*args))


def with_our_loop(k):
    return jaxmem.fori_loop(
        0, 403, lambda i, u: u + jnp.sin(u[::-1] * k) / 99, k, checkpoints=40
    ).var()


@pytest.mark.slow
@pytest.mark.parametrize("order", [reverse_twice, reverse_over_forward])
@pytest.mark.parametrize(
    "small", [jaxmem.shrink(last_state, "300KiB"), with_our_loop], ids=["shrunk", "ours"]
)
def test_what_is_small_stays_small_when_it_is_differentiated_twice(small, order):
    assert xla_memory(order(small), K, V).temp_size_in_bytes < MIB
    assert_close(jax.jit(order(small))(K, V), jax.jit(forward_over_reverse(small))(K, V), 1e-3)


@pytest.mark.slow
def test_a_second_reverse_pass_keeps_the_residuals_of_only_one_step():
    def loss(k):
        def step(i, u):
            for _ in range(12):
                u = jnp.sin(u * k) + u / 2
            return u

        return jaxmem.fori_loop(0, 400, step, k).sum()

    block_of_residuals = 20 * 12 * 4 * K.nbytes
    assert xla_memory(reverse_twice(loss), K, V).temp_size_in_bytes < block_of_residuals
