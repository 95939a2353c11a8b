"""Find the stacks that can be made again a block at a time, and the scans that they connect.

The gradient of a gradient turns one loop into four scans. Each reads what earlier ones have
stacked, some of it after work on each row, such as adding two stacks of cotangents.
"""

import collections
import dataclasses
from collections.abc import Iterator

from jaxmem._src.compat import Equation, Jaxpr, Var
from jaxmem._src.jaxprs import avals, effects, walk
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.jaxprs.selections import compared_with_own_elements
from jaxmem._src.jaxprs.source import UserCode
from jaxmem._src.jaxprs.splits import Split, of_primitive
from jaxmem._src.rewrites import inside
from jaxmem._src.rewrites.tile.axes import SameAxes
from jaxmem._src.rewrites.tile.recipes import lengths


@dataclasses.dataclass
class Network:
    """Equations that make or read stacks of one length.

    Attributes:
      stacks: the arrays that need not be stored, each with the axis that counts the steps.
      members: each equation with its split along that axis, which is None for a scan.
    """

    stacks: dict[Var, int] = dataclasses.field(default_factory=dict)
    members: list[tuple[Equation, Split | None]] = dataclasses.field(default_factory=list)

    @property
    def scans(self) -> list[Equation]:
        return [eqn for eqn, split in self.members if split is None]

    @property
    def is_a_pair(self) -> bool:
        """Whether it is only a forward and a backward scan, which `checkpoint_loop` is for."""
        others = {eqn.primitive.name for eqn, split in self.members if split}
        return len(self.scans) <= 2 and others <= {"transpose", "broadcast_in_dim"}

    @property
    def hides_a_scan(self) -> bool:
        """Whether its step holds a scan whose passes `checkpoint_loop` would not pair.

        That is one in a branch or a `shard_map`, one that the step itself differentiates, as in
        meta-learning, or any if there is only one step.
        """
        outer = self.scans[0].params
        return any(
            outer["length"] == 1
            or walk.order_of(inner)
            or any(eqn.primitive.name in inside.RUN_ONCE for eqn in inner.outwards())
            for inner in walk.find(outer["jaxpr"], "scan")
        )

    def sizes(self) -> tuple[int, int, int]:
        """Returns the number of steps, and the bytes of all the carries and of all the rows."""
        length, scans = self.scans[0].params["length"], self.scans
        stacked = (var for eqn in scans for var in eqn.outvars if var in self.stacks)
        makers = (eqn for eqn in scans if self.stacks.keys() & {*eqn.outvars})
        carries = sum(Loop.of(eqn).carry_bytes for eqn in makers)
        return length, max(carries, 1), sum(avals.nbytes(var.aval) for var in stacked) // length


def networks(jaxpr: Jaxpr) -> list[Network]:
    """Returns the networks of straight-line code."""
    axes, splits = _along_the_steps(jaxpr)
    for var in *walk.variables(jaxpr.outvars), *compared_with_own_elements(jaxpr.eqns):
        axes.pop(var, None)
    members: list[tuple[Equation, Split | None]] = []
    for eqn in reversed(jaxpr.eqns):  # an array is stored if any reader needs it whole
        split, first_row = splits.get(id(eqn)), len(eqn.invars)
        if _is_plain_scan(eqn):
            first_row = (loop := Loop.of(eqn)).consts + loop.carries
            members.append((eqn, None))
        elif split and (split.merge or all(var in axes for var in eqn.outvars)):
            members.append((eqn, split))
            continue
        else:
            for var in eqn.outvars:
                axes.pop(var, None)
        for index, atom in enumerate(eqn.invars):
            if walk.is_variable(atom) and (index < first_row or axes.get(atom)):
                axes.pop(atom, None)

    same, found = SameAxes([], lambda eqn: ()), collections.defaultdict[object, Network](Network)
    own = [[v for v in walk.variables((*e.invars, *e.outvars)) if v in axes] for e, _ in members]
    for stacks in own:
        same.join(stacks)
    for member, stacks in reversed([*zip(members, own, strict=True)]):
        if stacks:
            (network := found[same.root(stacks[0])]).members.append(member)
            network.stacks |= {var: axes[var] for var in stacks}
    return [each for each in found.values() if len(each.scans) > 1]


def _along_the_steps(jaxpr: Jaxpr) -> tuple[dict[Var, int], dict[int, Split]]:
    """Follows the axis of the steps from each stack. Returns the axes, and the splits by id."""
    axes: dict[Var, int] = {}
    splits: dict[int, Split] = {}
    steps = {eqn.params["length"] for eqn in jaxpr.eqns if _is_plain_scan(eqn)}
    for eqn in jaxpr.eqns:
        if _is_plain_scan(eqn):
            axes |= dict.fromkeys(eqn.outvars[Loop.of(eqn).carries :], 0)
        elif split := next(_by_rows(eqn, axes, steps), None):
            splits[id(eqn)] = split
            axes |= {} if split.merge else dict(zip(eqn.outvars, split.results, strict=True))  # type: ignore[arg-type]
    return axes, splits


def _by_rows(eqn: Equation, axes: dict[Var, int], steps: set[int]) -> Iterator[Split]:
    cut = {i: axes[x] for i, x in enumerate(eqn.invars) if walk.is_variable(x) and x in axes}
    is_filler = eqn.primitive.name == "broadcast_in_dim" and not cut
    for split in of_primitive(eqn) if (cut or is_filler) and not eqn.effects else ():
        follows = (
            split.results == (0,) if is_filler else cut.items() <= {*enumerate(split.operands)}
        )
        is_sum = split.merge == "sum" and eqn.primitive.name in ("reduce_sum", "dot_general")
        sizes = {*lengths(eqn, split)}
        if follows and len(sizes) == 1 and sizes <= steps and (is_sum or None not in split.results):
            yield split


def _is_plain_scan(eqn: Equation) -> bool:
    if eqn.primitive.name != "scan":
        return False
    length, body = eqn.params["length"], eqn.params["jaxpr"]
    has_steps = length > 1 or (length == 1 and bool(walk.find(body, "scan")))
    return has_steps and not effects.describe_first(body, UserCode(), but_prints=True)
