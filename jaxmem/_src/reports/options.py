"""The candidates of a search, as advice that a person can type."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol

from jaxmem._src.calls.arguments import Argnums, name_of
from jaxmem._src.planning.search import Search
from jaxmem._src.reports.report import Option
from jaxmem._src.rewrites.checkpoint_loop import remedy
from jaxmem._src.rewrites.forward_mode import remedy
from jaxmem._src.rewrites.forward_mode.jacobians import DEFAULT_CHUNK
from jaxmem._src.rewrites.remedy import Candidate
from jaxmem._src.rewrites.tile import remedy
from jaxmem._src.sizes import format_budget

_MARGIN = 1.2  # over an estimate, so that a budget that we suggest also holds by XLA's figure
# People will wonder about these even where they do not help.
_ASKED_ABOUT = [(module.NAME,) for module in (forward_mode, checkpoint_loop, tile)]


class Spelling(Protocol):
    """How the cures are typed for one kind of subject."""

    def shrink(self, budget: str | None, remedies: tuple[str, ...] | None) -> str: ...

    def forward_mode(self, candidate: Candidate, parameters: int) -> str | None:
        """None if `shrink` is the way to it."""


@dataclasses.dataclass(frozen=True)
class FunctionSpelling:
    name: str
    argnums: Argnums
    has_aux: bool

    def shrink(self, budget: str | None, remedies: tuple[str, ...] | None) -> str:
        chosen = ", ".join(f'"{name}"' for name in remedies or ())
        return self._call("shrink", budget and f'"{budget}"', chosen and f"remedies=[{chosen}]")

    def forward_mode(self, candidate: Candidate, parameters: int) -> str:
        is_default = candidate.chunk == min(parameters, DEFAULT_CHUNK)
        return self._call("forward_mode", None, None if is_default else f"chunk={candidate.chunk}")

    def _call(self, function: str, budget: str | None, extra: str | None) -> str:
        argnums = None if self.argnums == 0 else f"argnums={self.argnums}"
        words = self.name, budget, argnums, "has_aux=True" if self.has_aux else None, extra
        return f"jaxmem.{function}({', '.join(filter(None, words))})"


def variable_name(fn: Callable[..., Any]) -> str:
    """What the user probably calls `fn` in their code."""
    name = name_of(fn)
    has_own = hasattr(fn, "__name__") and not isinstance(fn, functools.partial)
    return name if has_own and name.isidentifier() else "fn"


def advise(search: Search, spelling: Spelling) -> list[Option]:
    """The recommended option first, then the others that apply, then those that do not."""
    search.extend()
    best = search.best()
    options = [_option(search, c, c is best, spelling) for c in _worth_showing(search, best)]
    options += [Option((o.remedy,), o.summary, why_not=o.reason) for o in search.obstacles]
    return sorted(options, key=lambda option: (not option.recommended, option.why_not is not None))


def _worth_showing(search: Search, best: Candidate | None) -> list[Candidate]:
    """Of each remedy: the obvious use, which people will ask about, and the thriftiest."""
    shown = {best}
    for remedies in {candidate.remedies for candidate in search.candidates}:
        own = [candidate for candidate in search.candidates if candidate.remedies == remedies]
        smallest = min(own, key=search.peak)
        is_notable = search.saves_much(smallest) and (best is None or search.fits(smallest))
        if is_notable or remedies in _ASKED_ABOUT:
            shown.add(best if best in own else smallest)
        if remedies == (remedy.NAME,):
            shown.add(own[0])
    return [candidate for candidate in search.candidates if candidate in shown]


def _option(search: Search, candidate: Candidate, is_best: bool, spelling: Spelling) -> Option:
    peak, plain = search.whole_peak(candidate), search.baseline.plain
    was_over = plain is None or not search.fits(plain)
    why_not = None
    helps = search.saves_much(candidate) or search.saves_compiling(candidate)
    if not helps and not (was_over and search.fits(candidate)):
        saves = plain is not None and peak < 0.8 * search.whole_peak(plain)
        why_not = "saves little" if saves else "does not help"
        why_not += f": {candidate.weakness}" if candidate.weakness else ""
    elif not search.fits(candidate):
        why_not = "still over the budget"

    count = search.baseline.objective.parameter_count
    if candidate.chunk is not None and (own_way := spelling.forward_mode(candidate, count)):
        how = own_way
    elif is_best:
        how = spelling.shrink(
            format_budget(search.allowance.total, round_up=False) if was_over else None, None
        )
    else:
        how = spelling.shrink(format_budget(_MARGIN * peak), candidate.remedies)
    time = search.relative_time(candidate)
    time = None if time is None else float(f"{time:.3g}")
    return Option(candidate.remedies, candidate.summary, peak, time, is_best, how, why_not)
