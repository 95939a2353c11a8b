"""All the remedies. `shrink` and the reports use whatever is listed here."""

from collections.abc import Sequence

from jaxmem._src.errors import UsageError
from jaxmem._src.rewrites.batch_loops.remedy import BATCH_LOOPS
from jaxmem._src.rewrites.checkpoint_loop.remedy import CHECKPOINT_LOOP
from jaxmem._src.rewrites.checkpoint_segments.remedy import CHECKPOINT_SEGMENTS
from jaxmem._src.rewrites.checkpoint_stacks.remedy import CHECKPOINT_STACKS
from jaxmem._src.rewrites.forward_mode.remedy import FORWARD_MODE
from jaxmem._src.rewrites.inside import MAKE_INSIDE
from jaxmem._src.rewrites.remedy import Remedy
from jaxmem._src.rewrites.roll_loop.remedy import ROLL_LOOP
from jaxmem._src.rewrites.tile.own_axis import TILE_ALONG_LOOPS
from jaxmem._src.rewrites.tile.remedy import TILE
from jaxmem._src.rewrites.unroll.remedy import UNROLL
from jaxmem._src.rewrites.whole_gradient import WHOLE_GRADIENT

# Where remedies are combined, they are applied in this order.
REMEDIES = (
    BATCH_LOOPS,
    UNROLL,
    FORWARD_MODE,
    ROLL_LOOP,
    MAKE_INSIDE,
    TILE,
    TILE_ALONG_LOOPS,
    CHECKPOINT_STACKS,
    CHECKPOINT_LOOP,
    CHECKPOINT_SEGMENTS,
    WHOLE_GRADIENT,
)


def remedies_named(names: Sequence[str] | str | None) -> tuple[Remedy, ...]:
    """Returns the remedies that the user's `remedies=` argument names, or all of them for None."""
    if names is None:
        return REMEDIES
    known = [*dict.fromkeys(remedy.name for remedy in REMEDIES)]
    listed = ", ".join(map(repr, known))
    if not isinstance(names, str | list | tuple | set | frozenset):
        raise UsageError(f"remedies is a list of names, not {names!r}. There are: {listed}.")
    chosen = (names,) if isinstance(names, str) else tuple(names)
    for name in chosen:
        if name not in known:
            raise UsageError(f"There is no remedy {name!r}. There are: {listed}.")
    return tuple(remedy for remedy in REMEDIES if remedy.name in chosen)
