"""Draws that go to a folder or to the host, and their summaries."""

import errno
import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tracemalloc
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import models
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import MIB, codes, f32, recommended, use_device
from numpyro.infer import HMC, HMCECS, MCMC, NUTS, BarkerMH, DiscreteHMCGibbs

import jaxmem
from jaxmem._src.numpyro.draws import folder as folders
from jaxmem.numpyro import inspect, load_draws, shrink

KEY = jax.random.key(1)
slow = pytest.mark.slow


def field(size=3):
    level = numpyro.sample("level", dist.LogNormal(0.0, 0.5))
    numpyro.deterministic("field", level * jnp.linspace(0, 1, size))


def switched():
    switch = numpyro.sample("switch", dist.Categorical(jnp.ones(3) / 3))
    numpyro.sample("mean", dist.Normal(switch))


def subsampled():
    mean = numpyro.sample("mean", dist.Normal())
    with numpyro.plate("rows", 4, subsample_size=2):
        numpyro.sample("y", dist.Normal(mean), obs=numpyro.subsample(models.Y, 0))


def quick(model=field):
    return HMC(model, step_size=0.2, adapt_step_size=False, trajectory_length=0.4)


def mcmc_of(kernel=None, warmup=5, draws=23, **options):
    options = {"progress_bar": False} | options
    return MCMC(kernel or quick(), num_warmup=warmup, num_samples=draws, **options)


def results_of(mcmc):
    both = [
        (mcmc.get_samples(grouped), mcmc.get_extra_fields(grouped)) for grouped in (False, True)
    ]
    return both, mcmc.last_state.z


def assert_same(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5)


def in_turn(chain):
    return lambda starts: jax.lax.map(chain, starts)


RUNS = {
    "nuts": lambda: mcmc_of(NUTS(field), warmup=30),
    "thinned": lambda: mcmc_of(thinning=4),
    "no warm-up": lambda: mcmc_of(warmup=0),
    "sequential": lambda: mcmc_of(num_chains=3, chain_method="sequential"),
    "vectorized": lambda: mcmc_of(num_chains=3, chain_method="vectorized", thinning=2),
    "parallel": lambda: mcmc_of(num_chains=2, chain_method="parallel"),
    "vmap": lambda: mcmc_of(num_chains=2, chain_method=jax.vmap),
    "own method": lambda: mcmc_of(num_chains=2, chain_method=in_turn),
    "traced arguments": lambda: mcmc_of(jit_model_args=True),
    "own postprocessing": lambda: mcmc_of(postprocess_fn=lambda z: {"twice": 2 * z["level"]}),
    "barker": lambda: mcmc_of(BarkerMH(field)),
    "gibbs": lambda: mcmc_of(DiscreteHMCGibbs(quick(switched))),
    "parallel gibbs": lambda: mcmc_of(DiscreteHMCGibbs(quick(switched)), num_chains=2),
    "subsampled": lambda: mcmc_of(HMCECS(quick(subsampled))),
}


@slow
@pytest.mark.parametrize("name", RUNS)
def test_the_chain_in_a_folder_is_the_stock_chain(name, tmp_path):
    stock, small = RUNS[name](), shrink(RUNS[name](), "8MiB", draws=tmp_path)
    for mcmc in stock, small:
        mcmc.run(KEY)
    assert_same(results_of(small), results_of(stock))
    assert all(isinstance(x, np.memmap) for x in small.get_samples().values())
    stored = load_draws(tmp_path)
    assert_same(stored.get_samples(), stock.get_samples())
    assert_same(stored.get_extra_fields(True), stock.get_extra_fields(True))


@slow
def test_a_potential_with_a_tree_of_parameters_and_extra_fields(tmp_path):
    def kernel():
        return NUTS(potential_fn=lambda z: (z[0] ** 2).sum() + z[1]["b"] ** 2)

    options = {
        "init_params": (jnp.ones(2), {"b": 0.5}),
        "extra_fields": ("num_steps", "adapt_state.step_size", "z_grad"),
    }
    stock, small = mcmc_of(kernel()), shrink(mcmc_of(kernel()), "8MiB", draws=tmp_path)
    for mcmc in stock, small:
        mcmc.run(KEY, **options)
    assert_same(results_of(small), results_of(stock))
    assert [*load_draws(tmp_path).get_samples()] == ["0", "1/b"]


@slow
def test_a_warm_up_and_later_runs_go_on_as_stock_ones_and_overwrite_nothing(tmp_path):
    def three_runs(mcmc):
        mcmc.warmup(KEY, collect_warmup=True)
        kept = [mcmc.get_samples()]
        mcmc.warmup(KEY)
        mcmc.run(jax.random.key(2), extra_fields=("~z.field",))
        kept.append(mcmc.get_samples())
        mcmc.post_warmup_state = mcmc.last_state
        mcmc.run(mcmc.post_warmup_state.rng_key)
        return [*kept, mcmc.get_samples()]

    (tmp_path / "notes.txt").write_text("mine")
    expected = three_runs(mcmc_of())
    assert_same(three_runs(shrink(mcmc_of(), "8MiB", draws=tmp_path)), expected)
    assert sorted(each.name for each in tmp_path.iterdir()) == [
        "notes.txt",
        "run-1",
        "run-2",
        "run-3",
    ]
    assert_same(load_draws(tmp_path).get_samples(), expected[2])
    assert_same(load_draws(tmp_path / "run-1").get_samples(), expected[0])


@slow
def test_site_names_are_text_and_never_paths(tmp_path):
    names = ["../up", "a/b", "A/B", "a_b", "/etc/x", "σ²", "con:*", ".", "x" * 400]

    def model():
        level = numpyro.sample("level", dist.Normal())
        for offset, name in enumerate(names):
            numpyro.deterministic(name, level + offset)
        numpyro.deterministic("empty", jnp.zeros(0))
        numpyro.deterministic("short", level.astype(jnp.bfloat16))

    shrink(mcmc_of(quick(model)), draws=tmp_path / "a b" / "c").run(KEY)
    files = [each for each in tmp_path.rglob("*") if each.is_file()]
    assert {each.parent for each in files} == {tmp_path / "a b" / "c" / "run-1"}
    draws = load_draws(str(tmp_path / "a b" / "c")).get_samples()
    for offset, name in enumerate(names):
        np.testing.assert_allclose(draws[name], draws["level"] + offset, atol=1e-6)
    assert draws["empty"].shape == (23, 0)
    np.testing.assert_array_equal(draws["short"], draws["level"].astype(jnp.bfloat16))


@slow
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_run_that_is_cut_short_keeps_its_stretches_and_counts_them(
    failure, tmp_path, monkeypatch, caplog
):
    def make():
        return mcmc_of(num_chains=2, chain_method="sequential")

    write = folders.Writer.write

    def failing(self, chain, start, stretch):
        if chain == 1 and start >= 4:
            raise failure
        write(self, chain, start, stretch)

    monkeypatch.setattr(folders.Writer, "write", failing)
    small = shrink(make(), "8MiB", draws=tmp_path)
    with pytest.raises((jaxmem.JaxmemError, KeyboardInterrupt)) as raised:
        small.run(KEY, 2**15)
    stored = load_draws(tmp_path)
    words = f"{stored.finished} of the 23 draws of each chain are finished"
    assert 4 <= stored.finished < stored.planned == 23
    assert raised.match(words) and words in caplog.text
    (stock := make()).run(KEY, 2**15)
    expected = {name: x[:, : stored.finished] for name, x in stock.get_samples(True).items()}
    assert_same(stored.get_samples(True), expected)
    assert_same(small.get_samples(True), expected)


KILLED = """
import os, signal, sys, jax, jaxmem
from jaxmem._src.numpyro.draws.folder import Writer
sys.path.append("..")
from test_draws import KEY, mcmc_of
write = Writer.write
def write_and_die(self, chain, start, stretch):
    write(self, chain, start, stretch)
    if start >= 4:
        os.kill(os.getpid(), signal.SIGKILL)
Writer.write = write_and_die
jaxmem.numpyro.shrink(mcmc_of(), "8MiB", draws=sys.argv[1]).run(KEY, 2**15)
"""


@slow
def test_a_killed_process_leaves_its_finished_stretches(tmp_path):
    done = subprocess.run([sys.executable, "-c", KILLED, tmp_path], cwd=Path(__file__).parent)
    assert done.returncode == -signal.SIGKILL
    stored = load_draws(tmp_path)
    (stock := mcmc_of()).run(KEY, 2**15)
    assert 4 <= stored.finished < 23
    assert_same(
        stored.get_samples(), {k: x[: stored.finished] for k, x in stock.get_samples().items()}
    )


def test_what_would_fail_after_the_warm_up_is_refused_before_it(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(jaxmem.JaxmemError, match=r"cannot go to .*file"):
        shrink(mcmc_of(), draws=tmp_path / "file").run(KEY)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=MIB))
    small = shrink(mcmc_of(), draws=tmp_path / "draws")
    with pytest.raises(jaxmem.JaxmemError, match=r"need 92 MiB.* only 1\.0 MiB free"):
        small.run(KEY, MIB)
    assert small.last_state is None and not [*(tmp_path / "draws").rglob("*.*")]
    assert inspect(small, (MIB,)).fits is False


@slow
def test_a_run_that_has_failed_is_not_answered_with_the_one_before(tmp_path):
    small = shrink(mcmc_of(), "8MiB", draws=tmp_path)
    small.run(KEY)
    with pytest.raises(jaxmem.JaxmemError, match="Cannot trace"):
        small.run(KEY, "no size")
    with pytest.raises(jaxmem.JaxmemError, match=r"run-2, has no draws.* name that: .*run-1"):
        load_draws(tmp_path)
    with pytest.raises(jaxmem.JaxmemError, match="holds the draws of one run"):
        shrink(mcmc_of(), draws=tmp_path / "run-1").run(KEY)
    assert_same(load_draws(tmp_path / "run-1").get_samples(), small.get_samples())


@slow
def test_draws_are_on_the_disk_before_the_list_names_them(tmp_path, monkeypatch):
    events, write, replace = [], folders.Writer.write, Path.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(folders.Writer, "write", lambda *args: events.clear() or write(*args))
    synced = []
    monkeypatch.setattr(Path, "replace", lambda *args: synced.append({*events}) or replace(*args))
    shrink(mcmc_of(), "8MiB", draws=tmp_path).run(KEY, 2**15)
    files = {each.stat().st_ino for each in tmp_path.rglob("*.npy")}
    assert len(files) == 3 and len(synced) > 2
    assert all(files <= each for each in synced)


def test_a_wrong_folder_or_subject_is_named(tmp_path):
    for subject, folder in (mcmc_of(), ""), (mcmc_of(), True), (quick(), "draws"):
        with pytest.raises(jaxmem.JaxmemError, match=r"its path|is for an MCMC"):
            shrink(subject, draws=folder)
    with pytest.raises(jaxmem.JaxmemError, match="holds no draws"):
        load_draws(tmp_path)
    for text, words in ('{"version": 2}', "Upgrade jaxmem"), ("{", "damaged"):
        (tmp_path / "draws.json").write_text(text)
        with pytest.raises(jaxmem.JaxmemError, match=words):
            load_draws(tmp_path)


def test_a_folder_of_version_1_opens():
    """Those files were written by the first release of the format. Never write them anew."""
    folder = Path(__file__).parents[1] / "data" / "draws_version_1"
    assert json.loads((folder / "run-1" / "draws.json").read_text())["version"] == 1
    stored = load_draws(folder)
    draws = stored.get_samples(group_by_chain=True)
    assert (stored.finished, stored.planned, draws["field"].shape) == (4, 4, (2, 4, 3))
    np.testing.assert_array_equal(draws["field"][..., -1], draws["level"])
    assert draws["level"].min() > 0
    assert stored.get_extra_fields()["diverging"].tolist() == [False] * 8


@slow
def test_there_is_one_progress_bar(tmp_path, capsys):
    small = shrink(mcmc_of(num_chains=2, chain_method="sequential"), "8MiB", draws=tmp_path)
    small.progress_bar = True
    small.run(KEY, 2**15)
    (bar,) = capsys.readouterr().err.rstrip().split("\n")
    assert re.search(r"warmup: +0%.*sample: 100%.* 28/28", bar, re.DOTALL)


@slow
def test_arviz_and_pickle_read_the_folder(tmp_path):
    arviz = pytest.importorskip("arviz")
    small = shrink(mcmc_of(num_chains=2, chain_method="vectorized"), "8MiB", draws=tmp_path)
    small.run(KEY)
    posterior = arviz.from_numpyro(small).posterior
    assert np.shares_memory(posterior["field"].values, small.get_samples()["field"])
    assert_same(pickle.loads(pickle.dumps(small)).get_samples(), small.get_samples())


@slow
def test_on_an_accelerator_draws_that_do_not_fit_go_to_the_host(monkeypatch, caplog):
    use_device(monkeypatch, shares_host_memory=False)
    stock = mcmc_of()
    assert recommended(inspect(stock, (2**17,), budget="8MiB")).summary.endswith("on the host")
    small = shrink(stock, "8MiB")
    assert inspect(small, (2**17,)).fits
    for size, kind in (2**17, np.ndarray), (3, jax.Array):
        for mcmc in stock, small:
            mcmc.run(KEY, size)
        assert isinstance(small.get_samples()["field"], kind)
        assert_same(results_of(small), results_of(stock))
    assert caplog.text.count("12 MiB of draws go to the host") == 1


# Summaries


def many(size):
    numpyro.sample("x", dist.Normal().expand([size // 4, 4]).to_event())
    numpyro.sample("one", dist.Normal())


@slow
def test_a_summary_in_blocks_is_the_stock_one_in_a_part_of_the_memory(capsys):
    def summarise(mcmc):
        tracemalloc.start()
        mcmc.print_summary(prob=0.8)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return capsys.readouterr().out, peak

    stock = mcmc_of(quick(many), draws=500, num_chains=2, chain_method="vectorized")
    stock.run(KEY, 400)
    (expected, whole), (got, in_blocks) = summarise(stock), summarise(shrink(stock, "4MiB"))
    assert got == expected
    assert in_blocks < 4 * MIB < whole / 4


def test_a_report_counts_the_summary_unless_it_goes_in_blocks():
    mcmc = mcmc_of(quick(many), draws=1000)
    report = inspect(mcmc, (20_000,), budget="1GiB")
    assert (report.fits, codes(report)) == (True, ["large-summary", "stored-draws"])
    assert "print_summary needs 1.3 GiB more" in report.notes[1]
    assert "print_summary" not in str(inspect(shrink(mcmc, "1GiB"), (20_000,)))


# Advice


def test_the_thinning_is_the_least_that_fits():
    def report(thinning):
        mcmc = mcmc_of(NUTS(models.regression), draws=1000, thinning=thinning)
        return inspect(mcmc, (f32(10**6),), budget="300MiB")

    thinning = int(re.search(r"thinning=(\d+)", report(3).findings[0].message)[1])
    assert (report(thinning).fits, report(thinning - 1).fits) == (True, False)


def test_no_site_is_dropped_if_the_rest_is_still_over():
    def twice(size):
        field(size)
        numpyro.deterministic("other", numpyro.sample("scale", dist.Normal()) * jnp.ones(size))

    mcmc = mcmc_of(quick(twice), draws=1000)
    assert "extra_fields" not in str(inspect(mcmc, (10**5,), budget="600MiB"))
    assert "extra_fields" in str(inspect(mcmc, (10**5,), budget="800MiB"))
