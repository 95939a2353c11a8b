import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import models
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from helpers import MIB, codes, f32, gradient_peak, line_of, recommended, xla_memory
from models import Y
from numpyro.infer import (
    AIES,
    MCMC,
    NUTS,
    SA,
    SVI,
    BarkerMH,
    DiscreteHMCGibbs,
    Trace_ELBO,
    TraceMeanField_ELBO,
    autoguide,
)
from numpyro.infer.util import potential_energy

import jaxmem
from jaxmem.numpyro import inspect

FLAG = "forward_mode_differentiation=True"
WIDE = (Y, 400, 2**17)  # for `looped`: 400 MiB


def run(kernel, draws=10, **options):
    return MCMC(kernel, num_warmup=10, num_samples=draws, **options)


def hows(report):
    return " ".join(option.how for option in report.options if not option.why_not)


def lines(holder):
    return [frame.line for frame in holder.stack]


def test_a_model_needs_what_xla_says_of_its_potential():
    def potential(z):
        return potential_energy(models.looped, WIDE, {}, z)

    report = inspect(models.looped, WIDE)
    want = gradient_peak(potential, {"rate": f32(), "noise": f32()})
    assert report.kind == "gradient"
    assert report.peak_bytes == pytest.approx(want, rel=0.02)
    assert report.holders[0].site is None  # the model's body belongs to no site
    assert inspect(models.looped, WIDE, confirm=True).confirmed.peak_bytes == pytest.approx(
        want, rel=0.01
    )


def test_a_loop_in_a_log_prob_carries_its_site_and_its_statement():
    def potential(z):
        return potential_energy(models.loop_in_log_prob, (Y[0],), {}, z)

    reports = inspect(models.loop_in_log_prob, (Y[0],)), jaxmem.inspect(potential, [{"rate": 0.1}])
    for report in reports:
        assert report.holders[0].site == "y"
        assert lines(report.holders[0])[:3] == [
            line_of(models.settle, "fori_loop"),
            line_of(models.Settling, "return -"),
            line_of(models.loop_in_log_prob, '"y"'),
        ]
        assert 'site "y"' in str(report)


def test_a_column_against_a_vector_is_blamed_on_its_statement():
    report = inspect(models.column, (f32(200_000, 3), f32(200_000)))
    line = line_of(models.column, '"y"')
    assert codes(report)[0] == "accidental-broadcast"
    assert report.findings[0].stack[0].line == line
    assert (report.holders[0].site, lines(report.holders[0])[0]) == ("y", line)


@pytest.mark.parametrize(
    ("model", "site"), [(models.scanned, "seen"), (models.hidden_markov, "reading")]
)
def test_sites_are_named_through_scan_and_enumeration(model, site):
    report = inspect(model, (f32(200, 100_000),))
    holder = next(h for h in report.holders if not h.parts and "the data" not in h.label)
    assert holder.site == site
    assert lines(holder)[:2] == [line_of(model, f'"{site}"'), line_of(model, " scan(")]


@pytest.mark.parametrize("elbo", [Trace_ELBO, TraceMeanField_ELBO])
def test_plain_inspect_names_the_sites_of_an_elbo(elbo):
    def guide(y):
        numpyro.sample("rate", dist.Normal(numpyro.param("loc", 0.0), 1.0))

    def loss(params):
        return elbo().loss(jax.random.key(0), params, models.loop_in_log_prob, guide, Y[0])

    assert jaxmem.inspect(loss, [{"loc": 0.0}]).holders[0].site == "y"


def test_a_model_may_read_the_values_of_numpy_data():
    def model(group, y):
        effect = numpyro.sample("effect", dist.Normal().expand([int(group.max()) + 1]).to_event())
        numpyro.sample("y", dist.Normal(effect[group[y > 0]]).to_event(), obs=y[y > 0])

    report = inspect(model, (np.array([0, 6, 2]), np.array([1.0, -1.0, 2.0])))
    assert "7 latent values" in str(report)


@pytest.mark.parametrize(
    ("method", "copies"),
    [("sequential", 1), ("parallel", 3 * 1.5), ("vectorized", 3)],  # XLA adds a blank
)
def test_the_chains_that_run_at_once_multiply_the_gradient(method, copies):
    one = inspect(models.looped, WIDE).peak_bytes
    report = inspect(run(NUTS(models.looped), num_chains=3, chain_method=method), WIDE)
    assert report.kind == "mcmc"
    assert report.peak_bytes == pytest.approx(copies * one, rel=0.02)
    assert sum(holder.bytes for holder in report.holders) == report.peak_bytes
    assert jaxmem.Report.from_dict(json.loads(json.dumps(report.to_dict()))) == report


def test_stored_draws_are_counted_by_site_and_the_advice_removes_them():
    mcmc = run(NUTS(models.regression), 1000, num_chains=2, chain_method="sequential", thinning=2)
    report = inspect(mcmc, (f32(10**6),), budget="1GiB")
    assert report.peak_bytes == pytest.approx(2 * (2 * 500 * 4e6), rel=0.01)
    assert report.holders[0].site == "line"
    assert lines(report.holders[0]) == [line_of(models.regression, '"line"')]
    assert (codes(report), report.fits) == (["stored-draws"], False)
    assert recommended(report).how == 'jaxmem.numpyro.shrink(mcmc, "1GiB", draws="draws")'
    assert 'extra_fields=("~z.line",)' in report.findings[0].message
    assert inspect(mcmc, (f32(10**6),), {"extra_fields": ("~z.line",)}, budget="1GiB").fits


def test_extra_fields_are_counted():
    mcmc, field = run(NUTS(models.hierarchy, dense_mass=True), 2000), "adapt_state.mass_matrix_sqrt"
    report = inspect(mcmc, (998,), {"extra_fields": [field]})
    assert report.peak_bytes == pytest.approx(2 * 2000 * 4e6, rel=0.01)
    assert field in report.findings[0].message
    with pytest.raises(jaxmem.JaxmemError, match="no extra field 'enrgy'"):
        inspect(mcmc, (998,), {"extra_fields": ["enrgy"]})


def test_a_dense_mass_matrix_is_found_and_small_blocks_are_offered():
    report = inspect(NUTS(models.hierarchy, dense_mass=True), (20_000,))
    assert codes(report) == ["dense-mass"]
    assert "dense_mass=[('centre', 'spread')]" in report.findings[0].message
    cured = inspect(NUTS(models.hierarchy, dense_mass=[("centre", "spread")]), (20_000,))
    assert (cured.findings, cured.peak_bytes < 20 * MIB) == ((), True)


def test_numpyros_own_flag_is_offered_only_where_it_is_enough():
    assert f"NUTS(looped, {FLAG})" in hows(inspect(models.looped, WIDE, budget="64MiB"))
    for kernel in NUTS(models.looped, find_heuristic_step_size=True), BarkerMH(models.looped):
        advice = hows(inspect(kernel, WIDE, budget="64MiB"))
        assert FLAG not in advice
        assert "jaxmem.numpyro.shrink(kernel" in advice
    with_flag = NUTS(models.looped, forward_mode_differentiation=True)
    assert inspect(with_flag, WIDE, budget="64MiB").fits


def test_the_flag_is_blamed_where_it_is_the_problem():
    kernel = NUTS(models.hierarchy, forward_mode_differentiation=True)
    report = inspect(kernel, (20_000,), budget="64MiB")
    assert report.fits is False
    assert recommended(report).how == "forward_mode_differentiation=False"


def test_an_integer_argument_becomes_a_while_loop_under_jit_model_args():
    def model(steps):
        numpyro.factor("f", models.settle(numpyro.sample("rate", dist.Normal()), steps))

    assert inspect(run(NUTS(model)), (10,)).fits
    assert codes(inspect(run(NUTS(model), jit_model_args=True), (10,))) == ["while-not-reversible"]


def test_composite_and_other_kernels():
    gibbs = DiscreteHMCGibbs(NUTS(models.unreversed_with_switch))
    assert codes(inspect(run(gibbs), (Y,))) == ["while-not-reversible"]
    own = NUTS(potential_fn=lambda z: models.settle(z, width=2**17))
    assert inspect(own, kwargs={"init_params": 0.1}).peak_bytes > 200 * MIB
    ensemble = run(AIES(models.looped), num_chains=4, chain_method="vectorized")
    for no_gradient in run(SA(models.looped)), ensemble:
        assert inspect(no_gradient, WIDE).peak_bytes < 10 * MIB


def test_a_shrunk_run_is_reported_as_it_will_run():
    report = inspect(jaxmem.numpyro.shrink(run(NUTS(models.looped)), "64MiB"), WIDE)
    assert (report.fits, report.budget_bytes, report.options) == (True, 64 * MIB, ())
    assert "jaxmem has shrunk it" in str(report)


def svi_of(model, guide=autoguide.AutoNormal, **options):
    return SVI(model, guide(model), optax.adam(0.01), Trace_ELBO(**options))


@pytest.mark.slow
def test_svi_counts_particles_and_the_optimiser():
    one, eight = (inspect(svi_of(models.looped, num_particles=n), WIDE) for n in (1, 8))
    assert (eight.kind, eight.peak_bytes) == ("svi", pytest.approx(8 * one.peak_bytes, rel=0.02))

    svi = svi_of(models.hierarchy)
    report = inspect(svi, (10**6,))
    assert any("optimiser" in holder.label for holder in report.holders)
    memory = xla_memory(
        lambda state: jax.lax.scan(lambda s, _: svi.update(s, 10**6), state, length=3),
        svi.init(jax.random.key(0), 10**6),
    )
    want = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    assert report.peak_bytes == pytest.approx(want, rel=0.3)


def test_svi_is_not_offered_a_flag_that_misses_the_guides_setup():
    advice = hows(inspect(svi_of(models.looped), WIDE, budget="64MiB"))
    assert (FLAG in advice, "jaxmem.numpyro.shrink(svi" in advice) == (False, True)


def test_a_full_rank_guide_is_named():
    report = inspect(svi_of(models.hierarchy, autoguide.AutoMultivariateNormal), (4000,))
    (finding,) = [finding for finding in report.findings if finding.code == "dense-mass"]
    assert "AutoLowRankMultivariateNormal" in finding.message


def test_the_users_objects_are_left_untouched():
    inner = autoguide.AutoNormal(models.looped)
    svi = SVI(models.looped, lambda *args: inner(*args), optax.adam(0.01), Trace_ELBO())
    gibbs = DiscreteHMCGibbs(NUTS(models.unreversed_with_switch))
    mcmc = run(gibbs)
    objects = inner, svi, svi.optim, mcmc, gibbs, gibbs.inner_kernel
    before = [repr(vars(each)) for each in objects]
    inspect(svi, (Y,))
    inspect(mcmc, (Y,))
    assert [repr(vars(each)) for each in objects] == before
    assert numpyro.infer.util.potential_energy is potential_energy


@pytest.mark.parametrize(
    ("subject", "args", "message"),
    [
        (NUTS, (), "takes a model function"),
        (models.looped, Y, "tuple of all the arguments"),
        (models.looped, (), "Cannot trace looped"),
        (lambda: numpyro.sample("y", dist.Normal(), obs=1.0), (), "no continuous latent site"),
        (NUTS(potential_fn=jnp.sum), (), "init_params"),
    ],
)
def test_bad_input_gets_a_clear_error(subject, args, message):
    with pytest.raises(jaxmem.JaxmemError, match=message):
        inspect(subject, args)


def test_the_command_tells_models_from_potentials_and_reads_runs(tmp_path):
    (tmp_path / "fit.py").write_text(
        "import numpyro, numpyro.distributions as dist\n"
        "from numpyro.infer import MCMC, NUTS, util\n"
        "def model(n): numpyro.sample('x', dist.Normal().expand([n]).to_event())\n"
        "def potential(x): return util.potential_energy(model, (1,), {}, {'x': x})\n"
        "mcmc = MCMC(NUTS(model), num_warmup=1, num_samples=5)\n"
        "model_args = mcmc_args = (3,)\n"
        "potential_args = (0.5,)\n"
    )
    command = [sys.executable, "-m", "jaxmem", "report", "fit.py", "--format", "json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    model, potential, mcmc = json.loads(done.stdout)["reports"]
    assert "3 latent values" in model["notes"][0]
    assert (potential["kind"], potential["notes"], mcmc["kind"]) == ("gradient", [], "mcmc")


def test_a_table_of_log_likelihoods_that_would_not_fit_is_named():
    mcmc = MCMC(NUTS(models.unreversed), num_warmup=1, num_samples=2000)
    report = inspect(jaxmem.numpyro.shrink(mcmc, "32MiB"), (jnp.zeros(100_000),))
    assert (report.fits, codes(report)) == (True, ["large-log-likelihood"])
    assert "763 MiB: 2,000 draws x 100,000 observations" in report.findings[0].message
    assert not inspect(jaxmem.numpyro.shrink(mcmc, "32MiB"), (Y,)).findings


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["kernel", "mcmc", "svi"])
def test_a_shrunk_algorithm_shows_its_plan(kind):
    stock = svi_of(models.looped) if kind == "svi" else NUTS(models.looped)
    small = jaxmem.numpyro.shrink(run(stock) if kind == "mcmc" else stock, "1MiB")
    plan = small.plan(Y)
    assert plan.peak_bytes <= MIB < plan.plain_peak_bytes
    assert f"the {'fit' if kind == 'svi' else 'run'} needs" in str(plan) and "models.py" in str(
        plan
    )
    with pytest.raises(jaxmem.BudgetError):
        small.plan(Y, width=2**20)
