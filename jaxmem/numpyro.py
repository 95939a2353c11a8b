"""Diagnose a NumPyro model or a whole run, and make it fit in one line."""

import numpyro as _  # noqa: F401  Before the rest, which `jaxmem run` imports once this is there.

from jaxmem._src.numpyro.draws.folder import load_draws
from jaxmem._src.numpyro.inspect import inspect
from jaxmem._src.numpyro.shrink import shrink

__all__ = ["inspect", "load_draws", "shrink"]
