"""Diagnose a NumPyro model or a whole run, and make a kernel or an SVI fit in one line."""

from jaxmem._src.numpyro.inspect import inspect
from jaxmem._src.numpyro.shrink import shrink

__all__ = ["inspect", "shrink"]
