"""A long scan within a step of a short one."""

import jax
import jax.numpy as jnp
import pytest
from helpers import KIB, assert_close
from jax import lax
from second_order import (
    K,
    V,
    last_state,
    reaction,
)

import jaxmem


def descent(k):
    return k - jax.grad(last_state)(k)


def advance(k):
    return reaction(k)[0]


def on_each_device(k):
    mesh = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": jax.P("i"), "out_specs": jax.P("i")}
    return jax.shard_map(advance, mesh=mesh, check_vma=False, **specs)(k)


def on_even_steps(f):
    return lambda i, k: lax.cond(i % 2 == 0, f, jnp.sin, k)


@pytest.mark.parametrize(
    ("step", "count"),
    [
        (lambda i, k: advance(k), 1),
        (on_even_steps(advance), 3),
        (lambda i, k: on_each_device(k), 3),
        (lambda i, k: descent(k), 3),
        pytest.param(lambda i, k: descent(k), 1, marks=pytest.mark.slow),
        pytest.param(on_even_steps(descent), 3, marks=pytest.mark.slow),
    ],
    ids=[
        "one step",
        "a branch",
        "a shard_map",
        "meta-learning",
        "one step of that",
        "a branch of that",
    ],
)
def test_a_scan_within_a_step_of_another_is_checkpointed(step, count):
    program = jax.grad(lambda k: lax.fori_loop(0, count, step, k) @ V)
    small = jax.jit(jaxmem.shrink(program, 700 * KIB, grad=False)).lower(K).compile()
    assert small.memory_analysis().temp_size_in_bytes < 700 * KIB < 403 * K.nbytes
    assert_close(small(K), jax.jit(program)(K), 1e-3)


def test_a_loop_is_not_said_to_hold_only_its_steps_if_one_step_holds_more():
    def label(step):
        def loss(k):
            return lax.fori_loop(0, 3, step, k) @ V

        return jaxmem.inspect(loss, (K,), confirm=False).holders[0].label

    assert label(lambda i, k: advance(k)).endswith("kept for the backward pass")
    assert label(jax.checkpoint(lambda i, k: advance(k))).endswith("and the work of one step")
