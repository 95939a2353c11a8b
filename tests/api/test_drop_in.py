"""What JAX accepts, jaxmem accepts too, and gives the same down to types and signs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generator.prelude import kernel_sine, mesh_of, with_halved_tangent
from helpers import THETA, W, assert_close, few_parameters, gradient_peak, rollout, shrunk
from jax import lax
from jax.experimental import checkify

import jaxmem

WS = jnp.linspace(0.1, 1, 8).reshape(2, 4)
V = jnp.asarray(np.random.default_rng(0).normal(size=96), jnp.float32)


def on_two_devices(fn):
    """The gradient, by a parameter that differs between the devices and one that they share."""
    mapped = jax.shard_map(
        lambda ws, shared: fn(ws[0], shared)[None],
        mesh=mesh_of(2),
        in_specs=(jax.P("devices"), jax.P()),
        out_specs=jax.P("devices"),
    )
    return jax.jit(jax.grad(lambda *args: mapped(*args).sum(), (0, 1)))(WS, 0.7)


def test_forward_mode_under_shard_map():
    def loss(w, shared):
        return lax.fori_loop(0, 9, lambda i, u: jnp.sin(jnp.roll(u, 1) * w + shared), w).sum()

    assert_close(on_two_devices(jaxmem.forward_mode(loss)), on_two_devices(loss))


def test_a_while_loop_that_ends_at_another_step_on_each_device():
    def step(w, shared, state):
        count, u = state
        # One step more would take the root of a negative number.
        return count + 1, jnp.sin(u * w) + jnp.sqrt(5 + 4 * w[0] - count) * shared

    def ours(w, shared):
        body = functools.partial(step, w, shared)
        return jaxmem.while_loop(lambda c: c[0] < 5 + 4 * w[0], body, (0, w))[1].sum()

    want = jax.grad(lambda ws, shared: ours(ws[0], shared) + ours(ws[1], shared), (0, 1))(WS, 0.7)
    assert_close(on_two_devices(ours), want)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_mesh_of_one_device(kind):
    w = jax.device_put(W, jax.NamedSharding(mesh_of(1, kind), jax.P()))
    assert_close(jax.grad(jaxmem.shrink(rollout, "2MiB"))(w), jax.grad(rollout)(w))
    assert jaxmem.inspect(rollout, (w,), confirm=True).confirmed.peak_bytes == gradient_peak(
        rollout, w
    )


def test_checkpoints_of_an_explicitly_sharded_carry():
    def loss(fori_loop, w):
        return fori_loop(0, 9, lambda i, u: jnp.sin(u * w), w).sum()

    with jax.set_mesh(mesh_of(2, "Explicit")):
        w = jax.device_put(V, jax.P("devices"))
        got, want = (
            jax.jit(jax.grad(loss, 1), static_argnums=0)(f, w)
            for f in (jaxmem.fori_loop, lax.fori_loop)
        )
    assert_close(got, want)
    assert got.sharding == want.sharding


def test_checkpoints_of_a_carry_that_is_on_no_mesh_while_one_is_set():
    data = jnp.ones(8)

    def loss(scan, w):
        def step(u, t):
            return lax.cond(t < 0.5, lambda u: jnp.cos(u * w), lambda u: u, u), None

        return scan(step, data, jnp.linspace(0, 1, 2))[0].sum()

    w = V[:8]
    with jax.set_mesh(mesh_of(1, "Explicit")):
        gradient = jax.jit(jax.grad(loss, 1), static_argnums=0)
        assert_close(gradient(jaxmem.scan, w), gradient(lax.scan, w))


def test_strict_promotion():
    def loss(x):
        looped = jaxmem.scan(lambda c, _: (jnp.sin(c * x), None), x, length=10)[0]
        halves = jaxmem.sum_map(jnp.sin, x.astype(jnp.bfloat16), batch_size=2).astype(x.dtype)
        return looped.sum() + halves + jaxmem.pairwise_sum(jnp.multiply, x, pairs="i<j")

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        strictly = jax.jit(jax.grad(loss))(V[:5])
    assert_close(strictly, jax.jit(jax.grad(loss))(V[:5]))


def test_a_pallas_kernel_has_no_side_effect():
    def loss(w, scan=lax.scan):
        return scan(lambda u, _: (kernel_sine(u * w) + 0.1, None), w, length=100)[0].sum()

    want = jax.grad(loss)(V)
    assert_close(jax.grad(shrunk(loss, [V], ["checkpoint-loop"], 0.3))(V), want)
    assert_close(jax.grad(loss)(V, jaxmem.scan), want)


def test_forward_mode_through_a_while_loop_can_be_reversed_again():
    def loss(x):
        return lax.while_loop(
            lambda s: s[0] < 20, lambda s: (s[0] + 1, jnp.sin(s[1] * x + 1)), (0, x)
        )[1].sum()

    got = jax.jit(jax.jacrev(jax.jacrev(jaxmem.forward_mode(loss))))(THETA)
    assert_close(got, jax.jacfwd(jax.jacfwd(loss))(THETA))


@pytest.mark.parametrize("as_rule", [False, True])
def test_tiles_are_whole_rows_of_a_reshape_inside_a_call(as_rule):
    def regrouped(x):
        return jnp.cumsum(x.reshape(24, 4, 96), 1).reshape(96, 96)

    block = jax.checkpoint(regrouped)
    if as_rule:
        block = jax.custom_jvp(jnp.sin)
        block.defjvp(lambda x, t: (jnp.sin(*x), regrouped(*t)))

    def loss(v):
        return jnp.sin(block(jnp.sin(v[:, None] * V + v))).sum()

    assert_close(jax.grad(shrunk(loss, [V], ["tile"]))(V), jax.grad(loss)(V), 1e-3)


def test_weak_types_stay_weak():
    def stacked(scan):
        return jax.vjp(lambda a: scan(lambda c, _: (c * a, c), 1.0, length=5), 2.0)[0]

    results = [
        *stacked(jaxmem.scan),
        jaxmem.map(lambda x: 1.0, V[:5], batch_size=2),
        jax.vjp(jaxmem.forward_mode(lambda a: a * 2), 2.0)[0],
    ]
    assert [x.weak_type for x in stacked(lax.scan)] == [True, True]
    assert [x.weak_type for x in results] == [True] * 4


@pytest.mark.parametrize("pick", [jnp.max, lambda x: x[np.arange(96), np.arange(96)[::-1]].max()])
def test_tiles_keep_the_sign_of_zero(pick):
    def loss(v):
        return jnp.arctan2(pick(-jax.nn.relu(jnp.sin(v[:, None] * V + v))), -1.0 - v[0] ** 2)

    got, want = (jax.jit(jax.value_and_grad(f))(V)[0] for f in (shrunk(loss, [V], ["tile"]), loss))
    assert got == want < 0


@pytest.mark.parametrize(
    "derivative",
    [
        lambda loss: jax.grad(jaxmem.forward_mode(loss)),
        lambda loss: lambda w: jax.jvp(lambda w: loss(w, jaxmem.fori_loop), [w], [w]),
        lambda loss: jax.grad(lambda w: loss(w, jaxmem.fori_loop)),
    ],
)
def test_checkify_sees_inside(derivative):
    def loss(w, fori_loop=lax.fori_loop):
        return fori_loop(0, 12, lambda i, u: jnp.sin(u) * w[i], 1.0)

    checked = checkify.checkify(derivative(loss), checkify.index_checks)
    assert "out-of-bounds" in checked(V[:8])[0].get()
    assert checked(V[:12])[0].get() is None


@pytest.mark.parametrize("steps", [1, 2])
def test_the_budget_of_a_short_loop_is_checked(steps):
    def loss(w, budget):
        def layer(u):
            return jnp.tanh(jnp.outer(u, u)).sum(0) / 10

        return jaxmem.fori_loop(0, steps, lambda i, u: layer(layer(u)), w, budget=budget).sum()

    with pytest.raises(jaxmem.BudgetError) as caught:
        jax.grad(loss)(V, 4000)
    enough = caught.value.smallest_bytes
    assert gradient_peak(lambda w: loss(w, enough), V) <= enough + 4  # the sum is not the loop's


def test_a_bug_in_a_remedy_is_raised_under_test_and_named_for_users(monkeypatch):
    monkeypatch.setattr(
        "jaxmem._src.rewrites.forward_mode.jacobians._unit_tangents", lambda *args: [][0]
    )
    with pytest.raises(IndexError):
        jaxmem.shrink(few_parameters, "2MiB").plan(THETA)
    monkeypatch.delenv("JAXMEM_STRICT")
    assert jaxmem.shrink(few_parameters, "2MiB").plan(THETA).remedies == ("checkpoint-loop",)
    assert "a bug in jaxmem" in " ".join(str(jaxmem.inspect(few_parameters, (THETA,))).split())


def test_a_rewrite_inside_a_checkpoint_may_bring_constants():
    @jax.checkpoint
    def loss(v):
        u = v
        for t in range(40):
            u = jnp.tanh(jnp.outer(u, v[:8]) + t / 40).mean(
                1
            )  # the scan takes these numbers as an array
        return u.sum()

    small = shrunk(loss, [V], ["roll-loop", "checkpoint-loop"])
    assert_close(jax.grad(small)(V), jax.jit(jax.grad(loss))(V))


def test_a_map_of_a_branch_under_vmap_and_then_grad():
    def gradient(over):
        def loss(w):
            return over(lambda x: lax.cond(w > 0.4, jnp.sin, jnp.cos, x * w), V[:5]).sum()

        return jax.jit(jax.grad(lambda ws: jax.vmap(loss)(ws).sum()))(WS[0])

    assert_close(gradient(jaxmem.map), gradient(lax.map))


def test_a_result_that_the_lanes_share_stays_unmapped():
    def both(x):
        return jaxmem.fori_loop(0, 3, lambda i, pair: (pair[0] * x, pair[1] * 2), (x, 1.0))

    assert jax.vmap(both, out_axes=(0, None))(V)[1] == 8


@pytest.mark.parametrize(
    ("steps", "words"), [(lambda w: 400, "in blocks"), (jnp.argmax, "custom derivative rule")]
)
def test_a_loop_in_a_custom_jvp_gets_no_binomial_schedule(steps, words):
    loss = with_halved_tangent(lambda w: rollout(w, steps(w)))
    with pytest.raises(jaxmem.JaxmemError, match=words):
        jaxmem.shrink(loss, "100KiB", remedies=["checkpoint-loop"])(W)


@pytest.mark.parametrize(
    "loop",
    [
        lambda step, x: jaxmem.fori_loop(0, 5, lambda i, u: step(u), x),
        lambda step, x: jaxmem.while_loop(lambda u: u.sum() < 9, step, x),
    ],
)
def test_the_gradient_of_a_vmap_over_an_explicitly_sharded_axis(loop):
    def loss(shared, ws):
        return jax.vmap(lambda w: loop(lambda u: u + w * shared, w).sum())(ws).sum()

    with jax.set_mesh(mesh_of(2, "Explicit")):
        got = jax.jit(jax.grad(loss))(jnp.float32(0.7), jax.device_put(WS, jax.P("devices")))
    assert_close(got, jax.jit(jax.jacfwd(loss))(0.7, WS))
