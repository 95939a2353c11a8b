"""The rewrites that can be drawn, each with a shape of program that it can work on."""

from generator import grammar
from generator.cases import Case, Node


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
