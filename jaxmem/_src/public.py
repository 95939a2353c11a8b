"""The public names that need JAX. `jaxmem` imports this file when one of them is first used."""

# JAX comes first. Under `jaxmem run` its import sets off that of the guard, which must not find one
# of our modules half imported.
import jax

from jaxmem._src.api.forward_mode import forward_mode
from jaxmem._src.api.largest_size import largest_size
from jaxmem._src.api.loops import fori_loop, scan, while_loop
from jaxmem._src.api.maps import map, sum_map
from jaxmem._src.api.pairwise import pairwise_sum
from jaxmem._src.api.shrink import shrink
from jaxmem._src.guard.guarding import guard
from jaxmem._src.planning.plan import Plan
from jaxmem._src.reports.inspect import inspect
from jaxmem._src.reports.report import Report
from jaxmem._src.watch.watch import watch
