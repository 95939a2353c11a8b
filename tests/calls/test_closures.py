"""A shrunk loss sees what the loss would see. A shrunk program sees what a jitted one would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close
from jax import lax
from jax.experimental.ode import odeint

import jaxmem
from jaxmem._src.api import shrink as shrinking

X = jnp.linspace(0, 1, 1000)


def table(w):
    return jnp.sum(jnp.tanh(w * X[:, None] - X) ** 2)


@pytest.fixture
def plans(monkeypatch):
    """The problems that `shrink` has solved."""
    solved, solve = [], shrinking.solve
    monkeypatch.setattr(shrinking, "solve", lambda *a, **k: solved.append(a[0]) or solve(*a, **k))
    return solved


def scaled_backwards(settings, w):
    scaled = jax.custom_vjp(lambda x: x)
    scaled.defvjp(lambda x: (x, None), lambda _, ct: (settings["value"] * ct,))
    return scaled(w)


USES = {
    "a number": (1.0, 2.0, lambda s, w: s["value"] * w),
    "an array": (X, 2 * X, lambda s, w: s["value"].mean() * w),
    "a branch": (False, True, lambda s, w: jnp.sin(w) if s["value"] else w),
    "a length": (2, 3, lambda s, w: lax.fori_loop(0, s["value"], lambda i, u: u * w, w)),
    "inside a loop": (1.0, 2.0, lambda s, w: lax.fori_loop(0, 2, lambda i, u: u * s["value"], w)),
    "inside a rule": (1.0, 2.0, scaled_backwards),
}


@pytest.mark.parametrize("budget", ["1MiB", "1GiB"])
@pytest.mark.parametrize("use", USES)
def test_a_loss_sees_a_change_at_any_budget(use, budget):
    first, second, apply = USES[use]
    settings = {}

    def loss(w):
        return table(apply(settings, w))

    small = jaxmem.shrink(loss, budget)
    for settings["value"] in first, second, first:
        assert_close(jax.grad(small)(0.5), jax.grad(loss)(0.5))


def test_a_numpy_array_that_is_changed_in_place():
    weights = np.ones(1000, "float32")
    small = jaxmem.shrink(lambda w: table(w * (weights * X).mean()), "1MiB")
    before = jax.grad(small)(0.5)
    weights[:] = 0
    assert (before != 0, jax.grad(small)(0.5)) == (True, 0)


def test_forward_mode_sees_a_change():
    settings = {}
    small = jaxmem.forward_mode(lambda w: settings["scale"] * w)
    assert [jax.grad(small)(0.5) for settings["scale"] in (1.0, 2.0)] == [1.0, 2.0]


def test_a_number_that_changes_at_each_step_is_planned_for_once(plans):
    settings = {}
    small = jaxmem.shrink(lambda w: settings["weight"] * table(w), "1MiB")
    slopes = [jax.grad(small)(0.5) / settings["weight"] for settings["weight"] in np.r_[1.0:6.0]]
    assert_close(slopes, [jax.grad(table)(0.5)] * 5)
    assert len(plans) == 2


def with_optimistix(w):
    optx = pytest.importorskip("optimistix")
    return optx.root_find(lambda y, a: y**3 + y - a, optx.Newton(1e-4, 1e-4), w, args=w).value


@pytest.mark.parametrize(
    "inner",
    [
        lambda w: odeint(lambda y, t: -w * y, w, jnp.arange(2.0))[1],
        lambda w: jaxmem.scan(lambda u, _: (jnp.sin(u * w), None), w, length=10)[0],
        lambda w: jax.checkpoint(jnp.sin, policy=jax.checkpoint_policies.save_only_these_names())(
            w
        ),
        lambda w: (jax.debug.callback(lambda value: None, w), w)[1],
        with_optimistix,
    ],
    ids=["odeint", "our scan", "a policy", "a callback", "optimistix"],
)
def test_what_each_trace_makes_anew_is_no_change(inner, plans):
    small = jaxmem.shrink(lambda w: table(inner(w)), "1MiB")
    assert all(small.plan(jnp.float32(0.5)).remedies for _ in range(3))
    assert len(plans) == 1


@pytest.mark.parametrize("budget", ["1MiB", "1GiB"])
def test_a_program_is_traced_as_seldom_as_under_jit(budget):
    settings = {}

    def step(w):
        return w - settings["rate"] * jax.grad(table)(w), w

    def results(fn):
        return [fn(0.5) for settings["rate"] in (1.0, 2.0)]

    assert_close(results(jaxmem.shrink(step, budget)), results(jax.jit(step)))


@pytest.mark.parametrize("changed", ["the argument", "the closure"])
def test_a_container_that_is_changed_and_reached_in_two_ways_is_refused(changed):
    state = {"scale": jnp.float32(1.0)}

    def loss(w, given):
        written, read = (given, state) if changed == "the argument" else (state, given)
        written["scale"] = jnp.float32(2.0)
        return table(w * read["scale"])

    with pytest.raises(jaxmem.JaxmemError, match="also reaches that argument in another way"):
        jaxmem.shrink(loss, "1MiB")(0.5, state)
    assert state["scale"] == 1.0
