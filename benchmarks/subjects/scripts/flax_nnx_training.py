"""Three steps of Adam on a residual network with dropout, under `nnx.jit`."""

import jax
import optax
from flax import nnx

BUDGET = "256MiB"


class Network(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([nnx.Linear(128, 128, rngs=rngs) for _ in range(10)])
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        for layer in self.layers:
            x += self.dropout(nnx.gelu(layer(x)))
        return x


@nnx.jit
def train_step(network, optimiser, x):
    loss, grads = nnx.value_and_grad(lambda network: (network(x) ** 2).mean())(network)
    optimiser.update(network, grads)
    return loss


if __name__ == "__main__":
    network = Network(nnx.Rngs(0))
    optimiser = nnx.Optimizer(network, optax.adam(1e-3), wrt=nnx.Param)
    x = jax.numpy.sin(jax.numpy.arange(80_000 * 128.0)).reshape(-1, 128)
    for _ in range(3):
        print(train_step(network, optimiser, x))
