"""Name the setting of a library, such as diffrax, that decides the size of its loop's arrays."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxmem._src import compat
from jaxmem._src.cost.graph import Node
from jaxmem._src.cost.shares import Share
from jaxmem._src.jaxprs import source
from jaxmem._src.jaxprs.loop import Loop

_MARGIN = 0.9  # we suggest a little less than would fit, since the figure is an estimate


class Setting(NamedTuple):
    """An argument of a library that decides how large some arrays of its loop are.

    Attributes:
      path: the folders of the code that makes the loop.
      governs: whether the setting decides the size of a given array of that loop.
      fact: the sentence that tells the user so. `{rows}` is how many rows the arrays have.
      cure: the sentence that says what to type. `{rows}` is the most rows that fit.
    """

    path: tuple[str, ...]
    governs: Callable[[Share], bool]
    fact: str
    cure: str = ""


SETTINGS = (
    Setting(
        ("diffrax",),
        lambda share: _rows_of_buffer(share) > 1 and _is_made_by_equinox(share),
        "diffrax keeps {rows:,} checkpoints of the state: by default about the root of twice "
        "max_steps, and otherwise as in adjoint=RecursiveCheckpointAdjoint(checkpoints=...).",
        "By the estimate, it fits with checkpoints={rows}.",
    ),
    Setting(
        ("diffrax",),
        lambda share: _rows_of_buffer(share) > 1,
        "diffrax has room to save {rows:,} states: as many as SaveAt asks for, or max_steps if "
        "that has steps=True or dense=True.",
    ),
    Setting(
        ("blackjax", "adaptation"),
        lambda share: bool(share.stacked_by),
        "BlackJAX returns the state of each step of the warm-up, unless it is given "
        "adaptation_info_fn=blackjax.adaptation.base.get_filter_adapt_info_fn().",
    ),
)


def about(largest: Share, shares: Sequence[Share], excess: int) -> str:
    """Returns sentences on the setting that decides the size of `largest`, or "" if none does.

    `excess` is the number of bytes by which the program is over its budget.
    """
    for setting in SETTINGS:
        own = [each for each in shares if _applies(setting, each)]
        # Match by type, since `largest` may be a copy in the loop of the backward pass.
        if model := next((each for each in own if each.value.aval == largest.value.aval), None):
            rows = _rows_of_buffer(model)
            words = setting.fact.format(rows=rows)
            if not (setting.cure and excess > 0):
                return words
            types = {each.value.aval for each in own}
            held = sum(each.nbytes for each in shares if each.value.aval in types)
            most = int(_MARGIN * rows * (1 - excess / held))
            return f"{words} {setting.cure.format(rows=most)}" if most > 0 else words
    return ""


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
