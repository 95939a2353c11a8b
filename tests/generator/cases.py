"""One drawn case as data, its script, and the cases that are a little smaller."""

import dataclasses
import itertools
import textwrap
from typing import NamedTuple

from generator import grammar

STEPS = (
    grammar.SMOOTH
    | grammar.SINGULAR
    | grammar.REVERSE_ONLY
    | grammar.NONLINEAR
    | grammar.REFS
    | grammar.BALLAST
    | grammar.LAYERS
    | grammar.GRAPHS
    | grammar.STRETCHING
    | grammar.SUMS_OVER_ROWS
    | grammar.SUMS_IN_MAPS
    | grammar.SUMS_OVER_STEPS
)
TABLE_STEPS = grammar.TABLE_STEPS | grammar.NONLINEAR_TABLE_STEPS
REPLACEABLE = grammar.LOOPS | grammar.NONLINEAR_LOOPS | grammar.WHILE_LOOPS | grammar.MAPS
BLOCKS = REPLACEABLE | grammar.PYTHON_LOOPS | grammar.LOOP_OVER_RATES | grammar.CALLS
BLOCKS |= grammar.PENALTIES
BLOCKS |= (
    grammar.INDEPENDENT_RUNS | grammar.INDEPENDENT_LOOPS | grammar.RUNS_OVER_RATES | grammar.WAISTS
)
TRANSFORMATIONS = grammar.TRANSFORMATIONS | grammar.SOLVERS | {"whole": "whole(f)"}

_SCRIPT = """\
N = {size}
DATA, KEY = jnp.asarray(np.arange(N) % 3 - 1.0), jax.random.key(0)
P, S = jnp.array([0.5, -0.25, 0.5, 0.75]), 0.5
ROWS, CLOSURE = many_rows(), dict(scale=2.0, shift=DATA)

def program(loops, precision={precision!r}):
    low = lambda x: x.astype(precision)
    def loss(p, s, extra):
        d, t, logs = {read}, 0.25, []
        w = p[np.arange(N) % 4] + np.arange(N) // 8 / 16
        u = {start}
{body}
        {change}
        return weighted_sum(u), [u[:3], *logs]
    return loss

def make_extra(s):
    extra = {extra}
    return extra

def transformed(f, whole=lambda f: f):
    def call(p, s, f=f):
        extra = make_extra(s)
        value, aux = f(p, s, extra)
        {after}
        return {reading}
    f = call
{stack}
    return {outermost}

def configuration():
    return {configuration}

loops = {loops}
remedies, chunk = {remedies!r}, {chunk!r}
"""


class Node(NamedTuple):
    name: str
    length: int = 0
    inside: tuple["Node", ...] = ()


@dataclasses.dataclass(frozen=True)
class Case:
    """The names are keys of the tables in `grammar`.

    Attributes:
      loops: the source of the loops that the rewritten program uses.
      remedies: for `shrink`, which is not used if there are none.
      chunk: for `forward_mode`, which is not used if it is None.
      stack: the transformations, innermost first. If "whole" is among them, that is where `shrink`
        is applied, with `grad=False`.
      saving: the budget of `shrink`, over the peak as written. It is raised to what can be reached.
        None gives no budget.
      precision: the type that `low` casts to.
      words: the case is skipped unless its plan says this.
    """

    body: tuple[Node, ...]
    loops: str = "jax_loops()"
    remedies: tuple[str, ...] = ()
    chunk: int | None = None
    size: int = 24
    stack: tuple[str, ...] = ()
    start: str = "parameters"
    form: str = "array"
    reading: str = "value"
    configuration: str = "default"
    is_eager: bool = False
    saving: float | None = 0.7
    precision: str = "float64"
    words: str = ""

    def script(self):
        extra, read, change, after = grammar.FORMS[self.form]
        stack = (f"    f = {TRANSFORMATIONS[name]}" for name in self.stack)
        text = _SCRIPT.format(
            **vars(self)
            | {
                "read": read,
                "start": grammar.STARTS[self.start],
                "body": textwrap.indent(_source(self.body, itertools.count()), " " * 8),
                "change": change,
                "extra": extra,
                "after": after,
                "reading": grammar.READINGS[self.reading],
                "stack": "\n".join(stack),
                "outermost": "f" if self.is_eager else "jax.jit(f)",
                "configuration": grammar.CONFIGURATIONS[self.configuration],
            }
        )
        return "".join(line for line in text.splitlines(True) if line == "\n" or line.strip())

    def nodes(self):
        """At any depth."""
        pending = list(self.body)
        for node in pending:
            pending += node.inside
        return pending

    def names(self):
        return {node.name for node in self.nodes()}

    def smaller(self):
        for body in _pruned(self.body):
            yield dataclasses.replace(self, body=body)
        for i in range(len(self.stack)):
            if self.stack[i] != "whole":
                yield dataclasses.replace(self, stack=self.stack[:i] + self.stack[i + 1 :])
        for name in "start", "form", "reading", "configuration", "is_eager", "precision":
            if getattr(self, name) != getattr(Case, name):
                yield dataclasses.replace(self, **{name: getattr(Case, name)})


def _pruned(nodes):
    for i, node in enumerate(nodes):
        before, after = nodes[:i], nodes[i + 1 :]
        yield before + after
        if node.inside and node.name not in grammar.TABLE_ENDINGS:
            yield before + node.inside + after
        for inside in _pruned(node.inside):
            yield (*before, node._replace(inside=inside), *after)


def _source(nodes, numbers):
    return "\n".join(_statement(node, numbers) for node in nodes)


def _statement(node, numbers):
    if node.name in STEPS:
        return textwrap.dedent(STEPS[node.name]).strip()
    if node.name in TABLE_STEPS:
        return f"old, x = x, {TABLE_STEPS[node.name]}"
    name, inside = f"f{next(numbers)}", _source(node.inside, numbers)
    if node.name in grammar.TABLE_ENDINGS:
        lines = "old = x = u[:, None] - 2 * w[None]", inside
        return "\n".join([*filter(None, lines), f"u = {grammar.TABLE_ENDINGS[node.name]}"])
    if node.name in grammar.TABLE_CALLS:
        call = f"x = {grammar.TABLE_CALLS[node.name]}({name})(old, x)"
        return _function(f"{name}(old, x)", inside, "return x") + call
    use = textwrap.dedent(BLOCKS[node.name]).strip().format(f=name, n=node.length)
    return (
        _function(f"{name}(u, w, s, d, t)", "logs = []" * ("logs" in inside), inside, "return u")
        + use
    )


def _function(signature, *lines):
    return f"def {signature}:\n" + textwrap.indent("\n".join(filter(None, lines)), "    ") + "\n"
