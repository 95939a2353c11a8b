"""Each example runs, here on smaller data, and its report names what its docstring promises."""

import importlib
import re

import numpy as np
import pytest
from helpers import recommended

import jaxmem

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "sizes", "count"),
    [
        ("numpyro_long_loop", {"steps": 400, "width": 8000}, 8),
        ("numpyro_state_space", {"days": 400, "cells": 8000}, 1),
        ("numpyro_svi", {"updates": 2, "points": 2000, "steps": 400}, 2),
    ],
)
def test_the_numpyro_examples_are_shrunk_and_run(name, sizes, count, capsys, caplog):
    importlib.import_module(name).main(**sizes)
    assert "down from" in caplog.text
    # Each prints estimates of positive quantities.
    estimates = re.findall(r"-?\d\.\d+(?:e[-+]\d+)?|nan|inf", capsys.readouterr().out)
    assert len(estimates) == count and all(0 < float(each) < 100 for each in estimates)


def test_forward_mode_is_not_advised_for_thousands_of_latents():
    example = importlib.import_module("numpyro_state_space")
    report = jaxmem.numpyro.inspect(example.model, example.model_args(), budget="32MiB")
    assert recommended(report).remedies == ("checkpoint-loop",)
    assert "2,001 parameters" in str(report)


@pytest.mark.filterwarnings("ignore:jaxmem")
@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        (
            "leaky_fit",
            ["growing-arrays", "recompilation", "mended: Watched 20 steps. Nothing grows"],
        ),
        ("small_cnn", ["optimiser state", "donate_argnums=(0, 1)", "45 steps. Nothing grows"]),
        ("ranking_loss", ["Over the 1.0 GiB budget", "Fits the 1.0 GiB budget. Nothing to fix"]),
        ("weight_penalty", ["Nothing to fix", "XLA never stores them"]),
    ],
)
def test_the_training_examples_show_what_they_promise(name, phrases, capsys):
    importlib.import_module(name).main()
    output = " ".join(capsys.readouterr().out.split())
    assert [phrase for phrase in phrases if phrase not in output] == []


def test_loo_by_slices_is_loo_of_the_whole_table():
    arviz = pytest.importorskip("arviz", "1.0")
    mcmc, elpd = importlib.import_module("numpyro_loo").main(rows=50, draws=200, rows_at_once=20)
    whole = arviz.loo(arviz.from_numpyro(mcmc, log_likelihood=True), pointwise=True)
    np.testing.assert_allclose(elpd, whole.elpd_i, rtol=1e-4)
