import functools
import pickle

import awkward
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generator.prelude import in_64_bits
from helpers import (
    KIB,
    MIB,
    THETA,
    W,
    assert_close,
    coupled,
    f32,
    few_parameters,
    gradient_peak,
    line_of,
    rollout,
)
from jax import lax

import jaxmem
from jaxmem._src.cost.estimate import Estimate

REMEDIES = ["forward-mode", "checkpoint-loop"]


@pytest.mark.parametrize("name", sorted(set(awkward.CASES) - awkward.MAY_REFUSE))
def test_awkward_loops_keep_their_gradient_within_the_budget(name):
    fn, (first, *rest) = awkward.CASES[name]
    small = jaxmem.shrink(fn, "1.5MiB")
    tolerance = 0.1 if "bfloat16" in name else 1e-4  # any reordering moves bfloat16 that far
    want = jax.jit(lambda x: jax.value_and_grad(fn)(x, *rest))(first)
    assert_close(jax.value_and_grad(small)(first, *rest), want, tolerance)
    assert gradient_peak(lambda x: small(x, *rest), first) <= 1.5 * MIB


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("io_callback_in_body", r"io_callback at awkward.py:\d+ would be repeated"),
        ("debug_callback_in_body", r"debug callback at awkward.py:\d+ would be repeated"),
        ("mutable_counter", r"mutable ref at awkward.py:\d+ would be repeated"),
        ("python_branch_on_value", r"awkward.py:\d+  if w.mean"),
        ("custom_vjp_closing_over_argument", "closes over"),
    ],
)
def test_what_cannot_be_rewritten_safely_is_refused_by_name(name, reason):
    fn, args = awkward.CASES[name]
    with pytest.raises(jaxmem.JaxmemError, match=reason):
        jax.grad(jaxmem.shrink(fn, "1.5MiB", remedies=["forward-mode", "checkpoint-loop"]))(*args)


def test_a_loop_with_a_side_effect_is_left_alone_beside_one_that_is_rewritten():
    def loss(w):
        return awkward.debug_callback_in_body(w) + coupled(w)

    small = jaxmem.shrink(loss, "5MiB")
    assert "is left as it is: the debug callback" in str(small.plan(W))
    awkward.LOG.clear()
    gradient = jax.block_until_ready(jax.grad(small)(W))
    jax.effects_barrier()
    assert sorted(awkward.LOG) == list(range(100))
    assert_close(gradient, jax.grad(loss)(W))


# Beside those that the generator draws most often.
TRANSFORMATIONS = {
    "value": lambda f: f(THETA),
    "grad of jit": lambda f: jax.grad(jax.jit(f))(THETA),
    "grad of vmap": lambda f: jax.grad(lambda t: jax.vmap(f)(t) @ THETA)(
        jnp.stack([THETA, 2 * THETA])
    ),
    "hessian": lambda f: jax.hessian(f)(THETA),
    "grad of grad": lambda f: jax.grad(lambda t: jax.grad(f)(t)[0])(THETA),
    "in a scan": lambda f: jax.grad(
        lambda t: lax.scan(lambda t, _: (t * f(t) ** 2, None), t, length=2)[0].sum()
    )(THETA),
}


@pytest.mark.parametrize("remedy", REMEDIES)
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_it_is_a_drop_in(transformation, remedy):
    def loss(theta):
        return jnp.log(few_parameters(jnp.sqrt(theta), 512, 101))

    small = jaxmem.shrink(loss, "150KiB", remedies=[remedy])
    assert small.plan(THETA).remedies == (remedy,)
    assert_close(
        TRANSFORMATIONS[transformation](small), TRANSFORMATIONS[transformation](loss), 1e-3
    )


@pytest.mark.parametrize("remedy", REMEDIES)
def test_closed_over_tracers_are_differentiated_and_never_reused(remedy):
    current = {}

    def loss(theta):
        return few_parameters(theta * current["scale"])

    def outer(fn, scale):
        current["scale"] = scale
        return fn(THETA)

    small = jaxmem.shrink(loss, "2MiB", remedies=[remedy])
    for scale in 0.5, 2.0:
        assert_close(jax.grad(outer, 1)(small, scale), jax.grad(outer, 1)(loss, scale))


@pytest.mark.parametrize("remedy", REMEDIES)
def test_auxiliary_data_and_other_argnums_come_through(remedy):
    def loss(name, theta, *, key):
        return few_parameters(theta), {
            "name": name,
            "key": jax.random.split(key),
            "n": jnp.int32(3),
        }

    small = jaxmem.shrink(loss, "2MiB", argnums=1, has_aux=True, remedies=[remedy])
    gradient, aux = jax.grad(small, 1, has_aux=True)("text", THETA, key=jax.random.key(0))
    assert_close(gradient, jax.grad(few_parameters)(THETA))
    assert (aux["name"], aux["n"], aux["key"].shape) == ("text", 3, (2,))


def test_an_equinox_module_is_an_argument_like_any_other():
    def loss(cell, xs):
        return lax.scan(lambda h, x: (cell(jnp.concatenate([h, x])), None), jnp.zeros(64), xs)[
            0
        ].sum()

    cell = eqx.nn.MLP(66, 64, 64, 1, jnp.tanh, key=jax.random.key(0))
    xs = jnp.ones((2003, 2))
    small = jaxmem.shrink(loss, "400KiB")
    assert small.plan(cell, xs).remedies == ("checkpoint-loop",)
    assert_close(eqx.filter_grad(small)(cell, xs), eqx.filter_grad(loss)(cell, xs))


def test_it_works_in_float64():
    with in_64_bits():
        theta = jnp.array([0.7, 0.3])
        for remedy in REMEDIES:
            small = jaxmem.shrink(few_parameters, "4MiB", remedies=[remedy])
            assert_close(jax.grad(small)(theta), jax.grad(few_parameters)(theta), 1e-12)


def test_it_works_under_a_named_axis():
    def loss(w):
        return rollout(w - lax.pmean(w, "batch"))

    def gradients(fn):
        return jax.vmap(jax.grad(fn), axis_name="batch")(jnp.stack([W, 2 * W]))

    assert_close(gradients(jaxmem.shrink(loss, "2MiB")), gradients(loss))


def test_disable_jit_does_not_undo_the_plan():
    small = jaxmem.shrink(coupled, "2MiB")
    with jax.disable_jit():
        assert small.plan(W).remedies == ("checkpoint-loop",)
        gradient = jax.grad(small)(W)
    assert_close(gradient, jax.grad(coupled)(W))


def test_a_function_that_fits_comes_through_unchanged():
    small = jaxmem.shrink(rollout, gradient_peak(rollout, W))
    assert small.plan(W).remedies == ()
    assert str(jax.make_jaxpr(jax.grad(small))(W)) == str(jax.make_jaxpr(jax.grad(rollout))(W))


def test_with_no_budget_it_takes_a_large_cheap_saving_and_no_other():
    assert gradient_peak(jaxmem.shrink(rollout), W) < gradient_peak(rollout, W) / 8
    assert jaxmem.shrink(rollout).plan(W[:8]).remedies == ()


def test_it_is_a_decorator_with_or_without_arguments():
    for decorate in jaxmem.shrink, jaxmem.shrink(budget="2MiB"):
        small = decorate(coupled)
        assert (small.__name__, small.__doc__) == ("coupled", coupled.__doc__)
        assert small.plan(W).remedies == ("checkpoint-loop",)


def test_it_plans_once_for_each_shape():
    small, plans = jaxmem.shrink(rollout, "2MiB"), []
    for w in W, 2 * W, W[:4000], W:
        assert_close(small(w), rollout(w))
        jax.jit(jax.grad(small))(w)
        plans.append(small.plan(w))
    assert [plan is plans[0] for plan in plans] == [True, True, False, True]


def test_a_changed_static_argument_is_never_answered_from_the_cache():
    class Settings:
        __hash__ = None
        steps = 300

    small, settings = (
        jaxmem.shrink(lambda w, s: rollout(w, getattr(s, "steps", s)), "2MiB"),
        Settings(),
    )
    for steps in 300, 310:
        settings.steps = steps
        assert_close([small(W, steps), small(W, settings)], [rollout(W, steps)] * 2)


def test_the_plan_speaks_of_the_users_lines_and_gives_xlas_figure():
    small = jaxmem.shrink(coupled, "2MiB")
    plan = small.plan(f32(4096))
    assert f"fori_loop at helpers.py:{line_of(coupled, 'fori_loop')}" in str(plan)
    assert plan.confirmed
    assert plan.peak_bytes == gradient_peak(small, W)


def test_only_the_loop_that_holds_the_memory_is_rewritten():
    def loss(w):
        scale = lax.fori_loop(0, 50, lambda i, s: jnp.cos(s), w[0])
        return rollout(w * scale)

    (change,) = jaxmem.shrink(loss, "2MiB").plan(W).changes
    assert "helpers.py" in change


@pytest.mark.parametrize("steps", [997, 10_007, 1_000_003])
def test_a_prime_length_needs_about_the_square_root(steps):
    loss = functools.partial(rollout, steps=steps)
    budget = int(5 * steps**0.5 * W.nbytes)
    assert gradient_peak(jaxmem.shrink(loss, budget), W) <= budget


def test_a_wrong_estimate_is_caught_by_xla(monkeypatch):
    monkeypatch.setattr(Estimate, "peak_bytes", property(lambda self: self.temp_bytes // 20))
    assert gradient_peak(jaxmem.shrink(rollout, "900KiB"), W) <= 900 * KIB


def test_if_nothing_fits_the_error_gives_a_budget_that_does():
    shrink = functools.partial(jaxmem.shrink, rollout, remedies=["checkpoint-loop"])
    with pytest.raises(jaxmem.BudgetError, match=r"helpers\.py:\d+  checkpointed loop") as caught:
        shrink("100KiB")(W, 100)
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.budget_bytes == 100 * KIB < error.smallest_bytes < MIB
    assert shrink(error.smallest_bytes).plan(W, 100).peak_bytes == error.smallest_bytes


@pytest.mark.slow
def test_every_refusal_names_the_same_budget_and_that_one_is_met():
    def loss(x):
        hidden = jnp.outer(x, x[:64])
        for _ in range(3):
            centred = jnp.tanh(hidden - hidden.mean(0))
            hidden = jnp.sin(jnp.tile(centred, (1, 4))).reshape(-1, 4, 64).sum(1)
        return hidden.sum()

    x, named = jnp.linspace(0, 1, 300), set()
    for budget in 24 * KIB, 128 * KIB:
        with pytest.raises(jaxmem.BudgetError) as caught:
            jaxmem.shrink(loss, budget).plan(x)
        named.add(caught.value.smallest_bytes)
    (least,) = named
    assert gradient_peak(jaxmem.shrink(loss, least), x) <= least


def test_a_near_miss_says_how_near_it_is():
    def loss(x):
        return jnp.sin(x).sum()

    x = jnp.ones(25_000)
    peak = jaxmem.inspect(loss, (x,), confirm=True).confirmed.peak_bytes
    report = jaxmem.inspect(loss, (x,), budget=peak - 3)
    words = f"{round(peak / 1024)} KiB, 3 B too much"
    assert words in str(report)
    assert words in report._repr_html_()
    with pytest.raises(jaxmem.BudgetError, match=words):
        jaxmem.shrink(loss, peak - 3, remedies="checkpoint-loop").plan(x)
    for budget in peak, peak // 2:
        assert "too much" not in str(jaxmem.inspect(loss, (x,), budget=budget))


def test_a_terabyte_is_refused_before_it_is_allocated():
    def loss(x):
        return jnp.linalg.norm(jnp.sin(jnp.outer(x, x)) @ jnp.cos(jnp.outer(x, x)))

    with pytest.raises(jaxmem.BudgetError) as caught:
        jax.grad(jaxmem.shrink(loss, "1GiB"))(np.ones(500_000, np.float32))
    assert caught.value.smallest_bytes > 1e12


def test_a_while_loop_gets_a_gradient():
    def loss(theta):
        return lax.while_loop(lambda x: x > 0.1, lambda x: x * theta[0], theta[1])

    assert_close(jax.grad(jaxmem.shrink(loss))(THETA), jax.jacfwd(loss)(THETA))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxmem.shrink("2GiB"), "budget='2GiB'"),
        (lambda: jaxmem.shrink(rollout(W)), "the function itself"),
        (lambda: jaxmem.shrink(rollout, "2 elephants"), "as a size"),
        (lambda: jaxmem.shrink(rollout, remedies=["checkpoint"]), "'checkpoint-loop'"),
        (lambda: jaxmem.shrink(rollout, argnums="w"), "argnums"),
        (lambda: jaxmem.shrink(rollout, donate_argnums=2)(W), "donate_argnums names argument 2"),
    ],
)
def test_bad_input_gets_a_clear_error(call, message):
    with pytest.raises(jaxmem.JaxmemError, match=message):
        call()


def test_a_dict_that_is_not_differentiated_keeps_its_order():
    def loss(w, table):
        first, second = table["inner"].values()
        return rollout(w * first) - second

    table = {"z": None, "inner": {"b": 0.5, "a": 2.0}}
    assert_close(jax.grad(jaxmem.shrink(loss, MIB))(W, table), jax.grad(loss)(W, table))
