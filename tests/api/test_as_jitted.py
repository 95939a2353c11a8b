"""A shrunk program stands in for the result of `jax.jit`."""

import collections
import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from helpers import MIB, W, assert_close, coupled

import jaxmem
from jaxmem._src.cost import logs


def step(w, steps=400):
    return w - jax.grad(coupled)(w, steps)


def python_calls(fn, *args):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(frame) if event == "call" else None)
    try:
        fn(*args)
    finally:
        sys.setprofile(None)
    return len(calls)


def test_what_is_lowered_is_the_plan_with_its_donation():
    small = jaxmem.shrink(step, "2MiB", donate_argnums=0)
    compiled = small.lower(W).compile()
    memory = compiled.memory_analysis()
    assert (memory.temp_size_in_bytes < 2 * MIB, memory.alias_size_in_bytes) == (True, W.nbytes)
    assert_close(compiled(W + 0), step(W))
    assert small.eval_shape(W).shape == small.trace(W).out_info.shape == W.shape


def test_an_int_is_static_in_what_is_lowered():
    compiled = jaxmem.shrink(step, "2MiB").lower(W, steps=300).compile()
    assert_close(compiled(W), step(W, 300))


def test_a_jitted_functions_compiler_options_are_lowered_too():
    jitted = jax.jit(step, compiler_options={"xla_backend_optimization_level": 0})
    assert_close(jaxmem.shrink(jitted, "2MiB").lower(W).compile()(W), step(W))


def test_it_is_exported():
    exported = jax.export.export(jaxmem.shrink(step, "2MiB"))(W)
    assert_close(exported.call(W), step(W))


def test_a_symbolic_shape_gets_a_clear_error():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32")
    with pytest.raises(jaxmem.JaxmemError, match="symbolic"):
        jax.export.export(jaxmem.shrink(step, "2MiB"))(shape)


def test_a_wrapper_does_not_inherit_its_lower():
    small = jaxmem.shrink(coupled, "2MiB")
    assert not hasattr(functools.wraps(small)(lambda w: w), "lower")
    assert_close(jax.jit(jax.grad(small)).lower(W).compile()(W), jax.grad(coupled)(W))


def test_the_python_of_a_call_does_not_grow_with_its_leaves():
    def update(state):
        return jax.tree.map(jnp.sin, state), {"z": 1.0 * state["0"]["b"], "a": "text"}

    counts = []
    for layers in 2, 100:
        small = jaxmem.shrink(update, "1GiB")
        state = {str(i): {"w": jnp.ones(3), "b": jnp.ones(2)} for i in range(layers)}
        for _ in range(3):
            state, logged = small(state)
        counts.append(python_calls(small, state))
        assert [*logged.items()][1] == ("a", "text")
    assert counts[0] == counts[1]


Options = collections.namedtuple("Options", "scale power")
CHANGES = {
    "order": lambda: ({"b": W[:2], "a": W[2:4]}, Options(2.0, 1)),
    "shape": lambda: ({"a": W[:3], "b": W[3:6]}, Options(2.0, 1)),
    "dtype": lambda: ({"a": jnp.arange(2), "b": jnp.arange(2)}, Options(2.0, 1)),
    "float": lambda: ({"a": W[:2], "b": W[2:4]}, Options(3.0, 1)),
    "int": lambda: ({"a": W[:2], "b": W[2:4]}, Options(2.0, 2)),
    "bool": lambda: ({"a": W[:2], "b": W[2:4]}, Options(2.0, True)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_repeated_call_sees_what_has_changed(change):
    def stacked(table, options):
        rows = jnp.stack([*table.values()]) ** int(options.power) * options.scale
        return {"rows": rows, "is_bool": jnp.array(options.power is True)}

    small = jaxmem.shrink(stacked, "1GiB")
    for args in [({"a": W[:2], "b": W[2:4]}, Options(2.0, 1))] * 2 + [CHANGES[change]()] * 2:
        assert_close(small(*args), stacked(*args))
        assert [*small(*args)] == ["rows", "is_bool"]


def test_a_repeated_call_sees_a_static_float():
    small = jaxmem.shrink(jax.jit(lambda x, k: (x * k, x), static_argnums=1), "1GiB")
    assert [float(small(jnp.ones(()), k)[0]) for k in (2.0, 2.0, 3.0)] == [2, 2, 3]


@pytest.mark.slow
def test_planning_leaves_the_caches_of_other_functions_valid():
    script = """if True:
        import jax, jax.numpy as jnp, jaxmem
        traces = []
        other = jax.jit(lambda x: traces.append(x) or x)
        other(1.0)
        loss = lambda w: jax.lax.fori_loop(0, 500, lambda i, u: jnp.sin(u[::-1] * w), w).sum()
        jaxmem.shrink(loss, "1MiB", measure=True).plan(jnp.ones(2048))
        other(1.0)
        assert len(traces) == 1
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_xlas_messages_are_dropped_and_other_text_is_not(capfd, monkeypatch):
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "1")
    with logs.withheld():
        os.write(2, b"W1231 13:43:24.640317   11890 hlo_rematerialization.cc:74] Can't reduce\n")
        os.write(2, b"epoch 3\n")
        os.write(
            2, b"2026-01-02 10:00:00.1: E xla/slow_operation_alarm.cc:73] \n****\n[Compiling f]\n"
        )
    os.write(2, b"done\n")
    assert capfd.readouterr().err == "epoch 3\ndone\n"
