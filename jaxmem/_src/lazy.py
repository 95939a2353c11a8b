"""Import each public name when it is first used.

So NumPyro is only needed by those who use it, and the command line leaves JAX alone until the
user's code has set its environment variables.
"""

import contextlib
import importlib
import sys
from typing import Any

_MODULES = ("numpyro", "testing")
_HOMES = {
    "BudgetError": "errors",
    "JaxmemError": "errors",
    "Plan": "planning.plan",
    "Report": "reports.report",
    "fori_loop": "api.loops",
    "forward_mode": "api.forward_mode",
    "inspect": "reports.inspect",
    "largest_size": "api.largest_size",
    "map": "api.maps",
    "pairwise_sum": "api.pairwise",
    "scan": "api.loops",
    "shrink": "api.shrink",
    "sum_map": "api.maps",
    "watch": "watch.watch",
    "while_loop": "api.loops",
}


def import_on_first_use(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"jaxmem.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxmem' has no attribute {name!r}")
    if _HOMES[name] != "errors":
        # Import JAX first. Under `jaxmem run` that triggers the import of the rest of jaxmem, which
        # must not find one of our modules half imported.
        importlib.import_module("jax")
    value = getattr(importlib.import_module(f"jaxmem._src.{_HOMES[name]}"), name)
    setattr(sys.modules["jaxmem"], name, value)
    return value


def marking_sites() -> contextlib.AbstractContextManager[dict[str, Any]]:
    """Returns a context that marks NumPyro's sites, or does nothing if NumPyro is not imported."""
    if "numpyro" not in sys.modules:
        return contextlib.nullcontext({})
    return importlib.import_module("jaxmem._src.numpyro.sites").marking()


def public_names() -> list[str]:
    return sorted(_HOMES)
