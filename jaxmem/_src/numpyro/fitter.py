"""Make each gradient that a kernel or an SVI takes fit its part of a budget."""

import dataclasses
import functools
import logging
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from jaxmem._src.autodiff.custom import custom_jvp
from jaxmem._src.calls import wrapping
from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.transforms import Transform
from jaxmem._src.compat import FlatFunction, PyTree
from jaxmem._src.cost.device import Target, default_device, planning_for
from jaxmem._src.cost.eager import eagerly
from jaxmem._src.jaxprs.evaluate import restricted
from jaxmem._src.jaxprs.rules import perturbed_among
from jaxmem._src.numpyro.subjects import ModelCode, OfParameters
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.plan import Plan, solve
from jaxmem._src.planning.problem import Problem
from jaxmem._src.rewrites.registry import remedies_named
from jaxmem._src.rewrites.remedy import Remedy
from jaxmem._src.sizes import Budget, format_size

logger = logging.getLogger("jaxmem")


@dataclasses.dataclass(frozen=True)
class Fitted:
    """A function fitted to a budget. It takes the parameters and the tracers that it captured."""

    plan: Plan | None  # None for a value that fits even outside `jax.jit`
    program: Program
    run: FlatFunction | None  # None where NumPyro's own code will do

    def __call__(self, params: PyTree, captured: Sequence[Any]) -> Any:
        assert self.run is not None
        return self.program.outputs.fill(self.run(*jax.tree.leaves(params), *captured))


@dataclasses.dataclass
class Fitter:
    """Makes the programs of one model fit, with the options that `shrink` was given."""

    code: ModelCode
    given_budget: Budget | None
    remedy_names: tuple[str, ...]  # names, not `Remedy` objects, so that a kernel can be pickled
    device: Target = None
    is_timed: bool = False
    _logged: set[Hashable] = dataclasses.field(default_factory=set)

    @functools.cached_property
    def budget(self) -> int:
        with planning_for(self.device):
            return default_device().budget_bytes(self.given_budget)

    @property
    def remedies(self) -> tuple[Remedy, ...]:
        return remedies_named(self.remedy_names)

    def set_for(self, problem: Problem) -> Problem:
        """The problem, with the user's remedies. With no budget, any large saving is taken."""
        saves_anyway = self.given_budget is None
        return problem.changing(
            remedies=self.remedies, saves_anyway=saves_anyway, is_timed=self.is_timed
        )

    def plan(self, problem: Problem, allowance: Allowance, *also: str) -> Plan:
        """Returns the plan to show the user. `also` are changes that are no rewrites."""
        with planning_for(self.device):
            plan = solve(self.set_for(problem.within(allowance))).plan
        subject = f"the {allowance.purpose}" if allowance.purpose else None
        return dataclasses.replace(plan, changes=(*also, *plan.changes), subject=subject)

    def fit(
        self,
        fn: OfParameters,
        params: PyTree,
        allowance: Allowance,
        *,
        batch: int = 1,
        is_loss: bool = False,
    ) -> Fitted:
        """Plans the gradient of `fn` within `allowance`. Raises BudgetError if nothing fits.

        Args:
          is_loss: whether `fn` is SVI's loss, which has auxiliary data and only runs under
            `jax.jit`.
        """
        with planning_for(self.device):
            problem = self.code.problem(fn, params, is_loss, batch, allowance)
            plan, rewrite, _, problem = solve(self.set_for(problem))
        program = problem.program
        if not rewrite.remedies:
            room = problem.budget // 3  # the rest is for NumPyro's checks, which no jaxpr shows
            fits_eagerly = (
                is_loss or eagerly(problem.unchanged.jaxpr, problem.device).peak_bytes <= room
            )
            if fits_eagerly or not problem.is_rewritable:
                return Fitted(plan, program, None)
        rewritten = rewrite.fn if is_loss else _in_one_piece(rewrite.fn)
        return Fitted(plan, program, wrapping.jitted(program, rewritten))

    def fit_value(self, program: Program, allowance: Allowance, batch: int = 1) -> Fitted:
        """Plans a program that takes no gradient, and that NumPyro may run outside `jax.jit`.

        Args:
          batch: how many calls a `jax.vmap` makes at once. If they do not fit, they take turns.
        """
        with planning_for(self.device):
            problem = Problem(program, Transform(), default_device(), allowance)
            if batch * eagerly(program.jaxpr, problem.device).peak_bytes <= problem.budget:
                return Fitted(None, program, None)
            plan, rewrite, *_ = solve(problem.changing(remedies=self.remedies))
        run = wrapping.jitted(program, rewrite.fn)
        return Fitted(plan, program, sequential_vmap(run) if batch > 1 else run)

    def log(self, plan: Plan | None, *also: str) -> None:
        """Logs each plan only once, although NumPyro traces a model many times."""
        if plan is None:
            return
        before = plan.plain_peak_bytes and format_size(plan.plain_peak_bytes)
        if (key := (changes := (*also, *plan.changes), before)) in self._logged:
            return
        self._logged.add(key)
        figures = f"{format_size(plan.peak_bytes)} of the {format_size(plan.budget_bytes)} budget"
        figures = figures if plan.confirmed else f"about {figures}"
        if self.is_timed and plan.notes:
            logger.warning("jaxmem: %s: %s", plan.name, plan.notes[-1])
        if not changes:
            logger.info("jaxmem: %s needs %s, and runs as it is.", plan.name, figures)
            return
        saving = f", down from about {before}" if before else ""
        # A warning is the lowest level that Python shows to someone who never set up logging.
        logger.warning("jaxmem: %s needs %s%s: %s.", plan.name, figures, saving, "; ".join(changes))


def _in_one_piece(fn: FlatFunction) -> FlatFunction:
    """Wraps the scalar function `fn` so that its value and gradient are computed together.

    Under `jax.jit` they then form one program, the one that XLA confirmed. NumPyro takes its first
    gradient outside `jax.jit`, where JAX would run the two passes apart and store all that goes
    between them.
    """

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        perturbed = perturbed_among(tangents)
        along = restricted(lambda *inputs: fn(*inputs)[0], primals, perturbed)
        value, grads = jax.value_and_grad(lambda xs: along(*xs))([primals[i] for i in perturbed])
        terms = [jnp.sum(g * tangents[i]).real for i, g in zip(perturbed, grads, strict=True)]
        return [value], [sum(terms, jnp.zeros(())).astype(value.dtype)]

    return custom_jvp(lambda *inputs: fn(*inputs), rule)
