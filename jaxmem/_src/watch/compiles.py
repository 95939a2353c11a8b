"""Which functions JAX compiles again and again."""

import collections
import dataclasses
import re
from collections.abc import Iterator

from jaxmem._src import compat
from jaxmem._src.jaxprs.source import Stack, UserCode, place
from jaxmem._src.reports.contents import Finding

_MANY_STEPS = 8  # compiling in this many steps is more than a warm-up or a few batch sizes explain
_FEWEST_STEPS = 4


@dataclasses.dataclass
class _Record:
    compiles: int = 0
    steps: int = 0
    last_step: int = -1
    seconds: float = 0
    first_seconds: float = 0


class Compiles:
    def __init__(self, user: UserCode) -> None:
        self.step = 0
        self._user = user
        self._records: dict[tuple[Stack, str], _Record] = collections.defaultdict(_Record)

    def listen(self, event: str, duration_secs: float, **details: str | int) -> None:
        if event not in compat.compile_events():
            return
        name = re.sub(r"^jit\((.*)\)$|^jit_(.*)$", r"\1\2", str(details.get("fun_name", "")))
        record = self._records[self._user.current_stack()[:1], name]
        record.seconds += duration_secs
        if event == compat.compile_events()[-1]:
            record.compiles += 1
            record.steps += record.last_step != self.step
            record.last_step = self.step
            record.first_seconds = record.first_seconds or record.seconds

    def findings(self) -> Iterator[Finding]:
        """Yields the worst recompilations, one for each line: a line may compile many functions."""
        enough = max(min(_MANY_STEPS, self.step * 0.7), _FEWEST_STEPS)
        lines: dict[Stack, list[tuple[str, _Record]]] = collections.defaultdict(list)
        for (stack, name), record in [*self._records.items()]:
            if record.steps >= enough and record.last_step >= 0.7 * self.step:
                lines[stack].append((name, record))
        lost = {s: sum(r.seconds - r.first_seconds for _, r in each) for s, each in lines.items()}
        for stack in sorted(lines, key=lambda stack: -lost[stack])[:3]:
            name, record = max(lines[stack], key=lambda each: each[1].seconds)
            cure = (
                "Either its shapes or static arguments keep changing: pad them to a few sizes. Or "
                "the function is new each time: define it and jit it once, before the loop."
            )
            if stack and "jit(" in stack[0].text:
                cure = "Call jax.jit once, before the loop, and pass what changes as an argument."
            message = (
                f"{name} was compiled {record.compiles:,} times in {self.step:,} steps, at "
                f"{place(stack)}, which lost {lost[stack]:.1f} s. {cure}"
            )
            yield Finding("recompilation", message, None, stack)
