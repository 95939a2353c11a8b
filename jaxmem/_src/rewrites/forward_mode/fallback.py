"""Forward mode that gives the gradient of reverse mode, by falling back on that.

The two modes multiply the same factors in opposite orders. So a tangent can overflow, or meet an
infinite slope, where no cotangent does. Either leaves a Jacobian that is not finite. The backward
pass then sets the Jacobian aside, and goes through the loops in reverse with a few checkpoints.
Derivatives of a higher order, and those of anything but the parameters, always do that.
"""

import functools
from typing import Any

from jax import lax

from jaxmem._src.autodiff.opaque import Derivative, call_opaquely
from jaxmem._src.autodiff.recompute import as_differentiated
from jaxmem._src.autodiff.transpose import custom_transpose
from jaxmem._src.compat import Array, Arrays, Cotangents, FlatFunction, Indices, Jaxpr
from jaxmem._src.jaxprs import avals, scopes
from jaxmem._src.jaxprs.evaluate import as_function, evaluate, retrace
from jaxmem._src.jaxprs.rules import pull_back
from jaxmem._src.rewrites.checkpoint_loop.reversal import in_both_modes
from jaxmem._src.rewrites.forward_mode import overflow
from jaxmem._src.rewrites.forward_mode.jacobians import ForwardMode, along


def with_fallback(mode: ForwardMode, chunk: int, reversible: Jaxpr) -> FlatFunction:
    """Returns the program in forward mode, with reverse mode to fall back on.

    Reverse mode goes through `reversible`, which is the same program with its loops checkpointed.
    """
    count, backwards = len(reversible.invars), as_function(reversible)

    def forward(args: Arrays, perturbed: Indices, nonzero_outputs: Indices) -> Any:
        wanted = [k for k in nonzero_outputs if k < mode.transform.values]
        is_planned = {*perturbed} <= {*mode.transform.parameters}
        if not (wanted and is_planned and any(avals.elements(args[i]) for i in perturbed)):
            wanted = []

        def by_forward_mode(*args: Array) -> Arrays:
            outputs, jacobians = mode.jacobians(args, perturbed, wanted, chunk)
            return [*outputs, *(jacobians[k] for k in wanted)]

        def for_higher_orders(*args: Array) -> Arrays:
            jacobians = by_forward_mode(*lax.stop_gradient(args))[len(reversible.outvars) :]
            return [*backwards(*args), *jacobians]

        def backward(known: Arrays, cotangents: Cotangents) -> Arrays:
            def seeds(inputs: Arrays) -> Cotangents:
                return dict(zip(cotangents, inputs[len(known) :], strict=True))

            def in_reverse(*inputs: Array) -> Arrays:
                return pull_back(backwards, inputs[:count], perturbed, seeds(inputs))

            def from_jacobians(*inputs: Array) -> Arrays:
                jacobians = dict(zip(wanted, inputs[count:], strict=False))

                def linear(*args: Array) -> Any:
                    return along(jacobians, [args[i] for i in perturbed], mode.scale(perturbed))

                return pull_back(linear, inputs[:count], perturbed, seeds(inputs))

            def either(*inputs: Array) -> Arrays:
                # Reverse mode may mask an infinite cotangent, which a Jacobian multiplies by 0.
                has_failed = overflow.anywhere(overflow.is_not_finite(inputs[count:]))
                branches = (functools.partial(f, *inputs) for f in (in_reverse, from_jacobians))
                with scopes.seldom_dear():
                    return lax.cond(has_failed, *branches)

            if not cotangents.keys() <= {*wanted}:
                return in_reverse(*known, *cotangents.values())
            return _call(either, in_reverse, *known, *cotangents.values())

        if not wanted:
            return evaluate(as_differentiated(reversible, perturbed), *args), [], backward
        results = _call(by_forward_mode, for_higher_orders, *args)
        return results[: -len(wanted)], results[-len(wanted) :], backward

    return custom_transpose(mode.program.jaxpr, forward, in_both_modes)


def _call(fn: FlatFunction, differentiated: FlatFunction, *args: Array) -> list[Array]:
    """Returns `fn(*args)`, in a call for which JAX differentiates `differentiated` instead."""
    derivative = Derivative(for_inputs=lambda perturbed: differentiated)
    return call_opaquely(retrace(fn, avals.of(args)), derivative, *args)
