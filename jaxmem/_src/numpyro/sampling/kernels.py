"""A kernel that keeps to a budget."""

import dataclasses
import functools
from typing import Any

import jax

from jaxmem._src.calls.arguments import Args
from jaxmem._src.compat import Array, PyTree
from jaxmem._src.cost.device import planning_for
from jaxmem._src.errors import JaxmemError, UsageError
from jaxmem._src.numpyro import abstract_run, forwards, subjects
from jaxmem._src.numpyro import compat as numpyro_compat
from jaxmem._src.numpyro.fitter import Fitter, logger
from jaxmem._src.numpyro.potential import Potential
from jaxmem._src.numpyro.run_costs import Draws
from jaxmem._src.numpyro.sampling import findings as run_findings
from jaxmem._src.numpyro.sampling.chains import Chains, key_batch_shape
from jaxmem._src.numpyro.subjects import OfParameters, ShrunkMixin
from jaxmem._src.planning.plan import Plan


class ShrunkKernel(ShrunkMixin):
    jaxmem_potential: Potential

    def init(
        self,
        rng_key: Array,
        num_warmup: int,
        init_params: PyTree = None,
        model_args: Args = (),
        model_kwargs: Any = None,
    ) -> Any:
        potential = self.jaxmem_potential
        potential.forget()
        with planning_for(potential.fitter.device):
            potential.chains, potential.was_called = Chains.of_key(rng_key), False
        if potential.potential_fn and init_params is not None:
            # Plan now, so that a BudgetError comes before NumPyro allocates the mass matrix.
            start = first_chain(init_params, bool(key_batch_shape(rng_key)))
            potential.prepare(potential.potential_fn, start)
        with (
            numpyro_compat.potential_energy_as(potential.of_model),
            numpyro_compat.running_proxy_by(potential.of_proxy, self),
            forwards.deferring(potential.fitter),
        ):
            state = super().init(  # type: ignore[misc]
                rng_key, num_warmup, init_params, model_args, model_kwargs or {}
            )
        if not potential.was_called:
            raise JaxmemError(
                f"jaxmem cannot reach the gradient of {type(self).__name__}: its init does not go "
                "through numpyro.infer.util.potential_energy. Give the kernel a potential_fn that "
                "is wrapped in jaxmem.shrink."
            )
        return state

    def plan(self, *args: Any, init_params: PyTree = None, **kwargs: Any) -> Plan:
        """Returns the plan for one chain, given the model's arguments. Nothing is run."""
        potential = dataclasses.replace(self.jaxmem_potential, chains=Chains(), draws=Draws())
        with planning_for(potential.fitter.device):
            gradient = abstract_run.of_kernel(self, args, kwargs, init_params).largest
        return potential.fitter.plan(gradient.problem, potential.allowance(gradient.parameters))

    def postprocess_fn(self, model_args: Args, model_kwargs: Any) -> OfParameters:
        stock = super().postprocess_fn(model_args, model_kwargs)  # type: ignore[misc]
        if self.jaxmem_potential.potential_fn:
            return stock
        return functools.partial(self.jaxmem_potential.of_draw, stock, (model_args, model_kwargs))

    @property
    def model(self) -> Any:
        model = vars(self)["model"] if "model" in vars(self) else super().model  # type: ignore[misc]
        potential = self.jaxmem_potential
        return model and forwards.DeferringModel(model, potential.fitter)

    @model.setter
    def model(self, model: Any) -> None:
        vars(self)["model"] = model


def first_chain(init_params: PyTree, has_chains: bool) -> Any:
    if not has_chains:
        return init_params
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape[1:], jax.typeof(x).dtype), init_params
    )


def shrink_kernel(kernel: Any, fitter: Fitter) -> Any:
    twin = subjects.stock_copy(kernel)
    if not subjects.takes_gradients(twin):
        raise UsageError(
            f"{type(kernel).__name__} takes no gradient, so there is nothing to shrink. "
            "jaxmem.numpyro.inspect shows what its run holds."
        )
    if numpyro_compat.has_unknown_proxy(twin):
        logger.warning("jaxmem: %s", run_findings.PROXY_NOTE)
    # NumPyro's forward mode would push one tangent for each parameter through the planned program.
    numpyro_compat.use_reverse_mode(twin)
    sampler, own = numpyro_compat.sampler_in(twin), numpyro_compat.potential_fn_of(twin)
    potential = Potential(fitter, sampler, own)
    if own:
        numpyro_compat.set_potential_fn(twin, potential.of_params)
    return ShrunkKernel.of(twin, jaxmem_potential=potential)
