"""Find the large arguments that come back changed, whose memory the results could take over."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Hashable, Iterator, Sequence

import jax

from jaxmem._src.calls import reading
from jaxmem._src.calls.arguments import Call
from jaxmem._src.compat import Var
from jaxmem._src.jaxprs import avals, walk
from jaxmem._src.planning.problem import Problem
from jaxmem._src.reports import options, train_steps
from jaxmem._src.reports.contents import Finding, Option
from jaxmem._src.reports.spelling import Spelling
from jaxmem._src.sizes import MIB, format_size

_WORTH_DONATING = 0.05  # of the peak

Owner = int | str  # an argument's position or keyword


@dataclasses.dataclass
class Donation:
    """The arguments to donate, and the problem once they are.

    Attributes:
      rivals: other arguments that the same results could replace. Only the user knows which do.
    """

    call: Call
    owners: list[Owner]
    rivals: list[Owner]
    before: Problem
    after: Problem

    @classmethod
    def find(cls, problem: Problem) -> "Donation | None":
        """Returns it for a train step, or for any program that is over its budget, if it helps."""
        call = problem.call
        if call is None or problem.transform.parameters:
            return None
        is_over = problem.unchanged_peak > problem.budget
        if not (is_over or train_steps.is_train_step(problem)):
            return None
        owners = [*_coming_back(call, problem, call.owners)]
        donated = {*problem.donated, *(i for i, at in enumerate(call.owners) if at in owners)}
        if donated == {*problem.donated}:
            return None
        after = dataclasses.replace(problem, donated=sorted(donated))
        gain = problem.needs.peak_bytes - after.needs.peak_bytes
        is_worthwhile = gain >= _WORTH_DONATING * problem.needs.peak_bytes and (
            is_over or gain >= MIB
        )
        rivals = [at for at in _coming_back(call, problem, call.owners[::-1]) if at not in owners]
        return cls(call, owners, rivals, problem, after) if is_worthwhile else None

    def _names_of(self, owners: Sequence[Owner]) -> list[str]:
        names = dict(zip(self.call.owners, self.call.argument_names(), strict=True))
        return [names[owner] for owner in owners]

    @property
    def _names(self) -> list[str]:
        return self._names_of(self.owners)

    @property
    def _caveat(self) -> str:
        rivals = " and ".join(self._names_of(self.rivals))
        other = f" If it is {rivals} that the result replaces, donate that instead."
        return f"What is donated cannot be used afterwards.{other * bool(rivals)}"

    def line(self, spelling: Spelling) -> str:
        """Returns the user's own `jit` of their function, with the donation."""
        call, (args, kwargs) = self.call, self.call.arguments
        name = call.name if call.name.isidentifier() else spelling.name
        if type(call.fn).__module__.startswith("equinox"):
            return f'eqx.filter_jit({name}, donate="all")'
        how = f"donate_argnums={(*self.owners,)}"
        if any(isinstance(owner, str) for owner in self.owners):
            how = f"donate_argnames={(*self._names,)}"
        for option, given in ("argnames", kwargs.items()), ("argnums", enumerate(args)):
            static = [at for at, x in given if at not in call.owners and _can_be_static(x)]
            how = f"static_{option}={(*static,)}, {how}" if static else how
        return f"{'nnx' if any(map(_is_of_nnx, (call.fn, *args))) else 'jax'}.jit({name}, {how})"

    def finding(self, spelling: Spelling) -> Finding:
        before, after = self.before.unchanged, self.after.unchanged
        gain = before.expected_bytes - after.expected_bytes
        if before.confirmed and after.confirmed:
            gain = before.peak_bytes - after.peak_bytes
        message = (
            f"The old and the new {' and '.join(self._names)} are held at once. "
            f"{self.line(spelling)} saves {'about ' * (not after.confirmed)}{format_size(gain)}."
            f" {self._caveat}"
        )
        return Finding("missing-donation", message, gain)

    def cure(self, spelling: Spelling, confirm: bool | None, is_needed: bool) -> Option | None:
        """Returns the option to donate if that fits, or else with `shrink` if that `is_needed`."""
        summary = f"donate {' and '.join(self._names)}"
        if options.fits_as_changed(self.after, confirm):
            alone = options.by_hand(self.after, summary, self.line(spelling))
            return dataclasses.replace(alone, reasons=(self._caveat,))
        if not is_needed or any(isinstance(owner, str) for owner in self.owners):
            return None
        donating = dataclasses.replace(spelling, donate_argnums=(*map(int, self.owners),))
        both = options.shrinking(self.after, donating, confirm)
        return both and dataclasses.replace(
            both, summary=f"{summary}; {both.summary}", reasons=(*both.reasons, self._caveat)
        )


def _can_be_static(value: object) -> bool:
    return isinstance(value, Hashable) and bool(jax.tree.leaves(value))


def _is_of_nnx(value: object) -> bool:
    return any(kind.__module__.startswith("flax.nnx") for kind in type(value).__mro__)


def _coming_back(call: Call, problem: Problem, in_turn: Sequence[Owner]) -> Iterator[Owner]:
    """Yields the arguments for most of whose bytes there are results of the same types.

    Each such result is computed from the argument, and is not a derivative.
    """
    jaxpr, numbers = (
        problem.program.jaxpr,
        {at: n for n, at in enumerate(dict.fromkeys(in_turn))},
    )
    sources = collections.defaultdict[Var, int](int)  # for each variable, a bit for each argument
    sources.update(
        (var, 1 << numbers[at]) for var, at in zip(jaxpr.invars, call.owners, strict=False)
    )
    for eqn in jaxpr.eqns:
        bits = functools.reduce(operator.or_, (sources[x] for x in walk.variables(eqn.invars)), 0)
        sources.update(dict.fromkeys(eqn.outvars, bits))
    results = collections.defaultdict(list)
    for k, var in enumerate(jaxpr.outvars):
        if walk.is_variable(var) and not reading.ends_with_derivative(jaxpr, k):
            results[avals.describe(var.aval)].append(sources[var])
    for owner, number in numbers.items():
        own = [var.aval for var, at in zip(jaxpr.invars, call.owners, strict=False) if at == owner]
        left, matched = {kind: [*each] for kind, each in results.items()}, 0
        for aval in own:
            alike = left.get(avals.describe(aval), [])
            if found := next((bits for bits in alike if bits >> number & 1), 0):
                alike.remove(found)
                matched += avals.nbytes(aval)
        if 2 * matched > sum(map(avals.nbytes, own)):
            results = collections.defaultdict(list, left)
            yield owner
