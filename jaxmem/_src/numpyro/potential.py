"""NumPyro's potential energy, with a gradient that fits."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from jaxmem._src import compat
from jaxmem._src.calls.arguments import Args, Kwargs
from jaxmem._src.compat import PyTree
from jaxmem._src.numpyro import compat as numpyro_compat
from jaxmem._src.numpyro import forwards, run_costs
from jaxmem._src.numpyro.fitter import Fitted, Fitter
from jaxmem._src.numpyro.sampling.chains import Chains
from jaxmem._src.numpyro.subjects import OfParameters
from jaxmem._src.planning.allowance import Allowance

_DRAW = object()  # passed as the `model` to plan the post-processing of a draw


class _Known(NamedTuple):
    fitted: Fitted
    places: list[int]  # the index of each captured tracer among the leaves of the context
    data: list[Any]  # kept alive, so that the ids in the cache's key are not reused


@dataclasses.dataclass(eq=False)
class Potential:
    """Stands in for NumPyro's potential energy, and plans its gradient for each new set of data.

    Attributes:
      potential_fn: the user's own potential, for a kernel that has no model.
      headroom: the fewest bytes of the budget that any plan in use leaves free.
    """

    fitter: Fitter
    sampler: numpyro_compat.Sampler | None = None
    potential_fn: Callable[..., Any] | None = None
    chains: Chains = dataclasses.field(default_factory=Chains)
    draws: run_costs.Draws = dataclasses.field(default_factory=run_costs.Draws)
    is_quiet: bool = False
    is_retired: bool = False
    was_called: bool = False
    headroom: float = float("inf")
    _known: dict[Hashable, _Known] = dataclasses.field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": {}}

    def forget(self) -> None:
        """Drops the cached plans, because the data or the share of the budget may have changed."""
        self._known.clear()

    def allowance(self, parameters: PyTree) -> Allowance:
        budget = self.fitter.budget
        return run_costs.of_mcmc(budget, self.sampler, self.chains, parameters, self.draws)

    def of_model(
        self, model: Any, args: Args, kwargs: Kwargs, params: PyTree, enum: bool = False
    ) -> Any:
        def energy(z: PyTree) -> Any:
            return numpyro_compat.stock_potential_energy(model, args, kwargs, z, enum=enum)

        return self._answer(energy, params, model, (args, kwargs, enum))

    def of_params(self, params: PyTree) -> Any:
        assert self.potential_fn is not None
        return self._answer(self.potential_fn, params, None, ())

    def of_draw(self, postprocess: OfParameters, context: Any, params: PyTree) -> Any:
        """Returns a draw's constrained values and deterministic sites, within the budget.

        NumPyro runs the model again to compute them.
        """
        fitted, captured = self.prepare(postprocess, params, _DRAW, context)
        return fitted(params, captured) if fitted.run else postprocess(params)

    def of_proxy(self, fn: OfParameters, inputs: PyTree) -> PyTree:
        """Returns `fn(inputs)` within the budget, for the Taylor proxy of HMCECS."""
        program, held = self.fitter.code.program(fn, inputs), self.draws.collected
        allowance = Allowance(self.fitter.budget, self.chains.programs, held, purpose="proxy")
        fitted = self.fitter.fit_value(program, allowance, self.chains.batch)
        return fitted(inputs, program.captured) if fitted.run else fn(inputs)

    def _answer(self, fn: OfParameters, params: PyTree, model: Any, context: Any) -> Any:
        self.was_called = True
        if self.is_retired or not jax.tree.leaves(params):
            return fn(params)
        fitted, captured = self.prepare(fn, params, model, context)
        if not fitted.run:
            return fn(params)
        # NumPyro does not compile its first call, and so checks the distributions' arguments there.
        # The fitted function is compiled, so we make those checks here.
        values = jax.lax.stop_gradient(params)
        if not any(map(_is_tracer, jax.tree.leaves((values, captured)))) and compat.is_eager():
            forwards.validate(self.fitter, lambda: fn(values))
        return fitted(params, captured)

    def prepare(
        self, fn: OfParameters, params: PyTree, model: Any = None, context: Any = ()
    ) -> tuple[Fitted, list[Any]]:
        """Returns `fn` fitted to the budget, and the tracers that it closes over.

        The result is cached by `model` and `context`, so `fn` must close over nothing else.
        """
        leaves, tree = jax.tree.flatten(context)
        shapes, sites = jax.tree.flatten(jax.tree.map(jax.typeof, params))
        # Concrete data is keyed by its identity, since a model may depend on its values.
        marks = [jax.typeof(x) if _is_tracer(x) else id(x) for x in leaves]
        key = id(model), tree, *marks, sites, *shapes, compat.trace_settings()
        if known := self._known.get(key):
            return known.fitted, [leaves[i] for i in known.places]

        allowance = self.allowance(jax.tree.unflatten(sites, shapes))
        if model is _DRAW:
            program = self.fitter.code.program(fn, params)
            fitted = self.fitter.fit_value(program, allowance, self.chains.batch)
        else:
            fitted = self.fitter.fit(fn, params, allowance, batch=self.chains.batch)
        if fitted.plan:
            self.headroom = min(self.headroom, allowance.total - fitted.plan.peak_bytes)
        if model is not _DRAW and not self.is_quiet:
            self.fitter.log(fitted.plan)

        captured = fitted.program.captured
        places = {id(x): i for i, x in enumerate(leaves) if _is_tracer(x)}
        # Cache only if each captured tracer appears once in the context. One that appears twice
        # became a single input, which would be wrong for a later call with two different tracers.
        if len(places) == sum(map(_is_tracer, leaves)) and all(id(x) in places for x in captured):
            data = [model, *(x for x in leaves if not _is_tracer(x))]
            self._known[key] = _Known(fitted, [places[id(x)] for x in captured], data)
        return fitted, captured


def _is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)
