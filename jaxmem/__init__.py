"""Find out why a JAX gradient needs so much memory, and make it fit in one line."""

from typing import TYPE_CHECKING

from jaxmem._src.diagnosis.inspect import inspect
from jaxmem._src.diagnosis.report import Report
from jaxmem._src.errors import BudgetError, JaxmemError
from jaxmem._src.planning.shrink import shrink
from jaxmem._src.transforms.forward import forward_mode

if TYPE_CHECKING:
    from jaxmem import numpyro as numpyro
else:
    from jaxmem._src.lazy import import_on_first_use as __getattr__  # noqa: F401

__all__ = ["BudgetError", "JaxmemError", "Report", "forward_mode", "inspect", "shrink"]
