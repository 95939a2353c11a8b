"""A rough model of run time, good for ranking the rewrites of one program."""

from jaxmem._src.cost import operations
from jaxmem._src.cost.device import Device, Speeds
from jaxmem._src.cost.fusion import Kernel
from jaxmem._src.cost.graph import Node
from jaxmem._src.jaxprs import primitives
from jaxmem._src.jaxprs.avals import nbytes


def kernel_seconds(kernel: Kernel, device: Device) -> float:
    root = kernel.root
    if root.op in operations.UPDATES:
        moved = [value.nbytes for value in root.inputs[1:] or root.inputs]
    else:
        moved = [nbytes(value.aval) for value in root.outputs]
        sliced = any(node.op in ("dynamic_slice", "slice", "gather") for node in kernel.members)
        most = max(moved, default=0) if sliced else float("inf")
        moved += [int(min(value.nbytes, most)) for value in kernel.reads]
    speeds = device.speeds
    traffic = sum(
        n * (speeds.cached_byte if n <= device.cache_bytes else speeds.byte) for n in moved
    )
    work = sum(_arithmetic(node, speeds) for node in kernel.members) + traffic
    return min(speeds.kernel, speeds.tiny_kernel + work) + work


def _arithmetic(node: Node, speeds: Speeds) -> float:
    if not (speeds.products and node.op in primitives.PRODUCTS):
        return operations.work(node) * speeds.operation
    eqn = node.origin.eqn
    width = max(atom.aval.dtype.itemsize for atom in eqn.invars)
    each = speeds.products[(width > 2) + (width > 4)]
    if width == 4 and "HIGHEST" in str(eqn.params["precision"]):  # this rules out TF32
        each = 2 * speeds.operation
    return operations.multiply_adds(node) * each
