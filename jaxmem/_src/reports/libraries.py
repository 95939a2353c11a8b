"""Name the setting of a library, such as diffrax, that sizes its loop's arrays, and try another."""

import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxmem._src import compat
from jaxmem._src.calls import tracing
from jaxmem._src.compat import Array, Arrays
from jaxmem._src.cost.graph import Node
from jaxmem._src.cost.shares import Share, at_peak, of_results
from jaxmem._src.hooks import Hook
from jaxmem._src.jaxprs import source
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.planning.problem import Problem
from jaxmem._src.reports import options
from jaxmem._src.reports.contents import Option
from jaxmem._src.sizes import plural

_MARGIN = 0.9  # we try a little less than should fit, since each try costs a compile
_MOST_TRIES = 3


class Setting(NamedTuple):
    """An argument of a library that decides how large some arrays of its loop are.

    Attributes:
      path: the folders of the code that makes the loop.
      governs: whether the setting decides the size of a given array of that loop.
      fact: the sentence that tells the user so. `{rows}` is how many rows the arrays have.
    """

    path: tuple[str, ...]
    governs: Callable[[Share], bool]
    fact: str


_CHECKPOINTS = Setting(
    ("diffrax",),
    lambda share: _rows_of_buffer(share) > 1 and _is_made_by_equinox(share),
    "diffrax keeps {rows:,} checkpoints of the state: by default about the root of twice "
    "max_steps, and otherwise as in adjoint=RecursiveCheckpointAdjoint(checkpoints=...).",
)
_SAVED_STATES = Setting(
    ("diffrax",),
    lambda share: _rows_of_buffer(share) > 1,
    "diffrax has room to save {rows:,} states: as many as SaveAt asks for, or max_steps if "
    "that has steps=True or dense=True.",
)
_NO_HISTORY = "adaptation_info_fn=blackjax.adaptation.base.get_filter_adapt_info_fn()"
_HISTORY = Setting(
    ("blackjax", "adaptation"),
    lambda share: bool(share.stacked_by),
    "BlackJAX returns the state of each step of the warm-up, unless it is given an "
    "adaptation_info_fn.",
)


def about(largest: Share, shares: Sequence[Share]) -> str:
    """Returns a sentence on the setting that decides the size of `largest`, or "" if none does."""
    for setting in _CHECKPOINTS, _SAVED_STATES, _HISTORY:
        # Match by type, since `largest` may be a copy in the loop of the backward pass.
        for each in shares:
            if each.value.aval == largest.value.aval and _applies(setting, each):
                return setting.fact.format(rows=_rows_of_buffer(each))
    return ""


def with_fewer_checkpoints(problem: Problem, confirm: bool | None) -> Option | None:
    """Traces the call again with about the most checkpoints for diffrax that fit."""
    shares, diffrax = at_peak(problem.needs), sys.modules.get("diffrax")
    if not (problem.call and diffrax and (own := [s for s in shares if _applies(_CHECKPOINTS, s)])):
        return None
    types, count = {each.value.aval for each in own}, max(map(_rows_of_buffer, own))
    each = sum(share.nbytes for share in shares if share.value.aval in types) / count

    def with_count(original: Callable[..., Any], adjoint: Any, **kwargs: Any) -> Any:
        return original(type(adjoint)(checkpoints=count), **kwargs)

    changed = problem
    for _ in range(_MOST_TRIES):
        count = int(_MARGIN * (count - (changed.unchanged_peak - problem.budget) / each))
        if count < 1:
            return None
        with (
            Hook(diffrax.RecursiveCheckpointAdjoint, "loop").around(with_count),
            compat.tracing_anew(),
        ):
            changed = problem.with_program(tracing.trace(problem.call, problem.program.user))
        if options.fits_as_changed(changed, confirm):
            how = f"adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints={count})"
            return options.by_hand(changed, f"{plural(count, 'checkpoint')} in diffrax", how)
    return None


def without_history(problem: Problem, confirm: bool | None) -> Option | None:
    """Tries the program without the results that BlackJAX has stacked in its warm-up."""
    history = {k for k, share in of_results(problem.needs).items() if _applies(_HISTORY, share)}
    if problem.transform.parameters or not history:
        return None

    def without(*inputs: Array) -> Arrays:
        return [x for k, x in enumerate(problem.program(*inputs)) if k not in history]

    changed = problem.with_program(problem.program.rewritten(without))
    is_cure = options.fits_as_changed(changed, confirm)
    return options.by_hand(changed, "no history of the warm-up", _NO_HISTORY) if is_cure else None


def _applies(setting: Setting, share: Share) -> bool:
    loop = share.stacked_by[0] if share.stacked_by else share.value.node
    if loop is None or not setting.governs(share):
        return False
    return any(set(setting.path) <= set(Path(file).parts) for file in _files_of(loop))


def _files_of(node: Node) -> Iterator[str]:
    """Yields the file names in the tracebacks that made `node`, innermost first."""
    for eqn in node.origin.where.outwards():
        yield from (
            code.co_filename for code, _ in compat.code_locations(eqn.source_info.traceback)
        )


def _is_made_by_equinox(share: Share) -> bool:
    """Whether Equinox made this carry's initial value.

    Equinox allocates the buffers for checkpoints, and diffrax itself those for saved states.
    """
    loop = share.value.node
    assert loop is not None
    start = loop.inputs[Loop.of(loop.origin.eqn).consts + loop.outputs.index(share.value)]
    files = filter(source.is_library, _files_of(start.node)) if start.node else iter(())
    return "equinox" in Path(next(files, "")).parts


def _rows_of_buffer(share: Share) -> int:
    """Returns how many copies of another carry this carry of a forward `while` holds, or 0."""
    loop, shape = share.value.node, share.value.aval.shape
    if loop is None or loop.op != "while" or loop.origin.backward:
        return 0
    others = {value.aval.shape for value in loop.outputs}
    first = int(compat.is_vmapped(loop.origin.where.outwards()))  # a batch axis comes first
    is_buffer = len(shape) > first and shape[:first] + shape[first + 1 :] in others
    return shape[first] if is_buffer else 0
