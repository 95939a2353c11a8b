"""A second derivative goes through a custom rule again, also where JAX 0.10's own scan drops it."""

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, shrunk
from jax import lax

import jaxmem

W, ROWS = jnp.linspace(0.3, 0.9, 64), jnp.linspace(0.5, 1.5, 64)

rounded = jax.custom_jvp(lambda x: jnp.floor(4 * x + 0.37) / 4)
rounded.defjvp(lambda primals, tangents: (rounded(*primals), *tangents))


def python_loop(lower, upper, body, u):
    for i in range(lower, upper):
        u = body(i, u)
    return u


def vmapped_sum(f, xs):
    return jax.vmap(f)(xs).sum(0)


def loss(w, loop=python_loop, total=vmapped_sum, steps=2):
    rows = total(lambda row: loop(0, steps, lambda i, u: rounded(u * w) + 0.1, row * w), ROWS)
    return jnp.sum(rows**2)


def curvature(fn):
    return jax.jit(jax.grad(lambda w: jax.grad(fn)(w).sum()))(W)


@pytest.mark.parametrize(
    "options",
    [
        {"total": lambda f, xs: jaxmem.sum_map(f, xs, batch_size=8)},
        {"loop": jaxmem.fori_loop, "total": lambda f, xs: lax.map(f, xs).sum(0)},
    ],
    ids=["sum_map", "our loop in a scan"],
)
def test_through_our_loops(options):
    assert_close(curvature(lambda w: loss(w, **options)), curvature(loss))


@pytest.mark.parametrize(
    ("remedies", "steps"), [(["tile"], 2), (["roll-loop", "checkpoint-loop"], 24)]
)
def test_through_the_scans_that_shrink_adds(remedies, steps):
    def fn(w):
        return loss(w, steps=steps)

    assert_close(curvature(shrunk(fn, (W,), remedies)), curvature(fn))


def test_forward_over_reverse_of_one_result_of_a_rolled_loop_with_a_custom_vjp():
    damped = jax.custom_vjp(lambda x: x)
    damped.defvjp(lambda x: (x, None), lambda _, ct: (0.9 * ct,))

    def fn(w):
        u, norms = w, []
        for _ in range(40):
            u = jnp.sin(u + damped(w))
            norms.append(jnp.linalg.norm(u))
        return u.sum(), norms

    def derivatives(fn):
        return jax.jit(lambda w: jax.jvp(jax.value_and_grad(lambda w: fn(w)[1][20]), (w,), (w,)))(W)

    small = shrunk(fn, (W,), ["roll-loop", "checkpoint-loop"], 0.8, has_aux=True)
    assert_close(derivatives(small), derivatives(fn))


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda fn: shrunk(lambda w: fn(w, lax.fori_loop), (W,), ["checkpoint-loop"]),
        lambda fn: lambda w: fn(w, jaxmem.fori_loop),
    ],
    ids=["shrink", "our loop"],
)
def test_a_nonlinear_rule_that_would_get_its_cotangent_in_parts_is_refused(rewrite):
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (clipped(x), None), lambda _, ct: (jnp.clip(ct, -0.1, 0.1),))

    def fn(w, loop):
        return loop(0, 200, lambda i, u: jnp.sin(clipped(u) * w) + w, w).sum()

    small = rewrite(fn)
    assert_close(jax.grad(small)(W), jax.grad(fn)(W, lax.fori_loop))
    with pytest.raises(jaxmem.JaxmemError, match="is not linear in its cotangent"):
        curvature(small)
