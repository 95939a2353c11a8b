"""Keep NumPyro's uncompiled runs of a model or a guide within the budget.

NumPyro runs them forwards to find their sites and first values, and reads little of what they
compute. So we defer large operations, and run one only if its result is needed, such as for a
site's value or to check a distribution's arguments.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxmem._src import compat
from jaxmem._src.calls import wrapping
from jaxmem._src.calls.tracing import Program
from jaxmem._src.compat import Arrays, Aval, FlatFunction, Jaxpr
from jaxmem._src.cost import heap
from jaxmem._src.errors import BudgetError
from jaxmem._src.jaxprs import avals, hashing, walk
from jaxmem._src.jaxprs.deferral import Deferral, Deferred
from jaxmem._src.numpyro import compat as numpyro_compat
from jaxmem._src.numpyro.fitter import Fitter
from jaxmem._src.planning.allowance import Allowance

Compiled = dict[Hashable, FlatFunction]  # by `hashing.exact` of the deferred jaxpr

_AS_IT_IS = contextlib.nullcontext()
_MOST_KEPT = 32


@contextlib.contextmanager
def deferring(
    fitter: Fitter, validates: bool = True, compiled: Compiled | None = None
) -> Iterator[None]:
    """Defers the large operations of each model or guide that this block runs under a handler.

    Runs inside a JAX transformation are left as they are.

    Args:
      compiled: keeps the deferred programs, for a caller that makes the same run many times.
    """
    under_way: list[_Deferral] = []
    refusals: list[BudgetError] = []

    def handle(original: Callable[..., Any], handler: Any, *args: Any, **kwargs: Any) -> Any:
        if compat.is_tracing():
            return original(handler, *args, **kwargs)
        under_way.append(deferral := _Deferral(_Runner(fitter, compiled), (), records=False))
        checks: list[numpyro_compat.Check] = []
        validation = numpyro_compat.postponing_validation(_answer, checks)
        try:
            with compat.set_current_trace(deferral), validation if validates else _AS_IT_IS:
                result = original(handler, *args, **kwargs)
        finally:
            under_way.pop()
        try:
            _validate(deferral, checks)
        except BudgetError as error:
            # Raised later: the gradient will most likely be refused too, with a better message.
            refusals.append(error)
        _settle(deferral, numpyro_compat.chosen_sites(handler))
        return result

    def set_up_guide(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # An autoguide checks its initial values only if they are real arrays, not deferred ones.
        is_deferred = under_way and compat.current_trace() is under_way[-1]
        with compat.evaluating() if is_deferred else _AS_IT_IS:
            original(*args, **kwargs)

    with numpyro_compat.handling.around(handle), numpyro_compat.guide_setup.around(set_up_guide):
        yield
    if refusals:
        raise refusals[0]
    if not compat.is_tracing():
        heap.give_back()


def validate(fitter: Fitter, run: Callable[[], Any], compiled: Compiled | None = None) -> None:
    """Calls `run` with large operations deferred, so that NumPyro's argument checks can raise.

    A shrunk model otherwise runs only under `jax.jit`, where NumPyro skips those checks.
    """
    with compat.evaluating(), deferring(fitter, compiled=compiled):
        numpyro_compat.under_handler(run)()


def _answer(constraint: Callable[[Any], Any], value: Any) -> tuple[Any, bool]:
    """Whether a value meets a constraint, and whether that answer has been deferred."""
    # NumPyro may check under `jax.ensure_compile_time_eval`, even inside a scan's body.
    is_folded = type(value) is Deferred and compat.folds_constants()
    with compat.set_current_trace(value.deferral) if is_folded else _AS_IT_IS:
        answer = constraint(value)
        is_deferred = type(answer) is Deferred
        return jnp.all(answer) if is_deferred else answer, is_deferred


def _validate(deferral: Deferral, checks: Sequence[numpyro_compat.Check]) -> None:
    """Computes the deferred checks, and raises NumPyro's error for the first that fails.

    They are computed in one program, so that the model runs only once for all of them.
    """
    if deferred := [each.is_valid for each in checks if type(each.is_valid) is Deferred]:
        deferral.compute(deferred)
    for each in checks:
        if not each.is_valid:
            each.fail()


def _settle(deferral: Deferral, sites: Sequence[dict[str, Any]]) -> None:
    """Replaces the deferred values of these sites by arrays. Other values stay deferred."""
    values = compat.leaves_of([site["value"] for site in sites])
    if needed := [x for x in values if type(x) is Deferred]:
        deferral.compute(needed)
        for site in sites:
            site["value"] = jax.tree.map(_lowered, site["value"])


def _lowered(x: Any) -> Any:
    return x.full_lower() if type(x) is Deferred else x


class _Deferral(Deferral):
    def bytes_made(self, types: Sequence[Aval], params: dict[str, Any]) -> int:
        """Counts inner jaxprs too, since a jitted network or a loop can be large only inside."""
        made = walk.Tally(avals.bytes_made)
        return max([super().bytes_made(types, params), *map(made, walk.jaxprs_in(params))])


@dataclasses.dataclass
class _Runner:
    fitter: Fitter
    compiled: Compiled | None

    def __post_init__(self) -> None:
        self._held_before = _live_bytes()

    def room(self) -> float:
        return max(self.fitter.budget - max(_live_bytes() - self._held_before, 0), 0)

    def fits(self, jaxpr: Jaxpr) -> bool:
        """Always returns False, so that a deferred value is computed only when it is needed."""
        return False

    def run(self, jaxpr: Jaxpr, inputs: Arrays) -> Arrays:
        key = None if self.compiled is None else hashing.exact(jaxpr, with_rules=False)
        if self.compiled and key in self.compiled:
            return self.compiled[key](*inputs)
        program = Program.of_jaxpr(self.fitter.code.name, jaxpr)
        program = dataclasses.replace(program, user=self.fitter.code.user)
        fitted = self.fitter.fit_value(program, Allowance(self.fitter.budget, purpose="set-up"))
        if self.compiled is not None and key and fitted.run and len(self.compiled) < _MOST_KEPT:
            self.compiled[key] = fitted.run
        return fitted.run(*inputs) if fitted.run else compat.eval_jaxpr(jaxpr, *inputs)


def _live_bytes() -> int:
    return sum(avals.nbytes(jax.typeof(array)) for array in jax.live_arrays())


class DeferringModel:
    """A shrunk kernel's `model`, which defers its large operations when it is called.

    Libraries such as ArviZ run `kernel.model` to find its sites.
    """

    __wrapped__: Callable[..., Any]

    def __init__(self, model: Callable[..., Any], fitter: Fitter) -> None:
        wrapping.wraps(model)(self)
        self._deferring = functools.partial(deferring, fitter, validates=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._deferring(), numpyro_compat.staging_validation():
            return numpyro_compat.under_handler(self.__wrapped__)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":  # not yet set while the object is copied or unpickled
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other == self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)
