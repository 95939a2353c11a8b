import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generator.prelude import in_64_bits
from helpers import KIB, MIB, assert_close, f32, gradient_peak, use_device, xla_memory

import jaxmem

RNG = np.random.default_rng(0)
POINTS = jnp.asarray(RNG.normal(size=(23, 2)), jnp.float32)
KEEPS = {"all": lambda i, j: i == i, "i<=j": operator.le, "i<j": operator.lt}


def feature(w, row):
    return {"wave": jnp.sin(row["x"] * w) * row["n"], "odd": row["n"] % 2 == 1}


def rows_of(x):
    return {"x": x, "n": jnp.arange(len(x))}


def summed(f, xs):
    return jax.tree.map(lambda y: y.sum(0), jax.vmap(f)(xs))


@pytest.mark.parametrize("options", [{}, {"batch_size": 1}, {"batch_size": 5}, {"batch_size": 99}])
@pytest.mark.parametrize(
    ("ours", "plain"), [(jaxmem.map, lambda f, xs: jax.vmap(f)(xs)), (jaxmem.sum_map, summed)]
)
def test_values_and_gradients_are_those_of_vmap(ours, plain, options):
    def results(over):
        def loss(w, x):
            out = over(functools.partial(feature, w), rows_of(x))
            return (out["wave"] ** 2).sum(), out

        return jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))(0.7, POINTS)

    assert_close(results(functools.partial(ours, **options)), results(plain))


def test_no_rows_keys_and_narrow_floats():
    assert jaxmem.map(jnp.sin, jnp.zeros((0, 2))).shape == (0, 2)
    assert jaxmem.sum_map(jnp.sin, jnp.zeros((0, 2))).tolist() == [0, 0]
    keys = jax.random.split(jax.random.key(0), 7)
    assert_close(
        jaxmem.map(jax.random.uniform, keys, batch_size=3), jax.vmap(jax.random.uniform)(keys)
    )
    total = jaxmem.sum_map(lambda x: x, jnp.ones(1024, jnp.bfloat16), batch_size=1)
    assert (total.dtype, float(total)) == (jnp.bfloat16, 1024)


def wide(w, x):
    return jnp.tanh(jnp.sin(jnp.outer(x, w)) @ jnp.outer(w, w[:8])).sum()


@pytest.mark.parametrize("over", [jaxmem.map, jaxmem.sum_map])
@pytest.mark.parametrize("rows", [1000, 1009])
def test_the_budget_holds_for_the_value_and_the_gradient(over, rows):
    def loss(w, xs):
        return over(functools.partial(wide, w), xs, budget="2MiB").sum()

    args = f32(256), f32(rows, 32)
    assert 0.2 * MIB < gradient_peak(loss, *args) <= 2 * MIB
    assert xla_memory(loss, *args).temp_size_in_bytes <= 2 * MIB


def distance(a, b):
    """Singular where a point meets itself, and not symmetric."""
    return jnp.sqrt(((a["x"] - b["x"]) ** 2).sum()) * (1 + a["n"])


def by_index(f, xs, ys, pairs):
    i, j = np.indices((len(xs["n"]), len(ys["n"])))
    keep = KEEPS[pairs](i, j)
    take = lambda tree, at: jax.tree.map(lambda x: x[at[keep]], tree)  # noqa: E731
    return jax.vmap(f)(take(xs, i), take(ys, j)).sum()


@pytest.fixture
def small_tiles(monkeypatch):
    use_device(monkeypatch, widest_pair_tile=4)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    ("pairs", "rows"),
    [
        ("i<j", 1),
        ("i<j", 2),
        ("i<j", 5),
        ("i<j", 20),
        ("i<j", 23),
        ("i<=j", 1),
        ("i<=j", 23),
        ("all", 23),
    ],
)
def test_pairwise_sum_is_the_double_loop_and_never_sees_the_other_pairs(pairs, rows):
    def loss(total, x):
        xs = rows_of(x)
        if pairs == "i<j":
            return total(distance, xs, None)
        return total(distance, xs, rows_of(x[: 10 if pairs == "all" else None] + 0.1))

    def plain(f, xs, ys):
        return by_index(f, xs, ys or xs, pairs)

    ours = functools.partial(jaxmem.pairwise_sum, pairs=pairs)
    got, want = (jax.jit(jax.value_and_grad(functools.partial(loss, f))) for f in (ours, plain))
    assert_close(got(POINTS[:rows]), want(POINTS[:rows]))


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    "transform",
    [
        jax.hessian,
        lambda f: lambda w: jax.vmap(jax.grad(f))(jnp.stack([w, 2 * w])),
        lambda f: lambda w: jax.jvp(f, [w], [w]),
    ],
    ids=["hessian", "vmap", "jvp"],
)
def test_they_work_under_transformations_in_each_other_and_in_float64(transform):
    def loss(pairwise, over, fori_loop, w):
        def settle(x):
            return fori_loop(0, 3, lambda i, u: jnp.sin(u * w), x)

        return pairwise(distance, rows_of(over(settle, POINTS[:9].astype(w.dtype))))

    ours = functools.partial(jaxmem.pairwise_sum, pairs="i<j"), jaxmem.map, jaxmem.fori_loop
    plain = lambda f, xs: by_index(f, xs, xs, "i<j"), jax.lax.map, jax.lax.fori_loop
    with in_64_bits():
        got, want = (jax.jit(transform(functools.partial(loss, *each))) for each in (ours, plain))
        assert_close(got(jnp.array([0.9, 1.1])), want(jnp.array([0.9, 1.1])), 1e-10)


@pytest.mark.parametrize("pairs", KEEPS)
def test_a_hundred_thousand_points_compile_within_32_mib(pairs):
    def energy(x):
        return jaxmem.pairwise_sum(lambda a, b: jnp.exp(-((a - b) ** 2).sum()), x, pairs=pairs)

    assert gradient_peak(energy, f32(100_000, 3)) <= 32 * MIB


def test_a_triangle_does_about_half_the_work(monkeypatch):
    use_device(monkeypatch, widest_pair_tile=10)
    seen = []

    def count(a, b):
        seen.append(np.broadcast(a, b).size)
        return a * b

    def term(a, b):
        return jax.pure_callback(count, a, a, b, vmap_method="broadcast_all")

    assert float(jaxmem.pairwise_sum(term, jnp.ones(210), pairs="i<j")) == 210 * 209 / 2
    assert sum(seen) < 0.55 * 210**2


def test_pairwise_sum_keeps_to_a_budget():
    def loss(w, x):
        return jaxmem.pairwise_sum(lambda a, b: wide(w, a - b), x, pairs="i<=j", budget="1MiB")

    assert gradient_peak(loss, f32(64), f32(1000, 4), argnums=(0, 1)) <= MIB


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxmem.map(jnp.sin, POINTS, batch_size=0), "1 or more"),
        (lambda: jaxmem.map(jnp.sin, POINTS, batch_size=1, budget=MIB), "not both"),
        (lambda: jaxmem.sum_map(sum, (POINTS, POINTS[1:])), "same length"),
        (lambda: jaxmem.map(lambda x: wide(jnp.ones(KIB), x), POINTS, budget=100), "Raise the"),
        (lambda: jaxmem.pairwise_sum(jnp.dot, POINTS, pairs="i>j"), '"i<j"'),
        (lambda: jaxmem.pairwise_sum(jnp.dot, POINTS, POINTS[1:], pairs="i<j"), "as many"),
        (lambda: jaxmem.pairwise_sum(jnp.dot, POINTS, budget=100), "smallest tile"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(jaxmem.JaxmemError, match=message):
        call()
