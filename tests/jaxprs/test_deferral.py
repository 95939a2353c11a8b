"""A transformation whose operations are held back gives what it gives when they run at once."""

import contextlib
import functools
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generator.deferring import Runner, deferred
from generator.prelude import in_64_bits
from helpers import W, rollout
from jax import lax

from jaxmem._src.jaxprs.deferral import Deferred

pytestmark = pytest.mark.slow

X = W[:64]


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (g / 2 if jnp.abs(g).max() > 0.1 else g,))


def branches(x):
    while jnp.abs(x).max() > 0.2:
        x = jnp.sin(x) / 2
    return (
        x[x > 0.05].sum()
        + x[: jnp.argmax(x).item()].sum()
        + x[int(jnp.argmax(x))] * float(jnp.argmin(x) + 1)
    )


def prints(x):
    print(
        jnp.argmax(x), f"{jnp.sum(x > 0.1):03d}", repr(x[0] > 1), np.asarray(x > 0.11).sum(), x[1]
    )
    jax.debug.print("{}", x.sum())
    return x.var()


def uses_ref(x):
    ref = jax.new_ref(jnp.zeros(64))
    ref[...] += jnp.sin(x)
    return ref[...].sum()


def sharded(x):
    mesh = jax.make_mesh((2,), ("a",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(jnp.sin, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"))(2 * x).sum()


def in_double_precision(x):
    with in_64_bits():
        wide = lax.stop_gradient(x).astype("float64") / 3
        narrow = wide.astype("float32")
    return (narrow * x).sum()


def draws(x):
    key = jax.random.fold_in(jax.random.key(0), jnp.argmax(x))
    return jax.nn.logsumexp(jax.nn.relu(x * jax.random.normal(key, x.shape)))


TRANSFORMED = {
    fn.__name__: jax.value_and_grad(fn)
    for fn in (rollout, branches, prints, uses_ref, sharded, in_double_precision, draws)
} | {
    "custom rule": jax.grad(lambda x: jnp.sin(clipped(x)).sum()),
    "hessian": jax.hessian(functools.partial(rollout, steps=3)),
    "vmap": jax.vmap(lambda x: {"y": lax.cond(x > 0.11, jnp.sin, jnp.cos, x), "n": 3}),
    "nested": jax.grad(lambda x: (jax.grad(jax.checkpoint(draws))(x) ** 2).sum()),
}


@pytest.mark.parametrize("has_room_for_all", [True, False])
@pytest.mark.parametrize("name", TRANSFORMED)
def test_the_results_and_the_output_are_the_same_to_the_bit(name, has_room_for_all):
    def outcome(call):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            result = jax.block_until_ready(call(X))
            jax.effects_barrier()
        return result, output.getvalue()

    runner = Runner(has_room_for_all)
    got, printed = outcome(lambda x: deferred(TRANSFORMED[name], x, runner))
    want, expected = outcome(TRANSFORMED[name])
    assert runner.ran
    assert (printed, jax.tree.map(type, got)) == (expected, jax.tree.map(type, want))
    jax.tree.map(np.testing.assert_array_equal, got, want)


def test_a_gradient_is_handed_over_as_one_jaxpr():
    runner = Runner(has_room_for_all=False)
    deferred(jax.grad(rollout), X, runner)
    (jaxpr,) = runner.ran
    assert [eqn.primitive.name for eqn in jaxpr.eqns].count("scan") == 2


def test_a_constant_stays_an_array_and_a_metric_acts_as_one():
    kept = []

    def loss(x):
        kept.extend([jnp.ones(2), jnp.argmax(2 * x), jnp.argsort(-x)])
        return (x**2).sum()

    deferred(jax.grad(loss), X, Runner(has_room_for_all=False, room=1000))
    constant, metric, order = kept
    assert not isinstance(constant, Deferred)
    assert (int(metric), f"{metric}", int(jax.jit(jnp.negative)(metric + 1))) == (63, "63", -64)
    assert np.stack([order])[0, 0] == 63


def test_a_numpy_array_is_read_as_it_was_when_it_was_used():
    def loss(x):
        scale = np.ones(64, "float32")
        total = lax.add(jnp.sin(x), scale).sum()
        scale[:] = 100
        return total

    value, _ = deferred(jax.value_and_grad(loss), X, Runner(has_room_for_all=False))
    assert value == pytest.approx(64 + np.sin(X).sum())


def test_mapping_a_pullback_does_not_compute_its_residuals():
    def pull(x):
        y = jnp.sin(x)
        jax.vmap(jax.vjp(jnp.exp, y)[1])(jnp.eye(len(x)))
        return jnp.asarray(type(y) is Deferred and y.array is None)

    assert deferred(pull, X, Runner(True))
