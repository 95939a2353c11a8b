"""Keep forward mode finite wherever reverse mode is.

Take a loop that starts from a constant zero and takes its square root. Reverse mode finds an
infinite derivative for that constant and drops it. Forward mode multiplies the infinity by the
constant's zero tangent, and the NaN spreads to the whole gradient.

Whatever the primitive or the custom rule, that happens where its derivative combines a tangent with
some other value. So the guard is put into the differentiated program: at each such place, we take
`0 * inf` as 0 if the zero is the tangent. We also do so if the tangent has overflowed, and the zero
is a constant that multiplies it.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmem._src import compat
from jaxmem._src.autodiff import transpose
from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.compat import Array, Arrays, Atom, Equation, FlatFunction, Indices, Jaxpr, Literal
from jaxmem._src.jaxprs import avals, dependence, meshes, primitives, splits, walk
from jaxmem._src.jaxprs.dependence import Marks
from jaxmem._src.jaxprs.evaluate import bind, evaluate
from jaxmem._src.jaxprs.loop import Loop

_TANGENT, _PERTURBED = 1, 2  # the bits of a variable's mark, as `Dependence` follows them


class Pushforward(NamedTuple):
    """The JVP of a jaxpr.

    Its `jaxpr` takes the inputs and their nonzero tangents. It returns the outputs, and the
    tangents of those at `nonzero_outputs`.

    Attributes:
      is_separable: whether the primal outputs do not depend on the tangents, so that no guard has
        touched them.
      unknown: the names of linear primitives for which we do not know which elements they combine.
        They are guarded only where their whole tangent is zero.
    """

    jaxpr: Jaxpr
    nonzero_outputs: Indices
    is_separable: bool
    unknown: frozenset[str]


def pushforward(jaxpr: Jaxpr, perturbed: Indices, is_guarded: bool = True) -> Pushforward:
    pushed, nonzero_outputs = compat.jvp_jaxpr(without_custom_transposes(jaxpr), perturbed)
    guard, results = _Guard(), len(jaxpr.outvars)
    primals = (_PERTURBED * (i in perturbed) for i in range(len(jaxpr.invars)))
    inputs = (*primals, *[_TANGENT] * len(perturbed))
    is_separable = not any(_tangents(guard.marks.outputs(pushed, inputs)[:results]))
    if is_guarded:
        pushed = guard.jaxpr(pushed, (inputs, (0,) * results + (_TANGENT,) * len(nonzero_outputs)))
    return Pushforward(pushed, nonzero_outputs, is_separable, frozenset(guard.unknown))


def guarded_jvp(jaxpr: Jaxpr, perturbed: Indices) -> tuple[Jaxpr, Indices]:
    """As `compat.jvp_jaxpr`, but with the guards against `0 * inf`."""
    pushed = pushforward(jaxpr, perturbed)
    return pushed.jaxpr, pushed.nonzero_outputs


def without_custom_transposes(jaxpr: Jaxpr) -> Jaxpr:
    """Inlines our calls that only schedule a backward pass, since forward mode needs none."""
    return _WithoutCustomTransposes().jaxpr(jaxpr)


class _WithoutCustomTransposes(Rewriter):
    def is_target(self, eqn: Equation) -> bool:
        return transpose.has_custom_transpose(eqn)

    def replace(self, eqn: Equation, *args: Array) -> Arrays:
        return self.replacing_targets(walk.inner_jaxprs(eqn)[0])(*args)


class _Guard(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.marks = dependence.Dependence()
        self.unknown: set[str] = set()

    def function(self, jaxpr: Jaxpr, context: Any = None) -> FlatFunction | None:
        """Guards `jaxpr`. `context` is its inputs' marks and those its caller gives its outputs."""
        inputs, outputs = context

        def run(*args: Array) -> list[Array]:
            results = self._run(jaxpr, inputs, *args)
            return _as_zero_tangents(results, self.marks.outputs(jaxpr, inputs), outputs)

        return run if any(_tangents(inputs)) else None

    def _run(self, jaxpr: Jaxpr, inputs: Marks, *args: Array) -> list[Array]:
        marks = self.marks.variables(jaxpr, inputs)
        filled: set[int] = set()
        factors: set[int] = set()
        for eqn in jaxpr.eqns:
            name = eqn.primitive.name
            if name == "broadcast_in_dim" and _is_ordinary_number(eqn.invars[0], name):
                filled.add(id(eqn.outvars[0]))
            elif name == "dot_general" and not any(_tangents(dependence.read(marks, eqn.invars))):
                factors.update(map(id, eqn.invars))

        def apply(eqn: Equation, *args: Array) -> Arrays:
            operands = dependence.read(marks, eqn.invars)
            if not any(_tangents(operands)):
                return bind(eqn, *args)
            if eqn.primitive.name in primitives.TRANSPARENT:
                inner = {id(each): own for each, own in self.marks.inner(eqn, operands)}
                results = dependence.read(marks, eqn.outvars)
                if primitives.is_loop(eqn):
                    loop = Loop.of(eqn)
                    carried = (0,) * loop.consts + results[: loop.carries]
                    args = tuple(_as_zero_tangents(args, operands, carried))
                return bind(self.within(eqn, lambda each: (inner[id(each)], results)), *args)
            if expansion := transpose.expansion_of(eqn):
                return self._run(expansion, operands, *args)
            if eqn.primitive.name in primitives.ADDITIVE:
                # A value that is added to a tangent, but is not one, stands for a zero tangent.
                # Reverse mode never computes it, so we clear its NaNs.
                addends = {i for i in _others(eqn, operands) if id(eqn.invars[i]) not in filled}
                args = tuple(_unless_nan(x) if i in addends else x for i, x in enumerate(args))
                return bind(eqn, *args)
            return self._scaled(eqn, operands, args, factors)

        return evaluate(jaxpr, *args, apply=apply)

    def _scaled(self, eqn: Equation, operands: Marks, args: Arrays, factors: set[int]) -> Arrays:
        """Guards an equation that may multiply or divide a tangent by some other value.

        `factors` holds the ids of the operands of the matrix products that involve no tangent.
        """
        name, slopes = eqn.primitive.name, _others(eqn, operands)
        if not slopes or name == "select_and_gather_add":  # which only compares its other operand
            return bind(eqn, *args)
        slope = slopes[0]
        is_constant = not operands[slope]
        if name == "mul" and is_constant:
            return [_unless_nan(bind(eqn, *args)[0], lax.bitwise_or(*map(_is_zero, args)))]
        if name == "dot_general" and is_constant and np.ndim(args[slope]) == 1:
            return [_product_with_singular(eqn, args, 1 - slope)]
        # A matrix that a rule makes may have infinite columns that the value does not show.
        if name == "dot_general" and id(eqn.invars[slope]) not in factors:
            return [_product_with_singular(eqn, args, slope)]
        return self._cleared(eqn, _tangents(operands), args)

    def _cleared(self, eqn: Equation, operands: Marks, args: Arrays) -> list[Array]:
        """Runs `eqn`, and sets to zero each NaN in its results whose tangents were all zero."""
        results, tangents = bind(eqn, *args), [i for i, mark in enumerate(operands) if mark]
        if eqn.primitive.name in ("mul", "div"):
            return [_unless_nan(results[0], _is_zero(args[tangents[0]]))]
        if not splits.is_known(eqn):
            self.unknown.add(eqn.primitive.name)
        independent = [split for split in splits.of_primitive(eqn) if not split.merge]

        def is_idle(i: int, k: int) -> Array:
            pairs = ((split.operands[i], split.results[k]) for split in independent)
            axes: dict[int, Any] = {own: axis for own, axis in pairs if own is not None}
            flags = jnp.all(_is_zero(args[i]), [d for d in range(args[i].ndim) if d not in axes])
            flags = jnp.transpose(flags, np.argsort([axes[d] for d in sorted(axes)]).tolist())
            others = [d for d in range(results[k].ndim) if d not in axes.values()]
            return jnp.expand_dims(flags, others)

        def cleared(k: int, x: Array) -> Array:
            idle = (is_idle(i, k) for i in tangents)
            return _unless_nan(x, functools.reduce(jnp.logical_and, idle))

        return [cleared(k, x) if avals.is_inexact(x) else x for k, x in enumerate(results)]


def _product_with_singular(eqn: Equation, args: Arrays, side: int) -> Array:
    """Computes a matrix product in which operand `side` may hold infinities or NaNs.

    Such an element counts as zero where it meets a zero of the other operand, and gives NaN where
    it meets anything else.
    """
    own, other = jnp.asarray(args[side]), jnp.asarray(args[1 - side])

    def product(own: Array, other: Array) -> Array:
        return bind(eqn, *((other, own) if side else (own, other)))[0]

    is_finite = jnp.isfinite(own)
    met = product((~is_finite).astype(own.dtype), (~_is_zero(other)).astype(other.dtype))
    return jnp.where(_is_zero(met), product(jnp.where(is_finite, own, 0), other), np.nan)


def _as_zero_tangents(values: Arrays, own: Marks, expected: Marks) -> list[Array]:
    """Clear the NaN from each value that stands in a tangent's place but depends on no tangent.

    A custom rule makes those from the real zeros that it is given. Reverse mode drops them.
    """
    places = {i for i, mark in enumerate(expected) if mark & _TANGENT}
    return [
        _unless_nan(x) if i in places and not own[i] & _TANGENT and avals.is_inexact(x) else x
        for i, x in enumerate(values)
    ]


def _tangents(marks: Marks) -> Marks:
    return tuple(mark & _TANGENT for mark in marks)


def _others(eqn: Equation, operands: Marks) -> list[int]:
    """Returns the indices of the floating operands that are not tangents and may be singular."""
    return [
        i
        for i, atom in enumerate(eqn.invars)
        if avals.is_inexact(atom.aval) and not operands[i] & _TANGENT
        if not _is_ordinary_number(atom, eqn.primitive.name)
    ]


def _is_zero(x: Array) -> Array:
    return lax.eq(x, lax.full_like(x, 0, shape=()))


def _unless_nan(x: Array, where: Array = None) -> Array:
    is_cleared = lax.ne(x, x)
    if where is not None:
        is_cleared &= meshes.sharded_as(jnp.broadcast_to(where, jnp.shape(x)), jax.typeof(x))
    return lax.select(is_cleared, lax.full_like(x, 0), x)


def _is_ordinary_number(atom: Atom, primitive: str) -> bool:
    if not isinstance(atom, Literal) or np.ndim(atom.val) or not avals.is_inexact(atom.aval):
        return False
    return bool(np.isfinite(atom.val)) and (primitive != "div" or atom.val != 0)
