import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import THETA, codes, f32, line_of, recommended, rollout
from jax import lax

import jaxmem


def finding(fn, args, code):
    (found,) = [each for each in jaxmem.inspect(fn, args).findings if each.code == code]
    return found


def test_loop_residuals():
    found = finding(rollout, (f32(50_000),), "loop-residuals")
    assert found.stack[0].line == line_of(rollout, "fori_loop")
    assert found.bytes == 2 * 400 * 200_000


def test_only_the_while_loop_that_the_gradient_passes_through_is_named():
    def loss(theta):
        start = lax.while_loop(lambda x: x < 3, lambda x: x + 1, 0.0)
        return lax.while_loop(lambda x: x > 0.1, lambda x: x * theta[0], start)

    report = jaxmem.inspect(loss, (THETA,))
    assert codes(report) == ["while-not-reversible"]
    assert report.findings[0].stack[0].line == line_of(loss, "theta[0]")
    assert report.peak_bytes is None
    assert report.value_peak_bytes > 0
    assert recommended(report).remedies
    assert "while_loop at test_findings.py" in " ".join(str(report).split())


def test_a_traced_bound_is_named_as_the_reason():
    assert "Python ints" in finding(rollout, (THETA, np.array(5)), "while-not-reversible").message


def test_a_long_unrolled_loop_is_named_for_its_compile_time():
    def loss(x):
        for _ in range(800):
            x = x + jnp.sin(jnp.roll(x, 1))
        return x.sum()

    found = finding(loss, (f32(4),), "unrolled-loop")
    assert found.stack[0].line == line_of(loss, "for _")
    assert "800 copies" in found.message


def test_a_short_unrolled_loop_is_named_for_its_memory_only():
    step = jax.jit(lambda x, w: jnp.tanh(x * w))

    def loss(w):
        x = w
        for _ in range(50):
            x = step(x, w)
        return x.sum()

    assert "50 copies" in finding(loss, (f32(10**6),), "unrolled-loop").message
    assert codes(jaxmem.inspect(loss, (f32(10),))) == []


def test_large_intermediate():
    def loss(x):
        table = jnp.exp(x[:, None] - x)
        return jnp.log(table.sum(1)).sum()

    found = finding(loss, (f32(5000),), "large-intermediate")
    assert found.stack[0].line == line_of(loss, "table =")
    assert "f32[5000,5000]" in found.message


def test_large_constant():
    data = np.ones((4000, 1000), np.float32)

    def loss(w, x=data):
        return jnp.tanh(x @ w).sum()

    found = finding(loss, (f32(1000),), "large-constant")
    assert (found.bytes, found.stack[0].line) == (data.nbytes, line_of(loss, "x @ w"))
    assert codes(jaxmem.inspect(loss, (f32(1000), data))) == []


ARGS = f32(3, 1), f32(500, 3), f32(500)


@pytest.mark.parametrize(
    "pairs",
    [
        lambda w, x, y: x @ w - y,
        lambda w, x, y: y * jnp.tanh(x @ w + 1),
        lambda w, x, y: jax.vmap(lambda row: row @ w)(x) - y,
        lambda w, x, y: jax.jit(jax.nn.sigmoid)(x @ w) - y,
        lambda w, x, y: jax.scipy.stats.norm.logpdf(y, x @ w),
        lambda w, x, y: jnp.where(y > 0, x @ w, 0),
        lambda w, x, y: x[:, :1] * w[0] - y,
    ],
)
def test_a_column_that_meets_a_vector_is_an_accident(pairs):
    found = finding(pairs, ARGS, "accidental-broadcast")
    assert "(500, 1)" in found.message
    assert found.stack[0].line == pairs.__code__.co_firstlineno


@pytest.mark.parametrize(
    "pairs",
    [
        lambda w, x, y: (x @ w)[:, 0][:, None] - (x @ w)[:, 0],
        lambda w, x, y: w[0] * y[:, None] - y,
        lambda w, x, y: jnp.exp(y.reshape(-1, 1) * w[0]) - y,
        lambda w, x, y: jax.jit(lambda a, b: a - b)(jnp.expand_dims(y * w[0], 1), y),
        lambda w, x, y: x @ w - y[None, :],
        lambda w, x, y: x @ w - (x @ w).T,
        lambda w, x, y: (lambda column: column - column.ravel())(x @ w),
        lambda w, x, y: (x * w.T).sum(1, keepdims=True) + (x * w.T).sum(1),
        lambda w, x, y: jax.vmap(lambda a: a * w[0] - y)(y),
        lambda w, x, y: x @ w - y[:400],
        lambda w, x, y: (x @ w).squeeze(-1) - y,
    ],
)
def test_a_deliberate_table_is_not_accused(pairs):
    assert "accidental-broadcast" not in codes(jaxmem.inspect(pairs, ARGS))
