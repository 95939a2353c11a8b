"""A digest of all that XLA's figures for a jaxpr depend on. It is the same in every process."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.extend import core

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
    for array in _constants(jaxpr):
        digest.update(array.tobytes())
    return digest.hexdigest()


def _constants(jaxpr: Jaxpr) -> Iterator[np.ndarray]:
    """The arrays whose values XLA sees. It may fold them, and so drop a branch."""
    inner = (each for found in walk.equations(jaxpr) for each in walk.inner_jaxprs(found.eqn))
    nested = (const for each in inner for const in compat.consts_of(each))
    literals = (
        atom.val
        for found in walk.equations(jaxpr)
        for atom in found.eqn.invars
        if isinstance(atom, core.Literal)
    )
    for array in {id(x): x for x in (*compat.consts_of(jaxpr), *nested, *literals)}.values():
        is_at_hand = isinstance(array, compat.HOST_VALUES) or avals.is_at_hand(array)
        # Where JAX passes large constants as arguments, they need not be fetched.
        if is_at_hand and (np.size(array) <= MIB or not compat.xla_counts_constants()):
            yield np.asarray(array)
