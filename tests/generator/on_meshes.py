"""Draw and check programs whose rows, and perhaps weights, are sharded over four devices."""

import contextlib
import dataclasses
import random
import textwrap
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

import jaxmem
from generator import checking, prelude
from generator.checking import Outcome

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit

# The sizes and the kinds of the axes "data" and "model". Under `shard_map`, "data" is manual.
MESHES = {
    "automatic": ((4, 1), (AUTO, AUTO)),
    "automatic, two axes": ((2, 2), (AUTO, AUTO)),
    "explicit": ((4, 1), (EXPLICIT, EXPLICIT)),
    "explicit, two axes": ((2, 2), (EXPLICIT, EXPLICIT)),
    "explicit rows": ((2, 2), (EXPLICIT, AUTO)),
    "explicit weights": ((2, 2), (AUTO, EXPLICIT)),
    "shard_map, automatic": ((4, 1), (AUTO, AUTO)),
    "shard_map, explicit": ((4, 1), (EXPLICIT, EXPLICIT)),
}
# The mesh axes of the rows, and of the two axes of the wide weight.
LAYOUTS = {
    "data parallel": ("data", (None, None)),
    "rows over both axes": (("data", "model"), (None, None)),
    "FSDP": ("data", (None, "data")),
    "tensor parallel": ("data", (None, "model")),
    "only weights": (None, (None, "model")),
}
# Each changes `h`, which has a row for each row of `x` and 8 columns. `dot` is a product whose
# result is sharded by rows, and `by_rows` reshards or constrains an array so.
STEPS = {
    "wide layer": "h = dot(jnp.tanh(dot(h, wide)), narrow)",
    "residual": "h = h + jnp.sin(dot(jax.nn.gelu(dot(h, wide)), narrow))",
    "softmax": "h = dot(jax.nn.softmax(dot(h, wide)), narrow) * 9",
    "constrained": "h = dot(by_rows(jnp.cos(dot(h, wide))), narrow)",
    "scanned layers": """
        layer = lambda h, b: (dot(jnp.tanh(dot(h + b[None], wide)), narrow), None)
        h = lax.scan(layer, h, jnp.stack([bias, -bias, bias / 2]))[0]
    """,
    "checkpointed": "h = jax.checkpoint(lambda h: dot(jnp.sin(dot(h, wide)), narrow))(h)",
    "jitted": "h = jax.jit(lambda h: dot(jax.nn.relu(dot(h, wide)), narrow))(h)",
    "in a branch": "h = lax.cond(bias[0] > 0, lambda h: dot(jnp.sin(dot(h, wide)), narrow), jnp.cos, h)",
    "a long loop": "h = lax.fori_loop(0, 40, lambda i, h: h + jnp.sin(h * bias[None]) / 9, h)",
    "bias": "h = h * bias[None] + 0.1",
    "layer norm": "h = (h - h.mean(1, keepdims=True)) * lax.rsqrt(h.var(1, keepdims=True) + 1)",
    "batch norm": "h = h - h.mean(0, keepdims=True)",
    "embedding": "h = h + look_up(narrow, y)",
    "position": "h = h * jnp.cos(by_rows(jnp.arange(len(h)))[:, None] / 7)",
    "dropout": "h = h * by_rows(jax.random.bernoulli(jax.random.key(0), 0.8, h.shape))",
    "tokens": "h = jnp.tanh(dot(h[:, None] * bias[None, :2, None], wide)).mean(1)[:, :8] if is_whole else h",
    "straight through": "h = straight_through(h) + h",
    "custom_vjp": "h = squashed(h) + damped(h)",
    "custom_vjp on a weight": "h = h * squashed(bias)[None]",
}
# From `h` to the loss and its auxiliary data.
ENDINGS = {
    "mean": "jnp.mean(h**2), ()",
    "cross-entropy": "-jnp.mean(jax.nn.log_softmax(dot(h, wide)) * by_rows(jax.nn.one_hot(y, 96))), ()",
    "masked": "jnp.sum(jnp.where(y > 9, jnp.sin(h).sum(1), 0)) / jnp.sum(y > 9), jnp.sum(y > 9)",
    "largest": "jnp.tanh(dot(h, wide) / 9).max(), ()",
    "with rows": "jnp.mean(h**2), jnp.tanh(dot(h, wide)).mean(1)",
}
# Each is what is shrunk, and what is then done with it. `f` is the loss, or else the shrunk function.
USES = {
    "loss": ("f", "jax.value_and_grad(f, has_aux=True)"),
    "loss, by the rows too": ("f", "jax.value_and_grad(f, (0, 1), has_aux=True)"),
    "loss, pushed forwards": (
        "f",
        "lambda ws, *xs: jax.jvp(jax.grad(lambda ws: f(ws, *xs)[0]), (ws,), (ws,))",
    ),
    "step": ("jax.value_and_grad(f, has_aux=True)", "f"),
    "step, mapped": (
        "jax.value_and_grad(f, has_aux=True)",
        "lambda ws, *xs: jax.vmap(lambda s: f([w * s for w in ws], *xs))(jnp.arange(1.0, 3))",
    ),
    "gradient of a step": (
        "jax.value_and_grad(f, has_aux=True)",
        "jax.grad(lambda ws, *xs: jnp.sin(f(ws, *xs)[1][2]).sum())",
    ),
}
# How `shrink` learns the shardings.
CALLS = "planned first", "under jit", "from in_shardings", "hidden"

_SCRIPT = """\
def loss(ws, x, y):
    (wide, narrow, bias), h = ws, x
{steps}
    return {ending}
inner, outer = lambda f: {inner}, lambda f: {outer}
"""


@dataclasses.dataclass(frozen=True)
class Case:
    steps: tuple[str, ...]
    mesh: str
    rows: int
    layout: str = "data parallel"
    ending: str = "mean"
    use: str = "loss"
    call: str = "planned first"
    saving: float = 0.5

    def script(self):
        lines = "\n".join(textwrap.dedent(STEPS[name]).strip() for name in self.steps)
        parts = dict(zip(("inner", "outer"), USES[self.use], strict=True))
        steps = textwrap.indent(lines, "    ")
        return f"# {self}\n" + _SCRIPT.format(steps=steps, ending=ENDINGS[self.ending], **parts)

    def smaller(self):
        for i in range(len(self.steps)):
            yield dataclasses.replace(self, steps=self.steps[:i] + self.steps[i + 1 :])
        for name in "layout", "ending", "use", "call":
            if getattr(self, name) != getattr(Case, name):
                yield dataclasses.replace(self, **{name: getattr(Case, name)})


def draw(seed):
    rng = random.Random(seed)
    steps = [rng.choice([*STEPS][:9]), *rng.choices([*STEPS], k=rng.randint(0, 2))]
    rng.shuffle(steps)
    mesh = rng.choices([*MESHES], [3, 2, 3, 2, 1, 1, 1, 1])[0]
    layout = rng.choices([*LAYOUTS], [4, 1, 2, 2, 1])[0]
    return Case(
        tuple(steps),
        mesh,
        rng.choice([256, 4 * 67, 600]),
        "data parallel" if "shard_map" in mesh else layout,
        rng.choice([*ENDINGS]),
        rng.choices([*USES], [5, 2, 1, 6, 1, 1])[0],
        rng.choices(CALLS, [4, 2, 1, 1])[0],
        rng.choice([0.3, 0.5, 0.7]),
    )


def check(case):
    sizes, kinds = MESHES[case.mesh]
    mesh = jax.make_mesh(sizes, ("data", "model"), kinds, devices=jax.devices()[:4])
    is_set = EXPLICIT in kinds or case.rows == 600
    context = jax.set_mesh(mesh) if is_set else contextlib.nullcontext()
    with prelude.in_64_bits(), context, warnings.catch_warnings(action="ignore"):
        return _compare(case, mesh)


def _compare(case, mesh):
    names, args = _load(case, mesh), _arguments(case, mesh)
    fn, outer = names["inner"](names["loss"]), names["outer"]
    try:
        want = np.concatenate(
            [*map(np.ravel, jax.tree.leaves(_jitted(case, outer(fn), args)(*args)))]
        )
    except Exception as error:
        return Outcome("skipped", f"plain JAX raises {checking.last_words(error)}")
    try:
        budget, small = _planned(case, fn, args)
        if small is None:
            return Outcome("skipped", "nothing was rewritten")
        if case.call != "planned first":
            small = _shrunk(case, fn, budget)
        compiled = _jitted(case, outer(small), args).lower(*args).compile()
        got = np.concatenate([*map(np.ravel, jax.tree.leaves(compiled(*args)))])
    except jaxmem.JaxmemError as error:
        is_documented = isinstance(error, jaxmem.BudgetError) and case.use not in ("loss", "step")
        is_documented |= "a second derivative" in str(error).lower()
        return Outcome("skipped" if is_documented else "refused", checking.last_words(error))
    except Exception as error:
        return Outcome("crash", checking.last_words(error))
    if not checking.is_close(got, want):
        return Outcome("wrong", f"plain JAX gives {want[:8]}, and jaxmem {got[:8]}")
    memory = compiled.memory_analysis()
    peak = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    if case.use in ("loss", "step") and case.call != "hidden" and peak > budget:
        return Outcome("over", f"{peak:,} bytes, with a budget of {budget:,}")
    return Outcome("agrees")


def _shrunk(case, fn, budget, **options):
    is_loss = case.use.startswith("loss")
    argnums = (0, 1) if "rows too" in case.use else 0
    return jaxmem.shrink(fn, budget, grad=is_loss, has_aux=is_loss, argnums=argnums, **options)


def _planned(case, fn, args):
    """A budget that takes a rewrite and can be met, and the function with its plan for that."""
    peak = _shrunk(case, fn, "1GiB").plan(*args).peak_bytes
    try:
        (small := _shrunk(case, fn, budget := int(case.saving * peak))).plan(*args)
    except jaxmem.BudgetError as error:
        if (budget := error.smallest_bytes) > 0.95 * peak:
            return budget, None
        (small := _shrunk(case, fn, budget)).plan(*args)
    return budget, small


def _jitted(case, fn, args):
    if case.call == "hidden":
        return jax.jit(lambda ws, x, y: fn([w + 0 for w in ws], x + 0, y + 0))
    if case.call == "from in_shardings":
        return jax.jit(fn, in_shardings=jax.tree.map(lambda x: x.sharding, args))
    return jax.jit(fn)


def _arguments(case, mesh):
    (rows, wide), rng = LAYOUTS[case.layout], np.random.default_rng(0)

    def placed(x, *spec):
        return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))

    weights = [
        placed(rng.normal(size=(8, 96)) / 3, *wide),
        placed(rng.normal(size=(96, 8)) / 9, *wide[::-1]),
        placed(rng.uniform(0.5, 1, 8)),
    ]
    x, y = rng.normal(size=(case.rows, 8)), rng.integers(0, 96, case.rows)
    return weights, placed(x, rows), placed(y, rows)


def _load(case, mesh):
    is_manual, rows = "shard_map" in case.mesh, LAYOUTS[case.layout][0]
    rows = () if is_manual or not rows else np.atleast_1d(rows).tolist()
    explicit = tuple(name for name in rows if name in mesh.explicit_axes)
    stated = (
        {"out_sharding": jax.P(explicit or None)} if mesh.explicit_axes and not is_manual else {}
    )

    def by_rows(x):
        if explicit or not rows:
            return jax.sharding.reshard(x, jax.P(explicit)) if explicit else x
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(tuple(rows))))

    names = prelude.NAMES | {"by_rows": by_rows, "is_whole": case.layout == "data parallel"}
    names["dot"] = lambda x, w: jnp.einsum("...i,ij->...j", x, w, **stated)
    names["look_up"] = lambda table, at: table.at[at].get(**stated)
    checking.execute(case.script(), names)
    if is_manual:
        own = names["loss"]

        def on_each_device(*args):
            value, aux = own(*args)
            return jax.lax.pmean(value, "data"), jax.tree.map(jnp.atleast_1d, aux)

        by_data = jax.P("data")
        specs = {"in_specs": (jax.P(), by_data, by_data), "out_specs": (jax.P(), by_data)}
        names["loss"] = jax.shard_map(on_each_device, mesh=mesh, **specs)
    return names
