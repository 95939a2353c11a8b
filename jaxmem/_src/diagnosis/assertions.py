"""`jaxmem.testing.assert_fits`: a limit on memory, for a project's own tests."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxmem._src.diagnosis.inspect import inspect
from jaxmem._src.errors import UsageError
from jaxmem._src.sizes import Budget, format_size

_DOUBT = 1.5  # an estimate within this factor of the limit does not settle it


def assert_fits(
    fn: Callable[..., Any], args: Sequence[Any], budget: Budget, **inspect_options: Any
) -> None:
    """Checks that the gradient of `fn(*args)`, or `fn` if it is a train step, fits in `budget`.

    Nothing is run, so `args` can be shapes of any size. Near the limit XLA's own figure decides,
    unless `confirm` is given.

    >>> import jax, jax.numpy as jnp
    >>> assert_fits(jnp.linalg.norm, (jax.ShapeDtypeStruct((1000,), "float32"),), "1MiB")

    Args:
      budget: bytes, or text such as "2GiB".
      **inspect_options: those of `jaxmem.inspect`.

    Raises:
      AssertionError: with the limit, the figure and the largest holders.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    if budget is None:
        raise UsageError('assert_fits needs a budget, such as "2GiB".')
    report = inspect(fn, args, budget=budget, **inspect_options)
    assert report.budget_bytes is not None
    if report.peak_bytes is None:
        raise AssertionError(f"[jaxmem] assert_fits failed: there is no gradient.\n\n{report}")
    is_close = 1 / _DOUBT <= report.peak_bytes / report.budget_bytes <= _DOUBT
    if is_close and "confirm" not in inspect_options:
        report = inspect(fn, args, budget=budget, confirm=True, **inspect_options)
    if not report.fits:
        figure, limit = (report.confirmed or report).peak_bytes or 0, report.budget_bytes or 0
        raise AssertionError(
            f"[jaxmem] assert_fits failed: {report.name} needs {format_size(figure)} "
            f"({figure:,} bytes), and the limit is {format_size(limit)} ({limit:,}).\n\n{report}"
        )
