"""Record what a function changes in its arguments, and make those changes in the user's objects.

A function is traced on a copy of its arguments that holds tracers. Comparing the fields of the
objects in that copy before and after the call shows what it changed, whatever library made them.
"""

import contextlib
import dataclasses
import functools
import operator
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jaxmem._src.calls import objects, trees
from jaxmem._src.calls.objects import ABSENT, ITEMS, Path
from jaxmem._src.compat import Arrays
from jaxmem._src.errors import JaxmemError

ALIASED = (
    "The function changes one of its arguments in place, and also reaches that argument in another "
    "way, such as a closure. It is traced on a copy, so it would not see its own change. Let it "
    "use only the argument."
)


class _Field(NamedTuple):
    name: str
    path: Path = ()  # the path from the arguments to the object that has the field
    owner: Any = None  # that object itself, if it is not a pytree and is not in the arguments


@dataclasses.dataclass(frozen=True)
class Updates:
    """New values for fields of objects.

    Attributes:
      values: the skeleton of a list that has one new value for each of the `fields`.
      sources: for each hole in `values`, the path to what the arguments already held, or None
        for an array that the function computed.
    """

    fields: tuple[_Field, ...] = ()
    values: trees.Skeleton = trees.split([])[1]
    sources: tuple[Path | None, ...] = ()

    def apply(self, arguments: Any, arrays: Arrays) -> None:
        def find(path: Path) -> Any:
            if (found := objects.follow(arguments, path)) is ABSENT:
                raise JaxmemError(
                    "The function changes in place a part of an argument that only exists once "
                    "the argument has been unflattened. Return the new state with has_aux=True."
                )
            return found

        # Follow all the paths before setting any field, since that can change where a path leads.
        computed = iter(arrays)
        holes = [next(computed) if path is None else find(path) for path in self.sources]
        owners = [find(field.path) if field.owner is None else field.owner for field in self.fields]
        values = self.values.fill(holes, is_tied=True)
        for owner, field, value in zip(owners, self.fields, values, strict=True):
            objects.set_field(owner, field.name, value)


class Snapshot:
    """The fields of all the objects in a copy of the arguments, as they are now."""

    def __init__(self, copy: Any) -> None:
        self._known = {id(entry[0]): entry for entry in objects.reachable(copy)}

    def updates(self, result: trees.Skeleton) -> tuple[list[Any], Updates]:
        """Returns the tracers that the call has stored in objects, and its `Updates`.

        They cover the fields that have changed since the snapshot, and the fields that hold tracers
        in new objects that are not pytrees, such as leaves of `result`.
        """
        fields, values = [], []
        for _, path, name, _, new in self._changes():
            fields.append(_Field(name, path))
            values.append(new)
        leaves, seen = result.static_leaves() + self._split(values)[1].static_leaves(), set()
        for leaf in leaves:
            if id(leaf) in seen or isinstance(leaf, tuple | functools.partial | types.MethodType):
                continue
            seen.add(id(leaf))
            for name, value in () if id(leaf) in self._known else objects.fields_of(leaf).items():
                if next(objects.tracers_in(value), None) is not None:
                    fields.append(_Field(name, owner=leaf))
                    values.append(value)
                    leaves.extend(self._split(value)[1].static_leaves())
        holes, skeleton = self._split(values)
        sources = tuple(self._known[id(x)][1] if id(x) in self._known else None for x in holes)
        tracers = [x for x, source in zip(holes, sources, strict=True) if source is None]
        return tracers, Updates(tuple(fields), skeleton, sources)

    @contextlib.contextmanager
    def protecting(self, arguments: Any) -> Iterator[None]:
        """Undoes, after the block, any change to the user's own `arguments`.

        Raises if the block changed one of their objects that the copy does not share, because the
        function must then have reached it in another way.
        """
        own = Snapshot(arguments)
        try:
            yield
        finally:
            changes = [(obj, name, old) for obj, _, name, old, _ in own._changes()]
            # An attribute that an original has gained is most likely a cached property.
            past_the_copy = [
                x for x in changes if id(x[0]) not in self._known and x[2] is not ABSENT
            ]
            for obj, name, old in changes:
                objects.set_field(obj, name, old)
        if past_the_copy:
            raise JaxmemError(ALIASED)

    def _changes(self) -> Iterator[tuple[Any, Path, str, Any, Any]]:
        for obj, path, before in self._known.values():
            after = objects.fields_of(obj)
            for name in after | before:
                old, new = before.get(name, ABSENT), after.get(name, ABSENT)
                if not (_are_same_items(old, new) if name == ITEMS else old is new):
                    yield obj, path, name, old, new

    def _split(self, value: Any) -> tuple[list[Any], trees.Skeleton]:
        return trees.split(value, lambda x: id(x) in self._known or isinstance(x, jax.core.Tracer))


def _are_same_items(old: Any, new: Any) -> bool:
    if isinstance(old, dict):
        old, new = [*old, *old.values()], [*new, *new.values()]
    return len(old) == len(new) and all(map(operator.is_, old, new))
