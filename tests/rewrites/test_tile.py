import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    KIB,
    MIB,
    assert_close,
    f32,
    gradient_peak,
    line_of,
    recommended,
    shrunk,
    xla_memory,
)
from jax import lax
from jax.scipy.special import logsumexp

import jaxmem

N = 211  # a prime
RNG = np.random.default_rng(0)
X = jnp.asarray(RNG.normal(size=N), jnp.float32)
LABELS = RNG.integers(N, size=N)
KEYS = jax.random.split(jax.random.key(0), N)


def table(x):
    return jnp.sin(x[:, None] * x + x)


def with_rule(backward):
    fn = jax.custom_vjp(lambda x, scale: x * scale)
    fn.defvjp(lambda x, scale: (x * scale, (x, scale)), backward)
    return fn


clip_each = with_rule(lambda kept, ct: (jnp.clip(ct, -1, 1) * kept[1], (ct * kept[0]).sum()))
clip_by_norm = with_rule(lambda kept, ct: (ct / jnp.linalg.norm(ct), None))


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda x, t: (straight_through(*x), t[0] * jnp.cos(x[0])))


def attention(x):
    q = jnp.stack([x, jnp.cos(x)], 1)
    scores = jnp.where(jnp.tri(N, dtype=bool), q @ q.T, -jnp.inf)
    return (jax.nn.softmax(scores) @ q).var()


def both_softmaxes(x):
    t = table(x)
    return (jax.nn.softmax(t, 0) * jax.nn.softmax(t, 1) * t).sum()


def convolved(x):
    images = x[:, None, None] * jnp.cos(x[:12])
    return jnp.tanh(lax.conv(images, table(x[:16])[:, None, :3], (1,), "SAME")).var(1).sum()


def merged_axes(x):
    hidden = jnp.tanh(x[:210].reshape(6, 35, 1) * x)
    return logsumexp(hidden.reshape(210, N) * x, 1).sum()


def in_a_loop(x):
    return lax.fori_loop(
        0, 3, lambda i, u: u + (table(x) * jnp.cos(u[:, None] - u)).mean(0), x
    ).var()


PROGRAMS = {
    "triangle": lambda x: jnp.triu(table(x)).sum(),
    "logsumexp over everything": lambda x: logsumexp(table(x)),
    "tied maximum": lambda x: jnp.max(jnp.outer(x - lax.stop_gradient(x) + (x > 0), x > 0.5)),
    "tied column minima": lambda x: (
        jnp.round(table(x)).min(0).sum() + jnp.minimum(table(x), 0).max()
    ),
    "with its transpose": lambda x: jnp.tanh((t := table(x)) + t.T).sum(),
    "softmax along both axes": both_softmaxes,
    "attention": attention,
    "relu at zero": lambda x: (jax.nn.relu(x[:, None] - x) * x).sum(),
    "straight through": lambda x: (straight_through(3 * table(x)) ** 2).sum(),
    "custom_vjp": lambda x: (jnp.cos(clip_each(table(x), x[0])) * x).sum(),
    "labels by index": lambda x: jax.nn.log_softmax(table(x))[jnp.arange(N), LABELS].sum(),
    "labels along an axis": lambda x: jnp.take_along_axis(table(x), LABELS[:, None], 1).var(),
    "rows looked up": lambda x: jnp.tanh(x[(LABELS[:, None] + jnp.arange(N)) % N] * x).sum(),
    "segment sum": lambda x: jax.ops.segment_sum(table(x), LABELS % 2, 2).var(),
    "sorted and summed along rows": lambda x: jnp.cumsum(jnp.sort(table(x)), 1)[:, ::50].var(),
    "nearest neighbours": lambda x: lax.top_k(table(x), 3)[0].sum() * table(x).argmax(1).mean(),
    "a key for each row": lambda x: jax.vmap(
        lambda k: jnp.sin(jax.random.normal(k, [N]) * x).sum()
    )(KEYS).var(),
    "convolution": convolved,
    "merged axes": merged_axes,
    "short first axis": lambda x: jnp.tanh(jnp.stack([x, -x])[:, :, None] * x).var(2).sum(),
    "every axis short": lambda x: jnp.sin(
        x[:6, None, None, None, None, None]
        * table(x[:6]).reshape(6, 6, 1, 1, 1)
        * x[: 216 // 6 * 5].reshape(6, 6, 5)
    ).sum(),
    "jitted": jax.jit(lambda x: jax.jit(table)(x).std()),
    "checkpointed": jax.checkpoint(lambda x: jnp.exp(table(x)).sum()),
    "in a loop": in_a_loop,
    "in a branch": lambda x: lax.cond(x[0] < 9, lambda: jnp.exp(table(x)).sum(), lambda: x[0]),
}
BUDGET = 64 * KIB


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_fits_with_the_same_value_and_gradient(name):
    fn = PROGRAMS[name]
    small = jaxmem.shrink(fn, BUDGET, remedies=["tile"])
    plan = small.plan(X)
    assert (plan.remedies, plan.confirmed) == (("tile",), True)
    assert_close(jax.jit(jax.value_and_grad(small))(X), jax.jit(jax.value_and_grad(fn))(X), 2e-4)


@pytest.mark.parametrize("name", ["logsumexp over everything", "straight through", "custom_vjp"])
def test_higher_derivatives_and_vmap(name):
    def derived(fn):
        curvature = jax.jvp(jax.grad(fn), [X], [jnp.cos(X)])[1]
        return curvature, jax.grad(lambda xs: jax.vmap(fn)(xs).sum())(jnp.stack([X, 2 * X]))

    small = jaxmem.shrink(PROGRAMS[name], BUDGET, remedies=["tile"])
    assert_close(*(jax.jit(derived, static_argnums=0)(f) for f in (small, PROGRAMS[name])), 1e-3)


def test_a_rule_that_couples_its_array_is_left_alone_and_named():
    def loss(x):
        return (jnp.cos(clip_by_norm(table(x), 2.0)) * x).sum()

    with pytest.raises(jaxmem.BudgetError, match=r"custom derivative rule at test_tile\.py"):
        jaxmem.shrink(loss, BUDGET, remedies=["tile"])(X)


def test_a_custom_vjp_that_two_passes_read_sees_its_whole_cotangent():
    def loss(x):
        clipped = clip_each(jnp.tanh(jnp.cos(table(x))), x[0])
        return 3 * (clipped * clipped.mean()).sum()

    small = jaxmem.shrink(loss, int(0.9 * gradient_peak(loss, X)), remedies=["tile"])
    assert small.plan(X).remedies == ("tile",)
    assert_close(jax.grad(small)(X), jax.grad(loss)(X), 1e-3)


def test_auxiliary_results_and_prints_do_no_harm(capsys):
    def loss(x):
        gaps = (x[:, None] - x) ** 2
        jax.debug.print("first")
        total = jnp.exp(-gaps).sum()
        jax.debug.print("second {}", total > 0)
        return total, jnp.sqrt(gaps).sum()  # whose slope is infinite on the diagonal

    small = jaxmem.shrink(loss, BUDGET, has_aux=True, remedies=["tile"])
    got = jax.block_until_ready(jax.value_and_grad(small, has_aux=True)(X))
    jax.effects_barrier()
    assert sorted(capsys.readouterr().out.splitlines()) == ["first", "second True"]
    assert_close(got, jax.value_and_grad(loss, has_aux=True)(X))


def test_the_report_offers_it_and_the_value_shrinks_too():
    fn, x = PROGRAMS["attention"], f32(N)
    assert recommended(jaxmem.inspect(fn, (x,), budget=BUDGET)).remedies == ("tile",)
    small = jaxmem.shrink(fn, BUDGET)
    assert f"f32[{N},{N}] at test_tile.py:{line_of(attention, 'scores =')}" in str(small.plan(x))
    assert xla_memory(small, x).temp_size_in_bytes < xla_memory(fn, x).temp_size_in_bytes / 4


def test_large_data_is_not_copied():
    def loss(w, data):
        return jnp.tanh(jnp.tanh(data @ w) @ w.T).sum()

    args = f32(16, 256), f32(100_003, 16)
    assert gradient_peak(jaxmem.shrink(loss, "8MiB"), *args) <= 8 * MIB


@pytest.mark.slow
def test_it_combines_with_checkpointing_the_loop_around_it():
    def loss(x):
        return lax.fori_loop(0, 400, lambda i, u: u + 0.01 * table(u).mean(0), x).var()

    small = jaxmem.shrink(loss, BUDGET)
    assert small.plan(X).remedies == ("tile", "checkpoint-loop")
    assert gradient_peak(small, X) <= BUDGET
    # The reference recomputes each step too, or it would keep 400 tables.
    step = jax.checkpoint(lambda i, u: u + 0.01 * table(u).mean(0))
    reference = jax.jit(jax.grad(lambda x: lax.fori_loop(0, 400, step, x).var()))
    assert_close(jax.jit(jax.grad(small))(X), reference(X), 1e-3)


def test_a_custom_vjp_with_two_results_sees_both_cotangents_at_once():
    pair = jax.custom_vjp(lambda t: (jnp.sin(t), t.sum(1)))
    pair.defvjp(
        lambda t: (pair(t), None), lambda _, cts: (jnp.clip(cts[0] + cts[1][:, None], -1, 1),)
    )

    def loss(x):
        y, sums = pair(jnp.cumsum(jnp.sin(x[:, None] * x), 1))
        return 0.8 * y.sum() + 0.9 * sums.sum()

    small = shrunk(loss, (X,), ["tile"], 0.9)
    assert "loops" not in str(small.plan(X))  # so it runs once
    assert_close(jax.jit(jax.grad(small))(X), jax.jit(jax.grad(loss))(X))


def test_a_layer_is_tiled_along_its_rows_and_not_into_slivers():
    def loss(params, x, y):
        return ((jnp.tanh(x @ params[0]) @ params[1] - y) ** 2).sum()

    args = (jnp.ones((3, 256)), jnp.ones(256)), jnp.ones((20_000, 3)), jnp.ones(20_000)
    text = str(jax.make_jaxpr(jaxmem.shrink(loss, "4MiB", remedies=["tile"]))(*args))
    assert re.search(r"f32\[\d+,256\] = tanh", text) and "f32[20000,256]" not in text


def test_an_axis_too_long_for_32_bits_is_not_tiled():
    def loss(w):
        return jnp.sin(jnp.cos(w * jnp.arange(2**31 + 8, dtype="float32"))).sum()

    with pytest.raises(jaxmem.BudgetError):
        jaxmem.shrink(loss, "1GiB", remedies=["tile"]).plan(1.0)
