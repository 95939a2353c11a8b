"""`jaxmem.largest_size`: the largest batch, length or count that fits a budget."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxmem._src.calls import arguments, tracing, trees
from jaxmem._src.calls.arguments import Args
from jaxmem._src.cost.device import default_device, planning_for
from jaxmem._src.errors import BudgetError, JaxmemError, UsageError
from jaxmem._src.planning import choice, refusal
from jaxmem._src.planning.candidate import Candidate
from jaxmem._src.planning.problem import Problem
from jaxmem._src.planning.search import Search
from jaxmem._src.planning.threshold import MOST, Probe, largest_that_fits
from jaxmem._src.reports.inspect import check_arguments
from jaxmem._src.rewrites.registry import remedies_named
from jaxmem._src.sizes import Budget, format_size, plural

_FIRST_SIZE = 8
_ROOM_FOR_ERROR = 0.9
_FAR_BEYOND = 16  # times the largest size that fits as written
_TOLERANCE, _TOLERANCE_WHEN_SHRUNK = 0.01, 0.05  # when shrinking, each size costs a search


def largest_size(
    fn: Callable[..., Any],
    make_args: Callable[[int], Args],
    budget: Budget | None = None,
    *,
    shrink: bool = False,
    remedies: Sequence[str] | None = None,
    multiple_of: int = 1,
    **inspect_options: Any,
) -> int:
    """The largest `n` for which `fn(*make_args(n))`, or its gradient, fits in `budget`.

    It searches on estimates, and then compiles, so that the answer fits by XLA's own figure. The
    answer is within 1% of a size that does not fit. Nothing is run. It assumes that memory grows
    with `n`.

    >>> import jax, jax.numpy as jnp
    >>> def loss(w, steps):
    ...     return jax.lax.fori_loop(0, steps, lambda i, u: jnp.sin(u * w), w).sum()
    >>> 120 < largest_size(loss, lambda n: (jnp.ones(1024), n), "1MiB") < 128
    True

    Args:
      fn: as for `jaxmem.inspect`.
      make_args: gives the tuple of arguments for a size. It is called under `jax.eval_shape`, so
        what it makes with JAX is not allocated.
      budget: bytes, or text such as "2GiB" or "50%" of the device. The default is 80%.
      shrink: ask what `jaxmem.shrink(fn, budget)` can be made to fit. That answer is within 5% of
        a size for which no rewrite is estimated to fit. If it accumulates the gradient over
        micro-batches, a `UserWarning` says so, and the answer is about where the batch's own
        arrays take what those leave.
      remedies: as for `jaxmem.shrink`. Leave out "tile" for the largest batch with no accumulation.
      multiple_of: try only multiples of this, such as the number of devices.
      **inspect_options: those of `jaxmem.inspect`, such as `device="a100-40gb"`. With
        `confirm=False` nothing is compiled. Where XLA cannot be asked, a `RuntimeWarning` says so.

    Raises:
      BudgetError: if the smallest size does not fit.
      JaxmemError: if no size is too large, or if `fn` cannot be traced at some size.
    """
    arguments.check_callable(fn, "largest_size")
    if not callable(make_args):
        raise UsageError(
            "make_args is a function from a size to the arguments: lambda n: (x[:n],)."
        )
    confirm, kwargs = inspect_options.pop("confirm", None), inspect_options.pop("kwargs", None)
    device = inspect_options.pop("device", None)
    if unknown := inspect_options.keys() - {"argnums", "has_aux", "grad", "donate_argnums"}:
        raise UsageError(f"Neither largest_size nor inspect has an option {min(unknown)!r}.")

    if not arguments.is_count(multiple_of) or multiple_of < 1:
        raise UsageError(f"multiple_of is a positive int, not {multiple_of!r}.")
    if remedies is not None and not shrink:
        raise UsageError("remedies are those of jaxmem.shrink, so pass shrink=True with them.")
    allowed, unit = remedies_named(remedies) if shrink else (), int(multiple_of)

    @functools.cache
    def problem_at(count: int) -> Problem:
        args = _as_shapes(functools.partial(make_args, size := count * unit))
        check_arguments(args, kwargs, "make_args=lambda n: (x[:n],)")
        call = arguments.Call.of(fn, args, kwargs or {})
        try:
            program = tracing.trace(call)
        except JaxmemError as error:
            raise JaxmemError(f"At size {size:,}: {error}") from error
        return Problem.of_call(call, program, budget, **inspect_options).changing(remedies=allowed)

    with planning_for(device):
        limit, most = default_device().budget_bytes(budget), MOST // unit
        count, chosen = _largest(problem_at, limit, most, confirm)
        if count == 0:
            over = refusal.over_budget(*choice.choose(problem_at(1), confirm=False))
            raise BudgetError(f"Not even size {unit:,} fits. {over}", limit, over.smallest_bytes)
    if count == most:
        raise JaxmemError(
            f"No size is too large: {arguments.name_of(fn)} fits in {format_size(limit)} "
            f"even at size {most * unit:,}. Check that make_args uses its argument."
        )
    if chosen and chosen.why_unconfirmed:
        message = (
            f"jaxmem: largest_size went by the estimate alone, because {chosen.why_unconfirmed}."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return count * unit


def _largest(
    problem_at: Callable[[int], Problem], budget: int, most: int, confirm: bool | None
) -> tuple[int, Candidate | None]:
    """Returns the largest size that fits, and the candidate that XLA was asked about there.

    It searches on estimates first, and then compiles near their answer.
    """
    first = _FIRST_SIZE if most == MOST else 1
    shrinks, asked = bool(problem_at(first).remedies), dict[int, Candidate]()

    def as_written(size: int) -> Probe:
        if (problem := problem_at(size)).is_runnable:
            return Probe(problem.fits(problem.unchanged), problem.unchanged.peak_bytes)
        if shrinks:
            return Probe(False)
        raise JaxmemError(
            f"{problem.program.name} has no gradient as it is written, because of a while_loop. "
            "Pass shrink=True, or see jaxmem.inspect for the line."
        )

    @functools.cache
    def planned(size: int) -> tuple[Search, Candidate]:
        return choice.choose(problem_at(size), confirm=False)

    def shrunk(size: int) -> Probe:
        least = planned(size)[1].peak_bytes
        return Probe(True) if least <= budget else Probe(False, least)

    def compiled(size: int) -> Probe:
        problem = problem_at(size)
        try:
            asked[size] = choice.best_that_fits(problem)[1] if shrinks else problem.unchanged
        except BudgetError as error:
            return Probe(False, error.smallest_bytes)
        asked[size].confirm(is_required=bool(confirm))
        return Probe(problem.fits(asked[size])) if shrinks else as_written(size)

    size, tolerance = largest_that_fits(as_written, budget, first, _TOLERANCE, most), _TOLERANCE
    if shrinks and size < (bound := most):
        tolerance, size = _TOLERANCE_WHEN_SHRUNK, min(_FAR_BEYOND * max(size, 1), most)
        while shrunk(size).fits and size < most and not planned(size)[1].rewrite.micro_batch:
            size = min(_FAR_BEYOND * size, most)
        if shrunk(size).fits and (rows := planned(size)[1].rewrite.micro_batch):
            _warn_of_accumulation(problem_at(size).program.name, rows)
            full = _filling_the_budget(planned(size)[0], problem_at(2 * size), size)
            size = bound = min(full, most)
        size = largest_that_fits(shrunk, budget, size, tolerance, bound)
    if confirm is not False:
        start = max(size, 1)
        size = largest_that_fits(compiled, budget, start, tolerance, start if shrinks else most)
    return size, asked.get(size)


def _warn_of_accumulation(name: str, rows: int) -> None:
    warnings.warn(
        f"jaxmem: shrink accumulates the gradient of {name}, so any batch fits whose own arrays "
        f"do. Its micro-batches have up to {plural(rows, 'row')}. For the largest batch with no "
        'accumulation, pass remedies without "tile".',
        stacklevel=4,
    )


def _filling_the_budget(search: Search, twice_as_large: Problem, size: int) -> int:
    """Returns about the size at which the batch takes what the smallest plan for `size` leaves."""
    problem = search.problem
    own, more = (
        each.needs.peak_bytes - each.needs.temp_bytes for each in (problem, twice_as_large)
    )
    room = _ROOM_FOR_ERROR * (problem.budget - min(each.peak_bytes for each in search.candidates))
    return size + int(size * room / max(more - own, 1))


def _as_shapes(make: Callable[[], Args]) -> Args:
    """What `make` returns, with a shape in the place of each array that JAX would compute."""
    skeletons = []

    def arrays() -> list[Any]:
        traced, skeleton = trees.split(make(), lambda leaf: isinstance(leaf, jax.core.Tracer))
        skeletons.append(skeleton)
        return traced

    shapes = jax.eval_shape(arrays)
    return skeletons[0].fill(shapes)
