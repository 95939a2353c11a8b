"""What a plan does with the part of the budget that it does not need."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import MIB, assert_close, f32, gradient_peak, use_device
from jax import lax

import jaxmem
from jaxmem._src.jaxprs import walk

RNG = np.random.default_rng(0)
WS, X = (jnp.asarray(RNG.normal(size=s) / 16, "float32") for s in ((12, 256, 256), (512, 256)))


def layer(x, w):
    h = jnp.tanh(x @ w)
    return jnp.sin(h) * jnp.exp(-h) - h.mean(0), None  # the mean couples the rows


def scanned(ws, x):
    return lax.scan(layer, x, ws)[0].var()


def unrolled(ws, x):
    for w in ws:
        x = layer(x, w)[0]
    return x.var()


def products_run(fn, *args):
    def count(jaxpr):
        own = (
            (eqn.primitive.name == "dot_general")
            + eqn.params.get("length", 1) * max(map(count, walk.inner_jaxprs(eqn)), default=0)
            for eqn in jaxpr.eqns
        )
        return sum(own)

    return count(jaxmem._src.compat.without_dead_code(jax.make_jaxpr(fn)(*args)))


def gradient_within(budget, loss, is_step, **options):
    if is_step:
        small = jaxmem.shrink(jax.value_and_grad(loss), budget, **options)
        return small, small.plan
    small = jaxmem.shrink(loss, budget, **options)
    return jax.value_and_grad(small), small.plan


@pytest.mark.parametrize("is_step", [False, True], ids=["loss", "step"])
@pytest.mark.parametrize("loss", [scanned, unrolled])
def test_products_are_kept_if_there_is_room(loss, is_step, monkeypatch):
    use_device(monkeypatch, keeps_checkpoint_barriers=True)
    monkeypatch.setattr("jaxmem._src.cost.xla.why_not_ask", lambda *args: "it is a test")
    ws = WS if loss is scanned else [*WS]
    remedies = "checkpoint-loop" if loss is scanned else "checkpoint-segments"
    plain = gradient_within("1GiB", loss, is_step, remedies=[])[1](ws, X).peak_bytes
    small, plan = gradient_within(int(0.85 * plain), loss, is_step, remedies=remedies)
    assert "keep the products" in str(plan(ws, X))
    assert products_run(small, ws, X) == products_run(jax.value_and_grad(loss), ws, X)
    assert_close(jax.jit(small)(ws, X), jax.value_and_grad(loss)(ws, X))


@pytest.mark.parametrize("is_step", [False, True], ids=["loss", "step"])
def test_a_tight_budget_keeps_nothing(is_step):
    small, plan = gradient_within(18 * MIB, scanned, is_step, remedies="checkpoint-loop")
    assert plan(WS, X).changes[0].endswith("checkpoint each step")
    assert products_run(small, WS, X) == 4 * len(WS)


def test_the_product_with_the_most_work_for_its_bytes_is_kept_first():
    def loss(ws, x):
        def block(x, w):
            return jnp.tanh(jnp.tanh(x @ w) @ w.T) - x.mean(0), None

        return lax.scan(block, x, ws)[0].var()

    ws, x = f32(16, 128, 1024), f32(1024, 128)
    small = jaxmem.shrink(loss, "64MiB", remedies="checkpoint-loop")
    assert "keep 1 of 2 products" in str(small.plan(ws, x))
    stacks = {
        var.aval.shape for eqn in jax.make_jaxpr(jax.grad(small))(ws, x).eqns for var in eqn.outvars
    }
    assert (16, 1024, 1024) not in stacks


def test_the_policy_that_a_report_names_gives_its_figure():
    report = jaxmem.inspect(scanned, (WS, X), budget="28MiB")
    (option,) = [each for each in report.options if "for the body" in (each.how or "")]
    assert "policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable" in option.how
    body = eval(option.how, {"jax": jax, "body": layer})
    peak = gradient_peak(lambda ws, x: lax.scan(body, x, ws)[0].var(), WS, X)
    assert peak == pytest.approx(option.peak_bytes, rel=0.05)


def test_a_gpu_gets_few_large_micro_batches():
    def step(w, xs):
        return jax.grad(lambda w: jnp.tanh(jnp.tanh(xs @ w) @ w.T).var(1).mean())(w)

    sizes = []
    for gib in 2, 16:
        report = jaxmem.inspect(
            step, (f32(16, 4096), f32(2**21, 16)), budget=f"{gib}GiB", device="h100", confirm=False
        )
        assert "micro-batches" in report.options[0].summary
        sizes.append(report.options[0].peak_bytes / (gib * 1024 * MIB))
    assert all(0.4 < share <= 1 for share in sizes), sizes


def test_a_plan_that_xla_finds_too_large_is_spent_again_with_less(monkeypatch):
    def higher(jaxpr, needs, *placement):
        return jaxmem._src.cost.xla.Confirmed(int(1.3 * needs.peak_bytes), needs.temp_bytes)

    monkeypatch.setattr("jaxmem._src.cost.xla.confirm", higher)
    plan = jaxmem.shrink(scanned, "26MiB", remedies="checkpoint-loop").plan(WS, X)
    assert (plan.peak_bytes <= 26 * MIB, "keep" in str(plan)) == (True, False)
