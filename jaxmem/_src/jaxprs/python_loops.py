"""Find the `for` or `while` statement that repeats a line."""

import ast
import functools
import linecache
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from jaxmem._src.jaxprs.source import Frame, Stack

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class _Loop(NamedTuple):
    first: int
    last: int
    function: str
    node: Any


def enclosing_loop(stack: Stack) -> Frame | None:
    """The head of the outermost Python loop that any of these frames stands in."""
    return next((frame._replace(line=loop.first) for frame, loop in _loops_around(stack)), None)


def pattern(stack: Stack) -> Literal["triangle", "pairs", "sum", "recurrence"]:
    """What the loops around a line appear to do, from their source alone."""
    nodes = [loop.node for _, loop in _loops_around(stack)]
    heads = [head for node in nodes for head in getattr(node, "generators", [node])]
    if not heads or not _only_adds_up(nodes[0]) or any(isinstance(h, ast.While) for h in heads):
        return "recurrence"
    if len(heads) == 1:
        return "pairs" if _is_pairing(heads[0]) else "sum"
    tests = [node.test for node in ast.walk(nodes[0]) if isinstance(node, ast.If)]
    bounds = [heads[1].iter, *getattr(heads[1], "ifs", ()), *tests]
    return "triangle" if any(_names(each) & _names(heads[0].target) for each in bounds) else "pairs"


def _is_pairing(head: Any) -> bool:
    source = ast.unparse(head.iter)
    return isinstance(head.target, ast.Tuple) and ("combinations" in source or "product" in source)


def _only_adds_up(loop: ast.AST) -> bool:
    """Whether no iteration reads a variable that an earlier one assigned, except to add to it."""
    statements = [node for node in ast.walk(loop) if isinstance(node, ast.Assign | ast.AugAssign)]
    statements.sort(key=lambda node: node.lineno)
    for index, statement in enumerate(statements):
        known = {name for earlier in statements[:index] for name in _targets(earlier)}
        later = {name for each in statements[index:] for name in _targets(each)}
        value = statement.value
        is_total = isinstance(value, ast.BinOp) and isinstance(value.op, ast.Add | ast.Sub)
        if is_total and isinstance(value.left, ast.Name) and value.left.id in _targets(statement):  # type: ignore[attr-defined]
            value = value.right  # type: ignore[attr-defined]
        if _names(value) & (later - known):
            return False
    return True


def _targets(statement: Any) -> set[str]:
    return set().union(*map(_names, getattr(statement, "targets", None) or [statement.target]))


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _loops_around(stack: Stack) -> Iterator[tuple[Frame, _Loop]]:
    """Yields each Python loop that a frame of `stack` is in, with that frame, outermost first."""
    for frame in reversed(stack):
        for loop in _loops("".join(linecache.getlines(frame.file))):
            # Before Python 3.12 a comprehension is a function, whose caller is on the same lines.
            if loop.first <= frame.line <= loop.last and loop.function == frame.function:
                yield frame, loop


@functools.lru_cache(maxsize=32)
def _loops(text: str) -> list[_Loop]:
    """Each loop in a source file, outer ones first."""
    try:
        pending: list[tuple[ast.AST, str]] = [(ast.parse(text), "<module>")]
    except (SyntaxError, ValueError):
        return []
    loops = []
    for node, function in pending:
        if isinstance(node, _FUNCTIONS):
            function = getattr(node, "name", "<lambda>")
        elif isinstance(node, _LOOPS):
            loops.append(_Loop(node.lineno, node.end_lineno or node.lineno, function, node))
        pending += [(child, function) for child in ast.iter_child_nodes(node)]
    return loops
