import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from generator.prelude import in_64_bits
from helpers import KIB, MIB, W, assert_close, codes, f32, gradient_peak, line_of, seeded
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.experimental import io_callback

import jaxmem
from jaxmem._src.rewrites.blocks import scan_in_blocks
from jaxmem._src.rewrites.checkpoint_loop import binomial

X = jnp.array([0.3, 0.7, 0.5])


def recurrent(scan, w, rows=13, reverse=False, **options):
    """With float, int and key carries, xs, ys and a closed-over value."""

    def step(carry, x):
        h, count, key = carry
        key, subkey = jax.random.split(key)
        h = jnp.tanh(h * w + x["drive"] + 0.1 * jax.random.uniform(subkey, h.shape))
        return (h, count + x["tick"], key), (h * count, count)

    xs = {"drive": jnp.sin(jnp.arange(rows)[:, None] * w), "tick": jnp.arange(rows)}
    (h, count, _), (ys, _) = scan(step, (w, 1, jax.random.key(0)), xs, reverse=reverse, **options)
    return (h**2).sum() * count + (ys * jnp.arange(rows)[:, None]).sum()


def grown(while_loop, w, **options):
    """The number of steps depends on `w`. One step more would take the root of a negative."""

    def step(state):
        fuel, u = state
        return fuel - 1, jnp.sin(u * w) + jnp.sqrt(fuel) * w

    return while_loop(lambda state: state[0] > 0, step, (10 * w[0] + 0.05, w), **options)[1].sum()


def bounded_while(cond, body, state):
    return lax.fori_loop(0, 12, lambda _, s: lax.cond(cond(s), body, lambda s: s, s), state)


def in_turn(fn):
    return lambda ws: jnp.stack([fn(w) for w in ws])


def scanned(fn):
    return lambda w: lax.scan(lambda w, _: (w + 1e-3 * jnp.sin(fn(w)), None), w, length=2)[0].sum()


def norm_of_grad(fn):
    return lambda w: (jax.grad(fn)(w) ** 2).sum()


BATCH = jnp.stack([X, X[::-1], 0.3 * X])
TRANSFORMS = {
    "value": lambda f, vmap: f(X),
    "grad": lambda f, vmap: jax.value_and_grad(f)(X),
    "jvp": lambda f, vmap: jax.jvp(f, [X], [X]),
    "vmap of grad": lambda f, vmap: vmap(jax.jit(jax.grad(f)))(BATCH),
    "grad of vmap": lambda f, vmap: jax.grad(lambda ws: vmap(f)(ws).sum())(BATCH),
    "hessian": lambda f, vmap: jax.hessian(f)(X),
    "grad of grad": lambda f, vmap: jax.grad(norm_of_grad(f))(X),
    "grad of jvp": lambda f, vmap: jax.grad(lambda w: jax.jvp(f, [w], [w])[1])(X),
    "grad of scan": lambda f, vmap: jax.grad(scanned(f))(X),
    "grad of checkpoint": lambda f, vmap: jax.grad(jax.checkpoint(f))(X),
}


def wavy(scan, w, **options):
    return (
        scan(lambda h, x: (jnp.sin(h * w + x), h), w, w[0] * jnp.arange(7.0), **options)[1]
    ).sum()


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize(
    ("loss", "ours", "plain"),
    [(wavy, jaxmem.scan, lax.scan), (grown, jaxmem.while_loop, bounded_while)],
    ids=["scan", "while"],
)
def test_every_transformation_agrees_with_jax(name, loss, ours, plain):
    got = jax.jit(lambda: TRANSFORMS[name](functools.partial(loss, ours, checkpoints=2), jax.vmap))
    want = jax.jit(lambda: TRANSFORMS[name](jax.jit(functools.partial(loss, plain)), in_turn))
    assert_close(got(), want())


@pytest.mark.parametrize(
    ("rows", "checkpoints", "reverse"),
    [(0, 2, False), (1, 1, True), (2, None, False), (13, 1, True), (13, 40, False), (97, 3, True)],
)
def test_any_length_and_direction_with_int_and_key_carries(rows, checkpoints, reverse):
    def gradient(scan, **options):
        return jax.jit(jax.value_and_grad(lambda w: recurrent(scan, w, rows, reverse, **options)))(
            X
        )

    assert_close(gradient(jaxmem.scan, checkpoints=checkpoints, unroll=2), gradient(lax.scan))


@pytest.mark.parametrize("steps", [0, 1, 50])
def test_traced_bounds_and_loops_within_each_other(steps):
    def loss(fori_loop, scan, w, upper):
        return fori_loop(3, upper, lambda i, u: u + jnp.sin(wavy(scan, u) + i) / 50, w).sum()

    got = jax.jit(jax.grad(functools.partial(loss, jaxmem.fori_loop, jaxmem.scan)))(X, 3 + steps)
    assert_close(got, jax.grad(lambda w: loss(lax.fori_loop, lax.scan, w, 3 + steps))(X))


def test_float64_and_no_jit():
    with in_64_bits():
        w = jnp.asarray(X, jnp.float64)
        for loss, ours, plain in (
            (wavy, jaxmem.scan, lax.scan),
            (grown, jaxmem.while_loop, bounded_while),
        ):
            want = jax.grad(functools.partial(loss, plain))(w)
            assert_close(jax.grad(functools.partial(loss, ours))(w), want, 1e-12)
    with jax.disable_jit():
        got = jax.grad(functools.partial(wavy, jaxmem.scan))(X)
    assert_close(got, jax.grad(functools.partial(wavy, lax.scan))(X))


def test_what_has_no_derivative_puts_no_nan_into_the_gradient():
    def loss(scan, w):
        def step(carry, _):
            u, clock, unread = carry
            return (u * w + jnp.sqrt(clock), clock + 1, jnp.sqrt(unread * w)), jnp.sqrt(0 * u)

        return scan(step, (w, 0.0, 0 * w), length=5)[0][0].sum()

    want = jax.grad(lambda w: (w**6 + sum(k**0.5 * w ** (4 - k) for k in range(5))).sum())(X)
    assert_close(jax.grad(functools.partial(loss, jaxmem.scan))(X), want)


def test_custom_rules_in_the_body_are_kept():
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, ct: (jnp.sin(ct),))

    def loss(fori_loop, w):
        return fori_loop(0, 9, lambda i, u: jax.nn.relu(clipped(u * w) - 0.01), w).sum()

    for transform in jax.grad, jax.hessian:
        got, want = (
            transform(functools.partial(loss, f))(X) for f in (jaxmem.fori_loop, lax.fori_loop)
        )
        assert_close(got, want)
    with pytest.raises(jaxmem.JaxmemError, match="custom_vjp"):
        jaxmem.forward_mode(functools.partial(loss, jaxmem.fori_loop))(X)


def test_under_shard_map_and_a_named_vmap():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:3]), ("i",))
    for loss, ours, plain in (
        (wavy, jaxmem.scan, lax.scan),
        (grown, jaxmem.while_loop, bounded_while),
    ):
        each = jax.shard_map(
            lambda w, loss=loss, ours=ours: loss(ours, w[0])[None],
            mesh=mesh,
            in_specs=jax.P("i"),
            out_specs=jax.P("i"),
        )
        want = in_turn(jax.jit(jax.grad(functools.partial(loss, plain))))(BATCH)
        assert_close(jax.jit(jax.grad(lambda ws, each=each: each(ws).sum()))(BATCH), want)

    def coupled(fori_loop, ws):
        def one(w):
            return fori_loop(0, 5, lambda i, u: jnp.sin(u * lax.pmean(u, "i")), w)

        return jax.vmap(one, axis_name="i")(ws).sum()

    got, want = (
        jax.grad(functools.partial(coupled, f))(BATCH) for f in (jaxmem.fori_loop, lax.fori_loop)
    )
    assert_close(got, want)


def test_inside_a_numpyro_model():
    def model(while_loop):
        w = numpyro.sample("w", dist.Uniform(0.1, 0.9).expand([3]).to_event())
        numpyro.sample("y", dist.Normal(grown(while_loop, w)), obs=1.0)

    got, want = (
        numpyro.infer.NUTS(model).init(jax.random.key(0), 1, None, (loop,), {}).z_grad
        for loop in (jaxmem.while_loop, bounded_while)
    )
    assert_close(got, want)


@functools.cache
def fewest_steps(steps, slots):
    """By trying every place for the next checkpoint."""
    if steps == 1 or slots == 1:
        return steps * (steps - 1) // 2
    return min(
        ahead + fewest_steps(steps - ahead, slots - 1) + fewest_steps(ahead, slots)
        for ahead in range(1, steps)
    )


def test_the_bound_is_the_least_possible():
    for slots in range(1, 7):
        for steps in range(1, 70):
            assert binomial.forward_steps(steps, slots) == fewest_steps(steps, slots)


@pytest.mark.parametrize(("steps", "slots"), [(10, 1), (10, 3), (60, 2), (61, 5), (8, 20)])
@pytest.mark.parametrize("is_traced", [False, True])
def test_the_body_runs_as_often_as_the_binomial_bound_says(steps, slots, is_traced):
    runs = []

    def step(i, u):
        jax.debug.callback(runs.append, i)
        return jnp.sin(u)

    def loss(w, upper):
        return jaxmem.fori_loop(0, upper if is_traced else steps, step, w, checkpoints=slots)

    jax.block_until_ready(jax.jit(jax.grad(loss))(0.5, steps))
    jax.effects_barrier()
    # Each step also runs within its own reversal. The value needs the last step, or all of them
    # if their number is not known.
    assert len(runs) == fewest_steps(steps, slots) + steps + (steps if is_traced else 1)


def rolled(w, steps=2000, **options):
    return jaxmem.fori_loop(
        0, steps, lambda i, u: u + jnp.sin(jnp.roll(u, 1) * w), w, **options
    ).sum()


def test_it_keeps_about_as_many_carries_as_it_is_told():
    carry = W.nbytes
    assert 30 * carry < gradient_peak(lambda w: rolled(w, 10**6, checkpoints=30), W) < 42 * carry
    assert gradient_peak(lambda w: rolled(w, 10**4), W) < 1.7 * math.sqrt(10**4) * carry
    assert gradient_peak(rolled, W, jnp.int32(10**6)) < 45 * carry
    many = jax.vmap(rolled, (0, 0))
    peak = gradient_peak(lambda w, n: many(w, n).sum(), f32(4, len(W)), jnp.arange(4))
    assert peak < 50 * 4 * carry


def test_a_million_steps_reverse_in_thirty_carries():
    def loss(rate):
        return jaxmem.fori_loop(0, 10**6, lambda i, x: x - rate * x, 1.0, checkpoints=30)

    with in_64_bits():
        assert float(jax.grad(loss)(1e-6)) == pytest.approx(-1e6 * (1 - 1e-6) ** 999_999, rel=1e-9)


@pytest.mark.parametrize("budget", [300 * KIB, MIB])
@pytest.mark.parametrize("steps", [2000, jnp.int32(2000)], ids=["fixed", "traced"])
def test_a_budget_bounds_the_peak_and_is_used(budget, steps):
    args = () if isinstance(steps, int) else (steps,)
    assert 0.7 * budget < gradient_peak(lambda *a: rolled(*a, budget=budget), W, *args) <= budget


def test_a_budget_does_not_count_the_gradient_of_data():
    def loss(w, xs):
        return jaxmem.scan(lambda u, x: (jnp.sin(u * w + x), None), w, xs, budget="9MiB")[0].sum()

    assert gradient_peak(loss, W, f32(512, len(W))) <= 9 * MIB
    with pytest.raises(jaxmem.BudgetError):
        gradient_peak(loss, W, f32(512, len(W)), argnums=(0, 1))


def test_a_budget_that_is_too_small_says_what_would_do():
    with pytest.raises(jaxmem.BudgetError, match="Raise the budget") as caught:
        rolled(W, budget="1KiB")
    enough = caught.value.smallest_bytes
    assert gradient_peak(lambda w: rolled(w, budget=enough), W) <= enough


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"xs": X, "checkpoints": 0}, "1 or more"),
        ({"xs": X, "checkpoints": 2.5}, "whole number"),
        ({"xs": X, "checkpoints": 2, "budget": MIB}, "not both"),
        ({"xs": X, "budget": "much"}, "as a size"),
        ({"xs": {"a": X, "b": X[1:]}}, r"xs\['b'\] has shape \(2,\)"),
        ({"xs": [1.0, 2.0]}, "jnp.stack"),
        ({"xs": X, "length": 4}, "has 3 rows"),
        ({}, "give length"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(jaxmem.JaxmemError, match=message):
        jaxmem.scan(lambda carry, x: (carry, x), 0.0, **options)


def test_side_effects_that_must_not_repeat_are_refused():
    def step(i, u):
        io_callback(print, None, i)
        return u

    with pytest.raises(jaxmem.JaxmemError, match=r"io_callback at test_loops\.py"):
        jaxmem.fori_loop(0, 3, step, 0.0)


def test_inspect_sees_the_checkpoints_and_shrink_can_lower_them():
    report = jaxmem.inspect(rolled, (f32(2**20),))
    assert report.peak_bytes == pytest.approx(gradient_peak(rolled, f32(2**20)), rel=0.05)
    assert report.holders[0].stack[0].line == line_of(rolled, "jaxmem.fori_loop")
    assert "checkpointed loop: 64 carries" in report.holders[0].label
    assert "loop-residuals" not in codes(report)

    short = functools.partial(wavy, jaxmem.scan)
    assert_close(jax.grad(jaxmem.forward_mode(short))(X), jax.grad(short)(X))
    assert gradient_peak(jaxmem.shrink(rolled, "400KiB"), W) <= 400 * KIB


def test_a_constant_that_a_branch_picks_follows_a_vmap():
    def signs(scan, x):
        return scan(
            lambda c, _: (jnp.sin(c), lax.cond(c > 0, lambda: 1.0, lambda: 0.0)), x, length=3
        )

    x = jnp.array([1.0, -1.0])
    assert_close(*(jax.vmap(functools.partial(signs, scan))(x) for scan in (jaxmem.scan, lax.scan)))


def test_shrink_reverses_a_while_loop_with_many_parameters_also_under_vmap():
    def loss(while_loop, ws):
        return jax.vmap(lambda w: grown(while_loop, w))(ws).sum()

    ws = jnp.stack([W + 0.5, W])
    want = in_turn(jax.jit(jax.grad(functools.partial(grown, bounded_while))))(ws)
    for allowed, remedy in (None, "forward-mode"), ("checkpoint-loop", "checkpoint-loop"):
        small = jaxmem.shrink(functools.partial(loss, lax.while_loop), "2MiB", remedies=allowed)
        assert small.plan(ws).remedies == (remedy,)
        assert_close(jax.grad(small)(ws), want)
    small = jaxmem.shrink(functools.partial(grown, lax.while_loop), "300KiB")
    assert_close(jax.grad(small)(W), want[1])
    assert gradient_peak(small, W) <= 300 * KIB


@pytest.mark.slow
@seeded(10)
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

    def steps(count, u, xs):
        return lax.scan(step, u, xs, count, reverse)

    got = jax.jit(
        lambda: derivatives(lambda u, xs: scan_in_blocks(steps, u, xs, length, block, reverse))
    )()
    assert_close(got, derivatives(lambda u, xs: lax.scan(step, u, xs, reverse=reverse)))


def test_a_scan_may_stack_keys():
    def loss(scan, w):
        def step(carry, _):
            key, subkey = jax.random.split(carry[0])
            return (key, jnp.sin(carry[1] * w) + jax.random.normal(subkey)), subkey

        (_, u), keys = scan(step, (jax.random.key(0), w), length=5)
        return u * jax.random.normal(keys[2])

    assert_close(jax.grad(loss, 1)(jaxmem.scan, 0.5), jax.grad(loss, 1)(lax.scan, 0.5))
