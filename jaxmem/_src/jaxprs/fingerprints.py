"""A digest of all that XLA's figures for a jaxpr depend on. It is the same in every process."""

import hashlib
import re
from typing import Any

import numpy as np

from jaxmem._src import compat
from jaxmem._src.compat import Jaxpr
from jaxmem._src.jaxprs import avals, meshes, walk
from jaxmem._src.sizes import MIB

_ADDRESS = re.compile(r"0x[0-9a-f]+")


def portable(jaxpr: Jaxpr, *more: Any) -> str:
    """Digests a jaxpr, any further plain values, and JAX's version and settings.

    Of a custom rule it covers only the name.
    """
    described = *more, meshes.meshes_in(jaxpr), compat.settings_text()
    text = "\n".join([compat.full_text(jaxpr), *map(repr, described)])
    digest = hashlib.sha256(_ADDRESS.sub("", text).encode())
    # XLA may fold constants, and so drop a branch. It does not see those passed as arguments.
    for array in {id(x): x for x in walk.constants(jaxpr)}.values():
        is_at_hand = isinstance(array, compat.HOST_VALUES) or avals.is_at_hand(array)
        if is_at_hand and (np.size(array) <= MIB or not compat.xla_counts_constants()):
            digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()
