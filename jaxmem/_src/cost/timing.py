"""A rough model of run time, good for ranking the rewrites of one program."""

from jaxmem._src.cost import operations
from jaxmem._src.cost.device import Device
from jaxmem._src.cost.fusion import Kernel
from jaxmem._src.jaxprs.avals import nbytes


def kernel_seconds(kernel: Kernel, device: Device) -> float:
    work = sum(map(operations.work, kernel.members))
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
    return speeds.kernel + work * speeds.operation + traffic
