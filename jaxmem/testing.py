"""Assertions about memory, for a project's own tests."""

import jax as _  # noqa: F401  Before the rest, which `jaxmem run` imports once this is there.

from jaxmem._src.reports.assertions import assert_fits

__all__ = ["assert_fits"]
