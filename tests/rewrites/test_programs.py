"""`shrink` and `inspect` on programs that are run as they are: steps, samplers and Jacobians."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    KIB,
    MIB,
    W,
    assert_close,
    codes,
    f32,
    gradient_peak,
    import_nnx,
    recommended,
    rollout,
    xla_memory,
)
from jax import lax
from jax.experimental import io_callback

import jaxmem
from jaxmem._src.calls import tracing
from jaxmem._src.calls.arguments import Call
from jaxmem._src.calls.transforms import Transform
from jaxmem._src.cost.device import default_device
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.problem import Problem
from jaxmem._src.planning.search import Search
from jaxmem._src.rewrites.registry import remedies_named

X = jnp.sin(jnp.arange(512 * 32.0)).reshape(512, 32)
WEIGHTS = [0.2 * jnp.cos(jnp.arange(32 * 32.0) * (i + 1)).reshape(32, 32) for i in range(24)]


def peak_of(fn, *args):
    memory = xla_memory(fn, *args)
    whole = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    return whole - memory.alias_size_in_bytes


def checked(fn, args, saving, remedies=None):
    """The plan of `fn` in a part of its memory, after comparing its results and its real peak."""
    budget = int(saving * peak_of(fn, *args))
    small = jaxmem.shrink(fn, budget, remedies=remedies)
    assert peak_of(small, *args) <= budget
    assert_close(small(*args), jax.jit(fn)(*args), 1e-3)
    return small.plan(*args)


def sgd(loss):
    def step(params, *batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), value

    return step


def mlp(weights, x):
    for w in weights:
        x = x + jax.nn.gelu(x @ w)
    return jnp.mean(x**2)


def batch_normed(weights, x):
    for w in weights:
        h = x @ w
        x = x + jnp.tanh((h - h.mean(0)) / jnp.sqrt(h.var(0) + 1e-3))
    return jnp.mean(x**2)


def recurrent(w, steps=211, reverse=False):
    """With inputs and outputs that have gradients, and an int in the carry."""

    def step(carry, x):
        u, count = carry
        u = u + 0.02 * jnp.sin(u * w + x + count / 50) * jnp.cos(u)
        return (u, count + 1), u[:2] * x

    (u, _), ys = lax.scan(step, (w, 0), w[0] * jnp.linspace(0, 1, steps), reverse=reverse)
    return jnp.mean(u**2) + jnp.mean(ys**2)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("schedule", ["each step", "in blocks", "checkpoints"])
def test_a_forward_and_a_backward_scan_share_a_schedule(schedule, reverse):
    """Each rung is taken from the search, which for a budget would pick only the fastest."""
    step = sgd(functools.partial(recurrent, reverse=reverse))
    program, peak = tracing.trace(Call.of(step, [W], {})), peak_of(step, W)
    problem = Problem(program, Transform(), default_device(), Allowance(int(0.03 * peak)))
    (search := Search(problem.changing(remedies=remedies_named("checkpoint-loop")))).extend()
    rewrite = next(c.rewrite for c in search.candidates if schedule in c.rewrite.summary)
    assert "scan at test_programs.py" in rewrite.details[0]
    most = {"each step": 0.5, "in blocks": 0.11, "checkpoints": 0.05}[schedule]
    assert peak_of(rewrite.fn, W) <= most * peak
    assert_close(jax.jit(rewrite.fn)(W), jax.tree.leaves(jax.jit(step)(W)))


def nested(w):
    return lax.fori_loop(0, 9, lambda i, u: u * (1 + 0.1 * rollout(u * w, 90)), w).mean()


def through_a_clipping_rule(w):
    def simulate(u):
        return lax.fori_loop(0, 200, lambda i, u: u + 0.01 * jnp.sin(jnp.roll(u, 1)) ** 3, u)

    clipped = jax.custom_vjp(simulate)
    clipped.defvjp(lambda w: jax.vjp(simulate, w), lambda pull, g: (jnp.clip(*pull(g), -1, 1.1),))
    return clipped(w).sum()


def sampler(w):
    def leapfrog(state):
        return state[0] + 1, state[1] - jax.grad(rollout)(state[1], 100)

    return jax.vmap(lambda w: lax.while_loop(lambda s: s[0] < 1 + 3 * w[0], leapfrog, (0, w))[1])(
        jnp.stack([w, w[::-1]])
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "saving"),
    [
        (jax.grad(nested), 0.03),
        (jax.grad(through_a_clipping_rule), 0.2),
        (sampler, 0.2),
        (lambda w: jax.vmap(jax.grad(jax.jit(recurrent)), 1, 1)(jnp.stack([w, w / 2], 1)), 0.2),
        (lambda w: jax.hessian(lambda t: recurrent(t[0] * w + t[1]))(w[:2]), 0.2),
        (jax.grad(jax.checkpoint(recurrent)), 0.2),
    ],
    ids=["nested", "custom_vjp", "sampler", "vmap of jit", "hessian", "checkpoint"],
)
def test_pairs_are_found_wherever_they_stand(fn, saving):
    assert checked(fn, (W,), saving, ["checkpoint-loop"]).remedies == ("checkpoint-loop",)


def test_a_batch_is_tiled_through_both_passes_with_nothing_computed_twice():
    step = sgd(mlp)
    assert checked(step, (WEIGHTS[:4], X), 0.3).remedies == ("tile",)
    small = jaxmem.shrink(step, int(0.3 * peak_of(step, WEIGHTS[:4], X)))
    products = [
        jax.jit(f).lower(WEIGHTS[:4], X).as_text().count("dot_general") for f in (step, small)
    ]
    assert products[0] == products[1]


@pytest.mark.slow
@pytest.mark.parametrize("saving", [0.6, 0.35])
def test_a_coupled_batch_is_recomputed_in_segments(saving):
    plan = checked(sgd(batch_normed), (WEIGHTS, X), saving, ["checkpoint-segments"])
    assert plan.remedies == ("checkpoint-segments",)


@pytest.mark.slow
def test_segments_are_cut_inside_a_loop_and_for_each_of_two_gradients():
    def two_players(weights, x):
        def step(weights, _):
            weights, first = sgd(batch_normed)(weights, x)
            return sgd(batch_normed)(weights, x * first)

        return lax.scan(step, weights, length=2)

    checked(two_players, ([w / 9 for w in WEIGHTS[:16]], X), 0.7, ["checkpoint-segments"])


def neighbours(x):
    return jnp.argsort(jnp.abs(x[:, None] - x), axis=1)[:, 1:3]


def test_a_function_with_integer_results_needs_no_option():
    assert checked(neighbours, (X.ravel()[:700],), 0.1).remedies == ("tile",)


@pytest.mark.parametrize("how", ["donate_argnums", "jit"])
@pytest.mark.parametrize("budget", ["1MiB", "1GiB"])
def test_donation_and_static_arguments_are_honoured(how, budget):
    traces = []

    def step(w, steps, count):
        traces.append(count)
        return w - jax.grad(rollout)(w, steps) / count

    if how == "jit":
        small = jaxmem.shrink(jax.jit(step, static_argnums=1, donate_argnums=0), budget)
    else:
        small = jaxmem.shrink(step, budget, donate_argnums=0)
    for count in (2, 3) if how == "jit" else (3, 3):
        new = small(old := W + 0, 300, count)
    assert (old.is_deleted(), len(traces)) == (True, 1)
    assert_close(new, step(W, 300, 3))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_the_shardings_of_a_jitted_step_are_kept(kind):
    mesh = jax.make_mesh((4,), ("rows",), (getattr(jax.sharding.AxisType, kind),))
    rows = jax.NamedSharding(mesh, jax.P("rows"))
    with jax.set_mesh(mesh):
        w = jax.device_put(W, rows)
        step = jax.jit(
            lambda w: (w - jax.grad(rollout)(w), 0 * w), in_shardings=rows, out_shardings=rows
        )
        small = jaxmem.shrink(step, "400KiB")
        assert [x.sharding.spec for x in small(w)] == [jax.P("rows")] * 2
        assert_close(small(w), step(w))
        assert peak_of(small, w) <= 400 * KIB


def test_an_nnx_step_updates_in_place():
    nnx = import_nnx()

    def step(model, optimiser, x):
        value, grads = nnx.value_and_grad(lambda model: rollout(model(x).mean(0).repeat(64)))(model)
        optimiser.update(model, grads)
        return value

    def train(step):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.Linear(32, 32, rngs=rngs),
            nnx.BatchNorm(32, rngs=rngs),
            nnx.relu,
            nnx.Dropout(0.5, rngs=rngs),
        )
        optimiser = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
        values = [step(model, optimiser, X[:64]) for _ in range(3)]
        return values, nnx.state(model, nnx.Not(nnx.RngKey)), int(optimiser.step[...])

    for fn in step, nnx.jit(step):
        assert_close(train(jaxmem.shrink(fn, "1MiB")), train(nnx.jit(step)), 1e-2)


def test_a_filtered_equinox_step():
    @eqx.filter_jit
    def step(model, x):
        grads = eqx.filter_grad(lambda model: jnp.mean(jax.vmap(model)(x) ** 2))(model)
        return eqx.apply_updates(model, grads)

    model = eqx.nn.MLP(32, 1, 64, 3, jax.nn.gelu, key=jax.random.key(0))
    small = jaxmem.shrink(step, "600KiB")
    assert small.plan(model, X).remedies == ("tile",)
    assert_close(*(eqx.filter(fn(model, X), eqx.is_array) for fn in (small, step)))


@pytest.mark.parametrize("budget", ["1MiB", "300KiB"])
def test_side_effects_happen_once(budget):
    log = []

    def loss(w):
        def body(i, u):
            jax.debug.callback(lambda i: log.append(int(i)), i, ordered=True)
            return u + 0.01 * jnp.sin(u * w)

        return lax.fori_loop(0, 100, body, w).mean()

    def step(w):
        new, value = sgd(loss)(w)
        io_callback(lambda value: log.append(-1), None, value, ordered=True)
        return new, value

    got = jaxmem.shrink(step, budget)(W)
    jax.effects_barrier()
    assert log == [*range(100), -1]
    assert_close(got, step(W))


def test_a_step_may_update_a_ref():
    def step(ref, scale):
        ref[...] -= scale * jax.grad(rollout)(ref[...])

    ours, theirs = jax.new_ref(W), jax.new_ref(W)
    jaxmem.shrink(step, "1MiB")(ours, 100.0)
    step(theirs, 100.0)
    assert_close(ours[...], theirs[...])
    with pytest.raises(jaxmem.JaxmemError, match="uses a ref"):
        jax.jvp(lambda scale: jaxmem.shrink(step, "1MiB")(ours, scale), (1.0,), (1.0,))


clipped = jax.custom_vjp(lambda x: x)
clipped.defvjp(lambda x: (x, None), lambda _, ct: (jnp.clip(ct, -0.5, 0.5),))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(lambda x: f(x, 1.0).sum()),
        lambda f: jax.grad(lambda x: jax.jit(f)(x, 1.0).sum()),
        lambda f: jax.grad(lambda x: jax.vmap(f, (None, 0))(x, jnp.array([1.0, 2.0])).sum()),
    ],
)
def test_a_derivative_taken_after_all_has_the_custom_rules(transform):
    def fn(x, scale):
        y = clipped(x)
        return jnp.sort(jnp.abs(y[:, None] - 2 * scale * y), axis=1)[:, 1:4].sum(1) / 9

    x = X.ravel()[:300]
    small = jaxmem.shrink(fn, "200KiB", grad=False)
    assert small.plan(x, 1.0).remedies == ("tile",)
    assert_close(transform(small)(x), transform(fn)(x))


def test_a_derivative_taken_after_all_passes_a_ref_that_starts_from_a_constant():
    def fn(x):
        ref = jax.new_ref(jnp.zeros_like(x))
        ref[...] = clipped(x)
        return jnp.tanh(jnp.exp(jnp.outer(ref[...], x)) @ x).sum()

    def of_lanes(fn):
        return lambda x: jax.vmap(fn)(jnp.stack([x, x / 2])).sum()

    small, x = jaxmem.shrink(fn, "200KiB", grad=False), X.ravel()[:400]
    assert_close(*(jax.jit(jax.grad(each))(x) for each in (small, fn)))
    assert_close(*(jax.jit(jax.grad(of_lanes(each)))(x) for each in (small, fn)))


@pytest.mark.skipif(jax.__version_info__ < (0, 8), reason="vjp has no with_refs")
@pytest.mark.parametrize(("budget", "words"), [("1MiB", "in blocks"), ("150KiB", "checkpoints")])
def test_a_gradient_that_is_added_to_a_ref_a_layer_at_a_time(budget, words):
    def loss(layers):
        start = jnp.linspace(0, 1, 2048).reshape(-1, 4)
        return lax.scan(lambda u, w: (u + 0.01 * jnp.sin(u * w), None), start, layers)[0].sum()

    def step(layers):
        total = jax.new_ref(jnp.cos(layers))
        jax.vjp(loss, layers)[1].with_refs(total)(1.0)
        first = total[...]
        jax.vjp(loss, 2 * layers)[1].with_refs(total)(1.0)
        return first, total[...]

    layers, small = jnp.sin(jnp.arange(1612.0)).reshape(-1, 4), jaxmem.shrink(step, budget)
    assert words in str(small.plan(layers))
    assert_close(small(layers), jax.jit(step)(layers))


def residuals(w):
    """One array with a derivative in it, as a step has. It could as well be a batch of losses."""
    return jax.grad(lambda x: jnp.sin(x * rollout(w)).sum())(w[:3]) ** 2


def test_what_could_be_a_loss_gets_its_gradient_planned_if_one_is_taken():
    small = jaxmem.shrink(residuals, "1MiB")
    assert not small.plan(W).grad
    assert gradient_peak(lambda w: small(w).sum(), W) <= MIB
    assert_close(*(jax.grad(lambda w, fn=fn: fn(w).sum())(W) for fn in (small, residuals)))
    tight = jaxmem.shrink(residuals, "100KiB", remedies=["checkpoint-loop"])
    with pytest.warns(RuntimeWarning, match="differentiated after all"):
        jax.eval_shape(jax.grad(lambda w: tight(w).sum()), W)


def curve(p):
    t = np.linspace(0, 1, 2000, dtype=np.float32)
    return jnp.sin(p[0] * t + p[1]) * jnp.exp(-p[2] * t)


@pytest.mark.parametrize(
    ("fn", "kind"),
    [
        (jax.hessian(rollout), "program"),
        (jax.jit(jax.jacfwd(jnp.sin)), "program"),
        (neighbours, "program"),
        (lambda w: (w, w), "program"),
        (lambda w: w - jax.grad(rollout)(w), "program"),
        (lambda w: jnp.sum(jax.grad(rollout)(w) ** 2), "gradient"),
        (lambda w: jax.jvp(jnp.sin, (w,), (w,))[1], "gradient"),
        (curve, "gradient"),
    ],
)
def test_inspect_and_shrink_guess_alike(fn, kind):
    assert jaxmem.inspect(fn, (W[:3],)).kind == kind
    assert jaxmem.shrink(fn, "1GiB").plan(W[:3]).grad == (kind == "gradient")


def test_where_the_value_is_the_trouble_it_says_so():
    def distances(x):
        return jnp.sort(jnp.abs(x[:, None] - x), axis=1)[:, 1]

    assert "grad=False" in jaxmem.inspect(distances, (f32(4000),), budget="1MiB").notes[-1]
    with pytest.raises(jaxmem.BudgetError, match="grad=False"):
        jaxmem.shrink(distances, "1MiB", remedies=[]).plan(f32(4000))


def test_a_loss_with_a_loop_in_a_custom_vjp_is_checkpointed():
    option = recommended(jaxmem.inspect(through_a_clipping_rule, (W,), budget="1MiB"))
    assert option.how == 'jaxmem.shrink(through_a_clipping_rule, "1MiB")'
    # The rule is not linear, so it has to see the real cotangent.
    pair = eval(option.how), through_a_clipping_rule
    assert_close(*(jax.value_and_grad(lambda w, f=f: 1e4 * f(w))(W) for f in pair))


def test_the_line_to_type_names_the_users_own_function():
    def line(report):
        return recommended(report).how.removeprefix("jaxmem.shrink(")

    inspect = functools.partial(jaxmem.inspect, budget="2MiB")
    assert line(inspect(jax.jacrev(curve), (W[:3],))) == 'jax.jacrev(curve), "2MiB")'
    assert line(inspect(jax.jit(jax.grad(rollout)), (W,))) == 'jax.jit(jax.grad(rollout)), "2MiB")'
    assert line(inspect(sgd(rollout), (W,), donate_argnums=0)) == 'step, "2MiB", donate_argnums=0)'
    gradient = jax.grad(rollout)
    assert line(inspect(gradient, (W,))) == 'gradient, "2MiB")'


def test_a_jacobian_in_the_wrong_mode_is_named_with_the_other_modes_figure():
    def wide(x):
        return jnp.cumsum(jnp.sin(x))[-2:]

    @jax.jit
    def gauss_newton(p):
        jacobian = jax.jacrev(curve)(p)
        return p, jnp.linalg.solve(jacobian.T @ jacobian, jacobian.T @ curve(p))

    gauss_newton.lower(W[:3])  # so that its trace is cached
    for fn, x, other in (
        (gauss_newton, W[:3], "jacfwd(curve)"),
        (jax.jacfwd(wide), W, "jacrev(wide)"),
    ):
        finding = jaxmem.inspect(fn, (x,), budget="4MiB").findings[0]
        assert (finding.code, f"jax.{other} gives" in finding.message) == ("jacobian-mode", True)
    square = jax.jacfwd(lambda x: jnp.cumsum(jnp.sin(x)))
    assert "jacobian-mode" not in codes(jaxmem.inspect(square, (W,), budget="4MiB"))
