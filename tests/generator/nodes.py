"""Draw the parts of a program from the grammar."""

from generator import grammar
from generator.cases import Node


class Nodes:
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
