"""Tiles that take a batch a few rows at a time, through loops, solvers, draws and scatters."""

import functools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generator.prelude import in_64_bits
from helpers import MIB, W, assert_close, f32, gradient_peak, line_of, shrunk
from jax import lax
from jax.scipy.special import logsumexp

import jaxmem
from jaxmem._src.rewrites.tile import random as tiled_random

ROWS = 67  # a prime
X = jnp.sin(jnp.arange(ROWS * 4.0)).reshape(ROWS, 4)
WEIGHT = 0.3 * jnp.cos(jnp.arange(4 * 256.0)).reshape(4, 256)
LABELS = np.arange(256) % 7


def mean_over_rows(of_row):
    return lambda w, x: jax.vmap(lambda row: of_row(jnp.tanh(row @ w)))(x).mean()


def inner_descent(h):
    def step(u, _):
        return u - 0.1 * jax.grad(lambda u: jnp.sum(jnp.sin(u * h) ** 2))(u), u[0]

    u, firsts = lax.scan(step, jnp.ones_like(h), length=5)
    return u.var() + firsts.sum()


def root(h):
    """Each row takes another number of steps."""

    def newton(f, u):
        def step(u):
            return u - f(u) / (3 * u**2 + 1)

        return lax.while_loop(lambda u: jnp.abs(f(u)).max() > 1e-5, step, u)

    def divide(g, y):
        return y / g(jnp.ones_like(y))

    return lax.custom_root(lambda u: u**3 + u - 9 * h, h, newton, divide).var()


def conjugate_gradients(h):
    return jax.scipy.sparse.linalg.cg(lambda u: (2 + h) * u + u.mean(), jnp.cos(h), tol=1e-7)[
        0
    ].var()


def reduced_together(h):
    def combine(a, b):
        return a[0] + b[0], lax.max(a[1], b[1])

    return h.var() * lax.reduce(lax.stop_gradient((h, -h)), (0.0, 0.0), combine, (0,))[1]


def matrix(h):
    return h.reshape(16, 16) / 4 + 3 * jnp.eye(16)


OF_A_ROW = {
    "scan": inner_descent,
    "while in a custom rule": root,
    "cond": lambda h: lax.cond(h[0] > 0, jnp.sin, jnp.exp, h).var(),
    "linear solve": conjugate_gradients,
    "lu": lambda h: jnp.linalg.solve(matrix(h), h[:16]).var(),
    "qr": lambda h: jnp.linalg.qr(matrix(h))[1].var(),
    "pivoted qr": lambda h: jax.scipy.linalg.qr(matrix(h), pivoting=True)[1].var(),
    "tridiagonal solve": lambda h: lax.linalg.tridiagonal_solve(
        h.at[0].set(0), 4 + h, h.at[-1].set(0), jnp.cos(h)[:, None]
    ).var(),
    "repeated": lambda h: jnp.tanh(jnp.tile(h, 3) * jnp.arange(768) / 99).var(),
    "interpolation": lambda h: jnp.interp(h, jnp.linspace(-1, 1, 9), jnp.cos(h[:9])).var(),
    "reduced together": reduced_together,
    "scatter-max": lambda h: jnp.zeros(7).at[LABELS].max(h).var(),
    "set by index": lambda h: jnp.sin(h.at[h.argmax()].set(0) * h).sum(),
    "pooling": lambda h: lax.reduce_window(h, -jnp.inf, lax.max, (4,), (2,), "VALID").var(),
}


@pytest.mark.parametrize("name", OF_A_ROW)
@pytest.mark.slow
def test_independent_rows_are_tiled_in_a_loss_and_in_its_gradient(name):
    if name == "pivoted qr" and jax.__version_info__ < (0, 12, 2):
        pytest.skip("JAX itself cannot differentiate it under vmap")
    loss = mean_over_rows(OF_A_ROW[name])
    want = jax.jit(jax.value_and_grad(loss))(WEIGHT, X)
    of_loss = jax.value_and_grad(shrunk(loss, (WEIGHT, X), ["tile"], 0.4))
    for small in of_loss, shrunk(jax.value_and_grad(loss), (WEIGHT, X), ["tile"], 0.4):
        assert_close(jax.jit(small)(WEIGHT, X), want, 1e-3)


@pytest.mark.slow
def test_a_vmapped_diffrax_solve_is_tiled():
    diffrax = pytest.importorskip("diffrax")

    def loss(w, x):
        term = diffrax.ODETerm(lambda t, y, _: jnp.tanh(y @ w) @ w.T / 9 - y)
        control = diffrax.PIDController(1e-2, 1e-4)
        options = {"stepsize_controller": control, "max_steps": 64}
        solve = functools.partial(diffrax.diffeqsolve, term, diffrax.Heun(), 0, 1, 0.1, **options)
        return jnp.mean(jax.vmap(lambda y: solve(y).ys)(x) ** 2)

    small = shrunk(loss, (WEIGHT, X), ["tile"], 0.4)
    assert_close(*(jax.jit(jax.grad(fn))(WEIGHT, X) for fn in (small, loss)), 1e-3)


DRAWS = {
    "8 bits": lambda key, shape: jax.random.bits(key, shape, "uint8"),
    "64 bits": lambda key, shape: jax.random.bits(key, shape, "uint64"),
    "a mask": lambda key, shape: jax.random.bernoulli(key, 0.9, shape),
    "integers": lambda key, shape: jax.random.randint(key, shape, 0, 1000),
}


@pytest.mark.parametrize("axes", [(1, 2), (0, 1)])
@pytest.mark.parametrize("name", DRAWS)
def test_a_tiled_draw_has_the_same_bits(name, axes):
    def checksum(key):
        drawn = DRAWS[name](key, (ROWS, 5, 211)).astype("uint64")
        return jnp.sort(drawn * (drawn >> 3 | 1), axes[0]).cumsum(axes[0]).sum(axes)

    with in_64_bits():
        key = jax.random.key(3)
        np.testing.assert_array_equal(shrunk(checksum, (key,), ["tile"])(key), checksum(key))


def test_the_index_of_a_draw_goes_beyond_32_bits():
    positions = np.array([0, 1, 65535, 65536, 2**31 - 1, 123456789], np.uint32)
    for factor in 1, 65537, 2**32 - 1, 2**32 + 12345:
        high, low = (np.asarray(part, np.uint64) for part in tiled_random._times(positions, factor))
        assert (high << 32 | low).tolist() == [int(each) * factor for each in positions]


def advance(u):
    return u + 0.01 * jnp.sin(u) * jnp.roll(u, 1)


def trajectory(u):
    return lax.scan(lambda u, _: (advance(u),) * 2, u, length=300)[1]


@pytest.mark.parametrize(
    "loss",
    [
        lambda u: jnp.mean((trajectory(u) - jnp.linspace(0, 1, 300)[:, None]) ** 2),
        lambda u: logsumexp(lax.map(lambda t: jnp.sin(t * u), jnp.arange(300.0)), 0).mean(),
        lambda u: jnp.round(trajectory(u), 1).max() + jnp.minimum(trajectory(u), 0.9).max(),
    ],
    ids=["rollout", "map", "tied maximum"],
)
def test_a_stacked_output_that_is_only_reduced_is_never_stacked(loss):
    small = jaxmem.shrink(loss, "2MiB", remedies=["tile", "checkpoint-loop"])
    assert gradient_peak(small, W) <= 2 * MIB < 300 * W.nbytes
    assert_close(*(jax.jit(jax.value_and_grad(fn))(W) for fn in (small, loss)))


def test_a_maximum_of_recomputed_products_keeps_its_gradient():
    def loss(w, x):
        scores = jnp.exp(jnp.sin(x @ w) * 1.1 + 0.3) / 1.7
        return (scores * scores.max()).var() + scores.max(0).sum()

    want = jax.jit(jax.grad(loss))(WEIGHT, X)
    assert_close(jax.jit(jax.grad(shrunk(loss, (WEIGHT, X), ["tile"], 0.9)))(WEIGHT, X), want)
    assert_close(shrunk(jax.grad(loss), (WEIGHT, X), ["tile"], 0.9)(WEIGHT, X), want)


def test_a_maximum_of_noise_keeps_its_gradient():
    keys = jax.random.split(jax.random.key(0), 62)

    def loss(w):
        noise = jax.vmap(lambda key: jax.random.normal(key, w.shape))(keys)
        u = jnp.sin(w + (w[:, None] - 2 * w + noise).max())
        return jnp.tanh(jnp.exp(jnp.tanh(jnp.outer(u, w)))).sum()

    def gradient(fn):
        return jax.grad(lambda ws: jax.vmap(fn)(ws).sum())(ws)  # with `jit`, JAX 0.10 gives NaN

    with in_64_bits():
        ws = jnp.sin(jnp.arange(8 * 62.0)).reshape(8, 62)
        assert_close(gradient(shrunk(loss, (ws[0],), ["tile"])), gradient(loss))


def test_a_convolution_of_one_feature_keeps_its_order():
    def loss(w, x):
        return jnp.exp(jnp.sin(lax.conv(jnp.sin(x * w.sum()), w, (1, 1), "SAME"))).sum()

    w, x = jnp.ones((1, 1, 3, 3)), jnp.ones((64, 1, 12, 10))
    lowered = jax.jit(jax.grad(shrunk(loss, (w, x), ["tile"], 0.7))).lower(w, x).as_text()
    assert "[b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1]" in lowered


@pytest.mark.slow
@pytest.mark.parametrize("layout", [("NHWC", "HWIO", "NHWC"), ("NCHW", "IOHW", "CWNH")])
@pytest.mark.parametrize("groups", [1, 2])
def test_convolutions_have_their_features_last_inside_a_rewrite(layout, groups):
    def loss(w, x):
        options = {"dimension_numbers": layout, "feature_group_count": groups}
        y = lax.conv_general_dilated(jnp.sin(x * w.sum()), w, (2, 1), [(1, 2), (0, 1)], **options)
        return jnp.tanh(jnp.exp(jnp.sin(y))).sum()

    def array(spec, **sizes):
        shape = [sizes[letter] for letter in spec]
        return jnp.sin(jnp.arange(np.prod(shape), dtype=float)).reshape(shape)

    def derived(fn):
        gradient = jax.grad(fn, (0, 1))
        pushed = jax.jvp(gradient, (w, x), (jnp.cos(w), x))
        return pushed, jax.vmap(gradient, (0, None))(jnp.stack([w, w / 2]), x)

    w = array(layout[1], H=3, W=2, I=4 // groups, O=6) / 9
    x = array(layout[0], N=32, H=12, W=10, C=4)
    small = shrunk(loss, (w, x), ["tile"], 0.7)
    # The XLA of JAX 0.7.2 gets the plain one wrong under `jit`.
    assert_close(jax.jit(derived, static_argnums=0)(small), derived(loss), 1e-3)
    lowered = jax.jit(jax.grad(small)).lower(w, x).as_text()
    orders = set(re.findall(r"dim_numbers = (\S.*?\]), window", lowered))
    assert orders == {"[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"}


def shared_step_size(w, x):
    def step(h, _):
        size = 0.1 / jnp.abs(h).max()  # couples
        return h + size * jnp.sin(h), None

    return lax.scan(step, x @ w, length=3)[0].var(1).sum()


def ranked(w, x):
    return jnp.sort(jnp.cumsum(x @ w, 1), 0).var(1).sum()  # couples


def other_generator(w, x):
    noise = jax.random.normal(jax.random.key(0, impl="rbg"), (len(x), 256))  # couples
    return jnp.tanh(x @ w + noise).sum()


@jax.custom_jvp
def host_sine(h):
    return jax.pure_callback(np.sin, jax.typeof(h), h, vmap_method="expand_dims")  # couples


host_sine.defjvps(lambda tangent, _, h: tangent * jnp.cos(h))


def on_the_host(w, x):
    return host_sine(x @ w).var(1).sum()


@pytest.mark.parametrize(
    ("loss", "culprit", "reason"),
    [
        (shared_step_size, shared_step_size, "it reduces over them"),
        (ranked, ranked, "its sort works across them"),
        (other_generator, other_generator, "threefry"),
        (on_the_host, host_sine.fun, "cannot see whether its pure_callback"),
    ],
)
def test_a_refusal_names_the_line_that_couples_the_batch(loss, culprit, reason):
    with pytest.raises(jaxmem.BudgetError, match="The 4,096 rows of x cannot") as caught:
        jaxmem.shrink(loss, "1MiB", remedies=["tile"]).plan(WEIGHT, f32(4096, 4))
    advice = str(caught.value).partition("This line couples")[2]
    assert reason in advice
    assert f"test_batches.py:{line_of(culprit, '# couples')}" in advice
    assert ("sum_map" in advice) == (loss is on_the_host)


def test_the_map_that_a_refusal_shows_fits_and_gives_the_same_gradient():
    x = jnp.tile(X, (32, 1))
    with pytest.raises(jaxmem.BudgetError) as caught:
        jaxmem.shrink(on_the_host, "1MiB").plan(WEIGHT, x)
    (line,) = [line for line in str(caught.value).splitlines() if "jaxmem.sum_map(" in line]
    mapped = eval(f"lambda w, x: {line}")
    assert gradient_peak(mapped, WEIGHT, x) <= MIB
    assert_close(*(jax.jit(jax.grad(fn))(WEIGHT, x) for fn in (mapped, on_the_host)))


PLANNING = """
import jax, jax.numpy as jnp, jaxmem
misses = []
jax.monitoring.register_event_listener(lambda event, **_: misses.append("cache_misses" in event))
def loss(w, x):
    return jax.lax.fori_loop(0, 50, lambda i, h: jnp.sin(h @ w), x).var(1).mean()
w, x = jnp.eye(16), jnp.ones((512, 16))
jax.jit(jax.grad(jaxmem.shrink(loss, "256KiB")))(w, x)
jaxmem.shrink(jax.grad(loss), "256KiB")(w, x)
print(sum(misses))
"""


@pytest.mark.slow
def test_with_the_persistent_cache_a_second_process_compiles_nothing(tmp_path):
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    run = functools.partial(subprocess.check_output, env=os.environ | cache)
    first, second = (int(run([sys.executable, "-c", PLANNING])) for _ in range(2))
    assert (first > 0, second) == (True, 0)
