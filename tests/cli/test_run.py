"""`jaxmem run`, each case in a process of its own."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
from helpers import import_nnx

pytestmark = pytest.mark.slow

LOSS = """
import jax, jax.numpy as jnp
def loss(w, steps=400, shift=0.0):
    return jax.lax.fori_loop(0, steps, lambda i, u: u + 0.01 * jnp.sin(u * w + shift), w).mean()
w = jnp.linspace(0.1, 0.9, 4096)
"""


@pytest.fixture
def run(tmp_path):
    def run(*words, script, prefix=(sys.executable, "-m", "jaxmem", "run"), its_own=()):
        (tmp_path / "sub folder").mkdir(exist_ok=True)
        (tmp_path / "sub folder" / "träin.py").write_text(script, encoding="utf-8")
        command = [*prefix, *words, os.path.join("sub folder", "träin.py"), *its_own]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
        return done.returncode, done.stdout, done.stderr

    return run


def with_loss(text):
    return LOSS + textwrap.dedent(text)


@pytest.mark.parametrize("ending", ["", "sys.exit(7)", "sys.exit('no')", "1 / 0", "def ("])
def test_it_runs_a_script_as_python_does(run, ending):
    script = "import sys\nprint(__name__, __file__, sys.argv, sys.path[0], 'jax' in sys.modules)\n"
    script += ending
    own = {"script": script, "its_own": ("--budget", "--", "-o", "x")}
    status, out, err = run(**own)
    assert (status, out, err.partition("\njaxmem:")[0]) == run(prefix=[sys.executable], **own)
    assert "saw no JAX program" in err


def test_it_stops_before_a_program_that_is_too_large(run, tmp_path):
    script = "import os; os.environ['JAX_ENABLE_X64'] = '1'" + with_loss("""
        from jax import grad
        print(grad(loss)(w, 2).dtype)
        try:
            jax.jit(jax.value_and_grad(loss), static_argnums=1)(w, 10**9)
        except Exception:
            pass
        print("not reached")
    """)
    status, out, err = run("-o", "out.json", script=script)
    assert (status, out) == (3, "float64\n")
    for words in "stopped at träin.py:10", "1,000,000,000 steps", "jaxmem run --shrink", "summary":
        assert words in err
    reports = json.loads((tmp_path / "out.json").read_text())["reports"]
    assert [report["fits"] for report in reports] == [True, False]


@pytest.mark.parametrize(
    "call",
    [
        "jax.grad(loss)(w)",
        "jax.jit(jax.vmap(jax.grad(loss)))(jnp.stack([w, w]))",
        "jax.jit(jax.jacrev(lambda p: jnp.sin(p * w[:2000])))(1.0)",
        "jax.hessian(lambda x: jnp.sqrt((x[:, None] - x) ** 2 + 1).sum())(w[::40]) ** 2",
        "jax.grad(unrolled)(w)",
        "jax.jit(lambda x: jnp.sort(jnp.sin(data[:, None] * x))[:, 0], donate_argnums=0)(+w * 2)",
    ],
)
def test_any_program_is_stopped_or_shrunk_to_the_same_result(run, call):
    script = with_loss(f"""
        data = w[::-1]
        def unrolled(w):
            u = w
            for _ in range(100):
                u = jnp.sin(u * w)
            return u.sum()
        print(f"{{({call}).sum():.3e}}")
    """)
    status, out, err = run("--budget", "1.5MiB", script=script)
    assert (status, out, "stopped at träin.py" in err) == (3, "", True)
    status, out, err = run("--budget", "1.5MiB", "--shrink", script=script)
    assert (status, out) == run(prefix=[sys.executable], script=script)[:2]
    assert ("shrunk to" in err, "not judged" in err) == (True, False)


@pytest.mark.parametrize("words", [(), ("--shrink", "--budget", "1MiB")])
def test_the_users_code_runs_as_often_and_sees_what_has_changed(run, words):
    script = with_loss("""
        import functools, itertools, threading, types
        batches, calls, metrics = itertools.count(), [], []
        settings = types.SimpleNamespace()
        basis = functools.cache(jnp.eye)
        @jax.custom_vjp
        def reverse(x): return x
        reverse.defvjp(lambda x: (x, None), lambda _, g: (calls.append(0) or -strength * g,))
        def objective(w):
            calls.append(1)
            thread = threading.Thread(target=print, args=["from a thread"])
            thread.start(), thread.join()
            value = loss(reverse(w), settings.steps, next(batches)) + (basis(8) @ w[:8]).sum()
            metrics.append(value > 0)
            return value if value > 0 else -value
        for strength, settings.steps in (1.0, 2), (2.0, 400), (3.0, 400), (3.0, 500):
            print(f"{jax.grad(objective)(w).sum():.3f}")
        print(f"{jax.jit(jax.grad(lambda w: loss(reverse(w), 400, next(batches))))(w).sum():.3f}")
        print(calls, next(batches), metrics, type(basis(8)))
    """)
    status, out, err = run(*words, script=script)
    assert (status, out) == run(prefix=[sys.executable], script=script)[:2]
    assert ("shrunk to" in err, len(err.splitlines()) < 5) == (bool(words), not words)


@pytest.mark.parametrize("words", [("--budget", "100MiB"), ("--shrink", "--budget", "3MiB")])
def test_a_stored_metric_is_an_array_and_settings_inside_a_gradient_hold(run, words):
    script = with_loss("""
        import collections, types
        log, state, Pair = {}, types.SimpleNamespace(), collections.namedtuple("Pair", "a b")
        def objective(w):
            value = jnp.tanh(w[:1000, None] * w[:1000]).sum() + loss(w)
            metric = jax.lax.stop_gradient(value)
            log["loss"], log["pair"], state.all = metric, Pair(metric + 1, 2), [metric * 2]
            with jax.threefry_partitionable(False):
                noise = jax.random.normal(jax.random.key(metric.astype(int) // 10**7), (4,))
            return value * noise.sum()
        print(f"{jax.grad(objective)(w).sum():.3e}")
        for x in log["loss"], log["pair"].a, state.all[0]:
            print(type(x), jax.device_put(x).sharding, f"{x:.3e}")
    """)
    assert run(*words, script=script)[:2] == run(prefix=[sys.executable], script=script)[:2]


def test_a_script_that_fits_is_as_under_python_where_it_fetches_raises_or_debugs(run):
    script = with_loss("""
        log, table = {}, lambda s: jnp.tanh(s * w[:500, None] - w[:500]).sum()
        def stops(s):
            log["fetched"] = jax.device_get(jax.lax.stop_gradient(table(s)))
            log["last"] = jax.lax.stop_gradient(table(2 * s))
            raise RuntimeError
        for fn, is_debugged in (stops, False), (lambda s: jnp.log(-table(s) ** 2), True):
            try:
                with jax.debug_nans(is_debugged):
                    jax.grad(fn)(0.5)
            except Exception as error:
                print(type(error))
        print(type(log["fetched"]), type(jax.device_put(log["last"])))
    """)
    plain = run(prefix=[sys.executable], script=script)[:2]
    assert run("--shrink", "--budget", "12MiB", script=script)[:2] == plain


@pytest.mark.parametrize("call", ["step(rates)", "step.lower(rates).compile()(rates)"])
def test_a_program_is_judged_with_its_compiler_options(run, call):
    script = with_loss(f"""
        total = lambda rates: sum(loss(w * rate) for rate in rates)
        options = {{"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}}
        rates = jnp.ones(6)
        for step in jax.jit(jax.grad(total), compiler_options=options), jax.jit(jax.grad(total)):
            print({call}.shape)
    """)
    assert run("--budget", "40MiB", script=script)[:2] == (3, "(6,)\n")


@pytest.mark.parametrize("call", ["jax.grad(kept)(w)", "jax.jit(jax.grad(kept))(w)"])
def test_jaxs_coming_form_of_checkpoint_is_stopped_or_shrunk_too(run, call):
    script = with_loss(f"""
        if "jax_remat3" in jax.config.values:
            jax.config.update("jax_remat3", True)
        step = jax.checkpoint(lambda u, _: (u + 0.01 * jnp.sin(u * w), None))
        kept = lambda w: jax.lax.scan(step, w, length=400)[0].mean()
        print(f"{{{call}.sum():.3e}}")
    """)
    assert run("--budget", "1.5MiB", script=script)[:2] == (3, "")
    plain = run(prefix=[sys.executable], script=script)[:2]
    assert run("--budget", "1.5MiB", "--shrink", script=script)[:2] == plain


def test_a_program_that_cannot_be_judged_is_called_so_or_raises(run, monkeypatch):
    script = with_loss("""
        from jaxmem._src.rewrites import steps
        steps.estimate = lambda *args: 1 / 0
        print(jax.jit(jax.grad(loss))(w).shape)
    """)
    status, out, err = run("--budget", "1MiB", script=script)
    assert (status, out, "ZeroDivisionError" in err) == (1, "", True)
    monkeypatch.delenv("JAXMEM_STRICT")
    status, out, err = run("--budget", "1MiB", script=script)
    assert (status, out, "loss: not judged" in err.partition("summary")[2]) == (
        0,
        "(4096,)\n",
        True,
    )


def test_a_shrunk_program_keeps_its_sharding_its_prints_and_its_refs(run):
    script = "import jax; jax.config.update('jax_num_cpu_devices', 2)" + with_loss("""
        count, mesh = jax.new_ref(jnp.zeros(())), jax.sharding.Mesh(jax.devices(), ["rows"])
        @jax.jit
        def counted(w):
            count[...] += 1
            jax.debug.print("step {}", count[...], ordered=True)
            return jax.grad(loss)(w)
        print(f"{counted(w).sum():.4f} {counted(w).sum():.4f}", count[...])
        spread = jax.jit(jax.grad(loss))(jax.device_put(w, jax.NamedSharding(mesh, jax.P("rows"))))
        print(f"{spread.sum():.4f}", spread.sharding.spec)
    """)
    status, out, err = run("--shrink", "--budget", "1MiB", script=script)
    assert (status, out) == run(prefix=[sys.executable], script=script)[:2]
    assert err.partition("summary")[2].count("shrunk to") == 2


def test_the_guard_keeps_no_array_alive(run):
    script = with_loss("""
        import gc
        for step in range(6):
            data = w + step
            jax.grad(lambda w: loss(w, 400 if step % 2 else 4, data))(w)
            jax.jit(lambda: data * 2)()
            gc.collect()
            print(sum(x.shape == w.shape for x in jax.live_arrays()))
    """)
    plain = run(prefix=[sys.executable], script=script)[1].split()
    guarded = run("--shrink", "--budget", "1MiB", script=script)[1].split()
    assert int(guarded[-1]) <= int(plain[-1])


def test_what_cannot_be_shrunk_is_stopped_with_the_least(run):
    script = with_loss("jax.grad(lambda w: jnp.linalg.cholesky(jnp.diag(w)).sum())(w[:1000])")
    status, _, err = run("--shrink", "--budget", "5MiB", script=script)
    assert (status, "The least that it can be brought to" in err) == (3, True)


def test_arrays_that_are_live_count_and_are_named(run):
    script = with_loss("""
        step, history = jax.jit(lambda x: x + 1), [jnp.zeros(2**18)]
        for _ in range(7):
            history.append(step(history[-1]))
        print("made")
        jnp.cos(history[0])
    """)
    status, out, err = run("--budget", "8.5MiB", script=script)
    assert (status, out, "stopped at träin.py:11" in err) == (3, "made\n", True)
    assert "arrays from träin.py:9" in " ".join(err.partition("live-arrays")[2].split())


def test_running_out_of_memory_all_the_same_is_explained(run):
    script = with_loss("""
        @jax.jit
        def step(w):
            return jax.grad(loss)(w, 2 * 10**7)
        float(step(jnp.tile(w, 1000))[0])
    """)
    status, _, err = run("--budget", "1e30", script=script)
    report = err.partition("jaxmem: out of memory at träin.py:10")[2]
    assert (status, "20,000,000 steps" in report, "--shrink --budget" in report) == (
        1,
        True,
        True,
    )


def test_so_it_is_if_the_function_that_failed_is_gone(run):
    line = "float(jax.jit(lambda w: jax.grad(loss)(w, 2 * 10**7))(jnp.tile(w, 1000))[0])"
    err = run("--budget", "1e30", script=with_loss(line))[2]
    assert "20,000,000 steps" in err.partition("jaxmem: out of memory")[2]


def test_a_while_loop_is_named_or_reversed(run):
    script = with_loss("""
        def halved(x): return jax.lax.while_loop(lambda u: u > 1, lambda u: u / 2, x)
        print(jax.grad(halved)(7.0))
    """)
    status, _, err = run(script=script)
    assert (status, "while_loop at träin.py:7" in " ".join(err.split())) == (1, True)
    assert "transformations.py" not in err.rpartition("Traceback")[2]
    assert run("--shrink", script=script)[:2] == (0, "0.125\n")


@pytest.mark.parametrize("line", ["from jaxmem import shrink", "import jaxmem.numpyro"])
def test_a_script_may_import_jaxmem_before_jax(run, line):
    assert run(script=f"{line}\nprint('done')")[:2] == (0, "done\n")


def test_jaxmems_own_compiles_are_not_stopped(run):
    script = with_loss("import jaxmem; print(jaxmem.inspect(loss, (w,), confirm=True).fits)")
    assert run("--budget", "1MiB", script=script)[:2] == (0, "True\n")


def test_flax_and_equinox_are_caught_and_a_failure_keeps_the_old_file(run, tmp_path):
    import_nnx()
    script = with_loss("""
        import equinox as eqx
        from flax import nnx
        def with_equinox(model): return loss(model[0])
        def with_flax(model, dropout): return loss(dropout(model.kernel[0]))
        eqx.filter_jit(eqx.filter_grad(with_equinox))((w, "static"))
        dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        nnx.grad(with_flax)(nnx.Linear(1, 4096, rngs=nnx.Rngs(0)), dropout)
        assert dropout.rngs.count[...] == 1
        raise ValueError("in the end")
    """)
    (tmp_path / "old.html").write_text("old")
    status, _, err = run("--shrink", "--budget", "1MiB", "-o", "old.html", script=script)
    summary = err.partition("ValueError: in the end")[2]
    assert (status, (tmp_path / "old.html").read_text()) == (1, "old")
    assert ("with_flax:" in summary, summary.count("shrunk to")) == (True, 2)


def test_numpyro_runs_are_stopped_or_shrunk(run):
    script = with_loss("""
        import numpyro, numpyro.distributions as dist
        from numpyro.infer import HMC, MCMC, SVI, Trace_ELBO, autoguide
        def model():
            numpyro.factor("f", loss(w * numpyro.sample("x", dist.Normal())))
        kernel = HMC(model, step_size=1.0, trajectory_length=1)
        mcmc = MCMC(kernel, num_warmup=0, num_samples=2, progress_bar=False)
        mcmc.run(jax.random.key(0))
        svi = SVI(model, autoguide.AutoDelta(model), numpyro.optim.Adam(0.1), Trace_ELBO())
        state, _ = jax.jit(svi.update)(svi.init(jax.random.key(0)))
        print(mcmc.get_samples()["x"].shape, *svi.get_params(state))
    """)
    status, out, err = run("--budget", "1MiB", script=script)
    assert (status, out, "the run needs" in err) == (3, "", True)
    status, out, err = run("--budget", "1MiB", "--shrink", script=script)
    assert (status, out, "shrunk" in err.partition("summary")[2]) == (0, "(2,) x_auto_loc\n", True)


MODEL = """
import functools, jax, jax.numpy as jnp, numpyro, numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
ones, calls = functools.cache(jnp.ones), []
def model(shape, rows=0):
    calls.append(1)
    slope = numpyro.sample("slope", dist.Normal().expand(shape))
    numpyro.deterministic("line", slope.sum() * ones(rows))
    numpyro.sample("y", dist.Normal(ones((50, 3)) @ slope), obs=ones(50))
mcmc = MCMC(NUTS(model), num_warmup=2, num_samples=100, progress_bar=False)
"""


def test_a_healthy_model_runs_as_often_as_under_python(run):
    script = (
        MODEL + "mcmc.run(jax.random.key(0), (3,)); print(calls, mcmc.get_samples()['slope'][-1])"
    )
    status, out, err = run(script=script)
    assert (status, out) == run(prefix=[sys.executable], script=script)[:2]
    assert len(err.strip().splitlines()) == 2


def test_a_wrong_likelihood_is_told_in_full_before_the_fit(run):
    script = MODEL + "mcmc.run(jax.random.key(0), (3, 1)); raise SystemExit('fitted')"
    before = run(script=script)[2].partition("fitted")[0]
    assert (before.count("At träin.py:9"), "the result is wrong" in before) == (1, True)


def test_draws_that_could_not_be_gathered_stop_the_run_before_it_samples(run):
    script = MODEL + "mcmc.run(jax.random.key(0), (3,), 2**14)"
    status, _, err = run("--shrink", "--budget", "10MiB", script=script)
    assert (status, "stored-draws" in err, 'site "line"' in err) == (3, True, True)


def test_where_a_library_runs_the_sampler_the_report_names_the_users_line(run, tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "sampling.py").write_text(
        textwrap.dedent(f"""
        import jax, tempfile
        from numpyro.infer import MCMC, NUTS
        def sample():
            with tempfile.NamedTemporaryFile("w") as file:
                file.write({LOSS!r})
            exec(compile({LOSS!r}, file.name, "exec"), generated := {{}})
            kernel = NUTS(potential_fn=generated["loss"])
            mcmc = MCMC(kernel, num_warmup=1, num_samples=1, progress_bar=False)
            mcmc.run(jax.random.key(0), init_params=generated["w"])
        """)
    )
    script = f"import sys; sys.path.append({str(folder)!r})\nimport sampling\nsampling.sample()"
    status, _, err = run("--budget", "4MiB", script=script)
    assert (status, "the loop at träin.py:3" in " ".join(err.split())) == (3, True)
    assert ("jaxmem run --shrink" in err, "mcmc" in err, "fori_loop(0" in err) == (
        True,
        False,
        False,
    )


def test_watch_needs_no_edit(run):
    script = with_loss("""
        class Model:
            @jax.jit
            def unused(self): ...
        step, history = jax.jit(jax.grad(lambda w: loss(w, 2))), []
        step.lower(w)
        for _ in range(25):
            history.append(step(w))
    """)
    status, out, _ = run("--watch", "--format", "json", script=script)
    (finding,) = json.loads(out)["reports"][-1]["findings"]
    assert (status, finding["code"], finding["bytes"]) == (0, "growing-arrays", 4 * 4096)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--budget", "much"], "as a size"),
        (["-o", "nowhere/x"], "no folder"),
        (["gone.py"], "not exist"),
    ],
)
def test_wrong_usage_is_told_before_the_script_runs(run, words, message):
    status, out, err = run(*words, script="print('ran')")
    assert (status, out, message in err) == (2, "", True)


def test_importing_jaxmem_patches_nothing():
    script = "import jax; was = {**vars(jax)}; from jaxmem import *; assert jax.grad is was['grad']"
    subprocess.run([sys.executable, "-c", script], check=True)
