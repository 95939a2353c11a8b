"""Keep NumPyro's uncompiled runs of a model or a guide within the budget.

NumPyro runs them forwards to find their sites and first values, and reads little of what they
compute. So large operations are deferred, and only those that a site's value needs are ever run.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxmem._src import compat
from jaxmem._src.calls import wrapping
from jaxmem._src.calls.tracing import Program
from jaxmem._src.compat import Arrays, Aval, Jaxpr
from jaxmem._src.cost import heap
from jaxmem._src.jaxprs import avals, walk
from jaxmem._src.jaxprs.deferral import Deferral, Deferred
from jaxmem._src.numpyro import compat as numpyro_compat
from jaxmem._src.numpyro.fitter import Fitter
from jaxmem._src.numpyro.subjects import Subject
from jaxmem._src.planning.allowance import Allowance


@contextlib.contextmanager
def deferring(fitter: Fitter, subject: Subject) -> Iterator[None]:
    """For each run under a handler that this block makes outside any transformation."""
    under_way: list[_Deferral] = []

    def handle(original: Callable[..., Any], handler: Any, *args: Any, **kwargs: Any) -> Any:
        if compat.is_tracing():
            return original(handler, *args, **kwargs)
        under_way.append(deferral := _Deferral(_Runner(fitter, subject), (), records=False))
        try:
            with compat.set_current_trace(deferral):
                result = original(handler, *args, **kwargs)
        finally:
            under_way.pop()
        _settle(deferral, numpyro_compat.chosen_sites(handler))
        return result

    def set_up_guide(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # It checks its initial values only if they are arrays.
        is_deferred = under_way and compat.current_trace() is under_way[-1]
        with compat.evaluating() if is_deferred else contextlib.nullcontext():
            original(*args, **kwargs)

    with numpyro_compat.handling.around(handle), numpyro_compat.guide_setup.around(set_up_guide):
        yield
    if not compat.is_tracing():
        heap.give_back()


def _settle(deferral: Deferral, sites: Sequence[dict[str, Any]]) -> None:
    """Give these sites arrays for values. All else is computed if it is ever read."""
    values = compat.leaves_of([site["value"] for site in sites])
    if needed := [x for x in values if type(x) is Deferred]:
        deferral.compute(needed)
        for site in sites:
            site["value"] = jax.tree.map(_lowered, site["value"])


def _lowered(x: Any) -> Any:
    return x.full_lower() if type(x) is Deferred else x


class _Deferral(Deferral):
    def bytes_made(self, types: Sequence[Aval], params: dict[str, Any]) -> int:
        """A jitted network or a loop can be large inside, and have a small result."""
        made = walk.Tally(avals.bytes_made)
        return max([super().bytes_made(types, params), *map(made, walk.jaxprs_in(params))])


@dataclasses.dataclass
class _Runner:
    fitter: Fitter
    subject: Subject

    def __post_init__(self) -> None:
        self._held_before = _live_bytes()

    def room(self) -> float:
        return max(self.fitter.budget - max(_live_bytes() - self._held_before, 0), 0)

    def fits(self, jaxpr: Jaxpr) -> bool:
        """So that nothing is computed before it is read."""
        return False

    def run(self, jaxpr: Jaxpr, inputs: Arrays) -> Arrays:
        program = Program.of_jaxpr(self.subject.name, jaxpr)
        program = dataclasses.replace(program, user=self.subject.user)
        fitted = self.fitter.fit_value(program, Allowance(self.fitter.budget, subject="set-up"))
        return (fitted.run or core.jaxpr_as_fun(jaxpr))(*inputs)


def _live_bytes() -> int:
    return sum(avals.nbytes(jax.typeof(array)) for array in jax.live_arrays())


class DeferringModel:
    """A shrunk kernel's `model`, for those who run it to find its sites, as ArviZ does."""

    __wrapped__: Callable[..., Any]

    def __init__(self, model: Callable[..., Any], fitter: Fitter, subject: Subject) -> None:
        wrapping.wraps(model)(self)
        self._deferring = functools.partial(deferring, fitter, subject)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._deferring(), numpyro_compat.staging_validation():
            return numpyro_compat.under_handler(self.__wrapped__)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":  # a copy that is still empty
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other == self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)
