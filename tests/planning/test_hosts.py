"""Two real processes under `jax.distributed`, which would hang on different programs."""

import json
import os
import socket
import subprocess
import sys

import pytest

SCRIPT = """
import contextlib, hashlib, json, sys
from unittest import mock
import jax
process, port = map(int, sys.argv[1:])
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_cpu_collectives_implementation", "gloo")
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate")
import jax.numpy as jnp, numpy as np, jaxmem
from jaxmem._src.cost import host
from jaxmem._src.planning import choice
host.capacity = lambda: [2**30, 5 * 2**20][process]

mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
def placed(x, *spec):
    return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, jax.P(*spec)), x.__getitem__)
rng = np.random.default_rng(0)
w, x = placed(rng.normal(size=(8, 512)).astype("f")), placed(rng.normal(size=(8192, 8)).astype("f"), "data")
def loss(w, x):
    return jnp.mean(jnp.sin(jnp.tanh(x @ w) @ w.T @ w) ** 2)
def in_batches(w, x):
    return jaxmem.sum_map(lambda row: loss(w, row), x) / len(x)

want = jax.jit(jax.grad(loss))(w, x)
def outcome(fn):
    jitted = jax.jit(fn)
    is_right = np.allclose(jitted(w, x).addressable_data(0), want.addressable_data(0), atol=1e-3)
    return [bool(is_right), hashlib.sha256(jitted.lower(w, x).as_text().encode()).hexdigest()]

found = {}
for measure in False, True:
    small = jaxmem.shrink(jax.grad(loss), "80%", measure=measure)
    plan = small.plan(w, x)
    found[f"measure={measure}"] = [*outcome(small), plan.budget_bytes, plan.changes, plan.measured]
whole = placed(np.ones(x.shape, "f"))  # the same shapes, and yet another program
found["replicated"] = [True, *(jaxmem.shrink(jax.grad(loss), "80%").plan(w, each).peak_bytes for each in (x, whole))]
found["under jit"] = outcome(jax.grad(jaxmem.shrink(loss, "80%")))
found["a map"] = outcome(jax.grad(in_batches))
with jaxmem.guard(shrink=True):
    found["guarded"] = outcome(jax.grad(loss))
try:  # only the second has a budget that is too small
    jaxmem.shrink(jax.grad(loss, 1), [2**30, 2**10][process]).plan(w, x)
except jaxmem.BudgetError as error:
    found["refused"] = [True, error.budget_bytes]
with mock.patch.object(choice, "choose", side_effect=MemoryError) if process else contextlib.nullcontext():
    try:
        jaxmem.shrink(jax.value_and_grad(in_batches, 1), "80%").plan(w, x)
    except (MemoryError, jaxmem.JaxmemError) as error:
        found["failed"] = ["MemoryError" in repr(error)]
if process == 0:  # what it has asked before, and what is its own, it can plan alone
    jaxmem.shrink(jax.grad(loss), "80%").plan(w, x)
    jaxmem.shrink(loss, "80%").plan(np.ones((8, 512), "f"), np.ones((64, 8), "f"))
print(json.dumps(found))
"""


@pytest.mark.slow
def test_hosts_with_different_memory_make_the_same_programs():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    environment = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
    commands = ([sys.executable, "-c", SCRIPT, process, port] for process in "01")
    both = [subprocess.Popen(each, stdout=subprocess.PIPE, env=environment) for each in commands]
    try:
        outputs = [each.communicate(timeout=300)[0] for each in both]
    finally:
        for each in both:
            each.kill()
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert first == second
    assert all(is_right for is_right, *_ in first.values())
    assert (first["refused"], first["failed"]) == ([True, 2**10], [True])
    assert first["replicated"][1] < first["replicated"][2]
    for measure in False, True:
        _, _, budget, changes, measured = first[f"measure={measure}"]
        assert (budget, bool(changes), measured) == (4 * 2**20, True, measure)
