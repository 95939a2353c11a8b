"""Write a Predictive's results to a folder of draws, a batch at a time."""

import math
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmem._src.calls.tracing import Program
from jaxmem._src.compat import Arrays
from jaxmem._src.errors import JaxmemError
from jaxmem._src.numpyro.draws import folder as folders

_FIELD = "z"
_SECONDS_BETWEEN_COMMITS = 0.5  # each waits for the disk


def to_folder(
    run: Path,
    program: Program,
    shape: tuple[int, ...],
    starts: Iterable[Any],
    draw: Callable[[Any], Arrays],
) -> Any:
    """Returns the results, memory-mapped. The last axis of `shape` is stored as that of the draws.

    Args:
      program: makes one batch. `draw` runs it, given the index of the batch's first draw.
    """
    chains, planned = math.prod(shape[:-1]), math.prod(shape[-1:])
    types = [
        jax.ShapeDtypeStruct((chains, planned, *x.shape[1:]), x.dtype) for x in program.output_avals
    ]
    if not types:
        return program.outputs.fill([])
    # The files are in the order of the sites' names, and the results in the model's.
    order = jax.tree.leaves(program.outputs.fill([*range(len(types))]))
    finished, committed = 0, time.monotonic()
    try:
        writer = folders.Writer(run, {_FIELD: program.outputs.fill(types)}, _FIELD)
        for start in starts:
            batch = draw(start)
            writer.write(0, int(start), [np.asarray(batch[k]) for k in order])
            done = max(int(start) + len(batch[0]) - (chains - 1) * planned, 0)  # of the last chain
            if done == planned or time.monotonic() - committed > _SECONDS_BETWEEN_COMMITS:
                writer.commit(done)
                finished, committed = done, time.monotonic()
    except OSError as error:
        kept = folders.describe_unfinished(finished, planned, run)
        raise JaxmemError(f"The draws cannot be written: {error.strerror}. {kept}") from error
    stored = dict(zip(order, writer.arrays(), strict=True))
    return program.outputs.fill(
        [stored[k].reshape(shape + x.shape[2:]) for k, x in enumerate(types)]
    )
