"""An SVI that keeps to a budget, in an autoguide's set-up and in each step."""

import functools
import types
from collections.abc import Callable
from typing import Any

import jax

from jaxmem._src import compat
from jaxmem._src.calls import arguments, tracing, wrapping
from jaxmem._src.calls.arguments import Args
from jaxmem._src.compat import PyTree
from jaxmem._src.cost.device import planning_for
from jaxmem._src.errors import BudgetError
from jaxmem._src.jaxprs import hashing
from jaxmem._src.numpyro import abstract_run, forwards, run_costs, subjects
from jaxmem._src.numpyro import compat as numpyro_compat
from jaxmem._src.numpyro.fitter import Fitter
from jaxmem._src.numpyro.potential import Potential
from jaxmem._src.numpyro.subjects import OfParameters, ShrunkMixin
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.plan import Plan


class ShrunkSVI(ShrunkMixin):
    jaxmem_fitter: Fitter

    def init(self, *args: Any, **kwargs: Any) -> Any:
        vars(self).pop("jaxmem_steps", None)  # they were compiled before this set-up of the guide
        potential = Potential(self.jaxmem_fitter, is_quiet=True)
        try:
            with (
                numpyro_compat.potential_energy_as(potential.of_model),
                forwards.deferring(potential.fitter),
            ):
                return super().init(*args, **kwargs)  # type: ignore[misc]
        finally:
            # A guide that keeps the potential calls it inside the ELBO, which has its own plan.
            potential.is_retired = True
            potential.forget()

    def plan(self, *args: Any, init_params: PyTree = None, **kwargs: Any) -> Plan:
        """Returns the plan for a step, given the model's arguments. Nothing is run."""
        fitter = self.jaxmem_fitter

        def attempt(loss: Any, *changes: str) -> Plan:
            (stock := subjects.stock_twin(self)).loss = loss
            with planning_for(fitter.device):
                shapes = abstract_run.of_svi(stock, args, kwargs, init_params)
            allowance = run_costs.of_svi(fitter.budget, shapes.state, shapes.largest.parameters)
            return fitter.plan(shapes.largest.problem, allowance, *changes)

        return _at_once_or_in_turn(attempt, self.loss)  # type: ignore[attr-defined]

    def update(self, svi_state: PyTree, *args: Any, **kwargs: Any) -> Any:
        return self._step("update", svi_state, args, kwargs)

    def stable_update(self, svi_state: PyTree, *args: Any, **kwargs: Any) -> Any:
        return self._step("stable_update", svi_state, args, kwargs)

    def evaluate(self, svi_state: PyTree, *args: Any, **kwargs: Any) -> Any:
        return self._step("evaluate", svi_state, args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "jaxmem_steps"}

    @numpyro_compat.raising_as_stock()
    def _step(self, method: str, state: PyTree, args: Args, kwargs: dict[str, Any]) -> Any:
        kwargs.pop("forward_mode_differentiation", None)  # the plan chooses the mode

        def step(state: PyTree, *args: Any, **kwargs: Any) -> Any:
            return _fitted_step(self, method, state, args, kwargs)

        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(state)):
            return step(state, *args, **kwargs)
        # Outside `jax.jit`, each step would be planned and compiled anew.
        steps = vars(self).setdefault("jaxmem_steps", {})
        compiled = steps.setdefault(method, wrapping.PerSignature(_compile, by_contents=True))
        name, loss = self.jaxmem_fitter.code.name, subjects.stock_twin(self).evaluate
        optimiser = self.optim  # type: ignore[attr-defined]
        # NumPyro checks its distributions in each step that is not compiled.
        if not compat.is_tracing():
            run = functools.partial(loss, state, *args, **kwargs)
            forwards.validate(self.jaxmem_fitter, run, steps.setdefault("checks", {}))

        def prepared(wrap: Any, args: Args, kwargs: dict[str, Any]) -> Callable[[], Any]:
            call, of_loss = (arguments.Call.of(wrap(f), args, kwargs, name) for f in (step, loss))
            # NumPyro's own step would see a change in what the model closes over. So we trace the
            # loss at each call, and look up the compiled step by that jaxpr.
            trace = hashing.exact(tracing.trace(of_loss).jaxpr) or object()
            return functools.partial(compiled(call, (trace, optimiser)), call)

        try:
            answer = prepared(lambda fn: fn, [state, *args], kwargs)
        except tracing.NeedsValues:  # the model reads its data's values, so keep them concrete
            data = types.SimpleNamespace(args=args, kwargs=kwargs)
            answer = prepared(lambda fn: lambda s, d: fn(s, *d.args, **d.kwargs), [state, data], {})
        return answer()


def _compile(call: arguments.Call, program: tracing.Program) -> wrapping.Replacement:
    return wrapping.replacement(program, program)


def _fitted_step(svi: Any, method: str, state: PyTree, args: Args, kwargs: dict[str, Any]) -> Any:
    def attempt(loss: Any, *changes: str) -> Any:
        stock = subjects.stock_twin(svi)
        stock.loss, stock.optim = loss, _FittingOptimiser(svi, changes)
        if method == "evaluate":
            return _fitted_value(svi, lambda s: stock.evaluate(s, *args, **kwargs), state)
        return getattr(stock, method)(state, *args, **kwargs)

    return _at_once_or_in_turn(attempt, svi.loss)


def _at_once_or_in_turn(attempt: Callable[..., Any], loss: Any) -> Any:
    """Returns `attempt(loss)`. If that does not fit, it takes the particles one at a time."""
    try:
        return attempt(loss)
    except BudgetError as at_once:
        if (in_turn := numpyro_compat.with_particles_in_turn(loss)) is None:
            raise
        try:
            return attempt(in_turn, subjects.IN_TURN)
        except BudgetError as error:
            raise min(at_once, error, key=lambda each: each.smallest_bytes) from None


def _fitted_value(svi: Any, fn: OfParameters, state: PyTree) -> Any:
    fitter, program = svi.jaxmem_fitter, svi.jaxmem_fitter.code.program(fn, state)
    fitted = fitter.fit_value(program, Allowance(fitter.budget, purpose="loss"))
    return fitted(state, program.captured) if fitted.run else fn(state)


class _FittingOptimiser:
    """Wraps an SVI's optimiser, and fits the loss to the budget before it is differentiated.

    Whatever the ELBO, SVI hands its optimiser the exact function to differentiate.
    """

    def __init__(self, svi: Any, changes: tuple[str, ...]) -> None:
        self._svi, self._changes = svi, changes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._svi.optim, name)

    def eval_and_update(self, fn: Any, state: PyTree, **options: Any) -> Any:
        return self._svi.optim.eval_and_update(self._fit(fn, state), state, **options)

    def eval_and_stable_update(self, fn: Any, state: PyTree, **options: Any) -> Any:
        return self._svi.optim.eval_and_stable_update(self._fit(fn, state), state, **options)

    def _fit(self, fn: OfParameters, state: PyTree) -> OfParameters:
        fitter, params = self._svi.jaxmem_fitter, self.get_params(state)
        if not jax.tree.leaves(params):
            return fn
        allowance = run_costs.of_svi(fitter.budget, state, params)
        fitted = fitter.fit(fn, params, allowance, is_loss=True)
        fitter.log(fitted.plan, *self._changes)
        return (lambda params: fitted(params, fitted.program.captured)) if fitted.run else fn
