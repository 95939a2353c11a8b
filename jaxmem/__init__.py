"""Find out why a JAX gradient needs so much memory, and make it fit in one line."""

from typing import TYPE_CHECKING

import lazy_loader

from jaxmem._src.errors import BudgetError, JaxmemError
from jaxmem._src.version import VERSION as __version__  # noqa: F401

__all__ = [
    "BudgetError",
    "JaxmemError",
    "Plan",
    "Report",
    "fori_loop",
    "forward_mode",
    "guard",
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

# These load on first use. So only those who use NumPyro need it, and the command line leaves JAX
# alone until the user's code has set its environment variables.
if TYPE_CHECKING:
    from jaxmem import numpyro as numpyro
    from jaxmem import testing as testing
    from jaxmem._src.public import *  # noqa: F403
else:
    __getattr__, *_ = lazy_loader.attach(
        __name__,
        ["numpyro", "testing"],
        {
            "_src.public": __all__,
            "_src.cli.extension": ["load_ipython_extension", "unload_ipython_extension"],
        },
    )
    __dir__ = __all__.copy
