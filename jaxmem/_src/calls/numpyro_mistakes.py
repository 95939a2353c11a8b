"""Recognise what was meant for `jaxmem.numpyro`, without importing NumPyro."""

import traceback

from jaxmem._src.errors import UsageError

MODEL = (
    "A NumPyro model is for jaxmem.numpyro: jaxmem.numpyro.inspect(model, args), or "
    "jaxmem.numpyro.shrink(NUTS(model), budget)."
)


def _is_inference(module: str) -> bool:
    return module.startswith("numpyro.infer")


def is_unseeded_model(error: Exception) -> bool:
    """Whether the error comes from a `numpyro.sample` that no algorithm has given a key."""
    frames = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__") or "" for frame, _ in frames]
    lacks_key = isinstance(error, AssertionError) or "rng_key" in str(error)
    return lacks_key and "numpyro.primitives" in modules and not any(map(_is_inference, modules))


def refuse_algorithm(fn: object, caller: str) -> None:
    """Raises if `fn` is a kernel, an `MCMC`, an `SVI` or a `Predictive`."""
    kind = type(fn)
    is_numpyros = any(_is_inference(each.__module__) for each in kind.__mro__)
    if is_numpyros and (not callable(fn) or kind.__name__ == "Predictive"):
        own = "shrink" if caller in ("shrink", "forward_mode") else "inspect"
        raise UsageError(
            f"jaxmem.{caller} takes a function. For a NumPyro {kind.__name__}, use "
            f"jaxmem.numpyro.{own}."
        )
