"""From a seed to a case. The program is given a shape that its rewrite can work on."""

import dataclasses
import random

from generator import grammar
from generator.cases import Case, Node


def draw(seed, only=""):
    """With `only`, the rewrite is one whose name holds that text."""
    rng = random.Random(seed)
    stack = _stack(rng)
    # JAX has no forward mode for a custom_vjp, unless a gradient has been taken first.
    derivatives = [name for name in stack if name.startswith(("grad", "jvp"))]
    weights = [weight * (only in name) for name, (weight, _) in REWRITES.items()]
    rewrite = rng.choices([*REWRITES], weights)[0]
    if "second" in rewrite:
        stack = _second_order(rng, is_whole=rewrite.startswith("whole"))
        derivatives = [name for name in stack if name.startswith(("grad", "jvp"))]
    elif rewrite.startswith("whole"):
        stack = _around_whole(rng, stack, needs_gradient="tile" not in rewrite)
        derivatives = [name for name in stack if name.startswith(("grad", "jvp"))]
    has_vjps = "forward" not in rewrite and not any(n.startswith("jvp") for n in derivatives[:1])
    fields = REWRITES[rewrite][1](_Nodes(rng, has_vjps))
    usual = Case(
        body=(),
        size=rng.choice([62, 64, 96] if "remedies" in fields else [8, 10]),
        stack=stack,
        start=rng.choice([*grammar.STARTS]),
        form=_rarely(rng, grammar.FORMS, 0.4),
        reading=_rarely(rng, grammar.READINGS, 0.3),
        configuration=_rarely(rng, grammar.CONFIGURATIONS, 0.35),
        is_eager=rng.random() < 0.05,
    )
    return dataclasses.replace(usual, **fields)


def _rarely(rng, table, chance):
    usual, *others = table
    return rng.choice(others) if rng.random() < chance else usual


def _stack(rng):
    """Up to three, and at most two derivatives: a third takes minutes to compile."""
    derivatives = [name for name in grammar.TRANSFORMATIONS if name.startswith(("grad", "jvp"))]
    others = [name for name in grammar.TRANSFORMATIONS if name not in derivatives]
    order = rng.choices([0, 1, 2], [1, 26, 3])[0]
    stack = rng.choices(derivatives, [4, 3, 1, 2, 2], k=order)
    stack += rng.sample(others, rng.randint(0, 3 - order) % 3)
    rng.shuffle(stack)
    return tuple(stack)


def _second_order(rng, is_whole):
    """Two derivatives, or a Newton step, with perhaps another transformation before or between."""
    grads = ["grad", "grad", "grad of both"]
    pairs = [(rng.choice(grads), rng.choice(grads)), (rng.choice(grads), "jvp"), ("jvp", "grad")]
    stack = [*rng.choices([*pairs, ("grad by Newton's method",)], [6, 1, 1, 3])[0]]
    if rng.random() < 0.35:
        other = rng.choice(["jit", "vmap", "vmap over s", "checkpoint", "shard_map"])
        stack.insert(rng.randrange(len(stack) + 1), other)
    elif (chance := rng.random()) < 0.3:
        stack.insert(rng.randint(1, len(stack)), rng.choice(["in a branch", "in a scan"]))
    elif chance < 0.45:
        stack.append("in a while_loop")
    if "grad" in stack and rng.random() < 0.15:
        stack[rng.choice([i for i, name in enumerate(stack) if name == "grad"])] += " into a ref"
    return (*stack, *["whole"] * is_whole)


def _around_whole(rng, stack, needs_gradient):
    """Say where in the stack the program is shrunk: mostly after all, and sometimes within."""
    grads = [i for i, name in enumerate(stack) if name.startswith("grad")]
    if needs_gradient and not grads:
        stack, grads = ("grad", *stack), [0]
    first = grads[0] + 1 if needs_gradient else 0
    place = len(stack) if rng.random() < 0.5 else rng.randint(first, len(stack))
    return (*stack[:place], "whole", *stack[place:])


class _Nodes:
    def __init__(self, rng, has_vjps):
        self.rng, self._has_vjps = rng, has_vjps
        self.scans = grammar.LOOPS | (grammar.NONLINEAR_LOOPS if has_vjps else {})
        self._weights = 5, 3, has_vjps, 2 * has_vjps

    def pick(self, table):
        return self.rng.choice([*table])

    def step(self):
        tables = grammar.SMOOTH, grammar.SINGULAR, grammar.REVERSE_ONLY, grammar.NONLINEAR
        return Node(self.pick(self.rng.choices(tables, self._weights)[0]))

    def steps(self):
        """What stands in the body of a loop."""
        nodes = tuple(self.step() for _ in range(self.rng.choice([1, 1, 2])))
        if self.rng.random() < 0.1:
            return (Node(self.pick(grammar.LOOPS), 3, nodes),)
        return (self.maybe_called(nodes[0]), *nodes[1:])

    def maybe_called(self, node, chance=0.25):
        return Node(self.pick(grammar.CALLS), 0, (node,)) if self.rng.random() < chance else node

    def around(self, node):
        """`node`, perhaps in a call, and perhaps with something before it."""
        before = self.rng.choices([(), (self.step(),), (Node("ref"),)], [6, 2, 1])[0]
        return (*before, self.maybe_called(node))

    def block(self, table, lengths, inside=None):
        return Node(self.pick(table), self.rng.choice(lengths), inside or self.steps())

    def long_loop(self, inside=None):
        table = grammar.WHILE_LOOPS if self.rng.random() < 0.2 else self.scans
        return self.block(table, range(40, 90), inside)

    def long_scan(self, inside=None):
        return self.block(self.scans, range(40, 90), inside)

    def hidden_scan(self):
        """A long scan within a step of a short one, in a call or under a gradient of its own."""
        inner = self.long_scan((self.step(),))
        if self.rng.random() < 0.35:
            inner = self.block(grammar.PENALTIES, [0], (inner,))
        if self.rng.random() < 0.5:
            inner = Node(self.rng.choice(["cond", "cond by lane"]), 0, (inner,))
        return self.block(self.scans, [1, 2, 3], (self.maybe_called(inner),))

    def scored_scan(self):
        return self.block(["scan that is scored afterwards"], range(40, 90))

    def python_loop(self, inside=None):
        return self.block(grammar.PYTHON_LOOPS, range(11, 15), inside)

    def independent_loops(self, lengths, may_be_while=True):
        if self.rng.random() < 0.25:
            return self.block(grammar.INDEPENDENT_LOOPS, lengths)
        is_while = may_be_while and self.rng.random() < 0.15
        loop = self.block(grammar.WHILE_LOOPS if is_while else self.scans, lengths)
        return self.block(grammar.INDEPENDENT_RUNS, [2, 3, 5, 7], (self.maybe_called(loop),))

    def table(self):
        def step():
            is_vjp = self._has_vjps and self.rng.random() < 0.3
            return Node(self.pick(grammar.NONLINEAR_TABLE_STEPS if is_vjp else grammar.TABLE_STEPS))

        nodes = tuple(step() for _ in range(self.rng.randint(1, 3)))
        if self.rng.random() < 0.4:
            nodes = (Node(self.pick(grammar.TABLE_CALLS), 0, nodes),)
        return Node(self.pick(grammar.TABLE_ENDINGS), 0, nodes)

    def layer(self):
        own = self.maybe_called(Node(self.pick(grammar.LAYERS)))
        return (own, self.step()) if self.rng.random() < 0.5 else (own,)

    def layers(self):
        return self.block(self.scans, range(4, 9), self.layer())

    def unrolled_layers(self):
        return self.block(["for"], [6], self.layer())

    def our_loops(self):
        return (
            f"our_loops({self.rng.choice(['', 'count=1', 'count=2', 'count=3', 'budget=2**20'])})"
        )


def _loops(nodes):
    loop = nodes.block(nodes.scans | grammar.WHILE_LOOPS, [1, 2, 5, 7, 13])
    return {"body": nodes.around(loop), "loops": nodes.our_loops()}


def _maps(nodes):
    return {"body": nodes.around(nodes.block(grammar.MAPS, [4, 5, 7])), "loops": nodes.our_loops()}


def _forward_mode(nodes):
    loop = nodes.block(grammar.LOOPS | grammar.WHILE_LOOPS | grammar.MAPS, [3, 5])
    loops = nodes.our_loops() if nodes.rng.random() < 0.2 else Case.loops
    return {"body": (nodes.maybe_called(loop),), "loops": loops, "chunk": nodes.rng.choice([3, 32])}


def _shrunk(body, *remedies, **fields):
    return lambda nodes: {"body": body(nodes), "remedies": remedies} | fields


def _sped_up(body, *remedies, **fields):
    """With no cure among the remedies, there is no need to save memory."""
    has_cure = not {*remedies} <= {"batch-loops", "unroll"}
    how = {"configuration": "a GPU's rules"} if has_cure and "unroll" in remedies else {}
    how |= {} if has_cure else {"saving": None}
    return _shrunk(body, *remedies, size=16, **how, **fields)


def _sums(table, *remedies):
    """In 16 bits, in float32 or in float64, and in hundreds of tiles or batches."""

    def fields(nodes):
        choice = nodes.rng.choice
        sizes = ["count=1", "count=4", "count=7", "budget=2**21"]
        how = {"remedies": remedies} if remedies else {"loops": f"our_loops({choice(sizes)})"}
        return how | {
            "body": (nodes.maybe_called(Node(nodes.pick(table))),),
            "size": 64,
            "saving": choice([1e-4, 1e-4, 0.05, 0.3]) if "forward-mode" not in remedies else 0.7,
            "precision": choice(["bfloat16"] * 3 + ["float16"] * 2 + ["float32", "float64"]),
        }

    return fields


def _one_of(table):
    return lambda nodes: (nodes.maybe_called(Node(nodes.pick(table))),)


# Each has a weight, and draws the fields of a case. A new rewrite joins here.
REWRITES = {
    "loops": (5, _loops),
    "maps": (5, _maps),
    "forward_mode": (4, _forward_mode),
    "forward-mode": (1, _shrunk(lambda n: (n.maybe_called(n.long_loop()),), "forward-mode")),
    # With a second remedy, it is `shrink` that chooses forward mode.
    "forward by itself": (
        1.5,
        _shrunk(lambda n: (n.maybe_called(n.long_loop()),), "forward-mode", "roll-loop"),
    ),
    "forward, stretched": (1, _shrunk(_one_of(grammar.STRETCHING), "forward-mode", "roll-loop")),
    "sums, forward": (0.5, _sums(grammar.SUMS_OVER_STEPS, "forward-mode", "checkpoint-loop")),
    "sums in tiles": (2.5, _sums(grammar.SUMS_OVER_ROWS, "tile")),
    "sums in maps": (2, _sums(grammar.SUMS_IN_MAPS)),
    "sums along a loop": (0.5, _sums(grammar.SUMS_OVER_STEPS, "tile", "checkpoint-loop")),
    "whole, sums in tiles": (1.5, _sums(grammar.SUMS_OVER_ROWS, "tile")),
    "roll-loop over rates": (
        1.5,
        _shrunk(
            lambda n: (n.block(grammar.LOOP_OVER_RATES, [0]),),
            "roll-loop",
            "checkpoint-loop",
            form="a list of rates",
        ),
    ),
    "checkpoint-loop": (3, _shrunk(lambda n: n.around(n.long_loop()), "checkpoint-loop")),
    "tile": (5, _shrunk(lambda n: (*n.around(n.table()), Node("ballast")), "tile")),
    "segments": (
        1,
        _shrunk(lambda n: (*n.around(n.table()), n.table(), n.table()), "checkpoint-segments"),
    ),
    "roll-loop": (2, _shrunk(lambda n: n.around(n.python_loop()), "roll-loop", "checkpoint-loop")),
    "tile in a loop": (
        0.5,
        _shrunk(lambda n: (n.long_loop((n.table(),)),), "tile", "checkpoint-loop"),
    ),
    "tile along a loop": (
        1.5,
        _shrunk(lambda n: n.around(n.scored_scan()), "tile", "checkpoint-loop"),
    ),
    "whole, along a loop": (
        1,
        _shrunk(lambda n: n.around(n.scored_scan()), "tile", "checkpoint-loop"),
    ),
    "whole, pairs of scans": (4, _shrunk(lambda n: n.around(n.long_scan()), "checkpoint-loop")),
    "whole, tile": (4, _shrunk(lambda n: (*n.around(n.table()), Node("ballast")), "tile")),
    "whole, segments": (
        2,
        _shrunk(
            lambda n: (*n.around(n.table()), n.table(), *[Node("ballast")] * 4),
            "checkpoint-segments",
        ),
    ),
    "whole, tile in a loop": (
        0.5,
        _shrunk(
            lambda n: (n.long_scan((n.table(),)),), "tile", "checkpoint-loop", "checkpoint-segments"
        ),
    ),
    "fast: batch-loops": (
        3,
        _sped_up(lambda n: n.around(n.independent_loops(range(3, 9), False)), "batch-loops"),
    ),
    "fast: batch-loops over rates": (
        0.5,
        _sped_up(
            lambda n: (n.block(grammar.RUNS_OVER_RATES, [0], (n.block(n.scans, [3]),)),),
            "batch-loops",
            form="a list of rates",
        ),
    ),
    "fast: batches in blocks": (
        1.5,
        _sped_up(lambda n: (n.independent_loops(range(40, 90)),), "batch-loops", "checkpoint-loop"),
    ),
    "fast: batches forward": (
        1,
        _sped_up(
            lambda n: (
                n.block(
                    grammar.INDEPENDENT_RUNS,
                    [3, 5],
                    (n.block(grammar.WAISTS, [0], (n.long_loop(),)),),
                ),
            ),
            "batch-loops",
            "forward-mode",
        ),
    ),
    "fast: forward by structure": (
        2,
        _shrunk(
            lambda n: (
                n.maybe_called(n.block(grammar.WAISTS, [0], (n.maybe_called(n.long_loop()),))),
            ),
            "forward-mode",
            "unroll",
            size=16,
        ),
    ),
    "fast: unroll": (
        0.5,
        _sped_up(
            lambda n: n.around(
                n.block(["scan", "fori_loop", "scan that is scored afterwards"], [5, 19])
            ),
            "unroll",
        ),
    ),
    "fast: unrolled blocks": (
        0.5,
        _sped_up(lambda n: (n.long_scan(),), "unroll", "checkpoint-loop"),
    ),
    "whole, fast: batch-loops": (
        2,
        _sped_up(lambda n: n.around(n.independent_loops(range(3, 9), False)), "batch-loops"),
    ),
    "whole, fast: batches in blocks": (
        1.5,
        _sped_up(
            lambda n: (n.independent_loops(range(40, 90), False),), "batch-loops", "checkpoint-loop"
        ),
    ),
    "whole, fast: unrolled blocks": (
        0.5,
        _sped_up(lambda n: (n.long_scan(),), "unroll", "checkpoint-loop"),
    ),
    **{
        f"{whole}spent: {name}": (weight, fields)
        for whole in ("", "whole, ")
        for name, weight, fields in [
            (
                "layers",
                1.5,
                _shrunk(lambda n: n.around(n.layers()), "checkpoint-loop", words="keep"),
            ),
            (
                "unrolled",
                1,
                _shrunk(
                    lambda n: (n.unrolled_layers(),),
                    "checkpoint-segments",
                    words="keep",
                    saving=0.5,
                ),
            ),
            (
                "in a layer",
                1,
                _shrunk(
                    lambda n: (n.layers(),), "tile", "checkpoint-loop", words="tiles", saving=0.08
                ),
            ),
            (
                "on a GPU",
                0.5,
                _shrunk(lambda n: (n.table(), *n.layer()), "tile", configuration="a GPU's rules"),
            ),
        ]
    },
    "whole, second: loops": (
        2,
        _shrunk(lambda n: n.around(n.long_scan()), "checkpoint-loop", size=16, saving=0.3),
    ),
    "whole, second: nested loops": (
        0.3,
        _shrunk(
            lambda n: (n.block(n.scans, [6], (n.block(n.scans, [9], (n.step(),)),)),),
            "checkpoint-loop",
            size=16,
            saving=0.2,
        ),
    ),
    "whole, hidden scans": (
        1,
        _shrunk(lambda n: (n.hidden_scan(),), "checkpoint-loop", size=16, saving=0.2),
    ),
    "whole, second: graph": (
        0.7,
        _shrunk(_one_of(grammar.GRAPHS), "tile", "checkpoint-loop", size=32, saving=0.4),
    ),
    "second: a shrunk loop": (
        1,
        _shrunk(lambda n: n.around(n.long_scan()), "checkpoint-loop", size=16, saving=0.1),
    ),
    "second: our loops": (1, _loops),
    "inner gradient in a loss": (
        1.5,
        _shrunk(
            lambda n: (n.block(grammar.PENALTIES, [0], (n.long_scan(),)),),
            "checkpoint-loop",
            size=16,
            saving=0.15,
        ),
    ),
    "inner gradient of a graph": (
        0.5,
        _shrunk(
            lambda n: (n.block(grammar.PENALTIES, [0], _one_of(grammar.GRAPHS)(n)),),
            "tile",
            size=32,
            saving=0.4,
        ),
    ),
    "any": (
        0.5,
        _shrunk(
            lambda n: (n.long_loop(), n.table()),
            *"forward-mode checkpoint-loop tile checkpoint-segments roll-loop batch-loops".split(),
        ),
    ),
}
