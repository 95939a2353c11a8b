"""Who holds the peak: the user's loops and lines, largest first."""

import collections
import dataclasses
import itertools
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxmem._src.calls.tracing import Program
from jaxmem._src.cost import breakdown
from jaxmem._src.cost.estimate import Estimate
from jaxmem._src.cost.graph import ZERO_FILL, Node, Value
from jaxmem._src.cost.shares import Share, of_results
from jaxmem._src.jaxprs import avals, primitives, scopes
from jaxmem._src.jaxprs.source import Stack, UserCode
from jaxmem._src.sizes import format_size, plural

_MOST_PRODUCERS_SEARCHED = 200  # keeps the search linear in long library code
_WORTH_SPLITTING = 1 / 3  # a line with more than this share of its group's bytes is broken down
_MOST_RESULTS = 10
_UNNAMED = "XLA's other buffers, and the gaps between buffers"


class Label(str):
    """The text "heading: detail". It keeps its two parts, so that a view can set them apart."""

    heading: str
    detail: str

    def __new__(cls, heading: str, detail: str = "") -> "Label":
        label = super().__new__(cls, f"{heading}: {detail}" if detail else heading)
        label.heading, label.detail = heading, detail
        return label


class Titles(NamedTuple):
    """What the inputs and outputs of a program are called. The defaults suit any function."""

    arguments: Mapping[str, str] = types.MappingProxyType({})  # by the argument's name
    constants: str = "closed-over constants"
    results: str = "the results"


@dataclasses.dataclass(frozen=True)
class Holder:
    """A loop, a source line, an argument or a constant, and its part of the peak.

    Attributes:
      site: the NumPyro site that it serves.
      count: how many copies of the loop there are, or how many arrays the line holds.
      steps: a loop's length, where it is known.
      stack: the user's frames, innermost first.
      parts: the lines and loops in a loop's body, the scopes under a line, or the largest results.
    """

    bytes: int
    label: Label
    site: str | None = None
    count: int = 1
    steps: int | None = None
    stack: Stack = ()
    parts: "tuple[Holder, ...]" = ()

    def times(self, copies: float) -> "Holder":
        parts = tuple(part.times(copies) for part in self.parts)
        return dataclasses.replace(self, bytes=round(copies * self.bytes), parts=parts)


def find_holders(
    estimate: Estimate, shares: Sequence[Share], peak: int, program: Program, titles: Titles
) -> list[Holder]:
    """Returns the holders of the peak, largest first.

    They add up to `peak`, which may be XLA's figure. So they are scaled down if the estimate comes
    to more, and an unnamed holder takes the rest if it comes to less.
    """
    temporaries, fixed = group(shares, program.user), _inputs_and_outputs(estimate, program, titles)
    room = peak - total_of(fixed)
    if program.automatic_devices > 1 or room < 0:
        holders = scaled_to([*temporaries, *fixed], peak)
    elif room < _total(shares):
        holders = [*scaled_to(temporaries, room), *fixed]
    else:
        holders = [*temporaries, *fixed, Holder(room - _total(shares), Label(_UNNAMED))]
    return sorted((holder for holder in holders if holder.bytes), key=lambda holder: -holder.bytes)


def total_of(holders: Iterable[Holder]) -> int:
    return sum(holder.bytes for holder in holders)


def scaled_to(holders: Sequence[Holder], peak: int) -> list[Holder]:
    own = total_of(holders)
    return [holder if own == peak else holder.times(peak / own) for holder in holders]


def group(shares: Sequence[Share], user: UserCode, depth: int = 0) -> list[Holder]:
    """One holder for each loop at this depth of nesting, and one for each line outside them."""
    loops, lines = collections.defaultdict(list), collections.defaultdict(list)
    for share in shares:
        around = _loops_around(share)
        if depth < len(around):
            node, trail = around[depth]
            loops[stack_of(node, trail, user), node.origin.eqn.params.get("length")].append(share)
        else:
            lines[stack_of(share.value.node, share.trail, user)].append(share)
    holders = [_loop(stack, held, user, depth) for (stack, _), held in loops.items()]
    much = _WORTH_SPLITTING * _total(shares)
    holders += [_line(stack, held, user, _total(held) > much) for stack, held in lines.items()]
    return sorted(holders, key=lambda holder: -holder.bytes)


def _loops_around(share: Share) -> list[tuple[Node, tuple[Node, ...]]]:
    """Returns the loops that a share is made in or by, outermost first.

    Each comes with its trail: the loops and branches around that loop.
    """
    maker = share.value.node
    path = share.trail
    if maker is not None and (maker.op in primitives.LOOPS or maker.op == ZERO_FILL):
        path = (*path, maker)
    return [(node, path[:index]) for index, node in enumerate(path) if node.op != "cond"]


def _loop(stack: Stack, shares: list[Share], user: UserCode, depth: int) -> Holder:
    placed = [(share, _loops_around(share)[depth][0]) for share in shares]
    eqn = placed[0][1].origin.eqn
    name, steps = scopes.loop_name(eqn), eqn.params.get("length")
    stacks = [(share, loop) for share, loop in placed if loop in share.stacked_by]
    if kept := [(share, loop) for share, loop in stacks if share.for_backward]:
        stacks = kept
    # JAX and libraries can split a small scan off the user's. It is not counted as a copy.
    filled: collections.Counter[Node] = collections.Counter()
    for share, loop in stacks:
        filled[loop] += share.nbytes
    count = sum(10 * nbytes >= max(filled.values()) for nbytes in filled.values()) or 1
    if rows := scopes.checkpoints_of(eqn):
        label, steps = Label(name, f"{rows:,} carries, and the work of one step"), None
    elif stacks:
        # An outer loop's steps multiply the bytes too, but they are in its own label.
        per_step = sum(share.nbytes / _steps_down_to(loop, share) for share, loop in stacks) / count
        copies = f" x {count}" if count > 1 else ""
        purpose = "kept for the backward pass" if kept else "stacked as its output"
        if 2 * sum(share.nbytes for share, _ in stacks) < _total(shares):
            purpose += ", and the work of one step"
        each = f"{plural(steps or 0, 'step')} x {format_size(per_step)}"
        label = Label(name + copies, f"{each}, {purpose}")
    else:
        label = Label(name, "its carry, and the work of one step")
    parts = tuple(group(shares, user, depth + 1))
    return Holder(_total(shares), label, _site(shares, user), count, steps, stack, parts)


def _steps_down_to(loop: Node, share: Share) -> int:
    steps = 1
    for node in share.stacked_by[: share.stacked_by.index(loop) + 1]:
        steps *= node.origin.eqn.params["length"]
    return steps


def _line(stack: Stack, shares: list[Share], user: UserCode, is_split: bool) -> Holder:
    site, parts = _site(shares, user), []
    if is_split and site is None:
        made = [(s.value.node.origin.where, s.nbytes, s) for s in shares if s.value.node]
        parts = [
            Holder(_total(held), Label(place, _arrays(held)), count=len(held))
            for place, held in breakdown.by_place(made, user).items()
        ]
    parts.sort(key=lambda part: -part.bytes)
    label = Label(_arrays(shares))
    return Holder(_total(shares), label, site, len(shares), stack=stack, parts=tuple(parts))


def _arrays(shares: Sequence[Share]) -> str:
    kinds: dict[str, list[Share]] = collections.defaultdict(list)
    for share in shares:
        kinds[describe(share)].append(share)
    largest = max(kinds, key=lambda kind: _total(kinds[kind]))
    count = len(kinds[largest])
    label = f"{largest} x {count:,}" if count > 1 else largest
    if _total(kinds[largest]) < 0.95 * _total(shares):
        label += f", and {len(shares) - count:,} more"
    return label


def describe(share: Share) -> str:
    steps = [node.origin.eqn.params["length"] for node in share.stacked_by]
    array = avals.describe(share.value.aval, steps)
    if share.is_zero_fill:
        return f"a zero-filled output buffer, {array}"
    return f"the carry {array}" if share.is_carry else array


def _total(shares: Sequence[Share]) -> int:
    return sum(share.nbytes for share in shares)


def _site(shares: Sequence[Share], user: UserCode) -> str | None:
    """Returns the NumPyro site that more than half of these bytes serve, or None."""
    served: collections.Counter[str | None] = collections.Counter()
    for share in shares:
        maker = _nearest_of_user(share.value.node, share.trail, user)[0]
        # NumPyro's scan stacks a site's parameters, and scores them after the loop.
        readers = share.readers if share.stacked_by and not share.for_backward else ()
        nodes = filter(None, [maker, *reversed(share.trail), *readers])
        marks = (scopes.site_of(eqn) for node in nodes for eqn in node.origin.where.outwards())
        served[next((str(mark) for mark in marks if mark), None)] += share.nbytes
    ((site, nbytes),) = served.most_common(1)
    return site if 2 * nbytes > _total(shares) else None


def stack_of(node: Node | None, trail: Sequence[Node], user: UserCode) -> Stack:
    """Returns the user's frames for a node, or else those of its nearest producer that has any."""
    return _nearest_of_user(node, trail, user)[1]


def _nearest_of_user(
    node: Node | None, trail: Sequence[Node], user: UserCode
) -> tuple[Node | None, Stack]:
    outer = [each for loop in reversed(trail) for each in loop.origin.where.tracebacks()]
    if node is None:
        return None, user.stack(*outer)
    for each in itertools.chain(*map(_producers, (node, *reversed(trail)))):
        if stack := user.stack(*each.origin.where.tracebacks(), *outer):
            return each, stack
    return node, ()


def _producers(node: Node) -> Iterator[Node]:
    """Yields the node itself, and then the nodes that it depends on, nearest first."""
    queue, seen = [node], {node}
    for each in queue:
        yield each
        if len(queue) < _MOST_PRODUCERS_SEARCHED:
            producers = [v.node for v in each.inputs if v.node is not None and v.node not in seen]
            seen.update(producers)
            queue += producers


def first_use(value: Value, user: UserCode) -> Stack:
    stacks = (node.origin.where.stack(user) for node in reversed(value.users))
    return next(filter(None, stacks), ())


def _inputs_and_outputs(estimate: Estimate, program: Program, titles: Titles) -> list[Holder]:
    used = set(estimate.arguments)
    groups: dict[str, list[Value]] = collections.defaultdict(list)
    for name, value in zip(program.input_names, estimate.main.graph.inputs, strict=True):
        if value in used:
            groups[titles.arguments.get(name, f"argument {name}")].append(value)
    groups[titles.constants] += estimate.constants
    holders = []
    for title, values in groups.items():
        if values:
            largest = max(values, key=lambda value: value.nbytes)
            more = f", and {len(values) - 1:,} more" if len(values) > 1 else ""
            text = Label(title, avals.describe(largest.aval) + more)
            stack = first_use(largest, program.user)
            nbytes = sum(value.nbytes for value in values)
            holders.append(Holder(nbytes, text, count=len(values), stack=stack))
    return [*holders, _results(estimate, program, titles.results)]


def _results(estimate: Estimate, program: Program, title: str) -> Holder:
    count = len(estimate.main.graph.outputs)
    whole = Holder(estimate.output_bytes, Label(title), count=count)
    if count != len(program.output_avals):  # the estimate's outputs are those of the gradient
        return whole
    largest = sorted(of_results(estimate).items(), key=lambda item: -item[1].nbytes)
    paths = program.result_paths() if largest[1:] else {}
    parts = [
        Holder(
            share.nbytes,
            Label(paths.get(index, "an updated argument"), shape),
            stack=stack_of(share.value.node, share.trail, program.user),
        )
        for index, share in largest[:_MOST_RESULTS]
        for shape in [avals.describe(program.output_avals[index])]
    ]
    if not parts:
        return whole
    label = Label(title, plural(len(largest), "array") if parts[1:] else parts[0].label.detail)
    return dataclasses.replace(
        whole, label=label, stack=parts[0].stack, parts=tuple(parts) if parts[1:] else ()
    )
