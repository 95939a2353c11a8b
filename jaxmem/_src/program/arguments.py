"""Split a pytree into the arrays that are traced and the rest, which stays as it is."""

import dataclasses
import inspect
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxmem._src import compat
from jaxmem._src.errors import UsageError

Argnums = int | Sequence[int]


def _is_traced(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OUSMm"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.inexact | float | complex)


@dataclasses.dataclass(frozen=True)
class _Static:
    """A leaf, or a whole argument, that is not traced."""

    value: Any
    kind: type  # 1 == True, but a function can tell them apart


def _static(value: Any) -> _Static:
    return _Static(value, type(value))


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree with holes where its arrays were. Hashable if its other leaves are."""

    tree: Any
    leaves: tuple[_Static | None, ...]

    def fill(self, arrays: Sequence[Any]) -> Any:
        supply = iter(arrays)
        return self.tree.unflatten(next(supply) if s is None else s.value for s in self.leaves)


class _InOrder(dict[Any, Any]):
    """Flattens as a dict does, but comes back as a dict with its keys in their own order.

    JAX would sort them, and a function that stacks `table.values()` would get another result.
    """


def _is_unsorted(node: object) -> bool:
    return type(node) is dict and list(node) != sorted(node)


def _in_order(tree: Any) -> Any:
    return jax.tree.map(lambda x: _InOrder(x) if _is_unsorted(x) else x, tree, is_leaf=_is_unsorted)


def _rebuild(keys: Any, values: Any) -> Any:
    return dict.fromkeys(keys) | dict(zip(sorted(keys), values, strict=True))


jax.tree_util.register_pytree_node(
    _InOrder, lambda table: ([_in_order(table[k]) for k in sorted(table)], tuple(table)), _rebuild
)


def split(tree: Any) -> tuple[list[Any], Skeleton]:
    leaves, treedef = jax.tree.flatten(tree, is_leaf=_is_unsorted)
    if any(map(_is_unsorted, leaves)):
        leaves, treedef = jax.tree.flatten(_in_order(tree))
    rest = tuple(
        None if _is_traced(leaf) else leaf if isinstance(leaf, _Static) else _static(leaf)
        for leaf in leaves
    )
    arrays = [leaf for leaf, static in zip(leaves, rest, strict=True) if static is None]
    return arrays, Skeleton(treedef, rest)


@dataclasses.dataclass(frozen=True)
class Call:
    """A function and its arguments, with the arrays among them in one flat list."""

    fn: Callable[..., Any]
    name: str
    arrays: list[Any]
    skeleton: Skeleton
    owners: list[int | str]  # for each array, the position or keyword of its argument
    positional: int

    @classmethod
    def of(
        cls,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        name: str | None = None,
    ) -> "Call":
        positions, names = compat.static_arguments(fn)
        args = [
            _static(arg) if i in positions or i - len(args) in positions else arg
            for i, arg in enumerate(args)
        ]
        kwargs = {key: _static(arg) if key in names else arg for key, arg in kwargs.items()}
        arrays, skeleton = split((args, kwargs))
        arguments: list[tuple[int | str, Any]] = [*enumerate(args), *sorted(kwargs.items())]
        owners = [owner for owner, arg in arguments for _ in split(arg)[0]]
        return cls(fn, name or name_of(fn), arrays, skeleton, owners, len(args))

    def __call__(self, *arrays: Any) -> Any:
        args, kwargs = self.skeleton.fill(arrays)
        return self.fn(*args, **kwargs)

    def with_updates(self, *arrays: Any) -> tuple[Any, list[Any]]:
        """The result, and the arrays that it put into its arguments, as Flax NNX does."""
        args, kwargs = self.skeleton.fill(arrays)
        result = self.fn(*args, **kwargs)
        after = split((args, kwargs))[0]
        pairs = zip(arrays, after, strict=True) if len(after) == len(arrays) else ()
        return result, [new for old, new in pairs if new is not old]

    def signature(self) -> Hashable | None:
        """What a trace of this call depends on, or None if a static leaf cannot be hashed."""
        key = self.skeleton, tuple(map(jax.typeof, self.arrays)), compat.trace_settings()
        try:
            hash(key)
        except TypeError:
            return None
        return key

    def arrays_of(self, argnums: Argnums, option: str = "argnums") -> list[int]:
        """The indices of the arrays that belong to these positional arguments."""
        wanted = as_positions(argnums, option)
        for position in wanted:
            if not -self.positional <= position < self.positional:
                raise UsageError(
                    f"{option} names argument {position}, but {self.name} was given "
                    f"{self.positional} positional arguments."
                )
        wanted = [position % self.positional for position in wanted]
        return [i for i, owner in enumerate(self.owners) if owner in wanted]

    def argument_names(self) -> list[str]:
        """For each array, the name of the argument that it is part of."""
        try:
            parameters = list(inspect.signature(self.fn).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        return [
            owner if isinstance(owner, str) else names[owner] if owner < len(names) else str(owner)
            for owner in self.owners
        ]

    def argument_paths(self) -> list[str]:
        """For each array, as it would be written: params['dense'].kernel."""
        args, kwargs = self.skeleton.fill(self.arrays)
        trees = [arg for i, arg in enumerate(args) if i in self.owners]
        trees += [kwargs[key] for key in sorted(kwargs) if key in self.owners]
        paths = (
            path for tree in trees for path, x in jax.tree.leaves_with_path(tree) if _is_traced(x)
        )
        return [
            name + jax.tree_util.keystr(p)
            for name, p in zip(self.argument_names(), paths, strict=True)
        ]


def as_positions(argnums: Argnums, option: str = "argnums") -> list[int]:
    try:
        return [
            operator.index(i) for i in (argnums if isinstance(argnums, Sequence) else [argnums])
        ]
    except TypeError:
        raise UsageError(f"{option} must be an int or a tuple of ints, not {argnums!r}.") from None


def is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def check_callable(fn: object, caller: str) -> None:
    if not callable(fn):
        raise UsageError(
            f"jaxmem.{caller} takes the function itself, not a {type(fn).__name__}: "
            f"write jaxmem.{caller}(fn, ...), not jaxmem.{caller}(fn(...))."
        )


def name_of(fn: Callable[..., Any]) -> str:
    while not hasattr(fn, "__name__") and hasattr(fn, "func"):  # a partial
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__)
