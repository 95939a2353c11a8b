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
from jaxmem._src.numpyro.subjects import OfParameters, Subject
from jaxmem._src.planning.allowance import Allowance

_DRAW = object()  # in the place of a model


class _Known(NamedTuple):
    fitted: Fitted
    places: list[int]  # of its captured tracers, among the leaves of the context
    data: list[Any]  # kept, so that their ids are too


@dataclasses.dataclass(eq=False)
class Potential:
    """Plans when it is first called with each set of data.

    Attributes:
      potential_fn: the user's own, for a kernel that has no model.
      headroom: the least that any plan in use leaves of the budget.
    """

    fitter: Fitter
    subject: Subject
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
        """The data, or the share of the budget, may have changed."""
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
        """The constrained values and the deterministic sites, for which the model runs again."""
        fitted, captured = self.prepare(postprocess, params, _DRAW, context)
        return fitted(params, captured) if fitted.run else postprocess(params)

    def _answer(self, fn: OfParameters, params: PyTree, model: Any, context: Any) -> Any:
        self.was_called = True
        if self.is_retired or not jax.tree.leaves(params):
            return fn(params)
        fitted, captured = self.prepare(fn, params, model, context)
        if not fitted.run:
            return fn(params)
        # NumPyro checks its distributions at the first values, since it does not compile that call.
        values = jax.lax.stop_gradient(params)
        if not any(map(_is_tracer, jax.tree.leaves((values, captured)))) and compat.is_eager():
            forwards.validate(self.fitter, self.subject, lambda: fn(values))
        return fitted(params, captured)

    def prepare(
        self, fn: OfParameters, params: PyTree, model: Any = None, context: Any = ()
    ) -> tuple[Fitted, list[Any]]:
        """`fn` as fitted, and the tracers in it. It closes over `model` and `context` alone."""
        leaves, tree = jax.tree.flatten(context)
        shapes, sites = jax.tree.flatten(jax.tree.map(jax.typeof, params))
        # Data is known by its identity, since a model may depend on its values.
        marks = [jax.typeof(x) if _is_tracer(x) else id(x) for x in leaves]
        key = id(model), tree, *marks, sites, *shapes, compat.trace_settings()
        if known := self._known.get(key):
            return known.fitted, [leaves[i] for i in known.places]

        allowance = self.allowance(jax.tree.unflatten(sites, shapes))
        if model is _DRAW:
            program = self.subject.program(fn, params)
            fitted = self.fitter.fit_value(program, allowance, self.chains.batch)
        else:
            fitted = self.fitter.fit(self.subject, fn, params, allowance, batch=self.chains.batch)
        if fitted.plan:
            self.headroom = min(self.headroom, allowance.total - fitted.plan.peak_bytes)
        if model is not _DRAW and not self.is_quiet:
            self.fitter.log(fitted.plan)

        captured = fitted.program.captured
        places = {id(x): i for i, x in enumerate(leaves) if _is_tracer(x)}
        # A tracer that stood in two places became one input, which would not do for two tracers.
        if len(places) == sum(map(_is_tracer, leaves)) and all(id(x) in places for x in captured):
            data = [model, *(x for x in leaves if not _is_tracer(x))]
            self._known[key] = _Known(fitted, [places[id(x)] for x in captured], data)
        return fitted, captured


def _is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)
