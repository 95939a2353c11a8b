"""A language model's step: micro-batches, and attention in tiles inside the scan over layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import MIB, assert_close, codes, f32, recommended, use_device
from jax import lax

import jaxmem
from jaxmem._src import compat
from jaxmem._src.cost import device
from jaxmem._src.jaxprs import walk

RNG = np.random.default_rng(0)
PARAMS = {
    "layers": jnp.asarray(RNG.normal(size=(4, 4, 32, 32)) / 8, "float32"),
    "embedding": jnp.asarray(RNG.normal(size=(512, 32)), "float32"),
}


def layer(x, w):
    q, k, v = ((x @ each).reshape(*x.shape[:2], 2, 16) for each in w[:3])
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
    return x + jnp.tanh(mixed @ w[3]), None


def loss(params, tokens):
    x = lax.scan(layer, params["embedding"][tokens], params["layers"])[0]
    logits = jax.nn.log_softmax(x.reshape(-1, 32) @ params["embedding"].T / 8)
    return -jnp.take_along_axis(logits, jnp.roll(tokens, -1, 1).reshape(-1, 1), 1).mean()


def step(params, tokens):
    value, grads = jax.value_and_grad(loss)(params, tokens)
    return jax.tree.map(jnp.subtract, params, grads), value, grads


def tokens_of(batch, length):
    return jnp.asarray(RNG.integers(0, 512, (batch, length)))


def equations(fn, *args):
    return [
        each.eqn for each in walk.equations(compat.without_dead_code(jax.make_jaxpr(fn)(*args)))
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "words"), [(8, "8 micro-batches of 1"), (11, "micro-batches of")])
def test_micro_batches_run_through_the_flattened_logits_and_recompute_nothing(rows, words):
    args, small = (PARAMS, tokens_of(rows, 256)), jaxmem.shrink(step, "14MiB")
    (change,) = small.plan(*args).changes
    assert f"the {rows} rows of tokens" in change and words in change
    names = [[eqn.primitive.name for eqn in equations(fn, *args)] for fn in (small, step)]
    assert names[0].count("dot_general") == names[1].count("dot_general")
    assert_close(small(*args), step(*args))


def test_accumulation_is_listed_even_if_the_first_tiles_would_fit():
    args = PARAMS, tokens_of(16, 256)
    budget = int(0.9 * jaxmem.inspect(step, args, confirm=False).peak_bytes)
    report = jaxmem.inspect(step, args, budget=budget, confirm=False)
    assert any("micro-batches of" in each.summary and each.how for each in report.options)


@pytest.mark.slow
def test_one_long_sequence_makes_its_scores_and_its_mask_in_tiles():
    args, small = (PARAMS, tokens_of(1, 1024)), jaxmem.shrink(step, "12MiB")
    assert small.plan(*args).remedies == ("checkpoint-loop", "tile")
    shapes = {var.aval.shape for eqn in equations(small, *args) for var in eqn.outvars}
    assert not [shape for shape in shapes if shape.count(1024) > 1]
    assert_close(small(*args), step(*args))


def test_the_report_names_the_fused_kernel_as_untried():
    report = jaxmem.inspect(step, (PARAMS, tokens_of(2, 1024)), budget="150MiB", confirm=False)
    (finding,) = [each for each in report.findings if each.code == "attention-scores"]
    assert 'implementation="cudnn"' in finding.message and "not been tried" in finding.message
    assert "dot_product_attention" in finding.stack[0].text
    assert finding.bytes > report.peak_bytes / 2
    assert recommended(report).peak_bytes <= 150 * MIB


def test_a_softmax_over_classes_is_not_attention():
    def classify(w, x):
        return (jax.nn.softmax(x @ w) @ w.T).var()

    report = jaxmem.inspect(classify, (f32(16, 4096), f32(4096, 16)), budget="8MiB", confirm=False)
    assert codes(report) == ["large-intermediate"]


def test_on_a_card_the_fused_kernel_is_tried(monkeypatch):
    def attention(q, k, v, implementation=None, **options):
        return q * k * v if implementation == "cudnn" else original(q, k, v, **options)

    original = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", attention)
    use_device(monkeypatch, device.GPU)
    report = jaxmem.inspect(step, (PARAMS, tokens_of(2, 1024)), budget="32MiB", confirm=False)
    (option,) = [each for each in report.options if "fused attention" in each.summary]
    assert (option.why_not, option.peak_bytes < report.peak_bytes / 4) == (None, True)
    assert "not been tried" not in str(report)


@pytest.mark.parametrize("channels", [48, 53])
def test_a_tiled_result_is_held_once(channels):
    def features(x):
        return jnp.cumsum(jnp.sin(jnp.cumsum(x[..., None] * jnp.arange(16.0), 0)), 2)[..., ::2]

    x = jnp.asarray(RNG.normal(size=(2048, channels)) / 64, "float32")
    small = jaxmem.shrink(features, int(1.6 * 8 * x.nbytes), grad=False)
    assert small.plan(x).remedies == ("tile",)
    assert_close(small(x), features(x))
