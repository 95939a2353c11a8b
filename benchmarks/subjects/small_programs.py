"""Small programs of many kinds, at sizes where memory matters, to hold the estimate against XLA.

PROGRAMS maps a name to (fn, args). The arguments are shapes, so nothing is allocated.
"""

import jax
import jax.numpy as jnp
import jax.scipy as jsp
from jax import lax

PROGRAMS = {}


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def i32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


KEY = jax.eval_shape(jax.random.key, 0)


def program(*args):
    def register(fn):
        PROGRAMS[fn.__name__] = fn, args
        return fn

    return register


@program([(f32(512, 512), f32(512))] * 6, f32(16384, 512))
def tanh_mlp(layers, x):
    for w, b in layers:
        x = jnp.tanh(x @ w + b)
    return jnp.mean(x**2)


@program([(f32(256, 1024), f32(1024, 256), f32(256))] * 4, f32(16, 512, 256))
def gelu_blocks_with_layer_norm(layers, x):
    for up, down, gain in layers:
        h = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * gain
        x = x + jax.nn.gelu(h @ up) @ down
    return jnp.mean(x**2)


@program([f32(512, 512)] * 5, f32(16384, 512), i32(16384))
def relu_classifier(layers, x, labels):
    for w in layers[:-1]:
        x = jax.nn.relu(x @ w)
    logp = jax.nn.log_softmax(x @ layers[-1])
    return -jnp.mean(jnp.sum(logp * jax.nn.one_hot(labels, 512), -1))


@program([f32(512, 512)] * 6, f32(16384, 512))
def checkpointed_mlp(layers, x):
    for w in layers:
        x = jax.checkpoint(lambda x, w: jax.nn.silu(jnp.tanh(x @ w) @ w))(x, w)
    return jnp.mean(x**2)


@program(f32(512, 512), f32(16384, 512), KEY)
def dropout(w, x, key):
    for sub in jax.random.split(key, 3):
        x = jnp.where(jax.random.bernoulli(sub, 0.9, x.shape), jax.nn.elu(x @ w) / 0.9, 0)
    return x.mean()


@program([f32(3, 3, 32, 32)] * 4, f32(32, 96, 96, 32))
def convolutions(kernels, x):
    for k in kernels:
        x = lax.conv_general_dilated(x, k, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        x = jax.nn.relu(x)
    return jnp.mean(x**2)


@program([f32(16, 16, 3, 3)] * 3, f32(32, 16, 128, 128))
def convolutions_with_pooling(kernels, x):
    for k in kernels:
        x = jnp.tanh(lax.conv(x, k, (1, 1), "SAME"))
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
    return jnp.mean(x**2)


@program([f32(64, 64)] * 3, f32(8, 2048, 64))
def causal_attention(weights, x):
    q, k, v = (x @ w for w in weights)
    scores = jnp.einsum("bqd,bkd->bqk", q, k) / 8
    scores = jnp.where(jnp.tril(jnp.ones((2048, 2048), bool)), scores, -1e9)
    return jnp.mean((jax.nn.softmax(scores) @ v) ** 2)


@program(f32(8192, 64), f32(8192, 64))
def contrastive_loss(a, b):
    logits = a @ b.T / 0.1
    both = jsp.special.logsumexp(logits, 0) + jsp.special.logsumexp(logits, 1)
    return jnp.mean(both - 2 * jnp.diag(logits))


@program(f32(4000, 3))
def lennard_jones(x):
    r2 = jnp.sum((x[:, None] - x) ** 2, -1) + jnp.eye(len(x))
    return jnp.sum(r2**-6 - r2**-3)


@program(f32(3000, 16), f32(3000, 3000))
def stress_of_an_embedding(x, target):
    return jnp.mean((jnp.linalg.norm(x[:, None] - x + 1e-6, axis=-1) - target) ** 2)


@program(f32(), f32(8000), f32(6000))
def kernel_density(width, x, data):
    return jsp.special.logsumexp(jsp.stats.norm.logpdf(x[:, None], data, width), 1).sum()


@program((f32(64, 16), f32(64, 16), f32(64)), f32(50000, 16))
def gaussian_mixture(params, x):
    mean, log_scale, logits = params
    logp = jsp.stats.norm.logpdf(x[:, None], mean, jnp.exp(log_scale)).sum(-1)
    return jsp.special.logsumexp(logp + jax.nn.log_softmax(logits), 1).sum()


@program(f32(3), f32(3000), f32(3000))
def gaussian_process(theta, x, y):
    k = theta[0] * jnp.exp(-((x[:, None] - x) ** 2) / theta[1]) + theta[2] * jnp.eye(len(x))
    factor = jnp.linalg.cholesky(k)
    z = jsp.linalg.solve_triangular(factor, y, lower=True)
    return z @ z / 2 + jnp.log(jnp.diag(factor)).sum()


@program(f32(2000, 2000), f32(2000, 2000))
def solve_and_determinant(a, b):
    return jnp.linalg.solve(a, b).sum() + jnp.linalg.slogdet(a)[1]


@program(f32(8000), f32(8000))
def pairwise_hinge(scores, labels):
    return jnp.mean(jnp.maximum(0, 1 - (scores[:, None] - scores)) * (labels[:, None] > labels))


@program(f32(8, 1), f32(8000, 8), f32(8000))
def squared_error_with_a_shape_mistake(w, x, y):
    return jnp.mean((x @ w - y) ** 2)


@program((f32(6000, 16), f32(5000, 16)), f32(6000, 5000))
def logistic_factorisation(params, seen):
    logits = params[0] @ params[1].T
    return -jnp.sum(seen * jax.nn.log_sigmoid(logits) + (1 - seen) * jax.nn.log_sigmoid(-logits))


@program(f32(2000, 2), f32(2000, 2))
def unrolled_sinkhorn(x, y):
    cost = jnp.sum((x[:, None] - y) ** 2, -1)
    f = g = jnp.zeros(2000)
    for _ in range(8):
        f = -jsp.special.logsumexp(g - cost, 1)
        g = -jsp.special.logsumexp(f[:, None] - cost, 0)
    return f.mean() + g.mean()


@program(f32(2), f32(512, 512))
def unrolled_reaction_diffusion(theta, u):
    for _ in range(40):
        around = jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) + jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1)
        u = u + theta[0] * (around - 4 * u) + theta[1] * u * (1 - u)
    return jnp.mean(u**2)


@program(f32(1_000_000))
def unrolled_elementwise(w):
    u = w
    for _ in range(40):
        u = u + 0.02 * jnp.sin(u * w + 0.3)
    return u.mean()


@program((f32(256, 256), f32(32, 256)), f32(60, 1024, 32))
def unrolled_rnn(params, xs):
    h = jnp.zeros((1024, 256))
    for x in xs:
        h = jnp.tanh(h @ params[0] + x @ params[1])
    return jnp.mean(h**2)


@program(f32(64, 64), f32(50000, 64), i32(500000), i32(500000))
def message_passing(w, nodes, senders, receivers):
    for _ in range(3):
        messages = jnp.tanh((nodes[senders] - nodes[receivers]) @ w)
        nodes = nodes + jax.ops.segment_sum(messages, receivers, len(nodes))
    return jnp.mean(nodes**2)


@program(f32(2), KEY)
def monte_carlo_paths(theta, key):
    steps = theta[0] + theta[1] * jax.random.normal(key, (50000, 250))
    return jnp.mean(jnp.maximum(jnp.exp(jnp.cumsum(steps, 1)).mean(1) - 1, 0))


@program(f32(2048, 2048), f32(2048, 2048))
def phase_retrieval(phase, seen):
    return jnp.mean((jnp.abs(jnp.fft.fft2(jnp.exp(1j * phase))) - seen) ** 2)


@program([f32(2, 128), f32(128, 128), f32(128)], f32(50000, 2))
def loss_on_a_derivative(layers, points):
    def field(x):
        return jnp.tanh(jnp.tanh(x @ layers[0]) @ layers[1]) @ layers[2]

    return jnp.mean(jax.vmap(jax.grad(field))(points) ** 2)


@program(f32(3000, 3000))
def sorted_rows(x):
    return jnp.sum(jnp.sort(x**2, 1) * jnp.arange(3000))


@program(f32(64, 64), f32(5000, 32, 64))
def hidden_markov_model(transition, emissions):
    def step(alpha, emission):
        return jsp.special.logsumexp(alpha[:, :, None] + transition, 1) + emission, None

    return jsp.special.logsumexp(lax.scan(step, emissions[0], emissions[1:])[0], 1).sum()


@program(f32(48, 48), f32(4000, 48))
def kalman_filter(dynamics, seen):
    def step(state, y):
        mean, cov = dynamics @ state[0], dynamics @ state[1] @ dynamics.T + jnp.eye(48)
        gain = jnp.linalg.solve(cov + jnp.eye(48), cov).T
        return (mean + gain @ (y - mean), cov - gain @ cov), jnp.sum((y - mean) ** 2)

    return lax.scan(step, (jnp.zeros(48), jnp.eye(48)), seen)[1].sum()


@program(f32(12, 256, 256), f32(8192, 256))
def scan_over_layers(weights, x):
    return lax.scan(lambda x, w: (x + jax.nn.gelu(x @ w), None), x, weights)[0].mean()


@program(f32(3), f32(200, 500))
def whole_trajectories_under_vmap(theta, starts):
    def step(u, _):
        u = u + theta[0] * jnp.sin(u) - theta[1] * u
        return u, u

    paths = jax.vmap(lambda u: lax.scan(step, u, length=300)[1])(starts)
    return jnp.mean((paths - theta[2]) ** 2)


@program(f32(4000, 3))
def map_over_rows(x):
    return lax.map(lambda p: jnp.sum(1 / jnp.sqrt(jnp.sum((x - p) ** 2, 1) + 0.1)), x).sum()


@program(f32(20000), i32())
def loop_in_a_branch(w, mode):
    def rollout(u):
        return lax.fori_loop(0, 500, lambda i, u: u + 0.1 * jnp.tanh(u * w), u)

    return lax.cond(mode > 0, rollout, jnp.sin, w).sum()


@program(f32(100000))
def hand_nested_checkpoints(w):
    @jax.checkpoint
    def block(u, _):
        return lax.scan(lambda u, _: (u + 0.1 * jnp.sin(u * w), None), u, length=30)[0], None

    return lax.scan(block, w, length=40)[0].sum()


@program(f32(2), f32(20000))
def loop_that_fills_a_table(theta, start):
    def step(i, table):
        return table.at[i + 1].set(theta[0] * jnp.tanh(table[i]) + theta[1])

    return jnp.mean(lax.fori_loop(0, 499, step, jnp.zeros((500, 20000)).at[0].set(start)) ** 2)


@program(f32(2), f32(20000), KEY)
def stochastic_differential_equation(theta, x, key):
    def step(x, key):
        return x - theta[0] * x**3 + theta[1] * jax.random.normal(key, x.shape), None

    return lax.scan(step, x, jax.random.split(key, 500), unroll=4)[0].var()
