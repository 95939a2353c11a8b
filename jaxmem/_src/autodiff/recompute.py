"""Recompute a function in the backward pass, and then pull its cotangents back.

`jax.checkpoint` does that for code that JAX may arrange as it likes. `recomputed` is for where a
rewrite has to decide what the backward pass looks like.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxmem._src import compat
from jaxmem._src.autodiff.hoisting import keeping_rules
from jaxmem._src.autodiff.transpose import custom_transpose, has_custom_transpose
from jaxmem._src.compat import Array, Arrays, Cotangents, FlatFunction, Indices, Jaxpr
from jaxmem._src.jaxprs import walk
from jaxmem._src.jaxprs.evaluate import as_function, input_avals, restricted, retrace

# Takes the inputs, the indices of the perturbed inputs, and the outputs' nonzero cotangents.
# Returns the cotangents of the perturbed inputs.
Pullback = Callable[[Arrays, Indices, Cotangents], Arrays]


def recomputed(
    jaxpr: Jaxpr,
    pullback: Pullback,
    make_reversible: Callable[[Jaxpr], FlatFunction] = as_function,
    primal: Callable[[Indices], FlatFunction] | None = None,
    **options: Any,
) -> FlatFunction:
    """Returns `jaxpr` as a function that saves only its inputs, with `pullback` as backward pass.

    Args:
      primal: takes the indices of the perturbed inputs, and returns the function to run as the
        forward pass. A higher derivative goes through that function.
      make_reversible, options: as for `custom_transpose`.
    """

    def forward(args: Arrays, perturbed: Indices, nonzero_outputs: Indices) -> Any:
        fn = primal(perturbed) if primal else as_function(as_differentiated(jaxpr, perturbed))
        return fn(*args), [], lambda inputs, cotangents: pullback(inputs, perturbed, cotangents)

    return custom_transpose(jaxpr, forward, make_reversible, **options)


def checkpoint_in_loop(
    body: Callable[..., Any], policy: Callable[..., bool] | None = None
) -> Callable[..., Any]:
    """Applies `jax.checkpoint` to a loop's body.

    It needs no `prevent_cse`, since XLA merges nothing between the forward and the backward loop.
    """
    return checkpoint_twice(keeping_rules(body), policy, prevent_cse=False)


def checkpoint_twice(
    fn: Callable[..., Any], policy: Callable[..., bool] | None, prevent_cse: bool = True
) -> Callable[..., Any]:
    """As `jax.checkpoint`, but a second derivative recomputes `fn` too.

    JAX leaves no checkpoint around the forward pass of the first. The inner one stays there.
    """
    inner = jax.checkpoint(fn, prevent_cse=prevent_cse, policy=policy)
    return jax.checkpoint(inner, prevent_cse=False, policy=policy)


def as_differentiated(jaxpr: Jaxpr, perturbed: Sequence[int]) -> Jaxpr:
    """Returns `jaxpr` as it runs in the forward pass of a derivative by the `perturbed` inputs.

    There a custom rule, and not the function that it belongs to, computes the primal outputs.
    """
    rules = walk.find(jaxpr, "custom_jvp_call", "custom_vjp_call")
    if all(has_custom_transpose(found.eqn) for found in rules):
        return jaxpr

    def forwards(*args: Array) -> Arrays:
        along = restricted(as_function(jaxpr), args, perturbed)
        return jax.vjp(along, *(args[i] for i in perturbed))[0]

    return compat.without_dead_code(retrace(forwards, input_avals(jaxpr)))
