"""What can be drawn, as Python source. To cover something new, add a line to one of these tables.

A program changes a vector `u`. `w` is made from the parameters, `s` is a scalar parameter, `d` is
data with zeros and ties, and `t` tells the steps of a loop apart. Every line keeps `u` bounded and
is valid under strict dtype and rank promotion.
"""

STARTS = {
    "parameters": "w",
    "zeros": "jnp.zeros(N)",
    "data": "d",
    "partly constant": "jnp.zeros(N).at[:4].set(p)",
}

SMOOTH = {
    "sine": "u = jnp.sin(u * w + t)",
    "stencil": "u = u + 0.1 * s * (jnp.roll(u, 1) - u) + 0.01 * jnp.cos(u + w)",
    "forced": "u = 0.5 * jnp.tanh(u) + s * d",
    "relu": "u = 0.5 * jax.nn.relu(u - d) + 0.5 * w",
    "maximum": "u = 0.5 * jnp.maximum(u, w) - 0.25 * jnp.abs(u)",
    "stop": "u = 0.5 * lax.stop_gradient(u) * jnp.cos(u * w) + 0.25 * w",
    "matrix": "u = jnp.tanh(u.reshape(-1, 2) @ w[:4].reshape(2, 2)).ravel() + 0.1",
    "convolution": "u = jnp.tanh(jnp.convolve(u, w[:3], 'same')) + 0.1",
    "softmax": "u = jax.nn.softmax(u * w) + 0.1 * special.logsumexp(u)",
    "scatter": "u = jnp.sin(u.at[np.array([0, 3, 3])].add(w[:3] * u[5]))",
    "complex": "u = 0.1 * jnp.sin(jnp.fft.fft(u * w).real)",
    "key": "u = jnp.sin(u + s * jax.random.normal(jax.random.fold_in(KEY, jnp.int32(9 * t)), [N]))",
    "constant from a branch": "u = jnp.sin(u + w * lax.cond(w[0] < 0.6, lambda: like(jnp.ones(()), w), lambda: like(jnp.zeros(()), w)))",
    "straight through": "u = 0.5 * straight_through(u * w) + 0.1 * s",
    "coupled rule": "u = jnp.sin(centred(u) + w)",
}
# Each has no slope where `u` is zero, which plain JAX survives if that zero is a constant.
SINGULAR = {
    "root": "u = 0.5 * jnp.sqrt(jnp.abs(u)) + w**2 + 0.1",
    "masked root": "u = 0.5 * jnp.sqrt(jnp.where(d > 0, jnp.sin(u) + 2, 0)) + 0.1 * w + 0.2",
    "hypot": "u = 0.25 * jnp.hypot(u, jnp.roll(u, 1)) + w**2 + 0.1",
    "norm": "u = jnp.sin(jnp.linalg.norm(u) / 5 + w) + 2",
    "xlogy": "u = jnp.sin(special.xlogy(u**2, u**2) + w) + 2",
    "constant xlogy": "u = jnp.sin(special.xlogy(u**2 * d**2, d**2) + w) + 2",
    "through infinity": "u = 1 / (1 / (1 / u) ** 2 + w**2 + 1) + 0.1",
    "eigh": "u = jnp.sin(w + jnp.linalg.eigh(jnp.diag(u[:2]) + u[2] * (1 - jnp.eye(2)))[1][0, 0] ** 2) + 2",
    "qr": "u = jnp.sin(w + jnp.linalg.qr(u[:4].reshape(2, 2) * np.array([[3.0, 1], [1, -3]]))[1][1, 1] ** 2 / 50) + 2",
    "rule with a matrix": "u = 0.5 * root_by_matrix(jnp.abs(u)) + w**2 + 0.1",
    "unknown primitive": "u = 0.5 * fourth_root(u**2) + w**2 + 0.1",
}
REVERSE_ONLY = {
    "linear custom_vjp": "u = jnp.tanh(damped(u) + w)",
    "constant residual": "u = jnp.sin(jax.jit(lambda u: weighted_by(u, np.arange(3.0)))(u + w))",
    "pallas": "u = kernel_sine(u + w)",
}
NONLINEAR = {
    "nonlinear custom_vjp": "u = jnp.sin(squashed(u) * w + s)",
    "custom_vjp on shared values": "u = jnp.sin(u + squashed(w))",
    "coupled custom_vjp": "u = jnp.sin(normalised(u + w) + s)",
    "shared past a barrier": "u, v = lax.optimization_barrier((u, w)); u = jnp.sin(u + squashed(v))",
    "custom_vjp on the scalar": "u = jnp.sin(u + w * squashed(s))",
}
REFS = {
    "ref": "ref = jax.new_ref(jnp.zeros_like(u + w)); ref[...] = u + w; u = ref[...]",
}

# Its gradient keeps several tables, so that tiling pays even where XLA would fuse the others away.
BALLAST = {
    "ballast": "u = jnp.tanh(jnp.exp(jnp.tanh(jnp.exp(jnp.tanh(jnp.outer(u, w)) - 1)) - 1)) @ w / N"
}

# Each has results that are dear to compute again, beside large arrays that are cheap.
LAYERS = {
    "wide layer": "u = jnp.tanh(jnp.exp(jnp.tanh(jnp.outer(u, w))) @ w / N) + 0.1 * u",
    "causal attention": """
        q, mask = jnp.stack([u, w * s], 1), jnp.tril(jnp.ones((N, N), bool))
        u = jnp.sin(jax.nn.softmax(jnp.where(mask, q @ q.T, -1e9)) @ q @ w[:2] + u)
    """,
    "attention with a slope": """
        q, at = jnp.stack([u, w], 1), jnp.arange(N)
        bias = jnp.where(at[:, None] % 3 == at[None] % 3, -jnp.abs(at[:, None] - at[None]).astype(float) / 8, -9.0)
        u = jnp.sin(jax.nn.softmax(q @ q.T + bias) @ u + s)
    """,
    "the largest of a product": "u = jnp.sin((jnp.sin(jnp.outer(u, w)) @ jnp.stack([w, u, d], 1)).max(1) + u)",
    "a factor": """
        rows = jnp.tanh(jnp.outer(u, w))[:, ::8]
        u = jnp.sin(u + jnp.linalg.cholesky(rows.T @ rows + jnp.eye(rows.shape[1])).sum() / N)
    """,
    "a spectrum": "u = jnp.sin(jnp.fft.rfft(jnp.sin(jnp.outer(u, w)).mean(1)).real.sum() / N + u)",
}

GRAPHS = {
    "messages": """
        at = jnp.arange(24 * N)
        for _ in range(2):
            sent = jnp.sin(jnp.outer(u[at % N] - u[7 * at // 24 % N] * s, w[:12])) @ jnp.outer(w[:12], w[:5])
            u = jnp.tanh(u + jax.ops.segment_sum(jnp.tanh(sent), 5 * at % N, N).mean(1) / 24)
    """,
}

# A tangent overflows in these, and a cotangent does not.
STRETCHING = {
    "chaos that is forgotten": """
        v = lax.fori_loop(0, 2000, lambda i, v: (3.9 + w / 20) * v * (1 - v), like(0.5 + jnp.sin(u) / 3, w))
        u = lax.fori_loop(0, 2000, lambda i, v: 0.3 * v + w * jnp.cos(v) / 9, v)
    """,
    "an unstable rest": """
        v = lax.fori_loop(0, 200, lambda i, v: 64 * v + w - lax.stop_gradient(w), like(0 * u, w))
        u = lax.fori_loop(0, 200, lambda i, v: v / 512 + jnp.sin(u + w), v)
    """,
}

# These may compute in 16 bits: `low` casts to the case's type, and `wide` back. `ROWS` has thousands
# of rows, whose first column is -1 in the first half and 1 in the second, so that their parts cancel.
SUMS_OVER_ROWS = {
    "dense layer": "u = wide(jnp.mean(jnp.tanh(low(ROWS) @ low(w[:16].reshape(4, 4)) @ low(jnp.outer(w[:4], u + 1))), 0))",
    "two layers": "u = u + jnp.mean(wide(jnp.tanh(low(ROWS) @ low(jnp.outer(w[:4], w))) @ low(1 + u**2)) ** 2) / N**2",
    "parts that cancel": "u = u + wide(jnp.sin(low(ROWS[:, 0]) @ jnp.cos(low(ROWS[:, 1:]) @ low(jnp.outer(w[:3], w + u))) / 64))",
    "shared bias": "u = jnp.mean(wide(jnp.exp(-jnp.square(low(ROWS[:, 1:2]) * low(w)[None] + low(u)[None]))), 0)",
    "embedding": "u = u + jnp.mean(wide(jnp.tanh(low(jnp.outer(w[:8], w))[np.arange(len(ROWS)) % 8] * low(ROWS[:, 1:2]))), 0)",
}
SUMS_IN_MAPS = {
    "sum_map of a layer": "W = low(jnp.outer(w[:4], w)); u = u + loops.sum_map(lambda x: wide(jnp.tanh(x @ W)), low(ROWS)) / len(ROWS)",
    "map of a layer": "W = low(jnp.outer(w[:4], w)); u = u + wide(loops.map(lambda x: jnp.tanh(x @ W), low(ROWS))).mean(0)",
    "cast in each row": "u = u + loops.sum_map(lambda x: wide(jnp.tanh(x @ low(jnp.outer(w[:4], w)))), low(ROWS)) / len(ROWS)",
    "pairs of rows": "v = low(w[:4]); u = u + loops.pairwise_sum(lambda a, b: wide(jnp.exp(-jnp.square((a - b) @ v))), low(ROWS[::32] * s), pairs='all') / 64**2",
}
SUMS_OVER_STEPS = {
    "rollout with a readout": """
        us = lax.scan(lambda v, x: (jnp.sin(0.5 * v + w * x),) * 2, like(u, w), ROWS[:, 1])[1]
        u = u + jnp.mean(wide(low(us) @ low(w + 1)) ** 2) / N**2
    """,
    "small increments": """
        v = lax.fori_loop(0, 900, lambda i, v: v + low(w - lax.stop_gradient(w)), low(like(u, w)))
        u = wide(v) / 900
    """,
    "large increments": """
        v = lax.fori_loop(0, 900, lambda i, v: v + low(99 * (w - lax.stop_gradient(w))), low(like(u, w)))
        u = wide(v) / 9000
    """,
}

# From two square tables, `x` and the one before it, to the next.
TABLE_STEPS = {
    "mix": "x * w[None] - old",
    "transpose": "x + old.T",
    "relu table": "jax.nn.relu(x)",
    "abs": "jnp.abs(x) - jnp.maximum(old, 0)",
    "row maximum": "x - x.max(1, keepdims=True)",
    "column minimum": "old + x.min(0)[None]",
    "largest": "old * x.max()",
    "triangle": "jnp.tril(x, 1) + jnp.eye(N)",
    "running sum": "jnp.cumsum(jnp.tanh(x), 0) / 8",
    "shift": "jnp.roll(x, 1, 1)[::-1]",
    "look up": "old + x[3 * np.arange(N) % N, 1][None]",
    "diagonal": "old * jnp.diag(x)[None]",
    "out of bounds": "old + x.at[np.array([99, 2]), 0].get(mode='clip').sum()",
    "product": "jnp.outer(x @ w, w) / 8 + old",
    "stop table": "lax.stop_gradient(x) * old",
    "by fours": "jnp.cumsum(x.reshape(N // 2, 2, N // 2, 2), 3).reshape(N, N)",
    "regroup": "jnp.cumsum(x.reshape(N // 2, 2, N), 1).reshape(N, N)",
    "flatten": "(x.reshape(-1) * s).reshape(N, N)",
    "masked table root": "jnp.sqrt(jnp.where(d[None] > 0, x**2 + 1, 0))",
    "coupled table rule": "centred(x)",
    "table straight through": "straight_through(x)",
    "rows in a scan": "lax.scan(lambda c, t: ((jnp.sin(c[0] * w[None] + old * t), c[1] + t), None), (x, 0.0), jnp.arange(3.0))[0][0]",
    "rows stacked by a scan": "lax.scan(lambda c, y: (jnp.sin(c + y),) * 2, x, jnp.stack([old, x]), reverse=True)[1].mean(0)",
    "rows coupled in a scan": "lax.fori_loop(0, 2, lambda i, c: jnp.sin(c - c.mean(0, keepdims=True)), x)",
    "sum carried by a scan": "old + lax.scan(lambda a, t: (0.5 * a + jnp.sin(x * t).mean(0), None), like(w, x), jnp.arange(3.0))[0][None]",
    "shared carry": "x * lax.scan(lambda c, _: ((jnp.sin(c[0] * c[1][None]), jnp.cos(c[1])), None), (x, w), length=2)[0][1][None]",
    "rows in a branch": "lax.cond(s > 0.4, lambda x: jnp.sin(x) * old, jnp.tanh, x)",
    "mapped rows": "lax.map(lambda row: jnp.cumsum(jnp.sin(row * w)) / 8, x)",
    "dropout": "x * jax.random.bernoulli(KEY, 0.7, x.shape).astype(float)",
    "noise for each row": "x + jax.vmap(lambda k: jax.random.normal(k, [N]))(jax.random.split(KEY, N))",
    "set in each row": "jax.vmap(lambda row, i: row.at[i].set(s))(x, 5 * np.arange(N) % N)",
    "set some": "x.at[np.array([1, 7, 99]), np.array([2, 0, 3])].set(w[:3], mode='drop').at[np.array([0, 99])].add(old[:2], mode='clip')",
    "root of each row": "jax.vmap(lambda r: lax.custom_root(lambda y: 3 * y + jnp.sin(y) - r * w, r, lambda f, y: lax.fori_loop(0, 60, lambda i, y: y - f(y) / 3, y), lambda g, y: y / g(jnp.ones_like(y))))(x)",
    "interpolated": "jnp.interp(x, jnp.linspace(-3.01, 3, 5), w[:5])",
    "convolved": "lax.conv(x[:, None], jnp.stack([w[:3], w[3:6] * s])[:, None], (1,), 'SAME').mean(1)",
    "repeated": "jnp.tile(x[:, : N // 2], (1, 2))",
    "solve for each row": "jax.vmap(lambda r: jnp.linalg.solve(3 * jnp.eye(2) + jnp.sin(r[:4]).reshape(2, 2), r.reshape(2, -1)).ravel())(x)",
}
NONLINEAR_TABLE_STEPS = {
    "table custom_vjp": "squashed(x)",
    "read twice": "(lambda y: y + y.T)(squashed(x))",
    "shared weights": "x * squashed(w)[None]",
    "coupled table custom_vjp": "normalised(x)",
    "custom_vjp in a scan": "lax.fori_loop(0, 2, lambda i, c: jnp.sin(squashed(c) + old), x)",
    "shared custom_vjp in a scan": "lax.fori_loop(0, 2, lambda i, c: jnp.sin(c * squashed(w * s)[None]), x)",
}
TABLE_CALLS = {"table checkpoint": "jax.checkpoint", "table jit": "jax.jit"}
TABLE_ENDINGS = {
    "mean": "jnp.sin(x).mean(1)",
    "maxima": "jnp.tanh(x.max(0) / 4)",
    "one maximum": "jnp.sin(u + x.max())",
    "signed zero": "jnp.copysign(u, jnp.where(x > 1, -x, -0.0).max())",
    "logsumexp": "jnp.sin(u + special.logsumexp(jnp.tanh(x)))",
    "weights": "(jax.nn.softmax(jnp.tanh(x), 0) ** 2).sum(1)",
    "factors": "jnp.prod(1 + jnp.sin(x) / 99, 1)",
}

# Each of these runs `{f}(u, w, s, d, t)`, which is the code inside it. `{n}` is a length.
LOOPS = {
    "scan": "u = loops.scan(lambda u, t: ({f}(u, w, s, d, t), None), like(u, w), jnp.linspace(0, 1, {n}))[0]",
    "scan with outputs": """
        def step(carry, x):
            u = {f}(carry["u"], w, s, d, x)
            return dict(u=u, count=carry["count"] + 1), (u[:2] * x, carry["count"])
        carry, (ys, counts) = loops.scan(step, dict(u=like(u, w), count=0), s * jnp.linspace(0, 1, {n}), reverse=True, unroll=2)
        u = carry["u"] + jnp.sum(ys[:, 0] * counts.astype(float)) / ({n} + 1) ** 2
    """,
    "scan with an unused output": """
        def step(u, t):
            new = {f}(u, w, s, d, t)
            return new, jnp.sqrt(0 * new)
        u = loops.scan(step, like(u, w), jnp.linspace(0, 1, {n}))[0]
    """,
    "scan that is scored afterwards": """
        u, us = loops.scan(lambda u, t: ({f}(u, w, s, d, t),) * 2, like(u, w), jnp.linspace(0, 1, {n}), reverse={n} % 2 == 0)
        u = u + jnp.mean((us - jnp.outer(jnp.linspace(0, 1, {n}), w)) ** 2, 0) + jnp.tanh(us).max() / 9
    """,
    "fori_loop": "u = loops.fori_loop(0, {n}, lambda i, u: {f}(u, w, s, d, t), like(u, w))",
}
NONLINEAR_LOOPS = {
    "scan with a clock": """
        def step(carry, t):
            u, clock = carry
            return ({f}(u, w, s, d, t), 0.9 * clock + 0.1 * jnp.sin(s)), clock
        (u, clock), clocks = loops.scan(step, (like(u, w), like(jnp.asarray(1.0), s)), jnp.linspace(0, 1, {n}))
        u = u + squashed(clock) + jax.typeof(clocks).weak_type
    """,
}
WHILE_LOOPS = {
    "while_loop": "u = loops.while_loop(lambda c: c[0] < 5, lambda c: (c[0] + 1, {f}(c[1], w, s, d, t)), (0, like(u, w)))[1]",
    "while_loop by lane": "u = loops.while_loop(lambda c: c[0] < 4 + 4 * w[0], lambda c: (c[0] + 1, {f}(c[1], w, s, d, t)), (0.0, like(u, w)))[1]",
}
MAPS = {
    "map": "u = loops.map(lambda x: {f}(u * x, w, s, d, t), s + jnp.linspace(0, 1, {n})).mean(0)",
    "sum_map": "u = loops.sum_map(lambda x: {f}(u, w, s, d, x), jnp.linspace(0, 1, {n})) / {n}",
    "pairwise_sum": "u = loops.pairwise_sum(lambda a, b: {f}(u * a, w, s, d, b), s + jnp.linspace(0, 1, {n}), pairs='all') / {n} ** 2",
    "triangle of pairs": "u = loops.pairwise_sum(lambda a, b: {f}(u, w, s, d, jnp.sqrt(b - a)), s * jnp.linspace(0, 1, {n}), pairs='i<j') / {n} ** 2",
}
PYTHON_LOOPS = {
    "for": """
        for i in range({n}):
            u = {f}(u, w, s, d, i / 8)
    """,
    "for with a history": """
        changes = []
        for i in range({n}):  # the first step has no length
            new = u + i / {n} * ({f}(u, w, s, d, t) - u)
            changes.append(jnp.linalg.norm(new - u))
            u = new
        u, logs = u + changes[-1], [*logs, *changes[:-1]]
    """,
    "for over a jitted step": """
        @jax.jit
        def step(u, size):
            new = u + size * ({f}(u, w, s, d, t) - u)
            return new, jnp.linalg.norm(new - u)
        for i in range({n}):
            u, change = step(u, i / {n})
        u = u + change
    """,
    "for that reads every other pass": """
        @jax.jit
        def step(u, size):
            new = u + size * ({f}(u, w, s, d, t) - u)
            return new, jnp.linalg.norm(new - u)
        for i in range({n} + 6):
            u, change = step(u, i % 2 / 2)
            u = u + change / 50 if i % 2 else u + 0.01
    """,
    "for over rows": """
        older = u
        for row in jnp.outer(jnp.linspace(0, 1, {n}), w):
            older, u = u, {f}(0.75 * u + 0.25 * older, row, s, d, t)
    """,
}
# Each runs the loop inside it `{n}` times, and no run depends on another.
INDEPENDENT_RUNS = {
    "runs in a for": "u = sum({f}(u / (i + 1), w, s, d, i / 8) for i in range({n})) / {n}",
    "runs with rows of their own": """
        rates = jnp.outer(jnp.linspace(0.5, 1, {n}), w)
        u = jnp.stack([{f}(u, rates[i], s, d, t) for i in range({n})]).mean(0)
    """,
    "runs, one of them unused": """
        runs = [{f}(u * i / {n}, w, s, d, t) for i in range({n} + 1)]
        u, logs = sum(runs[1:]) / {n}, [*logs, runs[0]]
    """,
    "runs, one of them rounded": """
        runs = [{f}(u * i / {n}, w, s, d, t) for i in range({n} + 1)]
        u = sum(runs[1:]) / {n} + jnp.floor(runs[0] / 9 + 0.3)
    """,
    "runs, one of them constant": """
        u = sum({f}(x, w, s, d, t) for x in [like(0 * d, w), *(u / i for i in range(1, {n} + 1))]) / {n}
    """,
    "runs in a map": "u = lax.map(lambda x: {f}(u * x, w, s, d, x), s + jnp.linspace(0, 1, {n})).mean(0)",
    "runs that are added up": """
        rates = jnp.outer(jnp.linspace(0.5, 1, {n}), w)
        u = lax.fori_loop(0, {n}, lambda i, total: total + {f}(u, rates[i], s, d, t), like(0 * u, w)) / {n}
    """,
    "runs with keys and running totals": """
        def step(carry, x):
            key, own = jax.random.split(carry[0])
            new = {f}(u, w, s, d, x * jax.random.uniform(own))
            return (key, carry[1] + new, jnp.maximum(carry[2], new)), carry[1][:2] + new[:2]
        start = KEY, like(0 * u, w), like(0 * u - 9, w)
        (_, total, most), ys = lax.scan(step, start, jnp.linspace(0, 1, {n}), reverse={n} % 2 == 0)
        u = jnp.sin(total / {n} + most + ys.mean())
    """,
}
# Here it is the step that stands inside.
INDEPENDENT_LOOPS = {
    "loops that know their row": """
        rates = jnp.outer(jnp.linspace(0.5, 1, 4), w)
        def run(row):
            return lax.fori_loop(0, {n}, lambda i, u: {f}(u, rates[row], s, d * np.float64(row), row / 8), like(u, w))
        u = sum(map(run, range(4))) / 4
    """,
    "loops of unequal lengths": """
        def run(n):
            last, us = lax.scan(lambda u, t: ({f}(u, w, s, d, t),) * 2, like(u, w), s * jnp.linspace(0, 1, n), reverse={n} % 2 == 0)
            return last + us[::3].mean(0)
        u = sum(map(run, [{n}, 1, {n} + 5, {n} - 2, {n}])) / 10
    """,
}
RUNS_OVER_RATES = {
    "runs over rates": "u = sum({f}(u + jnp.sqrt(rate) * w, w, 0.5, d, t) for rate in extra) / 14"
}
# Few numbers reach the loop inside these, in all or for each row.
WAISTS = {
    "a narrow waist": "u = jnp.sin(u + {f}(d + jnp.mean(w * u), jnp.sin(jnp.mean(w) + jnp.arange(float(N))), 0.5, d, t))",
    "a waist for each row": """
        def row(a, b):
            return {f}(d * a, jnp.sin(b + jnp.arange(float(N))), 0.5, d, t)
        u = jnp.sin(u + jax.vmap(row)(w[:5] * u[:5], w[3:8] * s).mean(0))
    """,
    "a waist before a masked root": """
        masked = lambda v: jnp.where(d > 0, v**2 + 1, 0)
        v = {f}(d + jnp.mean(w * u), jnp.sin(jnp.mean(w) + jnp.arange(float(N))), 0.5, d, t)
        u = jnp.sqrt(lax.fori_loop(0, 40, lambda i, x: masked(jnp.sin(x * s)), like(masked(d) * v.mean(), w)))
    """,
    "a waist inside the loop": """
        v = {f}(d, 0 * d + 0.5, 0.5, d, t)
        u = jnp.sin(u + lax.fori_loop(0, 60, lambda i, x: jnp.sin(x[::-1] * w[1] + u[2:4][0]), like(v, w)))
    """,
    "rows and a shared number": "u = jax.vmap(lambda a: {f}(d + a, jnp.full(N, a), s, d, t))(w[:6] + u[0]).mean(0)",
}
PENALTIES = {
    "a root of a gradient": "u = stationary(lambda y: weighted_sum({f}(y, w, s, d, t)), like(u, w))",
    "a gradient penalty": "u = jnp.sin(u + jax.grad(lambda w: weighted_sum({f}(like(u, w), w, s, d, t)))(w))",
    "a force beside its energy": "v, slope = jax.value_and_grad(lambda u: weighted_sum({f}(u, w, s, d, t)))(like(u, w)); u = jnp.sin(v + slope)",
}
# It needs the form "a list of rates".
LOOP_OVER_RATES = {
    "for over rates": """
        for rate in extra:
            u = {f}(u + jnp.sqrt(rate) * w, w, 0.5, d, t)
    """,
}
CALLS = {
    "jit": "u = jax.jit({f})(u, w, s, d, t)",
    "checkpoint": "u = jax.checkpoint({f})(u, w, s, d, t)",
    "cond": "u = lax.cond(t < 0.5, lambda u: like({f}(u, w, s, d, t), w), lambda u: u, like(u, w))",
    "cond by lane": "u = lax.cond(w[0] < 0.6, lambda u: like({f}(u, w, s, d, t), w), jnp.sin, like(u, w))",
    "vmap": "u = jax.vmap(lambda u: {f}(u, w, s, d, t))(jnp.stack([u, u / 2])).mean(0)",
    "custom_jvp": "u = with_halved_tangent({f})(u, w, s, d, t)",
}

# How `extra`, the third argument, is made; how the function reads it; what the function does to it;
# and what the caller then does with `value`.
FORMS = {
    "array": ("DATA", "extra", "", ""),
    "NumPy array": ("np.asarray(DATA)", "jnp.asarray(extra)", "", ""),
    "traced": ("DATA * s", "extra", "", ""),
    "ref": ("jax.new_ref(DATA)", "extra[...]", "", ""),
    "named tuple": ("Pair(DATA, 0.5)", "extra.data * extra.scale", "", ""),
    "unsorted dict": ("dict(b=DATA, a=2 * DATA)", "next(iter(extra.values()))", "", ""),
    "defaultdict": (
        "collections.defaultdict(float, b=DATA, a=2 * DATA)",
        "next(iter(extra.values()))",
        "",
        "",
    ),
    "keys that do not sort": ("{1: DATA, 'a': 0.5}", "extra[1] * extra['a']", "", ""),
    "object that changes": (
        "Settings(); extra.scale = 2.0",
        "DATA * extra.scale",
        "",
        "extra.scale = 0.5; value = value + f(p, s, extra)[0]",
    ),
    "closure that changes": (
        "DATA",
        "extra",
        "u = u * CLOSURE['scale']",
        "CLOSURE['scale'] = 0.5; value = value + f(p, s, extra)[0]; CLOSURE['scale'] = 2.0",
    ),
    "closed-over array that changes": (
        "DATA",
        "extra",
        "u = u + CLOSURE['shift'] * u",
        "CLOSURE['shift'] = -DATA; value = value + f(p, s, extra)[0]; CLOSURE['shift'] = DATA",
    ),
    "a list of rates": ("[0.1, 0.2, 0.3, 0.0, *[0.4] * 8, s, 0.6]", "DATA", "", ""),
    "entry replaced": (
        "dict(data=DATA, mean=0.0)",
        "extra['data']",
        "extra['mean'] = u.mean()",
        "value = value + extra['mean']",
    ),
    "entry added": ("[DATA]", "extra[0]", "extra.append(u[:2])", "value = value + extra[-1].sum()"),
}

# What the caller differentiates.
READINGS = {"value": "value", "value and aux": "value + aux[0].sum()", "last log": "aux[-1].sum()"}

TRANSFORMATIONS = {
    "jit": "jax.jit(f)",
    "checkpoint": "jax.checkpoint(f)",
    "grad": "grad(f, 0)",
    "grad of both": "grad(f, (0, 1))",
    "grad of s": "grad(f, 1)",
    "jvp": "jvp_of_p(f)",
    "jvp of s": "jvp_of_s(f)",
    "vmap": "vmap_over_p(f)",
    "named vmap": "vmap_over_p(f, 'lanes')",
    "vmap over s": "vmap_over_s(f)",
    "shard_map": "shard_map(f, 2)",
    "shard_map on one device": "shard_map(f, 1)",
}
# Only second derivatives are drawn with these.
SOLVERS = {
    "grad by Newton's method": "newton(f)",
    "grad into a ref": "grad_into_ref(f)",
    "in a branch": "in_a_branch(f)",
    "in a scan": "iterated(f, is_while=False)",
    "in a while_loop": "iterated(f, is_while=True)",
    "under a rule": "under_a_rule(f)",
}

CONFIGURATIONS = {
    "default": "contextlib.nullcontext()",
    "strict dtypes": "jax.numpy_dtype_promotion('strict')",
    "strict ranks": "jax.numpy_rank_promotion('raise')",
    "checks": "jax.enable_checks(True)",
    "other keys": "jax.threefry_partitionable(False)",
    "automatic mesh": "jax.set_mesh(mesh_of(1))",
    "explicit mesh": "jax.set_mesh(mesh_of(1, 'Explicit'))",
    "new checkpoints": "flags('remat3')",
    "new checkpoints and rules": "flags('remat3', 'custom_vjp3', 'custom_jvp3')",
    "a GPU's rules": "planning_for('a100-40gb')",
}
