"""Choose the results that a checkpoint keeps: those that save the most seconds for each byte."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

from jaxmem._src.compat import Aval, Equation, Primitive
from jaxmem._src.cost.device import Device
from jaxmem._src.cost.estimate import estimate
from jaxmem._src.jaxprs import avals, primitives, walk
from jaxmem._src.jaxprs.evaluate import jaxpr_of

# XLA fuses most other operations into their readers, so that they cost little to recompute. None of
# these selects an element, as a maximum does, which a recomputed array might no longer contain.
_DEAR = (
    primitives.PRODUCTS
    | primitives.FACTORISATIONS
    | primitives.names("triangular_solve fft dot_product_attention_fwd_wrapper")
)

Kind = str  # a primitive with its operands' types, which is all that a policy gets to see


@dataclasses.dataclass(frozen=True)
class Keep:
    """A policy for `jax.checkpoint`, which saves the results of some kinds of equation."""

    kinds: tuple[Kind, ...] = ()

    def __call__(self, primitive: Primitive, *types: Aval, **params: Any) -> bool:
        return primitive.name in _DEAR and _kind(primitive, types, params) in self.kinds

    def has(self, eqn: Equation) -> bool:
        return self(eqn.primitive, *(atom.aval for atom in eqn.invars), **eqn.params)

    @property
    def policy(self) -> "Keep | None":
        return self if self.kinds else None

    def jaxs_name(self, eqns: Sequence[Equation]) -> str | None:
        """Returns the policy of JAX's own that keeps the same of these equations, if one does."""
        kept, dear = [*map(self.has, eqns)], primitives.PRODUCTS
        policies = {
            "dots_with_no_batch_dims_saveable": [*map(_is_plain_dot, eqns)],
            "dots_saveable": [eqn.primitive.name in dear for eqn in eqns],
        }
        names = (name for name, its in policies.items() if its == kept and any(kept))
        return next((f"jax.checkpoint_policies.{name}" for name in names), None)


def dear_among(eqns: Iterable[Equation]) -> list[Equation]:
    return [eqn for eqn in eqns if eqn.primitive.name in _DEAR and not eqn.effects]


def dear_inside(eqns: Iterable[Equation]) -> list[Equation]:
    """As `dear_among`, but at any depth, and only what a policy can keep: nothing complex."""
    found = dear_among(each.eqn for eqn in eqns for each in walk.equations_of(eqn))
    return [eqn for eqn in found if all(var.aval.dtype.kind != "c" for var in eqn.outvars)]


def dearest(
    stretches: Sequence[Iterable[tuple[Equation, int]]], room: float, device: Device
) -> list[Keep]:
    """Fills `room` bytes, and returns what to keep of each stretch of recomputed code.

    A stretch lists its dear equations, each with the number of times that it runs.
    """
    sizes, examples = collections.Counter[tuple[int, Kind]](), {}
    for index, stretch in enumerate(stretches):
        for eqn, times in stretch:
            kind = _kind(eqn.primitive, [atom.aval for atom in eqn.invars], eqn.params)
            sizes[index, kind] += times * avals.bytes_made(eqn)
            examples[kind] = eqn

    @functools.cache
    def saved_by_a_byte(kind: Kind) -> float:
        seconds = estimate(jaxpr_of(eqn := examples[kind]), device).main.seconds
        storing = device.speeds.byte + device.speeds.fresh_byte
        return seconds / max(avals.bytes_made(eqn), 1) - storing

    chosen: list[list[Kind]] = [[] for _ in stretches]
    for index, kind in sorted(sizes, key=lambda key: -saved_by_a_byte(key[1])):
        if sizes[index, kind] <= room and saved_by_a_byte(kind) > 0:
            room -= sizes[index, kind]
            chosen[index].append(kind)
    return [Keep(tuple(sorted(kinds))) for kinds in chosen]


def in_words(kept: int, eqns: Sequence[Equation]) -> str:
    """Returns the words to add to a summary, if `kept` of these dear equations are kept."""
    are_products = all(eqn.primitive.name in primitives.PRODUCTS for eqn in eqns)
    what = "products" if are_products else "dearest results"
    part = "the" if kept == len(eqns) else f"{kept} of {len(eqns)}"
    return f", keep {part} {what}" if kept else ""


def _kind(primitive: Primitive, types: Iterable[Aval], params: dict[str, Any]) -> Kind:
    return f"{primitive.name} {[*map(avals.describe, types)]} {params.get('dimension_numbers')}"


def _is_plain_dot(eqn: Equation) -> bool:
    return eqn.primitive.name == "dot_general" and not eqn.params["dimension_numbers"][1][0]
