"""Run a program only for its time. It has no effect, and spends none of the user's arrays."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxmem._src import compat
from jaxmem._src.compat import Array, Arrays, Jaxpr
from jaxmem._src.cost.device import Device
from jaxmem._src.jaxprs import avals, effects, meshes, scopes, walk
from jaxmem._src.jaxprs.evaluate import as_function
from jaxmem._src.jaxprs.source import UserCode


class Inputs:
    """The inputs of a jaxpr: those `given` where their values are known, and else made-up ones."""

    def __init__(self, jaxpr: Jaxpr, given: Sequence[Any], shardings: Sequence[Any]) -> None:
        self._jaxpr, self._shardings = jaxpr, shardings
        values = enumerate(map(compat.value_if_known, given))
        self._known = {i: x for i, x in values if x is not None}
        self.are_given = len(self._known) == len(jaxpr.invars)

    def bytes_in_place(self, donated: Sequence[int]) -> int:
        """Returns the bytes of the inputs that are on the device already, and need no copy."""
        kept = (x for i, x in self._known.items() if i not in donated and isinstance(x, jax.Array))
        return sum(avals.nbytes(jax.typeof(x)) for x in kept)

    @functools.cached_property
    def arrays(self) -> list[Array]:
        arrays = []
        for i, placed in enumerate(meshes.placed_inputs(self._jaxpr, self._shardings)):
            sharding = placed.sharding if isinstance(placed, jax.ShapeDtypeStruct) else None
            if i not in self._known:
                make = jax.jit(_made_up, static_argnums=(1, 2), out_shardings=sharding)
                arrays.append(make(i, placed.shape, placed.dtype))
                continue
            if (x := jnp.asarray(self._known[i])).shape != placed.shape:
                x = jnp.broadcast_to(x, placed.shape)  # for each chain
            arrays.append(jax.device_put(x, sharding))
        return arrays


def _made_up(seed: int, shape: tuple[int, ...], dtype: Any) -> Array:
    """Zero is a valid index. Most functions are finite for small positive floats."""
    if not jax.dtypes.issubdtype(dtype, jnp.inexact):
        return jnp.zeros(shape, dtype)
    return jax.random.uniform(jax.random.key(seed), shape, "float32", 0.01, 0.1).astype(dtype)


def why_not_run(jaxpr: Jaxpr, device: Device, user: UserCode, has_values: bool) -> str | None:
    """Returns why the program cannot be run for its time, or None if it can."""
    if not device.is_present:
        return f"this machine has no {device.name}"
    if not walk.can_stand_alone(jaxpr) or jax.sharding.get_abstract_mesh().manual_axes:
        return "it is part of the transformation that it is called in"
    if meshes.are_abstract(meshes.placed_inputs(jaxpr, ())):
        return "its mesh has no devices"
    if effect := effects.describe_first(jaxpr, user, but_prints=True):
        return f"{effect} would take place"
    for found in walk.find(jaxpr, "pure_callback"):
        return f"the callback at {found.place(user)} would be called"
    loops = (each for each in walk.find(jaxpr, "while") if not scopes.is_in_schedule(each.eqn))
    for found in () if has_values else loops:
        return (
            f"the while_loop at {found.place(user)} might not end on made-up values. Call "
            ".plan(*args) with real arrays first"
        )
    return None


@contextlib.contextmanager
def running_on(device: Device) -> Iterator[None]:
    """In this block operations run at once on `device`, whatever is being traced around it."""
    with (
        compat.evaluating(),
        jax.default_device(device.handle),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


def stopwatch(
    jaxpr: Jaxpr, inputs: Arrays, donated: Sequence[int], options: compat.CompilerOptions
) -> Callable[[], float]:
    """Returns a function that runs the jaxpr without its prints, and gives the seconds taken."""
    silent = as_function(effects.without_prints(jaxpr))
    fn = jax.jit(silent, donate_argnums=tuple(donated), compiler_options=dict(options) or None)

    def run() -> float:
        args = jax.block_until_ready(
            [x.copy() if i in donated else x for i, x in enumerate(inputs)]
        )
        began = time.perf_counter()
        jax.block_until_ready(fn(*args))
        return time.perf_counter() - began

    return run
