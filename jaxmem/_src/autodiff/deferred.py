"""Put off the choice of a size until it is known which inputs are differentiated."""

import functools
from collections.abc import Callable

from jaxmem._src.autodiff.custom import custom_jvp
from jaxmem._src.autodiff.opaque import Derivative, call_opaquely
from jaxmem._src.compat import Array, Arrays, FlatFunction, Indices, Pushed
from jaxmem._src.jaxprs import avals
from jaxmem._src.jaxprs.evaluate import retrace
from jaxmem._src.jaxprs.rules import jvp_of, perturbed_among


def sized_on_use(
    build: Callable[[int], FlatFunction],
    size_for: Callable[[Indices], int],
    args: Arrays,
    is_mapped_first: bool,
) -> Arrays:
    """Returns `build(size)(*args)`, with `size = size_for(indices of the perturbed inputs)`.

    Args:
      is_mapped_first: whether a `vmap` has to be applied before the derivative, as it does for a
        `custom_vjp`. The call is then opaque, and `shrink` cannot rewrite the code inside it.
    """
    size_for = functools.cache(size_for)
    if is_mapped_first:
        derivative = Derivative(for_inputs=lambda perturbed: build(size_for(perturbed)))
        return call_opaquely(retrace(build(size_for(())), avals.of(args)), derivative, *args)

    def rule(primals: Arrays, tangents: Arrays) -> Pushed:
        return jvp_of(build(size_for(perturbed_among(tangents))), primals, tangents)

    def jaxmem_sized(*args: Array) -> Arrays:
        return build(size_for(()))(*args)

    return custom_jvp(jaxmem_sized, rule)(*args)
