"""Find the loops of a function that has not been differentiated, and which may be checkpointed."""

import contextlib
import dataclasses

from jaxmem._src import compat
from jaxmem._src.autodiff.transpose import has_custom_transpose
from jaxmem._src.compat import Equation, Jaxpr
from jaxmem._src.jaxprs import effects, primitives, rules, walk
from jaxmem._src.rewrites.checkpoint_loop import checkpointer, identity
from jaxmem._src.rewrites.checkpoint_loop.identity import LoopKey
from jaxmem._src.rewrites.steps import Stage

_SEALED = {"custom_vjp_call": "custom_vjp", primitives.OPAQUE_CALL: "jaxmem map"}
_DEEPEST_RULE = 2  # a rule may call its own function, so the search has to stop somewhere


class Loops:
    """The loops of a program. Those that one call site has made share a key, and so a schedule.

    Attributes:
      program: the same program, with scopes that tell its loops apart.
      found: the longest loop of each key.
      paths: the path to each loop in `found`.
      blocked: for the keys that have to be left as they are, the reason.
      in_rules: the keys of the loops inside a user's `custom_jvp`. In its rule a loop carries
        primals and tangents together, which `jax.checkpoint` can separate but the binomial
        schedule cannot.
    """

    def __init__(self, start: Stage) -> None:
        jaxpr = identity.TellLoopsApart(start.program.jaxpr).jaxpr(start.program.jaxpr)
        self.program = dataclasses.replace(start.program, jaxpr=jaxpr)
        self.found: dict[LoopKey, walk.Located] = {}
        self.paths: dict[LoopKey, walk.Path] = {}
        self.blocked: dict[LoopKey, str] = {}
        self.in_rules: set[LoopKey] = set()
        self._survey(jaxpr, ())

    def is_usable(self, key: LoopKey) -> bool:
        return key in self.found and key not in self.blocked

    def _survey(self, jaxpr: Jaxpr, rule: walk.Path) -> None:
        for index, found in enumerate(walk.equations(jaxpr)):
            eqn, path = found.eqn, (*rule, index)
            is_rule = checkpointer.is_rule_over_a_loop(eqn) and _is_users_rule(eqn)
            if is_rule and len(rule) < _DEEPEST_RULE:
                # Some rules refuse a tangent for some operands. Their loops are then left alone.
                with contextlib.suppress(rules.RuleFailed):
                    self._survey(rules.trace_rule(eqn, rules.float_operands(eqn)), path)
            if not primitives.is_loop(eqn):
                continue
            key = identity.key_of(eqn)
            if rule or any(map(_is_users_rule, found.outwards())):
                self.in_rules.add(key)
            if key in self.in_rules and not compat.can_rebuild_scans_in_jvp_rules():
                self.blocked[key] = "it is inside a custom_jvp rule, which needs JAX 0.10"
            elif reason := self._why_unsafe(found):
                self.blocked[key] = reason
            elif key not in self.found or _length(eqn) > _length(self.found[key].eqn):
                self.found[key], self.paths[key] = found, path

    def _why_unsafe(self, found: walk.Located) -> str | None:
        for outer in found.outwards():
            name = outer.primitive.name
            is_open = name in primitives.TRANSPARENT or name == "custom_jvp_call"
            if not is_open and not has_custom_transpose(outer):
                return f"it is inside a {_SEALED.get(name, name)}, which jaxmem does not rewrite"
        for inner in walk.inner_jaxprs(found.eqn):
            if effect := effects.describe_first(inner, self.program.user):
                return f"{effect} would be repeated"
        return None


def _is_users_rule(eqn: Equation) -> bool:
    return eqn.primitive.name == "custom_jvp_call" and not has_custom_transpose(eqn)


def _length(loop: Equation) -> int:
    return loop.params.get("length", 0)
