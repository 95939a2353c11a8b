"""From a seed to a case: a rewrite, a program for it, and the transformations around them."""

import dataclasses
import random

from generator import grammar
from generator.cases import Case
from generator.nodes import Nodes
from generator.rewrites import REWRITES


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
    fields = REWRITES[rewrite][1](Nodes(rng, has_vjps))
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
    elif chance < 0.6:
        stack.append("under a rule")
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
