"""The function sees what the user passed, and what it changes reaches the user's objects."""

import collections
import dataclasses
import gc
import subprocess
import sys
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from flax.core import FrozenDict
from helpers import KIB, assert_close, f32, gradient_peak, import_nnx, rollout
from numpyro.infer import SVI, Trace_ELBO

import jaxmem

W = jnp.linspace(0.1, 0.9, 16)


def rewritten(fn, **options):
    return jaxmem.shrink(fn, 20 * KIB, remedies=["checkpoint-loop"], **options)


def as_written(fn, **options):
    return jaxmem.shrink(fn, "1GiB", **options)


each_wrapper = pytest.mark.parametrize("wrap", [rewritten, as_written, jaxmem.forward_mode])


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@pytest.mark.parametrize(
    "kind", [dict, collections.OrderedDict, lambda x: collections.defaultdict(int, x), FrozenDict]
)
def test_a_mapping_keeps_its_type_and_order_inside_any_node(kind):
    def describe(table):
        return [(type(each).__name__, *map(repr, each)) for each in (table, table["z"])]

    def loss(w, holder):
        (table,) = holder.args
        return w.sum() * table["z"][1] + table["a"], (describe(table), table)

    for wrapped in as_written(loss, has_aux=True), jaxmem.forward_mode(loss, has_aux=True):
        for one in 1, True:
            table = kind({"z": kind({one: 2.0, 0: 3.0}), "a": 4.0})
            value, (seen, returned) = wrapped(W, jax.tree_util.Partial(abs, table))
            assert seen == describe(returned) == describe(table)
            assert_close(value, W.sum() * 2 + 4)


def test_keys_need_not_sort():
    def step(table, x):
        gradient = jax.grad(lambda w: rollout(w * x))(table["w"])
        return {"w": table["w"] - gradient, 0: table[0]}

    report = jaxmem.inspect(step, ({"w": W, 0: W}, 1.0))
    assert [part.label for part in report.roles[0].parts] == ["table['w']: f32[16]"]


@pytest.mark.parametrize(
    ("wrap", "transform"),
    [(rewritten, "grad"), (as_written, "value_and_grad"), (jaxmem.forward_mode, None)],
)
@pytest.mark.filterwarnings("ignore:Using .Module.sow")
def test_an_nnx_model_keeps_its_state(wrap, transform):
    nnx = import_nnx()

    class Net(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.linear, self.norm = nnx.Linear(16, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs)
            self.drop = self.tied = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            h = nnx.jit(lambda drop, h: drop(h))(self.drop, self.norm(self.linear(x)))
            self.sow(nnx.Intermediate, "seen", h.sum())
            return rollout(self.tied(h).mean(0))

    def train(loss):
        model, step = Net(), getattr(nnx, transform)(loss) if transform else loss
        results = [step(model, jnp.outer(W[:3], W) ** 0.5) for _ in range(2)]
        state = nnx.state(model, nnx.Not(nnx.RngKey))
        return jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(results)]), state

    assert_close(train(wrap(Net.__call__)), train(Net.__call__), 1e-2)


@each_wrapper
def test_changes_to_containers_reach_the_users_own(wrap):
    def loss(w, state):
        state["total"] += state["queue"].pop(0)
        state["queue"].append(state["total"] * 2)
        state["moved"] = state.pop("moved")
        state["new"] = {"b": [], "a": state["steps"]}
        state["steps"] += 1
        state.pop("once", None)
        return rollout(w * state["total"])

    def run(fn):
        moved, queue = [W], [jnp.float32(1), jnp.float32(2)]
        state = {"moved": moved, "total": jnp.float32(0), "queue": queue, "steps": 0, "once": W}
        values = [fn(W, state) for _ in range(2)]
        assert (state["moved"] is moved, state["queue"] is queue) == (True, True)
        return list(state), (values, state)

    (order, got), (right_order, want) = run(wrap(loss)), run(loss)
    assert order == right_order
    assert_close(got, want)


@each_wrapper
def test_a_container_that_is_passed_twice_is_changed_as_one(wrap):
    def loss(w, first, second):
        first["n"] += 1
        second["n"] *= 3
        return rollout(w) * first["n"]

    small, one, a, b = wrap(loss), *({"n": jnp.float32(1)} for _ in range(3))
    assert_close([small(W, a, b), small(W, one, one)], [2 * rollout(W), 6 * rollout(W)])
    assert (a["n"], b["n"], one["n"]) == (2, 3, 6)


def test_a_repeated_layer_counts_each_time_and_inspecting_changes_nothing():
    def loss(layers, state, log):
        state["n"] += 1
        log.last = value = sum(jnp.sin(layer["w"]).sum() for layer in layers)
        log.calls += 1
        return value

    state, log = {"n": jnp.int32(0)}, Plain(calls=0)
    tied, apart = [{"w": f32(1024)}] * 4, [{"w": f32(1024)} for _ in range(4)]
    peaks = [jaxmem.inspect(loss, (layers, state, log)).peak_bytes for layers in (tied, apart)]
    assert peaks[0] == peaks[1]
    as_written(loss).plan(tied, state, log)
    assert (state["n"], vars(log)) == (0, {"calls": 0})


@each_wrapper
def test_a_plain_object_is_read_and_written_on_each_call(wrap):
    def loss(w, config):
        config.last = value = rollout(w * config.table + config.shift)
        config.calls += 1
        return value, Plain(inner=Plain(values=[value]))

    small = wrap(loss, has_aux=True)
    config = Plain(shift=0.0, table=np.ones(16, np.float32), calls=0)
    for calls, shift in enumerate([0.0, 0.0, 1.0], 1):
        config.shift = shift
        config.table += 1
        value, aux = small(W, config)
        want = rollout(W * config.table + shift)
        assert_close([value, config.last, *aux.inner.values], [want] * 3)
        assert config.calls == calls


def test_new_arrays_in_a_plain_object_need_no_new_plan_and_are_not_kept():
    small, config = rewritten(lambda w, config: rollout(w * config.table)), Plain(table=W + 1)
    plan, kept = small.plan(W, config), [weakref.ref(config), weakref.ref(config.table)]
    config = Plain(table=W + 2)
    assert small.plan(W, config) is plan
    assert_close(small(W, config), rollout(W * (W + 2)))
    gc.collect()
    assert [each() for each in kept] == [None, None]


def test_a_mutable_object_in_a_static_field_is_read_on_each_call():
    class Model(eqx.Module):
        w: jax.Array
        config: Plain = eqx.field(static=True)

    small, model = rewritten(lambda m: rollout(m.w * m.config.scale)), Model(W, Plain())
    for model.config.scale in 1.0, 2.0:
        assert_close(small(model), rollout(W * model.config.scale))


def test_a_backward_rule_reads_the_object_of_this_call():
    def loss(w, config):
        scaled = jax.custom_vjp(lambda x: x)
        scaled.defvjp(lambda x: (x, None), lambda _, g: (g * config.scale,))
        return rollout(scaled(w))

    small, first = rewritten(loss), Plain(scale=2.0)
    small(W, first)
    first.scale = 3.0
    for config in Plain(scale=2.0), first:
        assert_close(jax.grad(small)(W, config), jax.grad(loss)(W, config))


def test_a_program_with_immutable_arguments_is_traced_once():
    @dataclasses.dataclass(frozen=True)
    class Options:
        activation: object = jax.nn.relu
        types: tuple = (jnp.float32, np.dtype("int8"))

    traces = []
    small = jaxmem.shrink(lambda w, *rest: traces.append(1) or rollout(w), grad=False)
    mlp = eqx.nn.MLP(1, 1, 1, 1, key=jax.random.key(0))
    for _ in range(2):
        small(W, Options(), mlp)
    assert len(traces) == 1


def test_a_program_with_an_nnx_model_is_traced_once():
    nnx, traces = import_nnx(), []
    small = jaxmem.shrink(lambda w, model: traces.append(1) or rollout(w), grad=False)
    for seed in range(2):
        rngs = nnx.Rngs(seed)
        small(W, nnx.Sequential(nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)))
    assert len(traces) == 1


@pytest.mark.parametrize("wrap", [lambda f: jaxmem.shrink(f, 20 * KIB), as_written])
def test_a_ref_is_an_argument_like_any_other(wrap):
    def loss(w, ref):
        ref[...] += 1
        return rollout(w)

    small = wrap(loss)
    for ref in jax.new_ref(jnp.int32(0)), jax.new_ref(jnp.int32(0)):
        assert_close([small(W, ref), jax.grad(small)(W, ref)], [*jax.value_and_grad(rollout)(W)])
        assert ref[...] == 2


def test_a_function_that_fits_runs_once_for_each_call_and_is_planned_again_when_it_grows():
    now, calls = {"steps": 2, "scale": 1.0}, []

    def loss(w):
        calls.append(1)
        return rollout(w * now["scale"], now["steps"])

    small = rewritten(loss)
    plan = small.plan(W)
    now["scale"] = 2.0
    assert (small.plan(W) is plan, plan.remedies) == (True, ())
    for now["steps"] in 400, 2:
        calls.clear()
        assert_close(small(W), rollout(2 * W, now["steps"]))
        assert len(calls) == 1
        assert gradient_peak(lambda w: small(w), W) <= 20 * KIB


def test_a_function_that_fits_computes_with_python_floats_as_python_does():
    small = as_written(lambda w, t, ts: (w.sum() * (t - ts[0]), t / 3), has_aux=True)
    for t in 1e10 + 1, 1e10 + 2:
        assert small(W, t, np.array([1e10])) == (W.sum() * (t - 1e10), t / 3)


def test_a_function_that_fits_may_keep_its_results_in_a_closure():
    log = {}

    def loss(w):
        log["last"] = w.sum()
        return log["last"]

    small = as_written(loss)
    for w in W, 2 * W:
        assert small(w) == log["last"] == w.sum()


def test_a_function_that_fits_may_have_a_rule_that_closes_over_an_argument():
    def loss(w, x, state):
        state.calls += 1
        scaled = jax.custom_jvp(lambda x: x)
        scaled.defjvps(lambda t, *_: t * state.gain * doubled)
        doubled = 2 * state.table["n"] * jax.lax.stop_gradient(w)
        return (w * scaled(x)).sum()

    small, state = as_written(loss), Plain(calls=0, gain=3.0, table={"n": W})
    for _ in range(2):
        assert_close(jax.grad(small, 1)(W, W, state), jax.grad(loss, 1)(W, W, state))
    assert state.calls == 4


def test_svi_sees_data_that_has_changed_in_place():
    traces = []

    def model(data, config):
        traces.append(1)
        mean = numpyro.param("mean", 0.0)
        numpyro.sample("y", dist.Normal(mean, config.scale), obs=float(data.max()))

    stock = SVI(model, lambda *args: None, numpyro.optim.SGD(0.1), Trace_ELBO())
    small, data, config = jaxmem.numpyro.shrink(stock), np.ones(3), Plain(scale=1.0)
    state = small.init(jax.random.key(0), data, config)
    stock.init(jax.random.key(0), data, config)
    for data[0], config.scale in (2.0, 1.0), (3.0, 1.0), (3.0, 2.0):
        assert_close(small.update(state, data, config)[1], stock.update(state, data, config)[1])
    traces.clear()
    small.update(state, data, config)
    # For NumPyro's checks, to find that it reads its data, and to see that nothing has changed.
    assert len(traces) <= 3


def test_shrinking_starts_no_device_but_checks_the_budget():
    script = (
        "import jax, jaxmem, numpyro.infer\n"
        "jaxmem.shrink(abs), jaxmem.shrink(budget='50%')(abs)\n"
        "jaxmem.numpyro.shrink(numpyro.infer.NUTS(abs), '50%')\n"
        "jax.config.update('jax_num_cpu_devices', 2)\n"  # raises once a device is up
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    with pytest.raises(jaxmem.JaxmemError, match="whole device"):
        jaxmem.shrink(budget="150%")


def test_a_class_that_holds_settings_is_read_again():
    class Settings:
        scale = 1.0

    small = jaxmem.forward_mode(lambda x, settings: x * settings.scale)
    small(1.0, Settings)
    Settings.scale = 2.0
    assert small(1.0, Settings) == 2


def test_an_iterator_beside_a_python_float_advances_once_a_call():
    small, numbers = jaxmem.shrink(lambda x, numbers: x * next(numbers), "1GiB"), iter(range(1, 9))
    assert [small(1.0, numbers) for _ in range(3)] == [1, 2, 3]
