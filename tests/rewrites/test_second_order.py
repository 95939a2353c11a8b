"""Second derivatives as they are written: of loops, inside solvers, and of graphs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KIB, MIB, assert_close, codes, line_of, xla_memory
from jax import lax
from jax.scipy.sparse.linalg import cg

import jaxmem
from jaxmem._src.jaxprs import source, walk
from jaxmem._src.rewrites import inside

K, V = jnp.linspace(-1, 1, 512), jnp.cos(jnp.arange(512.0))


def reaction(k, steps=403):
    def step(u, t):
        u = u + 0.2 * jax.nn.sigmoid(k) * (jnp.roll(u, 1) - u) + 0.01 * u * (t - u)
        return u, u

    return lax.scan(step, jnp.linspace(0, 1, len(k)), jnp.linspace(0, 1, steps))


def last_state(k):
    return (reaction(k)[0] ** 2).sum()


def trajectory(k):
    return ((reaction(k)[1] - 0.5) ** 2).mean(0).sum()


def in_a_branch(k):
    return lax.cond(k[0] < 1, last_state, jnp.sum, k)


def on_each_device(k):
    mesh = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,))
    own = jax.shard_map(
        lambda k: last_state(k)[None],
        mesh=mesh,
        in_specs=jax.P("i"),
        out_specs=jax.P("i"),
        check_vma=False,
    )
    return own(k).sum()


def reverse_twice(f):
    return lambda k, v: jax.grad(lambda k: jnp.vdot(jax.grad(f)(k), v))(k)


def forward_over_reverse(f):
    return lambda k, v: jax.jvp(jax.grad(f), (k,), (v,))[1]


def reverse_over_forward(f):
    return lambda k, v: jax.grad(lambda k: jax.jvp(f, (k,), (v,))[1])(k)


def newton(f):
    def step(k, v):
        slope, product = jax.linearize(jax.grad(f), k)
        return cg(lambda x: product(x) + 9 * x, slope + v, maxiter=2)[0]

    return step


def newton_by_jvp(f):
    return lambda k, v: cg(lambda x: forward_over_reverse(f)(k, x) + 9 * x, v, maxiter=2)[0]


@pytest.mark.parametrize(
    ("order", "f", "budget"),
    [
        (reverse_twice, last_state, 700 * KIB),
        (reverse_twice, last_state, 250 * KIB),
        (reverse_twice, trajectory, 700 * KIB),
        (reverse_twice, in_a_branch, 700 * KIB),
        (forward_over_reverse, on_each_device, 700 * KIB),
        (newton, last_state, 700 * KIB),
        (newton_by_jvp, last_state, 700 * KIB),
    ],
)
@pytest.mark.slow
def test_no_pass_of_a_loop_keeps_all_its_steps(order, f, budget):
    assert budget < 403 * K.nbytes
    small = jaxmem.shrink(order(f), budget, grad=False)
    assert_close(small(K, V), jax.jit(order(f))(K, V), 1e-3)
    assert "checkpoint" in small.plan(K, V).changes[-1]


def descent(k):
    return k - jax.grad(last_state)(k)


def advance(k):
    return reaction(k)[0]


def on_even_steps(f):
    return lambda i, k: lax.cond(i % 2 == 0, f, jnp.sin, k)


@pytest.mark.parametrize(
    ("step", "count"),
    [
        (lambda i, k: advance(k), 1),
        (on_even_steps(advance), 3),
        (lambda i, k: descent(k), 3),
        pytest.param(lambda i, k: descent(k), 1, marks=pytest.mark.slow),
        pytest.param(on_even_steps(descent), 3, marks=pytest.mark.slow),
    ],
    ids=["one step", "a branch", "meta-learning", "one step of that", "a branch of that"],
)
def test_a_scan_within_a_step_of_another_is_checkpointed(step, count):
    program = jax.grad(lambda k: lax.fori_loop(0, count, step, k) @ V)
    small = jax.jit(jaxmem.shrink(program, 700 * KIB, grad=False)).lower(K).compile()
    assert small.memory_analysis().temp_size_in_bytes < 700 * KIB < 403 * K.nbytes
    assert_close(small(K), jax.jit(program)(K), 1e-3)


def test_a_loop_is_not_said_to_hold_only_its_steps_if_one_step_holds_more():
    def label(step):
        def loss(k):
            return lax.fori_loop(0, 3, step, k) @ V

        return jaxmem.inspect(loss, (K,), confirm=False).holders[0].label

    assert label(lambda i, k: advance(k)).endswith("kept for the backward pass")
    assert label(jax.checkpoint(lambda i, k: advance(k))).endswith("and the work of one step")


@pytest.mark.slow
def test_a_newton_step_by_lineax():
    lineax = pytest.importorskip("lineax")

    def step(k, v):
        gradient = jax.grad(lambda k: last_state(k) + 9 * k @ k)
        tag = lineax.positive_semidefinite_tag
        hessian = lineax.JacobianLinearOperator(lambda k, _: gradient(k), k, tags=tag)
        return lineax.linear_solve(hessian, v, lineax.CG(1e-3, 1e-3)).value

    small = jaxmem.shrink(step, "700KiB", grad=False)
    assert f"while_loop at test_second_order.py:{line_of(step, '.CG(')}" in str(small.plan(K, V))
    assert_close(small(K, V), jax.jit(step)(K, V), 1e-3)
    # A derivative of it is still by lineax's own rule.
    slopes = (jax.jit(jax.grad(lambda v, f=f: f(K, v).sum()))(V) for f in (small, step))
    assert_close(*slopes, 1e-3)


def at_the_minimum(rate, k):
    """A value whose gradient comes from the implicit function theorem."""

    def iterate(f, x):
        return lax.fori_loop(0, 3, lambda i, x: x - f(x) / 18, x)

    def solve(g, y):
        return lax.custom_linear_solve(
            g, y, lambda g, y: iterate(lambda x: g(x) - y, y / 18), symmetric=True
        )

    slope = jax.grad(lambda x: last_state(x) + (9 + rate) @ (x - k) ** 2)
    return lax.custom_root(slope, k, iterate, solve) @ V


@pytest.mark.slow
@pytest.mark.parametrize("is_loss", [True, False])
def test_loops_within_a_root_finder_are_checkpointed(is_loss):
    plain = jax.grad(at_the_minimum)
    small = jaxmem.shrink(at_the_minimum if is_loss else plain, 700 * KIB, grad=is_loss)
    small = jax.jit(jax.grad(small) if is_loss else small).lower(V, K).compile()
    assert small.memory_analysis().temp_size_in_bytes < 700 * KIB < 403 * K.nbytes
    assert_close(small(V, K), jax.jit(plain)(V, K), 1e-3)


@pytest.mark.slow
def test_a_rewritten_root_finder_is_still_differentiated_by_its_rule():
    small = jaxmem.shrink(at_the_minimum, 700 * KIB, grad=False)
    assert "checkpoint-loop" in small.plan(V, K).remedies
    assert_close(*(jax.jit(jax.grad(f))(V, K) for f in (small, at_the_minimum)), 1e-4)


def solved_beside(make):
    """A loop that reads a large table, which `make` computes outside it."""

    def program(k):
        table = make(jnp.sin(jnp.outer(k, V)))
        return lax.fori_loop(0, 3, lambda i, u: jnp.tanh(table @ u), k)

    return program


def test_an_array_that_is_compared_with_its_own_maximum_is_made_only_once():
    program = solved_beside(lambda x: jnp.where(x == x.max(1, keepdims=True), x, 0))
    jaxpr = jax.make_jaxpr(program)(K)
    moved = inside._Mover(source.UserCode(), 100 * KIB).jaxpr(jaxpr)
    assert "sin" in [eqn.primitive.name for eqn in moved.eqns]
    plain = inside._Mover(source.UserCode(), 100 * KIB).jaxpr(
        jax.make_jaxpr(solved_beside(jnp.cos))(K)
    )
    assert "sin" not in [eqn.primitive.name for eqn in plain.eqns]


def test_a_sum_over_devices_is_not_moved_into_a_branch_that_only_some_take():
    def own(k):
        table = lax.psum(jnp.sin(jnp.outer(k, V)), "i")
        return lax.cond(k[0] < 0, lambda: table @ V * k, lambda: k)

    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    program = jax.shard_map(own, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    moved = inside._Mover(source.UserCode(), 100 * KIB).jaxpr(jax.make_jaxpr(program)(K))
    (sum_over_devices,) = (e for e in walk.equations(moved) if "psum" in e.eqn.primitive.name)
    assert "cond" not in [each.primitive.name for each in sum_over_devices.outwards()]


def test_a_backward_rule_with_an_effect_is_not_planned_as_a_program():
    calls = []

    @jax.custom_vjp
    def logged(k):
        return last_state(k)

    def backward(k, cotangent):
        jax.debug.callback(calls.append, cotangent)
        return (cotangent * jax.grad(last_state)(k),)

    logged.defvjp(lambda k: (last_state(k), k), backward)
    with pytest.raises(jaxmem.BudgetError):
        jaxmem.shrink(logged, "700KiB").plan(K)
    assert not calls


@pytest.mark.slow
def test_a_loss_with_a_gradient_penalty():
    def loss(k):
        return jnp.sum(jax.grad(last_state)(k) ** 2)

    small = jaxmem.shrink(loss, "700KiB")
    assert "the backward pass computes the loss again" in small.plan(K).changes
    scaled = [jax.jit(jax.value_and_grad(lambda k, f=f: jnp.log(f(k))))(K) for f in (small, loss)]
    assert_close(*scaled, 1e-3)
    assert xla_memory(small, K).temp_size_in_bytes < 700 * KIB


def test_a_batch_that_is_linearised_outside_a_solver_is_tiled_inside():
    xs = jnp.sin(jnp.arange(8192 * 4.0)).reshape(-1, 4)
    step = newton(lambda w: jnp.mean(jnp.tanh(jnp.tanh(xs @ w.reshape(4, -1))) ** 2))
    small = jaxmem.shrink(step, "3MiB", grad=False)
    assert f"while_loop at test_second_order.py:{line_of(newton, 'cg(')}" in str(small.plan(K, V))
    assert_close(small(K, V), step(K, V), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("is_step", [False, True])
def test_a_graph_that_is_trained_on_its_forces(is_step):
    rng = np.random.default_rng(0)
    senders, receivers = rng.integers(0, 64, 8192), rng.integers(64, 128, 8192)

    def energy(w, x):
        h, gaps = jnp.ones((128, 16)), jnp.linalg.norm(x[senders] - x[receivers], axis=1)
        for each in w:
            edges = jnp.concatenate([h[senders], h[receivers], jnp.sin(gaps[:, None] * V[:16])], 1)
            h += jnp.tanh(jax.ops.segment_sum(jax.nn.silu(edges @ each), receivers, 128) / 99)
        return jnp.sum(h**2)

    def loss(w, x):
        return jnp.mean(jax.grad(energy, 1)(w, x) ** 2)

    args = [jnp.asarray(rng.normal(size=s) / 4, "float32") for s in ((2, 48, 16), (128, 3))]
    plain = jax.grad(loss)
    small = jaxmem.shrink(plain if is_step else loss, "2MiB")
    assert small.plan(*args).remedies == ("tile",)
    assert_close(jax.jit(small if is_step else jax.grad(small))(*args), jax.jit(plain)(*args))


def with_our_loop(k):
    return jaxmem.fori_loop(
        0, 403, lambda i, u: u + jnp.sin(u[::-1] * k) / 99, k, checkpoints=40
    ).var()


@pytest.mark.slow
@pytest.mark.parametrize("order", [reverse_twice, reverse_over_forward])
@pytest.mark.parametrize(
    "small", [jaxmem.shrink(last_state, "300KiB"), with_our_loop], ids=["shrunk", "ours"]
)
def test_what_is_small_stays_small_when_it_is_differentiated_twice(small, order):
    assert xla_memory(order(small), K, V).temp_size_in_bytes < MIB
    assert_close(jax.jit(order(small))(K, V), jax.jit(forward_over_reverse(small))(K, V), 1e-3)


@pytest.mark.parametrize("order", [reverse_twice, forward_over_reverse, newton, newton_by_jvp])
def test_the_report_says_that_the_users_loop_is_differentiated_twice(order):
    report = jaxmem.inspect(order(last_state), (K, V), budget="700KiB", grad=False, confirm=False)
    assert codes(report) == ["hessian-mode"] * (order is reverse_twice) + ["loop-residuals"]
    line = line_of(reaction, "lax.scan")
    assert f"test_second_order.py:{line} is differentiated twice" in report.findings[-1].message
    assert "not in the steps of a loop" not in str(report)


def with_a_reverse_rule(f):
    own = jax.custom_vjp(lambda k: f(k))
    own.defvjp(lambda k: (f(k), k), lambda k, cotangent: jax.vjp(f, k)[1](cotangent))
    return own


def with_a_forward_rule(f):
    own = jax.custom_jvp(lambda k: f(k))
    own.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return own


def with_its_own_pullback(f):
    own = jax.custom_vjp(lambda k: f(k))
    own.defvjp(lambda k: jax.vjp(f, k), lambda pull, cotangent: pull(cotangent))
    return own


def running_products(k):
    return jnp.cumprod(k[:, None] * k[:64], 1).sum()


def table(k):
    return jnp.sin(jnp.tanh(k[:, None] * k) @ jnp.cos(k[:, None] + k)).sum()


WRAPPERS = jax.checkpoint, with_a_reverse_rule, with_a_forward_rule, with_its_own_pullback


@pytest.mark.parametrize(
    ("wrap", "f"), [*itertools.product(WRAPPERS, [last_state, table]), (jax.jit, running_products)]
)
def test_a_checkpoint_or_a_custom_rule_is_no_second_derivative(wrap, f):
    def loss(k):
        return wrap(f)(k) ** 2

    for fn in loss, jax.grad(loss):
        report = jaxmem.inspect(fn, (K,), budget="100KiB", confirm=False)
        assert report.findings
        assert "differentiated" not in str(report)


@pytest.mark.slow
@pytest.mark.parametrize(("f", "words"), [(table, "twice"), (jax.jacfwd(last_state), "3 times")])
def test_the_report_counts_the_derivatives_of_a_line(f, words):
    def loss(x):
        return jax.grad(lambda x: f(x * K[: 512 if f is table else 16]).sum())(x) ** 2

    report = jaxmem.inspect(loss, (1.0,), budget="700KiB", confirm=False)
    assert f"is differentiated {words}" in report.findings[0].message


def test_what_a_linearised_loop_keeps_for_a_solver_is_called_its_residuals():
    def gauss_newton(k, v):
        push = jax.linearize(lambda k: reaction(k)[0], k)[1]
        pull = jax.linear_transpose(push, k)
        return cg(lambda x: pull(push(x))[0] + x, v, maxiter=2)[0]

    report = jaxmem.inspect(gauss_newton, (K, V), budget="700KiB", grad=False, confirm=False)
    assert codes(report) == ["loop-residuals"]
    assert "stacked as its output" not in str(report)


@pytest.mark.slow
def test_a_remedy_that_the_advice_uses_is_not_also_said_not_to_apply():
    def misfit(w):
        return jnp.tanh(jnp.outer(V, w) @ jnp.cos(jnp.outer(w, K))).mean()

    def descend(w):
        return lax.while_loop(lambda w: w[0] > 0, lambda w: w - jax.grad(misfit)(w), w)

    solution = jax.custom_vjp(descend)
    solution.defvjp(lambda w: (descend(w), w), lambda w, slope: (newton(misfit)(w, slope),))
    report = jaxmem.inspect(lambda w: solution(w).sum(), (K[:8],), budget="700KiB")
    best, *others = report.options
    assert best.recommended
    assert "tile" in best.remedies[1:]
    assert not [each for each in others if each.remedies == ("tile",) and not each.peak_bytes]


def test_a_line_search_is_not_blamed_for_the_users_loop():
    def step(k, value, slope):
        lbfgs = optax.lbfgs()
        return lbfgs.update(slope, lbfgs.init(k), k, value=value, grad=slope, value_fn=last_state)[
            0
        ]

    report = jaxmem.inspect(step, (K, 1.0, V), budget="700KiB", grad=False, confirm=False)
    assert report.findings[0].stack[0].line == line_of(reaction, "lax.scan")


def penalty(k, v):
    def loss(k):
        return (lax.scan(lambda u, _: (u + k * jnp.roll(u, 1), u), k, length=9)[1] ** 2).sum()

    return (jax.grad(loss)(k) ** 2).sum()


def adapted(k, v):
    def loss(k):
        return jnp.tanh(v[:, None] * k).var(1).sum()

    return loss(k - jax.grad(loss)(k))


@pytest.mark.parametrize(("fn", "k", "kib"), [(penalty, K, 30), (adapted, K[:64], 5)])
def test_a_refusal_blames_no_batch_for_a_grid_or_for_an_inner_gradient(fn, k, kib):
    with pytest.raises(jaxmem.BudgetError) as refusal:
        jaxmem.shrink(fn, kib * KIB, remedies="tile", grad=False).plan(k, V)
    assert "rows" not in str(refusal.value)


def test_a_refusal_blames_no_batch_if_tiles_are_not_allowed():
    def loss(k, v):
        return jnp.tanh(v[::-1, None] * k).var(1).sum()

    with pytest.raises(jaxmem.BudgetError) as refusal:
        jaxmem.shrink(loss, "20KiB", remedies="checkpoint-loop").plan(K[:64], V)
    assert "rows" not in str(refusal.value)
