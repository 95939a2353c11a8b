"""Find the line that keeps the rows of a batch from being taken a few at a time."""

import enum
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxmem._src import compat
from jaxmem._src.calls import reading
from jaxmem._src.calls.tracing import Program
from jaxmem._src.compat import Equation, Indices, Jaxpr, Var
from jaxmem._src.jaxprs import avals, primitives, splits, walk
from jaxmem._src.jaxprs.inlining import inlined
from jaxmem._src.rewrites.tile import bodies
from jaxmem._src.rewrites.tile.calls import Splitter

_STENCILS = primitives.names("slice split concatenate pad conv_general_dilated fft")


class Cause(enum.Enum):
    WORKS_ACROSS_ROWS = enum.auto()
    REDUCES_ROWS = enum.auto()  # and the rows then need the result, as under batch norm
    CUSTOM_RULE = enum.auto()
    RANDOM_DRAW = enum.auto()
    UNKNOWN_PRIMITIVE = enum.auto()


class Coupling(NamedTuple):
    """Why, and at which equation, the rows of a batch depend on each other.

    `inputs` lists the program's inputs whose leading axis is the batch.
    """

    rows: int
    inputs: list[int]
    cause: Cause
    at: walk.Located


def find(program: Program, parameters: Indices, large_bytes: int) -> Coupling | None:
    """Returns what couples the rows of the program's batch, or None if nothing is found.

    We take for the batch the leading axis of the inputs that runs through the most bytes of arrays,
    and prefer data to parameters. An axis that runs through fewer than `large_bytes` is ignored.
    """
    jaxpr = inlined(program.jaxpr, program.user)
    batches: dict[int, list[int]] = {}
    for index, var in enumerate(jaxpr.invars):
        if (shape := getattr(var.aval, "shape", ())) and shape[0] > 1:
            batches.setdefault(shape[0], []).append(index)
    found = []
    for rows, alike in batches.items():
        inputs, follower = [i for i in alike if i not in parameters] or alike, _Follower(rows)
        causes = [*follower.follow(jaxpr, {jaxpr.invars[i]: 0 for i in inputs}, None)]
        if any(at.eqn.primitive.name in _STENCILS and _is_in_a_loop(at) for _, at in causes):
            causes = []  # these are the points of a grid, whatever else works across them
        causes = [each for each in causes if _is_a_reason(*each, inputs, parameters, program)]
        # Tiles can often wait for a reduction, so any other cause is the likelier one.
        causes.sort(key=lambda cause: (cause[0] is Cause.REDUCES_ROWS, -_largest_array(cause[1])))
        is_data = inputs[0] not in parameters
        coupling = Coupling(rows, inputs, *causes[0]) if causes else None
        if follower.nbytes >= large_bytes:
            found.append(((is_data, follower.nbytes), coupling))
    return max(found, key=lambda each: each[0])[1] if found else None


def _is_a_reason(
    cause: Cause, at: walk.Located, inputs: list[int], parameters: Indices, program: Program
) -> bool:
    """Whether it keeps a batch whole. The points of a grid that a loop steps are no batch.

    Tiles pass a segment sum and a table of pairs. They also pass the sum of an inner gradient, with
    one loop before it and one after.
    """
    name, gradients = at.eqn.primitive.name, reading.holds_backward_pass(program)
    results = {aval.shape for aval in program.output_avals if gradients}
    is_grid = _is_in_a_loop(at) and all(
        i in parameters or program.input_avals[i].shape in results for i in inputs
    )
    names = (eqn.source_info.name_stack for eqn in at.outwards())
    is_gradient = cause is Cause.REDUCES_ROWS and any(map(compat.is_transposed, names))
    return not (is_grid or is_gradient or name in primitives.ELEMENTWISE | {"scatter-add"})


def _is_in_a_loop(at: walk.Located) -> bool:
    return any(map(primitives.is_loop, at.outwards()))


def _largest_array(at: walk.Located) -> int:
    return max(avals.nbytes(atom.aval) for atom in (*at.eqn.invars, *at.eqn.outvars))


class _Follower:
    """Follows the batch axis forwards. `nbytes` adds up what the equations on its way make."""

    def __init__(self, rows: int) -> None:
        self.nbytes, self._rows, self._splitter = 0, rows, Splitter(cuts_sharded=True)

    def follow(
        self, jaxpr: Jaxpr, given: Mapping[Var, int], parent: walk.Located | None
    ) -> Iterator[tuple[Cause, walk.Located]]:
        axes, reductions = dict(given), dict[Var, walk.Located]()
        for eqn in map(self._splitter.opened, jaxpr.eqns):
            here, operands = walk.Located(eqn, parent), walk.variables(eqn.invars)
            cut = {i: axes[x] for i, x in enumerate(eqn.invars) if x in operands and x in axes}
            reduction = next((reductions[var] for var in operands if var in reductions), None)
            known = self._splitter.splits(eqn)
            split = next((s for s in known if cut.items() <= {*enumerate(s.operands)}), None)
            if not cut:
                reductions |= dict.fromkeys(eqn.outvars if reduction else (), reduction)  # type: ignore[arg-type]
                if eqn.primitive.name == "random_bits" and not known and self._by_length(eqn):
                    yield Cause.RANDOM_DRAW, here
                continue
            if reduction:
                yield Cause.REDUCES_ROWS, reduction
            if split is None:
                yield self._why_whole(here, cut)
            results = dict(zip(eqn.outvars, split.axes, strict=True)) if split else {}
            reductions |= {var: here for var, axis in results.items() if axis == splits.SUMMED}
            made = {var: d for var, d in results.items() if d is not None and d >= 0}
            axes |= made if split else self._by_length(eqn)
            if any(var in axes for var in eqn.outvars):
                within = (var for found in walk.equations_of(eqn) for var in found.eqn.outvars)
                self.nbytes += sum(avals.nbytes(var.aval) for var in within)
        if parent:  # a reduction that a body returns may reach the rows by a loop's test or carry
            outputs = walk.variables(jaxpr.outvars)
            yield from ((Cause.REDUCES_ROWS, reductions[v]) for v in outputs if v in reductions)

    def _by_length(self, eqn: Equation) -> dict[Var, int]:
        shapes = {var: getattr(var.aval, "shape", ()) for var in eqn.outvars}
        return {var: each.index(self._rows) for var, each in shapes.items() if self._rows in each}

    def _why_whole(self, at: walk.Located, cut: Mapping[int, int]) -> tuple[Cause, walk.Located]:
        if (wiring := bodies.wiring_of(at.eqn)) is None:
            is_known = splits.is_known(at.eqn)
            return Cause.WORKS_ACROSS_ROWS if is_known else Cause.UNKNOWN_PRIMITIVE, at
        # A carry can start as a constant, and get its rows in the first step.
        carried = self._by_length(at.eqn).items()
        slots = {wiring.results[at.eqn.outvars.index(var)]: d for var, d in carried} | dict(cut)
        causes: list[tuple[Cause, walk.Located]] = []
        for jaxpr, inputs, _ in wiring.bodies:
            inside = (port.inside(slots.get(port.slot)) for port in inputs)
            pairs = zip(jaxpr.invars, inside, strict=True)
            causes += self.follow(jaxpr, {v: d for v, d in pairs if d is not None and d >= 0}, at)
        is_custom = at.eqn.primitive.name in primitives.CUSTOM_CALLS
        return next(iter(causes), (Cause.CUSTOM_RULE if is_custom else Cause.WORKS_ACROSS_ROWS, at))
