"""What the guard adds for NumPyro: a check of the draws, reports by site, and shrinking.

Those trace the model again, so they are used only where the script would otherwise be stopped.
"""

import contextlib
import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from numpyro.infer import MCMC, SVI

from jaxmem._src import compat
from jaxmem._src.cost.device import default_device
from jaxmem._src.errors import BudgetError
from jaxmem._src.guard.dispatch import Dispatch
from jaxmem._src.guard.guard import Entry, Guard, OverBudget
from jaxmem._src.hooks import replaced
from jaxmem._src.jaxprs import avals
from jaxmem._src.numpyro import compat as numpyro_compat
from jaxmem._src.numpyro import sites, subjects
from jaxmem._src.numpyro.inspect import inspect
from jaxmem._src.numpyro.shrink import shrink
from jaxmem._src.reports.report import Report

if TYPE_CHECKING:
    from jaxmem._src.guard.guarding import Guarding

# How many positional arguments come before the model's.
_METHODS = {
    MCMC: {"run": 1},
    SVI: {"run": 2, "init": 1, "update": 1, "stable_update": 1},
}
_NOT_THE_MODELS = ("rng_key", "num_steps", "svi_state", "init_state")


@contextlib.contextmanager
def installed(current: Callable[[], "Guarding | None"]) -> Iterator[None]:
    """In this block, NumPyro's runs go through the `current` guard, if there is one."""

    def guarded(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def method(algorithm: Any, *args: Any, **kwargs: Any) -> Any:
            if (
                not (active := current())
                or active.compiles.also.value
                or subjects.fitter_of(algorithm)
            ):
                return stock(algorithm, *args, **kwargs)
            if stock.__name__.endswith("update"):
                active.calls.on_step()
            is_users = active.guard.user.owns(sys._getframe(1).f_code.co_filename)
            call = _Call(active.guard, algorithm, stock.__name__, args, kwargs, is_users)
            if algorithm not in active.twins:
                earlier = active.guard.stopped_by
                try:
                    with active.compiles.also.set_to(call.check_draws), call.marking_sites():
                        return stock(algorithm, *args, **kwargs)
                except (OverBudget, BudgetError):
                    if active.guard.stopped_by is earlier or not call.can_be_cured():
                        raise
            return call.shrunk(active.twins)

        return method

    with contextlib.ExitStack() as stack:
        for owner, methods in _METHODS.items():
            for name in methods:
                stack.enter_context(replaced(owner, name, guarded))
        yield


@dataclasses.dataclass
class _Call:
    """One call of an MCMC's or an SVI's method that is listed in `_METHODS`.

    Attributes:
      is_users: whether the user's own code makes the call. Only then can the user wrap the object
        as the advice says.
    """

    guard: Guard
    algorithm: Any
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_users: bool
    has_too_many_draws: bool = False

    @functools.cached_property
    def _entry(self) -> Entry:
        name = subjects.ModelCode.of(self.algorithm).name
        return Entry(self.guard.user.current_stack(), name)

    @functools.cached_property
    def _report(self) -> Report | None:
        skipped = _METHODS[MCMC if isinstance(self.algorithm, MCMC) else SVI][self.method]
        options = {key: value for key, value in self.kwargs.items() if key not in _NOT_THE_MODELS}
        guard = self.guard
        with guard.at_work(self._entry.stack, self._entry.name):
            chosen: Any = {"budget": guard.budget, "confirm": guard.confirm}
            return inspect(self.algorithm, self.args[skipped:], options, **chosen)
        return None

    def marking_sites(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context that marks the sites, so that a report can name a site's line.

        Nothing is marked in an `update` outside `jax.jit`, which is called at every step.
        """
        is_repeated = self.method.endswith("update") and not compat.is_tracing()
        return contextlib.nullcontext() if is_repeated else sites.marking()

    def check_draws(self, dispatch: Dispatch) -> None:
        """Stops the script before it samples, if the draws and NumPyro's copy would not fit.

        NumPyro makes that copy after sampling, when it is too late to stop.
        """
        mcmc = self.algorithm
        if not isinstance(mcmc, MCMC) or numpyro_compat.is_inference_under_way():
            return
        rows = numpyro_compat.draws_a_chain(mcmc)
        in_turn = mcmc.num_chains if mcmc.chain_method == "sequential" else 1
        draws = sum(
            avals.nbytes(atom.aval) * (in_turn if atom.aval.shape[0] == rows else 1)
            for atom in dispatch.jaxpr.outvars
            if rows in getattr(atom.aval, "shape", ())[:2]
        )
        if 2 * draws > self.guard.budget_on(dispatch.device) and (report := self._report):
            codes = [finding.code for finding in report.findings]
            if report.fits is False and "stored-draws" in codes:
                self.has_too_many_draws = True
                self.guard.stop(dataclasses.replace(self._entry, report=report))

    def can_be_cured(self) -> bool:
        """Whether a call that the guard has stopped should be tried again with a shrunk algorithm.

        Without `--shrink`, the stop of a user's own call gets the NumPyro report, which names
        sites.
        """
        if self.has_too_many_draws:
            return False
        if self.guard.shrinks:
            return self._report is not None and not self._report.fits
        if self.is_users and self._report and self._report.fits is False:
            self.guard.stop(dataclasses.replace(self._entry, report=self._report))
        return False

    def shrunk(self, twins: "weakref.WeakKeyDictionary[Any, Any]") -> Any:
        """Makes the call on a shrunk copy of the MCMC or the SVI.

        The copy sees the model before it is differentiated, so it has more remedies than the guard
        has for a finished program, such as forward mode.
        """
        guard, stock = self.guard, self.algorithm
        if stock not in twins:
            guard.stopped_by = None
            guard.note(dataclasses.replace(self._entry, report=self._report, remark="shrunk"))
        small = twins.get(stock) or shrink(stock, guard.budget_on(default_device()))
        try:
            if isinstance(stock, MCMC):
                small.run(*self.args, **self.kwargs)
                # It takes the results, but keeps its own kernel, so that it does not stay shrunk.
                ended = numpyro_compat.fresh_run(subjects.stock_twin(small), MCMC, stock.sampler)
                return vars(stock).update(vars(ended))
            twins[stock] = small
            vars(small).update(vars(stock))  # the user may have set another optimiser or loss
            result = getattr(small, self.method)(*self.args, **self.kwargs)
            stock.constrain_fn = small.constrain_fn
            return result
        except BudgetError as error:
            guard.stop(dataclasses.replace(self._entry, report=self._report, refusal=error))
