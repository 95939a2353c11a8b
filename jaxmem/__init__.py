"""Find out why a JAX gradient needs so much memory, and make it fit in one line."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxmem import numpyro as numpyro
    from jaxmem import testing as testing
    from jaxmem._src.diagnosis.inspect import inspect
    from jaxmem._src.diagnosis.report import Report
    from jaxmem._src.errors import BudgetError, JaxmemError
    from jaxmem._src.planning.shrink import shrink
    from jaxmem._src.runtime.watch import watch
    from jaxmem._src.transforms.forward import forward_mode
    from jaxmem._src.transforms.loops import fori_loop, scan, while_loop
    from jaxmem._src.transforms.maps import map, sum_map
    from jaxmem._src.transforms.pairwise import pairwise_sum
else:
    from jaxmem._src.lazy import import_on_first_use as __getattr__  # noqa: F401
    from jaxmem._src.lazy import public_names as __dir__  # noqa: F401

__all__ = [
    "BudgetError",
    "JaxmemError",
    "Report",
    "fori_loop",
    "forward_mode",
    "inspect",
    "map",
    "pairwise_sum",
    "scan",
    "shrink",
    "sum_map",
    "watch",
    "while_loop",
]
