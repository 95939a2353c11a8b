import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from jax import lax

import jaxmem
from jaxmem._src.cost import device

KIB, MIB = 2**10, 2**20


def import_nnx():
    """Skips the test where Flax lags JAX: NNX 0.12.12 cannot be imported with JAX 0.12.2."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def use_device(monkeypatch, rules=device.CPU, **changes):
    """Makes jaxmem plan by these rules, while JAX still compiles for the CPU."""
    monkeypatch.setitem(device._BY_PLATFORM, "cpu", dataclasses.replace(rules, **changes))


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def rollout(w, steps=400):
    """Keeps two vectors for each step, and has as many parameters as `w`."""
    return lax.fori_loop(0, steps, lambda i, u: u + 0.01 * jnp.sin(u * w), w).mean()


def coupled(w, steps=400):
    """As `rollout`, but no element is on its own, so that forward mode does not help."""
    return lax.fori_loop(0, steps, lambda i, u: u + 0.01 * jnp.sin(u[::-1] * w), w).mean()


def few_parameters(theta, width=4096, steps=400):
    def step(i, u):
        return u + 0.01 * (theta[0] * jnp.sin(u) - theta[1] * u)

    return lax.fori_loop(0, steps, step, jnp.linspace(0.1, 1.0, width)).mean()


W = jnp.linspace(0.1, 0.9, 4096)
THETA = jnp.array([0.7, 0.3])


def xla_memory(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis()


def gradient_peak(fn, *args, **options):
    """XLA's figure, got without jaxmem."""
    memory = xla_memory(jax.value_and_grad(fn, **options), *args)
    return (
        memory.temp_size_in_bytes
        + memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        - memory.alias_size_in_bytes
    )


def assert_close(got, want, tolerance=1e-4):
    """Same structure and types, and each leaf within `tolerance` of its largest entry."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = a.astype(np.complex128), b.astype(np.complex128)
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max(initial=1e-6))


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    (number,) = [n for n, line in enumerate(lines, first) if text in line]
    return number


def codes(report):
    return [finding.code for finding in report.findings]


def recommended(report):
    (option,) = [option for option in report.options if option.recommended]
    return option


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking an example would take hours of compiling
        suppress_health_check=list(HealthCheck),
    )


def shrunk(fn, args, remedies, saving=0.6, **options):
    """`fn` within a part of what it needs as written, and certain to be rewritten so."""
    peak = jaxmem.shrink(fn, "1GiB", remedies=[], **options).plan(*args).peak_bytes
    small = jaxmem.shrink(fn, int(saving * peak), remedies=remedies, **options)
    assert small.plan(*args).remedies == tuple(remedies)
    return small
