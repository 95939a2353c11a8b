"""Devices other than this CPU, without XLA's CUDA plugin. test_cards.py has the tests with it."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from gpu_programs import GPU_PROGRAMS, as_of_these_figures
from helpers import MIB, W, assert_close, coupled, f32, recommended, rollout, use_device
from jax import lax
from numpyro.infer import MCMC, NUTS

import jaxmem
from jaxmem._src.cli.main import main
from jaxmem._src.cost import cards, device, host, xla
from jaxmem._src.cost.estimate import estimate
from jaxmem.testing import assert_fits

GIB = 2**30
JAXS_SHARE = 1 if jax.__version_info__ >= (0, 12) else 0.75
TPU = dataclasses.replace(
    device.GPU, platforms=frozenset({"tpu"}), is_modelled=False, gains_by_unrolling=False
)
TPU_REFUSAL = (
    "RESOURCE_EXHAUSTED: E1000: CompileTimeHbmOom: the total memory required for HLO temporaries "
    "(74.52G) exceeds available HBM (15.75G)"
)


@pytest.fixture(autouse=True)
def no_plugin(monkeypatch):
    monkeypatch.setattr(cards, "compile_only_devices", lambda card, count=1: [])
    for name in cards._SHARE_VARIABLES:
        monkeypatch.delenv(name, raising=False)


def pretend(monkeypatch, rules, times=1):
    """An accelerator whose compiler finds so many times the estimate. Returns what it is asked."""
    asked = []

    def confirm(jaxpr, needs, *placement):
        asked.append(needs)
        temp = int(times * needs.temp_bytes)
        return xla.Confirmed(needs.peak_bytes - needs.temp_bytes + temp, temp)

    use_device(monkeypatch, rules, memory_bytes=16 * GIB)
    monkeypatch.setattr(device.Device, "capacity", lambda self: 12 * GIB)
    monkeypatch.setattr(xla, "confirm", confirm)
    monkeypatch.setattr("jaxmem._src.cost.attribution.at_peak", lambda *args: None)
    return asked


@as_of_these_figures
@pytest.mark.parametrize("name", GPU_PROGRAMS)
def test_the_estimate_for_a_card_is_near_what_xla_compiles_for_it(name):
    fn, args, mib = GPU_PROGRAMS[name]
    report = jaxmem.inspect(fn, args, device="a100-40gb")
    assert report.peak_bytes == pytest.approx(mib * MIB, rel=0.3, abs=8 * MIB)


def test_without_the_plugin_a_report_says_that_it_is_the_estimate():
    report = jaxmem.inspect(rollout, (W,), budget="4MiB", device="A100 40GB")
    assert (report.device, report.confirmed, report.fits) == ("a100-40gb", None, False)
    text = " ".join(str(report).split())
    assert all(words in text for words in ("on a100-40gb", "jaxmem[cuda]", "time (unmeasured)"))
    assert "unmeasured" in report.to_html()
    assert jaxmem.Report.from_dict(report.to_dict()) == report
    with pytest.raises(ValueError, match="plugin is not installed"):
        jaxmem.inspect(rollout, (W,), device="t4", confirm=True)


def test_the_advice_for_a_card_names_the_card_and_keeps_the_gradient():
    how = recommended(jaxmem.inspect(rollout, (W,), budget="4MiB", device="l4")).how
    assert how == 'jaxmem.shrink(rollout, "4MiB", device="l4")'
    small = eval(how)
    assert "not XLA's figure" in str(small.plan(W))
    assert_close(jax.jit(jax.grad(small))(W), jax.jit(jax.grad(rollout))(W))


@pytest.mark.parametrize("target", ["a100", "", 0, ["t4"]])
def test_an_unknown_device_is_refused_at_once(target):
    for call in jaxmem.shrink, lambda fn, device: jaxmem.inspect(fn, (W,), device=device):
        with pytest.raises(ValueError, match="a100-40gb"):
            call(rollout, device=target)


def test_the_command_takes_a_device(tmp_path, capsys):
    (file := tmp_path / "fit.py").write_text("def loss(x): return (x @ x.T @ x).sum()")
    command = ["report", f"{file}:loss", "--args", "f32[70000,70000]", "--device"]
    assert main([*command, "T4"]) == 3
    assert "on t4" in capsys.readouterr().out
    assert main([*command, "p100"]) == 2
    assert "a100-80gb, h100, h200" in capsys.readouterr().err


def test_a_percentage_is_of_what_jax_may_use_of_the_card(monkeypatch):
    def whole(name):
        return jaxmem.inspect(jnp.sin, (1.0,), budget="100%", device=name).budget_bytes

    assert whole("a100-40gb") == pytest.approx(JAXS_SHARE * 39.4 * GIB, rel=0.01)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".95")
    assert whole("t4") == pytest.approx(0.95 * 14.75 * GIB, rel=0.01)
    report = jaxmem.inspect(jnp.sum, (f32(2**31 - 1),), budget="1TiB", device="t4")
    assert "JAX may use only 14 GiB of t4" in report.notes[-1]


def test_maps_in_the_program_are_sized_for_the_named_device_and_only_there():
    @jax.jit
    def rows(xs):
        seen.append(device.default_device().name)
        return jaxmem.map(jnp.sin, xs).sum()

    seen = []
    for target in "h100", None, "h100":
        jaxmem.inspect(rows, (f32(8, 8),), device=target)
    assert [*dict.fromkeys(seen)] == ["h100", "cpu"]


def test_on_a_gpu_the_compiler_gives_every_verdict(monkeypatch):
    pretend(monkeypatch, device.GPU, times=0.01)
    report = jaxmem.inspect(rollout, (W,), budget=MIB)
    assert (report.fits, report.peak_bytes > 4 * MIB) == (True, True)
    assert sum(h.bytes for h in report.holders) == pytest.approx(report.confirmed.peak_bytes, abs=9)
    assert (
        jaxmem.shrink(lambda w: jnp.sin(jnp.outer(w, w) @ jnp.outer(w, w)).sum(), 4 * MIB)
        .plan(W)
        .remedies
        == ()
    )
    assert_fits(rollout, (W,), MIB)
    unasked = jaxmem.inspect(rollout, (W,), budget=MIB, confirm=False)
    assert (unasked.fits, "XLA was not asked" in unasked.notes[0]) == (False, True)


def test_on_a_gpu_an_estimate_far_below_the_budget_is_not_trusted(monkeypatch):
    pretend(monkeypatch, device.GPU)
    assert jaxmem.shrink(jnp.sum).plan(W).confirmed


def test_on_a_gpu_the_recommended_option_has_been_compiled(monkeypatch):
    pretend(monkeypatch, device.GPU, times=3)
    option = recommended(jaxmem.inspect(rollout, (W,), budget=2 * MIB))
    assert option.peak_bytes == jaxmem.shrink(rollout, 2 * MIB).plan(W).peak_bytes <= 2 * MIB


def test_a_gpu_is_asked_with_autotuning_off(monkeypatch):
    use_device(monkeypatch, device.GPU, memory_bytes=GIB)
    options, compile_ = [], jax.stages.Lowered.compile
    spy = lambda lowered, given: options.append(given) or compile_(lowered, given)  # noqa: E731
    monkeypatch.setattr(jax.stages.Lowered, "compile", spy)
    jaxmem.inspect(jnp.sum, (W,), budget=GIB)
    assert options == [{"xla_gpu_autotune_level": 0}]


def test_on_a_tpu_no_estimate_is_trusted(monkeypatch):
    asked = pretend(monkeypatch, TPU, times=57)
    assert not jaxmem.inspect(rollout, (W,), budget="200MiB", confirm=False).fits
    plan = jaxmem.shrink(coupled, "200MiB").plan(W)
    assert (plan.confirmed, plan.remedies) == (True, ("checkpoint-loop",))
    asked.clear()
    jax.eval_shape(lambda xs: jaxmem.map(jnp.sin, xs), f32(7, 5))
    assert asked
    monkeypatch.setattr(xla, "why_not_ask", lambda *args: "it uses an outer axis")
    report = jaxmem.inspect(rollout, (W,))
    assert (report.fits, "can be far off" in report.notes[0]) == (None, True)


@pytest.mark.parametrize("message", [TPU_REFUSAL, "RESOURCE_EXHAUSTED: Out of memory"])
def test_a_compile_that_fails_for_lack_of_memory_means_over(monkeypatch, message):
    def refuse(*args):
        raise jax.errors.JaxRuntimeError(message)

    use_device(monkeypatch, TPU)
    monkeypatch.setattr(device.Device, "capacity", lambda self: 16 * GIB)
    monkeypatch.setattr(jax.stages.Lowered, "compile", refuse)
    for budget in None, "1TiB":
        report = jaxmem.inspect(jnp.sum, (W,), budget=budget, confirm=True)
        assert (report.fits, message in report.notes[0]) == (False, True)
    stated = report.confirmed and round(report.confirmed.temp_bytes / GIB, 2)
    assert stated == (74.52 if "HBM" in message else None)
    with pytest.raises(AssertionError, match="refuses to compile"):
        assert_fits(jnp.sum, (W,), "1GiB")
    with pytest.raises(jaxmem.BudgetError, match="refuses to compile"):
        jaxmem.shrink(jnp.sum)(W)


def test_a_gpus_plan_takes_few_large_steps():
    def loss(x):
        return jnp.sort(jnp.sin(x[:, None] * x), axis=1)[:, 0].sum()

    small = jaxmem.shrink(loss, "4GiB", device="a100-40gb", remedies=["tile"])
    jaxpr = jax.make_jaxpr(small)(f32(40_000))
    lengths = [int(text.split()[0]) for text in str(jaxpr).split("length=")[1:]]
    assert 0 < max(lengths) < 64


def test_a_gpu_waits_for_the_host_at_each_test_of_a_while_loop():
    def seconds(stop):
        loop = jax.make_jaxpr(lambda x, n: lax.fori_loop(0, stop(n), lambda i, u: u + 1, x))
        return estimate(loop(1.0, 100), device.GPU).seconds

    assert seconds(lambda n: n) > 2 * seconds(lambda n: 100)


def a_gpu(stats, kind="NVIDIA Z1", **attributes):
    known = {"platform": "gpu", "device_kind": kind, "client": None, "memory_stats": lambda: stats}
    return device.of_handle(types.SimpleNamespace(**known, **attributes))


def test_a_gpus_memory_is_its_allocators():
    gpu = a_gpu({"bytes_limit": 100 * MIB, "bytes_in_use": 95 * MIB}, "Tesla T4")
    assert (gpu.budget_bytes(None), gpu.free_bytes()) == (80 * MIB, 5 * MIB)


@pytest.mark.parametrize("stats", [None, {}, {"bytes_limit": 0}])
def test_a_gpu_whose_allocator_does_not_tell_is_not_given_the_hosts_ram(stats, monkeypatch):
    monkeypatch.setattr(host, "capacity", lambda: 2**40)
    assert a_gpu(stats, device_memory_bytes_limit=8 * GIB).capacity() == JAXS_SHARE * 8 * GIB
    assert a_gpu(stats, "NVIDIA L4").capacity() == pytest.approx(JAXS_SHARE * 22.1 * GIB, rel=0.01)
    with pytest.warns(RuntimeWarning, match="Z1 does not say how much memory"):
        assert a_gpu(stats).capacity() < 16 * GIB


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/slurm/job:7/step/task", {"slurm/job:7": 2**20, "slurm/job:7/step/task": "max"}),
        ("0::/a/b", {"a": 2**21, "a/b": 2**20, "other": 5}),
        ("5:cpu:/x\n4:memory,pids:/job/task", {"memory": 2**63 - 4096, "memory/job": 2**20}),
        ("4:memory:/docker/abc", {"memory": 2**20}),  # the container sees only its own group
        (None, {".": 2**20}),
    ],
)
def test_a_limit_on_any_ancestor_of_the_cgroup_binds(membership, files, tmp_path, monkeypatch):
    for folder, limit in files.items():
        name = "memory.limit_in_bytes" if folder.startswith("memory") else "memory.max"
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / name).write_text(f"{limit}\n")
    if membership:
        (tmp_path / "cgroup").write_text(membership + "\n")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIPS", tmp_path / "cgroup")
    assert jaxmem.inspect(jnp.sin, (1.0,), budget="100%").budget_bytes == 2**20


def model():
    numpyro.factor("fit", rollout(numpyro.sample("w", dist.Normal(W))))


def run_of(chain_method):
    return MCMC(NUTS(model), num_warmup=1, num_samples=1, num_chains=4, chain_method=chain_method)


@pytest.mark.parametrize(
    ("chain_method", "target", "at_once"),
    [
        (lambda fn: lambda starts: lax.map(fn, starts), None, 1),
        (lambda fn: lambda starts: lax.map(fn, starts, batch_size=2), None, 2),
        (lambda fn: jax.jit(jax.vmap(fn)), None, 4),
        (lambda fn: jax.pmap(fn), None, 4),
        (lambda fn: jax.pmap(fn), "t4", 1),
    ],
)
@pytest.mark.filterwarnings("ignore:Disabling progress bar")
def test_a_callable_chain_method_counts_as_what_it_does(chain_method, target, at_once):
    report = jaxmem.numpyro.inspect(run_of(chain_method), device=target)
    assert report.temp_bytes == pytest.approx(at_once * 2 * 400 * W.nbytes, rel=0.1)


def test_a_sampler_is_shrunk_for_a_card_and_reported_on_for_it():
    small = jaxmem.numpyro.shrink(NUTS(model), "4MiB", device="h100")
    report = jaxmem.numpyro.inspect(small)
    assert (report.device, report.fits) == ("h100", True)
    how = recommended(jaxmem.numpyro.inspect(model, budget="4MiB", device="h100")).how
    assert how == 'jaxmem.numpyro.shrink(NUTS(model), "4MiB", device="h100")'


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("H100 80GB", "h100"),
        ("NVIDIA A100 80GB PCIe", "a100-80gb"),
        ("a100_40gb", "a100-40gb"),
        ("4090", "rtx-4090"),
        ("A6000", "rtx-a6000"),
        ("V100", "v100"),
        ("NVIDIA H200 141GB HBM3e", "h200"),
        *((card.kind, name) for name, card in cards.CARDS.items()),
    ],
)
def test_a_card_is_known_by_the_names_that_people_type(typed, name):
    assert cards.listed_as(typed) == name


@pytest.mark.parametrize(
    ("typed", "guess"),
    [
        ("A100", "'a100-40gb' or 'a100-80gb'"),
        ("H100 40GB", "'h100'"),
        ("8xH100", "'h100'"),
        ("rtx-4080", "'rtx-4090'"),
    ],
)
def test_a_name_that_is_nearly_right_gets_a_suggestion(typed, guess):
    with pytest.raises(ValueError, match=f"Did you mean {guess}"):
        cards.listed_as(typed)


def test_a_card_that_is_not_listed_is_described_by_what_it_reports():
    stats = {"bytes_limit": 8 * GIB}
    old = a_gpu(stats, "NVIDIA GeForce RTX 2060", compute_capability="7.5", core_count=30)
    new = a_gpu(stats, "NVIDIA H100 PCIe", compute_capability="9.0", core_count=114)
    assert (old.has_triton, new.has_triton, new.blas_workspace_bytes) == (False, True, 32 * MIB)
    assert new.speeds.byte < device.GPU.speeds.byte < old.speeds.byte
    assert old.capacity() == 8 * GIB


@pytest.mark.parametrize(("pool", "piece", "free"), [(100, 30, 60), (100, 10, 10), (70, 10, 60)])
def test_memory_in_pieces_serves_only_what_fits_a_piece(pool, piece, free):
    stats = {"bytes_limit": 100, "bytes_in_use": 40, "pool_bytes": pool}
    assert a_gpu(stats | {"largest_free_block_bytes": piece}).obtainable_bytes(20) == free


def test_a_workspace_that_may_not_fit_is_told_of():
    def notes(budget):
        return jaxmem.inspect(jnp.fft.fft, (f32(2**24),), device="l4", budget=budget).notes

    assert any("cuFFT takes a workspace at" in note for note in notes("400MiB"))
    assert not any("cuFFT" in note for note in notes("4GiB"))
