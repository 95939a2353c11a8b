"""How XLA fuses and runs each operation. One that is not listed is a kernel of its own."""

import math

import jax.numpy as jnp

from jaxmem._src import compat
from jaxmem._src.cost.device import Device
from jaxmem._src.cost.graph import Node
from jaxmem._src.jaxprs.avals import elements
from jaxmem._src.jaxprs.primitives import (
    ARITHMETIC,
    FILLERS,
    PRODUCTS,
    REDUCTIONS,
    TRANSCENDENTAL,
    names,
)

# Each of these is only a view if its result has as many elements as its one operand.
RESHAPING = names("broadcast_in_dim broadcast_to slice concatenate stack pad tile")

REARRANGING = names("""
    broadcast_in_dim broadcast_to iota transpose rev slice dynamic_slice concatenate stack pad
    tile split unstack empty empty2 zeros_like
""")
ELEMENTWISE = ARITHMETIC | TRANSCENDENTAL
# XLA computes a cheap value again in each kernel that reads it. A costly one it computes once.
COSTLY = (TRANSCENDENTAL - {"sin", "cos"}) | {"div", "rem", "gather"}
# These can be computed inside the kernel that reads them.
FUSIBLE = ELEMENTWISE | REARRANGING | {"gather"}

RANDOM_BITS = names("random_bits threefry2x32")

# These write into their first operand, if nothing reads that later.
UPDATES = names("""
    dynamic_update_slice scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max
    sort cholesky lu
""")
# These can compute their operands on the fly.
ABSORBING = FUSIBLE | REDUCTIONS | {"dynamic_update_slice"}

# On CPU, a library runs large reductions, with any of these operations that are next to them.
LIBRARY_REDUCTIONS = names("reduce_sum reduce_max reduce_min")
LIBRARY_OPERATIONS = LIBRARY_REDUCTIONS | names("""
    add add_any sub mul div neg abs max min one_minus_square exp expm1 log log1p sqrt rsqrt tanh
    logistic erf floor ceil round convert_element_type broadcast_in_dim dot_general
""")

_COSTLY_OPERATION = 8  # in multiplications
_WORK_PER_ELEMENT = (
    dict.fromkeys(REARRANGING, 0)
    | dict.fromkeys(COSTLY | {"sin", "cos"}, _COSTLY_OPERATION)
    | {"random_bits": 60, "threefry2x32": 60, "sort": 200, "fft": 60}
)
_RADIX_SORT_COPIES = 4  # the keys in the form that CUB sorts, and its buffers
_SCRATCH_COPIES = {"random_bits": 3, "cumsum": 1, "erf_inv": compat.erf_inv_scratch_copies()}
_MATRIX_SPEEDUP = 8  # of a tuned matrix product over an elementwise loop
_FACTORISATIONS = names("cholesky lu qr geqrf eigh eig svd triangular_solve")


def extent(node: Node) -> int:
    """How many elements a kernel that ends in `node` loops over."""
    if node.op == "dynamic_update_slice":
        return elements(node.inputs[1].aval)
    return elements((node.inputs if node.op in REDUCTIONS else node.outputs)[0].aval)


def reads_more_than_it_writes(node: Node) -> bool:
    result = node.outputs[0]
    large = [
        value
        for value in dict.fromkeys(node.inputs)
        if value.nbytes
        and elements(value.aval) >= elements(result.aval)
        and (value.node is None or value.node.op not in FILLERS)
    ]
    return len(large) > 1 and sum(value.nbytes for value in large) > result.nbytes


def work(node: Node) -> float:
    """Returns how much arithmetic a node does, in units of one elementwise multiplication."""
    op, eqn = node.op, node.origin.eqn
    size = elements(node.outputs[0].aval) if node.outputs else 0
    if op in PRODUCTS:
        return multiply_adds(node) / (_MATRIX_SPEEDUP if op == "dot_general" else 1)
    if op in _FACTORISATIONS:
        return size * eqn.invars[0].aval.shape[-1] / _MATRIX_SPEEDUP
    if op in REDUCTIONS:
        return extent(node) if node.is_implied else elements(eqn.invars[0].aval)
    if op.startswith("scatter"):
        return elements(node.inputs[-1].aval) * _COSTLY_OPERATION
    if op == "dynamic_update_slice":
        return 0
    return size * _WORK_PER_ELEMENT.get(op, 1)


def multiply_adds(product: Node) -> float:
    eqn, size = product.origin.eqn, elements(product.outputs[0].aval)
    numbers, (left, right) = eqn.params["dimension_numbers"], (atom.aval for atom in eqn.invars)
    if product.op == "dot_general":
        return size * math.prod(left.shape[axis] for axis in numbers[0][0])
    return size * elements(right) / max(right.shape[numbers.rhs_spec[0]], 1)


def scratch_bytes(node: Node, device: Device) -> int:
    """Returns the bytes that a node needs while it runs, beside its operands and results."""
    if device.fuses_by_time and node.op == "sort":
        return _RADIX_SORT_COPIES * sum(value.nbytes for value in node.outputs)
    if device.fuses_by_time:  # on a GPU, the operations below are single kernels with no scratch
        calls_blas = node.op == "dot_general" and not is_triton_product(node, device)
        return device.blas_workspace_bytes * calls_blas
    if node.op in _SCRATCH_COPIES:
        return _SCRATCH_COPIES[node.op] * node.outputs[0].nbytes
    if node.op.startswith("scatter") and not node.is_implied:
        # Batch axes are spelled out as further columns of indices.
        batch_axes = len(node.origin.eqn.params["dimension_numbers"].operand_batching_dims)
        return (batch_axes + 1) * node.inputs[1].nbytes if batch_axes else 0
    return 0


def is_triton_product(node: Node, device: Device) -> bool:
    if node.op != "dot_general" or not device.has_triton:
        return False
    return node.outputs[0].aval.dtype in (jnp.float32, jnp.bfloat16, jnp.float16)


def is_library_type(dtype: object) -> bool:
    return dtype in (jnp.float32, jnp.float64, jnp.bfloat16)
