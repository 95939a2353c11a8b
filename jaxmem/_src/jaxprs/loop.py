"""A `scan` or a `while` equation, taken apart."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from jax import lax

from jaxmem._src import compat
from jaxmem._src.compat import Array, Arrays, Equation, FlatFunction, Jaxpr, PyTree
from jaxmem._src.jaxprs import avals

T = TypeVar("T")
ScanBody = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]


@dataclasses.dataclass(frozen=True)
class Loop:
    """The parts of a loop. Its operands are constants, carries and `xs`, in that order.

    Its results are the carries and then the `ys`.

    Attributes:
      test: the condition of a `while`, which takes the first `test_consts` constants.
      length: the number of steps of a `scan`. None for a `while`.
    """

    body: Jaxpr
    consts: int
    carries: int
    length: int | None = None
    reverse: bool = False
    unroll: int = 1
    test: Jaxpr | None = None
    test_consts: int = 0

    @classmethod
    def of(cls, eqn: Equation) -> "Loop":
        params = eqn.params
        if eqn.primitive.name == "scan":
            layout = compat.scan_layout(eqn)
            return cls(
                params["jaxpr"], *layout, params["length"], params["reverse"], params["unroll"]
            )
        consts = params["cond_nconsts"] + params["body_nconsts"]
        test = {"test": params["cond_jaxpr"], "test_consts": params["cond_nconsts"]}
        return cls(params["body_jaxpr"], consts, len(eqn.outvars), **test)

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        carries, rows = self.consts, self.consts + self.carries
        return [*operands[:carries]], [*operands[carries:rows]], [*operands[rows:]]

    @property
    def carry_bytes(self) -> int:
        return sum(avals.nbytes(atom.aval) for atom in self.body.outvars[: self.carries])

    def stepping(self, body: FlatFunction, consts: Arrays) -> ScanBody:
        """Returns `body`, which has the signature of this loop's, as a function for `lax.scan`."""

        def step(carry: Arrays, row: Arrays) -> tuple[Arrays, Arrays]:
            results = [*body(*consts, *carry, *row)]
            return results[: self.carries], results[self.carries :]

        return step

    def scan(self, step: ScanBody, length: int | None, init: PyTree, xs: PyTree) -> PyTree:
        """Runs `length` steps, in this scan's direction and unrolled as it is."""
        return lax.scan(step, init, xs, length, self.reverse, self.unroll)

    def reaching(self, results: Sequence[int]) -> set[int]:
        """Returns the indices of the operands that these results depend on, over all the steps."""
        wanted = set(results)
        while True:
            used = {self.test_consts + i for i in compat.inputs_used_for(self.body, wanted)}
            carried = {k for k in range(self.carries) if self.consts + k in used}
            if carried <= wanted:
                return used | {self.consts + k for k in wanted if k < self.carries}
            wanted |= carried

    def empty_outputs(self) -> list[Array]:
        """A scan's `ys`, filled with zeros."""
        rows = (compat.zeros_like_aval(atom.aval) for atom in self.body.outvars[self.carries :])
        return [lax.broadcast(row, (self.length or 0,)) for row in rows]

    def row_at(self, step: Array) -> Array:
        """The index into `xs` and `ys` of a step."""
        return self.length - 1 - step if self.length and self.reverse else step


def scan_in_blocks(
    step: Callable[[int, PyTree, Array | None, PyTree], tuple[PyTree, PyTree]],
    init: PyTree,
    length: int,
    size: int,
    reverse: bool,
    given: PyTree = (None, None),
) -> tuple[PyTree, list[PyTree]]:
    """Scans `step(size, state, index, own)` over whole blocks, and calls it for any steps left.

    Those have the index None. `given` and the outputs are pairs: what is stacked for the whole
    blocks, and what belongs to the steps left over.
    """
    (count, rest), state, outputs = divmod(length, size), init, [None, None]
    for is_rest in (True, False) if reverse else (False, True):
        if not is_rest:
            items = lax.iota(np.int32, count), given[0]
            state, outputs[0] = lax.scan(
                lambda state, item: step(size, state, *item), state, items, reverse=reverse
            )
        elif rest:
            state, outputs[1] = step(rest, state, None, given[1])
    return state, outputs
