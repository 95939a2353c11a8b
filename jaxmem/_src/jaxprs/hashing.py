"""Structural hashes, which tell whether two equations or two jaxprs do the same thing."""

import dataclasses
import functools
import hashlib
import types
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from jaxmem._src import compat
from jaxmem._src.compat import Atom, Equation, Jaxpr, Literal
from jaxmem._src.errors import JaxmemError
from jaxmem._src.jaxprs import avals, effects, primitives, rules, walk
from jaxmem._src.jaxprs.source import UserCode

_DEEPEST_RULE = 2  # a rule may call its own function
_FEW_ELEMENTS = 64


class Identity:
    """Wraps an object to compare it by identity. It holds the object, so no id is reused."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self._value is other._value


def digest(array: np.ndarray) -> Hashable:
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()


class StructuralHash:
    """Numbers equations. Two get the same number if only their operands and slice bounds differ."""

    def __init__(self, with_rules: bool) -> None:
        """`with_rules` says whether to compare custom derivative rules, which are slow to trace."""
        self._with_rules = with_rules
        self._numbers: dict[Hashable, int] = {}
        self._jaxprs: dict[tuple[int, int], tuple[Jaxpr, int]] = {}

    def __call__(self, eqn: Equation) -> int:
        if effects.has_effects(eqn):
            return self._number(object())
        skipped = ("start_indices", "limit_indices") if eqn.primitive.name == "slice" else ()
        types = tuple(map(_type, (*eqn.invars, *eqn.outvars)))
        return self._number((eqn.source_info.traceback, types, self.of_operation(eqn, 0, skipped)))

    def of_jaxpr(self, jaxpr: Jaxpr, depth: int = 0) -> int:
        """Returns the jaxpr's number. `depth` is how many custom rules the jaxpr is nested in."""
        return self._jaxpr(jaxpr, depth)

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def of_operation(
        self, eqn: Equation, depth: int = 0, skipped: tuple[str, ...] = ()
    ) -> Hashable:
        """Returns a key for what an equation does to its operands, but for `skipped` parameters."""
        if eqn.primitive.name in primitives.CUSTOM_CALLS:
            body = self._jaxpr(eqn.params["call_jaxpr"], depth)
            return eqn.primitive, body, self._rule(eqn, depth)
        params = (self._value(v, depth) for key, v in eqn.params.items() if key not in skipped)
        return eqn.primitive, *params

    def _rule(self, eqn: Equation, depth: int) -> Hashable:
        """Returns a key for a custom call's derivative rule, or None if the rule is not compared.

        The function alone is not enough: its rule may close over other values at each call.
        """
        if not self._with_rules or depth == _DEEPEST_RULE or compat.is_jaxs_own_rule(eqn):
            return None
        if rules.is_solver(eqn):
            return self._untraceable_rule(eqn)
        try:
            return self.of_jaxpr(
                rules.trace_rule(eqn, rules.differentiable_operands(eqn)), depth + 1
            )
        except JaxmemError:  # a rule that cannot be traced cannot be compared
            return self._untraceable_rule(eqn)

    def _untraceable_rule(self, eqn: Equation) -> Hashable:
        return object()

    def _constant(self, value: Any) -> Hashable:
        return constant_key(value)

    def _value(self, value: Any, depth: int) -> Hashable:
        if compat.is_jaxpr(value):
            return self._jaxpr(value, depth)
        if isinstance(value, tuple | list):
            return tuple(self._value(item, depth) for item in value)
        try:
            hash(value)
        except TypeError:
            return Identity(value)
        return type(value).__name__, value

    def _jaxpr(self, jaxpr: Jaxpr, depth: int) -> int:
        if (id(jaxpr), depth) not in self._jaxprs:
            names = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

            def name(atom: Atom) -> Hashable:
                return self._constant(atom.val) if isinstance(atom, Literal) else names[atom]

            parts = [*map(self._constant, compat.consts_of(jaxpr)), *map(_type, names)]
            for eqn in jaxpr.eqns:
                parts.append((self.of_operation(eqn, depth), *map(name, eqn.invars)))
                names |= {var: len(names) + k for k, var in enumerate(eqn.outvars)}
            number = self._number((*parts, *map(name, jaxpr.outvars)))
            self._jaxprs[id(jaxpr), depth] = jaxpr, number
        return self._jaxprs[id(jaxpr), depth][1]


def _type(atom: Atom) -> Hashable:
    return compat.without_weak_type(atom.aval)


def constant_key(value: Any) -> Hashable:
    """Returns a key that compares small host constants by value, and all others by identity."""
    if isinstance(value, compat.HOST_VALUES) and np.size(value) <= _FEW_ELEMENTS:
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    return "array", id(value)


def outline(jaxpr: Jaxpr) -> Hashable:
    """Returns a key made of a jaxpr's primitives, types and loop lengths, which decide its memory.

    The values of its constants and literals are left out.
    """
    numbers: dict[Hashable, int] = {}
    known: dict[int, int] = {}

    def step(eqn: Equation) -> Hashable:
        types = (atom.aval for atom in (*eqn.invars, *eqn.outvars))
        return eqn.primitive, eqn.params.get("length"), *types, *map(number, walk.inner_jaxprs(eqn))

    def number(jaxpr: Jaxpr) -> int:
        if id(jaxpr) not in known:
            key = *map(step, jaxpr.eqns), *(atom.aval for atom in (*jaxpr.invars, *jaxpr.outvars))
            known[id(jaxpr)] = numbers.setdefault(key, len(numbers))
        return known[id(jaxpr)]

    number(jaxpr)
    return tuple(numbers)


def exact(jaxpr: Jaxpr, with_rules: bool = True) -> Hashable | None:
    """Returns a key made of all that decides a jaxpr's values and derivatives.

    Returns None if the jaxpr holds tracers, or has a custom rule of the user's that cannot be
    traced for the comparison.
    """
    hashes = _Exact(with_rules)
    hashes.of_jaxpr(jaxpr)
    types = (atom.aval for atom in (*jaxpr.invars, *jaxpr.outvars))  # with their weak types
    return (*hashes.keys(), *types) if hashes.is_replayable else None


class _Exact(StructuralHash):
    """A hash whose keys stay valid after the jaxpr is freed or a NumPy array changes in place."""

    def __init__(self, with_rules: bool) -> None:
        super().__init__(with_rules)
        self.is_replayable = True
        self._entered: list[Any] = []  # the functions and records that are being taken apart

    def keys(self) -> list[Hashable]:
        return list(self._numbers)

    def of_jaxpr(self, jaxpr: Jaxpr, depth: int = 0) -> int:
        self.is_replayable &= not walk.holds_tracers(jaxpr)
        return super().of_jaxpr(jaxpr, depth)

    def _value(self, value: Any, depth: int) -> Hashable:
        """Returns a key for the value of a parameter.

        Each trace makes its callbacks and policies anew, so those are compared by their parts.
        """
        if isinstance(value, primitives.Derived) or any(value is each for each in self._entered):
            return None
        if isinstance(value, list | dict) and not all(map(_is_jaxs, self._entered[-1:])):
            return Identity(value)  # a callback may be meant to fill this very one
        if isinstance(value, dict):
            return self._value((*value.items(),), depth)
        if (parts := _parts_of(value)) is None:
            return super()._value(value, depth)
        self._entered.append(value)
        key: Any = type(value), self._value((*parts,), depth)
        self._entered.pop()
        return key

    def _rule(self, eqn: Equation, depth: int) -> Hashable:
        """Skips jaxmem's rules and those of libraries' solvers: the function determines them."""
        is_ours = compat.function_name(eqn.params["call_jaxpr"]).startswith("jaxmem_")
        return None if is_ours or compat.is_librarys_solver(eqn) else super()._rule(eqn, depth)

    def _constant(self, value: Any) -> Hashable:
        if isinstance(value, jax.core.Tracer):
            return value.aval  # Equinox leaves some in a jaxpr, and passes their values as operands
        if isinstance(value, compat.HOST_VALUES) or _is_small_and_at_hand(value):
            return digest(np.asarray(value))
        return Identity(value)

    def _untraceable_rule(self, eqn: Equation) -> Hashable:
        """Marks the jaxpr as not replayable if the user's code calls this untraceable rule.

        A library's own rule reads nothing of the user's that could change.
        """
        self.is_replayable &= not UserCode().owns(compat.file_that_calls(eqn))
        return None


def _is_small_and_at_hand(value: Any) -> bool:
    """Whether `value` is a small JAX array that this process can read, to compare it by value.

    Libraries make such constants anew in each trace, so their identity says nothing.
    """
    return avals.is_at_hand(value) and value.size <= _FEW_ELEMENTS


def _is_jaxs(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("jax.")


def _parts_of(value: Any) -> list[Any] | None:
    """What a function or a record is made of. None for any other value."""
    if isinstance(value, types.FunctionType):
        cells = (cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType())
        code = map(Identity, (value.__code__, value.__globals__))
        return [*code, value.__defaults__, value.__kwdefaults__, *cells]
    if isinstance(value, functools.partial):
        return [value.func, value.args, *value.keywords.items()]
    if isinstance(value, frozenset | set) and all(isinstance(each, str) for each in value):
        return sorted(value)
    if dataclasses.is_dataclass(value) and type(value).__dataclass_params__.frozen:  # type: ignore[union-attr]
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return [] if compat.is_equinox_side_channel(value) else compat.parameters_of_high_level(value)
