"""Which of a notebook's variables hold large arrays."""

import collections
import itertools
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxmem._src.calls import objects
from jaxmem._src.cost.device import default_device
from jaxmem._src.reports.report import Report
from jaxmem._src.sizes import MIB, format_size

_MOST_NAMED = 6
_MOST_OBJECTS = 10_000  # for each variable, so that a long list of Python objects costs little
_SHARE_OF_BUDGET = 0.01
_HISTORY = re.compile(r"Out\[\d+\]|_{1,3}")


def describe(shell: Any, report: Report) -> str | None:
    """Returns a note on the variables that hold the most, or None if none holds much."""
    own = shell.user_ns_hidden
    named = {k: x for k, x in shell.user_ns.items() if k not in own or _HISTORY.fullmatch(k)}
    named |= {f"Out[{number}]": x for number, x in shell.user_ns.get("_oh", {}).items()}
    sizes, holders = dict[int, int](), collections.defaultdict(list)
    for name, value in named.items():
        for key, nbytes in dict(_arrays_in(value)).items():
            sizes[key] = nbytes
            holders[key].append(name)
    totals = collections.Counter[tuple[str, ...]]()  # an array is freed only when all its names are
    for key, names in holders.items():
        totals[tuple(sorted(names, key=lambda name: bool(_HISTORY.fullmatch(name))))] += sizes[key]
    least = max(MIB, _SHARE_OF_BUDGET * (report.budget_bytes or 0))
    if not (large := [each for each in totals.most_common(_MOST_NAMED) if each[1] >= least]):
        return None
    listed = "; ".join(f"{format_size(nbytes)} in {', '.join(names)}" for names, nbytes in large)
    in_history = any(_HISTORY.fullmatch(name) for names, _ in large for name in names)
    cure = "`del` frees a variable" + ", and `%reset -f out` the cells' results" * in_history
    return f"The notebook holds {listed}. {cure}."


def _arrays_in(value: Any) -> Iterator[tuple[int, int]]:
    """Yields the id and the bytes of each array that is in the device's memory."""
    for x, _, _ in itertools.islice(objects.reachable(value), _MOST_OBJECTS):
        if isinstance(x, np.ndarray) and default_device().shares_host_memory:
            owner = x.base if isinstance(x.base, np.ndarray) else x
            yield id(owner), owner.nbytes * owner.flags.owndata
        elif isinstance(x, jax.Array) and not (isinstance(x, jax.core.Tracer) or x.is_deleted()):
            yield id(x), x.nbytes
