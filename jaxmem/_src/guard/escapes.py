"""Replace each `Deferred` that a function has stored away, such as a metric, by its array."""

import gc
import types
from typing import Any

from jaxmem._src.calls import objects
from jaxmem._src.jaxprs.deferral import Deferral, Deferred

_DEEPEST = 8  # tuples within tuples


def finish(deferral: Deferral, result: Any) -> Any:
    """Returns `result` with arrays for its stand-ins, and replaces those that have been stored."""
    result = deferral.finish(result)
    _replace(deferral.escaped())
    return result


def _replace(stand_ins: list[Deferred]) -> None:
    """Puts each stand-in's array in its place, in containers, attributes and closures."""
    olds: list[Any] = stand_ins
    news = {id(each): each.array for each in olds}
    for _ in range(_DEEPEST):
        if not olds:
            return
        tuples = []
        for holder in gc.get_referrers(*olds):
            if isinstance(holder, tuple):  # a tuple is immutable, so the next pass replaces it
                tuples.append(holder)
            elif holder is not olds:
                _replace_in(holder, news)
        news = {id(t): tuple.__new__(type(t), [news.get(id(x), x) for x in t]) for t in tuples}
        olds = tuples


def _replace_in(holder: Any, news: dict[int, Any]) -> None:
    if isinstance(holder, types.CellType):
        holder.cell_contents = news[id(holder.cell_contents)]
        return
    for name, value in objects.fields_of(holder).items():
        if name == objects.ITEMS and isinstance(holder, set):
            continue
        if name == objects.ITEMS:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if id(item) in news:
                    objects.set_item(holder, key, news[id(item)])
        elif id(value) in news:
            objects.set_field(holder, name, news[id(value)])
