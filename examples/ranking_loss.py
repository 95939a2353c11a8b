"""A loss over all pairs, from a double loop to a table to `pairwise_sum`.

python examples/ranking_loss.py
"""

import jax
import jax.numpy as jnp

import jaxmem


def misordered(higher, lower):
    return jax.nn.softplus(lower - higher)


def double_loop(scores):
    """Tracing unrolls it, so a few dozen items take minutes to compile."""
    total = 0.0
    for i, higher in enumerate(scores):
        for lower in scores[i + 1 :]:
            total += misordered(higher, lower)
    return total


def table(scores):
    """It compiles at once, and its memory grows with the square of the items."""
    return jnp.triu(misordered(scores[:, None], scores), 1).sum()


def tiled(scores):
    return jaxmem.pairwise_sum(misordered, scores, pairs="i<j")


def main():
    scores = jnp.array([2.0, 0.5, 1.0, -1.0])
    for loss in double_loop, table, tiled:
        print(f"{loss.__name__:12}", jax.grad(loss)(scores))
    for loss in table, tiled:
        print(
            "",
            jaxmem.inspect(loss, (jax.ShapeDtypeStruct((100_000,), "float32"),), budget="1GiB"),
            sep="\n",
        )


if __name__ == "__main__":
    main()
