"""GPT-2 small in NNX: dropout, nnx.scan over layers, dot_product_attention, bf16."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx


class Block(nnx.Module):
    def __init__(self, d, heads, rate, dtype, rngs):
        self.heads = heads
        self.n1 = nnx.LayerNorm(d, dtype=dtype, rngs=rngs)
        self.n2 = nnx.LayerNorm(d, dtype=dtype, rngs=rngs)
        self.qkv = nnx.Linear(d, 3 * d, dtype=dtype, rngs=rngs)
        self.out = nnx.Linear(d, d, dtype=dtype, rngs=rngs)
        self.up = nnx.Linear(d, 4 * d, dtype=dtype, rngs=rngs)
        self.down = nnx.Linear(4 * d, d, dtype=dtype, rngs=rngs)
        self.drop = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x):
        b, t, d = x.shape
        q, k, v = (a.reshape(b, t, self.heads, -1) for a in jnp.split(self.qkv(self.n1(x)), 3, -1))
        a = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x = x + self.drop(self.out(a.reshape(b, t, d)))
        h = nnx.gelu(self.up(self.n2(x)))
        return x + self.drop(self.down(h))


class GPT(nnx.Module):
    def __init__(self, vocab, t, d, heads, layers, rate, dtype, remat, rngs):
        self.remat = remat
        self.embed = nnx.Embed(vocab, d, dtype=dtype, rngs=rngs)
        self.pos = nnx.Embed(t, d, dtype=dtype, rngs=rngs)
        self.norm = nnx.LayerNorm(d, dtype=dtype, rngs=rngs)
        self.blocks = nnx.vmap(lambda k: Block(d, heads, rate, dtype, nnx.Rngs(k)))(
            jax.random.split(rngs.params(), layers)
        )

    def __call__(self, tokens):
        x = self.embed(tokens) + self.pos(jnp.arange(tokens.shape[1]))

        def layer(x, block):
            return block(x)

        x = nnx.scan(
            nnx.remat(layer) if self.remat else layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
        )(x, self.blocks)
        return self.embed.attend(self.norm(x))


def model_loss(model, tokens, labels):
    logits = model(tokens).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def sizes(is_full):
    return (50257, 1024, 768, 12, 12, 16) if is_full else (8192, 256, 192, 6, 4, 16)


def build(is_full, by_hand=False, rate=0.1):
    vocab, t, d, heads, layers, b = sizes(is_full)
    dtype = jnp.bfloat16 if is_full else jnp.float32

    def make():
        return GPT(vocab, t, d, heads, layers, rate, dtype, by_hand, nnx.Rngs(0))

    graph, params, rest = nnx.split(nnx.eval_shape(make) if is_full else make(), nnx.Param, ...)
    tokens = jax.random.randint(jax.random.key(0), (b, t), 0, vocab)

    def loss(params, rest, tokens, labels):
        return model_loss(nnx.merge(graph, params, rest, copy=True), tokens, labels)

    def micro(params, rest, tokens, labels):
        one = jax.checkpoint(lambda xy: loss(params, rest, xy[0][None], xy[1][None]))
        return jax.lax.map(one, (tokens, labels)).mean()

    return micro if by_hand else loss, (params, rest, tokens, jnp.roll(tokens, -1, 1))
