"""Checks of the arguments that the loops and the maps share."""

import jax

from jaxmem._src.calls import arguments
from jaxmem._src.compat import PyTree
from jaxmem._src.cost.device import check_budget
from jaxmem._src.errors import UsageError
from jaxmem._src.sizes import Budget


def check_choice(name: str, count: object, budget: Budget | None) -> None:
    """Checks that at most one of `count` and `budget` is given, and that it is valid."""
    if count is not None and (not arguments.is_count(count) or count < 1):  # type: ignore[operator]
        raise UsageError(f"{name} is a whole number, 1 or more, not {count!r}. Or leave it out.")
    if count is not None and budget is not None:
        raise UsageError(f"Give either {name} or budget, not both: the budget sets {name}.")
    check_budget(budget)


def count_rows(tree: PyTree, name: str, hint: str = "") -> int:
    """The length of the leading axis that all the arrays share."""
    shapes: dict[str, tuple[int, ...]] = {
        name + jax.tree_util.keystr(path): getattr(leaf, "shape", ())
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
    if not shapes:
        raise UsageError(f"{name} holds no array to loop over.{hint}")
    if len({shape[:1] for shape in shapes.values()}) > 1 or () in shapes.values():
        found = ", ".join(f"{path} has shape {shape}" for path, shape in [*shapes.items()][:6])
        raise UsageError(
            f"Every array in {name} needs a leading axis of the same length, but {found}. Stack a "
            "list with jnp.stack, pad what is ragged, and close over what all the rows share."
        )
    return next(iter(shapes.values()))[0]
