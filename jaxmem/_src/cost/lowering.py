"""Turn a jaxpr into a graph: inline its calls, resolve its views, and simplify as XLA does."""

from collections.abc import Sequence

import numpy as np

from jaxmem._src import compat
from jaxmem._src.compat import Atom, Equation, Jaxpr, Literal
from jaxmem._src.cost import operations, simplifications
from jaxmem._src.cost.device import Device
from jaxmem._src.cost.graph import Builder, Graph, Origin, Value
from jaxmem._src.jaxprs import high_level, primitives, walk
from jaxmem._src.jaxprs.avals import elements
from jaxmem._src.jaxprs.evaluate import interpret


def lower(jaxpr: Jaxpr, device: Device) -> Graph:
    builder = Builder(device)
    inputs = _inputs(builder, jaxpr)
    return builder.finish(inputs, _inline(builder, jaxpr, inputs, None))


def lower_scan_step(eqn: Equation, device: Device) -> Graph:
    """One step of a scan, with the slicing of `xs` before it and the stacking of `ys` after it."""
    body = eqn.params["jaxpr"]
    builder = Builder(device)
    inputs = _inputs(builder, body)
    consts, carries = compat.scan_layout(eqn)
    first_row = consts + carries
    origin = Origin(walk.Located(eqn, None), None)
    rows = [builder.one("dynamic_slice", [x], x.aval, origin) for x in inputs[first_row:]]
    results = _inline(builder, body, inputs[:first_row] + rows, None)
    stacked = [builder.one("stack_row", [y], y.aval, origin, None) for y in results[carries:]]
    for row in stacked:
        row.nbytes = 0  # its room is in the stack, which the scan itself holds
    return builder.finish(inputs, results[:carries] + stacked)


def _inputs(builder: Builder, jaxpr: Jaxpr) -> list[Value]:
    return [Value(var.aval, builder.nbytes(var.aval)) for var in jaxpr.invars]


def _inline(
    builder: Builder, jaxpr: Jaxpr, args: Sequence[Value], caller: Origin | None
) -> list[Value]:
    values = dict(zip(jaxpr.invars, args, strict=True))
    for var, array in zip(jaxpr.constvars, compat.consts_of(jaxpr), strict=True):
        values[var] = builder.constant(array, var.aval)

    def read(atom: Atom) -> Value:
        if isinstance(atom, Literal):
            return builder.constant(atom.val, atom.aval)
        return values[atom]

    parent, inherited = caller or (None, None)

    def apply(eqn: Equation, *operands: Value) -> list[Value]:
        names = eqn.source_info.name_stack
        backward = compat.is_backward(names) if inherited is None else inherited
        return _lower_equation(builder, [*operands], Origin(walk.Located(eqn, parent), backward))

    interpret(jaxpr.eqns, values, apply, read)
    return [read(atom) for atom in jaxpr.outvars]


def _lower_equation(builder: Builder, args: list[Value], origin: Origin) -> list[Value]:
    eqn = origin.eqn
    op = eqn.primitive.name
    if op in primitives.CALLS:
        if op == "remat2" and _has_barrier(eqn) and builder.device.keeps_checkpoint_barriers:
            args = builder.add("optimization_barrier", args, [x.aval for x in args], origin, None)
        return _inline(builder, walk.inner_jaxprs(eqn)[0], args, origin)
    if expansion := high_level.expansion(eqn):
        return _inline(builder, expansion, args, origin)
    if op == "custom_linear_solve":
        return _inline(builder, *compat.solve_of(eqn, args), origin)
    if op == "cond" and (branch := _branch_for(builder.device, eqn)) is not None:
        return _inline(builder, branch, args[1:], origin)
    if op == "cond" and args[0].scalar is not None:
        return _inline(builder, eqn.params["branches"][args[0].scalar], args[1:], origin)
    if (
        op == "convert_element_type"
        and type(args[0].scalar) is bool
        and not eqn.invars[0].aval.shape
    ):
        aval = eqn.outvars[0].aval  # a constant predicate is cast like this to a `cond`'s index
        return [builder.constant(np.asarray(args[0].scalar, aval.dtype), aval)]
    if _is_view(eqn) and not (builder.device.is_accelerator and _is_offload(eqn)):
        return args[: len(eqn.outvars)]
    return simplifications.add(builder, args, origin)


def _has_barrier(eqn: Equation) -> bool:
    prevents = np.any(eqn.params["prevent_cse"])
    return bool(eqn.params["differentiated"] and prevents)


def _branch_for(device: Device, eqn: Equation) -> Jaxpr | None:
    """Returns the branch that `lax.platform_dependent` takes on this device.

    Returns None for an ordinary `cond`.
    """
    here = device.platforms
    choices = zip(eqn.params.get("branches_platforms") or (), eqn.params["branches"], strict=False)
    return next((branch for names, branch in choices if names is None or here & {*names}), None)


def _is_offload(eqn: Equation) -> bool:
    """Whether it copies an array to the host, or back."""
    pairs = zip(eqn.invars, eqn.outvars, strict=False)
    return any(compat.is_on_host(old.aval) != compat.is_on_host(new.aval) for old, new in pairs)


def _is_view(eqn: Equation) -> bool:
    op = eqn.primitive.name
    if op in primitives.VIEWS:
        return True
    if len(eqn.invars) != 1 or len(eqn.outvars) != 1:
        return False
    operand, result = eqn.invars[0].aval, eqn.outvars[0].aval
    if op == "convert_element_type":
        return bool(operand.dtype == result.dtype)
    if op == "transpose":
        return simplifications.keeps_order(operand.shape, eqn.params["permutation"])
    keeps_size = op in operations.RESHAPING or op in operations.LIBRARY_REDUCTIONS
    return keeps_size and elements(operand) == elements(result)
