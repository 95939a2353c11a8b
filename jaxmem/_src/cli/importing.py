"""Wait for the user's code to import JAX, so that the environment variables that it sets count."""

from collections.abc import Callable

import wrapt


def after_jax(install: Callable[[], None]) -> None:
    """Calls `install`, which puts a guard to work, once JAX has been imported."""
    wrapt.register_post_import_hook(lambda _: install(), "jax")
    # If it is NumPyro that imports JAX, the guard comes too late to see that import end.
    wrapt.register_post_import_hook(_cover_numpyro, "numpyro")


def _cover_numpyro(_: object) -> None:
    from jaxmem._src.guard import guarding

    guarding.hooks.cover_numpyro()
