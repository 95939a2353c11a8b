"""Mark the equations that score or draw a NumPyro site.

NumPyro calls `log_prob` after the model has returned, so the `sample` statement is in no
traceback. A named scope carries it instead, and survives every transformation.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxmem._src import compat
from jaxmem._src.jaxprs.scopes import Site
from jaxmem._src.numpyro import compat as numpyro_compat


@contextlib.contextmanager
def marking() -> Iterator[dict[str, Site]]:
    """Mark what this block traces. Yields the sites that it meets."""
    met: dict[str, Site] = {}

    def scope(name: str, is_replayed: bool, is_deterministic: bool) -> Callable[[], Any]:
        site = Site(name)
        in_loop = met[name].tracebacks if is_replayed and name in met else ()
        site.tracebacks = *in_loop, compat.current_traceback()
        site.is_deterministic, met[name] = is_deterministic, site
        return lambda: jax.named_scope(site)

    with numpyro_compat.scoping_sites(scope), numpyro_compat.staging_validation():
        yield met
