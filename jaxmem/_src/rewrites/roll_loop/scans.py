"""One stretch that repeats, as a scan."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmem._src import compat
from jaxmem._src.autodiff.hoisting import keeping_rules
from jaxmem._src.autodiff.precision import shared_by_steps
from jaxmem._src.compat import Array, Atom, Equation, Jaxpr, Literal, PyTree, Var
from jaxmem._src.jaxprs import avals, primitives
from jaxmem._src.jaxprs.evaluate import (
    bind,
    context_of,
    evaluate,
    group_equation,
    retrace,
    value_of,
)
from jaxmem._src.jaxprs.hashing import constant_key
from jaxmem._src.jaxprs.walk import variables
from jaxmem._src.rewrites.roll_loop import rows
from jaxmem._src.rewrites.roll_loop.repeats import Earlier, Outside, Repeat
from jaxmem._src.rewrites.roll_loop.rows import Row
from jaxmem._src.rewrites.roll_loop.zeros import Flow

_Result = tuple[int, int]  # the position of an equation in the body, and which of its results
_Named = dict[Any, Array]  # by a key that says which operands or results each array stands for


def _identity(atom: Atom) -> Hashable:
    return constant_key(atom.val) if isinstance(atom, Literal) else atom


@dataclasses.dataclass
class Scan:
    """Makes a scan of one `Repeat`.

    Values that later passes read become its carries, and inputs that differ by pass become its
    `xs`.
    """

    repeat: Repeat
    eqns: Sequence[Equation]
    last_read: dict[Var, int]
    flow: Flow
    roll: Callable[[Flow], Jaxpr]  # for the loops within its body

    def __post_init__(self) -> None:
        self.body = self._pass(0)
        # The scan takes this equation's traceback. Loops are told apart by their tracebacks, so we
        # pick an equation that is not a loop itself.
        plain = (eqn for eqn in reversed(self.body) if not primitives.is_loop(eqn))
        self.example = next(plain, self.body[0])

    def _pass(self, number: int) -> Sequence[Equation]:
        first = self.repeat.start + number * self.repeat.period
        return self.eqns[first : first + self.repeat.period]

    def _column(self, position: int) -> Sequence[Equation]:
        return self.eqns[self.repeat.start + position : self.repeat.end : self.repeat.period]

    def as_equation(self) -> Equation:
        """Returns one equation that replaces all the passes.

        Its inputs are what the passes read from outside, and its outputs are what later code reads.
        """
        wires = (wire for each in self.repeat.operands for wire in each)
        atoms = (a for w in wires for a in (w.atoms if isinstance(w, Outside) else w.firsts))
        inputs = [*dict.fromkeys(variables(atoms))]
        lasts, stacks = self._outputs()
        outputs = [self._pass(self.repeat.passes - 1)[p].outvars[k] for p, k in lasts]
        outputs += [eqn.outvars[k] for p, k in stacks for eqn in self._column(p)]

        def run(*args: Array) -> list[Array | Row]:
            values = dict(zip(inputs, args, strict=True))
            return self._run(functools.partial(value_of, values), lasts, stacks)

        return group_equation(run, inputs, outputs, self.example)

    def _run(
        self, read: Callable[[Atom], Array], lasts: list[_Result], stacks: list[_Result]
    ) -> list[Array | Row]:
        passes, body = self.repeat.passes, self.body
        init, xs, sliced = self._inputs(read)
        for p, k in lasts:
            if not any(key[:2] == (p, k) and len(key) == 3 for key in init):
                init[p, k, None] = compat.zeros_like_aval(body[p].outvars[k].aval)
        carries, names = [*init], [*xs]
        wires = (wire for each in self.repeat.operands for wire in each)
        atoms = (w.atoms[0] for w in wires if isinstance(w, Outside) and not _rows_key(w))
        shared = {_identity(atom): atom for atom in atoms}
        constants = {key: a.val for key, a in shared.items() if isinstance(a, Literal)}
        consts = {key: rows.array(read(a)) for key, a in shared.items() if key not in constants}

        def step(*args: Array) -> list[Array]:
            given, groups = iter(args), (carries, names, consts)
            carry, row, same = (dict(zip(keys, given, strict=False)) for keys in groups)
            made = self._step(carry, row, sliced, constants | same)
            # A value from several passes back moves up a queue of carries.
            following = [made[k[:2]] if len(k) == 3 else carry[*k[:2], *k[3:]] for k in carries]
            return [*following, *(made[source] for source in stacks)]

        types = [body[p].outvars[k].aval for p, k, *_ in carries]
        types += map(avals.of_row, xs.values())
        types += avals.of([*consts.values()])
        kept = [body[p].outvars[k] for p, k, *_ in (*carries, *stacks)]
        origins: list[Any] = [*kept[: len(carries)], *map(self._origin, names), *consts]
        marks = self.flow.sources(origins), self.flow.sinks(kept)
        inner = self.roll(Flow(self.flow.dependence, retrace(step, types), *marks))
        for_steps = shared_by_steps([*consts.values()])

        def scanned(carry: list[Array], row: list[Array]) -> PyTree:
            results = evaluate(inner, *carry, *row, *for_steps())
            return results[: len(carry)], results[len(carry) :]

        final, ys = lax.scan(keeping_rules(scanned), [*init.values()], [*xs.values()], passes)
        newest = {key[:2]: x for key, x in zip(carries, final, strict=True) if len(key) == 3}
        stacked = (Row(stack, t) for stack in ys for t in range(passes))
        return [*(newest[result] for result in lasts), *stacked]

    def _origin(self, name: Any) -> Any:
        """Returns a variable that the `xs` entry `name` stands for, or None if it is constants."""
        if isinstance(name, int):
            return self.body[name].outvars[0]
        return next((key for key in name if isinstance(key, Var)), None)

    def _inputs(self, read: Callable[[Atom], Array]) -> tuple[_Named, _Named, set[int]]:
        """Returns the first carries, the `xs`, and the positions of the slices that became `xs`."""
        init, sliced = {}, set()
        xs: dict[Hashable, Any] = {}
        for position, wires in enumerate(self.repeat.operands):
            eqn, starts = self.body[position], self._starts(position)
            if starts is not None and (blocks := self._blocks(position, starts, read)) is not None:
                xs[position] = blocks
                sliced.add(position)
                continue
            if eqn.primitive.name == "slice" and starts is not None:
                xs[position] = starts
            for wire, atom in zip(wires, eqn.invars, strict=True):
                if isinstance(wire, Earlier):
                    for first in range(wire.lag):
                        init[_carry_key(wire, first)] = rows.array(read(wire.firsts[first]))
                elif (key := _rows_key(wire)) is not None and key not in xs:
                    xs[key] = rows.stacked([*map(read, wire.atoms)], atom.aval.dtype)
        return init, xs, sliced

    def _starts(self, position: int) -> Any:
        """Returns where the slice at `position` starts in each pass, if known and varying."""
        column = self._column(position)
        if column[0].primitive.name == "slice":
            starts = [eqn.params["start_indices"] for eqn in column]
        elif column[0].primitive.name == "dynamic_slice":
            indices: list[list[Any]] = [eqn.invars[1:] for eqn in column]
            if not all(isinstance(atom, Literal) for each in indices for atom in each):
                return None
            starts = [tuple(int(atom.val) for atom in each) for each in indices]
        else:
            return None
        return np.array(starts, np.int32) if len(set(starts)) > 1 else None

    def _blocks(self, position: int, starts: Any, read: Callable[[Any], Any]) -> Any:
        """Returns the slices of all the passes as one array, if they are adjacent, as `x[t]` are.

        Otherwise it returns None. With a slice in each pass, the gradient takes quadratic time.
        """
        eqn, wire = self.body[position], self.repeat.operands[position][0]
        if not isinstance(wire, Outside) or _rows_key(wire) is not None:
            return None
        steps, shape = np.unique(np.diff(starts, axis=0), axis=0), eqn.outvars[0].aval.shape
        axis = int(np.argmax(np.abs(steps[0])))
        is_regular = len(steps) == 1 and np.abs(steps).sum() == abs(steps[0, axis]) == shape[axis]
        low, high = starts.min(axis=0), starts.max(axis=0) + shape
        if not is_regular or (low < 0).any() or (high > eqn.invars[0].aval.shape).any():
            return None
        block = lax.slice(rows.array(read(wire.atoms[0])), low.tolist(), high.tolist())
        block = jnp.moveaxis(block.reshape(*shape[:axis], len(starts), *shape[axis:]), axis, 0)
        return block if steps[0, axis] > 0 else lax.rev(block, [0])

    def _outputs(self) -> tuple[list[_Result], list[_Result]]:
        """Returns the body's results that are read after the loop, in two lists.

        The first has those read only from the last pass, and the second those that must be stacked.
        """
        lasts: list[_Result] = []
        stacks: list[_Result] = []
        for position, eqn in enumerate(self.body):
            for k in range(len(eqn.outvars)):
                column = (each.outvars[k] for each in self._column(position))
                is_read = [self.last_read.get(var, 0) >= self.repeat.end for var in column]
                if any(is_read):
                    (stacks if any(is_read[:-1]) else lasts).append((position, k))
        return lasts, stacks

    def _step(self, carry: _Named, row: _Named, sliced: set[int], shared: _Named) -> _Named:
        made: _Named = {}

        def operand(wire: Earlier | Outside) -> Any:
            if isinstance(wire, Earlier):
                return carry[_carry_key(wire, 0)] if wire.lag else made[wire[:2]]
            key = _rows_key(wire)
            return shared[_identity(wire.atoms[0])] if key is None else row[key]

        for position, eqn in enumerate(self.body):
            wires = self.repeat.operands[position]
            with context_of(eqn):
                if position in sliced:
                    results = [row[position]]
                elif position in row:
                    sizes = eqn.outvars[0].aval.shape
                    results = [lax.dynamic_slice(operand(wires[0]), [*row[position]], sizes)]
                else:
                    results = bind(eqn, *map(operand, wires))
            made |= {(position, k): result for k, result in enumerate(results)}
        return made


def _carry_key(wire: Earlier, first: int) -> tuple[Any, ...]:
    return wire.position, wire.result, *map(_identity, wire.firsts[first:])


def _rows_key(wire: Outside) -> Hashable:
    """Returns a key for an operand's values in all the passes, or None if they are the same."""
    key = tuple(map(_identity, wire.atoms))
    return key if len(set(key)) > 1 else None
