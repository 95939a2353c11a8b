"""A small Flax NNX next-token model with a large vocabulary and an Optax cross-entropy loss.
The tokens x vocabulary logits, their softmax and its cotangent dwarf the weights and every other activation."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

BUDGET_MIB = 128
FORWARD_IS_WRONG = True


class NextToken(nnx.Module):
    def __init__(self, vocabulary, width, rngs):
        self.embed = nnx.Embed(vocabulary, width, rngs=rngs)
        self.mix = nnx.Linear(width, width, rngs=rngs)
        self.head = nnx.Linear(width, vocabulary, rngs=rngs)

    def __call__(self, tokens):
        hidden = nnx.gelu(self.mix(self.embed(tokens)))
        return self.head(hidden)  # culprit


def build(scale: float = 1.0):
    """Return (fn, args): fn(*args) is a scalar, differentiated with respect to args[0] (any pytree)."""
    rng = np.random.default_rng(16)
    vocabulary, length = max(16, int(32000 * scale**0.5)), max(4, int(1024 * scale**0.5))
    tokens = jnp.asarray(rng.zipf(1.3, size=(8, length + 1)) % vocabulary)
    graph, state = nnx.split(NextToken(vocabulary, 64, nnx.Rngs(0)))

    def loss(state, tokens):
        logits = nnx.merge(graph, state)(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return loss, (state, tokens)
