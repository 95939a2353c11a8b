"""The report on one call of a Predictive."""

import copy
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from jaxmem._src.calls.arguments import Args, Kwargs
from jaxmem._src.calls.tracing import CLOSED_OVER
from jaxmem._src.cost.device import Target
from jaxmem._src.cost.holders import Titles, total_of
from jaxmem._src.numpyro import subjects
from jaxmem._src.numpyro.inspection import AlgorithmSpelling
from jaxmem._src.numpyro.prediction.batches import SAMPLES, Batch, Prediction
from jaxmem._src.planning.candidate import Candidate
from jaxmem._src.planning.choice import choose
from jaxmem._src.planning.problem import Problem
from jaxmem._src.reports.assembly import assemble, confirm_as_asked
from jaxmem._src.reports.contents import Finding, Option
from jaxmem._src.reports.options import of_candidate
from jaxmem._src.reports.report import Report
from jaxmem._src.rewrites.registry import REMEDIES
from jaxmem._src.sizes import format_budget, format_size, plural

_TITLES = Titles(
    {CLOSED_OVER: "the data", SAMPLES: "the samples in use"}, "the data", "the draws being made"
)
_FOLDER = Path("predictions")
_LARGE_SHARE = 0.2  # of the budget


def inspect_predictive(
    predictive: Any, args: Args, kwargs: Kwargs, budget: int, confirm: bool | None, device: Target
) -> Report:
    fitter, stock = subjects.fitter_of(predictive), subjects.stock_twin(predictive)
    folder = getattr(predictive, "jaxmem_folder", None)
    prediction = Prediction(stock, jax.random.key(0), args, kwargs, budget, folder)
    problem = prediction.as_it_is()
    as_run, notes = problem.unchanged, [_describe(prediction)]
    if folder or (fitter and not problem.fits_unchanged(confirm)):
        batch, problem, as_run = _shrunk(prediction, confirm, fitter.remedies)
        changes = describe_batches(prediction, batch), *as_run.rewrite.details
        notes.append(f"jaxmem has shrunk it: {'; '.join(changes)}.")
    confirm_as_asked(problem, as_run, confirm)
    report = assemble(problem, as_run, "predictive", notes, _TITLES)
    mistakes = [each for each in report.findings if each.code == "accidental-broadcast"]
    if report.fits:
        return dataclasses.replace(report, findings=tuple(mistakes))
    found = [*about_results(prediction), *([] if fitter else _about_batches(prediction))]
    spelling = AlgorithmSpelling("predictive", device=device)
    options = [] if fitter else [*_options(prediction, spelling, confirm)]
    options[:1] = [dataclasses.replace(best, recommended=True) for best in options[:1]]
    return dataclasses.replace(report, findings=(*mistakes, *found), options=tuple(options))


def _describe(prediction: Prediction) -> str:
    how = "all at once" if prediction.predictive.parallel else "one at a time"
    return f"Predictive: {plural(prediction.count, 'draw')}, {how}."


def describe_batches(prediction: Prediction, batch: Batch) -> str:
    place = "the host" if prediction.keeps_results_on_host else prediction.folder
    return f"{plural(batch.size, 'draw')} at a time" + (f", to {place}" if place else "")


def _shrunk(
    prediction: Prediction, confirm: bool | None, remedies: Any = REMEDIES
) -> tuple[Batch, Problem, Candidate]:
    batch = prediction.in_batches(confirm)
    return batch, batch.problem, choose(batch.problem.changing(remedies=remedies), confirm)[1]


def about_results(prediction: Prediction) -> Iterator[Finding]:
    nbytes = total_of(prediction.results)
    if prediction.folder or nbytes < _LARGE_SHARE * prediction.budget:
        return
    largest = max(prediction.results, key=lambda holder: holder.bytes)
    message = (
        f'The results take {format_size(nbytes)}. The site "{largest.site}" is '
        f"{largest.bytes / nbytes:.0%} of them."
    )
    if nbytes > prediction.budget:
        message += (
            f" Each draw takes {format_size(nbytes // prediction.count)}, so ask for fewer, "
            'reduce over them with jaxmem.sum_map, or give shrink a folder: draws="draws".'
        )
    yield Finding("stored-draws", message, nbytes, largest.stack)


def _about_batches(prediction: Prediction) -> Iterator[Finding]:
    nbytes = total_of(prediction.guide_draws)
    if nbytes >= _LARGE_SHARE * prediction.budget:
        largest = max(prediction.guide_draws, key=lambda holder: holder.bytes)
        message = (
            f"NumPyro makes all the guide's draws, {format_size(nbytes)}, before it runs the model."
        )
        yield Finding("stored-draws", message, nbytes, largest.stack)


def _options(
    prediction: Prediction, spelling: AlgorithmSpelling, confirm: bool | None
) -> Iterator[Option]:
    """Yields the options that fit the budget. Those that hold all the results come first."""
    is_parallel = prediction.predictive.parallel
    if is_parallel and (own := _if_it_fits(_changed(prediction, parallel=False), confirm)):
        yield own(summary="one draw at a time", how="Predictive(..., parallel=False)")
    if shrunk := _shrinking(prediction, spelling, confirm):
        yield shrunk
    for kept in _fewer_sites(prediction):
        fewer = _changed(prediction, return_sites=kept)
        line = f"Predictive(..., return_sites={json.dumps(kept, ensure_ascii=False)})"
        if own := _if_it_fits(fewer, confirm):
            yield own(summary="return fewer sites", how=line)
            break
        around = dataclasses.replace(spelling, name=line)
        if not shrunk and (both := _shrinking(fewer, around, confirm)):
            yield dataclasses.replace(both, summary=f"return fewer sites; {both.summary}")
            break
    to_disk = dataclasses.replace(prediction, folder=_FOLDER)
    if not shrunk and (on_disk := _shrinking(to_disk, spelling, confirm)):
        assert on_disk.how is not None
        yield dataclasses.replace(on_disk, how=f'{on_disk.how[:-1]}, draws="{_FOLDER}")')


def _shrinking(
    prediction: Prediction, spelling: AlgorithmSpelling, confirm: bool | None
) -> Option | None:
    batch, problem, chosen = _shrunk(prediction, confirm)
    if not problem.fits(chosen):
        return None
    line = spelling.shrink(format_budget(prediction.budget, round_up=False), None)
    summary = describe_batches(prediction, batch)
    summary += f"; {chosen.rewrite.summary}" if chosen.rewrite.remedies else ""
    return of_candidate(problem, chosen, summary=summary, how=line, relative_time=None)


def _changed(prediction: Prediction, **settings: Any) -> Prediction:
    other = copy.copy(prediction.predictive)
    vars(other).update(settings)
    return dataclasses.replace(prediction, predictive=other)


def _if_it_fits(prediction: Prediction, confirm: bool | None) -> Callable[..., Option] | None:
    """Returns a partial `Option` with the unshrunk call's peak, or None if that does not fit."""
    problem = prediction.as_it_is()
    option = functools.partial(of_candidate, problem, problem.unchanged, relative_time=None)
    return option if problem.fits_unchanged(confirm) else None


def _fewer_sites(prediction: Prediction) -> Iterator[list[str]]:
    """Yields ever shorter lists for `return_sites` whose results fit the budget.

    The largest sites are dropped first. The last sampled site is always kept, since it is usually
    the one to predict.
    """
    sizes = {str(holder.site): holder.bytes for holder in prediction.results}
    sites = prediction.batch(1).problem.program.sites
    drawn = [name for name, site in sites.items() if name in sizes and not site.is_deterministic]
    kept, large = sorted(sizes), _LARGE_SHARE * prediction.budget / max(len(sizes), 1)
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        if name not in drawn[-1:] and sizes[name] >= large and len(kept) > 1:
            kept = [each for each in kept if each != name]
            if sum(sizes[each] for each in kept) <= prediction.budget:
                yield kept
