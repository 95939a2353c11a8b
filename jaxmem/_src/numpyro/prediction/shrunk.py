"""A Predictive that gives the same draws, a batch at a time."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmem._src import compat
from jaxmem._src.calls import wrapping
from jaxmem._src.compat import Array, Arrays, FlatFunction
from jaxmem._src.cost import heap
from jaxmem._src.cost.device import planning_for
from jaxmem._src.cost.holders import total_of
from jaxmem._src.errors import BudgetError, UsageError
from jaxmem._src.numpyro import compat as numpyro_compat
from jaxmem._src.numpyro import forwards, subjects
from jaxmem._src.numpyro.draws import folder as folders
from jaxmem._src.numpyro.fitter import Fitter
from jaxmem._src.numpyro.prediction import report as predictive_report
from jaxmem._src.numpyro.prediction import storing
from jaxmem._src.numpyro.prediction.batches import Batch, Prediction
from jaxmem._src.numpyro.subjects import ShrunkMixin
from jaxmem._src.planning.plan import Plan, solve

_SUBJECT = "the prediction"


class ShrunkPredictive(ShrunkMixin):
    jaxmem_fitter: Fitter
    jaxmem_folder: Path | None = None

    @numpyro_compat.raising_as_stock()
    def __call__(self, rng_key: Array, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(rng_key, jax.Array | np.ndarray):
            raise UsageError(f"A Predictive takes a key first, not a {type(rng_key).__name__}.")
        heap.give_back()
        fitter, stock, folder = self.jaxmem_fitter, subjects.stock_twin(self), self.jaxmem_folder
        if folder and compat.is_tracing():
            raise UsageError("Draws cannot go to a folder from inside jax.jit or jax.vmap.")
        run = folder and folders.begin_run(folder)
        with numpyro_compat.taking_turns, planning_for(fitter.device):
            prediction = Prediction(stock, rng_key, args, kwargs, fitter.budget, folder)
            if _runs_as_it_is(prediction):
                return stock(rng_key, *args, **kwargs)
            if run:
                folders.check_room(run, total_of(prediction.results))
            plan, batch, fn = _in_batches(prediction, fitter)
            if not compat.is_tracing():
                forwards.validate(fitter, lambda: _first_draws(prediction))
        fitter.log(plan)
        return _predict(prediction, batch, wrapping.jitted(batch.problem.program, fn), run)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """Returns the plan for a call with these arguments, and no key. Nothing is run."""
        fitter, stock = self.jaxmem_fitter, subjects.stock_twin(self)
        with numpyro_compat.taking_turns, planning_for(fitter.device):
            given = args, kwargs, fitter.budget, self.jaxmem_folder
            prediction = Prediction(stock, jax.random.key(0), *given)
            if not _runs_as_it_is(prediction):
                return _in_batches(prediction, fitter)[0]
            plan = solve(prediction.as_it_is().changing(remedies=())).plan
        return dataclasses.replace(plan, subject=_SUBJECT)


def _runs_as_it_is(prediction: Prediction) -> bool:
    if prediction.folder:
        return False
    problem = prediction.as_it_is()
    return problem.fits(problem.unchanged) and problem.fits_unchanged(confirm=None)


def _in_batches(prediction: Prediction, fitter: Fitter) -> tuple[Plan, Batch, FlatFunction]:
    batch, as_it_is = prediction.in_batches(confirm=None), prediction.as_it_is()
    try:
        plan, rewrite, *_ = solve(fitter.set_for(batch.problem).changing(saves_anyway=False))
    except BudgetError as error:
        advice = [each.message for each in predictive_report.about_results(prediction)]
        message = "\n".join([str(error), *advice])
        raise BudgetError(message, error.budget_bytes, error.smallest_bytes) from None
    plan = dataclasses.replace(
        plan,
        plain_peak_bytes=as_it_is.whole_peak(as_it_is.unchanged),
        changes=(predictive_report.describe_batches(prediction, batch), *plan.changes),
        subject=_SUBJECT,
    )
    return plan, batch, rewrite.fn


def _first_draws(prediction: Prediction) -> Any:
    """Makes the first two draws, which is enough for NumPyro to run its argument checks."""
    stock, size = prediction.predictive, min(prediction.count, 2)
    samples = jax.tree.map(
        lambda x: _rows(x, 0, size, len(prediction.batch_shape)), stock.posterior_samples
    )
    twin = numpyro_compat.with_samples(stock, samples, (prediction.count,))
    with numpyro_compat.predicting_only(0, size):
        return twin(prediction.rng_key, *prediction.args, **prediction.kwargs)


def _predict(prediction: Prediction, batch: Batch, run: FlatFunction, folder: Path | None) -> Any:
    program, shape, size = batch.problem.program, prediction.batch_shape, batch.size
    samples = jax.tree.leaves(prediction.predictive.posterior_samples)
    # The last batch overlaps the one before it, so that all have one size and share one program.
    starts = np.minimum(
        np.arange(0, prediction.count, size), prediction.count - size, dtype="int32"
    )

    def draw(start: Any) -> Arrays:
        rows = [_rows(x, start, size, len(shape)) for x in samples]
        return run(prediction.rng_key, start, *rows, *program.captured)

    def empty(library: Any) -> Arrays:
        return [library.zeros((*shape, *x.shape[1:]), x.dtype) for x in program.output_avals]

    if folder:
        return storing.to_folder(folder, program, shape, starts, draw)
    if compat.is_tracing():
        results, _ = lax.scan(
            lambda results, start: (_put(results, draw(start), start), None), empty(jnp), starts
        )
    elif prediction.keeps_results_on_host:
        results = empty(np)
        for start in starts:
            for whole, part in zip(results, draw(start), strict=True):
                whole.reshape(prediction.count, *part.shape[1:])[start : start + size] = part
    else:
        results = empty(jnp)
        for start in starts:
            # Wait for each batch, since every batch queued on the device would hold its arrays.
            results = jax.block_until_ready(_put_in_place(results, draw(start), start))
    return program.outputs.fill(results)


def _rows(samples: Any, start: Any, size: int, batch_ndims: int) -> Any:
    """Returns `size` posterior samples from the index `start`, with one batch axis.

    A NumPy array gives a view where it can, so that samples that the model ignores are never read.
    """
    if not isinstance(samples, np.ndarray) or isinstance(start, jax.core.Tracer):
        return _rows_on_device(samples, start, size, batch_ndims)
    if batch_ndims > 1:
        return samples[np.unravel_index(start + np.arange(size), samples.shape[:batch_ndims])]
    return samples[start : start + size] if batch_ndims else samples[None]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _rows_on_device(samples: Array, start: Array, size: int, batch_ndims: int) -> Array:
    return lax.dynamic_slice_in_dim(lax.collapse(samples[None], 0, batch_ndims + 1), start, size)


def _put(results: Arrays, batch: Arrays, start: Any) -> Arrays:
    def put(whole: Array, part: Array) -> Array:
        flat = lax.collapse(whole[None], 0, whole.ndim - part.ndim + 2)
        return lax.dynamic_update_slice_in_dim(flat, part, start, 0).reshape(whole.shape)

    return [*map(put, results, batch)]


_put_in_place = jax.jit(_put, donate_argnums=0)
