"""A report and a refusal give the same cures and true reasons, and a wrong door names the right."""

import re

import jax
import jax.numpy as jnp
import models
import pytest
from generator.advice import disagreements
from helpers import MIB, W, codes, coupled, f32, import_nnx, line_of, recommended
from jax import lax
from jax.experimental.ode import odeint
from numpyro.infer import MCMC, NUTS, Predictive

import jaxmem


def refusal(fn, args, budget, **options):
    with pytest.raises(jaxmem.BudgetError) as caught:
        jaxmem.shrink(fn, budget, **options).plan(*args)
    return caught.value


def factorised(x):
    return jnp.linalg.cholesky(jnp.exp(-((x[:, None] - x) ** 2)) + jnp.eye(len(x))).sum(1)


def diffuse(field, steps):
    return field + 0.1 * steps * jnp.sin(field)


def descend(state, rate):
    ws, moments = state
    slope = jax.grad(lambda ws: coupled(ws[: len(W)]) + ws.sum())(ws)
    return ws - rate * slope, 0.9 * moments


@pytest.mark.parametrize(
    ("fn", "args", "budget", "words"),
    [
        (coupled, (W,), "2MiB", "jaxmem.shrink(coupled"),
        (factorised, (f32(1000),), "1MiB", None),
        (
            diffuse,
            (f32(2**20), 3),
            "6MiB",
            "jax.jit(diffuse, static_argnums=(1,), donate_argnums=(0,))",
        ),
        (descend, ((f32(2**20),) * 2, 0.1), "14MiB", '"14MiB", donate_argnums=(0,))'),
    ],
)
def test_each_line_gives_its_figure_and_the_refusal_has_the_same_lines(fn, args, budget, words):
    options = {} if fn is coupled else {"grad": False}
    assert not [*disagreements(fn, args, budget, **options)]
    report = jaxmem.inspect(fn, args, budget=budget, **options)
    assert ("None of these makes it fit" in str(report)) == (words is None)
    assert words is None or words in recommended(report).how


def test_the_least_is_the_same_for_every_budget_and_its_reason_is_the_factorisation():
    errors = [refusal(factorised, (f32(1000),), size, grad=False) for size in (MIB // 8, 3 * MIB)]
    assert errors[0].smallest_bytes == errors[1].smallest_bytes
    assert "its sub " not in str(errors[1])


def test_rows_are_not_blamed_where_the_results_are_what_is_too_large():
    def centred_table(x):
        return jnp.outer(x - x.mean(), jnp.arange(1000.0))

    assert "couples" not in str(refusal(centred_table, (f32(1000),), "1MiB", grad=False))


def test_a_gradient_is_not_advised_to_take_over_its_argument():
    report = jaxmem.inspect(jax.grad(lambda w: jnp.sin(w).sum()), (f32(2**20),), budget="6MiB")
    assert "missing-donation" not in codes(report)


def test_the_line_that_donates_keeps_the_users_jit():
    nnx = import_nnx()

    @nnx.jit
    def decay(layer):
        layer.kernel[...] = 0.9 * layer.kernel[...]

    report = jaxmem.inspect(decay, (nnx.Linear(1024, 1024, rngs=nnx.Rngs(0)),), budget="6MiB")
    assert "nnx.jit(decay, donate_argnums=(0,))" in str(report)


def test_a_jacobian_in_the_other_mode_is_a_cure_that_has_been_tried():
    def residuals(theta):
        return lax.scan(lambda u, _: (jnp.sort(u * theta[0]), None), W[:1024], length=9)[0]

    report = jaxmem.inspect(jax.jacrev(residuals), (f32(2),), budget="200KiB")
    (option,) = [each for each in report.options if "jacfwd" in (each.how or "")]
    assert (option.how, option.confirmed) == ("jax.jacfwd(residuals)", True)
    assert "None of these" not in str(report)


def test_a_table_in_a_loop_has_its_own_line_and_its_own_size():
    def run(key):
        def body(i, total):
            table = jax.random.normal(jax.random.fold_in(key, i), (2000, 1000))
            return total + jnp.sort(table, 0)[5].sum()

        return lax.fori_loop(0, 3, body, 0.0)

    (finding,) = jaxmem.inspect(run, (jax.random.key(0),), budget="5MiB").findings
    assert finding.stack[0].line in (line_of(run, "table ="), line_of(run, "return total"))
    assert re.search(r"\[2000,1000\] takes 7.6 MiB", finding.message)


def test_a_sampler_is_not_read_as_a_train_step():
    def langevin(position, key):
        slope = jax.grad(lambda q: jnp.sin(q).sum())(position)
        return position + slope + jax.random.normal(key, position.shape)

    report = jaxmem.inspect(langevin, (f32(2**20), jax.random.key(0)))
    assert (report.roles, report.findings) == ((), ())


@pytest.mark.slow
def test_the_sum_over_an_enumerated_site_is_put_down_to_that_site():
    pytest.importorskip("funsor")
    args = jnp.zeros((500, 2)), 32
    report = jaxmem.numpyro.inspect(models.hidden_markov, args, budget="2MiB", confirm=False)
    assert all(each.stack for each in report.holders if each.bytes > report.peak_bytes / 20)
    assert "library code" not in str(report)


@pytest.mark.parametrize(
    "subject",
    [
        models.looped,
        NUTS(models.looped),
        MCMC(NUTS(models.looped), num_warmup=1, num_samples=1),
        Predictive(models.looped, num_samples=2),
    ],
    ids=lambda each: type(each).__name__,
)
def test_numpyros_objects_are_sent_to_jaxmem_numpyro(subject):
    for door in jaxmem.inspect, lambda fn, args: jaxmem.shrink(fn)(*args):
        with pytest.raises(jaxmem.JaxmemError, match=r"jaxmem\.numpyro\."):
            door(subject, (models.Y,))


def test_a_hessian_through_a_custom_vjp_names_the_way_that_runs():
    def misfit(rate):
        return odeint(lambda y, t: -rate * y, 1.0, jnp.arange(3.0)).sum()

    with pytest.raises(jaxmem.JaxmemError, match=r"jax\.jacrev\(jax\.jacrev\(f\)\)"):
        jaxmem.inspect(jax.hessian(misfit), (1.0,), confirm=True)


def test_a_donation_that_could_be_of_either_argument_says_so_also_in_the_refusal():
    def blend(data, state, *, mode):
        return {"slow": 0.9, "fast": 0.5}[mode] * state + data

    args, kwargs = (f32(1000, 1000),) * 2, {"mode": "slow"}
    with pytest.raises(jaxmem.BudgetError) as caught:
        jaxmem.shrink(blend, "9MiB", grad=False).plan(*args, **kwargs)
    option = recommended(jaxmem.inspect(blend, args, kwargs, budget="9MiB", grad=False))
    assert option.how == "jax.jit(blend, static_argnames=('mode',), donate_argnums=(0,))"
    for words in option.reasons[0], str(caught.value):
        assert "cannot be used afterwards. If it is state that the result replaces" in words
