"""A function whose gradient is computed forwards, so that nothing is kept for a backward pass.

The function gets a `custom_jvp` rule that pushes a few unit tangents through it at a time, which
gives its whole Jacobian, and multiplies the incoming tangent by that. Reverse mode then has only
that product to transpose.
"""

import functools
import math
import warnings
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax

from jaxmem._src import compat
from jaxmem._src.autodiff.custom import custom_jvp, mapped_as_in
from jaxmem._src.autodiff.opaque import Derivative, call_opaquely
from jaxmem._src.autodiff.recompute import as_differentiated
from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.transforms import Transform
from jaxmem._src.compat import Array, Arrays, FlatFunction, Indices, Pushed
from jaxmem._src.errors import JaxmemError
from jaxmem._src.jaxprs import avals, dependence, effects, primitives, walk
from jaxmem._src.jaxprs.evaluate import as_function, evaluate, restricted, retrace
from jaxmem._src.jaxprs.rules import jvp_with_zeros, perturbed_among, with_zeros
from jaxmem._src.rewrites.checkpoint_loop.reversal import in_both_modes
from jaxmem._src.rewrites.forward_mode import overflow
from jaxmem._src.rewrites.forward_mode.singularities import (
    guarded_jvp,
    pushforward,
    without_custom_transposes,
)

DEFAULT_CHUNK = 32  # enough to fill the vector units, and few enough copies of each array
_MOST_UNPLANNED_DIRECTIONS = 128  # four more passes, for inputs that `argnums` did not name

# An overflow shows, but an underflow does not. With tangents that start this large, what underflows
# in float32 is less than a rounding error of 1, even times the largest cotangent that is finite.
_SCALE = 2.0**26
# Tangents are not scaled up if the JVP holds one of these solvers. They may square a tangent to
# test for convergence, and with a large one they would stop early.
_SOLVERS = "custom_linear_solve", "linear_solve", "call_hi_primitive"


class ForwardMode:
    """A program, as forward mode differentiates it.

    Args:
      has_fallback: whether the caller turns to reverse mode if a Jacobian is not finite. Nothing
        is then done to keep it finite.
    """

    def __init__(self, program: Program, transform: Transform, has_fallback: bool = False) -> None:
        self.program, self.transform = program, transform
        self.parameter_count = transform.parameter_count(program)
        self._pushforward = functools.cache(
            functools.partial(pushforward, program.jaxpr, is_guarded=not has_fallback)
        )

    def obstacle(self) -> str | None:
        """Returns the reason why forward mode cannot replace reverse mode, or None if it can."""
        program = self.program
        if effect := effects.describe_first(program.jaxpr, program.user):
            return f"{effect} would be repeated in each pass"
        return self._obstacle_for(self.transform.parameters)

    def _obstacle_for(self, perturbed: Indices) -> str | None:
        program = self.program
        if not compat.outer_axes() and not walk.find(program.jaxpr, "custom_vjp_call"):
            return None
        jvp = self._pushforward(perturbed).jaxpr
        for found in walk.find(jvp, "custom_lin"):
            return f"the custom_vjp at {found.place(program.user)} has a rule for reverse mode only"
        # A unit tangent goes into every element of an outer batch at once, so a collective would
        # mix the derivatives of different elements.
        if collective := walk.outer_collective(jvp):
            name, place = collective.eqn.primitive.name, collective.place(program.user)
            return f"the {name} at {place} passes values along an outer axis"
        return None

    def inexact_solver(self) -> str | None:
        """Names a solver for which the two modes could give different gradients, if there is one.

        A tangent is solved with the matrix and a cotangent with its transpose. If the solver stops
        early, as conjugate gradients do, each has an error of its own.
        """
        jvp = self._pushforward(self.transform.parameters).jaxpr
        for found in walk.find(jvp, "custom_linear_solve", "linear_solve", "linear_call"):
            solves = found.eqn.params.get("jaxprs")
            is_direct = solves and walk.find(solves.solve, "triangular_solve")
            if not (solves and is_direct) or walk.find(solves.solve, *primitives.LOOPS):
                place = found.place(self.program.user)
                return f"the solver at {place} may stop early, and then gives another gradient"
        return None

    def has_leaky_rule(self) -> bool:
        """Whether a custom rule closes over a tracer, which shows only under a derivative."""
        program, parameters = self.program, self.transform.parameters

        def push(*inputs: Array) -> list[Array]:
            point = [inputs[i] for i in parameters]
            return jax.jvp(restricted(program, inputs, parameters), point, point)[0]

        has_rules = bool(walk.find(program.jaxpr, "custom_jvp_call"))
        return has_rules and walk.holds_tracers(retrace(push, program.input_avals))

    def narrow_tangents(self) -> str | None:
        """Returns a message that says where a tangent would have under 32 bits, or else None."""
        jaxpr = self.program.jaxpr
        marks = dependence.marks_at(self.transform.parameters, len(jaxpr.invars))
        for eqn, operands in dependence.Dependence().equations(jaxpr, marks):
            perturbed = [atom for atom, mark in zip(eqn.invars, operands, strict=True) if mark]
            types = (atom.aval for atom in (*perturbed, *eqn.outvars))
            if perturbed and (narrow := next(filter(avals.is_narrow, types), None)):
                place = walk.Located(eqn, None).place(self.program.user)
                return f"its tangents would be {narrow.dtype} at {place}, which is too coarse"
        return None

    def risk(self) -> str:
        """Returns a note that says when forward mode gives NaN although reverse mode does not."""
        unknown = min(self._pushforward(self.transform.parameters).unknown, default=None)
        also = f", or if {unknown} is singular in a part that is constant" if unknown else ""
        return f"forward mode alone gives NaN if a tangent overflows{also}"

    def function(self, chunk: int, stops: bool = False) -> FlatFunction:
        """Returns the program, with a JVP rule that pushes `chunk` unit tangents at a time.

        Args:
          stops: whether a gradient that is not finite raises an error when the program runs.
        """
        program, types = self.program, self.program.output_avals
        floats = [k for k, aval in enumerate(types) if avals.is_inexact(aval)]
        wanted = [k for k in floats if k < self.transform.values]

        def rule(primals: Arrays, tangents: Arrays) -> Pushed:
            perturbed = [i for i in perturbed_among(tangents) if avals.elements(primals[i])]
            chosen = self._choose(perturbed)
            terms: list[list[Array]] = [[] for _ in types]
            if chosen:
                outputs, jacobians = self.jacobians(primals, chosen, wanted, chunk, stops)
                if stops and jacobians:
                    values, found = [outputs[k] for k in jacobians], [*jacobians.values()]
                    checked = overflow.unless_failed(program.name, values, found)
                    jacobians = dict(zip(jacobians, checked, strict=True))
                pushed = along(jacobians, [tangents[i] for i in chosen], self.scale(chosen, stops))
                for k, tangent in pushed.items():
                    terms[k].append(tangent)
            else:
                outputs = program(*primals)
            # JAX takes the remaining derivatives in its usual way: those by inputs that were not
            # chosen, and those of the auxiliary outputs.
            others = [i for i in perturbed if i not in chosen]
            for inputs, results in (others, floats), (chosen, floats[len(wanted) :]):
                if inputs and results:
                    usual = _reversible_tangents(program, primals, {i: tangents[i] for i in inputs})
                    for k in usual.keys() & results:
                        terms[k].append(usual[k])
            sums = {k: sum(each[1:], each[0]) for k, each in enumerate(terms) if each}
            return with_zeros([*map(compat.as_weak_as, outputs, types)], sums)

        custom = custom_jvp(lambda *inputs: program(*inputs), rule, maps_integers=True)
        return lambda *inputs: mapped_as_in(program.jaxpr, inputs, custom(*inputs))

    def _choose(self, perturbed: list[int]) -> Indices:
        """Returns the inputs for forward mode: the parameters, and the others if they are few."""
        inputs = self.program.input_avals
        parameters = tuple(i for i in perturbed if i in self.transform.parameters)
        others = sum(avals.real_numbers(inputs[i]) for i in perturbed if i not in parameters)
        if others > max(_MOST_UNPLANNED_DIRECTIONS, self.parameter_count):
            warnings.warn(
                f"{self.program.name} is differentiated with respect to {others:,} numbers that "
                "its argnums did not name. In reverse mode, those take as much memory as without "
                "jaxmem.",
                stacklevel=2,
            )
            return parameters
        return parameters if others and self._obstacle_for(tuple(perturbed)) else tuple(perturbed)

    def scale(self, chosen: Indices, is_checked: bool = True) -> float:
        """Returns the size of a unit tangent. It can be large if the caller checks for overflow."""
        return (
            _SCALE
            if is_checked and not walk.find(self._pushforward(chosen).jaxpr, *_SOLVERS)
            else 1
        )

    def jacobians(
        self,
        primals: Arrays,
        chosen: Indices,
        wanted: list[int],
        chunk: int,
        is_checked: bool = True,
    ) -> tuple[list[Array], dict[int, Array]]:
        """Returns the outputs, and the Jacobians of the `wanted` outputs by the `chosen` inputs.

        A Jacobian has one row for each real number in those inputs, and is multiplied by `scale`.
        """
        pushed, results = self._pushforward(chosen), len(self.program.output_avals)
        wanted = [k for k in wanted if k in pushed.nonzero_outputs]
        count = sum(avals.real_numbers(primals[i]) for i in chosen)
        passes = math.ceil(count / chunk)
        width = math.ceil(count / passes)
        gives_outputs = passes == 1 and pushed.is_separable
        scale = self.scale(chosen, is_checked)

        def one_pass(first: Array, *primals: Array) -> list[Array]:
            def push(direction: Array) -> tuple[Arrays, list[Array]]:
                units = _unit_tangents([primals[i] for i in chosen], direction)
                both = evaluate(pushed.jaxpr, *primals, *(x * scale for x in units))
                rows = [both[results + pushed.nonzero_outputs.index(k)] for k in wanted]
                return both[:results] if gives_outputs else [], rows

            directions = first + lax.iota(jnp.int32, width)
            try:
                outputs, rows = jax.vmap(push, out_axes=(None, 0))(directions)
            except TypeError as error:
                if compat.is_custom_vjp_error(error):
                    raise JaxmemError("Forward mode cannot pass through a custom_vjp.") from error
                raise
            return [*rows, *outputs]

        if passes == 1:
            found = _call_opaquely(functools.partial(one_pass, 0), *primals)
            jacobians, outputs = found[: len(wanted)], found[len(wanted) :]
        else:
            firsts = width * lax.iota(jnp.int32, passes)
            blocks = lax.map(lambda first: _call_opaquely(one_pass, first, *primals), firsts)
            jacobians = [lax.collapse(block, 0, 2)[:count] for block in blocks]
        if not gives_outputs:
            value = as_differentiated(without_custom_transposes(self.program.jaxpr), chosen)
            outputs = _call_opaquely(as_function(value), *primals)
        return outputs, dict(zip(wanted, jacobians, strict=True))


def _call_opaquely(fn: FlatFunction, *args: Array) -> list[Array]:
    """Returns `fn(*args)`, in a call whose own derivative is guarded and can reverse any loop."""
    make_reversible = functools.partial(in_both_modes, jvp=guarded_jvp)
    return call_opaquely(retrace(fn, avals.of(args)), Derivative(of_jaxpr=make_reversible), *args)


def _unit_tangents(point: list[Array], direction: Array) -> list[Array]:
    """Returns tangents that are 1 at index `direction`, in `_flatten`'s order, and else 0."""
    tangents = []
    for x in avals.of(point):
        index = lax.iota(jnp.int32, x.size).reshape(x.shape)
        tangent = (index == direction).astype(x.dtype)
        if jnp.issubdtype(x.dtype, jnp.complexfloating):
            tangent += 1j * (index + x.size == direction).astype(x.dtype)
        tangents.append(compat.as_varying_as(tangent, x))
        direction -= avals.real_numbers(x)
    return tangents


def _flatten(arrays: list[Array]) -> Array:
    arrays = [*map(jnp.asarray, arrays)]
    parts = [part for x in arrays for part in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]
    widest = max((part.dtype for part in parts), key=lambda dtype: dtype.itemsize)
    return jnp.concatenate([jnp.ravel(part).astype(widest) for part in parts])


def along(jacobians: Mapping[int, Array], tangents: list[Array], scale: float) -> dict[int, Array]:
    """Returns each output's derivative in the direction of `tangents`, without the `scale`.

    Small entries would underflow without it, and may yet meet a large cotangent. In reverse mode
    those are divided last.
    """
    direction = _flatten(tangents)

    def derivative(jacobian: Array) -> Array:
        if scale == 1:
            return _contract(jacobian, direction)
        small = jnp.where(abs(jacobian) < 1, jacobian, 0)
        return _contract((jacobian - small) / scale, direction) + _contract(
            small, direction / scale
        )

    return {k: derivative(jacobian) for k, jacobian in jacobians.items()}


def _contract(jacobian: Array, direction: Array) -> Array:
    # Not a matrix product, which an accelerator may round to fewer digits.
    weights = lax.broadcast_in_dim(direction.astype(jacobian.dtype), jacobian.shape, (0,))
    return jnp.sum(jacobian * weights, axis=0)


def _reversible_tangents(
    program: Program, primals: Arrays, tangents: Mapping[int, Array]
) -> dict[int, Array]:
    """Returns the outputs' tangents by JAX's usual JVP. They cost nothing unless they are used."""
    jaxpr = program.jaxpr
    # JAX could not transpose or `vmap` the tangents of these primitives.
    if walk.find(jaxpr, "while", "cond", "custom_vjp_call"):
        jaxpr = retrace(in_both_modes(jaxpr), program.input_avals)
    return jax.checkpoint(lambda *args: jvp_with_zeros(jaxpr, *args)[1])(primals, tangents)
