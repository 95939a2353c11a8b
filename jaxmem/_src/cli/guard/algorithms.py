"""Send NumPyro's `MCMC.run` and SVI through a guard."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from numpyro.infer import MCMC, SVI

from jaxmem._src.cli.guard.guard import Entry, Guard, describe
from jaxmem._src.numpyro import subjects
from jaxmem._src.numpyro.inspect import inspect
from jaxmem._src.numpyro.shrink import shrink

# How many positional arguments come before the model's.
_SVI_METHODS = {"run": 2, "init": 1, "update": 1, "stable_update": 1}


def install(guard: Guard, on_call: Callable[[], None]) -> None:
    def admit(algorithm: Any, args: Any, kwargs: Any, settings: Any) -> Entry:
        options = {key: value for key, value in kwargs.items() if key not in _NOT_THE_MODELS}
        name = subjects.Subject.of(getattr(algorithm, "sampler", algorithm)).name
        key = name, settings, describe((args, options))
        report = functools.partial(inspect, budget=guard.budget_bytes, confirm=guard.confirms)
        return guard.admit(key, name, lambda: report(algorithm, args, options))

    def run_chains(stock: Any, mcmc: Any, *args: Any, **kwargs: Any) -> Any:
        entry = admit(mcmc, args[1:], kwargs, _identity(mcmc))
        with guard.covering(), guard.stopping_if_too_large(entry):
            if not guard.needs_shrinking(entry):
                return stock(mcmc, *args, **kwargs)
            small = shrink(mcmc, guard.budget_bytes)
            entry.is_shrunk, entry.remark = True, "shrunk"
            small.run(*args, **kwargs)
            return vars(mcmc).update(vars(small))

    def fit(name: str, stock: Any, svi: Any, *args: Any, **kwargs: Any) -> Any:
        if name.endswith("update"):
            on_call()
        entry = admit(svi, args[_SVI_METHODS[name] :], kwargs, _identity(svi))
        with guard.covering(), guard.stopping_if_too_large(entry):
            if not guard.needs_shrinking(entry):
                return stock(svi, *args, **kwargs)
            if svi not in twins:
                twins[svi] = shrink(svi, guard.budget_bytes)
            small, entry.is_shrunk, entry.remark = twins[svi], True, "shrunk"
            small.constrain_fn = svi.constrain_fn
            try:
                return getattr(small, name)(*args, **kwargs)
            finally:
                svi.constrain_fn = small.constrain_fn

    def replace(owner: type, name: str, guarded: Callable[..., Any]) -> None:
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if guard.is_covered:
                return stock(self, *args, **kwargs)
            return guarded(stock, self, *args, **kwargs)

        setattr(owner, name, method)

    twins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
    replace(MCMC, "run", run_chains)
    for name in _SVI_METHODS:
        replace(SVI, name, functools.partial(fit, name))


_NOT_THE_MODELS = ("rng_key", "num_steps", "svi_state", "init_state")
_identities: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


def _identity(algorithm: Any) -> object:
    """Unlike an `id`, it is never given to a later object."""
    return _identities.setdefault(algorithm, object())
