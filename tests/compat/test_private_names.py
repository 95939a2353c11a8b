"""A private name that a later JAX drops ends one feature, and not jaxmem."""

import subprocess
import sys

import pytest

import jaxmem
from jaxmem._src.compat.private import Private

SCRIPT = """
import sys, jax, jax.extend, jax.experimental.topologies, jax.numpy as jnp
for name in "checkify", "monitoring", "compiler", "literals", "path":
    sys.modules[f"jax._src.{name}"] = None
import jaxmem
def loss(rate):
    return jax.lax.fori_loop(0, 500, lambda i, x: jnp.sin(rate * x), jnp.ones(20_000)).sum()
assert jnp.allclose(jax.grad(jaxmem.shrink(loss, "8MiB"))(1.0), jax.grad(loss)(1.0), rtol=1e-3)
try:
    with jaxmem.watch():
        pass
except jaxmem.JaxmemError as error:
    print(error)
"""


def test_shrink_works_without_the_modules_that_other_features_need():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    assert "This feature of jaxmem needs jax._src.monitoring" in printed


@pytest.mark.parametrize("module", ["core", "no_such_module", "core:NoSuchClass"])
def test_a_missing_name_is_named_in_the_error(module):
    assert not hasattr(Private(module), "gone")
    with pytest.raises(jaxmem.JaxmemError, match=f"{module}.gone, which JAX .* does not have"):
        _ = Private(module).gone
