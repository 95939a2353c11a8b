"""A tangent that is not zero is never dropped, and one that is zero never turns into NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generator.prelude import fourth_root, root_by_matrix, with_halved_tangent
from helpers import assert_close, gradient_peak, shrunk
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.scipy import special

import jaxmem

XS = jnp.arange(4.0)


@pytest.mark.parametrize(
    ("fn", "slope"),
    [
        (lambda x: jaxmem.fori_loop(0, 3, lambda i, x: x * 2, x), 8),
        (lambda x: jaxmem.while_loop(lambda x: x < 20, lambda x: x * 2, x), 16),
        (lambda a: jaxmem.scan(lambda c, x: (c + a * x, None), 0.0, XS)[0], 6),
        (lambda a: jaxmem.map(lambda x: a * x, XS).sum(), 6),
        (lambda a: jaxmem.sum_map(lambda x: a * x, XS), 6),
        (lambda a: jaxmem.pairwise_sum(lambda x, y: a * x * y, XS), 36),
        (jaxmem.forward_mode(lambda a: a**3), 12),
    ],
)
def test_a_tangent_may_be_a_python_number(fn, slope):
    assert jax.jvp(fn, (2.0,), (1.0,))[1] == slope
    assert jax.linearize(fn, 2.0)[1](1.0) == slope


def test_a_complex_tangent_may_be_a_python_number():
    cubed = jax.jvp(lambda z: jaxmem.fori_loop(0, 2, lambda i, x: x * z, z), (1j,), (1j,))
    assert cubed == (-1j, -3j)


def test_a_tiled_maximum_keeps_a_tangent_that_came_through_a_ref():
    def loss(x):
        ref = jax.new_ref(jnp.zeros(211))
        ref[...] = x
        y = ref[...]
        return jnp.max(jnp.tanh(y[:, None] * y / 9 + y / 9)) + 1e-3 * x.sum()

    x = jnp.linspace(-1, 1, 211)
    assert_close(jax.grad(shrunk(loss, [x], ["tile"]))(x), jax.jit(jax.grad(loss))(x))


A = jnp.asarray(np.random.default_rng(0).normal(size=(3, 3)), jnp.float32)
T = jnp.array([0.3, 0.5])


def matrix_root(p, t):
    values, vectors = jnp.linalg.eigh(p)
    return (vectors * jnp.sqrt(values)) @ vectors.T + t[0] * A @ A.T + t[1] * jnp.diag(XS[:3])


def looped(step, start, steps=4):
    return lambda t: jnp.sum(lax.fori_loop(0, steps, lambda i, c: step(c, t), start(t)))


def partly(t):
    return jnp.zeros(3).at[0].set(t[0])


SINGULAR_STARTS = {
    "hypot": looped(lambda v, t: 0.5 * jnp.hypot(v[0], v[1]) + t, lambda t: jnp.zeros(2)),
    "eigh": looped(matrix_root, lambda t: jnp.eye(3)),
    "qr": looped(lambda p, t: jnp.linalg.qr(p)[1] + t[0] * A + t[1], lambda t: 0 * A),
    "qr of one matrix in a batch": looped(
        lambda p, t: jnp.linalg.qr(p)[1] + t[0] * A, lambda t: jnp.stack([0 * A, t[1] * A])
    ),
    "svd": looped(lambda p, t: jnp.linalg.svd(p)[0] ** 2 + t[0] * A, lambda t: jnp.eye(3), 2),
    "xlogy": looped(
        lambda p, t: t[0] * jax.nn.softmax(special.xlogy(p, p) + t[1] * A[0]),
        lambda t: jnp.eye(3)[0],
    ),
    "logit": looped(
        lambda p, t: 0.5 * jax.nn.sigmoid(special.logit(p) + t[0]) + t[1] / 9, lambda t: 0.0
    ),
    "infinity": looped(lambda v, t: 1 / (1 / v**2 + t[0] ** 2 + t[1]), lambda t: jnp.inf),
    "a primitive of one's own": looped(lambda v, t: fourth_root(v) + t[1], partly),
    "a rule with a matrix": looped(lambda v, t: root_by_matrix(v) + t[1], partly),
    "a loop inside a rule": with_halved_tangent(looped(lambda v, t: jnp.sqrt(v) + t[1], partly)),
    "a rule that is given a real zero": lambda t: (
        special.xlog1py(jnp.zeros(2), -jnp.ones(2)).sum() + jnp.hypot(t[0], 0 * XS).sum()
    ),
}


@pytest.mark.parametrize("name", SINGULAR_STARTS)
def test_forward_mode_is_finite_wherever_reverse_mode_is(name):
    fn = SINGULAR_STARTS[name]
    assert_close(jax.grad(jaxmem.forward_mode(fn))(T), jax.jit(jax.grad(fn))(T), 1e-3)


def test_forward_mode_does_not_hide_a_slope_that_is_infinite():
    for root in jnp.sqrt, root_by_matrix, fourth_root:
        gradient = jax.grad(jaxmem.forward_mode(lambda t, root=root: root(t - T[0]).sum()))(T)
        assert jnp.isfinite(gradient).tolist() == [False, True]


def test_forward_mode_leaves_a_nan_in_the_value():
    value, _ = jax.value_and_grad(jaxmem.forward_mode(lambda t: (t - T)[0] * jnp.inf))(T)
    assert jnp.isnan(value)


def test_the_hessian_by_forward_mode_is_guarded_too():
    fn = SINGULAR_STARTS["hypot"]
    unrolled = jax.disable_jit()(jax.hessian(fn))
    assert_close(jax.hessian(jaxmem.forward_mode(fn))(T), unrolled(T), 1e-3)


# A linear primitive with a slope of its own. Which elements it combines is not known.
scaled = core.Primitive("scaled")
scaled.def_abstract_eval(lambda x, slope: x)
mlir.register_lowering(scaled, mlir.lower_fun(jnp.multiply, multiple_results=False))
ad.defbilinear(scaled, lambda ct, x, slope: ct * slope, lambda ct, x, slope: ct * x)
batching.primitive_batchers[scaled] = lambda args, axes: (
    scaled.bind(args[0], jnp.broadcast_to(args[1], args[0].shape)),
    axes[0],
)
odd_root = jax.custom_jvp(jnp.sqrt)
odd_root.defjvp(lambda x, t: (jnp.sqrt(*x), scaled.bind(*t, 0.5 / jnp.sqrt(*x))))


def test_forward_mode_through_an_unknown_linear_primitive_falls_back_or_says_what_it_risks():
    def start(t):
        return jnp.zeros(256).at[0].set(t[0])

    fn = looped(lambda v, t: odd_root(v) + t[1], start, 2000)
    small = jaxmem.shrink(fn, "512KiB")
    assert small.plan(T).remedies == ("forward-mode",)
    assert_close(jax.grad(small)(T), jax.grad(fn)(T))
    budget = gradient_peak(jaxmem.forward_mode(fn), T) + 1024
    plan = jaxmem.shrink(fn, budget, remedies=["forward-mode"]).plan(T)
    assert "or if scaled is singular" in str(plan)


W = jnp.asarray(np.random.default_rng(0).normal(size=64), jnp.float32)


def wave(u, w):
    return jnp.sin(jnp.sin(jnp.sin(u) * w) * w)


@jax.jit
def step_and_length(u, w, size):
    new = u + size * jnp.tanh(jnp.outer(u, w[:8])).sum(1)
    return new, jnp.linalg.norm(new - u)


def history(w):
    u, lengths = w, []
    for i in range(16):  # the first step has no length
        u, old = u + i * 0.01 * wave(u, w), u
        lengths.append(jnp.sqrt(((u - old) ** 2).sum()))
    return u.sum() + lengths[-1], lengths[:-1]


def last_only(w):
    u = w
    for i in range(16):
        u, length = step_and_length(u, w, i * 0.01)
    return u.sum() + length, ()


def every_other(w):
    u, lengths = w, []
    for i in range(24):
        u, length = step_and_length(u, w, i % 2 * 0.01)
        lengths.append(length)
    return u.sum() + sum(lengths[1::2]), ()


def from_zero(w):
    u = jnp.zeros(64)
    for _ in range(16):
        u = jnp.sqrt(u) + wave(u, w) ** 2 + w**2
    return u.sum(), ()


def gradient(fn):
    return jax.grad(fn, has_aux=True)(W)[0]


@pytest.mark.parametrize(
    ("fn", "derivative"),
    [
        (history, gradient),
        (history, lambda fn: jax.grad(lambda w: fn(w)[1][5])(W)),
        (last_only, gradient),
        (jax.jit(last_only), gradient),
        (every_other, gradient),
        (from_zero, lambda fn: jax.jvp(fn, [W], [W])[1][0]),
    ],
)
def test_a_rolled_loop_skips_the_derivatives_that_its_passes_skipped(fn, derivative):
    small = shrunk(fn, [W], ["roll-loop", "checkpoint-loop"], 0.8, has_aux=True)
    assert_close(jax.jit(lambda: derivative(small))(), jax.jit(lambda: derivative(fn))(), 1e-3)


def test_an_unused_output_gets_no_zero_at_the_second_order():
    def curvature(scan):
        def loss(w):
            return scan(lambda u, _: (jnp.sin(u * w), jnp.sqrt(0 * u)), w, length=5)[0]

        return jax.jit(jax.grad(lambda w: sum(jax.jvp(loss, [w], [w]))))(0.7)

    assert_close(curvature(jaxmem.scan), curvature(lax.scan))


def test_what_reaches_only_an_unused_output_is_not_differentiated():
    def gradient(scan):
        def loss(w):
            roots = lax.scan(lambda u, _: (u * w, jnp.sqrt(0 * u)), w, length=5)[1]
            return scan(lambda u, root: (jnp.sin(u * w), root * u), w, roots)[0]

        return jax.jit(jax.grad(loss))(0.7)

    assert_close(gradient(jaxmem.scan), gradient(lax.scan))


@pytest.mark.parametrize("total", [lambda xs, mask: (xs * mask).sum(), jnp.dot])
def test_forward_mode_drops_a_tangent_that_overflows_where_its_weight_is_zero(total):
    def loss(rate):
        chaotic = lax.scan(lambda x, _: (rate * x * (1 - x), x), 0.3, length=400)[1]
        return total(chaotic, (jnp.arange(400) < 10).astype(float))

    assert jnp.isnan(jax.jacfwd(loss)(3.9))
    assert_close(jax.grad(jaxmem.forward_mode(loss))(3.9), jax.grad(loss)(3.9), 1e-3)


def test_forward_mode_drops_what_a_rule_makes_of_a_real_zero():
    def loss(w, unused):
        def step(u, unused):
            return root_by_matrix(jnp.abs(u)) + 0.1

        return with_halved_tangent(step)(w, unused).sum() + unused

    both = jaxmem.forward_mode(loss, argnums=1), loss
    assert [jax.grad(each, 1)(XS, 0.5) for each in both] == [1, 1]
