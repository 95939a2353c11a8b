"""The function that a map applies to each row, and the custom rules in it.

Under `jax.vmap`, a `custom_vjp` on a value that all the rows share runs once, and sees the sum of
their cotangents. A rule that clips or normalises would give another gradient for each batch size if
it ran once for each batch.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmem._src import compat
from jaxmem._src.autodiff.convolutions import with_features_last
from jaxmem._src.calls import arguments
from jaxmem._src.compat import Array, Arrays, Equation, FlatFunction, Jaxpr, PyTree
from jaxmem._src.cost.device import default_device
from jaxmem._src.jaxprs import dependence, effects, primitives, rules, source, walk
from jaxmem._src.jaxprs.evaluate import bind, evaluate, in_context, input_avals, interpret, retrace


@dataclasses.dataclass(frozen=True)
class RowFunction:
    """A function of rows as a jaxpr, with all that it closes over as explicit `consts`."""

    jaxpr: Jaxpr
    results: Any  # the pytree structure of the results

    @classmethod
    def trace(cls, f: Callable[..., Any], trees: Sequence[PyTree], name: str) -> "RowFunction":
        arguments.check_callable(f, name)
        rows = jax.tree.map(lambda x: compat.row_aval(jax.typeof(x)), trees)
        jaxpr, shapes = compat.make_jaxpr(f, *rows)
        effects.refuse_unrepeatable(jaxpr, f"jaxmem.{name}", "jax.lax.map")
        jaxpr = with_features_last(jaxpr) if default_device().wants_features_last else jaxpr
        return cls(jaxpr, jax.tree.structure(shapes))

    @property
    def consts(self) -> list[Array]:
        return list(compat.consts_of(self.jaxpr))

    def given(self, consts: Arrays) -> FlatFunction:
        return functools.partial(evaluate, self.jaxpr, consts=consts)

    def unflatten(self, arrays: Arrays) -> Any:
        return jax.tree.unflatten(self.results, arrays)

    @functools.cached_property
    def has_custom_vjp(self) -> bool:
        return bool(walk.find(self.jaxpr, "custom_vjp_call"))

    @property
    def needs_mapping_first(self) -> bool:
        """Whether a `vmap` must map the function itself, because mapping its tangent goes wrong."""
        # JAX cannot transpose the tangent of a `cond` whose predicate is batched.
        return self.has_custom_vjp or bool(walk.find(self.jaxpr, "cond"))

    def masked(self, consts: Arrays, counts: Array) -> FlatFunction:
        """As `given`, for a pair of rows that is in the sum only where `counts` is true.

        `counts` must be mapped by every `vmap` over the rows. A nonlinear `custom_vjp` then sees
        each pair's cotangent alone, and adds nothing to the gradient where `counts` is false.
        """

        def apply(eqn: Equation, *args: Array) -> Arrays:
            if not any(id(found.eqn) in self._nonlinear_rules for found in walk.equations_of(eqn)):
                return bind(eqn, *args)
            if primitives.is_plain_call(eqn):
                return evaluate(walk.inner_jaxprs(eqn)[0], *args, apply=apply)
            floats = rules.differentiable_operands(eqn)
            held = {i: jnp.where(counts, args[i], lax.stop_gradient(args[i])) for i in floats}
            return bind(eqn, *(held.get(i, x) for i, x in enumerate(args)))

        return functools.partial(self.given(consts), apply=apply if self._nonlinear_rules else bind)

    @functools.cached_property
    def _nonlinear_rules(self) -> set[int]:
        return {id(eqn) for eqn, _ in walk.equations(self.jaxpr) if rules.may_be_nonlinear(eqn)}

    def with_shared_rules_outside(self) -> "RowFunction":
        """Runs now each `custom_vjp` that reads no row, and returns the rest of the function.

        The new function closes over the results of those calls.
        """
        if not self._shared_rules:
            return self
        inputs = input_avals(self.jaxpr)
        flat = retrace(functools.partial(evaluate, self.jaxpr, apply=_opening_calls), inputs)
        of_rows, shared = {*flat.invars}, []
        for eqn in flat.eqns:
            if eqn.outvars and of_rows.isdisjoint(walk.variables(eqn.invars)):
                shared.append(eqn)
            else:
                of_rows.update(eqn.outvars)
        results = (var for eqn in shared if rules.holds_custom_vjp(eqn) for var in eqn.outvars)
        outside = walk.live_equations(shared, results)
        values = dict(zip(flat.constvars, compat.consts_of(flat), strict=True))
        interpret(outside, values, in_context())

        def for_a_row(eqn: Equation, *args: Array) -> Arrays:
            is_done = eqn.outvars and eqn.outvars[0] in values
            return [values[var] for var in eqn.outvars] if is_done else bind(eqn, *args)

        rest = retrace(functools.partial(evaluate, flat, apply=for_a_row), inputs)
        return RowFunction(rest, self.results)

    def rule_on_shared_values(self, perturbed: Collection[int]) -> str | None:
        """Returns the source line of a nonlinear `custom_vjp` on values that all rows share.

        Only a call that the constants at `perturbed` reach counts. None if there is no such call.
        """
        if not (shared := self._shared_rules):
            return None
        marks = dependence.marks_at(perturbed, len(self.consts) + len(self.jaxpr.invars))
        for eqn, operands in dependence.Dependence().equations(self.jaxpr, marks):
            if id(eqn) in shared and id(eqn) in self._nonlinear_rules and any(operands):
                return source.place(source.UserCode().stack(eqn.source_info.traceback))
        return None

    @functools.cached_property
    def _shared_rules(self) -> set[int]:
        if not self.has_custom_vjp:
            return set()
        values = dependence.Dependence(of_values=True)
        return {
            id(eqn)
            for eqn, operands in values.equations(self.jaxpr, (1,) * len(self.jaxpr.invars))
            if eqn.primitive.name == "custom_vjp_call" and not all(values.results(eqn, operands))
        }


def _opening_calls(eqn: Equation, *args: Array) -> Arrays:
    """Inlines the calls that hold a `custom_vjp`."""
    if primitives.is_plain_call(eqn) and rules.holds_custom_vjp(eqn):
        return evaluate(walk.inner_jaxprs(eqn)[0], *args, apply=_opening_calls)
    return bind(eqn, *args)
