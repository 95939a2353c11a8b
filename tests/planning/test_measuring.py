import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import MIB, assert_close, f32, recommended
from jax import lax
from jax.experimental import io_callback
from numpyro.infer import MCMC, NUTS

import jaxmem
from jaxmem._src import progress
from jaxmem._src.cost import clock
from jaxmem._src.planning import measuring, saved

W, X = jnp.eye(32) * 1.1, jnp.linspace(-1, 1, 256 * 32).reshape(256, 32)


def loss(w, x):
    return jnp.mean(lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=64)[0] ** 2)


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(measuring, "_MOST_ROUNDS", 1)
    monkeypatch.setattr(measuring, "_MOST_CANDIDATES", 3)


@pytest.fixture
def times(monkeypatch):
    """Set its items to the seconds that the candidates take, in turn. `begun` counts them."""

    class Times(list):
        begun = 0

    def stopwatch(*args):
        seconds, given.begun = given[given.begun], given.begun + 1
        return lambda: seconds

    given = Times()
    monkeypatch.setattr(clock, "stopwatch", stopwatch)
    return given


def test_the_clock_decides_also_for_a_loss_that_fits(times):
    times += [0.141, 0.2, 0.077, 0.05, 0.2, 0.077]
    plan = jaxmem.shrink(loss, "1GiB", measure=True).plan(W, X)
    assert plan.measured and plan.remedies and plan.relative_time == pytest.approx(77 / 141)
    assert "its own arguments, it takes 77 ms" in str(plan) and "slowest 200 ms" in str(plan)
    assert jaxmem.shrink(loss, "1GiB", measure=True).plan(W, X) == plan
    plan = jaxmem.shrink(loss, "2GiB", measure=True).plan(W, X)
    assert (plan.measured, plan.remedies, plan.relative_time) == (True, (), 1)


def test_only_what_fits_is_run(monkeypatch):
    def stopwatch(jaxpr, inputs, *rest):
        memory = jax.jit(clock.as_function(jaxpr)).lower(*inputs).compile().memory_analysis()
        sizes.append(memory.temp_size_in_bytes)
        return original(jaxpr, inputs, *rest)

    sizes, original = [], clock.stopwatch
    monkeypatch.setattr(clock, "stopwatch", stopwatch)
    small = jaxmem.shrink(loss, MIB, measure=True)
    assert_close(jax.jit(jax.grad(small))(W, X), jax.grad(loss)(W, X))
    assert len(sizes) > 1 and max(sizes) <= MIB
    assert "made-up values" in str(small.plan(W, X))


def test_it_fires_no_callback_and_spends_no_argument():
    fired, said = [], []

    def step(w, x):
        value, grad = jax.value_and_grad(loss)(w, x)
        jax.debug.callback(fired.append, value)
        return w - 0.1 * grad

    small, w = jaxmem.shrink(step, MIB, donate_argnums=0, measure=True), W + 0
    with progress.listener.set_to(said.append):
        assert small.plan(w, X).measured
    jax.effects_barrier()
    assert (fired, w.is_deleted()) == ([], False)
    assert any(line.startswith("Timing step, 2 of 3") for line in said)
    assert_close(small(w, X), step(W, X))


def halved(w):
    return lax.while_loop(lambda w: w.max() != 0, lambda w: w / 2, w)


@pytest.mark.parametrize(
    ("fn", "arg", "options", "words"),
    [
        (lambda w: io_callback(pytest.fail, w, w), W, {}, "the io_callback at test_measuring.py"),
        (lambda w: jax.pure_callback(pytest.fail, w, w), W, {}, "would be called"),
        (halved, f32(4), {}, "might not end on made-up values"),
        (jnp.sin, W, {"device": "h100"}, "this machine has no h100"),
    ],
)
def test_where_it_cannot_measure_the_plan_says_so(fn, arg, options, words):
    plan = jaxmem.shrink(fn, "1GiB", grad=False, measure=True, **options).plan(arg)
    assert not plan.measured and "Nothing was timed" in str(plan) and words in str(plan)


def test_a_callback_in_a_derivative_rule_is_not_fired():
    spy = jax.custom_vjp(lambda x: x)
    spy.defvjp(lambda x: (x, None), lambda _, ct: (io_callback(pytest.fail, ct, ct),))
    plan = jaxmem.shrink(lambda w: loss(spy(w), X), MIB, measure=True).plan(W)
    assert not plan.measured and "io_callback" in str(plan)


def test_a_while_loop_is_timed_on_real_values():
    assert jaxmem.shrink(halved, "1GiB", grad=False, measure=True).plan(W).measured


def test_it_stops_when_its_time_is_up(times, monkeypatch):
    times += [0.3, 0.2, 0.1]
    monkeypatch.setattr(measuring.time, "monotonic", lambda: 100 * times.begun)
    assert "fastest of 2 plans" in str(jaxmem.shrink(loss, MIB, measure=True).plan(W, X))


def test_the_choice_is_saved_with_the_plan(times, tmp_path, monkeypatch):
    monkeypatch.setattr(jaxmem._src.compat, "cache_folder", lambda: tmp_path)
    times += [0.3, 0.2, 0.1]
    first = jaxmem.shrink(loss, MIB, measure=True).plan(W, X)
    saved._timed.clear()
    second = jaxmem.shrink(loss, MIB, measure=True).plan(W, X)
    assert (second.cached, second.measured, second.changes) == (True, True, first.changes)
    unmeasured = jaxmem.shrink(loss, MIB).plan(W, X)
    assert not unmeasured.cached and unmeasured.changes != first.changes


def test_a_report_gives_the_measured_times(times):
    times += [0.141, 0.2, 0.077]
    report = jaxmem.inspect(loss, (W, X), budget="1GiB", measure=True)
    assert [each.seconds for each in report.options if each.seconds] == [0.077, 0.141, 0.2]
    assert recommended(report).how == 'jaxmem.shrink(loss, "1GiB", measure=True)'
    assert "time (measured)" in str(report) and "141 ms" in str(report)
    assert "77 ms" in report.to_html() and jaxmem.Report.from_dict(report.to_dict()) == report


@pytest.mark.slow
def test_a_kernel_is_timed_once_and_says_so(caplog):
    def model(x):
        w = numpyro.sample("w", dist.Normal(W, 0.01).to_event(2))
        numpyro.factor("fit", -loss(w, x))

    kernel = jaxmem.numpyro.shrink(NUTS(model, max_tree_depth=1), 2 * MIB, measure=True)
    mcmc = MCMC(kernel, num_warmup=1, num_samples=2, progress_bar=False)
    mcmc.run(jax.random.key(0), X)
    assert jnp.isfinite(mcmc.get_samples()["w"]).all() and caplog.text.count("Timed on") == 1
