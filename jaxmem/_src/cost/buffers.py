"""Read XLA's dump of a compile: which buffers are live when its temporaries hold the most."""

import collections
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_VALUE = re.compile(
    r" value: <\d+ (?P<name>[\w.-]+)(?P<index>\{[\d,]*\})?.*> "
    r"\(size=(?P<size>\d+),offset=(?P<offset>\d+)\): (?P<type>\w+)\[(?P<shape>[\d,]*)\]"
)
_LIVE_RANGE = re.compile(r"^ +([\w.-]+\{[\d,]*\}):(\d+)-(\d+)$", re.MULTILINE)
_COMPUTATION = re.compile(r"(?:ENTRY )?%([\w.-]+) \(")
_INSTRUCTION = re.compile(r" +(?:ROOT )?%([\w.-]+) = .*?[]})] ([\w-]+)\((.*)")
_REFERENCE = re.compile(r"%([\w.-]+)")
_OP_NAME = re.compile(r'op_name="((?:[^"\\]|\\.)*)"')
_HOST_MEMORY = "color 5"
_MOST_SEARCHED = 50  # instructions to look through for one that has an `op_name`


class Buffer(NamedTuple):
    """An array in the memory for temporaries.

    Attributes:
      type: the element type as XLA writes it, such as "f32".
      op_names: the name stack of the instruction that made it, and then those of its neighbours.
        XLA gives none to some of the instructions that it adds, such as copies.
    """

    nbytes: int
    type: str
    shape: tuple[int, ...]
    op_names: tuple[str, ...]


class _Span(NamedTuple):
    first: int
    last: int  # the moment after its last read
    value: re.Match[str]


def at_peak(folder: Path) -> list[Buffer] | None:
    """Returns the temporary buffers that are live at the peak, from XLA's dump in `folder`.

    Returns None if the dump lacks the buffer assignment, the live ranges or the optimised module.
    """
    endings = "-buffer-assignment.txt", "-live-range.txt", ".txt"
    # The program is the last module: XLA may compile others on its way.
    paths = [max(folder.glob(f"*after_optimizations{end}"), default=None) for end in endings]
    texts = [path.read_text(errors="replace") for path in paths if path]
    if len(texts) < len(endings):
        return None
    assignment, ranges, module = texts
    slots, instructions = _slots(assignment, ranges), _Instructions(module)
    changes: collections.Counter[int] = collections.Counter()
    for (*_, size), spans in slots.items():
        end = 0
        for first, last, _ in spans:  # a value that is written over another takes no more room
            if last > end:
                changes[max(first, end)] += size
                changes[end := last] -= size
    moments = sorted(changes)
    held = dict(zip(moments, itertools.accumulate(map(changes.__getitem__, moments)), strict=True))
    peak = max(held, key=held.__getitem__, default=0)
    live = ([v for first, last, v in spans if first <= peak < last] for spans in slots.values())
    return [
        Buffer(
            int(value["size"]),
            value["type"],
            tuple(map(int, re.findall(r"\d+", value["shape"]))),
            tuple(instructions.op_names_near(value["name"])),
        )
        for values in live
        for value in values[-1:]
    ]


def _slots(assignment: str, ranges: str) -> dict[tuple[int, int, int], list[_Span]]:
    """Returns the values that each slot holds in turn. A slot is (allocation, offset, size)."""
    times = {name: (int(a), int(b)) for name, a, b in _LIVE_RANGE.findall(ranges)}
    slots = collections.defaultdict(list)
    for number, allocation in enumerate(assignment.split("\nallocation ")):
        heading = allocation.partition("\n")[0]
        if "preallocated-temp" in heading and _HOST_MEMORY not in heading:
            for value in _VALUE.finditer(allocation):
                if time := times.get(value["name"] + (value["index"] or "{}")):
                    slot = number, int(value["offset"]), int(value["size"])
                    slots[slot].append(_Span(time[0], time[1] + 1, value))
    return {slot: sorted(spans, key=lambda span: span[:2]) for slot, spans in slots.items()}


class _Instructions:
    """The instructions of an HLO module, each with its operands and its users."""

    def __init__(self, module: str) -> None:
        self._op_names: dict[str, str] = {}
        self._operands: dict[str, list[str]] = collections.defaultdict(list)
        self._users: dict[str, list[str]] = collections.defaultdict(list)
        computation = ""
        for line in module.splitlines():
            if heading := _COMPUTATION.match(line):
                computation = heading[1]
            elif instruction := _INSTRUCTION.match(line):
                name, opcode, rest = instruction.groups()
                if opcode == "parameter":  # it stands for the loop or the branch that calls it
                    self._users[name] = [computation]
                elif opcode != "constant" and (op_name := _OP_NAME.search(rest)):
                    self._op_names[name] = op_name[1]
                for operand in _REFERENCE.findall(rest.partition(", metadata=")[0]):
                    self._users[operand].append(name)
                    self._operands[name].append(operand)
                if line.lstrip().startswith("ROOT"):
                    self._operands[computation].append(name)

    def op_names_near(self, name: str) -> Iterator[str]:
        """Yields up to two `op_name`s for an instruction: its nearest producer's and user's.

        If the instruction has an `op_name` of its own, that is yielded both times.
        """
        for neighbours in self._operands, self._users:
            queue = [name]
            for each in itertools.islice(queue, _MOST_SEARCHED):
                if each in self._op_names:
                    yield self._op_names[each]
                    break
                queue += neighbours[each]
