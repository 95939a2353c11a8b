"""The rewrites of single operations by which XLA adds or removes large buffers."""

import math
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp

from jaxmem._src.compat import Aval
from jaxmem._src.cost import operations
from jaxmem._src.cost.graph import Builder, Origin, Value
from jaxmem._src.jaxprs.avals import elements

_Rule = Callable[[Builder, list[Value], Origin], list[Value]]


def add(builder: Builder, args: list[Value], origin: Origin) -> list[Value]:
    """Add the nodes that compute an equation."""
    return _RULES.get(origin.eqn.primitive.name, _as_written)(builder, args, origin)


def keeps_order(shape: Sequence[int], permutation: Sequence[int]) -> bool:
    moved = [axis for axis in permutation if shape[axis] != 1]
    return moved == sorted(moved)


def _as_written(builder: Builder, args: list[Value], origin: Origin) -> list[Value]:
    eqn = origin.eqn
    op = eqn.primitive.name
    avals = [var.aval for var in eqn.outvars]
    if op in operations.ELEMENTWISE:
        params = tuple(eqn.params.values())
        return [_elementwise(builder, op, _widened(builder, args, origin), origin, params)]
    if op == "broadcast_in_dim" and elements(args[0].aval) == 1:
        return [_filled(builder, args[0], avals[0], origin)]
    if op in operations.LIBRARY_REDUCTIONS and _is_broadcast(args[0]):
        args = args[0].node.inputs  # type: ignore[union-attr]
    # A view shares its operand's value, so the shape is what tells two uses of it apart.
    shape = getattr(eqn.invars[0].aval, "shape", None) if args else None
    details = None if eqn.effects else (shape, *eqn.params.values())
    return builder.add(op, args, avals, origin, details)


def _widened(builder: Builder, args: list[Value], origin: Origin) -> list[Value]:
    """An elementwise equation broadcasts its operands implicitly. XLA spells that out."""
    result = origin.eqn.outvars[0].aval
    size = elements(result)

    def widen(value: Value, aval: Aval) -> Value:
        if aval.shape == result.shape or (own := elements(aval)) == size:
            return value
        wide = result if aval.dtype == result.dtype else result.update(dtype=aval.dtype)
        return builder.one("broadcast_in_dim", [value], wide, origin, aval.shape if own > 1 else ())

    return [widen(value, atom.aval) for value, atom in zip(args, origin.eqn.invars, strict=True)]


def _elementwise(
    builder: Builder, op: str, args: list[Value], origin: Origin, details: Hashable = ()
) -> Value:
    """Adds an elementwise node, moved before the broadcast of its operands where possible.

    So `broadcast(x) * 2` becomes `broadcast(x * 2)`. This needs every operand to be a broadcast,
    and at most one of them to come from more than one element.
    """
    result = origin.eqn.outvars[0].aval
    if all(map(_is_broadcast, args)):
        sources = {value: value.node.inputs[0] for value in args}  # type: ignore[union-attr]
        spread = [value for value, source in sources.items() if elements(source.aval) > 1]
        if len(spread) <= 1:
            model = (spread or args)[0]
            small = sources[model].aval.update(dtype=result.dtype)
            value = builder.one(op, [sources[value] for value in args], small, origin, details)
            return builder.one("broadcast_in_dim", [value], result, origin, model)
    return builder.one(op, args, result, origin, details)


def _is_broadcast(value: Value) -> bool:
    return value.node is not None and value.node.op == "broadcast_in_dim"


def _filled(builder: Builder, scalar: Value, aval: Aval, origin: Origin) -> Value:
    return builder.one("broadcast_in_dim", [scalar], aval, origin)


def _filled_with(builder: Builder, number: float, aval: Aval, origin: Origin) -> Value:
    scalar = builder.constant(number, jax.core.ShapedArray((), aval.dtype))
    return _filled(builder, scalar, aval, origin) if elements(aval) > 1 else scalar


def _uniform(value: Value) -> object:
    """The constant that fills `value`, or None."""
    if value.node is not None and value.node.op == "broadcast_in_dim":
        return _uniform(value.node.inputs[0])
    return value.scalar


def _multiply(builder: Builder, args: list[Value], origin: Origin) -> list[Value]:
    x, y = _widened(builder, args, origin)
    if _uniform(x) == 1 or _uniform(y) == 1:
        return [y if _uniform(x) == 1 else x]
    return [_product(builder, x, y, origin)]


def _product(builder: Builder, x: Value, y: Value, origin: Origin) -> Value:
    operands = [x, y] if id(x) < id(y) else [y, x]  # so that x * y and y * x are merged
    return _elementwise(builder, "mul", operands, origin)


def _divide(builder: Builder, args: list[Value], origin: Origin) -> list[Value]:
    if _uniform(args[1]) is None:
        return _as_written(builder, args, origin)
    x, y = _widened(builder, args, origin)
    return [_product(builder, x, y, origin)]  # by the reciprocal


def _power(builder: Builder, args: list[Value], origin: Origin) -> list[Value]:
    """A whole power becomes multiplications, which other powers of the same base share."""
    op, aval = origin.eqn.primitive.name, origin.eqn.outvars[0].aval
    exponent = _uniform(args[1]) if op == "pow" else origin.eqn.params.get("y", 2)
    if op == "pow" and exponent not in (-1, 1, 2, 3):
        return _as_written(builder, args, origin)
    assert isinstance(exponent, int | float)
    result, square = None, _widened(builder, args, origin)[0]
    for digit in f"{abs(int(exponent)):b}"[::-1]:
        if digit == "1":
            result = square if result is None else _product(builder, result, square, origin)
        square = _product(builder, square, square, origin)
    one = _filled_with(builder, 1, aval, origin)
    if result is None:
        return [one]
    return [_elementwise(builder, "div", [one, result], origin) if exponent < 0 else result]


def _add(builder: Builder, args: list[Value], origin: Origin) -> list[Value]:
    """Adds the nodes for a sum. An update of zeros that is added to an array updates that array.

    The gradient of indexing or slicing makes such sums. XLA turns `y + zeros.at[i].add(u)` into
    `y.at[i].add(u)`.
    """
    x, y = _widened(builder, args, origin)
    aval = origin.eqn.outvars[0].aval
    for term, other in (x, y), (y, x):
        if _uniform(term) == 0:
            return [other]
        if (node := term.node) and node.op == "scatter-add" and node.origin.backward:
            base, *updates = node.inputs
            is_zero = _uniform(base) == 0
            total = other if is_zero else _elementwise(builder, "add", [base, other], origin)
            return [builder.one(node.op, [total, *updates], aval, node.origin)]
        # XLA copies a table that the same step has just written to, which costs as much as the sum.
        is_plain = not _is_overwritten(other)
        if (
            node
            and node.op == "dynamic_update_slice"
            and _uniform(node.inputs[0]) == 0
            and is_plain
        ):
            _, update, *start = node.inputs
            old = builder.one("dynamic_slice", [other, *start], update.aval, node.origin)
            new = builder.one("add", [old, update], update.aval, node.origin)
            return [builder.one(node.op, [other, new, *start], aval, node.origin)]
    return [_elementwise(builder, origin.eqn.primitive.name, [x, y], origin)]


def _is_overwritten(value: Value) -> bool:
    """Whether `value` is made by setting part of another array to zero, as `x.at[i].set(0)` is."""
    if (node := value.node) is None or node.op not in ("scatter", "dynamic_update_slice"):
        return False
    return _uniform(node.inputs[2 if node.op == "scatter" else 1]) == 0


def _transpose(builder: Builder, args: list[Value], origin: Origin) -> list[Value]:
    """XLA computes the transpose of a matrix product by swapping the product's operands."""
    node, eqn = args[0].node, origin.eqn
    if node and node.op == "dot_general" and args[0].aval.shape == eqn.invars[0].aval.shape:
        (summed, _), (batch, _) = node.origin.eqn.params["dimension_numbers"]
        axes, left = range(args[0].aval.ndim), node.origin.eqn.invars[0].aval.ndim - len(summed)
        if eqn.params["permutation"] == (
            *axes[: len(batch)],
            *axes[left:],
            *axes[len(batch) : left],
        ):
            details = "swapped", node
            return [builder.one(node.op, node.inputs, eqn.outvars[0].aval, node.origin, details)]
    return _as_written(builder, args, origin)


def _pieces(builder: Builder, args: list[Value], origin: Origin) -> list[Value]:
    return [builder.one("slice", args, var.aval, origin, None) for var in origin.eqn.outvars]


def _in_order(builder: Builder, x: Value, aval: Aval, axes: Sequence[int], origin: Origin) -> Value:
    if keeps_order(aval.shape, axes):
        return x
    return builder.one("transpose", [x], aval, origin, tuple(axes))


def _dot(builder: Builder, args: list[Value], origin: Origin) -> list[Value]:
    """Adds the nodes for a `dot_general`.

    XLA multiplies matrices in place, even transposed ones. An operand with more axes may first be
    copied, to put its batch, free and contracted axes in order.
    """
    contracted, batch = origin.eqn.params["dimension_numbers"]
    if builder.device.fuses_by_time and (product := _thin_product(builder, args, origin)):
        return [product]
    operands = []
    for side, (value, atom) in enumerate(zip(args, origin.eqn.invars, strict=True)):
        summed, leading = [*contracted[side]], [*batch[side]]
        free = [axis for axis in range(atom.aval.ndim) if axis not in summed + leading]
        if len(summed) > 1 or len(free) > 1 or leading != [*range(len(leading))]:
            axes = leading + (summed + free if side else free + summed)
            value = _in_order(builder, value, atom.aval, axes, origin)
        elif value.node is not None and value.node.op == "transpose" and atom.aval.ndim == 2:
            value = value.node.inputs[0]
        operands.append(value)
    return _as_written(builder, operands, origin)


def _thin_product(builder: Builder, args: list[Value], origin: Origin) -> Value | None:
    """Adds an outer product, or a product with a vector, as a multiplication and any sum.

    Those can be fused. Returns None, and adds nothing, for any other `dot_general`.
    """
    eqn = origin.eqn
    (contracted, _), (batch, _) = eqn.params["dimension_numbers"]
    left, right, result = (atom.aval for atom in (*eqn.invars, *eqn.outvars))
    depth, items = (math.prod(left.shape[axis] for axis in axes) for axes in (contracted, batch))
    if depth > 1 and min(elements(left), elements(right)) > depth * items:
        return None
    terms = jax.core.ShapedArray((*result.shape, depth), result.dtype) if depth > 1 else result
    factors = [
        value
        if elements(value.aval) == elements(terms)
        else builder.one("broadcast_in_dim", [value], terms, origin, None)
        for value in args
    ]
    product = builder.one("mul", factors, terms, origin)
    return builder.one("reduce_sum", [product], result, origin, None) if depth > 1 else product


def _convolve(builder: Builder, args: list[Value], origin: Origin) -> list[Value]:
    if not builder.device.wants_features_last:
        return _as_written(builder, args, origin)
    eqn = origin.eqn
    image, kernel, result = eqn.params["dimension_numbers"]
    orders = (image[0], *image[2:], image[1]), (*kernel[2:], kernel[1], kernel[0])
    operands = [
        _in_order(builder, value, atom.aval, axes, origin)
        for value, atom, axes in zip(args, eqn.invars, orders, strict=True)
    ]
    (value,) = _as_written(builder, operands, origin)
    return [_in_order(builder, value, value.aval, (result[0], *result[2:], result[1]), origin)]


def _unpool(builder: Builder, args: list[Value], origin: Origin) -> list[Value]:
    """The gradient of max pooling. It may store each maximum's index along every axis."""
    if not builder.device.unpools_by_index:
        return _as_written(builder, args, origin)
    pooled, image = (atom.aval for atom in origin.eqn.invars)
    indices = image.update(dtype=jnp.int32)
    grids = [builder.one("iota", [], indices, origin, axis) for axis in range(image.ndim)]
    found = [pooled.update(dtype=jnp.int32)] * image.ndim
    winners = builder.add("window_argmax", [args[1], *grids], found, origin)
    zeros = _filled_with(builder, 0, image, origin)
    return [builder.one("scatter", [zeros, *winners, args[0]], image, origin)]


_RULES: dict[str, _Rule] = {
    "add": _add,
    "add_any": _add,
    "mul": _multiply,
    "div": _divide,
    "pow": _power,
    "integer_pow": _power,
    "square": _power,
    "split": _pieces,
    "unstack": _pieces,
    "transpose": _transpose,
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
    "select_and_scatter_add": _unpool,
}
