"""A call of the user's function, split into the arrays that are traced and the rest."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmem._src import compat
from jaxmem._src.calls import numpyro_mistakes, objects, trees
from jaxmem._src.calls.updates import Snapshot, Updates
from jaxmem._src.compat import Array, Arrays
from jaxmem._src.errors import UsageError
from jaxmem._src.jaxprs import meshes

Argnums = int | Sequence[int]
Args = Sequence[Any]
Kwargs = Mapping[str, Any]


class Outcome(NamedTuple):
    """What a call returned, and what it changed in its arguments.

    `arrays` holds the arrays of the result, followed by those of the updates.
    """

    arrays: list[Array]
    result: trees.Skeleton
    updates: Updates


@dataclasses.dataclass(frozen=True)
class Call:
    """A function and its arguments, with the arrays among them in one flat list."""

    fn: Callable[..., Any]
    name: str
    arrays: list[Array]
    skeleton: trees.Skeleton
    owners: list[int | str]  # for each array, the position or keyword of its argument
    positional: int
    arguments: tuple[Args, Kwargs]  # the user's own objects

    @classmethod
    def of(cls, fn: Callable[..., Any], args: Args, kwargs: Kwargs, name: str = "") -> "Call":
        positions, names = compat.static_arguments(fn)
        marked = [
            trees.Static(arg) if i in positions or i - len(args) in positions else arg
            for i, arg in enumerate(args)
        ]
        named = {key: trees.Static(arg) if key in names else arg for key, arg in kwargs.items()}
        arrays, skeleton = trees.split((marked, named), holes_of(fn))
        parts = [part for group in skeleton.children for part in group.children]
        places: list[int | str] = [*range(len(args)), *sorted(kwargs)]
        owners = [at for at, part in zip(places, parts, strict=True) for _ in range(part.size)]
        return cls(fn, name or name_of(fn), arrays, skeleton, owners, len(args), (args, kwargs))

    @functools.cached_property
    def shardings(self) -> list[Any]:
        """The sharding of each array that is known to be on several devices, or else None."""
        return meshes.shardings_of(self.arrays)

    def directly(self) -> Any:
        args, kwargs = self.arguments
        return self.fn(*args, **kwargs)

    def on(self, arrays: Arrays, is_tied: bool = False) -> Outcome:
        """Call the function with other arrays, and leave the user's objects as they were.

        Args:
          is_tied: whether a container that appears more than once stays one object in the copy.
        """
        args, kwargs = copy = self.skeleton.fill(arrays, is_tied)
        snapshot = Snapshot(copy)
        with snapshot.protecting(self.arguments):
            outputs, result = trees.split(self.fn(*args, **kwargs))
            new, updates = snapshot.updates(result)
        return Outcome(outputs + new, result, updates)

    def flat(self, *inputs: Array) -> list[Array]:
        """The function itself, with the inputs and the outputs that its `Program` has."""
        return self.on(inputs[: len(self.arrays)]).arrays

    def signature(self) -> tuple[Hashable, list[Any]]:
        """Returns a cache key for the trace, and the mutable objects it covers by type only."""
        mutables: list[Any] = []
        types = tuple(map(jax.typeof, self.arrays))
        return (self.skeleton.key(mutables), types, compat.trace_settings()), mutables

    @property
    def ties(self) -> Hashable:
        """A key that says which of the containers in the arguments are the same object."""
        return tuple(part.number for part in self.skeleton.parts())

    def changes_a_tie(self, updates: Updates) -> bool:
        """Whether `updates` change a container that appears more than once in the arguments."""
        changed = {id(objects.follow(self.arguments, field.path)) for field in updates.fields}
        apart = objects.reachable(self.skeleton.fill(self.arrays))
        originals = (objects.follow(self.arguments, path) for _, path, _ in apart)
        met = [id(obj) for obj in originals if id(obj) in changed]
        return len(met) > len(set(met))

    @property
    def has_host_values(self) -> bool:
        return any(map(is_host_value, self.arrays))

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
        """Returns the Python expression for each array, such as `params['dense'].kernel`."""
        args, kwargs = self.arguments
        owners, is_hole = dict.fromkeys(self.owners), holes_of(self.fn)
        owned = (kwargs[at] if isinstance(at, str) else args[at] for at in owners)
        paths = [path for tree in owned for path in trees.paths(tree, is_hole)]
        return [name + path for name, path in zip(self.argument_names(), paths, strict=True)]


def holes_of(fn: Callable[..., Any]) -> Callable[[Any], bool]:
    """Returns the test for which leaves of the arguments of `fn` are traced.

    Ints are traced only if `fn` is jitted, because it has then declared which of them are static.
    """
    if not compat.is_jitted(fn):
        return trees.is_traced
    return lambda leaf: trees.is_traced(leaf) or type(leaf) is int or isinstance(leaf, np.integer)


def is_host_value(array: object) -> bool:
    """Whether `array` is a Python or NumPy value, whose arithmetic may be in double precision."""
    return not isinstance(array, jax.Array | jax.ShapeDtypeStruct)


def as_positions(argnums: Argnums, option: str = "argnums") -> list[int]:
    try:
        return [*map(operator.index, argnums if isinstance(argnums, Sequence) else [argnums])]
    except TypeError:
        raise UsageError(f"{option} must be an int or a tuple of ints, not {argnums!r}.") from None


def is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def check_callable(fn: object, caller: str) -> None:
    numpyro_mistakes.refuse_algorithm(fn, caller)
    if not callable(fn):
        raise UsageError(
            f"jaxmem.{caller} takes the function itself, not a {type(fn).__name__}: "
            f"write jaxmem.{caller}(fn, ...), not jaxmem.{caller}(fn(...))."
        )


def name_of(fn: Callable[..., Any]) -> str:
    while not hasattr(fn, "__name__") and hasattr(fn, "func"):  # a partial
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__)
