"""Find the `for` or `while` statement that repeats a line."""

import ast
import functools
import linecache

from jaxmem._src.program.source import Frame, Stack

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)


def enclosing_loop(stack: Stack) -> Frame | None:
    """The head of the outermost Python loop that any of these frames stands in."""
    for frame in reversed(stack):
        for first, last, function in _loops("".join(linecache.getlines(frame.file))):
            # Before Python 3.12 a comprehension is a function, whose caller is on the same lines.
            if first <= frame.line <= last and function == frame.function:
                return frame._replace(line=first)
    return None


@functools.lru_cache(maxsize=32)
def _loops(text: str) -> list[tuple[int, int, str]]:
    """The first line, last line and function of each loop in a source file, outer ones first."""
    try:
        pending: list[tuple[ast.AST, str]] = [(ast.parse(text), "<module>")]
    except (SyntaxError, ValueError):
        return []
    loops = []
    for node, function in pending:
        if isinstance(node, _FUNCTIONS):
            function = getattr(node, "name", "<lambda>")
        elif isinstance(node, _LOOPS):
            loops.append((node.lineno, node.end_lineno or node.lineno, function))
        pending += [(child, function) for child in ast.iter_child_nodes(node)]
    return loops
