"""Read and write the fields of Python objects, bypassing their classes' own accessors."""

import collections
import contextlib
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

import jax

# The steps from one object to another: an attribute's name, or an item's key in a tuple of one.
Path = tuple[str | tuple[Any], ...]

ITEMS = "[]"  # the field that stands for all the items of a container
ABSENT = object()
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})

_CONTAINERS = collections.OrderedDict, dict, list, collections.deque, set, tuple
# We skip the attributes of these libraries' objects: loggers and caches are not the user's data.
_LIBRARIES = {*sys.stdlib_module_names, "jax", "jaxlib", "numpy"} - {"argparse", "collections"}


def fields_of(obj: Any) -> dict[str, Any]:
    """Returns the attributes of `obj`, and under `ITEMS` a plain dict or list of its items."""
    kind: Any = type(obj)
    fields: dict[str, Any] = {}
    if (slots := _slots(kind)) is not None:
        with contextlib.suppress(AttributeError):
            fields |= object.__getattribute__(obj, "__dict__")
        for name in slots:
            with contextlib.suppress(AttributeError):
                fields[name] = object.__getattribute__(obj, name)
    if base := _container(kind):
        fields[ITEMS] = dict(base.items(obj)) if hasattr(base, "items") else [*base.__iter__(obj)]
    return fields


def set_field(obj: Any, name: str, value: Any) -> None:
    """Set an attribute, or delete it if `value` is `ABSENT`, or replace all the items."""
    kind: Any = type(obj)
    if name == ITEMS:
        base = _container(kind)
        base.clear(obj)
        if isinstance(value, dict):
            for key, item in value.items():
                base.__setitem__(obj, key, item)
        else:
            (base.update if base is set else base.extend)(obj, value)
    elif name in (_slots(kind) or ()):
        object.__delattr__(obj, name) if value is ABSENT else object.__setattr__(obj, name, value)
    elif value is ABSENT:
        vars(obj).pop(name, None)
    else:
        vars(obj)[name] = value


def set_item(container: Any, key: Any, value: Any) -> None:
    kind: Any = type(container)
    _container(kind).__setitem__(container, key, value)


def reachable(root: Any) -> Iterator[tuple[Any, Path, dict[str, Any]]]:
    """Yields `root` and each object that it holds at any depth, once, with its path and fields."""
    queue: list[tuple[Any, Path]] = [(root, ())]
    seen = {id(root)}
    for obj, path in queue:
        fields = fields_of(obj)
        yield obj, path, fields
        items = () if isinstance(obj, set) else fields.get(ITEMS, ())
        pairs = items.items() if isinstance(items, dict) else enumerate(items)
        steps: list[Any] = [((key,), item) for key, item in pairs if type(item) not in SCALARS]
        for step, child in (*steps, *fields.items()):
            if step != ITEMS and type(child) not in SCALARS and id(child) not in seen:
                seen.add(id(child))
                queue.append((child, (*path, step)))


def follow(obj: Any, path: Path) -> Any:
    """The object at the end of the path, or `ABSENT`."""
    try:
        for step in path:
            if isinstance(step, str):
                obj = object.__getattribute__(obj, step)
            else:
                kind: Any = type(obj)
                obj = _container(kind).__getitem__(obj, *step)
    except (AttributeError, LookupError):
        return ABSENT
    return obj


def tracers_in(root: Any) -> Iterator[Any]:
    return (obj for obj, _, _ in reachable(root) if issubclass(type(obj), jax.core.Tracer))


@functools.lru_cache(1024)
def _container(kind: Any) -> Any:
    return next((base for base in _CONTAINERS if issubclass(kind, base)), None)


@functools.lru_cache(1024)
def _slots(kind: Any) -> tuple[str, ...] | None:
    """Returns the names of a class's slots, or None if we do not look at its attributes."""
    if issubclass(kind, functools.partial):
        return "func", "args", "keywords"
    if kind is types.MethodType:
        return ("__self__",)
    is_library = str(kind.__module__).partition(".")[0] in _LIBRARIES
    is_opaque = is_library and kind is not types.SimpleNamespace
    if is_opaque or issubclass(kind, type | jax.core.Tracer):
        return None
    return tuple(
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    )
