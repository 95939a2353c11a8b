"""Find out why a JAX gradient needs so much memory, and make it fit in one line."""

from typing import TYPE_CHECKING

from jaxmem._src.version import VERSION as __version__  # noqa: F401

if TYPE_CHECKING:
    from jaxmem import numpyro as numpyro
    from jaxmem import testing as testing
    from jaxmem._src.api.forward_mode import forward_mode
    from jaxmem._src.api.largest_size import largest_size
    from jaxmem._src.api.loops import fori_loop, scan, while_loop
    from jaxmem._src.api.maps import map, sum_map
    from jaxmem._src.api.pairwise import pairwise_sum
    from jaxmem._src.api.shrink import shrink
    from jaxmem._src.errors import BudgetError, JaxmemError
    from jaxmem._src.planning.plan import Plan
    from jaxmem._src.reports.inspect import inspect
    from jaxmem._src.reports.report import Report
    from jaxmem._src.watch.watch import watch
else:
    from jaxmem._src.lazy import import_on_first_use as __getattr__  # noqa: F401
    from jaxmem._src.lazy import public_names as __dir__  # noqa: F401

__all__ = [
    "BudgetError",
    "JaxmemError",
    "Plan",
    "Report",
    "fori_loop",
    "forward_mode",
    "inspect",
    "largest_size",
    "map",
    "pairwise_sum",
    "scan",
    "shrink",
    "sum_map",
    "watch",
    "while_loop",
]
