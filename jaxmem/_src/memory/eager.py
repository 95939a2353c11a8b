"""What a gradient needs when JAX runs it one operation at a time, outside `jax.jit`."""

import dataclasses

from jaxmem._src.memory import primitives
from jaxmem._src.memory.estimate import Estimate, is_residual
from jaxmem._src.memory.graph import Node, Value
from jaxmem._src.memory.liveness import Peak


def eagerly(jitted: Estimate) -> Estimate:
    """Nothing is fused or overwritten, and the residuals stay until the backward pass has ended."""
    main = jitted.main
    nodes = main.graph.nodes
    ends = {value: now for now, node in enumerate(nodes) for value in node.inputs}
    live: dict[Value, None] = {}
    held, peak = 0, (0, -1)
    for now, node in enumerate(nodes):
        made = dict.fromkeys(value for value in node.outputs if _is_stored(value))
        live |= made
        held += sum(value.nbytes for value in made)
        inner = max((region.peak.nbytes for region in main.inner.get(node, ())), default=0)
        peak = max(peak, (held + inner, now))
        for value in *node.inputs, *made:
            if value in live and ends.get(value, now) == now and not is_residual(value):
                del live[value]
                held -= value.nbytes
    nbytes, moment = peak
    values = [
        value
        for node in nodes[: moment + 1]
        for value in node.outputs
        if _is_stored(value) and (value in live or ends.get(value, moment) >= moment)
    ]
    running = nodes[moment] if moment >= 0 else None
    return dataclasses.replace(
        jitted, main=dataclasses.replace(main, peak=Peak(nbytes, values, running))
    )


def _is_stored(value: Value) -> bool:
    """Broadcasts that XLA spells out are no arrays of their own."""
    node: Node | None = value.node
    is_implied = node is not None and node.is_implied and node.op in primitives.FILLERS
    return bool(value.nbytes) and not value.is_output and not is_implied
