"""The arrays that are on a device before a program runs, and the lines that made them."""

import collections
import math
from collections.abc import Collection
from typing import NamedTuple

import jax

from jaxmem._src import compat
from jaxmem._src.compat import Array, Jaxpr
from jaxmem._src.cost import host
from jaxmem._src.cost.device import Device
from jaxmem._src.cost.holders import Holder, Label, total_of
from jaxmem._src.jaxprs import avals
from jaxmem._src.jaxprs.source import Stack, UserCode, place
from jaxmem._src.reports.contents import Finding
from jaxmem._src.sizes import MIB, format_size, plural

TITLE = "already live"

_WORTH_A_LOOK = MIB  # smaller arrays are not checked for sharing a buffer


class Live(NamedTuple):
    array: Array
    nbytes: int  # the bytes of its shard on this device


def at_most(device: Device) -> float:
    """Returns an upper bound on the device's live bytes, quickly however many arrays there are."""
    if device.shares_host_memory:
        return host.resident_bytes()
    return ((device.handle and device.handle.memory_stats()) or {}).get("bytes_in_use", math.inf)


def on(device: Device, but_for: Jaxpr | None = None, made: Collection[int] = ()) -> list[Live]:
    """Returns the live arrays on the device, except those that the figure of `but_for` counts.

    That figure counts the jaxpr's constants, and one array of the shape and dtype of each input.

    Args:
      made: the ids of the arrays that `but_for` has made already, which are left out too.
    """
    counted = {*made, *map(id, compat.arrays_in(but_for) if but_for else ())}
    inputs = collections.Counter(
        map(_kind, (var.aval for var in but_for.invars) if but_for else ())
    )
    found, buffers = [], set()
    for array in jax.live_arrays(device.handle and device.handle.platform):
        if array.is_deleted() or device.handle not in array.sharding.device_set:
            continue
        nbytes = math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        if nbytes >= _WORTH_A_LOOK and len(array.sharding.device_set) == 1:
            if (address := array.unsafe_buffer_pointer()) in buffers:
                continue
            buffers.add(address)
        if id(array) not in counted:
            inputs[_kind(array)] -= 1
            found += [Live(array, nbytes)] * (inputs[_kind(array)] < 0)
    return found


def _kind(array: Array) -> tuple[object, ...]:
    return getattr(array, "shape", None), getattr(array, "dtype", None)


def total(arrays: list[Live]) -> int:
    return sum(each.nbytes for each in arrays)


def holders(arrays: list[Live], user: UserCode) -> list[Holder]:
    lines: dict[Stack, list[Live]] = collections.defaultdict(list)
    for each in arrays:
        lines[user.stack(each.array.traceback)[:2]].append(each)
    return sorted(map(_holder, lines.keys(), lines.values()), key=lambda holder: -holder.bytes)


def _holder(stack: Stack, arrays: list[Live]) -> Holder:
    largest = avals.describe(max(arrays, key=lambda each: each.nbytes).array)
    more = f", and {len(arrays) - 1:,} more" if arrays[1:] else ""
    return Holder(total(arrays), Label(TITLE, largest + more), None, len(arrays), stack=stack)


def finding(held: list[Holder]) -> Finding:
    nbytes, most = total_of(held), held[0]
    message = (
        f"{format_size(nbytes)} of other arrays are live when it starts, with "
        f"{format_size(most.bytes)} in {plural(most.count, 'array')} from {place(most.stack)}. "
        "Let go of those that are no longer needed, or keep a summary of them."
    )
    return Finding("live-arrays", message, nbytes, most.stack)
