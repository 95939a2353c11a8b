"""An MCMC that keeps to a budget, with its draws and their summary."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmem._src import compat
from jaxmem._src.calls.arguments import Args
from jaxmem._src.compat import Array, PyTree
from jaxmem._src.cost import heap, host
from jaxmem._src.cost.device import default_device, planning_for
from jaxmem._src.cost.eager import eagerly
from jaxmem._src.errors import BudgetError, JaxmemError, UsageError
from jaxmem._src.numpyro import abstract_run, subjects
from jaxmem._src.numpyro import compat as numpyro_compat
from jaxmem._src.numpyro.abstract_run import AbstractRun
from jaxmem._src.numpyro.draws import folder as folders
from jaxmem._src.numpyro.draws import stretches, summaries
from jaxmem._src.numpyro.fitter import Fitter, logger
from jaxmem._src.numpyro.inspect import inspect
from jaxmem._src.numpyro.run_costs import Draws
from jaxmem._src.numpyro.sampling.chains import Chains
from jaxmem._src.numpyro.sampling.kernels import first_chain, shrink_kernel
from jaxmem._src.numpyro.subjects import ShrunkMixin
from jaxmem._src.planning.plan import Plan, solve
from jaxmem._src.sizes import format_size


class ShrunkMCMC(ShrunkMixin):
    jaxmem_folder: Path | None = None
    jaxmem_run: Path | None = None  # the folder of the latest run, inside `jaxmem_folder`
    _holds_empty_draws = False

    def warmup(self: Any, *args: Any, collect_warmup: bool = False, **kwargs: Any) -> None:
        super().warmup(*args, collect_warmup=collect_warmup, **kwargs)  # type: ignore[misc]
        self._holds_empty_draws = not collect_warmup

    @numpyro_compat.raising_as_stock()
    def run(
        self: Any,
        rng_key: Array,
        *args: Any,
        extra_fields: Any = (),
        init_params: PyTree = None,
        **kwargs: Any,
    ) -> None:
        if self.jaxmem_folder:
            if compat.is_tracing():
                raise UsageError("Draws cannot go to a folder from inside jax.jit or jax.vmap.")
            # A warm-up leaves its folder empty, for the run that follows it.
            latest = self.jaxmem_run
            if not (latest and folders.is_empty(latest) and folders.is_last(latest)):
                self.jaxmem_run = folders.begin_run(self.jaxmem_folder)
        if self._holds_empty_draws:
            numpyro_compat.drop_earlier_draws(self)
            self._holds_empty_draws = False
        options = kwargs | {"extra_fields": extra_fields, "init_params": init_params}
        stock = functools.partial(super().run, rng_key, *args, **options)  # type: ignore[misc]
        run = _Run(self, args, kwargs, extra_fields, init_params)
        try:
            run.start(stock)
        except BudgetError as error:
            lines = [str(error)]
            if 4 * run.draws.collected_bytes > error.smallest_bytes:
                report = inspect(self, args, options)
                lines += [each.message for each in report.findings if each.code == "stored-draws"]
                lines += [f"To {o.summary}: {o.how}" for o in report.options if o.recommended]
            raise BudgetError("\n".join(lines), error.budget_bytes, error.smallest_bytes) from None
        heap.give_back()

    def plan(
        self, *args: Any, extra_fields: Any = (), init_params: PyTree = None, **kwargs: Any
    ) -> Plan:
        """Returns the plan for `run` with these arguments, and no key. Nothing is run."""
        return _Run(self, args, kwargs, extra_fields, init_params).plan()

    def get_samples(self, group_by_chain: bool = False) -> Any:
        return _read(super().get_samples, self, group_by_chain)  # type: ignore[misc]

    def get_extra_fields(self, group_by_chain: bool = False) -> Any:
        return _read(super().get_extra_fields, self, group_by_chain)  # type: ignore[misc]

    def transfer_states_to_host(self: Any) -> None:
        if not _has_draws_on_host(self):
            super().transfer_states_to_host()  # type: ignore[misc]

    def print_summary(self: Any, *args: Any, **kwargs: Any) -> None:
        with summaries.in_blocks(subjects.fitter_of(self).budget):
            super().print_summary(*args, **kwargs)  # type: ignore[misc]


def _has_draws_on_host(mcmc: Any) -> bool:
    return any(isinstance(x, np.ndarray) for x in jax.tree.leaves(numpyro_compat.draws_of(mcmc)))


def _read(get: Any, mcmc: Any, group_by_chain: bool) -> Any:
    """Returns the draws from `get`. If they are on the host, their chains are joined there.

    NumPyro would copy them to the device to join them.
    """
    if group_by_chain or not _has_draws_on_host(mcmc):
        return get(group_by_chain)
    return folders.in_one_chain(get(True))


class _Run:
    """One call of `run`."""

    def __init__(
        self, mcmc: Any, args: Args, kwargs: dict[str, Any], extra_fields: Any, init_params: PyTree
    ) -> None:
        self._mcmc, self._potential = mcmc, mcmc.sampler.jaxmem_potential
        self._fitter = self._potential.fitter
        start = first_chain(init_params, mcmc.num_chains > 1)
        self._on_shapes = functools.partial(abstract_run.of_mcmc, mcmc, args, kwargs, start)
        with planning_for(self._fitter.device):
            self._device = default_device()
            self._shapes: AbstractRun = self._on_shapes(with_gradients=False)
            self.draws = Draws.of(mcmc, self._shapes, extra_fields)
            self._potential.chains = Chains.of_run(mcmc)

    def start(self, stock: Any) -> None:
        folder, budget = self._mcmc.jaxmem_run, self._fitter.budget
        with self._compiling_a_mapped_set_up():
            if folder:
                folders.check_room(folder, self._bytes_of_all_chains)
            elif self._device.shares_host_memory or compat.is_tracing():
                return self._on_device(stock)
            else:
                if 2 * self.draws.collected_bytes <= budget:
                    with contextlib.suppress(BudgetError):  # it is raised before any step
                        return self._on_device(stock)
                self._announce_move_to_host()
            self._make_room(self.draws.in_stretches(budget))
            return stretches.sample(self._mcmc, stock, self.draws.stretch_rows(budget), folder)

    def plan(self) -> Plan:
        fitter, folder = self._fitter, self._mcmc.jaxmem_folder
        with planning_for(fitter.device):
            gradient = self._on_shapes().largest

        def with_draws(draws: Draws, *also: str) -> Plan:
            potential = dataclasses.replace(self._potential, draws=draws)
            return fitter.plan(gradient.problem, potential.allowance(gradient.parameters), *also)

        if not folder:
            with contextlib.suppress(*[] if self._device.shares_host_memory else [BudgetError]):
                return with_draws(self.draws)
        where = (
            f"the {format_size(self._bytes_of_all_chains)} of draws go to {folder or 'the host'}"
        )
        return with_draws(self.draws.in_stretches(fitter.budget), where)

    @property
    def _bytes_of_all_chains(self) -> int:
        return self.draws.collected_bytes * self._mcmc.num_chains // self._potential.chains.stored

    def _on_device(self, stock: Any) -> None:
        self._make_room(self.draws)
        stock()

    def _announce_move_to_host(self) -> None:
        size = format_size(self._bytes_of_all_chains)
        if (free := host.free_bytes()) < self._bytes_of_all_chains:
            raise JaxmemError(
                f"The draws need {size}, which neither the budget nor the host, with "
                f'{format_size(free)} free, can hold. Give shrink a folder: draws="draws".'
            )
        logger.warning("jaxmem: the %s of draws go to the host, a stretch at a time.", size)

    def _make_room(self, draws: Draws) -> None:
        """Counts `draws` against the budget, and plans again if too little room is left."""
        potential = self._potential
        before, potential.draws = potential.draws, draws
        potential.headroom -= draws.nbytes - before.nbytes
        if is_outgrown := potential.headroom < 0:
            potential.forget()
            potential.headroom = float("inf")
            numpyro_compat.drop_compiled_code(self._mcmc)
        # Plan now, to raise any BudgetError early. A run that follows a warm-up would allocate its
        # draws before it calls the potential.
        if is_outgrown or 2 * draws.nbytes > self._fitter.budget:
            with planning_for(self._fitter.device):
                for gradient in self._on_shapes().gradients:
                    allowance = potential.allowance(gradient.parameters)
                    problem = self._fitter.set_for(gradient.problem.within(allowance))
                    solve(problem.changing(is_timed=False))

    @contextlib.contextmanager
    def _compiling_a_mapped_set_up(self) -> Iterator[None]:
        """Wraps a callable `chain_method` in `jax.jit`, if the set-up would not fit eagerly.

        Under a plain `jax.vmap`, the operations of a forward run cannot be deferred.
        """
        mcmc, method = self._mcmc, self._mcmc.chain_method
        if callable(method) and method is not jax.pmap:
            runs = [eagerly(each, self._device).peak_bytes for each in self._shapes.forward_runs]
            if self._potential.chains.at_once * max(runs, default=0) > self._fitter.budget:
                mcmc.chain_method = lambda chain: jax.jit(method(chain))
        try:
            yield
        finally:
            mcmc.chain_method = method


def shrink_mcmc(mcmc: Any, fitter: Fitter, folder: Path | None) -> Any:
    kind = ShrunkMCMC.over(subjects.stock_class(type(mcmc)))
    twin = numpyro_compat.fresh_run(mcmc, kind, shrink_kernel(mcmc.sampler, fitter))
    twin.jaxmem_folder, twin.jaxmem_run = folder, None
    return twin
