"""Compute a function one way, and differentiate it another.

When we rewrite a program whose gradient we do not expect to be taken, we drop custom rules and use
loops that reverse mode cannot pass through. If somebody takes a derivative after all, it has to
come from the original program.
"""

import functools
from collections.abc import Callable

import jax

from jaxmem._src import compat
from jaxmem._src.autodiff.custom import custom_jvp
from jaxmem._src.autodiff.opaque import Derivative, call_opaquely
from jaxmem._src.compat import Array, Arrays, FlatFunction, Indices, Jaxpr, Pushed
from jaxmem._src.errors import JaxmemError
from jaxmem._src.jaxprs import avals, rules
from jaxmem._src.jaxprs.evaluate import evaluate, input_avals, restricted, retrace


def substituted(
    original: Jaxpr, rewritten: FlatFunction, derivative: Callable[[Indices], FlatFunction]
) -> FlatFunction:
    """Returns a function that runs `rewritten`, but is differentiated as `derivative(perturbed)`.

    `perturbed` holds the indices of the inputs that have a tangent.
    """
    types = input_avals(original)
    if compat.uses_outer_refs(original):  # JAX cannot pass a ref into a call with a custom rule
        return lambda *args: [
            *map(_unless_differentiated, rewritten(*map(_unless_differentiated, args)))
        ]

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
    jaxpr = retrace(on_used(rewritten), [types[i] for i in used])
    jaxpr = compat.without_dead_code(compat.without_own_refs(jaxpr))
    finish = _linearized_first if compat.has_own_refs(original) else None
    call = functools.partial(call_opaquely, jaxpr, Derivative(for_inputs=for_inputs, finish=finish))
    return lambda *args: call(*(args[i] for i in used))


def _linearized_first(fn: FlatFunction) -> FlatFunction:
    """Gives `fn` a JVP rule that linearises it, and turns the linear part's refs into arrays.

    JAX cannot transpose a JVP rule in which a ref starts from a constant. Turning refs into arrays
    drops custom rules, so that is done to the linear part alone.
    """

    def jvp(primals: Arrays, tangents: Arrays) -> Pushed:
        perturbed = rules.perturbed_among(tangents)
        given = [tangents[i] for i in perturbed]
        outputs, linear = jax.linearize(
            restricted(fn, primals, perturbed), *(primals[i] for i in perturbed)
        )
        floats = [k for k, x in enumerate(outputs) if avals.is_inexact(x)]
        jaxpr = retrace(lambda *ts: [*filter(avals.is_inexact, linear(*ts))], avals.of(given))
        pushed = evaluate(compat.without_own_refs(jaxpr), *given)
        return rules.with_zeros(outputs, dict(zip(floats, pushed, strict=True)))

    return custom_jvp(fn, jvp)


def _unless_differentiated(x: Array) -> Array:
    def refuse(primals: Arrays, tangents: Arrays) -> Pushed:
        raise JaxmemError(
            "A function that uses a ref from outside cannot be differentiated once it has been "
            "shrunk as a whole program. Shrink the function that takes the derivative."
        )

    if compat.is_ref(jax.typeof(x)) or not avals.is_inexact(x):
        return x
    return custom_jvp(lambda x: [x], refuse)(x)[0]
