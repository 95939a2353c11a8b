"""Split a pytree into its arrays and a skeleton, from which it can be built again as it was.

JAX's own round trip sorts the keys of a dict, so a function that stacks `table.values()` would get
another result. The arrays still come in the order of `jax.tree.leaves`.
"""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmem._src.calls import objects, statics
from jaxmem._src.compat import Array, Arrays, PyTree
from jaxmem._src.jaxprs import hashing

_DICTS: tuple[Any, ...] = dict, collections.defaultdict, collections.OrderedDict
_HOLE = object()


@dataclasses.dataclass(frozen=True)
class Static:
    """Marks a subtree that is passed as it is, arrays and all."""

    value: Any


class Skeleton(NamedTuple):
    """A pytree with holes where its arrays were."""

    kind: Any  # the node's type, or None for a leaf
    data: Any  # a leaf's value, a dict's keys in its children's order, or a one-level `PyTreeDef`
    size: int = 0  # the number of holes
    children: tuple["Skeleton", ...] = ()
    order: tuple[Any, ...] = ()  # a mapping's keys in their own order
    number: int = 0  # the same for nodes that were one object

    def fill(self, arrays: Arrays, is_tied: bool = False) -> Any:
        """Builds the pytree with `arrays` in its holes.

        With `is_tied`, a node that appeared in several places is again one object.
        """
        return self._build(iter(arrays), {} if is_tied else None)

    def builder(self) -> Callable[[Arrays], Any]:
        """Returns a faster `fill`, which leaves to JAX all that its own round trip keeps."""
        parts = [*self.parts()]
        is_sorted = all(p.kind in _DICTS and p.order == p.data[0] for p in parts if p.order)
        if is_sorted and all(leaf is None for leaf in self.static_leaves()):
            return _learning(self.fill)
        if self.kind not in (tuple, list):
            return self.fill
        ends = [*itertools.accumulate(child.size for child in self.children)]
        own = [
            (c.builder(), slice(end - c.size, end))
            for c, end in zip(self.children, ends, strict=True)
        ]
        return lambda arrays: self.kind([build(arrays[part]) for build, part in own])

    def parts(self) -> Iterator["Skeleton"]:
        yield self
        for child in self.children:
            yield from child.parts()

    def static_leaves(self) -> list[Any]:
        return [part.data for part in self.parts() if part.kind is None and not part.size]

    def key(self, mutables: list[Any]) -> Hashable:
        """Returns a cache key for the skeleton. `mutables` is as in `statics.key_of`."""
        data = self.data.node_data()[1] if self.kind and self.kind not in _DICTS else self.data
        if self.kind is None and statics.is_users_class(data):
            mutables.append(data)
        own = statics.key_of((data, self.order) if self.order else data, mutables)
        return self.kind, own, *(child.key(mutables) for child in self.children)

    def _build(self, arrays: Iterator[Any], built: dict[int, Any] | None) -> Any:
        if self.kind is None:
            return next(arrays) if self.size else self.data
        children = [child._build(arrays, built) for child in self.children]
        if self.kind in _DICTS:
            keys, *factory = self.data
            table = dict(zip(keys, children, strict=True))
            node = self.kind(*factory, {key: table[key] for key in self.order})
        else:
            node = self.data.unflatten(children)
            if self.order and tuple(node) != self.order:
                _reorder(node, self.order)
        return node if built is None else built.setdefault(self.number, node)


def _learning(fill: Callable[[Arrays], Any]) -> Callable[[Arrays], Any]:
    """Returns a function that calls `fill` once, and from then on uses that tree's structure."""
    known: list[Any] = []

    def build(arrays: Arrays) -> Any:
        if known:
            return known[0].unflatten(arrays)
        tree = fill(arrays)
        with contextlib.suppress(TypeError, ValueError):  # keys may not sort
            known.append(jax.tree.structure(tree))
        return tree

    return build


def is_traced(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OUSMm"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.inexact | float | complex)


def split(tree: PyTree, is_hole: Callable[[Any], bool] = is_traced) -> tuple[list[Any], Skeleton]:
    arrays: list[Array] = []
    numbers: dict[Hashable, int] = {}

    def visit(node: Any) -> Skeleton:
        if type(node) is Static:
            return Skeleton(None, node.value)
        if is_hole(node):
            arrays.append(node)
            return Skeleton(None, _HOLE, 1)
        if (opened := _open(node)) is None:
            return Skeleton(None, node)
        # A tuple's identity is ignored: it cannot change, and Python may share equal tuples.
        identity = object() if isinstance(node, tuple) else hashing.Identity(node)
        number, start = numbers.setdefault(identity, len(numbers)), len(arrays)
        children = tuple(map(visit, opened[0]))
        order = tuple(node) if isinstance(node, Mapping) else ()
        return Skeleton(type(node), opened[1], len(arrays) - start, children, order, number)

    return arrays, visit(tree)


def copy(tree: PyTree) -> Any:
    arrays, skeleton = split(tree)
    return skeleton.fill(arrays)


def paths(tree: PyTree, is_hole: Callable[[Any], bool]) -> list[str]:
    """Returns the key path of each array in `tree`, such as `['dense'].kernel`."""
    if is_hole(tree):
        return [""]
    if (opened := _open(tree)) is None:
        return []
    if type(tree) in _DICTS:
        labels = [f"[{key!r}]" for key in opened[1][0]]
    else:
        keyed = jax.tree.leaves_with_path(tree, lambda x: x is not tree)
        labels = [jax.tree_util.keystr(path) for path, _ in keyed]
    pairs = zip(labels, opened[0], strict=True)
    return [label + rest for label, child in pairs for rest in paths(child, is_hole)]


def _open(node: Any) -> tuple[list[Any], Any] | None:
    """A node's children and what else it takes to build it, or None for a leaf."""
    kind: Any = type(node)
    if kind in objects.SCALARS:
        return None
    if kind in _DICTS:
        keys = tuple(node)
        if kind is not collections.OrderedDict:
            with contextlib.suppress(TypeError):
                keys = tuple(sorted(keys))
        factory = [node.default_factory] if kind is collections.defaultdict else []
        return [node[key] for key in keys], (keys, *factory)
    structure: Any
    try:
        children, structure = jax.tree.flatten(node, lambda x: x is not node)
    except TypeError:  # it sorts keys that do not sort
        return None
    return None if structure.node_data() is None else (children, structure)


def _reorder(mapping: Any, order: tuple[Any, ...]) -> None:
    """Put a registered mapping's keys back in order, in whichever dict it keeps them."""
    fields = objects.fields_of(mapping)
    fields.pop(objects.ITEMS, None)
    for table in mapping, getattr(mapping, "__dict__", None), *fields.values():
        if isinstance(table, dict) and all(key in table for key in order):
            items = objects.fields_of(table)[objects.ITEMS]
            objects.set_field(table, objects.ITEMS, dict.fromkeys(order) | items)
            if tuple(mapping) == order:
                return
