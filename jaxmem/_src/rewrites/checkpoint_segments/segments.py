"""Run each segment between two cuts as a function that the backward pass computes again."""

import bisect
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxmem._src import compat
from jaxmem._src.autodiff.opaque import mapped_first
from jaxmem._src.autodiff.recompute import as_differentiated, checkpoint_twice, recomputed
from jaxmem._src.compat import (
    Array,
    Arrays,
    Atom,
    Aval,
    Cotangents,
    Equation,
    FlatFunction,
    Indices,
    Jaxpr,
)
from jaxmem._src.cost.device import Device
from jaxmem._src.jaxprs import avals, effects, walk
from jaxmem._src.jaxprs.evaluate import (
    as_function,
    evaluate,
    function_of,
    group_equation,
    retrace,
)
from jaxmem._src.jaxprs.rules import pull_back
from jaxmem._src.jaxprs.walk import variables
from jaxmem._src.rewrites.checkpoint_segments.cuts import Cutting
from jaxmem._src.rewrites.keeping import Keep


def segmented(
    jaxpr: Jaxpr, cutting: Cutting, keeps: Sequence[Keep], device: Device
) -> FlatFunction:
    """Returns `jaxpr` cut into segments, each of which keeps what its entry of `keeps` says."""
    by_start = _segments(dict(enumerate(jaxpr.eqns)), jaxpr.outvars, cutting.cuts, keeps, device)
    nothing = [Keep()] * len(cutting.groups)
    by_start = _segments(by_start, jaxpr.outvars, cutting.groups, nothing, device)
    return functools.partial(evaluate, jaxpr, eqns=[*by_start.values()])


def _segments(
    by_start: dict[int, Equation],
    outputs: Sequence[Atom],
    cuts: Sequence[int],
    keeps: Sequence[Keep],
    device: Device,
) -> dict[int, Equation]:
    """Groups the equations before the last cut into checkpointed segments.

    Both `by_start` and the result are keyed by the index at which an equation starts in the jaxpr.
    """
    last_read = {var: start for start, eqn in by_start.items() for var in variables(eqn.invars)}
    results, ends, last_cut = {*variables(outputs)}, {*cuts}, max(cuts, default=0)
    grouped: dict[int, Equation] = {}
    pending: dict[int, Equation] = {}
    for start, eqn in by_start.items():
        stays_outside = start >= last_cut or effects.has_effects(eqn)
        if pending and (start in ends or stays_outside):
            eqns, inputs = [*pending.values()], walk.free_variables([*pending.values()])
            made = (var for each in eqns for var in each.outvars)
            kept = [v for v in made if v in results or last_read.get(v, 0) >= start]
            keep = keeps[bisect.bisect_right(cuts, min(pending))]
            fn = functools.partial(_checkpointed, device, keep, function_of(eqns, inputs, kept))
            grouped[min(pending)], pending = group_equation(fn, inputs, kept, eqns[0]), {}
        (grouped if stays_outside else pending)[start] = eqn
    return grouped


def _checkpointed(device: Device, keep: Keep, fn: FlatFunction, *args: Array) -> Arrays:
    """Returns `jax.checkpoint(fn)(*args)`, in a form that XLA cannot undo.

    On CPU, XLA merges a plain checkpoint's two computations again (JAX 0.10), or fuses the
    gradients of all the segments into one sum that keeps their terms alive. Only a plain one
    takes a policy, so there the estimate shows whether `keep` is of use.
    """
    if keep.policy or not device.recomputes_in_branches:
        return checkpoint_twice(fn, keep.policy)(*args)
    return mapped_first(retrace(fn, avals.of(args)), _recomputed_in_a_branch)(*args)


def _recomputed_in_a_branch(jaxpr: Jaxpr) -> FlatFunction:
    """Each pass is checkpointed too, for a second derivative."""

    def pullback(args: Arrays, perturbed: Indices, cotangents: Cotangents) -> Any:
        @jax.checkpoint
        def pull(args: Arrays, cotangents: Cotangents) -> Arrays:
            return pull_back(as_function(jaxpr), args, perturbed, cotangents)

        return in_a_branch(lambda: pull(args, cotangents), [jax.typeof(args[i]) for i in perturbed])

    def checkpointed(jaxpr: Jaxpr) -> FlatFunction:
        return jax.checkpoint(as_function(jaxpr))

    return recomputed(
        jaxpr,
        pullback,
        checkpointed,
        lambda perturbed: checkpointed(as_differentiated(jaxpr, perturbed)),
    )


def in_a_branch(fn: Callable[[], Arrays], types: Sequence[Aval]) -> Arrays:
    """Returns `fn()`, computed in a `cond`, so that XLA merges none of it with other code.

    XLA cannot tell that the branch is always taken.
    """
    is_taken = lax.optimization_barrier(np.True_)
    return lax.cond(is_taken, fn, lambda: [*map(compat.zeros_like_aval, types)])
