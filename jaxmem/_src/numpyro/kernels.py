"""A kernel, and an MCMC, that keep to a budget."""

from typing import Any

import jax

from jaxmem._src.calls.arguments import Args
from jaxmem._src.compat import Array, PyTree
from jaxmem._src.cost.device import planning_for
from jaxmem._src.errors import BudgetError, JaxmemError, UsageError
from jaxmem._src.numpyro import abstract_run, run_findings, subjects
from jaxmem._src.numpyro import compat as numpyro_compat
from jaxmem._src.numpyro.chains import Chains, key_batch_shape
from jaxmem._src.numpyro.fitter import Fitter, logger
from jaxmem._src.numpyro.potential import Potential
from jaxmem._src.numpyro.run_costs import Draws
from jaxmem._src.numpyro.subjects import ShrunkMixin, Subject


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
            # Now, or NumPyro would allocate the mass matrix first.
            start = first_chain(init_params, bool(key_batch_shape(rng_key)))
            potential.prepare(potential.potential_fn, start)
        with numpyro_compat.potential_energy_as(potential.of_model):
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
    if numpyro_compat.has_proxy(twin):
        logger.warning("jaxmem: %s", run_findings.PROXY_NOTE)
    # The flag would carry one tangent for each parameter through whatever is planned.
    numpyro_compat.use_reverse_mode(twin)
    sampler, own = numpyro_compat.sampler_in(twin), numpyro_compat.potential_fn_of(twin)
    potential = Potential(fitter, Subject.of(twin), sampler, own)
    if own:
        numpyro_compat.set_potential_fn(twin, potential.of_params)
    return ShrunkKernel.of(twin, jaxmem_potential=potential)


class ShrunkMCMC(ShrunkMixin):
    _holds_empty_draws = False

    def warmup(self: Any, *args: Any, collect_warmup: bool = False, **kwargs: Any) -> None:
        super().warmup(*args, collect_warmup=collect_warmup, **kwargs)  # type: ignore[misc]
        self._holds_empty_draws = not collect_warmup

    def run(
        self: Any,
        rng_key: Array,
        *args: Any,
        extra_fields: Any = (),
        init_params: PyTree = None,
        **kwargs: Any,
    ) -> None:
        if self._holds_empty_draws:
            numpyro_compat.drop_earlier_draws(self)
            self._holds_empty_draws = False
        potential = self.sampler.jaxmem_potential
        try:
            with planning_for(potential.fitter.device):
                _make_room(self, args, kwargs, extra_fields, init_params)
            super().run(  # type: ignore[misc]
                rng_key, *args, extra_fields=extra_fields, init_params=init_params, **kwargs
            )
        except BudgetError as error:
            advice = run_findings.about_draws(self, potential.draws, error.smallest_bytes)
            lines = [str(error), *(finding.message for finding in advice)]
            raise BudgetError("\n".join(lines), error.budget_bytes, error.smallest_bytes) from None


def _make_room(
    mcmc: Any, args: Args, kwargs: dict[str, Any], extra_fields: Any, init_params: PyTree
) -> None:
    """Count the draws of the coming run, and plan again if they leave too little."""
    potential, start = mcmc.sampler.jaxmem_potential, first_chain(init_params, mcmc.num_chains > 1)
    shapes = abstract_run.of_mcmc(mcmc, args, kwargs, start, with_gradients=False)
    before, potential.draws = potential.draws, Draws.of(mcmc, shapes, extra_fields)
    potential.chains = Chains.of_run(mcmc)
    potential.headroom -= potential.draws.nbytes - before.nbytes
    if is_outgrown := potential.headroom < 0:
        potential.forget()
        potential.headroom = float("inf")
        numpyro_compat.drop_compiled_code(mcmc)
    # A run that follows a warm-up would allocate its draws before it met the potential.
    if is_outgrown or 2 * potential.draws.nbytes > potential.fitter.budget:
        for gradient in abstract_run.of_mcmc(mcmc, args, kwargs, start).gradients:
            allowance = potential.allowance(gradient.parameters)
            potential.fitter.solve(gradient.problem.within(allowance))


def shrink_mcmc(mcmc: Any, fitter: Fitter) -> Any:
    kind = ShrunkMCMC.over(subjects.stock_class(type(mcmc)))
    return numpyro_compat.fresh_run(mcmc, kind, shrink_kernel(mcmc.sampler, fitter))
