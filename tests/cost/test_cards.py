"""XLA's own compiles for cards that are not here. They need the extra `cuda`, and no GPU."""

import functools
import os
import subprocess
import sys

import diffrax
import jax
import jax.numpy as jnp
import pytest
from gpu_programs import GPU_PROGRAMS, as_of_these_figures
from helpers import MIB, W, assert_close, f32, line_of, recommended, rollout
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType
from long_loop import log_prob, log_prob_args

import jaxmem
from jaxmem._src import compat
from jaxmem._src.cost import cards, xla
from jaxmem.testing import assert_fits

A100 = "a100-40gb"


@pytest.fixture(autouse=True)
def card():
    if found := cards.compile_only_devices(cards.CARDS[A100]):
        return found[0]
    stop = pytest.fail if os.environ.get("JAXMEM_TEST_CARDS") else pytest.skip
    return stop('XLA\'s CUDA plugin is not installed: pip install ".[cuda]"')


def peak_on(card, fn, args):
    """XLA's figure, got without jaxmem."""
    on = jax.NamedSharding(jax.sharding.Mesh([card], ["card"]), jax.P())
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on) for x in args]
    memory = jax.jit(fn).lower(*shapes).compile().memory_analysis()
    return memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes


@as_of_these_figures
@pytest.mark.parametrize("name", GPU_PROGRAMS)
def test_the_figures_that_the_estimate_is_held_to_are_xlas(name):
    fn, args, mib = GPU_PROGRAMS[name]
    figure = jaxmem.inspect(fn, args, device=A100).confirmed.peak_bytes
    assert figure == pytest.approx(mib * MIB, rel=0.1, abs=8 * MIB)


def test_the_verdict_and_the_holders_are_xlas(card):
    xla = peak_on(card, jax.value_and_grad(log_prob), log_prob_args())
    report = jaxmem.inspect(log_prob, log_prob_args(), budget=xla - MIB, device=A100)
    assert (report.confirmed.peak_bytes, report.fits) == (pytest.approx(xla, rel=0.001), False)
    assert report.holders[0].bytes == pytest.approx(xla, rel=0.01)
    assert line_of(log_prob, "jnp.roll") in [part.stack[0].line for part in report.holders[0].parts]
    assert recommended(report).peak_bytes < xla / 10
    assert_fits(log_prob, log_prob_args(), xla + MIB, device=card)


@pytest.mark.parametrize("name", [name for name in cards.CARDS if "v100" not in name])  # CUDA 13
def test_every_card_compiles(name):
    def loss(w, x):
        return jnp.sum(jnp.tanh(x @ w) ** 2)

    report = jaxmem.inspect(loss, (f32(1024, 1024), f32(16384, 1024)), device=name)
    assert report.peak_bytes == pytest.approx(report.confirmed.peak_bytes, rel=0.3)


def test_a_plan_for_a_card_fits_there_and_runs_here(card):
    small = jaxmem.shrink(rollout, "2MiB", device=A100)
    assert small.plan(W).confirmed
    assert peak_on(card, jax.value_and_grad(small), (W,)) <= 2 * MIB
    assert_close(jax.jit(jax.grad(small))(W), jax.jit(jax.grad(rollout))(W))


def test_a_solver_with_host_callbacks_compiles_and_still_runs_here():
    def loss(y):
        term, saved = diffrax.ODETerm(lambda t, y, _: -jnp.sin(y)), diffrax.SaveAt(steps=True)
        solved = diffrax.diffeqsolve(
            term, diffrax.Euler(), 0, 1, 0.1, y, saveat=saved, max_steps=99
        )
        return solved.ys[0].sum()

    report = jaxmem.inspect(loss, (f32(100_000),), device=A100)
    assert report.confirmed.peak_bytes > 99 * 400_000
    assert jax.jit(loss)(jnp.zeros(2)) == 0


def test_a_callback_stays_opaque_and_is_never_called():
    def fn(x):
        jax.debug.callback(pytest.fail, x[0], ordered=True)
        return jax.pure_callback(pytest.fail, f32(4096, 4096), x).sum()

    assert jaxmem.inspect(fn, (W,), grad=False, device=A100).confirmed.temp_bytes >= 64 * MIB


def test_arrays_that_are_committed_to_the_cpu_do_not_stand_in_the_way():
    data = jax.device_put(W, jax.devices()[1])
    assert jaxmem.inspect(lambda w: rollout(w * data), (data,), device=A100).confirmed


def test_what_cannot_be_compiled_for_the_card_gets_the_estimate_and_the_reason():
    def fn(x):
        return jax.ffi.ffi_call("not_registered", x)(x)

    report = jaxmem.inspect(fn, (W,), grad=False, device=A100)
    assert (report.confirmed, report.fits) == (None, True)
    assert "not_registered" in report.notes[0]


def test_the_largest_size_for_a_card(card):
    def loss(w, x):
        return jnp.sum(jnp.tanh(jnp.tanh(x @ w) @ w) ** 2)

    def peak(n):
        return peak_on(card, jax.value_and_grad(loss), (f32(512, 512), f32(n, 512)))

    n = jaxmem.largest_size(loss, lambda n: (f32(512, 512), f32(n, 512)), "8GiB", device=A100)
    assert peak(n) <= 2**33 < peak(int(1.02 * n))


def python(*arguments):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("JAX_")}
    command = [sys.executable, "-W", "ignore", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=True)


def test_the_command_is_quiet_without_a_gpu(tmp_path):
    (file := tmp_path / "fit.py").write_text("def loss(x): return x.sum()")
    done = python("-m", "jaxmem", "report", f"{file}:loss", "--args", "f32[9]", "--device", "h100")
    assert "XLA's own figure" in done.stdout
    assert "Traceback" not in done.stderr


def test_a_card_compiles_after_the_plugin_has_given_up_for_lack_of_a_driver():
    script = (
        "import jax.numpy as jnp, jaxmem\n"
        "x = jnp.ones(9)\n"
        "assert jaxmem.inspect(jnp.sum, (x,), device='t4').confirmed\n"
        "assert (x + x).sum() == 18"
    )
    assert not python("-c", script).stdout


def layers(ws, x):
    return jnp.mean(jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, ws)[0] ** 2)


def sharded_layers(mesh, rows=2**16):
    ws, x = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("data")))
    return (
        jax.ShapeDtypeStruct((8, 256, 256), "float32", sharding=ws),
        jax.ShapeDtypeStruct((rows, 256), "float32", sharding=x),
    )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("count", [4, 64])
def test_a_mesh_gets_xlas_figure_for_each_of_its_cards(kind, count):
    axes = ("data",), (kind,)
    here = jax.make_mesh((4,), *axes) if count == 4 else jax.sharding.AbstractMesh((count,), *axes)
    report = jaxmem.inspect(layers, sharded_layers(here), device=A100)
    there = jax.sharding.Mesh(cards.compile_only_devices(cards.CARDS[A100], count), *axes)
    lowered = jax.jit(jax.value_and_grad(layers)).lower(*sharded_layers(there))
    assert report.confirmed.temp_bytes == lowered.compile().memory_analysis().temp_size_in_bytes


def test_the_largest_batch_for_a_mesh_grows_with_the_mesh():
    def largest(count):
        mesh = jax.sharding.AbstractMesh((count,), ("data",))
        make_args = functools.partial(sharded_layers, mesh)
        return jaxmem.largest_size(layers, make_args, "1GiB", device=A100, multiple_of=count)

    assert largest(16) == pytest.approx(8 * largest(2), rel=0.05)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="its XLA needs the card to sort so")
@pytest.mark.parametrize("name", [A100, "l4", "h200"])
def test_a_sort_counts_the_buffers_of_a_real_card(name):
    report = jaxmem.inspect(jnp.argsort, (f32(2**26),), device=name)
    assert report.confirmed.peak_bytes > 2500 * MIB
    assert report.peak_bytes == pytest.approx(report.confirmed.peak_bytes, rel=0.3)


def test_a_figure_for_a_card_is_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(compat, "cache_folder", lambda: tmp_path)
    first = jaxmem.inspect(rollout, (W,), device=A100, budget="1GiB").confirmed
    monkeypatch.setattr(xla, "_known", {})
    monkeypatch.setattr(xla, "memory_analysis", lambda *args: 1 / 0)
    assert jaxmem.inspect(rollout, (W,), device=A100, budget="1GiB").confirmed == first
    assert not jaxmem.inspect(rollout, (W,), device="t4", budget="1GiB").confirmed


def test_what_a_policy_offloads_is_shown_as_on_the_host():
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["product"],
        offload_src="device",
        offload_dst="pinned_host",
    )

    def loss(ws, x):
        layer = jax.checkpoint(
            lambda x, w: jnp.sin(checkpoint_name(x @ w, "product")), policy=policy
        )
        return jax.lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0].sum()

    report = jaxmem.inspect(loss, (f32(16, 256, 256), f32(4096, 256)), device=A100)
    assert report.confirmed.host_bytes == 64 * MIB
    assert "It also keeps 64 MiB on the host." in report.notes
