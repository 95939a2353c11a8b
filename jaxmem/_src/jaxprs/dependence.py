"""Follow some inputs of a jaxpr forwards, through its calls, loops and branches.

Each variable gets a mark: an int with one bit for each kind of input that it depends on.
"""

import functools
import operator
from collections.abc import Collection, Iterator, Sequence

from jaxmem._src import compat
from jaxmem._src.compat import Atom, Equation, Jaxpr, Literal, Var
from jaxmem._src.jaxprs import avals, primitives, walk
from jaxmem._src.jaxprs.loop import Loop

Marks = tuple[int, ...]

_ALL = -1
_WITHOUT_SLOPE = ("stop_gradient", "round", "floor", "ceil", "sign")
_PASSED_THROUGH = ("optimization_barrier", "device_put", "jaxmem_tie", "jaxmem_checked")


def marks_at(indices: Collection[int], count: int) -> Marks:
    return tuple(int(i in indices) for i in range(count))


def perturbed_variables(jaxpr: Jaxpr, inputs: Collection[int]) -> set[Var]:
    """Returns the variables that may have a nonzero tangent if the inputs at these indices do."""
    marks = Dependence().variables(jaxpr, marks_at(inputs, len(jaxpr.invars)))
    return {var for var, mark in marks.items() if mark and avals.is_inexact(var.aval)}


class Dependence:
    """Works out the marks of a jaxpr's variables from the marks of its inputs.

    Where it cannot tell, as for a custom rule or a ref, it assumes that there is a dependence.

    Args:
      of_values: follow the values, as `vmap` does. The default is to follow the tangents, which
        do not pass through integers or `stop_gradient`.
    """

    def __init__(self, of_values: bool = False) -> None:
        self._of_values = of_values
        self._known: dict[tuple[int, Marks], tuple[Jaxpr, dict[Var, int]]] = {}

    def variables(self, jaxpr: Jaxpr, inputs: Marks) -> dict[Var, int]:
        """Returns each variable's mark. `inputs` may begin with marks for the jaxpr's constants."""
        if (id(jaxpr), inputs) not in self._known:
            marks = dict(zip([*jaxpr.constvars, *jaxpr.invars][::-1], inputs[::-1], strict=False))
            for eqn in jaxpr.eqns:
                results = self.results(eqn, read(marks, eqn.invars))
                marks.update(zip(eqn.outvars, results, strict=True))
            self._known[id(jaxpr), inputs] = jaxpr, marks
        return self._known[id(jaxpr), inputs][1]

    def outputs(self, jaxpr: Jaxpr, inputs: Marks) -> Marks:
        return read(self.variables(jaxpr, inputs), jaxpr.outvars)

    def results(self, eqn: Equation, operands: Marks) -> Marks:
        name = eqn.primitive.name
        if any(compat.is_ref(atom.aval) for atom in eqn.invars):  # anything may have been written
            results = (_ALL,) * len(eqn.outvars)
        elif name in _PASSED_THROUGH:
            results = operands
        elif name not in primitives.TRANSPARENT and not (self._of_values and _has_rule(name)):
            is_stopped = name in _WITHOUT_SLOPE and not self._of_values
            results = (0 if is_stopped else _union(operands),) * len(eqn.outvars)
        elif name in primitives.LOOPS:
            loop = Loop.of(eqn)
            settled = self._settled(loop, operands)
            stacked = self.outputs(loop.body, settled[loop.test_consts :])[loop.carries :]
            results = (*loop.split(settled)[1], *stacked)
        else:
            each = (self.outputs(*pair) for pair in self.inner(eqn, operands))
            index = operands[:1] if name == "cond" else ()  # it decides even a constant result
            results = tuple(_union([*marks, *index]) for marks in zip(*each, strict=True))
        if self._of_values:
            return results
        pairs = zip(results, eqn.outvars, strict=True)
        return tuple(mark * avals.is_inexact(var.aval) for mark, var in pairs)

    def reached_by(self, jaxpr: Jaxpr, outputs: Marks) -> dict[Var, int]:
        """Goes backwards: returns, for each variable, the marks of the outputs that it reaches."""
        marks: dict[Var, int] = {}

        def add(atoms: Sequence[Atom], more: Marks) -> None:
            for atom, mark in zip(atoms, more, strict=True):
                if not isinstance(atom, Literal):
                    marks[atom] = marks.get(atom, 0) | mark

        add(jaxpr.outvars, outputs)
        for eqn in reversed(jaxpr.eqns):
            add(eqn.invars, self.operands(eqn, read(marks, eqn.outvars)))
        return marks

    def operands(self, eqn: Equation, results: Marks) -> Marks:
        """For each operand, the marks of the results that depend on it."""
        if compat.has_side_effects(eqn) and not compat.only_prints(eqn):
            return (_ALL,) * len(eqn.invars)
        bits = tuple(1 << i for i in range(len(eqn.invars)))
        pairs = [*zip(self.results(eqn, bits), results, strict=True)]
        return tuple(_union([mark for needs, mark in pairs if needs & bit]) for bit in bits)

    def inner(self, eqn: Equation, operands: Marks) -> list[tuple[Jaxpr, Marks]]:
        """The jaxprs that an equation runs, with the marks of their inputs."""
        name, jaxprs = eqn.primitive.name, walk.inner_jaxprs(eqn)
        if name == "cond":
            return [(each, tuple(mark | operands[0] for mark in operands[1:])) for each in jaxprs]
        if name not in primitives.LOOPS:
            return [(each, operands) for each in jaxprs if len(each.invars) == len(operands)]
        loop = Loop.of(eqn)
        settled = self._settled(loop, operands)
        found = [(loop.body, settled[loop.test_consts :])]
        return found + ([(loop.test, _of_test(loop, settled))] if loop.test else [])

    def equations(self, jaxpr: Jaxpr, inputs: Marks) -> Iterator[tuple[Equation, Marks]]:
        """Every equation at any depth, with the marks of its operands."""
        pending, seen = [(jaxpr, inputs)], set()
        for jaxpr, inputs in pending:
            if (id(jaxpr), inputs) not in seen:
                seen.add((id(jaxpr), inputs))
                marks = self.variables(jaxpr, inputs)
                for eqn in jaxpr.eqns:
                    yield eqn, (operands := read(marks, eqn.invars))
                    pending += self.inner(eqn, operands)

    def _settled(self, loop: Loop, operands: Marks) -> Marks:
        """Returns the marks of a loop's operands, once those of its carries reach a fixed point."""
        while True:
            consts, carries, xs = loop.split(operands)
            after = self.outputs(loop.body, operands[loop.test_consts :])
            test = _union(self.outputs(loop.test, _of_test(loop, operands))) if loop.test else 0
            grown = [old | new | test for old, new in zip(carries, after, strict=False)]
            if grown == carries:
                return operands
            operands = (*consts, *grown, *xs)


def read(marks: dict[Var, int], atoms: Sequence[Atom]) -> Marks:
    return tuple(0 if isinstance(atom, Literal) else marks.get(atom, 0) for atom in atoms)


def _has_rule(name: str) -> bool:
    """Whether a primitive's values are those of its jaxpr, but its tangents need not be."""
    return name in primitives.CUSTOM_CALLS or name == primitives.OPAQUE_CALL


def _of_test(loop: Loop, operands: Marks) -> Marks:
    return (*operands[: loop.test_consts], *operands[loop.consts :])


def _union(marks: Sequence[int]) -> int:
    return functools.reduce(operator.or_, marks, 0)
