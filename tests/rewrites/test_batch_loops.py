import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import MIB, assert_close, line_of, recommended, use_device
from jax import lax
from jax.experimental.ode import odeint
from numpyro.infer import NUTS

import jaxmem
from jaxmem._src.cost import device
from jaxmem._src.jaxprs import walk

ROWS = 6
THETA = jnp.linspace(0.2, 0.9, 2 * ROWS).reshape(ROWS, 2)
DATA = np.linspace(0, 1, ROWS * 50, dtype="float32").reshape(ROWS, 50)


def walker(rates, steps=50, width=16):
    def step(i, u):
        return u + rates[0] * (jnp.roll(u, 1) - u) / 2 + rates[1] * jnp.sin(u) / 9

    return lax.fori_loop(0, steps, step, jnp.linspace(0.1, 1, width))[3]


def python_loop(theta, **sizes):
    return sum(walker(theta[row], **sizes) for row in range(len(theta)))


def mapped(theta, **sizes):
    return lax.map(functools.partial(walker, **sizes), theta).sum()


def accumulated(theta, **sizes):
    return lax.fori_loop(0, len(theta), lambda i, total: total + walker(theta[i], **sizes), 0.0)


def with_the_index_inside(theta):
    def one(row):
        def step(t, u):
            return (
                jnp.sin(u * theta[row, 0] + jnp.asarray(DATA[row])[t]) + 0.1 * row * theta[row][1]
            )

        return lax.fori_loop(0, 50, step, jnp.ones(4)).sum()

    return sum(map(one, range(ROWS)))


def of_unequal_lengths(theta):
    def one(row):
        # One step too many would take the root of a negative number.
        def step(carry, x):
            u, left = carry
            return (jnp.sin(u * theta[row, 0] + x) * jnp.sqrt(left * theta[row, 1]), left - 1), u

        (u, _), us = lax.scan(step, (1.0, 30.0 + row), DATA[row, : 30 + row], reverse=True)
        return u + us @ DATA[0, : 30 + row]

    return sum(map(one, range(ROWS)))


def with_keys_and_running_totals(theta):
    def step(carry, rates):
        key, total = carry
        key, own = jax.random.split(key)
        total += walker(rates) * jax.random.normal(own)
        return (key, total), total

    return (lax.scan(step, (jax.random.key(0), 0.0), theta, reverse=True)[1] ** 2).sum()


def checkpointed_with_the_index_inside(theta):
    return sum(
        jax.checkpoint(lambda theta, row=row: walker(theta[row]))(theta) for row in range(ROWS)
    )


def with_any_carry_beside_the_loop(theta):
    def step(total, rates):
        value, flag = lax.cond(
            rates[0] > 0.5, lambda: (walker(rates), 1.0), lambda: (rates[1], 0.0)
        )
        return jnp.logaddexp(total, value), flag

    total, flags = lax.scan(step, 0.0, theta)
    return total * flags.sum()


def longest_chain(fn, *args):
    """The most passes of loops that have to run one after another."""

    def passes(jaxpr):
        return sum(
            eqn.params.get("length", 1) * ((eqn.primitive.name == "scan") + passes(inner))
            for eqn in jaxpr.eqns
            for inner in walk.inner_jaxprs(eqn)
        )

    return passes(jax.make_jaxpr(fn)(*args))


def batched(fn, budget="1GiB", **options):
    return jaxmem.shrink(fn, budget, remedies=["batch-loops"], **options)


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize(
    "loss",
    [
        python_loop,
        mapped,
        accumulated,
        with_the_index_inside,
        of_unequal_lengths,
        with_keys_and_running_totals,
    ],
)
def test_independent_loops_run_as_one(loss, is_whole):
    plain = jax.value_and_grad(loss)
    ours = batched(plain) if is_whole else jax.value_and_grad(batched(loss))
    assert_close(jax.jit(ours)(THETA), jax.jit(plain)(THETA))
    assert longest_chain(ours, THETA) < longest_chain(plain, THETA) / 3


@pytest.mark.parametrize(
    "loss", [checkpointed_with_the_index_inside, with_any_carry_beside_the_loop]
)
def test_more_can_be_batched_before_the_gradient_is_taken(loss):
    test_independent_loops_run_as_one(loss, is_whole=False)


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("rows", [python_loop, mapped, accumulated])
@pytest.mark.slow
def test_as_many_run_at_once_as_fit_with_checkpoints(rows, is_whole, monkeypatch):
    use_device(monkeypatch, speeds=device.GPU.speeds, working_set_bytes=MIB // 8)
    loss, theta = (
        functools.partial(rows, steps=400, width=1024),
        jnp.full((7, 2), 0.3) + DATA[0, :2],
    )
    theta *= jnp.linspace(1, 2, 7)[:, None]
    plain = jax.value_and_grad(loss)
    small = jaxmem.shrink(
        plain if is_whole else loss,
        3 * MIB,
        remedies=["batch-loops", "checkpoint-loop"],
    )
    plan = small.plan(theta)
    assert plan.remedies == ("batch-loops", "checkpoint-loop")
    assert re.search("are independent, and run [24] at a time", plan.changes[0])
    assert_close(jax.jit(small if is_whole else jax.value_and_grad(small))(theta), plain(theta))


@pytest.mark.slow
def test_loops_of_unknown_length_get_a_gradient():
    def loss(theta, lengths):
        return sum(walker(theta[row], lengths[row]) for row in range(ROWS))

    lengths = np.array([0, 5, 70, 30, 30, 9])
    small = jaxmem.shrink(loss, remedies=["batch-loops", "checkpoint-loop"], device="h100")
    assert small.plan(THETA, lengths).remedies == ("batch-loops", "checkpoint-loop")
    want = jax.grad(functools.partial(loss, lengths=lengths.tolist()))(THETA)
    assert_close(jax.grad(small)(THETA, lengths), want)


def solved(rates):
    return odeint(lambda y, t, rates: rates[0] - rates[1] * y, 1.0, jnp.arange(3.0), rates).sum()


def halvings(rates):
    halve = functools.partial(lax.while_loop, lambda x: x > 0.01, lambda x: x / 2)
    return jax.vmap(halve)(lax.stop_gradient(rates)) @ rates


@pytest.mark.slow
@pytest.mark.parametrize("one", [solved, halvings])
def test_solvers_in_a_python_loop_run_as_one(one):
    def loss(theta):
        return sum(map(one, theta[:3]))

    small = batched(loss)
    assert "the 3 runs" in small.plan(THETA).changes[0]
    assert_close(jax.jit(jax.grad(small))(THETA), jax.jit(jax.grad(loss))(THETA))


def test_loops_that_depend_on_each_other_are_left():
    def chained(theta):
        value = 1.0
        for rates in theta:
            value = walker(rates * value)
        return value + lax.scan(lambda x, rates: (walker(rates * x), None), 1.0, theta)[0]

    assert batched(chained).plan(THETA).remedies == ()


def test_a_loop_with_no_cotangent_gets_no_real_zero():
    def roots(x):
        return lax.fori_loop(0, 9, lambda i, u: jnp.sqrt(u), x)

    def loss(x):
        return roots(x[0]) + roots(x[1]) + jnp.round(roots(x[3])), roots(x[2])

    x, small = jnp.array([2.0, 3.0, 0.0, 0.0]), batched(loss, has_aux=True)
    assert "the 2 runs" in small.plan(x).changes[0]
    assert_close(jax.grad(small, has_aux=True)(x), jax.grad(loss, has_aux=True)(x))


def test_a_derivative_by_the_parameters_of_some_loops_is_finite():
    def loss(xs):
        return sum(lax.fori_loop(0, 9, lambda i, u: jnp.sqrt(u), x) for x in xs)

    assert batched(loss).plan([2.0, 0.0, 3.0]).remedies == ("batch-loops",)
    ours, plain = (jax.jacfwd(lambda x, f=f: f([x, 0.0, 3.0]))(2.0) for f in (batched(loss), loss))
    assert_close(ours, plain)


@pytest.mark.parametrize("over_rows", [lambda f, xs: sum(map(f, xs)), lambda *a: lax.map(*a).sum()])
def test_a_rule_that_clips_sees_each_rows_own_cotangent(over_rows):
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, ct: (jnp.clip(ct, -0.1, 0.1),))

    def loss(shared):
        def one(x):
            return lax.fori_loop(0, 9, lambda i, u: jnp.sin(u) + clipped(shared), x)

        return over_rows(one, jnp.arange(4.0))

    assert batched(loss).plan(0.3).remedies == ("batch-loops",)
    assert_close(jax.grad(batched(loss))(0.3), jax.grad(loss)(0.3))


@pytest.mark.parametrize("is_vjp", [False, True])
def test_a_rule_may_put_the_rows_in_another_axis_than_its_function(is_vjp):
    def running_sum(x):
        return lax.scan(lambda total, each: (total + each,) * 2, 0.0, x)[1]

    custom = (jax.custom_vjp if is_vjp else jax.custom_jvp)(running_sum)
    if is_vjp:
        custom.defvjp(lambda x: (jnp.cumsum(x), None), lambda _, ct: (jnp.cumsum(ct[::-1])[::-1],))
    else:
        custom.defjvp(lambda xs, ts: (jnp.cumsum(*xs), jnp.cumsum(*ts)))

    def loss(x):
        return lax.map(lambda row: jnp.sin(custom(row)) @ jnp.arange(4.0), x) @ jnp.arange(4.0)

    x = jnp.asarray(DATA[:4, :4])
    assert batched(loss).plan(x).remedies == ("batch-loops",)
    assert_close(jax.grad(batched(loss))(x), jax.grad(loss)(x))


def endless_if_negative(x):
    count = lambda x: lax.while_loop(lambda n: n != 0, lambda n: n - 1, jnp.floor(x))  # noqa: E731
    return lax.cond(x > 0, count, lambda x: x, x)


def with_an_endless_rule(x):
    custom = jax.custom_jvp(lambda x: x)
    custom.defjvp(lambda xs, ts: (xs[0], ts[0] * lax.while_loop(jnp.signbit, jnp.copy, xs[0])))
    return lax.cond(x > 0, custom, lambda x: x, x)


@pytest.mark.parametrize(
    ("inside", "words"),
    [
        (lambda x: jax.debug.print("{}", x) or x, "debug print at test_batch_loops.py"),
        (lambda x: jax.random.normal(jax.random.key(x.astype(int), impl="rbg")), "other numbers"),
        (lambda x: jax.pure_callback(np.sin, x, x), "may act otherwise under vmap"),
        (endless_if_negative, "would also run where it is skipped"),
        (with_an_endless_rule, "would also run where it is skipped"),
    ],
)
def test_what_vmap_would_change_is_left_and_named(inside, words):
    def rows(theta):
        return lax.map(lambda rates: walker(rates) + inside(rates[0]), theta)

    assert batched(rows, grad=False).plan(THETA).remedies == ()
    report = jaxmem.inspect(rows, (THETA,), grad=False, budget=50, confirm=False, device="h100")
    (option,) = [each for each in report.options if each.remedies == ("batch-loops",)]
    assert "the 6 steps of the map" in option.why_not and words in option.why_not


def test_effects_between_the_loops_keep_their_order():
    seen = []

    def loss(theta):
        first = walker(theta[0])
        jax.debug.callback(lambda _: seen.append(1), first, ordered=True)
        jax.debug.callback(lambda: seen.append(2), ordered=True)
        return first + walker(theta[1])

    assert batched(loss).plan(THETA).remedies == ("batch-loops",)
    batched(loss)(THETA)
    jax.effects_barrier()
    assert seen == [1, 2]


def test_a_loss_that_fits_is_batched_only_if_no_budget_is_given():
    plans = (
        jaxmem.shrink(python_loop, budget, device="h100").plan(THETA) for budget in ("1GiB", None)
    )
    assert [plan.remedies[:1] for plan in plans] == [(), ("batch-loops",)]


def test_a_report_reaches_into_a_log_prob_and_speaks_of_the_users_loop():
    class Walks(dist.Distribution):
        support = dist.constraints.real

        def __init__(self, theta):
            self.theta = theta
            super().__init__()

        def log_prob(self, value):
            return value * python_loop(self.theta, steps=2500, width=4096)

    def model():
        theta = numpyro.sample("theta", dist.Uniform().expand([ROWS, 2]).to_event(2))
        numpyro.sample("end", Walks(theta), obs=1.0)

    report = jaxmem.numpyro.inspect(NUTS(model), budget="64MiB", confirm=False, device="h100")
    assert recommended(report).remedies == ("batch-loops", "unroll", "forward-mode")
    words = " ".join(str(report).split())
    place = f"test_batch_loops.py:{line_of(walker, 'fori_loop')}"
    assert f"The 6 runs of the fori_loop at {place} are independent" in words
    assert "By hand: jax.vmap(f)(xs)" in words and "2 numbers in each of 6 rows" in words
