"""Cache keys for the values that are not traced."""

import dataclasses
import enum
import functools
import types
from collections.abc import Hashable, Mapping, MutableMapping
from typing import Any

import jax
import numpy as np

from jaxmem._src.calls import objects
from jaxmem._src.jaxprs import hashing

_IMMUTABLE = (
    enum.Enum | type | types.FunctionType | np.dtype | np.ufunc | range | types.EllipsisType
)


def key_of(value: Any, mutables: list[Any]) -> Hashable:
    """Returns a key that is equal only for values that a function cannot tell apart.

    So 1 and True get different keys. A mutable part of `value` enters the key only by its type, and
    is appended to `mutables`.
    """
    kind: Any = type(value)
    if kind in (float, complex) or isinstance(value, np.number | np.bool_):
        return kind, repr(value)  # -0.0 == 0.0, and nan != nan
    if kind in objects.SCALARS or kind is object or isinstance(value, _IMMUTABLE):
        return kind, value
    if (parts := _immutable_parts(value)) is not None:
        return kind, *(key_of(part, mutables) for part in parts)
    if isinstance(value, jax.Ref) and not isinstance(value, jax.core.Tracer):
        return hashing.Identity(value)  # the program reads its contents when it runs
    if _is_sentinel(value):
        return hashing.Identity(value)
    if _is_jaxs_own(value):
        return kind, value
    mutables.append(value)
    return kind


def is_users_class(value: Any) -> bool:
    """Whether `value` is a class with numbers, strings or arrays as attributes, like a config."""
    if not isinstance(value, type) or issubclass(value, enum.Enum | np.generic):
        return False
    attributes = (x for base in value.__mro__ for name, x in vars(base).items() if name[0] != "_")
    return any(isinstance(x, int | float | str | np.ndarray | jax.Array) for x in attributes)


def _immutable_parts(value: Any) -> Any:
    if isinstance(value, tuple | frozenset):
        return [*value, *getattr(value, "__dict__", {}).items()]
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    if isinstance(value, functools.partial):
        return value.func, value.args, *value.keywords.items()
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.BuiltinFunctionType):
        owner = value.__self__
        return value.__name__, owner.__name__ if isinstance(owner, types.ModuleType) else owner
    is_frozen = dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen  # type: ignore[union-attr]
    if is_frozen:
        return objects.fields_of(value).items()
    # A hashable mapping that is not mutable, such as Flax's FrozenDict, is keyed by its items.
    is_constant = isinstance(value, Hashable) and not isinstance(value, MutableMapping)
    return value.items() if isinstance(value, Mapping) and is_constant else None


def _is_sentinel(value: Any) -> bool:
    """Whether `value` has no state and no methods, like Equinox's marker for a missing field."""
    members = vars(type(value)).items()
    is_bare = all(
        name in ("__repr__", "__bool__") or (name.startswith("__") and not callable(member))
        for name, member in members
    )
    return is_bare and type(value).__bases__ == (object,) and not objects.fields_of(value)


def _is_jaxs_own(value: Any) -> bool:
    """Whether `value` is a hashable JAX object, such as a jitted function or a sharding."""
    package = type(value).__module__.partition(".")[0]
    if package not in ("jax", "jaxlib") or isinstance(value, np.ndarray | jax.core.Tracer):
        return False
    try:
        hash(value)
    except TypeError:
        return False
    return True


def contents_of(root: Any) -> Hashable:
    """Returns a key that changes whenever anything in `root` does, as far as Python can see."""

    def mark(value: Any) -> Hashable:
        if isinstance(value, np.ndarray):
            return hashing.Identity(value), hashing.digest(value)
        mutables: list[Any] = []
        key = key_of(value, mutables)
        return hashing.Identity(value) if mutables and not objects.fields_of(value) else key

    marks: list[Any] = []
    for obj, path, fields in objects.reachable(root):
        items = fields.get(objects.ITEMS, ())
        defaults = [x for base in type(obj).__mro__ for x in vars(base).values()] if fields else ()
        values = *fields.values(), *items, *(items.values() if isinstance(items, dict) else ())
        scalars = [repr(x) for x in (*values, *defaults) if type(x) in objects.SCALARS]
        marks.append((path, mark(obj), *fields, *map(type, values), *scalars))
    return tuple(marks)
