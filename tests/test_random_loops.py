"""Generated loop programs, rewritten and compared with plain JAX. The examples are seeded."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, gradient_peak, seeded
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import jaxmem
from jaxmem._src.rewrites.checkpoint_loop.nested import Nesting, nested_scan

WIDTH = 256


@jax.custom_jvp
def straight_through(x):
    return jnp.round(4 * x) / 4


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))


@jax.custom_vjp
def damped(x):
    return x


damped.defvjp(lambda x: (x, None), lambda _, g: (0.9 * g,))

OPERATIONS = {
    "sine": lambda u, p, x: jnp.sin(u * p[0] + x),
    "stencil": lambda u, p, x: p[1] * (jnp.roll(u, 1) - u),
    "relu": lambda u, p, x: jax.nn.relu(u - 0.5) * p[2],
    "normalise": lambda u, p, x: p[0] * u / jnp.sqrt(1 + jnp.mean(u**2)),
    "branch": lambda u, p, x: lax.cond(x > 0.5, jnp.tanh, lambda u: -u * p[1], u),
    "stop": lambda u, p, x: lax.stop_gradient(u) * jnp.cos(u * p[2]),
    "custom_jvp": lambda u, p, x: straight_through(jnp.linspace(0.01, 1, WIDTH) * p[0]) * u,
    "custom_vjp": lambda u, p, x: jnp.tanh(damped(u) * p[1]),
    "inner loop": lambda u, p, x: lax.fori_loop(0, 3, lambda i, v: jnp.sin(v * p[2]), u),
}
WRAPPERS = {
    "nothing": lambda fn: fn,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "cond": lambda fn: lambda u, p: lax.cond(p[0] > 0, fn, lambda u, p: u, u, p),
    "vmap": lambda fn: lambda u, p: jax.vmap(fn, (0, None))(jnp.stack([u, -u / 2]), p).sum(0),
}


@dataclasses.dataclass(frozen=True)
class Loop:
    length: int
    reverse: bool
    unroll: int
    operations: list
    uses_outputs: bool
    wrapper: str

    def __call__(self, u, p):
        def step(carry, x):
            u, count = carry
            for name in self.operations:
                u = u + 0.02 * OPERATIONS[name](u, p, x)
            return (u + 0.01 * jnp.cos(u * p[0] + count / 50), count + 1), (u[:2] * x, count)

        xs = jnp.linspace(0, 1, self.length) + 1e-3 * p[1]
        (u, _), (ys, counts) = lax.scan(step, (u, 0), xs, reverse=self.reverse, unroll=self.unroll)
        return u + self.uses_outputs * jnp.mean(ys[:, 0] * xs * counts) / self.length


loops = st.builds(
    Loop,
    length=st.integers(60, 211),
    reverse=st.booleans(),
    unroll=st.sampled_from([1, 1, 2]),
    operations=st.lists(st.sampled_from(sorted(OPERATIONS)), min_size=1, max_size=3),
    uses_outputs=st.booleans(),
    wrapper=st.sampled_from(sorted(WRAPPERS)),
)


@pytest.mark.parametrize("remedy", ["forward-mode", "checkpoint-loop"])
@seeded(6)
@given(program=st.lists(loops, min_size=1, max_size=2), saving=st.sampled_from([2, 3]))
def test_shrink_keeps_values_and_gradients(remedy, program, saving):
    def loss(p):
        u = jnp.linspace(-1, 1, WIDTH)
        for loop in program:
            u = WRAPPERS[loop.wrapper](lambda u, p, loop=loop: loop(u, p))(u, p)
        return jnp.mean(u**2)

    p = jnp.array([0.8, 0.4, 0.6])
    budget = gradient_peak(loss, p) // saving
    small = jaxmem.shrink(loss, budget, remedies=[remedy])
    if remedy == "forward-mode" and any("custom_vjp" in loop.operations for loop in program):
        with pytest.raises(jaxmem.BudgetError, match="custom_vjp"):
            small(p)
        return
    assert small.plan(p).remedies == (remedy,)
    assert small.plan(p).peak_bytes <= budget
    assert_close(jax.jit(jax.value_and_grad(small))(p), jax.jit(jax.value_and_grad(loss))(p), 1e-3)


@seeded(15)
@given(
    length=st.integers(0, 40),
    block=st.integers(1, 7),
    reverse=st.booleans(),
)
def test_any_nesting_of_any_length_is_the_same_scan(length, block, reverse):
    def step(u, x):
        return jnp.sin(u + 1 / x), u * x

    def derivatives(scan):
        outputs, pullback = jax.vjp(scan, jnp.float32(0.3), 1.0 + jnp.arange(length))
        return outputs, pullback(outputs)

    nesting = Nesting(block)
    got = jax.jit(
        lambda: derivatives(lambda u, xs: nested_scan(step, u, xs, length, nesting, reverse, 1))
    )()
    assert_close(got, derivatives(lambda u, xs: lax.scan(step, u, xs, reverse=reverse)))
