"""The planner takes any program, any transform and any device."""

import pickle
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from helpers import (
    KIB,
    MIB,
    W,
    assert_close,
    coupled,
    f32,
    gradient_peak,
    rollout,
    use_device,
    xla_memory,
)
from jax import lax

import jaxmem
from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.calls import tracing
from jaxmem._src.calls.arguments import Call
from jaxmem._src.calls.transforms import Transform, ValueAndGrad
from jaxmem._src.cost import xla
from jaxmem._src.cost.device import CPU, GPU, default_device
from jaxmem._src.cost.estimate import estimate
from jaxmem._src.jaxprs.evaluate import as_function
from jaxmem._src.planning import search
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.plan import solve
from jaxmem._src.planning.problem import Problem
from jaxmem._src.rewrites import registry
from jaxmem._src.rewrites.registry import REMEDIES, remedies_named
from jaxmem._src.rewrites.remedy import Proposal, Remedy
from jaxmem._src.rewrites.steps import Rewrite, Step


def problem_of(fn, x, budget, device, transform):
    call = Call.of(fn, [x], {})
    return Problem(tracing.trace(call), transform, device, Allowance(budget), call=call)


def spread(x):
    table = jnp.sort(jnp.sin(x[:, None] * x), axis=1)
    return (table @ x).sum()


def test_a_program_with_no_gradient_is_planned():
    x = W[:1024]
    plan, rewrite, *_ = solve(problem_of(spread, x, MIB, default_device(), Transform()))
    assert (plan.remedies, plan.confirmed) == (("tile",), True)
    assert xla_memory(rewrite.fn, x).temp_size_in_bytes < MIB < plan.plain_peak_bytes
    assert_close(jax.jit(rewrite.fn)(x), [jax.jit(spread)(x)])


def test_a_device_that_is_not_here_is_planned_for_by_the_estimate():
    plan = solve(problem_of(coupled, W, MIB, GPU, ValueAndGrad((0,)))).plan
    assert (plan.remedies, plan.confirmed) == (("unroll", "checkpoint-loop"), False)


def test_the_estimate_follows_the_rules_of_its_device():
    def fn(x):
        return lax.platform_dependent(x, cuda=spread, default=jnp.sum)

    jaxpr = jax.make_jaxpr(fn)(f32(1024))
    assert estimate(jaxpr, CPU).peak_bytes < 64 * KIB < 4 * MIB < estimate(jaxpr, GPU).peak_bytes


@pytest.mark.parametrize("remedy", ["tile", "checkpoint-segments"])
def test_a_gpus_rules_give_the_same_gradient(remedy):
    def loss(x):
        table = x[:, None] * x
        for _ in range(12):
            table = jnp.sin(jnp.cumsum(table, 1) / 64)
        return table.sum()

    problem = problem_of(loss, W[:256], 0, GPU, ValueAndGrad((0,)))
    budget = Allowance(int(0.8 * problem.needs.peak_bytes))
    plan, rewrite, *_ = solve(problem.within(budget).changing(remedies=remedies_named(remedy)))
    assert plan.remedies == (remedy,)
    got = jax.jit(jax.grad(lambda x: rewrite.fn(x)[0]))(W[:256])
    assert_close(got, jax.jit(jax.grad(loss))(W[:256]))


def test_the_search_takes_a_remedy_that_it_has_never_heard_of(monkeypatch):
    def propose(start, goal):
        for size in 512, 128, 32, 8:
            yield Proposal((Step("batches", (size,)),))

    def apply(start, steps):
        (size,) = steps[0].params

        def fn(x):
            return [lax.map(lambda xi: jnp.sort(jnp.sin(xi * x)) @ x, x, batch_size=size).sum()]

        return Rewrite(fn, f"{size} rows")

    remedy = Remedy("batches", "batches", propose, apply)
    monkeypatch.setattr(registry, "REMEDIES", (*REMEDIES, remedy))
    problem = problem_of(spread, W[:1024], 400 * KIB, default_device(), Transform())
    plan, rewrite, *_ = solve(problem.changing(remedies=[*REMEDIES[:2], remedy]))
    assert (plan.remedies, rewrite.steps) == (("batches",), (Step("batches", (32,)),))


def table_and_loop(w):
    return rollout(w) + jnp.tanh(w[:, None] * w[:512]).mean()


def test_a_plans_steps_are_data_from_which_the_same_program_is_made_again():
    def problem():
        return problem_of(table_and_loop, W, MIB, default_device(), ValueAndGrad((0,)))

    plan, rewrite, *_ = solve(problem())
    assert plan.remedies == ("tile", "checkpoint-loop")
    sent = pickle.loads(pickle.dumps(rewrite.steps))
    again = problem().cost(sent)
    again.confirm()
    assert (again.rewrite.details, again.peak_bytes) == (plan.changes, plan.peak_bytes)
    assert problem().cost(sent[:1]).peak_bytes > 4 * MIB


def test_a_faster_candidate_that_just_misses_is_put_to_xla(monkeypatch):
    def confirm(jaxpr, needs, *placement):
        return xla.Confirmed(int(0.8 * needs.peak_bytes), 0)

    use_device(monkeypatch, speeds=GPU.speeds)
    blocks = jaxmem.shrink(coupled, MIB).plan(W)
    monkeypatch.setattr(xla, "confirm", confirm)
    assert jaxmem.shrink(coupled, 0.9 * blocks.peak_bytes).plan(W).changes == blocks.changes
    assert "keep" in jaxmem.shrink(coupled, 0.7 * blocks.peak_bytes).plan(W).changes[0]


def test_no_file_of_the_planner_imports_a_remedy():
    for path in Path(search.__file__).parent.glob("*.py"):
        imported = set(re.findall(r"from jaxmem._src.rewrites\.(\w+)", path.read_text()))
        assert imported <= {"remedy", "registry", "sizes", "steps"}, path


def test_shrink_compiles_nothing_that_inspect_has_compiled(monkeypatch):
    def loss(w):
        return rollout(w, 417)

    compiled, original = [], xla.memory_analysis
    monkeypatch.setattr(xla, "memory_analysis", lambda *args: compiled.append(1) or original(*args))
    jaxmem.inspect(loss, (W,), budget=MIB)
    count = len(compiled)
    assert jaxmem.shrink(loss, MIB).plan(W).confirmed
    assert len(compiled) == count > 0


def test_two_loops_from_one_call_site_get_their_own_schedules():
    def loss(w):
        return sum(rollout(w[:width], steps) for width, steps in [(4096, 400), (64, 9000)])

    small = jaxmem.shrink(loss, 900 * KIB, remedies=["checkpoint-loop"])
    assert isinstance(plan := small.plan(W), jaxmem.Plan)
    assert len(plan.changes) == 2
    assert gradient_peak(small, W) <= 900 * KIB
    assert_close(jax.jit(jax.grad(small))(W), jax.jit(jax.grad(loss))(W), 1e-3)


def test_the_rewriter_reaches_both_functions_of_a_custom_vjp():
    class SineToCosine(Rewriter):
        def is_target(self, eqn):
            return eqn.primitive.name in ("sin", "custom_vjp_call")

        def replace(self, eqn, *args):
            return [jnp.cos(*args)] if eqn.primitive.name == "sin" else self.within_rule(eqn)(*args)

    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (jnp.sin(x), x), lambda x, ct: (ct * jnp.sin(2 * x),))
    rewritten = as_function(SineToCosine().jaxpr(jax.make_jaxpr(fn)(0.3)))
    got = jax.value_and_grad(lambda x: rewritten(x)[0])(0.3)
    assert_close(got, (jnp.cos(0.3), jnp.cos(0.6)))
