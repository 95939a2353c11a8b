"""Functions with a long loop and one awkward feature each.

Each is differentiable in its first argument with plain `jax.grad`, and its loop keeps at least
2 MiB. Those in MAY_REFUSE cannot be rewritten safely, or have no loop to rewrite.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

D = 4096
X = jnp.linspace(0.1, 0.9, D, dtype=jnp.float32)
CASES = {}
MAY_REFUSE = {
    "io_callback_in_body",
    "debug_callback_in_body",
    "mutable_counter",
    "python_branch_on_value",
    "custom_vjp_closing_over_argument",
}


def case(*args):
    def register(fn):
        CASES[fn.__name__] = (fn, args or (X,))
        return fn

    return register


def step(u, w):
    return u + 0.02 * jnp.sin(u * w + 0.3)


def rollout(w, n=100):
    return lax.scan(lambda u, _: (step(u, w), None), w, None, length=n)[0]


@case()
def prime_length_reverse(w):
    def body(u, t):
        u = step(u, w) + 0.01 * t
        return u, u.mean()

    ts = jnp.linspace(0.0, 1.0, 101)
    u, means = lax.scan(body, w, ts, reverse=True)
    return u.mean() + means @ ts


@case()
def unroll_with_remainder(w):
    u, _ = lax.scan(lambda u, _: (step(u, w), None), w, None, length=103, unroll=4)
    return u.mean()


@case()
def empty_and_single_step_scans(w):
    return rollout(rollout(rollout(w, 0)), 1).mean()


@case()
def python_scalar_carry(w):
    def body(carry, _):
        u, t, total = carry
        u = step(u, w) + 0.01 * jnp.cos(t)
        return (u, t + 0.1, total + u.mean()), None

    (_, t, total), _ = lax.scan(body, (w, 0.0, 0), None, length=100)
    return total / t


@case()
def bfloat16_carry(w):
    h = w.astype(jnp.bfloat16)
    return rollout(h, 200).astype(jnp.float32).mean()


@case(X, jax.random.key(0))
def prng_key_carry_and_xs(w, key):
    def body(carry, drop_key):
        u, key = carry
        key, sub = jax.random.split(key)
        keep = jax.random.bernoulli(drop_key, 0.9)
        return (step(u, w) + 0.01 * keep * jax.random.normal(sub), key), None

    (u, _), _ = lax.scan(body, (w, key), jax.random.split(key, 97))
    return u.mean()


@case(X, jnp.int32(1))
def scan_in_switch(w, mode):
    return lax.switch(mode, [jnp.sin, rollout, lambda w: rollout(w, 60)], w).mean()


@case()
def scan_in_checkpoint(w):
    return jax.checkpoint(rollout)(w).mean()


@jax.custom_jvp
def smoothed(w):
    return rollout(w)


@smoothed.defjvp
def smoothed_jvp(primals, tangents):
    out, tangent = jax.jvp(rollout, primals, tangents)
    return out, 0.5 * tangent


@case()
def scan_in_custom_jvp(w):
    return smoothed(w).mean()


@jax.custom_vjp
def clipped_rollout(w):
    return rollout(w)


clipped_rollout.defvjp(
    lambda w: jax.vjp(rollout, w),
    lambda pullback, g: (jnp.clip(pullback(g)[0], -5e-4, 5e-4),),
)


@case()
def scan_in_custom_vjp(w):
    return clipped_rollout(w).mean()


@jax.custom_vjp
def damp_gradient(u):
    return u


damp_gradient.defvjp(lambda u: (u, None), lambda _, g: (0.99 * g,))


@case()
def custom_vjp_in_body(w):
    u, _ = lax.scan(lambda u, _: (damp_gradient(step(u, w)), None), w, None, length=100)
    return u.mean()


@case(X, jnp.float32(0.5))
def custom_vjp_closing_over_argument(w, scale):
    @jax.custom_vjp
    def scaled(u):
        return scale * jnp.sin(u)

    scaled.defvjp(lambda u: (scale * jnp.sin(u), scale * jnp.cos(u)), lambda r, g: (r * g,))
    u, _ = lax.scan(lambda u, _: (u + 0.02 * scaled(u * w), None), w, None, length=100)
    return u.mean()


@case()
def while_loop_warm_up(w):
    frozen = lax.stop_gradient(w)
    start = lax.while_loop(lambda u: u.mean() < 1.0, lambda u: rollout(u, 5), frozen)
    return lax.scan(lambda u, _: (step(u, w), None), start, None, length=100)[0].mean()


LOG = []


@case()
def debug_callback_in_body(w):
    def body(u, t):
        jax.debug.callback(lambda t: LOG.append(int(t)), t)
        return step(u, w), None

    return lax.scan(body, w, jnp.arange(100))[0].mean()


@case()
def pure_callback_in_body(w):
    def body(u, t):
        forcing = jax.pure_callback(np.cos, jax.ShapeDtypeStruct((), t.dtype), t)
        return step(u, w * forcing), None

    return lax.scan(body, w, jnp.linspace(0.0, 1.0, 100))[0].mean()


@case()
def io_callback_in_body(w):
    from jax.experimental import io_callback

    def body(u, t):
        io_callback(lambda t: LOG.append(int(t)), None, t, ordered=True)
        return step(u, w), None

    return lax.scan(body, w, jnp.arange(100))[0].mean()


@case()
def mutable_counter(w):
    calls = jax.new_ref(jnp.zeros(()))

    def body(u, _):
        calls[...] += 1.0
        return step(u, w * (1.0 + 0.001 * calls[...])), None

    u, _ = lax.scan(body, w, None, length=100)
    return u.sum() / calls[...]


@case()
def python_branch_on_value(w):
    if w.mean() > 0:
        return rollout(w).mean()
    return w.sum()


@case({"w": X, "bias": 0.1}, 100, "tanh", jnp.mean, None)
def non_array_arguments(params, steps, activation, reduce, mask):
    act = {"tanh": jnp.tanh, "sin": jnp.sin}[activation]

    def body(u, _):
        return u + 0.02 * act(u * params["w"] + params["bias"]), None

    u, _ = lax.scan(body, params["w"], None, length=steps)
    return reduce(u if mask is None else u * mask)


@case(X.reshape(64, 64) / 64)
def precision_and_named_scope(w):
    def body(h, _):
        with jax.named_scope("cell"), jax.default_matmul_precision("highest"):
            return jnp.tanh(h @ w + 0.1), None

    return lax.scan(body, w, None, length=100)[0].mean()


@case()
def singular_at_zero_input(w):
    def body(u, dt):
        return u + 0.02 * jnp.sqrt(dt * w) * jnp.sin(u) / dt, None

    return lax.scan(body, w, jnp.linspace(0.5, 1.5, 101))[0].mean()


@case(X, jnp.array([30, 75]))
def bounded_while_under_vmap(w, stops):
    def run(stop):
        def body(u, t):
            return lax.cond(t < stop, lambda u: step(u, w), lambda u: u, u), None

        return lax.scan(body, w, jnp.arange(80))[0]

    return jax.vmap(run)(stops).mean()


@case()
def python_for_loop(w):
    u = w
    for _ in range(80):
        u = step(u, w)
    return u.mean()


@case()
def scan_in_shard_map(w):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("d",))
    spec = jax.sharding.PartitionSpec("d")
    return jax.shard_map(rollout, mesh=mesh, in_specs=spec, out_specs=spec)(w).mean()
