"""The names that a generated script uses: custom rules, loops and transformations."""

import collections
import contextlib
import functools
import operator
import types

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.scipy import sparse, special

import jaxmem
from jaxmem._src import compat
from jaxmem._src.cost.device import planning_for

MOST_WHILE_STEPS = 9


# Custom rules


def _jvp(fn, tangent):
    custom = jax.custom_jvp(fn)
    custom.defjvp(lambda primals, tangents: (custom(*primals), tangent(*primals, *tangents)))
    return custom


def _vjp(fn, cotangent):
    custom = jax.custom_vjp(fn)
    custom.defvjp(lambda x: (fn(x), x), lambda x, ct: (cotangent(x, ct),))
    return custom


straight_through = _jvp(lambda x: jnp.floor(4 * x + 0.37) / 4, lambda x, t: t)
centred = _jvp(lambda x: x, lambda x, t: t - t.mean(0, keepdims=True))
root_by_matrix = _jvp(jnp.sqrt, lambda x, t: jnp.diag(0.5 / jnp.sqrt(x)) @ t)
damped = _vjp(lambda x: x, lambda x, ct: 0.9 * ct)
squashed = _vjp(lambda x: x, lambda x, ct: jnp.tanh(3 * ct))
normalised = _vjp(lambda x: x, lambda x, ct: ct / jnp.sqrt(0.01 + jnp.sum(ct**2)))


weighted_by = jax.custom_vjp(lambda x, weights: x * weights.mean())
weighted_by.defvjp(
    lambda x, weights: (x * weights.mean(), weights),
    lambda weights, ct: (ct * lax.map(lambda i: weights[i], jnp.arange(3)).mean(), None),
)


def _sine_kernel(x, out):
    out[...] = jnp.sin(x[...])


def _pallas_sine(x):
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pallas.pallas_call(_sine_kernel, shape, interpret=True)(x)


kernel_sine = _vjp(_pallas_sine, lambda x, ct: ct * jnp.cos(x))


def with_halved_tangent(fn):
    """A rule that differentiates the function itself, loops and all."""
    custom = jax.custom_jvp(fn)
    custom.defjvp(lambda xs, ts: (fn(*xs), 0.5 * jax.jvp(fn, xs, ts)[1]))
    return custom


# A primitive that jaxmem has never seen, with an infinite slope at zero.
_fourth_root = core.Primitive("fourth_root")
_fourth_root.def_impl(lambda x: x**0.25)
_fourth_root.def_abstract_eval(lambda x: x)
mlir.register_lowering(_fourth_root, mlir.lower_fun(lambda x: x**0.25, multiple_results=False))
ad.defjvp(_fourth_root, lambda t, x: t * (0.25 / fourth_root(x) ** 3))
batching.defvectorized(_fourth_root)
fourth_root = _fourth_root.bind


# Loops


def _bounded_while(test, step, state):
    """A `while_loop` that plain JAX can reverse."""

    def unless_ended(_, state):
        if not jax.typeof(is_live := test(state)).mat.varying:
            return lax.cond(is_live, step, lambda state: state, state)
        # A gradient's `psum` in a branch that only some devices take would wait for ever.
        return jax.tree.map(functools.partial(jnp.where, is_live), step(state), state)

    model = test(state)
    state = jax.tree.map(lambda x: like(x, model), state)
    return lax.fori_loop(0, MOST_WHILE_STEPS, unless_ended, state)


def _double_loop(f, xs, pairs):
    keeps = {"all": lambda i, j: i == i, "i<=j": operator.le, "i<j": operator.lt}[pairs]
    i, j = np.nonzero(keeps(*np.indices((len(xs), len(xs)))))
    # A `vmap` over one pair, so that what JAX cannot map fails here too.
    return lax.map(lambda pair: jax.vmap(f)(*pair), (xs[i, None], xs[j, None])).sum((0, 1))


def jax_loops(while_loop=lax.while_loop):
    return types.SimpleNamespace(
        scan=lax.scan,
        fori_loop=lax.fori_loop,
        while_loop=while_loop,
        map=lambda f, xs: jax.vmap(f)(xs),
        sum_map=lambda f, xs: jax.vmap(f)(xs).sum(0),
        pairwise_sum=_double_loop,
    )


def reference_loops():
    return jax_loops(_bounded_while)


def our_loops(count=None, budget=None):
    loops = {
        name: functools.partial(getattr(jaxmem, name), checkpoints=count, budget=budget)
        for name in ("scan", "fori_loop", "while_loop")
    }
    maps = {
        name: functools.partial(getattr(jaxmem, name), batch_size=count, budget=budget)
        for name in ("map", "sum_map")
    }
    pairwise_sum = functools.partial(jaxmem.pairwise_sum, budget=budget)
    return types.SimpleNamespace(**loops, **maps, pairwise_sum=pairwise_sum)


# Transformations. Each takes and returns a function from `p` and `s` to one array.


def weighted_sum(x):
    x = jnp.ravel(x)
    return jnp.sum(x * np.cos(np.arange(x.size) + 0.5))


def joined(*trees):
    return jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(trees)])


def grad(f, argnums):
    return lambda *args: joined(jax.value_and_grad(lambda *a: weighted_sum(f(*a)), argnums)(*args))


def newton(f):
    """Two steps of conjugate gradients, on a Hessian that is linearised outside their loop."""

    def step(p, s):
        slope, product = jax.linearize(jax.grad(lambda p: weighted_sum(f(p, s))), p)
        return sparse.linalg.cg(lambda v: product(v) + 9 * v, slope + p, maxiter=2)[0]

    return step


def under_a_rule(f):
    """As a library of solvers wraps its own."""
    with_rule = jax.custom_jvp(lambda p, s: f(p, s))
    with_rule.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return with_rule


def stationary(f, start):
    """It stops short of the root, so a derivative through its steps differs from its rule's."""

    def iterate(g, y):
        return lax.fori_loop(0, 2, lambda _, y: y - g(y) / 4, y)

    def solve(g, b):
        return lax.custom_linear_solve(
            g, b, lambda g, b: iterate(lambda y: g(y) - b, b), symmetric=True
        )

    return lax.custom_root(lambda y: 3 * (y - start) + jax.grad(f)(y) / 8, start, iterate, solve)


def grad_into_ref(f):
    def added(p, s):
        total = jax.new_ref(jnp.cos(p))
        value, pull_back = jax.vjp(lambda p: weighted_sum(f(p, s)), p)
        pull_back.with_refs(total)(jnp.ones_like(value))
        return joined(value, total[...])

    return added


def _zeros_like_result(f, *args):
    result = jax.eval_shape(f, *args)
    return jnp.zeros(result.shape, result.dtype)


def in_a_branch(f):
    return lambda p, s: lax.cond(p[0] > 0.1, f, functools.partial(_zeros_like_result, f), p, s)


def iterated(f, is_while):
    """Two steps, the second from a point that the first has moved."""

    def run(p, s):
        def step(_, last):
            return f(p + jnp.sin(weighted_sum(last)) / 8, s)

        steps = 2 + (p[0] > 9) if is_while else 2
        return lax.fori_loop(0, steps, step, _zeros_like_result(f, p, s))

    return run


def jvp_of_p(f):
    return lambda p, s: joined(jax.jvp(lambda p: f(p, s), (p,), (jnp.cos(p),)))


def jvp_of_s(f):
    """Its tangent is a Python float."""
    return lambda p, s: joined(jax.jvp(lambda s: f(p, s), (s,), (1.0,)))


def vmap_over_p(f, name=None):
    return lambda p, s: jax.vmap(f, (0, None), axis_name=name)(jnp.stack([p, p[::-1]]), s)


def vmap_over_s(f):
    return lambda p, s: jax.vmap(f, (None, 0))(p, jnp.stack([s, s / 2, s + 0.25]))


def mesh_of(devices, kind="Auto"):
    kinds = (getattr(jax.sharding.AxisType, kind),)
    return jax.make_mesh((devices,), ("devices",), kinds, devices=jax.devices()[:devices])


def shard_map(f, devices):
    mapped = jax.shard_map(
        lambda ps, s: f(ps[0], s)[None],
        mesh=mesh_of(devices),
        in_specs=(jax.P("devices"), jax.P()),
        out_specs=jax.P("devices"),
    )
    return lambda p, s: mapped(jnp.stack([p, p[::-1]][:devices]), s)


def like(x, model):
    """`x`, marked to vary between the devices of a `shard_map` as `model` does."""
    return compat.as_varying_as(x, jax.typeof(model))


@contextlib.contextmanager
def flags(*names, are_on=True):
    """Set those that this JAX has."""
    known = [f"jax_{name}" for name in names if f"jax_{name}" in jax.config.values]
    before = {name: jax.config.values[name] for name in known}
    try:
        for name in known:
            jax.config.update(name, are_on)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


# Precision


def in_64_bits():
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)


def many_rows():
    rows = np.random.default_rng(0).normal(1, 1, (2048, 4))
    rows[:, 0] = np.sign(np.arange(2048) - 1023.5)
    return jnp.asarray(np.round(rows * 16) / 16)  # which 16 bits hold exactly


def wide(x):
    return x.astype("float64")


# Arguments


class Settings:
    """Not a pytree, and hashed by its identity."""


Pair = collections.namedtuple("Pair", "data scale")

NAMES = globals() | {"special": special, "contextlib": contextlib, "planning_for": planning_for}
