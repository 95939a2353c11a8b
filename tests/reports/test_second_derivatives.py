"""What reports and refusals say about second derivatives."""

import itertools

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import KIB, codes, line_of
from jax import lax
from jax.scipy.sparse.linalg import cg
from second_order import (
    K,
    V,
    forward_over_reverse,
    last_state,
    newton,
    newton_by_jvp,
    reaction,
    reverse_twice,
)

import jaxmem


@pytest.mark.parametrize("order", [reverse_twice, forward_over_reverse, newton, newton_by_jvp])
def test_the_report_says_that_the_users_loop_is_differentiated_twice(order):
    report = jaxmem.inspect(order(last_state), (K, V), budget="700KiB", grad=False, confirm=False)
    assert codes(report) == ["hessian-mode"] * (order is reverse_twice) + ["loop-residuals"]
    line = line_of(reaction, "lax.scan")
    assert f"second_order.py:{line} is differentiated twice" in report.findings[-1].message
    assert "not in the steps of a loop" not in str(report)


def with_a_reverse_rule(f):
    own = jax.custom_vjp(lambda k: f(k))
    own.defvjp(lambda k: (f(k), k), lambda k, cotangent: jax.vjp(f, k)[1](cotangent))
    return own


def with_a_forward_rule(f):
    own = jax.custom_jvp(lambda k: f(k))
    own.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return own


def with_its_own_pullback(f):
    own = jax.custom_vjp(lambda k: f(k))
    own.defvjp(lambda k: jax.vjp(f, k), lambda pull, cotangent: pull(cotangent))
    return own


def running_products(k):
    return jnp.cumprod(k[:, None] * k[:64], 1).sum()


def table(k):
    return jnp.sin(jnp.tanh(k[:, None] * k) @ jnp.cos(k[:, None] + k)).sum()


WRAPPERS = jax.checkpoint, with_a_reverse_rule, with_a_forward_rule, with_its_own_pullback


@pytest.mark.parametrize(
    ("wrap", "f"), [*itertools.product(WRAPPERS, [last_state, table]), (jax.jit, running_products)]
)
def test_a_checkpoint_or_a_custom_rule_is_no_second_derivative(wrap, f):
    def loss(k):
        return wrap(f)(k) ** 2

    for fn in loss, jax.grad(loss):
        report = jaxmem.inspect(fn, (K,), budget="100KiB", confirm=False)
        assert report.findings
        assert "differentiated" not in str(report)


@pytest.mark.slow
@pytest.mark.parametrize(("f", "words"), [(table, "twice"), (jax.jacfwd(last_state), "3 times")])
def test_the_report_counts_the_derivatives_of_a_line(f, words):
    def loss(x):
        return jax.grad(lambda x: f(x * K[: 512 if f is table else 16]).sum())(x) ** 2

    report = jaxmem.inspect(loss, (1.0,), budget="700KiB", confirm=False)
    assert f"is differentiated {words}" in report.findings[0].message


def test_what_a_linearised_loop_keeps_for_a_solver_is_called_its_residuals():
    def gauss_newton(k, v):
        push = jax.linearize(lambda k: reaction(k)[0], k)[1]
        pull = jax.linear_transpose(push, k)
        return cg(lambda x: pull(push(x))[0] + x, v, maxiter=2)[0]

    report = jaxmem.inspect(gauss_newton, (K, V), budget="700KiB", grad=False, confirm=False)
    assert codes(report) == ["loop-residuals"]
    assert "stacked as its output" not in str(report)


@pytest.mark.slow
def test_a_remedy_that_the_advice_uses_is_not_also_said_not_to_apply():
    def misfit(w):
        return jnp.tanh(jnp.outer(V, w) @ jnp.cos(jnp.outer(w, K))).mean()

    def descend(w):
        return lax.while_loop(lambda w: w[0] > 0, lambda w: w - jax.grad(misfit)(w), w)

    solution = jax.custom_vjp(descend)
    solution.defvjp(lambda w: (descend(w), w), lambda w, slope: (newton(misfit)(w, slope),))
    report = jaxmem.inspect(lambda w: solution(w).sum(), (K[:8],), budget="700KiB")
    best, *others = report.options
    assert best.recommended
    assert "tile" in best.remedies[1:]
    assert not [each for each in others if each.remedies == ("tile",) and not each.peak_bytes]


def test_a_line_search_is_not_blamed_for_the_users_loop():
    def step(k, value, slope):
        lbfgs = optax.lbfgs()
        return lbfgs.update(slope, lbfgs.init(k), k, value=value, grad=slope, value_fn=last_state)[
            0
        ]

    report = jaxmem.inspect(step, (K, 1.0, V), budget="700KiB", grad=False, confirm=False)
    assert report.findings[0].stack[0].line == line_of(reaction, "lax.scan")


def penalty(k, v):
    def loss(k):
        return (lax.scan(lambda u, _: (u + k * jnp.roll(u, 1), u), k, length=9)[1] ** 2).sum()

    return (jax.grad(loss)(k) ** 2).sum()


def adapted(k, v):
    def loss(k):
        return jnp.tanh(v[:, None] * k).var(1).sum()

    return loss(k - jax.grad(loss)(k))


def along_a_unit_vector(k, v):
    return forward_over_reverse(last_state)(k, v / jnp.linalg.norm(v)) @ v


@pytest.mark.parametrize(
    ("fn", "k", "kib"), [(penalty, K, 30), (adapted, K[:64], 5), (along_a_unit_vector, K, 300)]
)
def test_a_refusal_blames_no_batch_for_a_grid_or_for_an_inner_gradient(fn, k, kib):
    with pytest.raises(jaxmem.BudgetError) as refusal:
        jaxmem.shrink(fn, kib * KIB, remedies="tile", grad=False).plan(k, V)
    assert "rows" not in str(refusal.value)


def test_a_refusal_blames_no_batch_if_tiles_are_not_allowed():
    def loss(k, v):
        return jnp.tanh(v[::-1, None] * k).var(1).sum()

    with pytest.raises(jaxmem.BudgetError) as refusal:
        jaxmem.shrink(loss, "20KiB", remedies="checkpoint-loop").plan(K[:64], V)
    assert "rows" not in str(refusal.value)
