"""A scan as checkpointed blocks of steps.

The backward pass keeps one carry for each block, and runs each block once more. Unlike the binomial
schedule it can keep a whole block's residuals, which saves running each step a third time.
"""

import dataclasses
import functools
import math

from jaxmem._src.autodiff.recompute import checkpoint_in_loop
from jaxmem._src.compat import Array, FlatFunction
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.rewrites.blocks import scan_in_blocks
from jaxmem._src.rewrites.keeping import Keep

# Steps that are left over need their own copy of the body, and can cost a copy of `xs` and `ys`.
_REMAINDER_PENALTY = 1.3
_REACH = 200  # how many steps from the ideal block size we look for one that divides the length


@dataclasses.dataclass(frozen=True)
class Nesting:
    block: int  # steps

    def kept_bytes(self, length: int, carry_bytes: int, step_bytes: int) -> int:
        return length // self.block * carry_bytes + (self.block > 1) * self.block * step_bytes


EACH_STEP = Nesting(1)


def best_nesting(length: int, carry_bytes: int, step_bytes: int) -> Nesting:
    """Returns the blocks that keep about the fewest bytes. It prefers a divisor of `length`."""
    ideal = math.sqrt(length * max(carry_bytes, 1) / max(step_bytes, 1))
    least, most = max(ideal / 2, ideal - _REACH), min(ideal * 2, ideal + _REACH)
    blocks = range(max(2, int(least)), min(max(2, int(most)), length // 2) + 1)

    def cost(nesting: Nesting) -> float:
        penalty = _REMAINDER_PENALTY if length % nesting.block else 1
        return penalty * nesting.kept_bytes(length, carry_bytes, step_bytes)

    return min(map(Nesting, blocks), key=cost, default=EACH_STEP)


def nested_scan(
    loop: Loop, body: FlatFunction, nesting: Nesting, keep: Keep, *args: Array
) -> list[Array]:
    """Runs the scan with `body` in place of its own, and keeps less for its gradient."""
    consts, init, xs = loop.split(args)
    step = loop.stepping(body, consts)
    if nesting == EACH_STEP:
        carry, ys = loop.scan(checkpoint_in_loop(step, keep.policy), loop.length, init, xs)
    else:
        block = functools.partial(loop.scan, step)
        carry, ys = scan_in_blocks(block, init, xs, loop.length or 0, nesting.block, loop.reverse)
    return [*carry, *ys]
