import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from rich.console import Console

from jaxmem._src import progress
from jaxmem._src.cli.main import main

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "long_loop.py")
MODEL = """
import jax
import jax.numpy as jnp

def loss(w, steps=100):
    return jax.lax.fori_loop(0, steps, lambda i, u: jnp.sin(u * w), w).sum()
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Writes files into an empty folder, runs the command there, and undoes its imports."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words, **files):
        for name, text in files.items():
            path = tmp_path / f"{name.replace('__', '/', 1)}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(text))
        status = main(["report", *words])
        for name, module in list(sys.modules.items()):
            if str(tmp_path) in str(vars(module).get("__file__")):
                del sys.modules[name]
        return status, *capsys.readouterr()

    return run


def reports(run, *words, **files):
    status, out, err = run(*words, "--format", "json", **files)
    assert status == 0, err
    return json.loads(out)["reports"]


def test_one_command_names_the_line_and_the_cure():
    command = [sys.executable, "-m", "jaxmem", "report", EXAMPLE, "--budget", "512MiB"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 3
    assert "long_loop.py:25  fori_loop x 8" in done.stdout
    assert "> forward mode in the loop, 1 tangent" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr


def test_with_no_name_it_reports_on_each_function_that_has_arguments(run):
    source = MODEL + (
        "print('loading')\nloss_args = (jnp.ones(5),)\ndef helper(x): return x\n"
        "def other(x): return x.sum()\ndef other_args(): return (jnp.ones(3),)\n"
    )
    assert [report["name"] for report in reports(run, "model.py", model=source)] == [
        "loss",
        "other",
    ]


def test_shapes_and_literals_stand_in_for_arguments(run):
    (report,) = reports(
        run, "model:loss", "--args", "f32[1000, 3]", "250", "--confirm", model=MODEL
    )
    assert report["holders"][0]["steps"] == 250
    assert report["confirmed"]["temp_bytes"] == pytest.approx(2 * 250 * 12_000, rel=0.05)


def test_shapes_can_be_nested_and_flags_reach_inspect(run):
    source = "import jax\ndef f(key, p): return p['w'].sum() * p['b'] * jax.random.normal(key), 1"
    words = "--args", "key[]", "{'w': bf16[10], 'b': 0.5}", "--argnums", "1", "--has-aux"
    (report,) = reports(run, "model.py", *words, model=source)
    assert "argument p: bf16[10], and 1 more" in [holder["label"] for holder in report["holders"]]


def test_the_name_may_be_a_method_of_an_object(run):
    source = MODEL + "class Prior:\n    def log_prob(self, w): return loss(w)\nprior = Prior()\n"
    _, out, _ = run("model.py:prior.log_prob", "--args", "f32[100000]", model=source)
    assert "jaxmem.shrink(prior.log_prob)" in out


def test_a_file_in_a_package_can_import_its_neighbours(run):
    files = {
        "pack____init__": "",
        "pack__base": MODEL,
        "pack__fit": "from .base import loss\nloss_args = (1.0,)",
    }
    assert reports(run, "pack/fit.py", **files) == reports(run, "pack.fit")


def test_a_file_named_like_a_loaded_module_does_not_replace_it(run):
    assert reports(run, "json.py", json=MODEL + "loss_args = (1.0,)")
    assert sys.modules["json"] is json


def test_with_nothing_to_report_on_it_lists_candidates_and_both_ways(run):
    status, _, err = run("model.py", model=MODEL)
    assert status == 2
    assert "Candidates: loss." in err
    assert "jaxmem report model.py:loss --args" in err
    assert "loss_args = " in err


@pytest.mark.parametrize(
    ("words", "source", "message"),
    [
        (["missing.py"], "", "no file missing.py"),
        (["no.such.module"], "", "no file or module no.such.module"),
        (["model.py:los"], MODEL, "Did you mean loss?"),
        (["model.py:"], MODEL, "FILE.py:NAME"),
        (["model.py:jnp"], MODEL, "not a function"),
        (["model.py:loss"], MODEL, "loss needs arguments"),
        (["model.py"], "x = 1\nimport not_there", "model.py:2  import not_there"),
        (["model"], "x = 1\nimport not_there", "model.py:2  import not_there"),
        (["model.py"], "def f(:\n", "model.py:1  def f(:"),
        (["model.py"], "import sys\nsys.exit(0)", "__main__"),
        (["model.py"], MODEL + "loss_args = jnp.ones(3)", "must be a tuple"),
        (["model.py"], MODEL + "def loss_args(): return 1 / 0", "model.py:7  def loss_args"),
        (["model.py:loss", "--args", "f32[3,x]"], MODEL, "whole numbers"),
        (["model.py:loss", "--args", "f32[3"], MODEL, "Cannot read"),
        (["model.py:loss", "--args", "q7[3]"], MODEL, "unknown type"),
        (["model.py:loss", "--args", "1000,3"], MODEL, "'f32[1000,3]'"),
        (["model.py:loss", "--args", "f64[3]"], MODEL, "JAX_ENABLE_X64"),
        (["model.py:loss", "--args", "f32[3]", "--budget", "much"], MODEL, "'much'"),
        (["model.py:loss", "--args", "f32[3]", "-o", "no/such.json"], MODEL, "no folder"),
        (["model.py:loss", "--args", "f32[3]", "-o", "model.py"], MODEL, "Will not write"),
        (
            ["model.py:f", "--args", "f32[3]"],
            "def f(x):\n  return float(x[0])",
            "model.py:2  return float",
        ),
        (["model.py:f", "--args", "f32[3]", "--grad"], "def f(x): return x, x", "--has-aux"),
    ],
)
def test_a_mistake_gets_one_message_and_exit_2(run, words, source, message):
    status, out, err = run(*words, model=source)
    assert (status, out) == (2, "")
    assert message in err
    assert "Traceback" not in err


def test_debug_shows_the_traceback(run):
    status, _, err = run("model.py", "--debug", model="1 / 0")
    assert status == 2
    assert "Traceback" in err


def test_one_failure_does_not_hide_the_other_reports(run):
    source = MODEL + "def bad(x): return x.nothing\nbad_args = loss_args = (1.0,)"
    status, out, err = run("model.py", model=source)
    assert status == 2
    assert "loss: the gradient" in out
    assert "Cannot trace bad" in err


def test_an_output_file_is_replaced_only_by_a_whole_report(run):
    target = Path("out.json")
    target.write_text("earlier")
    assert run("model.py:loss", "--args", "i32[3]", "-o", "out.json", model=MODEL)[0] == 2
    assert target.read_text() == "earlier"
    assert run("model.py:loss", "--args", "f32[3]", "-o", "out.json", "--format", "json")[:2] == (
        0,
        "",
    )
    assert json.loads(target.read_text())["reports"][0]["fits"]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_shown_on_a_terminal_only(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr(Console, "is_terminal", is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress.shown():
        progress.announce("Trying: tile f32[8]")
    assert ("Trying: tile f32[8]" in capsys.readouterr().err) == is_terminal
