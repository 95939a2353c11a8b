"""Generated array programs, rewritten and compared with plain JAX. The examples are seeded."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import assert_close, seeded
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.scipy.special import logsumexp

from jaxmem._src.program.evaluate import evaluate
from jaxmem._src.program.inlining import inlined
from jaxmem._src.program.source import UserCode
from jaxmem._src.transforms import segments
from jaxmem._src.transforms.rolling.roller import Roller
from jaxmem._src.transforms.tiling.tiler import Tiler


@jax.custom_jvp
def centred(x):
    """Its rule couples the rows, although its value does not."""
    return x


centred.defjvp(lambda x, t: (centred(*x), t[0] - t[0].mean(0)))


@jax.custom_vjp
def squashed(x):
    return x


squashed.defvjp(lambda x: (x, None), lambda _, ct: (jnp.tanh(3 * ct),))

# From square tables `t` and `u`, and a vector, to another table. Whole numbers make exact ties.
OPERATIONS = {
    "mix": lambda t, u, x: t * x - u,
    "transpose": lambda t, u, x: t + u.T,
    "relu": lambda t, u, x: jax.nn.relu(t),
    "abs": lambda t, u, x: jnp.abs(t) - jnp.maximum(u, 0),
    "row maximum": lambda t, u, x: t - t.max(1, keepdims=True),
    "column minimum": lambda t, u, x: u + t.min(0),
    "maximum": lambda t, u, x: u * t.max(),
    "triangle": lambda t, u, x: jnp.tril(t, 1) + jnp.eye(len(x)),
    "running sum": lambda t, u, x: jnp.cumsum(jnp.clip(t, -1, 1), 0),
    "shift": lambda t, u, x: jnp.roll(t, 1, 1)[::-1],
    "look up": lambda t, u, x: u + t[(3 * np.arange(len(x))) % len(x), 1],
    "diagonal": lambda t, u, x: u * jnp.diag(t),
    "out of bounds": lambda t, u, x: u + t.at[np.array([99, 2]), 0].get(mode="clip").sum(),
    "product": lambda t, u, x: jnp.outer(t @ x, x) + u,
    "stop": lambda t, u, x: lax.stop_gradient(t) * u,
    "coupled rule": lambda t, u, x: centred(t),
    "custom_vjp": lambda t, u, x: squashed(t),
    "jit": lambda t, u, x: jax.jit(jnp.where)(t > 0, t, u),
    "flatten": lambda t, u, x: (t.reshape(-1) * 2).reshape(t.shape),
}
ENDINGS = {
    "sum": lambda t: jnp.sin(t).sum(),
    "maximum": jnp.max,
    "logsumexp": lambda t: logsumexp(jnp.tanh(t / 9)),
    "softmax": lambda t: (jax.nn.softmax(jnp.tanh(t / 9), 0) ** 2).sum(),
    "product": lambda t: jnp.prod(1 + jnp.sin(t) / 999) * jnp.any(t > 0),
}
programs = st.lists(st.sampled_from(sorted(OPERATIONS)), min_size=1, max_size=5)


def build(operations, ending, size):
    def loss(x):
        older = old = x[:, None] - 2 * x
        for name in operations:
            older, old = old, OPERATIONS[name](old, older, x)
        return ENDINGS[ending](old) + jnp.cos(older).mean()

    x = jnp.asarray(np.random.default_rng(size).integers(-1, 2, size), float)
    return jax.make_jaxpr(loss)(x), x


def assert_same(rewritten, jaxpr, x):
    got, want = (
        jax.jit(jax.value_and_grad(lambda x, fn=fn: fn(x)[0]))(x)
        for fn in (rewritten, lambda x: evaluate(jaxpr, x))
    )
    assert_close(got, want, 1e-6)


@seeded(30)
@given(programs, st.sampled_from(sorted(ENDINGS)), st.integers(9, 23), st.sampled_from([64, 4096]))
def test_tiling_keeps_values_and_gradients(operations, ending, size, tile_bytes):
    with jax.enable_x64(True):
        jaxpr, x = build(operations, ending, size)
        tiler = Tiler(UserCode(), 2 * size**2, tile_bytes, tile_bytes)
        assert_same(tiler.function(jaxpr, [0]), jaxpr, x)


@seeded(10)
@given(programs, st.sampled_from(sorted(ENDINGS)), st.booleans())
def test_segments_keep_values_and_gradients(operations, ending, is_nested):
    with jax.enable_x64(True):
        jaxpr, x = build(operations, ending, 7)
        flat = inlined(jaxpr, UserCode())
        cuts = tuple(range(2, len(flat.eqns), 3))
        cutting = segments.Cutting(cuts, cuts[1::2] if is_nested else ())
        assert_same(segments.segmented(flat, cutting), jaxpr, x)


@seeded(6)
@given(programs.map(lambda names: names[:2]), st.integers(10, 13))
def test_rolling_keeps_values_and_gradients(operations, passes):
    def loss(x):
        older = old = x[:, None] - 2 * x
        for t in range(passes):
            for name in operations:
                older, old = old, jnp.sin(OPERATIONS[name](old, older, x) + t * x[t % 5])
        return old.sum() + older.var()

    with jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(loss)(x := jnp.linspace(-1.0, 1.0, 5))
        rolled = Roller()(jaxpr)
        assert len(rolled.eqns) < len(jaxpr.eqns)
        assert_same(lambda x: evaluate(rolled, x), jaxpr, x)
