"""The remedies for Python loops: roll-loop and checkpoint-segments."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import MIB, W, assert_close, f32, gradient_peak, line_of, recommended
from jax import lax

import jaxmem
from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.transforms import ValueAndGrad
from jaxmem._src.jaxprs import walk
from jaxmem._src.rewrites.roll_loop.roller import Roller

RNG = np.random.default_rng(0)
STEPS = 24
P = jnp.asarray(RNG.normal(size=(STEPS, 3, 3)) / 2, jnp.float32)
DATA = RNG.normal(size=(STEPS, 3)).astype(np.float32)


def indexed(p):
    h, total = jnp.zeros(3), 0.0
    for t in range(STEPS):
        h = jax.nn.relu(h @ p[0] + p[t, 1] + DATA[t]) * (1 - t / 50)
        total += h.sum()
    return total


def iterated_and_stacked(p):
    h, outputs = jnp.ones(3), []
    for weights in p:
        h = jnp.tanh(h @ weights)
        outputs.append(h)
    return (jnp.stack(outputs, 1) * DATA.T).sum() + sum(y.max() for y in reversed(outputs))


def backwards_and_overlapping(p):
    h = jnp.ones(3)
    for t in reversed(range(STEPS - 2)):
        h = jnp.sin(h + p[t, 0] * p[t : t + 2, 1].sum(0) + p[(7 * t) % STEPS, 2])
    return h.sum()


def two_steps_back(p):
    older, old = p[0], p[1]
    for _ in range(STEPS):
        older, old = old, jnp.sin(2 * old - older)
    return (old * older).sum()


def filled_in(p):
    out = jnp.zeros(STEPS)
    for t in range(1, STEPS):
        out = out.at[t].set(jnp.sin(out[t - 1] + p[t].sum()))
    return out.var()


def nested(p):
    total = 0.0
    for row in range(10):
        h = p[row]
        for _ in range(10):
            h = jnp.sin(h @ p[11])
        total += lax.fori_loop(0, 3, lambda i, h: jnp.cos(h * p[12]), h).sum()
    return total


def last_root_unused(p):
    left, total = p[0, 0, 0] - lax.stop_gradient(p[0, 0, 0]) + STEPS, 0.0
    root = left
    for _ in range(STEPS):
        total, left = total + root, left - 1
        root = jnp.sqrt(left)  # of zero in the end, where nothing reads it
    return total


def with_keys(p):
    h, key = jnp.ones(3), jax.random.key(0)
    for t in range(STEPS):
        key, subkey = jax.random.split(key)
        h = jnp.tanh(h @ p[0]) + jax.random.normal(jax.random.fold_in(subkey, t), (3,))
    return h.sum() * jax.random.normal(subkey)


def scaled_gradient(scale):
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (x, None), lambda _, ct: (scale * ct,))
    return fn


def with_rules(scale_at):
    def loss(p):
        h = p[0]
        for t in range(STEPS):
            h = h + jnp.sin(scaled_gradient(scale_at(t))(h))
        return h.sum()

    return loss


def rolled(fn):
    jaxpr = jax.make_jaxpr(fn)(P)
    result = Roller(Program.of_jaxpr("fn", jaxpr), ValueAndGrad((0,))).rolled()
    return (lambda p: jax.core.eval_jaxpr(result.jaxpr, result.consts, p)[0]), jaxpr, result


@pytest.mark.parametrize(
    "fn",
    [
        indexed,
        iterated_and_stacked,
        backwards_and_overlapping,
        two_steps_back,
        filled_in,
        nested,
        last_root_unused,
        with_keys,
        with_rules(lambda t: 0.5),
        jax.jit(indexed),
    ],
    ids=lambda fn: fn.__name__,
)
def test_a_rolled_loop_is_short_and_the_same(fn):
    short, before, after = rolled(fn)
    assert walk.Tally()(after) < walk.Tally()(before) / 3
    assert_close(jax.jit(jax.value_and_grad(short))(P), jax.jit(jax.value_and_grad(fn))(P), 1e-3)


def printing(p):
    for t in range(STEPS):
        jax.debug.print("{}", t)
        p = jnp.sin(p)
    return p.sum()


@pytest.mark.parametrize("fn", [with_rules(lambda t: 1 / (1 + t)), printing])
def test_passes_that_only_look_alike_are_not_rolled(fn):
    _, before, after = rolled(fn)
    assert after is before


def rnn(weights, xs):
    h = jnp.zeros(len(weights))
    for x in xs:
        h = jnp.tanh(h @ weights + x)
    return h.sum()


def test_a_long_loop_is_rolled_with_no_budget_but_not_if_it_fits_one():
    args = f32(8, 8), f32(700, 8)
    small = jaxmem.shrink(rnn)
    assert f"test_unrolled.py:{line_of(rnn, 'for x')}, rolled into a scan" in str(small.plan(*args))
    assert walk.Tally()(jax.make_jaxpr(jax.grad(small))(*args)) < 100
    assert jaxmem.shrink(rnn, MIB, remedies=["tile"]).plan(f32(8, 8), f32(9, 8)).remedies == ()


def smoothed(w, steps=100):
    u = w
    for _ in range(steps):
        u = u + 0.01 * jnp.tanh(jnp.roll(u, 1) * w - u.mean())
    return (u**2).mean()


@pytest.mark.parametrize(
    ("remedies", "budget"),
    [(["checkpoint-segments"], MIB), (["roll-loop", "checkpoint-loop"], MIB // 4)],
)
@pytest.mark.slow
def test_each_way_meets_the_budget(remedies, budget):
    small = jaxmem.shrink(smoothed, budget, remedies=remedies)
    assert small.plan(W).remedies == tuple(remedies)
    assert gradient_peak(small, W) <= budget
    assert_close(jax.jit(jax.value_and_grad(small))(W), jax.jit(jax.value_and_grad(smoothed))(W))


def unlike_layers(x):
    for width in range(40, 52):
        x = jnp.tanh(jnp.sin(x @ jnp.cos(x[:width].T)) @ x[:width] / width)
        x = scaled_gradient(0.9)(x) - x.mean(0)
        jax.debug.print("layer") if width == 45 else None
    return x.var()


@pytest.mark.slow
def test_segments_keep_rules_and_effects_and_higher_derivatives(capsys):
    x = jnp.asarray(RNG.normal(size=(512, 8)), jnp.float32)
    budget = gradient_peak(unlike_layers, x) // 2
    small = jaxmem.shrink(unlike_layers, budget, remedies=["checkpoint-segments"])
    assert "cut at test_unrolled.py" in str(small.plan(x))
    got = jax.block_until_ready(jax.jvp(jax.jit(jax.grad(small)), [x], [x]))
    jax.effects_barrier()
    assert capsys.readouterr().out == "layer\n"
    assert_close(got, jax.jvp(jax.jit(jax.grad(unlike_layers)), [x], [x]), 1e-2)


def triangle(xs):
    total = 0.0
    for i, a in enumerate(xs):
        for b in xs[i:]:
            total += jnp.tanh(a - b).sum()
    return total


def combinations(xs):
    return sum(jnp.tanh(a - b).sum() for a, b in itertools.combinations(xs, 2))


def rows(xs):
    total = 0.0
    for x in jnp.tile(xs, (16, 1)):
        wave = jnp.tanh(x)
        total = total + wave.sum()
    return total


@pytest.mark.parametrize(
    ("fn", "call"),
    [
        (triangle, 'jaxmem.pairwise_sum(term, xs, pairs="i<=j")'),
        (combinations, "jaxmem.pairwise_sum("),
        (rows, "jaxmem.sum_map("),
        (lambda xs: rnn(xs[:2], jnp.tile(xs, (16, 1))), "jaxmem.scan("),
    ],
)
def test_the_finding_shows_the_call_to_write(fn, call, monkeypatch):
    monkeypatch.setattr("jaxmem._src.reports.findings.MANY_EQUATIONS", 100)
    (finding,) = jaxmem.inspect(fn, (f32(10, 2),)).findings
    assert (finding.code, call in finding.message) == ("unrolled-loop", True)


def test_the_report_recommends_rolling_for_compile_time_alone():
    report = jaxmem.inspect(rnn, (f32(8, 8), f32(700, 8)))
    assert [option.remedies for option in report.options] == [("roll-loop",)]
    assert recommended(report).how == "jaxmem.shrink(rnn)"


def test_segments_are_few_however_long_the_code():
    def rows(x):
        return sum(jnp.tanh(x * i).sum() for i in range(150))

    small = jaxmem.shrink(rows, 4 * MIB, remedies=["checkpoint-segments"])
    (change,) = small.plan(f32(20_000)).changes
    assert 2 <= int(change.split()[1]) <= 64


def rooted(rates):
    u = jnp.linspace(0, 1, 200)
    for rate in rates:
        u += jnp.sqrt(rate)
        for _ in range(25):
            u = jnp.sin(u) * 1.01
    return u.sum()


RATES = [jnp.float32(0.0 if i == 5 else 0.1) for i in range(42)]


def by_rate(index, fn):
    return lambda rate: fn([rate if i == index else each for i, each in enumerate(RATES)])


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.grad])
def test_one_passes_parameter_is_differentiated_past_anothers_singular_point(derivative):
    small = jaxmem.shrink(rooted)
    assert "roll-loop" in small.plan(RATES).remedies
    ours, plain = (derivative(by_rate(39, fn))(RATES[39]) for fn in (small, rooted))
    assert_close(ours, plain)


def test_a_second_derivative_by_only_one_passes_parameter_is_refused():
    small = jaxmem.shrink(rooted)
    with pytest.raises(jaxmem.JaxmemError, match="only some of its passes"):
        jax.jacfwd(by_rate(20, jax.grad(small)))(RATES[20])
