"""In 16 bits, whatever jaxmem adds up is as accurate as in the plain program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generator.prelude import in_64_bits
from jax import lax

import jaxmem

RNG = np.random.default_rng(0)
ROWS = 8192
BUDGET = "200KiB" if jax.__version_info__ >= (0, 12) else "300KiB"  # older XLA widens all the rows
X = RNG.normal(size=(ROWS, 4)) + 1
LAYERS = RNG.normal(size=(4, 128)) / 2, RNG.normal(size=128) / 32

pytestmark = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


def gradient(fn):
    return jax.jit(jax.value_and_grad(fn, (0, 1)))


def shrunk(fn, budget):
    return jaxmem.shrink(fn, budget, argnums=(0, 1))


def assert_as_accurate(ours, loss, args, dtype):
    """The value and each gradient, against those of `loss` in float64."""
    args = [jnp.asarray(x, dtype) for x in args]
    with in_64_bits():
        exact = gradient(loss)(*(np.asarray(x).astype("float64") for x in args))
        exact = [*map(np.asarray, jax.tree.leaves(exact))]

    def errors(results):
        pairs = zip(jax.tree.leaves(results), exact, strict=True)
        return np.array([np.linalg.norm(np.float64(x) - y) / np.linalg.norm(y) for x, y in pairs])

    plain = errors(gradient(loss)(*args))
    np.testing.assert_array_less(errors(ours(*args)), 2 * plain + float(jnp.finfo(dtype).eps))


def misfit(a, b, x, y):
    return ((jnp.tanh(x @ a) @ b - y) ** 2).astype("float32") / 64


def network(a, b, x, y):
    return misfit(a, b, x, y).sum()


def summed_rows(a, b, x, y):
    return jaxmem.sum_map(lambda row: misfit(a, b, *row), (x, y), batch_size=8)


def mapped_rows(a, b, x, y):
    return jaxmem.map(lambda row: misfit(a, b, *row), (x, y), batch_size=8).sum()


IN_PARTS = {
    "tiles of a loss": lambda: gradient(shrunk(network, BUDGET)),
    "tiles of a program": lambda: jaxmem.shrink(gradient(network), BUDGET),
    "sum_map": lambda: gradient(summed_rows),
    "map": lambda: gradient(mapped_rows),
}


@pytest.mark.parametrize("way", IN_PARTS)
def test_a_weight_that_hundreds_of_batches_share(way, dtype):
    assert_as_accurate(IN_PARTS[way](), network, [*LAYERS, X, np.full(ROWS, 2.0)], dtype)


@pytest.mark.parametrize("way", ["tiles of a loss", "sum_map"])
def test_parts_that_cancel(way, dtype):
    """The labels are sorted, so each half of the rows has a gradient far larger than the whole."""
    labels = np.sign(np.arange(ROWS) - ROWS / 2 + 0.5)
    assert_as_accurate(IN_PARTS[way](), network, [LAYERS[0], LAYERS[1] / 300, X, labels], dtype)


def test_a_sum_over_pairs(dtype):
    def term(width):
        return lambda p, q: jnp.exp(-width * (p - q) ** 2).astype("float32") / 64

    def table(width, points):
        return term(width)(points[:, None], points).sum()

    def by_pairs(width, points):
        return jaxmem.pairwise_sum(term(width), points, budget="100KiB")

    assert_as_accurate(gradient(by_pairs), table, [0.7, RNG.normal(size=1500)], dtype)


def scored(w, readout, xs):
    """Only the readout is in 16 bits, since JAX's own scan would add up `w` in those."""
    w, xs = (x.astype(jnp.result_type(x, "float32")) for x in (w, xs))
    states = lax.scan(lambda u, x: (jnp.tanh(0.5 * u + w * x),) * 2, w, xs)[1]
    return ((states.astype(readout.dtype) @ readout - 1) ** 2).astype("float32").sum() / 64


SCORED = RNG.normal(size=256), RNG.normal(size=256) / 16, X[:2000, 0]


def test_a_stacked_output_that_is_reduced_inside_its_loop(dtype):
    assert_as_accurate(gradient(shrunk(scored, "200KiB")), scored, SCORED, dtype)


@pytest.mark.parametrize(
    ("loss", "rewrite", "args"),
    [
        (network, lambda: shrunk(network, BUDGET), [*LAYERS, X, np.full(ROWS, 2.0)]),
        (network, lambda: summed_rows, [*LAYERS, X, np.full(ROWS, 2.0)]),
        (scored, lambda: shrunk(scored, "200KiB"), SCORED),
    ],
    ids=["tiles", "sum_map", "along a loop"],
)
def test_reverse_mode_over_reverse_mode(loss, rewrite, args, dtype):
    def slope(fn):
        return lambda *args: jax.grad(fn, 1)(*args).astype("float32").sum() / 256

    assert_as_accurate(gradient(slope(rewrite())), slope(loss), args, dtype)


@pytest.mark.slow
def test_a_loop_that_is_checkpointed_inside_the_tiles(dtype):
    def loss(a, b, x, y):
        hidden = lax.fori_loop(0, 400, lambda i, h: jnp.sin(h) * jnp.cos(h / 99), jnp.tanh(x @ a))
        return ((hidden @ b - y) ** 2).astype("float32").sum() / 64

    args = *LAYERS, X[:256], np.sign(np.arange(256) - 127.5)
    small = jaxmem.shrink(loss, "100KiB", argnums=(0, 1), remedies=["tile", "checkpoint-loop"])
    plan = small.plan(*(jnp.asarray(x, dtype) for x in args))
    assert plan.remedies == ("tile", "checkpoint-loop") and "keep" not in plan.changes[-1]
    assert_as_accurate(gradient(small), loss, args, dtype)


def test_forward_mode_is_never_chosen(dtype):
    def loss(rate):
        start = jnp.linspace(0, 1, 4096, dtype=dtype)
        end = lax.fori_loop(0, 900, lambda i, u: u + rate.astype(dtype) * jnp.cos(u), start)
        return end.astype("float32").mean()

    assert jaxmem.shrink(loss).plan(1e-3).remedies == ("checkpoint-loop",)
    with pytest.raises(jaxmem.BudgetError, match=f"tangents would be {jnp.dtype(dtype)}"):
        jaxmem.shrink(loss, "1MiB", remedies=["forward-mode"])(1e-3)
