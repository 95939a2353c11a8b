"""Compute a function one way, and differentiate it another.

A rewrite of a program that is run as it is drops custom rules, and uses loops that reverse mode
cannot pass. If somebody takes a derivative after all, that has to come from the original.
"""

import functools
from collections.abc import Callable

from jaxmem._src import compat
from jaxmem._src.autodiff.custom import custom_jvp
from jaxmem._src.autodiff.opaque import Derivative, call_opaquely
from jaxmem._src.compat import Array, Arrays, FlatFunction, Indices, Jaxpr, Pushed
from jaxmem._src.jaxprs.evaluate import input_avals, retrace
from jaxmem._src.jaxprs.rules import jvp_of, perturbed_among


def substituted(
    original: Jaxpr, rewritten: FlatFunction, derivative: Callable[[Indices], FlatFunction]
) -> FlatFunction:
    """`rewritten`, in whose place JAX differentiates `derivative(the perturbed inputs)`."""
    types = input_avals(original)
    if compat.uses_refs(original):  # JAX cannot discharge the refs of a primitive of ours

        def rule(primals: Arrays, tangents: Arrays) -> Pushed:
            return jvp_of(derivative(perturbed_among(tangents)), primals, tangents)

        return custom_jvp(lambda *args: rewritten(*args), rule)

    # `jax.jit` drops the arguments that nothing reads, but cannot look into an opaque call.
    used = compat.inputs_used_for(original, range(len(original.outvars)))

    def on_used(fn: FlatFunction) -> FlatFunction:
        def run(*args: Array) -> Arrays:
            given = dict(zip(used, args, strict=True))
            inputs = (
                given[i] if i in given else compat.zeros_like_aval(x) for i, x in enumerate(types)
            )
            return [*map(compat.as_weak_as, fn(*inputs), output_avals)]

        return run

    def for_inputs(perturbed: Indices) -> FlatFunction:
        return on_used(derivative(tuple(used[i] for i in perturbed)))

    output_avals = [atom.aval for atom in original.outvars]
    jaxpr = compat.without_dead_code(retrace(on_used(rewritten), [types[i] for i in used]))
    call = functools.partial(call_opaquely, jaxpr, Derivative(for_inputs=for_inputs))
    return lambda *args: call(*(args[i] for i in used))
