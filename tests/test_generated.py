"""A handful of generated programs. docs/contributing.md says how to run more."""

import subprocess
import sys
from pathlib import Path

import pytest
from generator import advice, checking, drawing, on_meshes
from generator.cases import Case, Node

import jaxmem

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(8))
def test_a_generated_program_agrees_with_plain_jax(seed):
    outcomes = (checking.check(drawing.draw(each)) for each in range(100 * seed, 100 * seed + 20))
    outcome = next(outcome for outcome in outcomes if outcome.kind != "skipped")
    assert outcome == ("agrees", "")


def test_the_command_at_xlas_default_optimisation_level():
    command = [sys.executable, "-m", "tests.generator", "--seed", "7", "--count", "2", "--optimise"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert (done.returncode, "2 agrees" in done.stdout) == (0, True), done.stdout + done.stderr


def test_a_fault_is_found_and_its_program_is_made_small(monkeypatch):
    def one_step_short(lower, upper, body, start, **options):
        return fori_loop(lower, upper - 1, body, start, **options)

    fori_loop = jaxmem.fori_loop
    monkeypatch.setattr(jaxmem, "fori_loop", one_step_short)
    loop = Node("fori_loop", 3, (Node("sine"),))
    case = Case((Node("relu"), Node("jit", 0, (loop,))), "our_loops()", size=8, stack=("vmap",))
    small, outcome = checking.smallest(case, checking.check(case))
    assert (small.body, small.stack, outcome.kind) == ((loop,), (), "wrong")


def test_products_inside_a_shard_map_over_explicit_axes_are_weighed():
    case = on_meshes.Case(("scanned layers",), "shard_map, explicit", 600, use="step")
    assert on_meshes.check(case) == ("agrees", "")


def test_a_step_whose_tiles_jax_cannot_map_over_explicit_axes_is_mapped_in_turn():
    steps, options = ("checkpointed", "embedding"), {"use": "step, mapped", "call": "under jit"}
    case = on_meshes.Case(steps, "explicit", 268, "tensor parallel", **options)
    assert on_meshes.check(case) == ("agrees", "")


@pytest.mark.parametrize("kind", [on_meshes, advice], ids=["on meshes", "advice"])
@pytest.mark.parametrize("seed", range(3))
def test_a_program_of_another_family_is_clean(kind, seed):
    outcomes = (kind.check(kind.draw(each)) for each in range(20 * seed + 2, 20 * seed + 20))
    assert next(outcome for outcome in outcomes if outcome.kind != "skipped") == ("agrees", "")
