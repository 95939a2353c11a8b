"""Split what one of the user's lines holds by named scope, or else by the library's own frames."""

import collections
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from jaxmem._src import compat
from jaxmem._src.jaxprs import source, walk

T = TypeVar("T")
Steps = tuple[str, ...]  # a path of scopes or of frames, outermost first

_NEARLY_ALL = 0.8


def by_place(
    items: Sequence[tuple[walk.Located, int, T]], user: source.UserCode
) -> dict[str, list[T]]:
    """Groups items by named scope, or by library frame unless most of the bytes are in a scope.

    Each item is given as (equation, bytes, item). The result is empty if there are neither such
    scopes nor any library frames to name the groups by.
    """
    scopes = [(_scopes(where), nbytes, item) for where, nbytes, item in items]
    if 2 * sum(nbytes for path, nbytes, _ in scopes if path) > sum(each[1] for each in items):
        return _split(scopes, lambda path: "/".join(path) or "in no scope")
    frames = [(_library_frames(where, user), nbytes, item) for where, nbytes, item in items]
    groups = _split(frames, lambda path: path[-1] if path else "on the line itself")
    return groups if any(path for path, _, _ in frames) else {}


def _split(
    items: Sequence[tuple[Steps, int, T]], name: Callable[[Steps], str]
) -> dict[str, list[T]]:
    """Groups items by the step at which their paths part.

    We follow the paths down for as long as one branch holds nearly all the bytes. So equal items
    under "net/a" and "net/b" make two groups, and not the one group "net".
    """
    total, trunk = sum(nbytes for _, nbytes, _ in items), Steps()
    while True:
        sizes = collections.Counter[Steps]()
        for path, nbytes, _ in items:
            if path[: len(trunk)] == trunk and len(path) > len(trunk):
                sizes[path[: len(trunk) + 1]] += nbytes
        if not sizes or max(sizes.values()) < _NEARLY_ALL * total:
            break
        trunk = sizes.most_common(1)[0][0]
    groups = collections.defaultdict(list)
    for path, _, item in items:
        shared = max(depth for depth in range(len(trunk) + 1) if path[:depth] == trunk[:depth])
        groups[name(path[: shared + 1])].append(item)
    return groups


def _scopes(where: walk.Located) -> Steps:
    """Returns the named scopes around an equation, outermost first.

    It leaves out jaxmem's own marks, which are instances of subclasses of `str`, and the scope that
    `einsum` opens, which is named by its formula.
    """
    stacks = [eqn.source_info.name_stack for eqn in where.outwards()][::-1]
    names = (name for stack in stacks for name in compat.scope_names(stack))
    return tuple(name for name in names if type(name) is str and "->" not in name)


def _library_frames(where: walk.Located, user: source.UserCode) -> Steps:
    """Returns the library frames between the user's innermost frame and JAX, outermost first."""
    frames: list[str] = []
    for eqn in where.outwards():
        for code, line in compat.code_locations(eqn.source_info.traceback):
            if user.owns(code.co_filename):
                return tuple(frames[::-1])
            if source.is_library(code.co_filename):
                file = "/".join(Path(code.co_filename).parts[-2:])
                frames.append(f"{code.co_qualname} ({file}:{line})")
    return ()
