"""`jaxmem.testing.assert_fits`: a limit on memory, for a project's own tests."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from jaxmem._src.errors import UsageError
from jaxmem._src.jaxprs import source
from jaxmem._src.reports.contents import decisive_bytes
from jaxmem._src.reports.inspect import inspect
from jaxmem._src.sizes import Budget, format_size


def assert_fits(
    fn: Callable[..., Any], args: Sequence[Any], budget: Budget, **inspect_options: Any
) -> None:
    """Checks that the gradient of `fn(*args)`, or `fn` if it is a train step, fits in `budget`.

    The program is compiled, and XLA's own figure decides. Nothing is run, so `args` can be shapes
    of any size. Where the program cannot be compiled, as when it uses the axis of a `vmap` around
    it, the estimate decides, and a `RuntimeWarning` says so.

    >>> import jax, jax.numpy as jnp
    >>> assert_fits(jnp.linalg.norm, (jax.ShapeDtypeStruct((1000,), "float32"),), "1MiB")

    Args:
      fn, args: as for `jaxmem.inspect`.
      budget: bytes, or text such as "2GiB".
      **inspect_options: those of `jaxmem.inspect`, such as `device="a100-40gb"`. With
        `confirm=False` the estimate decides, which is faster but can be half the true figure.
        With `confirm=True` a program that cannot be compiled is an error.

    Raises:
      AssertionError: with the limit, the figure and the largest holders.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    if budget is None:
        raise UsageError('assert_fits needs a budget, such as "2GiB".')
    attempt, failure = functools.partial(inspect, fn, args, budget=budget, **inspect_options), None
    if "confirm" not in inspect_options:
        try:
            report = attempt(confirm=True)
        except UsageError as error:
            failure = error
    if failure or "confirm" in inspect_options:
        report = attempt()  # this fails again if it was not compiling that failed
    if report.peak_bytes is None:
        raise AssertionError(f"[jaxmem] assert_fits failed: there is no gradient.\n\n{report}")
    if report.fits is None:
        raise AssertionError(f"[jaxmem] assert_fits failed: only XLA could tell.\n\n{report}")
    if failure:
        warnings.warn(
            f"jaxmem: assert_fits checked only the estimate for {report.name}, which can be half "
            "the true figure. Pass confirm=False if that is enough. Compiling it failed with: "
            f"{source.summarise(failure)}",
            RuntimeWarning,
            stacklevel=2,
        )
    if not report.fits:
        figure, limit = decisive_bytes(report) or 0, report.budget_bytes or 0
        raise AssertionError(
            f"[jaxmem] assert_fits failed: {report.name} needs {format_size(figure)} "
            f"({figure:,} bytes), and the limit is {format_size(limit)} ({limit:,}).\n\n{report}"
        )
