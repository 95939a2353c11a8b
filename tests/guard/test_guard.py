"""`jaxmem.guard`. tests/cli/test_run.py has the kinds of program, on the same code."""

import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import models
import numpyro
import pytest
from helpers import MIB, W, assert_close, codes, coupled, recommended
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO

import jaxmem
from jaxmem._src.cost import host
from jaxmem._src.guard import guarding
from jaxmem._src.guard.guard import Guard


@pytest.fixture
def budget():
    """Room for 3 MiB beside what other tests have left."""
    gc.collect()
    return sum(x.nbytes for x in jax.live_arrays()) + 3 * MIB


def temporaries(jitted):
    return jitted.lower(W).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn])
def test_a_program_is_stopped_each_time_with_its_report(wrap, budget):
    with jaxmem.guard(budget):
        gradient = wrap(jax.grad(coupled))
        for _ in range(2):
            with pytest.raises(jaxmem.BudgetError, match=r"Stopped at test_guard\.py") as caught:
                gradient(W)
    error = pickle.loads(pickle.dumps(caught.value))
    assert codes(error.report)[-1] == "loop-residuals"
    assert error.smallest_bytes < error.budget_bytes == budget
    assert recommended(error.report).how.startswith("with jaxmem.guard(")


def test_what_was_compiled_before_does_not_slip_through_and_is_not_traced_again(budget):
    traces = []
    gradient = jax.jit(lambda w: traces.append(1) or jax.grad(coupled)(w))
    want, compiled = gradient(W), gradient.lower(W).compile()
    for fn in gradient, compiled:
        with pytest.raises(jaxmem.BudgetError), jaxmem.guard(budget):
            fn(W)
        assert (fn(W) == want).all()
    assert len(traces) == 1


def test_a_rewrite_does_not_outlive_its_block_and_jax_is_left_as_it_was(budget, capsys):
    gradient = jax.jit(jax.grad(coupled))
    before = temporaries(gradient), jax.grad, jax.vmap, MCMC.run, jax.stages.Compiled.__call__
    with jaxmem.guard(budget, shrink=True):
        got = [gradient(W), gradient(W), jax.grad(coupled)(W)]
        assert temporaries(gradient) < 3 * MIB
    assert capsys.readouterr().err.count("shrunk to") == 2
    assert before == (
        temporaries(gradient),
        jax.grad,
        jax.vmap,
        MCMC.run,
        jax.stages.Compiled.__call__,
    )
    assert_close(got, [gradient(W)] * 3)
    with pytest.raises(jaxmem.BudgetError), jaxmem.guard(budget):
        gradient(W)


def test_an_inner_block_takes_the_place_of_the_outer_one(budget):
    gradient = jax.jit(jax.grad(coupled))
    with jaxmem.guard(budget):
        with jaxmem.guard(budget + 100 * MIB):
            gradient(W)
        with pytest.raises(jaxmem.BudgetError):
            gradient(W)


def test_a_block_guards_its_own_thread_alone(budget):
    gradient, barrier, stock = jax.jit(jax.grad(coupled)), threading.Barrier(3), jax.grad

    def in_step():
        barrier.wait(60)
        try:
            return bool(jnp.isfinite(gradient(W)).all())
        except jaxmem.BudgetError:
            return "stopped"
        finally:
            barrier.wait(60)

    def guarded(shrink):
        with jaxmem.guard(budget, shrink=shrink):
            return in_step()

    with ThreadPoolExecutor(3) as pool:
        runs = pool.submit(guarded, False), pool.submit(guarded, True), pool.submit(in_step)
    assert ([each.result() for each in runs], jax.grad) == (["stopped", True, True], stock)


@pytest.mark.slow
def test_numpyro_is_stopped_by_site_or_shrunk(budget):
    def sample():
        mcmc = MCMC(
            NUTS(models.looped, max_tree_depth=1), num_warmup=1, num_samples=2, progress_bar=False
        )
        mcmc.run(jax.random.key(0), models.Y, width=4096)
        return mcmc.get_samples()["rate"]

    with pytest.raises(jaxmem.BudgetError) as caught, jaxmem.guard(budget):
        sample()
    assert caught.value.report.kind == "mcmc"
    with jaxmem.guard(budget, shrink=True):
        assert sample().shape == (2,)


@pytest.mark.slow
def test_an_mcmc_goes_on_from_its_warm_up_and_does_not_stay_shrunk(budget):
    def sample(mcmc):
        mcmc.warmup(jax.random.key(0), models.Y, width=4096)
        mcmc.run(jax.random.key(1), models.Y, width=4096)
        return mcmc.get_samples()["rate"]

    kernels = [NUTS(models.looped, max_tree_depth=1) for _ in range(2)]
    own, stock = (MCMC(each, num_warmup=1, num_samples=2, progress_bar=False) for each in kernels)
    with jaxmem.guard(budget, shrink=True):
        got = sample(own)
    assert_close(got, sample(stock), 1e-2)
    assert (own.sampler, type(own), {*vars(own)}) == (kernels[0], MCMC, {*vars(stock)})


def test_an_svi_that_is_shrunk_follows_a_change_of_its_optimiser(budget, monkeypatch):
    def model():
        numpyro.factor("fit", coupled(W * numpyro.param("rate", 0.5)))

    def stepped(svi, state):
        return svi.get_params(svi.update(state)[0])["rate"]

    # The shrunk copy is used only where the guard cannot rewrite the finished program.
    monkeypatch.setattr(Guard, "_solution", lambda *_: None)
    svi = SVI(model, lambda: None, numpyro.optim.SGD(0.1), Trace_ELBO())
    with jaxmem.guard(budget, shrink=True):
        state = svi.init(jax.random.key(0))
        assert stepped(svi, state) != 0.5
        assert svi in guarding.current().twins
        svi.optim = numpyro.optim.SGD(0.0)
        assert stepped(svi, state) == 0.5


def test_blocks_may_end_in_any_order_and_be_used_again(budget):
    gradient, tight, wide = jax.jit(jax.grad(coupled)), jaxmem.guard(budget), jaxmem.guard("1GiB")

    def within(block):
        with block:
            yield

    for each in (tasks := [within(tight), within(wide)]):
        next(each)
    for each in tasks:
        each.close()
    assert guarding.current() is None
    with pytest.raises(jaxmem.BudgetError), tight:
        gradient(W)


def test_other_processes_in_the_cgroup_leave_less_room(budget, tmp_path, monkeypatch):
    def use(anonymous):
        (tmp_path / "memory.current").write_text(f"{(anonymous + 500) * MIB}\n")

    (tmp_path / "memory.max").write_text(f"{2048 * MIB}\n")
    (tmp_path / "memory.stat").write_text(f"active_file {200 * MIB}\ninactive_file {300 * MIB}\n")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIPS", tmp_path / "none")
    gradient = jax.jit(jax.grad(coupled))
    use(2000)
    with jaxmem.guard():
        gradient(W)
    use(2045)
    with pytest.raises(jaxmem.BudgetError, match="other processes"), jaxmem.guard():
        gradient(W)
    with jaxmem.guard(shrink=True):
        assert temporaries(gradient) < 3 * MIB


@pytest.mark.parametrize("wrong", ["much", coupled])
def test_a_wrong_budget_is_refused_at_once(wrong):
    with pytest.raises(ValueError, match=r"much|with jaxmem\.guard"):
        jaxmem.guard(wrong)
