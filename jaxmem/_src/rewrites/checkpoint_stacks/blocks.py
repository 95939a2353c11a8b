"""Run a network's scans in blocks of steps. Each makes again the block of a stack that it reads."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxmem._src import compat
from jaxmem._src.autodiff.precision import widened
from jaxmem._src.compat import Array, Arrays, Equation, PyTree, Var
from jaxmem._src.jaxprs import effects
from jaxmem._src.jaxprs.evaluate import as_function, context_of
from jaxmem._src.jaxprs.loop import Loop, scan_in_blocks
from jaxmem._src.jaxprs.meshes import on_mesh_of
from jaxmem._src.jaxprs.splits import Axis, Split
from jaxmem._src.rewrites.checkpoint_loop.passes import read_rows
from jaxmem._src.rewrites.tile import pieces
from jaxmem._src.rewrites.tile.window import Window

# Takes a function that computes one block, and returns its results, having rewritten its code.
Refine = Callable[[Callable[[], PyTree]], PyTree]


class Stack(NamedTuple):
    """Stands for a result of `maker` that is not stored."""

    maker: "Rerun | ByRows"
    result: int


@dataclasses.dataclass(eq=False)
class Block:
    """Some steps, and what has been made of them so far.

    Attributes:
      index: its number among the whole blocks, or None for the steps that are left over.
      carries: those of the scans that run along with the reader, and so need no checkpoints.
      rows: in a block of one step, each stack that has been made and its row, by the stack's id,
        which holding the stack keeps unique. A later pass reads that very row, so it can be seen
        to take the same branches.
    """

    index: Array | None
    window: Window
    carries: "dict[Rerun, Arrays]"
    made: "dict[Rerun | ByRows, Arrays]" = dataclasses.field(default_factory=dict)
    rows: dict[int, tuple[Array, Array]] = dataclasses.field(default_factory=dict)

    def of(self, x: Any, axis: Axis = 0) -> Array:
        if not isinstance(x, Stack):
            return x if axis is None else self.window.of(x, axis)
        if x.maker not in self.made:
            self.made[x.maker] = x.maker.results(self)
        return self.made[x.maker][x.result]

    def scan(self, loop: Loop, consts: Arrays, carry: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
        step, rows = loop.stepping(as_function(loop.body), consts), [*map(self.of, xs)]
        if self.window.size > 1:
            return loop.scan(step, self.window.size, carry, rows)
        own = [self.rows[id(x)][1] if id(x) in self.rows else lax.squeeze(x, [0]) for x in rows]
        carry, ys = step(carry, own)
        stacks = [lax.expand_dims(y, [0]) for y in ys]
        self.rows |= {id(stack): (stack, y) for stack, y in zip(stacks, ys, strict=True)}
        return carry, stacks


@dataclasses.dataclass(eq=False)
class ByRows:
    """An equation that works on each row of its operands by itself."""

    eqn: Equation
    split: Split
    operands: Arrays

    def results(self, block: Block) -> Arrays:
        rows = [*map(block.of, self.operands, self.split.operands)]
        with context_of(self.eqn):
            return pieces.of_primitive(self.eqn, self.split, block.window, rows)


@dataclasses.dataclass(eq=False)
class Rerun:
    """A scan that has run, with its carry before each whole block and before the last steps."""

    eqn: Equation
    operands: Arrays
    checkpoints: PyTree

    @functools.cached_property
    def loop(self) -> Loop:
        loop = Loop.of(self.eqn)
        return dataclasses.replace(loop, body=effects.without_prints(loop.body))

    def results(self, block: Block) -> Arrays:
        (consts, _, xs), (whole, last) = self.loop.split(self.operands), self.checkpoints
        carry = block.carries.get(self)
        if carry is None:
            carry = last if block.index is None else read_rows(whole, block.index)
        with context_of(self.eqn):
            carry, ys = block.scan(self.loop, consts, carry, xs)
        if self in block.carries:
            block.carries[self] = carry
        return [*carry, *ys]


class InBlocks(NamedTuple):
    """Runs the members of one network, whose `stacks` it returns as `Stack`s."""

    stacks: Collection[Var]
    length: int
    size: int
    refine: Refine

    def run(self, eqn: Equation, split: Split | None, *args: Any) -> list[Any]:
        with context_of(eqn):
            if split is None:
                return self._scan(eqn, args)
            maker = ByRows(eqn, split, args)
            return (
                [self._sum(maker)]
                if split.merge
                else [Stack(maker, k) for k in range(len(eqn.outvars))]
            )

    def _scan(self, eqn: Equation, args: Arrays) -> list[Any]:
        loop = Loop.of(eqn)
        consts, init, xs = loop.split(args)
        pairs = enumerate(zip(eqn.outvars[loop.carries :], loop.empty_outputs(), strict=True))
        stored = {k: zeros for k, (var, zeros) in pairs if var not in self.stacks}

        def visit(block: Block, state: PyTree) -> PyTree:
            carry, rows = block.scan(loop, consts, state[0], xs)
            on_one_mesh = {
                k: (on_mesh_of(y, rows[k]), on_mesh_of(rows[k], y)) for k, y in state[1].items()
            }
            return carry, {k: block.window.put(*pair, 0) for k, pair in on_one_mesh.items()}

        (carry, stored), before = self._visit(visit, (init, stored), xs, loop.reverse)
        rerun = Rerun(eqn, args, [each and each[0] for each in before])
        ys = range(len(eqn.outvars) - loop.carries)
        return [*carry, *(stored.get(k, Stack(rerun, loop.carries + k)) for k in ys)]

    def _sum(self, maker: ByRows) -> Array:
        def visit(block: Block, state: PyTree) -> PyTree:
            return [], state[1] + widened(maker.results(block)[0])

        aval = maker.eqn.outvars[0].aval
        zero = -widened(compat.zeros_like_aval(aval))
        return self._visit(visit, ([], zero), maker.operands, False)[0][1].astype(aval.dtype)

    def _visit(
        self, visit: Callable[..., PyTree], init: PyTree, read: Arrays, reverse: bool
    ) -> PyTree:
        """Runs `state = visit(block, state)`. Returns the last state, and its earlier carries."""
        along = [each for each in dict.fromkeys(_reruns(read)) if each.loop.reverse == reverse]

        def step(size: int, state: PyTree, index: Array | None, _: None) -> PyTree:
            def run() -> PyTree:
                start = np.int32(self.length - size) if index is None else index * size
                carries = dict(zip(along, state[1], strict=True))
                block = Block(index, Window(start, size, self.length), carries)
                return visit(block, state[0]), [*block.carries.values()]

            new = jax.tree.map(
                lambda x, old: compat.as_weak_as(x, jax.typeof(old)), self.refine(run), state
            )
            return new, (state[0][0],)

        first = init, [each.loop.split(each.operands)[1] for each in along]
        state, before = scan_in_blocks(step, first, self.length, self.size, reverse)
        return state[0], before


def _reruns(values: Arrays) -> Iterator[Rerun]:
    pending = [x.maker for x in values if isinstance(x, Stack)]
    for maker in pending:
        makers = (x.maker for x in maker.operands if isinstance(x, Stack))
        pending += [each for each in makers if each not in pending]
    return (each for each in pending if isinstance(each, Rerun))
