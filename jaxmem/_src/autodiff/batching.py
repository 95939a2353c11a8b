"""Keep a loop's schedule the same for all the lanes of a `vmap`, whenever that is applied.

If each lane had its own, every step would select over all the checkpoints.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from jaxmem._src import compat


def most(count: Any) -> Any:
    """`count`, or under `vmap` the largest of any lane."""
    return _most.bind(count)[0]


def true_unless_vmapped(flag: Any) -> Any:
    """For a flag that is known to be true where there is one lane, so that XLA can drop it."""
    return _true.bind(flag)[0]


def _most_batched(args: Sequence[Any], axes: Sequence[Any], axis: compat.Axis) -> Any:
    return [most(jnp.max(args[0], initial=0))], [None]


def _true_batched(args: Sequence[Any], axes: Sequence[Any], axis: compat.Axis) -> Any:
    return (_true.bind(*args) if axes[0] is None else args), axes


def _primitive(name: str, expand: Any, batched: Any) -> core.Primitive:
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda aval: [aval])
    compat.register_expansion(primitive, expand)
    compat.register_batching(primitive, batched)
    return primitive


_most = _primitive("jaxmem_most", lambda count: [count], _most_batched)
_true = _primitive("jaxmem_true", lambda flag: [jnp.ones_like(flag)], _true_batched)
