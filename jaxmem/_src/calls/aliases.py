"""Refuse a function that reaches one container both as an argument and in another way.

The function is traced on a copy of its arguments, so a change to the copy would not show in the
original. That matters if it also reads the original, through a closure, a global or an object that
is not a pytree.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from jaxmem._src.calls import closures, objects
from jaxmem._src.calls.arguments import Call
from jaxmem._src.calls.updates import ALIASED, Updates
from jaxmem._src.compat import Jaxpr
from jaxmem._src.errors import JaxmemError
from jaxmem._src.jaxprs import hashing


def check(call: Call, updates: Updates, jaxpr: Jaxpr, trace_again: Callable[[], Jaxpr]) -> None:
    """Raises if the function changes a field of the copy, and also reads it from the original.

    To find out, it traces the function again with unusable values in the original's fields.
    """
    if not (fields := _within_reach(call, updates)):
        return
    with _spoiled(fields):
        try:
            is_read = hashing.outline(trace_again()) != hashing.outline(jaxpr)
        except Exception as error:  # a spoiled value can make the user's code raise anything
            raise JaxmemError(ALIASED) from error
    if is_read:
        raise JaxmemError(ALIASED)


def _within_reach(call: Call, updates: Updates) -> list[tuple[Any, str]]:
    if not updates.fields:
        return []
    copy = call.skeleton.fill(call.arrays)
    roots = [closures.reached_by(call.fn), call.skeleton.static_leaves()]
    reached = {id(obj) for obj, _, _ in objects.reachable(roots)}
    return [
        (original, field.name)
        for field in updates.fields
        if field.owner is None
        and id(original := objects.follow(call.arguments, field.path)) in reached
        if original is not objects.follow(copy, field.path)
    ]


@contextlib.contextmanager
def _spoiled(fields: list[tuple[Any, str]]) -> Iterator[None]:
    """Fills these fields with values that nothing can compute with, and restores them after."""
    saved = [objects.fields_of(obj).get(name, objects.ABSENT) for obj, name in fields]
    try:
        for (obj, name), value in zip(fields, saved, strict=True):
            spoiled: Any = object()
            if name == objects.ITEMS:
                is_dict = isinstance(value, dict)
                spoiled = dict.fromkeys(value, spoiled) if is_dict else [spoiled] * (len(value) + 1)
            objects.set_field(obj, name, spoiled)
        yield
    finally:
        for (obj, name), value in zip(fields, saved, strict=True):
            objects.set_field(obj, name, value)
