"""A Predictive that gives the same draws, a batch at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmem._src import compat
from jaxmem._src.calls import wrapping
from jaxmem._src.compat import Array, Arrays
from jaxmem._src.cost import heap
from jaxmem._src.cost.device import planning_for
from jaxmem._src.errors import BudgetError, UsageError
from jaxmem._src.numpyro import compat as numpyro_compat
from jaxmem._src.numpyro import forwards, subjects
from jaxmem._src.numpyro.fitter import Fitter
from jaxmem._src.numpyro.prediction import report as predictive_report
from jaxmem._src.numpyro.prediction.batches import Batch, Prediction
from jaxmem._src.numpyro.subjects import ShrunkMixin
from jaxmem._src.planning.plan import solve


class ShrunkPredictive(ShrunkMixin):
    jaxmem_fitter: Fitter

    @numpyro_compat.raising_as_stock()
    def __call__(self, rng_key: Array, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(rng_key, jax.Array | np.ndarray):
            raise UsageError(f"A Predictive takes a key first, not a {type(rng_key).__name__}.")
        heap.give_back()
        fitter, stock = self.jaxmem_fitter, subjects.stock_twin(self)
        with numpyro_compat.taking_turns, planning_for(fitter.device):
            prediction = Prediction(stock, rng_key, args, kwargs, fitter.budget)
            as_it_is = prediction.as_it_is()
            if as_it_is.fits(as_it_is.unchanged) and as_it_is.fits_unchanged(confirm=None):
                return stock(rng_key, *args, **kwargs)
            batch = prediction.in_batches(confirm=None)
            try:
                plan, rewrite, *_ = solve(
                    fitter.set_for(batch.problem).changing(saves_anyway=False)
                )
            except BudgetError as error:
                advice = [each.message for each in predictive_report.about_results(prediction)]
                message = "\n".join([str(error), *advice])
                raise BudgetError(message, error.budget_bytes, error.smallest_bytes) from None
            if not compat.is_tracing():
                forwards.validate(fitter, lambda: _first_draws(prediction))
        plain = as_it_is.whole_peak(as_it_is.unchanged)
        fitter.log(
            dataclasses.replace(plan, plain_peak_bytes=plain),
            predictive_report.describe_batches(prediction, batch),
        )
        return _predict(prediction, batch, wrapping.jitted(batch.problem.program, rewrite.fn))


def _first_draws(prediction: Prediction) -> Any:
    """Makes the first two draws, which is enough for NumPyro to run its argument checks."""
    stock, size = prediction.predictive, min(prediction.count, 2)
    samples = jax.tree.map(
        lambda x: _rows(x, 0, size, len(prediction.batch_shape)), stock.posterior_samples
    )
    twin = numpyro_compat.with_samples(stock, samples, (prediction.count,))
    with numpyro_compat.predicting_only(0, size):
        return twin(prediction.rng_key, *prediction.args, **prediction.kwargs)


def _predict(prediction: Prediction, batch: Batch, run: Callable[..., Arrays]) -> Any:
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
