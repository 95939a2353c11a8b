"""A ResNet-50 with BatchNorm in linen, batch 64 at 224 x 224."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax


class Block(nn.Module):
    c: int
    s: int

    @nn.compact
    def __call__(self, x):
        def bn(y):
            return nn.BatchNorm(use_running_average=False)(y)

        y = nn.relu(bn(nn.Conv(self.c, (1, 1), use_bias=False)(x)))
        y = nn.relu(bn(nn.Conv(self.c, (3, 3), self.s, use_bias=False)(y)))
        y = bn(nn.Conv(4 * self.c, (1, 1), use_bias=False)(y))
        if x.shape != y.shape:
            x = bn(nn.Conv(4 * self.c, (1, 1), self.s, use_bias=False)(x))
        return nn.relu(x + y)


class Net(nn.Module):
    c: int
    depths: tuple
    remat: bool

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(use_running_average=False)(nn.Conv(self.c, (7, 7), 2)(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for i, n in enumerate(self.depths):
            for j in range(n):
                x = (nn.remat(Block) if self.remat else Block)(
                    self.c * 2**i, 2 if i and not j else 1
                )(x)
        return nn.Dense(1000)(x.mean((1, 2)))


def build(is_full, by_hand=False):
    b, hw, c, depths = (64, 224, 64, (3, 4, 6, 3)) if is_full else (16, 128, 32, (3, 4, 6, 3))
    net = Net(c, depths, by_hand)

    def init():
        x = jax.random.normal(jax.random.key(0), (b, hw, hw, 3))
        v = net.init(jax.random.key(1), x)
        return v["params"], v["batch_stats"], x, jnp.arange(b)

    def loss(params, stats, x, y):
        logits, _ = net.apply({"params": params, "batch_stats": stats}, x, mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    return loss, jax.eval_shape(init) if is_full else jax.jit(init)()
