"""Repeat a call that has been prepared before, with as little Python as `jax.jit` would run.

`Call.of` runs several functions for each leaf. Here JAX's own flattening does that work.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxmem._src import compat
from jaxmem._src.calls import statics
from jaxmem._src.calls.arguments import Args, Call, Kwargs, holes_of
from jaxmem._src.calls.wrapping import Replacement

_MOST_SHORTCUTS = 8


@dataclasses.dataclass
class _Shortcut:
    """What the arguments have to be like, and what to do with them.

    Attributes:
      orders: the keys of each mapping in their own order, by its index among the nodes.
      marks: the type of each leaf that is traced, and a key for the value of any other.
      shardings: those of the leaves, if the plan is for automatic axes.
    """

    structure: Any
    settings: Any
    orders: dict[int, tuple[Any, ...]]
    marks: list[Any]
    shardings: list[Any]
    run: Callable[[list[Any]], Any]

    def has_layout_of(self, nodes: list[Any], leaves: list[Any]) -> bool:
        in_order = all([tuple(nodes[i]) == keys for i, keys in self.orders.items()])  # noqa: C419
        return in_order and (not self.shardings or self.shardings == compat.shardings_of(leaves))


class Shortcuts:
    """The latest calls of `fn` whose replacements depend on nothing but types and constants."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._is_hole, self._known = (
            holes_of(fn),
            collections.deque[_Shortcut](maxlen=_MOST_SHORTCUTS),
        )

    def find(self, args: Args, kwargs: Kwargs) -> Callable[[], Any] | None:
        """Returns a function that makes this call, if one like it has been added."""
        if not self._known:
            return None
        with contextlib.suppress(TypeError, ValueError):  # keys may not sort, nor fields compare
            nodes, leaves, structure = _flatten(args, kwargs)
            marks, settings = self._marks(leaves), compat.trace_settings()
            for each in reversed([*self._known]):
                own = each.structure, each.marks, each.settings
                if own == (structure, marks, settings) and each.has_layout_of(nodes, leaves):
                    each.marks = marks  # these are likely to be the very objects of the next call
                    return lambda: each.run(leaves)
        return None

    def add(self, call: Call, replacement: Replacement) -> None:
        program, run = replacement.program, replacement.run
        if not (replacement.is_settled and program and run) or program.updates.fields:
            return
        with contextlib.suppress(TypeError, ValueError):
            nodes, leaves, structure = _flatten(*call.arguments)
            holes = [i for i, leaf in enumerate(leaves) if self._is_hole(leaf)]
            if [id(leaves[i]) for i in holes] != [*map(id, call.arrays)]:  # some are static
                return
            orders = {i: tuple(node) for i, node in enumerate(nodes) if isinstance(node, Mapping)}
            build = program.outputs.builder()

            def repeat(leaves: list[Any]) -> Any:
                return build(run(*[leaves[i] for i in holes]))

            marks, settings = self._marks(leaves), compat.trace_settings()
            shardings = compat.shardings_of(leaves) if program.automatic_devices > 1 else []
            self._known.append(_Shortcut(structure, settings, orders, marks, shardings, repeat))

    def _marks(self, leaves: list[Any]) -> list[Any]:
        kind, mark = compat.array_type(), self._mark
        return [leaf.aval if leaf.__class__ is kind else mark(leaf) for leaf in leaves]

    def _mark(self, leaf: Any) -> Any:
        return jax.typeof(leaf) if self._is_hole(leaf) else statics.key_of(leaf, [])


def _flatten(args: Args, kwargs: Kwargs) -> tuple[list[Any], list[Any], Any]:
    nodes: list[Any] = []
    return nodes, *jax.tree.flatten((args, kwargs), is_leaf=nodes.append)  # type: ignore[arg-type]
