"""With JAX's persistent cache on, a plan is searched for once."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import MIB, THETA, W, assert_close, coupled, few_parameters, rollout
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import linear_call

import jaxmem
from jaxmem._src import compat
from jaxmem._src.planning import choice


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Only plans go there, since JAX reads its own setting once in a process."""
    monkeypatch.setattr(compat, "cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


def table(w):
    return jnp.tanh(w[:, None] * w[:512]).mean()


def scored(w):
    return (lax.scan(lambda u, _: (jnp.sin(u * w),) * 2, w, length=400)[1] ** 2).mean()


def layers(w):
    u = w[:256, None] * w[:256]
    for _ in range(40):
        u = jnp.sin(jnp.cumsum(u, 1) / 64)
    return u.sum()


def unrolled(w):
    u = w
    for _ in range(700):
        u = jnp.sin(u * w) + 0.1
    return u.mean()


PROGRAMS = {
    "forward mode": (few_parameters, THETA, 200_000),
    "a loop": (rollout, W, MIB),
    "a loop in a step": (jax.grad(rollout), W, MIB),
    "tiles and a loop": (lambda w: table(w) + rollout(w), W, MIB),
    "a loop's output": (scored, W, MIB),
    "segments": (layers, W, 4 * MIB),
    "segments in a step": (jax.grad(layers), W, 4 * MIB),
    "a Python loop": (unrolled, W, MIB),
    "as written": (rollout, W, 1024 * MIB),
}


def results(small, x):
    return jax.jit(jax.grad(small) if small.plan(x).grad else small)(x)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_saved_plan_is_the_same_plan_and_gives_the_same_bits(name, folder, monkeypatch):
    fn, x, budget = PROGRAMS[name]
    remedies = ["checkpoint-segments"] if "segments" in name else None
    first, second = (jaxmem.shrink(fn, budget, remedies=remedies) for _ in range(2))
    assert not first.plan(x).cached
    monkeypatch.setattr(choice, "best_that_fits", lambda problem: pytest.fail("it has searched"))
    assert vars(second.plan(x)) == vars(first.plan(x)) | {"cached": True}
    assert (results(first, x) == results(second, x)).all()


def with_policy(name):
    def step(u, _):
        return jnp.sin(checkpoint_name(jnp.cos(u), "cosine")), None

    policy = jax.checkpoint_policies.save_only_these_names(name)
    return lambda w: lax.scan(jax.checkpoint(step, policy=policy), w, length=99)[0].sum()


def with_checkpoints(count):
    return lambda w: jaxmem.fori_loop(0, 400, lambda i, u: jnp.sin(u * w), w, checkpoints=count)


def with_flags(value):
    flags = np.full(2, value)
    return lambda w: lax.cond(jnp.any(flags), rollout, jnp.sum, w)


def with_transpose(transpose):
    return lambda w: linear_call(lambda r, w: r * w, transpose, W, w).sum()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"budget": 2 * MIB}),
        ({}, {"remedies": ["checkpoint-loop"]}),
        ({}, {"grad": False}),
        ({}, {"device": "h100"}),
        ({}, {"fn": lambda w: rollout(w, 401)}),
        ({"fn": with_policy("cosine")}, {"fn": with_policy("nothing")}),
        ({"fn": with_checkpoints(5)}, {"fn": with_checkpoints(9)}),
        ({"fn": with_flags(False)}, {"fn": with_flags(True)}),
        (
            {"fn": with_transpose(lambda r, ct: r * ct)},
            {"fn": with_transpose(lambda r, ct: r + ct)},
        ),
    ],
    ids=[
        "budget",
        "remedies",
        "grad",
        "device",
        "program",
        "a policy",
        "a rule",
        "data",
        "a transpose",
    ],
)
def test_a_change_in_anything_that_the_plan_depends_on_is_a_miss(first, second, folder):
    def is_cached(options):
        return jaxmem.shrink(**{"fn": rollout, "budget": MIB} | options).plan(W).cached

    assert [*map(is_cached, [first, first, second])] == [False, True, False]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "\0" * len(text),
        lambda text: text.replace("true", "false"),
        lambda text: text.replace("checkpoint-loop", "tile"),
    ],
    ids=["cut short", "zeros", "another figure", "another step"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(damage, folder):
    plan = jaxmem.shrink(coupled, MIB).plan(W)
    (entry,) = folder.iterdir()
    entry.write_text(damage(entry.read_text()))
    assert jaxmem.shrink(coupled, MIB).plan(W) == plan
    assert jaxmem.shrink(coupled, MIB).plan(W).cached


def test_a_folder_that_cannot_be_written_to_is_harmless(folder):
    folder.touch()  # permissions would not stop root
    assert_close(jax.grad(jaxmem.shrink(rollout, MIB))(W), jax.grad(rollout)(W))


def test_writers_at_once_leave_one_whole_entry(folder):
    with ThreadPoolExecutor(3) as pool:
        plans = [*pool.map(lambda _: jaxmem.shrink(rollout, MIB).plan(W), range(3))]
    assert len({plan.changes for plan in plans}) == len([*folder.iterdir()]) == 1
    assert jaxmem.shrink(rollout, MIB).plan(W).cached


SCRIPT = """
import json, sys, diffrax, jaxmem
sys.path.append("..")
from test_saved_plans import PROGRAMS, W, table
def solved(w):
    term = diffrax.ODETerm(lambda t, y, k: -k * y)
    return table(diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.1, w, w).ys[0])
programs = [*PROGRAMS.values()][:5] + [(solved, W, 4 * 2**20)]
print(json.dumps([jaxmem.shrink(fn, budget).plan(x).cached for fn, x, budget in programs]))
"""


@pytest.mark.slow
def test_a_second_process_finds_the_plans_of_the_first(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    for is_cached in False, True:
        command = [sys.executable, "-c", SCRIPT]
        printed = subprocess.check_output(command, cwd=Path(__file__).parent)
        assert json.loads(printed) == [is_cached] * 6
