"""Reach JAX's private names when they are used, and say so clearly if one has gone."""

import contextlib
import os
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax

from jaxmem._src.errors import JaxmemError

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
VERSION: tuple[int, ...] = jax.__version_info__[:2]


class MissingName(JaxmemError, AttributeError):
    """This JAX lacks a private name. It is an `AttributeError`, so `hasattr` returns False."""


class Private:
    """Stands for a module in `jax._src`, such as "core", or for a name in one: "core:Trace"."""

    def __init__(self, name: str) -> None:
        vars(self).update(_name=f"jax._src.{name}", _found=None)

    def _resolved(self) -> Any:
        if self._found is None:
            vars(self)["_found"] = pkgutil.resolve_name(self._name + ":" * (":" not in self._name))
        return self._found

    def __getattr__(self, attribute: str) -> Any:
        try:
            return getattr(self._resolved(), attribute)
        except (ImportError, AttributeError) as error:
            raise MissingName(
                f"This feature of jaxmem needs {self._name}.{attribute}, which JAX "
                f"{jax.__version__} does not have. Upgrade jaxmem, or install an earlier JAX."
            ) from error

    def __setattr__(self, attribute: str, value: Any) -> None:
        setattr(self._resolved(), attribute, value)


_jax = Private("lib:_jax")
ad = Private("interpreters.ad")
ad_util = Private("ad_util")
api = Private("api")
batching = Private("interpreters.batching")
checkify = Private("checkify")
compiler = Private("compiler")
config = Private("config")
core = Private("core")
debugging = Private("debugging")
dispatch = Private("dispatch")
distributed = Private("distributed")
lax_internal = Private("lax.lax")
literals = Private("literals")
mesh = Private("mesh")
mlir = Private("interpreters.mlir")
monitoring = Private("monitoring")
partial_eval = Private("interpreters.partial_eval")
path = Private("path")
pjit = Private("pjit")
pxla = Private("interpreters.pxla")
sharding_impls = Private("sharding_impls")
source_info_util = Private("source_info_util")
state = Private("state")
util = Private("util")
xla_bridge = Private("xla_bridge")


@contextlib.contextmanager
def if_there(hook: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Enters a hook that jaxmem can do without, unless its function has gone from JAX."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(MissingName):
            stack.enter_context(hook())
        yield
