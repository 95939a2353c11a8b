"""The settings by which libraries size the arrays of their own loops."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxmem._src import compat
from jaxmem._src.cost.graph import Node
from jaxmem._src.cost.shares import Share
from jaxmem._src.jaxprs import source
from jaxmem._src.jaxprs.loop import Loop

_MARGIN = 0.9  # since the figure is an estimate


class Setting(NamedTuple):
    """One of a library's arguments.

    Attributes:
      path: the folders of the code that makes the loop.
      governs: whether it sizes this array of that loop.
      fact: says so. `rows` is how many rows the arrays have.
      cure: what to type, for the most `rows` that fit.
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
    """What sizes `largest`, or "". The program is `excess` bytes over its budget."""
    for setting in SETTINGS:
        own = [each for each in shares if _applies(setting, each)]
        # The loop of the backward pass works on copies.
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
    """Of the frames that made it, innermost first."""
    for eqn in node.origin.where.outwards():
        yield from (
            code.co_filename for code, _ in compat.code_locations(eqn.source_info.traceback)
        )


def _is_made_by_equinox(share: Share) -> bool:
    """Its loop makes the room for checkpoints, and diffrax itself that for what it saves."""
    loop = share.value.node
    assert loop is not None
    start = loop.inputs[Loop.of(loop.origin.eqn).consts + loop.outputs.index(share.value)]
    files = filter(source.is_library, _files_of(start.node)) if start.node else iter(())
    return "equinox" in Path(next(files, "")).parts


def _rows_of_buffer(share: Share) -> int:
    """Of a forward loop's carry that holds many copies of another. Otherwise 0."""
    loop, shape = share.value.node, share.value.aval.shape
    if loop is None or loop.op != "while" or loop.origin.backward:
        return 0
    others = {value.aval.shape for value in loop.outputs}
    first = int(compat.is_vmapped(loop.origin.where.outwards()))  # the batch comes before it
    is_buffer = len(shape) > first and shape[:first] + shape[first + 1 :] in others
    return shape[first] if is_buffer else 0
