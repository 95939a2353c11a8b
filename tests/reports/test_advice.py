"""What a report advises is typed as it stands, and held to the figure beside it."""

import re
import sys

import jax
import jax.numpy as jnp
import pytest
from generator.advice import disagreements
from helpers import MIB, codes, f32, gradient_peak, line_of, recommended
from jax import lax

import jaxmem
from benchmarks import measuring
from jaxmem._src import compat

WORKLOADS = [
    path
    for path in (*measuring.paths("workloads"), *measuring.paths("whole_programs"))
    if path.stem != "diffrax_dense_output"  # its refusal takes minutes
]


@pytest.mark.slow
@pytest.mark.parametrize("path", WORKLOADS, ids=lambda path: path.stem)
def test_each_line_gives_its_figure_and_a_refusal_agrees(path):
    if "nnx" in path.read_text():
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    workload = measuring.load(path)
    is_loss = path.parent.name != "whole_programs"
    fn, args = workload.build(1.0) if is_loss else workload.build()
    budget = workload.BUDGET_MIB * MIB
    assert not [*disagreements(fn, args, budget, grad=is_loss)]


def option_with(words, report):
    (option,) = [each for each in report.options if words in (each.how or "")]
    return option


def block(x, w):
    return x + jnp.sin(jnp.tanh(jnp.sin(jnp.tanh(x @ w))) @ w.T)


def layers(ws, x):
    for w in ws:
        x = block(x, w)
    return (x**2).mean()


def test_a_plain_checkpoint_on_a_function_is_shown_where_it_would_do(monkeypatch):
    args = [f32(16, 512)] * 6, f32(1024, 16)
    report, line = jaxmem.inspect(layers, args, budget="12MiB"), line_of(block, "def ")
    assert "jax.checkpoint" not in str(jaxmem.inspect(layers, args, budget="1MiB"))
    monkeypatch.setattr(sys.modules[__name__], "block", jax.checkpoint(block))
    peak = gradient_peak(lambda *args: layers(*args), *args)
    if compat.cpu_keeps_checkpoint_barriers():
        option = option_with("@jax.checkpoint", report)
        assert option.how.endswith(f"on block, at test_advice.py:{line}")
        assert peak <= min(12 * MIB, 1.3 * option.peak_bytes)
    else:
        assert peak > 12 * MIB
        assert "@jax.checkpoint" not in str(report)


def test_a_plain_checkpoint_on_a_loops_body_is_shown_where_it_would_do():
    def loss(w, x, wrap=lambda body: body):
        return lax.scan(wrap(lambda x, _: (x + jnp.tanh(x @ w) @ w.T, None)), x, length=200)[
            0
        ].sum()

    args = f32(8, 256), f32(64, 8)
    option = option_with("jax.checkpoint(body)", jaxmem.inspect(loss, args, budget="2MiB"))
    assert option.how.endswith(f"scan at test_advice.py:{line_of(loss, 'lax.scan')}")
    by_hand = gradient_peak(lambda w, x: loss(w, x, jax.checkpoint), *args)
    assert by_hand == pytest.approx(option.peak_bytes, rel=0.2)


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="XLA has no such scheduler")
def test_xlas_other_scheduler_is_shown_where_it_would_do():
    from long_loop import log_prob, log_prob_args

    report = jaxmem.inspect(log_prob, log_prob_args(), budget="512MiB")
    option = option_with("compiler_options", report)
    jitted = eval(option.how.replace("...", "fn"), {"jax": jax, "fn": jax.value_and_grad(log_prob)})
    peak = MIB * measuring.peak_mib(jitted.lower(*log_prob_args()).compile())
    assert peak == pytest.approx(option.peak_bytes, rel=0.01)


def test_a_figure_that_holds_only_under_jit_says_so():
    hessian = jax.hessian(lambda x: jnp.sqrt(((x[:, None] - x) ** 2).sum(-1) + 0.01).sum())
    notes = [
        jaxmem.inspect(fn, (f32(100, 3),), budget=budget).notes
        for fn, budget in [(hessian, "64MiB"), (hessian, "1GiB"), (jax.jit(hessian), "64MiB")]
    ]
    assert [any("under jax.jit" in note for note in each) for each in notes] == [True, False, False]


def test_a_few_layers_are_not_taken_for_a_long_loop():
    def u(ws, x):
        for w in ws:
            x = jnp.tanh(x @ w)
        return x.sum()

    def loss(ws, xs):
        return jax.vmap(lambda x: jnp.trace(jax.hessian(u, 1)(ws, x)) ** 2)(xs).mean()

    args = [f32(3, 32), *[f32(32, 32)] * 3], f32(100_000, 3)
    report = jaxmem.inspect(loss, args, budget="512MiB", confirm=False)
    assert codes(report) == ["large-intermediate"]
    assert "each of the 100,000 rows of xs" in report.findings[0].message


def test_reading_a_row_in_each_step_is_not_charged_for_the_whole_table():
    def loss(table):
        return lax.fori_loop(0, len(table), lambda t, x: jnp.sin(x) * table[t], table[0]).sum()

    def by_scan(table):
        return lax.scan(lambda x, row: (jnp.sin(x) * row, None), table[0], table)[0].sum()

    from jaxmem._src.cost.device import CPU
    from jaxmem._src.cost.estimate import estimate

    jaxprs = [jax.make_jaxpr(jax.grad(fn))(f32(10**5, 64)) for fn in (loss, by_scan)]
    indexed, scanned = (estimate(jaxpr, CPU).seconds for jaxpr in jaxprs)
    assert indexed < 10 * scanned


# Names


def test_a_line_is_broken_down_by_named_scope():
    nn = pytest.importorskip("flax.linen")
    net = nn.Sequential([nn.Dense(64), nn.gelu, nn.MultiHeadDotProductAttention(8), nn.Dense(1)])
    x = f32(4, 512, 16)
    params = jax.eval_shape(net.init, jax.random.key(0), x)
    report = jaxmem.inspect(lambda p, x: net.apply(p, x).mean(), (params, x), budget="64MiB")
    line = report.holders[0]
    assert line.parts[0].label.heading.startswith("Sequential/layers_2")
    assert sum(part.bytes for part in line.parts) == pytest.approx(line.bytes, abs=10)
    assert "Sequential/layers_2" in str(report) and "Sequential/layers_2" in report.to_html()


def test_with_no_scope_it_is_broken_down_by_the_librarys_frames():
    optax = pytest.importorskip("optax")

    def loss(w, x, y):
        return optax.losses.ntxent(x @ w, y)

    args = f32(8, 8), f32(2048, 8), jax.ShapeDtypeStruct((2048,), "int32")
    line = jaxmem.inspect(loss, args, confirm=False).holders[0]
    assert re.match(r"ntxent \(losses/\w+\.py:\d+\)", line.parts[0].label.heading)


def simulate(x):
    def step(x, _):
        return jnp.sin(x), {"state": x, "mean": x.mean()}

    last, history = lax.scan(step, x, length=1000)
    return last, history


@pytest.mark.parametrize("fn", [simulate, jax.vmap(simulate)])
def test_results_have_their_paths_and_a_loops_are_a_finding(fn):
    report = jaxmem.inspect(fn, (f32(4, 10**5),), budget="1GiB")
    largest = report.holders[0].parts[0]
    assert (largest.label.heading, largest.bytes) == ("result[1]['state']", 16 * 10**8)
    assert line_of(simulate, "lax.scan") in [frame.line for frame in largest.stack]
    assert "stacked-outputs" in codes(report)
    assert "returns 1.5 MiB from each of its 1,000 steps" in " ".join(str(report).split())
    assert not any(option.recommended for option in report.options)


@pytest.mark.slow
def test_the_checkpoints_that_diffrax_is_told_to_keep_fit():
    diffrax = pytest.importorskip("diffrax")

    def loss(rates, start, checkpoints=None, steps=False):
        term = diffrax.ODETerm(lambda t, y, k: -jnp.exp(k) * y)
        options = {
            "adjoint": diffrax.RecursiveCheckpointAdjoint(checkpoints),
            "saveat": diffrax.SaveAt(t1=True, steps=steps),
        }
        ys = diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.1, start, rates, **options).ys
        return ys[0].sum()

    args = f32(512, 512), f32(512, 512)
    option = option_with("checkpoints=", jaxmem.inspect(loss, args, budget="96MiB"))
    count = int(re.search(r"checkpoints=(\d+)", option.how)[1])
    assert option.peak_bytes == pytest.approx(
        gradient_peak(lambda *a: loss(*a, count), *args), 0.01
    )
    assert 48 * MIB < gradient_peak(lambda *args: loss(*args, count), *args) <= 96 * MIB
    saving = (
        jaxmem.inspect(loss, (*args, 2, True), budget="96MiB", confirm=False).findings[0].message
    )
    assert "as many as SaveAt asks for" in saving


@pytest.mark.slow
def test_blackjax_is_told_what_to_leave_out():
    blackjax = pytest.importorskip("blackjax")

    def report(**options):
        warmup = blackjax.window_adaptation(
            blackjax.nuts, lambda q: -(q**2).sum(), is_mass_matrix_diagonal=False, **options
        )
        return jaxmem.inspect(
            lambda key: warmup.run(key, jnp.zeros(1000), 1000), (jax.random.key(0),), budget="1GiB"
        )

    setting = recommended(report()).how
    assert eval(f"report({setting})", {"report": report, "blackjax": blackjax}).fits
