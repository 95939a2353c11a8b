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
    assert "saw no jax.grad" in err


def test_it_stops_before_a_gradient_that_is_too_large(run, tmp_path):
    script = "import os; os.environ['JAX_ENABLE_X64'] = '1'" + with_loss("""
        from jax import grad
        print(grad(loss)(w, 2).dtype)
        def branchy(x):
            print("called")
            return x if x > 0 else -x
        grad(branchy)(1.0)
        try:
            jax.jit(jax.value_and_grad(loss), static_argnums=1)(w, 10**9)
        except Exception:
            pass
        print("not reached")
    """)
    status, out, err = run("-o", "out.json", script=script)
    assert (status, out) == (3, "float64\ncalled\n")
    for words in "branchy is not analysed", "1,000,000,000 steps", "jaxmem run --shrink", "summary":
        assert words in err
    assert [r["fits"] for r in json.loads((tmp_path / "out.json").read_text())["reports"]] == [
        True,
        False,
    ]


def test_shrink_gives_the_same_output_although_what_is_closed_over_changes(run):
    script = with_loss("""
        for step in range(3):
            data, scale = jnp.full(4096, step / 3), 1.0 + (step == 2)
            print(f"{jax.grad(lambda w: scale * loss(w, shift=data))(w).sum():.4f}")
        print(f"{jax.vmap(jax.grad(loss))(jnp.stack([w, w])).sum():.4f}")
    """)
    status, out, err = run("--shrink", "--budget", "1MiB", script=script)
    assert (status, out) == run(prefix=[sys.executable], script=script)[:2]
    assert err.partition("summary")[2].count("shrunk to") == 2
    status, _, err = run("--shrink", "--budget", "1KiB", script=script)
    assert (status, "The least that it can be brought to" in err) == (3, True)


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
    assert [name in summary for name in ("with_equinox:", "with_flax:")] == [True, True]
    assert summary.count("shrunk to") == 2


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
    assert (status, out, err.partition("summary")[2].count("shrunk")) == (0, "(2,) x_auto_loc\n", 2)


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
