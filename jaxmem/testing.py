"""Assertions about memory, for a project's own tests."""

from jaxmem._src.reports.assertions import assert_fits

__all__ = ["assert_fits"]
