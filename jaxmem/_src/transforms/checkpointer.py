"""Replace scans by checkpointed ones, wherever in a program they stand."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxmem._src import compat
from jaxmem._src.compat import Equation
from jaxmem._src.program import avals, walk
from jaxmem._src.program.evaluate import Rewriter, bind, retrace
from jaxmem._src.program.gradient import restricted
from jaxmem._src.transforms.nested import Nesting, nested_scan


class Checkpointer(Rewriter):
    def __init__(self, nesting_of: Callable[[Equation], Nesting | None]) -> None:
        super().__init__()
        self._nesting_of = nesting_of

    def is_target(self, eqn: Equation) -> bool:
        if eqn.primitive.name == "scan":
            # A rule is traced anew for each derivative, so its loops have not all been vetted.
            return self._nesting_of(eqn) is not None and not compat.has_side_effects(eqn)
        return is_rule_over_a_loop(eqn)

    def replace(self, eqn: Equation, *args: Any) -> Sequence[Any]:
        return (self._scan if eqn.primitive.name == "scan" else self._custom_jvp)(eqn, *args)

    def _scan(self, eqn: Equation, *args: Any) -> list[Any]:
        consts, carries = compat.scan_layout(eqn)
        body, nesting = self.function(eqn.params["jaxpr"]), self._nesting_of(eqn)
        assert nesting is not None

        def step(carry: Sequence[Any], row: Sequence[Any]) -> tuple[Any, Any]:
            results = tuple(body(*args[:consts], *carry, *row))
            return results[:carries], results[carries:]

        init, xs = args[consts : consts + carries], args[consts + carries :]
        length, reverse, unroll = (eqn.params[name] for name in ("length", "reverse", "unroll"))
        carry, ys = nested_scan(step, init, xs, length, nesting, reverse, unroll)
        return [*carry, *ys]

    def _custom_jvp(self, eqn: Equation, *args: Any) -> list[Any]:
        """The gradient comes from the rule, so the rule is what has to be rewritten."""

        def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            moving = [i for i in float_operands(eqn) if not isinstance(tangents[i], SymbolicZero)]
            rewritten = self.function(trace_rule(eqn, moving))
            results = list(rewritten(*primals, *(tangents[i] for i in moving)))
            outputs, pushed = results[: len(eqn.outvars)], iter(results[len(eqn.outvars) :])
            return outputs, [
                next(pushed) if avals.is_inexact(aval) else SymbolicZero(aval.to_tangent_aval())
                for aval in map(jax.typeof, outputs)
            ]

        fn = jax.custom_jvp(lambda *args: bind(eqn, *args))
        fn.defjvp(rule, symbolic_zeros=True)
        return fn(*args)


def is_rule_over_a_loop(eqn: Equation) -> bool:
    is_rule = eqn.primitive.name == "custom_jvp_call"
    return is_rule and bool(walk.find(eqn.params["call_jaxpr"], "scan", "while"))


def float_operands(eqn: Equation) -> list[int]:
    return [i for i, atom in enumerate(eqn.invars) if avals.is_inexact(atom.aval)]


def trace_rule(eqn: Equation, moving: Sequence[int]) -> compat.Jaxpr:
    """From the operands and the `moving` ones' tangents to the results and the floats' tangents."""
    count = len(eqn.invars)

    def push(*args: Any) -> list[Any]:
        call = restricted(lambda *operands: bind(eqn, *operands), args[:count], moving)
        outputs, tangents = jax.jvp(call, [args[i] for i in moving], list(args[count:]))
        return [*outputs, *filter(avals.is_inexact, tangents)]

    operands = [atom.aval for atom in eqn.invars]
    return retrace(push, operands + [operands[i].to_tangent_aval() for i in moving])
