import functools
import json
import re
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    MIB,
    THETA,
    W,
    assert_close,
    coupled,
    f32,
    few_parameters,
    gradient_peak,
    line_of,
    recommended,
    rollout,
)
from jax import lax
from long_loop import log_prob, log_prob_args

import jaxmem
from jaxmem._src import compat
from jaxmem._src.jaxprs import limit


@pytest.fixture(scope="module")
def report():
    return jaxmem.inspect(log_prob, log_prob_args(), budget="512MiB")


def test_the_loop_is_one_holder_with_its_copies_steps_and_lines(report):
    loop = report.holders[0]
    assert (loop.count, loop.steps) == (8, 2500)
    assert "fori_loop x 8: 2,500 steps x 86 KiB" in loop.label
    assert [(Path(f.file).name, f.line, f.function) for f in loop.stack] == [
        ("long_loop.py", line_of(log_prob, "fori_loop"), "log_prob")
    ]
    assert loop.parts[0].stack[0].line == line_of(log_prob, "jnp.roll")
    assert loop.parts[0].bytes == pytest.approx(8 * 2500 * 88_000, rel=0.001)


def test_the_figures_add_up(report):
    assert sum(holder.bytes for holder in report.holders) == report.confirmed.peak_bytes
    assert sum(part.bytes for part in report.holders[0].parts) == report.holders[0].bytes
    assert report.value_peak_bytes < MIB < report.residual_bytes <= report.temp_bytes
    assert (report.kind, report.fits, report.budget_bytes) == ("gradient", False, 512 * MIB)


def test_each_option_says_how_or_why_not(report):
    options = {option.summary: option for option in report.options}
    assert "the carry itself is what is kept" in options["checkpoint each step"].why_not
    assert options["checkpoint in blocks: 50 x 50"].how.endswith('remedies=["checkpoint-loop"])')
    assert recommended(report).peak_bytes < 64 * MIB


def test_the_line_to_type_gives_the_memory_beside_it():
    report = jaxmem.inspect(few_parameters, (THETA,), budget="4MiB")
    helpful = [option for option in report.options if not option.why_not]
    assert {option.remedies for option in helpful} == {("forward-mode",), ("checkpoint-loop",)}
    for option in helpful:
        cured = eval(option.how)
        assert gradient_peak(cured, THETA) == pytest.approx(option.peak_bytes, rel=0.25)
        assert_close(jax.grad(cured)(THETA), jax.grad(few_parameters)(THETA))


def test_shrink_does_what_the_report_recommends():
    for budget in "2MiB", None:
        advice = recommended(jaxmem.inspect(coupled, (f32(8192),), budget=budget))
        (change,) = jaxmem.shrink(coupled, budget).plan(f32(8192)).changes
        assert change.endswith(advice.summary)


def test_forward_mode_is_ruled_out_with_a_reason():
    def reason(fn, *args):
        options = jaxmem.inspect(fn, args, budget="2MiB").options
        (option,) = [option for option in options if option.remedies == ("forward-mode",)]
        assert not option.recommended
        return option.why_not

    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (g,))
    assert "80,000 parameters" in reason(coupled, f32(80_000))
    assert "custom_vjp at test_inspect.py" in reason(lambda t: few_parameters(identity(t)), THETA)


def test_nothing_is_recommended_if_nothing_fits():
    report = jaxmem.inspect(rollout, (W,), budget="32KiB")
    assert report.options and str(report).endswith("None of these makes it fit.")
    assert all(option.why_not and not option.recommended for option in report.options)


def test_a_hundred_terabytes_are_diagnosed_without_compiling():
    events = []

    def listen(event, seconds, **_):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        report = jaxmem.inspect(rollout, (f32(125_000), 10**8), confirm=False)
    finally:
        compat.stop_listening(listen)
    assert report.peak_bytes == pytest.approx(1e14, rel=0.001)
    assert recommended(report).peak_bytes < 1e11
    assert events and not [event for event in events if "backend_compile" in event]


def test_a_healthy_function_gets_a_short_all_clear():
    report = jaxmem.inspect(rollout, (f32(100), 10))
    assert (report.fits, report.findings, report.options) == (True, (), ())
    assert len(str(report).splitlines()) == 2
    assert "Nothing to fix" in str(report)


def test_the_text_is_one_plain_screen(report):
    lines = str(report).splitlines()
    assert len(lines) <= 25
    assert all(line == line.rstrip() and line.isascii() for line in lines)
    to_copy = [option.how for option in report.options]
    assert all(len(line) <= 80 or line.strip() in to_copy for line in lines)
    order = ["needs 1.8 GiB", "Over the 512 MiB", "jnp.roll(pmf, 1)", recommended(report).how]
    assert re.search(".*".join(map(re.escape, order)), str(report), re.DOTALL)
    assert "\x1b" not in str(report)


def test_source_lines_are_not_taken_for_markup():
    def loss(w, bold):
        return lax.fori_loop(0, 400, lambda i, u: step(u, w, bold), w).sum()

    def step(u, w, bold):
        return jnp.sin(u * w[bold])

    assert "w[bold]" in str(jaxmem.inspect(loss, (f32(50_000), 0)))


def test_a_report_survives_json(report):
    data = json.loads(json.dumps(report.to_dict()))
    assert data == report.to_dict()
    assert jaxmem.Report.from_dict(data) == report


def test_a_stored_report_of_schema_1_opens_whole():
    data = json.loads((Path(__file__).parents[1] / "data" / "report_schema_1.json").read_text())
    reports = [*map(jaxmem.Report.from_dict, data["reports"])]
    added = {"device": None, "unconfirmed_bytes": 0}
    for stored in data["reports"]:
        stored["confirmed"] = stored["confirmed"] and stored["confirmed"] | {"host_bytes": 0}
        stored["options"] = [
            each | {"confirmed": False, "reasons": [], "seconds": None}
            for each in stored["options"]
        ]
    assert [report.to_dict() for report in reports] == [each | added for each in data["reports"]]
    assert [report.kind for report in reports] == ["gradient", "program", "watch", "mcmc", "svi"]
    assert all(report.findings[0].code in str(report) for report in reports)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"reports": []}, "not a jaxmem report"),
        ({"schema": 99}, "Upgrade"),
        ({"schema": 1}, "damaged"),
    ],
)
def test_other_data_is_refused(data, message):
    with pytest.raises(jaxmem.JaxmemError, match=message):
        jaxmem.Report.from_dict(data)


def test_it_says_when_less_than_the_peak_is_free(monkeypatch):
    monkeypatch.setattr("jaxmem._src.cost.device.Device.free_bytes", lambda self: MIB)
    assert "Only 1.0 MiB is free" in str(jaxmem.inspect(rollout, (W,)))


def test_a_gradient_or_a_train_step_is_read_as_it_is():
    def step(w):
        loss, grads = jax.value_and_grad(rollout)(w)
        return w - grads, loss

    expected = jaxmem.inspect(rollout, (W,)).temp_bytes
    for fn in jax.grad(rollout), jax.jit(jax.grad(rollout)), step:
        report = jaxmem.inspect(fn, (W,))
        assert report.kind == "program"
        assert "as it is" in str(report)
        assert report.temp_bytes == pytest.approx(expected, rel=0.02)
    assert jaxmem.inspect(jax.grad(jnp.sin), (1.0,)).kind == "program"


def test_a_loss_with_a_derivative_in_it_is_differentiated():
    assert jaxmem.inspect(lambda w: jnp.sum(jax.grad(rollout)(w) ** 2), (W,)).kind == "gradient"


def test_grad_overrides_the_guess():
    def update(w):
        return w - jax.grad(rollout)(w)

    assert jaxmem.inspect(update, (W,)).kind == "program"
    assert jaxmem.inspect(update, (W,), grad=True).kind == "gradient"


def test_an_array_output_is_summed_and_the_report_says_so():
    assert "gradient of the sum" in str(jaxmem.inspect(jnp.sin, (f32(5),)))


def test_argnums_has_aux_and_keywords_reach_the_advice():
    def loss(data, w, *, steps):
        return rollout(w * data, steps), {"note": "text", "w": w}

    report = jaxmem.inspect(loss, (2.0, W), {"steps": 500}, argnums=1, has_aux=True, budget="2MiB")
    assert report.holders[0].steps == 500
    assert recommended(report).how == 'jaxmem.shrink(loss, "2MiB", argnums=1, has_aux=True)'


def test_leaves_that_are_not_arrays_stay_static():
    model = eqx.nn.MLP(3, "scalar", 16, 2, key=jax.random.key(0))
    assert jaxmem.inspect(lambda m, x: jax.vmap(m)(x).sum(), (model, f32(10, 3))).fits


def test_a_jitted_function_keeps_its_static_arguments():
    @functools.partial(jax.jit, static_argnames=("seconds", "dt"))
    def loss(w, seconds, dt):
        return rollout(w, round(seconds / dt))

    assert jaxmem.inspect(loss, (W, 3.0), {"dt": 0.01}).holders[0].steps == 300


def test_a_line_of_library_code_is_reported_as_the_users_call():
    def loss(x):
        return jax.scipy.special.logsumexp(x @ x.T)

    holder = jaxmem.inspect(loss, (f32(5000, 3),)).holders[0]
    assert [(frame.file, frame.function) for frame in holder.stack] == [(__file__, "loss")]


def branches_on_a_value(x):
    return x.sum() if x[0] > 0 else x.mean()


def has_no_derivative(x):
    return jax.pure_callback(np.sum, f32(), x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxmem.inspect(rollout(W), ()), "the function itself"),
        (lambda: jaxmem.inspect(rollout, W), r"\(x,\)"),
        (lambda: jaxmem.inspect(rollout, ()), "missing 1 required positional"),
        (lambda: jaxmem.inspect(rollout, (W,), argnums=3), "argument 3"),
        (lambda: jaxmem.inspect(jnp.mean, (jnp.arange(3),), grad=True), "nothing to differentiate"),
        (lambda: jaxmem.inspect(jnp.argmax, (W,), grad=True), r"returns i32\[\]"),
        (lambda: jaxmem.inspect(lambda w: (w, w), (W,), grad=True), "has_aux=True"),
        (lambda: jaxmem.inspect(rollout, (W,), has_aux=True), "must return a pair"),
        (lambda: jaxmem.inspect(rollout, (W,), budget="big"), "'big'"),
        (lambda: jaxmem.inspect(branches_on_a_value, (W,)), r"test_inspect.py:\d+  return x.sum"),
        (lambda: jaxmem.inspect(has_no_derivative, (W,)), r"test_inspect.py:\d+  return jax.pure"),
    ],
)
def test_bad_input_gets_a_clear_error(call, message):
    with pytest.raises(jaxmem.JaxmemError, match=message):
        call()


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
def test_a_program_past_the_limit_is_refused_early_and_its_loop_is_named(wrap, monkeypatch):
    monkeypatch.setattr(limit, "MAX_EQUATIONS", 1000)
    passes = []

    def loss(x):
        for i in range(10**9):
            passes.append(i)
            x = jnp.sin(x)
        return x

    with pytest.raises(jaxmem.JaxmemError, match=rf":{line_of(loss, 'for i')}  for i in range"):
        jaxmem.inspect(wrap(loss), (1.0,))
    assert len(passes) <= 1001


def test_calls_that_multiply_each_other_count_towards_the_limit():
    def twice(inner):
        return jax.jit(lambda x: inner(inner(x)))

    fn = functools.reduce(lambda inner, _: twice(inner), range(40), jnp.sin)
    with pytest.raises(jaxmem.JaxmemError, match="more than 300,000 operations"):
        jaxmem.inspect(fn, (1.0,))
