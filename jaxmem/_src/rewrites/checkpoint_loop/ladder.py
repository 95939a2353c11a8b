"""The schedules of a loop, from the fastest to the smallest.

The rungs are: checkpoint each step, then blocks of steps, then the binomial schedule with fewer and
fewer slots.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from jaxmem._src import compat
from jaxmem._src.compat import Equation, FlatFunction
from jaxmem._src.cost import shares
from jaxmem._src.cost.device import Device
from jaxmem._src.cost.estimate import Estimate
from jaxmem._src.jaxprs import scopes, source, walk
from jaxmem._src.rewrites import keeping
from jaxmem._src.rewrites.checkpoint_loop import reversal
from jaxmem._src.rewrites.checkpoint_loop.nested import EACH_STEP, Nesting, best_nesting
from jaxmem._src.rewrites.keeping import Keep
from jaxmem._src.rewrites.remedy import Obstacle, Proposal
from jaxmem._src.rewrites.sizes import share_that_fits
from jaxmem._src.rewrites.steps import Rewrite, Step, Steps
from jaxmem._src.sizes import plural

NAME = "checkpoint-loop"

_KEEP = "keep"
_WORTH_A_RUNG = 0.85  # a rung has to keep at most this share of the bytes of the one before
_NEXT_CHOICE = 0.8  # the share of bytes to keep if the search asks for more after one that fits
_NEGLIGIBLE = 1 / 50  # of the peak: loops that hold less in all are not worth another trace

Key = TypeVar("Key")


@dataclasses.dataclass(frozen=True)
class Binomial:
    """The binomial schedule, with room for this many carries."""

    slots: int


Schedule = Nesting | Binomial


class Ladder(NamedTuple):
    """The sizes of a loop. `step_bytes` is the residuals of one step, with no checkpointing."""

    length: int | None
    carry_bytes: int
    step_bytes: int

    def step(self, where: walk.Path, schedule: Schedule) -> Step:
        """Returns the `Step` that gives the loop at `where` this schedule. `read` undoes it."""
        return Step(NAME, (type(schedule).__name__, *dataclasses.astuple(schedule), *self), where)

    def below(self, now: Schedule | None, share: float) -> Schedule | None:
        """Returns the next schedule that keeps less than `now`, or None if there is none.

        A binomial schedule gets enough slots to keep about `share` of the bytes that `now` keeps.
        """
        least, usual = reversal.fewest_slots(self.length), reversal.default_slots(self.length)
        if isinstance(now, Binomial):
            slots = min(int(share * (now.slots + 1)) - 1, now.slots - 1)
            return Binomial(max(slots, least)) if now.slots > least else None
        if self.length is None or self.length < 2:
            return None
        nestings = _nestings(*self)
        if (rung := nestings.index(now) + 1 if now in nestings else 0) < len(nestings):
            return nestings[rung]
        kept = self.kept_bytes(nestings[-1]) / max(self.carry_bytes, 1)
        slots = min(int(min(share, _WORTH_A_RUNG) * kept) - 1, 2 * usual)
        return Binomial(max(slots, least)) if least + 1 < _WORTH_A_RUNG * kept else None

    def kept_bytes(self, schedule: Schedule | None) -> int:
        if isinstance(schedule, Binomial):
            return (schedule.slots + 1) * self.carry_bytes
        length = self.length or 0
        return schedule.kept_bytes(length, *self[1:]) if schedule else length * self.step_bytes

    def in_words(self, schedule: Schedule) -> str:
        if isinstance(schedule, Binomial):
            return f"keep {plural(schedule.slots, 'checkpoint')}"
        if schedule == EACH_STEP:
            return "checkpoint each step"
        return (
            f"checkpoint in blocks: {(self.length or 0) // schedule.block:,} x {schedule.block:,}"
        )


def read(step: Step) -> tuple[Ladder, Schedule]:
    kind, size, *sizes = step.params
    return Ladder(*sizes), Binomial(size) if kind == Binomial.__name__ else Nesting(size)


def split(steps: Steps) -> tuple[Steps, Keep]:
    """Returns the steps that schedule a loop, and what is kept of each checkpointed step."""
    if steps and steps[-1].params[0] == _KEEP:
        return steps[:-1], Keep(steps[-1].params[1:])
    return steps, Keep()


@functools.lru_cache(maxsize=1024)
def _nestings(*sizes: int) -> tuple[Nesting, ...]:
    """Returns the rungs that come before the binomial schedule.

    `EACH_STEP` is always among them, because it is the first thing that people ask about.
    """
    blocks = best_nesting(*sizes)
    is_worth_it = blocks.kept_bytes(*sizes) < _WORTH_A_RUNG * EACH_STEP.kept_bytes(*sizes)
    return (EACH_STEP, blocks) if is_worth_it else (EACH_STEP,)


def next_round(
    held: Mapping[Key, int], below: Callable[[Key, float], Schedule | None], peak: int, budget: int
) -> dict[Key, Schedule]:
    """Returns the next schedule for each of the loops that hold the most bytes.

    The result is empty if the loops that can go further hold next to nothing.
    """
    movable = {key: nbytes for key, nbytes in held.items() if below(key, 1.0)}
    if not movable or sum(movable.values()) < _NEGLIGIBLE * peak:
        return {}
    largest = {key: n for key, n in movable.items() if n >= max(movable.values()) / 4}
    fixed = peak - sum(largest.values())
    share = share_that_fits(peak, fixed, budget) if peak > budget else _NEXT_CHOICE
    return {key: rung for key in largest if (rung := below(key, share))}


class Scheduled(NamedTuple):
    """A loop of the user's, and what is done with it. `dear` is what a step could keep."""

    loop: Equation
    stack: source.Stack
    ladder: Ladder
    schedule: Schedule
    dear: Sequence[Equation]


def keeping_more(
    steps: Steps, loops: Sequence[Scheduled], spare: int, device: Device
) -> Steps | None:
    """Returns `steps`, with `spare` bytes filled by the dearest results of checkpointed steps."""
    stepwise = (each for each in loops if each.schedule == EACH_STEP)
    runs = ((eqn, each.ladder.length or 0) for each in stepwise for eqn in each.dear)
    if split(steps)[1].kinds or not (kinds := keeping.dearest([runs], spare, device)[0].kinds):
        return None
    return *steps, Step(NAME, (_KEEP, *kinds))


def proposal(steps: Steps, kept_bytes: int, needs: Estimate) -> Proposal:
    """Proposes `steps`, with the reason to give the user if they save little.

    These loops still hold `kept_bytes` after the steps, and the program then `needs` so much.
    """
    if 2 * kept_bytes < needs.peak_bytes:
        stacked = sum(share.nbytes for share in shares.at_peak(needs) if share.stacked_by)
        if 2 * (stacked - kept_bytes) >= needs.peak_bytes:
            return Proposal(steps, "other loops, or other passes of this one, keep their steps too")
        return Proposal(steps, "most of the memory is not in the steps of a loop")
    is_each_step = all(read(step)[1] == EACH_STEP for step in steps)
    return Proposal(steps, "the carry itself is what is kept" if is_each_step else None)


def obstacle(loop: Equation, stack: source.Stack, reason: str) -> Obstacle:
    subject = f"the {scopes.loop_name(loop)} at {source.place(stack)}"
    return Obstacle(NAME, "checkpoint the loop", f"{subject} is left as it is: {reason}")


def described(
    fn: FlatFunction, loops: Sequence[Scheduled], keep: Keep, has_others: bool
) -> Rewrite:
    """Returns `fn` as a `Rewrite` whose text says what was done to each of `loops`.

    `has_others` is whether the program has more than one loop.
    """
    kept = [sum(map(keep.has, each.dear)) * (each.schedule == EACH_STEP) for each in loops]
    summaries = [
        each.ladder.in_words(each.schedule) + keeping.in_words(count, each.dear)
        for each, count in zip(loops, kept, strict=True)
    ]
    places = (f"{scopes.loop_name(each.loop)} at {source.place(each.stack)}" for each in loops)
    details = dict.fromkeys(f"{at}, {how}" for at, how in zip(places, summaries, strict=True))
    summary = summaries[0] if len(set(summaries)) == 1 else f"checkpoint {len(loops)} loops"
    is_each_step = all(each.schedule == EACH_STEP for each in loops)
    if is_each_step and len(loops) > 1:
        summary += f" of {len(loops)} loops"
    elif len(loops) == 1 and has_others and loops[0].stack:
        summary += f" (line {loops[0].stack[0].line})"
    policy = keep.jaxs_name(loops[0].dear) if len(loops) == 1 else None
    lines = [f"{line}, as {policy} does" if policy else line for line in details]
    by_hand = None
    if is_each_step and len(loops) == 1 and _is_users_own(loops[0]) and (policy or not any(kept)):
        loop = f"{scopes.loop_name(loops[0].loop)} at {source.place(loops[0].stack)}"
        option = f", policy={policy}" if policy else ""
        by_hand = f"jax.checkpoint(body{option})  # for the body of the {loop}"
    reasons = (f"It keeps what {policy} keeps.",) if policy else ()
    return Rewrite(fn, summary, (*lines,), by_hand=by_hand, reasons=reasons)


def _is_users_own(each: Scheduled) -> bool:
    """Whether the user's own line calls JAX's loop, and not a library on the user's behalf."""
    line = compat.calling_line(each.loop.source_info.traceback)
    return bool(line and each.stack) and (line[0].co_filename, line[1]) == each.stack[0][:2]
