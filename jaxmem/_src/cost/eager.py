"""What a gradient needs when JAX runs it one operation at a time, outside `jax.jit`.

Nothing is fused, merged or dropped, the residuals stay until the backward pass has ended, and
Python holds on to its variables.
"""

import functools
import itertools
from collections.abc import Hashable
from typing import NamedTuple

from jaxmem._src import compat
from jaxmem._src.compat import Aval, Equation, Jaxpr, Var
from jaxmem._src.cost.device import Device
from jaxmem._src.cost.estimate import estimate
from jaxmem._src.cost.graph import Node, Origin, Value
from jaxmem._src.cost.holders import Holder, Label, group
from jaxmem._src.cost.shares import Share
from jaxmem._src.jaxprs import walk
from jaxmem._src.jaxprs.avals import nbytes
from jaxmem._src.jaxprs.evaluate import jaxpr_of
from jaxmem._src.jaxprs.source import UserCode


class Eager(NamedTuple):
    inputs: int
    shares: list[Share]

    @property
    def peak_bytes(self) -> int:
        return self.inputs + sum(share.nbytes for share in self.shares)

    def holders(self, user: UserCode) -> list[Holder]:
        holders = [*group(self.shares, user), Holder(self.inputs, Label("the data"))]
        return sorted(holders, key=lambda holder: -holder.bytes)


def eagerly(gradient: Jaxpr, device: Device, holds_variables: bool = True) -> Eager:
    """Returns the memory at the peak of running `gradient` one operation at a time.

    With `holds_variables`, arrays stay for as long as Python's variables and the residuals would
    hold them. Without it, each array is freed after its last use, as in `eval_jaxpr`.
    """
    eqns = gradient.eqns
    ends = _lifetimes(gradient) if holds_variables else walk.last_reads(eqns, gradient.outvars)
    changes = [0] * (len(eqns) + 2)
    for now, eqn in enumerate(eqns):
        for var in eqn.outvars:
            changes[now] += nbytes(var.aval)
            changes[ends.get(var, now) + 1] -= nbytes(var.aval)
    known: dict[Hashable, int] = {}
    inner = [_temp_bytes(eqn, device, known) for eqn in eqns]
    totals = [held + own for held, own in zip(itertools.accumulate(changes), inner, strict=False)]
    moment = max(range(len(eqns)), key=totals.__getitem__, default=-1)

    shares = [
        _share(eqn, var.aval, nbytes(var.aval))
        for now, eqn in enumerate(eqns[: moment + 1])
        for var in eqn.outvars
        if ends.get(var, now) >= moment
    ]
    for eqn in eqns[moment:][:1]:
        shares += [_share(eqn, var.aval, inner[moment]) for var in eqn.outvars[:1]]
    inputs = sum(nbytes(var.aval) for var in (*gradient.invars, *gradient.constvars))
    return Eager(inputs, [share for share in shares if share.nbytes])


def _lifetimes(jaxpr: Jaxpr) -> dict[Var, int]:
    """Returns, for each variable, the index of the last equation during which it is held."""
    eqns = jaxpr.eqns
    backward = [bool(compat.is_backward(eqn.source_info.name_stack)) for eqn in eqns]
    turn = backward.index(True) if True in backward else len(eqns)
    made = {var: now for now, eqn in enumerate(eqns) for var in eqn.outvars}
    line = functools.cache(lambda now: compat.calling_line(eqns[now].source_info.traceback))
    ends: dict[Var, int] = {}
    for now, eqn in enumerate(eqns):
        for var in made.keys() & walk.variables(eqn.invars):
            end = now
            if made[var] < turn <= now:
                end = len(eqns)
            elif now < turn and line(made[var]) != line(now):  # a Python variable holds it
                end = turn - 1
            ends[var] = max(ends.get(var, 0), end)
    return ends | dict.fromkeys(walk.variables(jaxpr.outvars), len(eqns))


def _temp_bytes(eqn: Equation, device: Device, known: dict[Hashable, int]) -> int:
    if not (inner := walk.inner_jaxprs(eqn)):
        return 0
    if (key := tuple(map(id, inner))) not in known:
        known[key] = estimate(jaxpr_of(eqn), device).temp_bytes
    return known[key]


def _share(eqn: Equation, aval: Aval, size: int) -> Share:
    node = Node("eager", [], [], Origin(walk.Located(eqn, None), None))
    return Share(size, Value(aval, size, node))
