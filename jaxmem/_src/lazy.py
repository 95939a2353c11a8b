"""Make `jaxmem.numpyro` work after `import jaxmem`, without importing NumPyro until then."""

import importlib
from types import ModuleType


def import_on_first_use(name: str) -> ModuleType:
    if name != "numpyro":
        raise AttributeError(f"module 'jaxmem' has no attribute {name!r}")
    return importlib.import_module("jaxmem.numpyro")
