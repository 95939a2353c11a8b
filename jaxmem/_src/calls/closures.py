"""What a function can reach beside its arguments."""

import contextlib
import functools
import inspect
from typing import Any

_DEEPEST = 3  # functions within functions


def reached_by(fn: Any, depth: int = _DEEPEST) -> list[Any]:
    """The values that it holds, is bound to, closes over or names as globals."""
    values = [getattr(fn, name, None) for name in ("func", "__self__", "__defaults__")]
    if isinstance(fn, functools.partial):
        values += [*fn.args, *fn.keywords.values()]
    for cell in getattr(fn, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # not yet assigned
            values.append(cell.cell_contents)
    if inspect.isfunction(fn):
        values += [fn.__globals__.get(name) for name in fn.__code__.co_names]
    for owner in None if inspect.isfunction(fn) else fn, getattr(fn, "__self__", None):
        values += getattr(owner, "__dict__", {}).values()
    inner = [v for v in values if inspect.isfunction(v) or isinstance(v, functools.partial)]
    return values + [value for each in inner if depth for value in reached_by(each, depth - 1)]
