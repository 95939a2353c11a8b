"""`%load_ext jaxmem`, in a shell of IPython's and in a real kernel."""

import gc
import json
import re
import sys
from pathlib import Path

import jax
import nbclient
import nbformat
import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import jaxmem
from jaxmem._src.cli.main import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "notebook.ipynb"
MODEL = """\
import jax, jax.numpy as jnp
def loss(w):
    return jax.lax.fori_loop(0, 2000, lambda i, u: jnp.sin(u[::-1] * w), w).sum()
w, gradient = jnp.linspace(0, 1, 4096), jax.jit(jax.grad(loss))
"""


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    yield shell
    shell.run_cell("%unload_ext jaxmem")
    shell.reset()
    InteractiveShell.clear_instance()


@pytest.fixture
def run(shell):
    """Runs cells, and returns the last one's error. `{budget}` leaves 40 MiB."""
    gc.collect()
    budget = sum(x.nbytes for x in jax.live_arrays()) + 40 * 2**20

    def run(*cells):
        results = [shell.run_cell(c.replace("{budget}", str(budget)), True) for c in cells]
        for each in results[:-1]:
            each.raise_error()
        return results[-1].error_in_exec

    return run


def test_a_cell_is_stopped_with_its_line_and_the_variables_that_hold_arrays(run, shell, capsys):
    set_up = "%load_ext jaxmem", "%jaxmem --budget {budget}", MODEL
    error = run(*set_up, "table = jnp.ones(2**21)", "jnp.zeros(2**20)", "x = 1\ngradient(w)")
    printed = " ".join(capsys.readouterr().out.split())
    assert isinstance(error, jaxmem.BudgetError)
    assert "In[6]:2 gradient(w)" in printed and "In[3]:3" in printed
    assert "8.0 MiB in table; 4.0 MiB in _, Out[5]" in printed
    assert "%jaxmem --shrink --budget" in printed
    assert "Traceback" not in printed and "_src" not in printed
    assert shell.user_ns["x"] == 1


def test_the_advice_works_and_off_ends_it(run, capsys):
    stock = jax.grad
    error = run("%load_ext jaxmem", "%jaxmem --budget {budget}", MODEL, "gradient(w)")
    capsys.readouterr()
    assert not run(error.report.options[0].how, "small = gradient(w)")
    (line,) = capsys.readouterr().out.splitlines()
    assert re.match(r"jaxmem: In\[6\]:1  loss: .*shrunk to", line)
    assert not run("%jaxmem off", "assert jnp.allclose(small, gradient(w), atol=1e-4)")
    assert jax.grad is stock


def test_loading_twice_and_an_interruption_leave_one_guard(run):
    stock = jax.grad
    run("from jax import grad", "%load_ext jaxmem", "%load_ext jaxmem", "%reload_ext jaxmem")
    interrupted = "def stop(w): raise KeyboardInterrupt\njax.grad(stop)(w)"
    assert isinstance(run("%jaxmem --budget {budget}", MODEL, interrupted), KeyboardInterrupt)
    assert isinstance(run("gradient(w)"), jaxmem.BudgetError)
    assert not run("%jaxmem --shrink --budget {budget}", "grad(loss)(w)", "%unload_ext jaxmem")
    assert jax.grad is stock


def test_a_cell_that_fitted_is_stopped_once_the_variables_have_grown(run):
    cell = "jnp.cumsum(jnp.ones(2**21)).sum()"
    assert not run("%load_ext jaxmem", "%jaxmem --budget {budget}", MODEL, cell)
    error = run("held = jax.device_put(__import__('numpy').ones(9 * 2**20, 'f'))", cell)
    assert "36 MiB in held" in " ".join(error.report.notes)
    assert not run("del held", cell)


def test_it_takes_the_flags_of_jaxmem_run(run, tmp_path, capsys):
    file = tmp_path / "stop.json"
    run("%load_ext jaxmem", f"%jaxmem --budget {{budget}} -o '{file}' # why", MODEL, "gradient(w)")
    assert json.loads(file.read_text())["reports"][0]["fits"] is False
    leak = "f = jax.jit(jnp.sin)\nkept = [f(w) for _ in range(25)]"
    with pytest.warns(RuntimeWarning, match="growing-arrays"):
        run("%jaxmem --watch", leak)
    assert "growing-arrays" in capsys.readouterr().out


@pytest.mark.parametrize("line", ["--budget lots", "--shrnk", "on", "--budget '2"])
def test_a_wrong_line_is_refused_and_the_guard_stays(line, run):
    assert isinstance(
        run("%load_ext jaxmem", "%jaxmem --budget {budget}", f"%jaxmem {line}"), UsageError
    )
    assert isinstance(run(MODEL, "gradient(w)"), jaxmem.BudgetError)


@pytest.mark.parametrize("command", ["run", "report"])
def test_the_commands_say_what_to_do_with_a_notebook(command, capsys):
    assert main([command, str(EXAMPLE)]) == 2
    assert "%load_ext jaxmem" in capsys.readouterr().err


@pytest.mark.slow
def test_the_example_runs_in_a_real_kernel():
    notebook = nbformat.read(EXAMPLE, 4)
    nbclient.NotebookClient(notebook, timeout=300).execute()
    stopped, shrunk = (cell.outputs for cell in notebook.cells if "mcmc.run(" in cell.source)
    page, error = (each for each in stopped if each.output_type != "stream")
    assert "In[" in page.data["text/html"] and "loop-residuals" in page.data["text/html"]
    assert (error.ename, len(error.traceback)) == ("BudgetError", 2)
    assert "shrunk to" in "".join(each.get("text", "") for each in shrunk)
