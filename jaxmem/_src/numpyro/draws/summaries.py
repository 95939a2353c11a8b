"""NumPyro's summary of draws, a block of values at a time."""

import collections
import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxmem._src.numpyro import compat as numpyro_compat
from jaxmem._src.sizes import MIB

# NumPyro's summary of a site needs this many times the bytes of the site's draws. It sorts them,
# and takes their padded Fourier transform in double precision.
TIMES_THE_DRAWS = 17
_LARGEST_BLOCK = 32 * MIB  # a larger one is no faster


def in_blocks(budget: int) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which NumPyro summarises a large site a block of values at a time."""
    block_bytes = min(budget // 2, _LARGEST_BLOCK) // TIMES_THE_DRAWS

    def summary(
        original: Callable[..., Any], samples: Mapping[str, Any], *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        def of_site(name: str, draws: np.ndarray) -> dict[str, Any]:
            width = max(block_bytes // max(draws.itemsize * math.prod(draws.shape[:2]), 1), 1)
            if math.prod(draws.shape[2:]) <= width:
                return original({name: draws}, *args, **kwargs)
            columns = draws.reshape(*draws.shape[:2], -1)
            blocks = [
                original({name: np.array(columns[..., start : start + width])}, *args, **kwargs)
                for start in range(0, columns.shape[2], width)
            ]
            joined = collections.OrderedDict(
                (key, np.concatenate([each[name][key] for each in blocks]).reshape(draws.shape[2:]))
                for key in blocks[0][name]
            )
            return {name: joined}

        parts = (of_site(name, np.asarray(draws)) for name, draws in samples.items())
        return {name: figures for part in parts for name, figures in part.items()}

    return numpyro_compat.summarising.around(summary)
