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

from jaxmem._src import compat
from jaxmem._src.compat import Equation, Jaxpr
from jaxmem._src.program import arguments, dependence, effects, rules, source, walk
from jaxmem._src.program.evaluate import FlatFunction, bind, evaluate, input_avals, retrace


@dataclasses.dataclass(frozen=True)
class RowFunction:
    """A function of rows as a jaxpr, with all that it closes over as explicit `consts`."""

    jaxpr: Jaxpr
    results: Any  # their pytree structure

    @classmethod
    def trace(cls, f: Callable[..., Any], trees: Sequence[Any], name: str) -> "RowFunction":
        arguments.check_callable(f, name)
        rows = jax.tree.map(lambda x: compat.row_aval(jax.typeof(x)), trees)
        with jax.disable_jit(False):
            jaxpr, shapes = jax.make_jaxpr(lambda *xs: f(*xs), return_shape=True)(*rows)
        effects.refuse_unrepeatable(jaxpr, f"jaxmem.{name}", "jax.lax.map")
        return cls(jaxpr, jax.tree.structure(shapes))

    @property
    def consts(self) -> list[Any]:
        return list(compat.consts_of(self.jaxpr))

    def given(self, consts: Sequence[Any]) -> FlatFunction:
        return functools.partial(evaluate, self.jaxpr, consts=consts)

    def unflatten(self, arrays: Sequence[Any]) -> Any:
        return jax.tree.unflatten(self.results, arrays)

    @functools.cached_property
    def has_custom_vjp(self) -> bool:
        return bool(walk.find(self.jaxpr, "custom_vjp_call"))

    @property
    def needs_mapping_first(self) -> bool:
        """Whether its tangent would come out wrong, or not at all, from a `vmap` applied to it."""
        # JAX cannot transpose the tangent of a `cond` once its lanes take different branches.
        return self.has_custom_vjp or bool(walk.find(self.jaxpr, "cond"))

    @functools.cached_property
    def has_nonlinear_rule(self) -> bool:
        return any(rules.may_be_nonlinear(found.eqn) for found in walk.equations(self.jaxpr))

    def with_shared_rules_outside(self) -> "RowFunction":
        """Run each `custom_vjp` that needs no row now, and close over its results."""
        if not self._shared_rules:
            return self
        inputs = input_avals(self.jaxpr)
        flat = retrace(functools.partial(evaluate, self.jaxpr, apply=_opening_calls), inputs)
        marks = dependence.Dependence(of_values=True).variables(flat, (1,) * len(inputs))
        outside: dict[int, Any] = {}
        needed: set[int] = set()
        for eqn in reversed(flat.eqns):
            is_shared = not any(dependence.read(marks, eqn.invars))
            if is_shared and (rules.holds_custom_vjp(eqn) or needed & {*map(id, eqn.outvars)}):
                needed.update(map(id, eqn.invars))
                outside[id(eqn)] = None

        def before(eqn: Equation, *args: Any) -> Sequence[Any]:
            if id(eqn) not in outside:
                return [None] * len(eqn.outvars)
            outside[id(eqn)] = bind(eqn, *args)
            return outside[id(eqn)]

        def for_a_row(eqn: Equation, *args: Any) -> Sequence[Any]:
            return outside[id(eqn)] if id(eqn) in outside else bind(eqn, *args)

        evaluate(flat, *[None] * len(inputs), apply=before)
        rest = retrace(functools.partial(evaluate, flat, apply=for_a_row), inputs)
        return RowFunction(rest, self.results)

    def rule_on_shared_values(self, moving: Collection[int]) -> str | None:
        """The place of a nonlinear rule that needs no row, and that these constants perturb."""
        if not (shared := self._shared_rules):
            return None
        marks = dependence.marks_at(moving, len(self.consts) + len(self.jaxpr.invars))
        for eqn, operands in dependence.Dependence().equations(self.jaxpr, marks):
            if id(eqn) in shared and any(operands) and rules.may_be_nonlinear(eqn):
                return source.place(source.UserCode().stack(eqn.source_info.traceback))
        return None

    @functools.cached_property
    def _shared_rules(self) -> set[int]:
        if not self.has_custom_vjp:
            return set()
        rows = (1,) * len(self.jaxpr.invars)
        return {
            id(eqn)
            for eqn, operands in dependence.Dependence(of_values=True).equations(self.jaxpr, rows)
            if eqn.primitive.name == "custom_vjp_call" and not any(operands)
        }


def _opening_calls(eqn: Equation, *args: Any) -> Sequence[Any]:
    name = eqn.primitive.name
    is_call = name in ("remat2", "closed_call") or (name == "jit" and compat.is_plain_jit(eqn))
    if is_call and rules.holds_custom_vjp(eqn):
        return evaluate(walk.inner_jaxprs(eqn)[0], *args, apply=_opening_calls)
    return bind(eqn, *args)
