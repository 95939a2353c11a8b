"""A small CNN with optax: what its train step holds, and a watch over training and validation.

jaxmem report examples/small_cnn.py
python examples/small_cnn.py
"""

import jax
import jax.numpy as jnp
import optax

import jaxmem

optimiser = optax.adam(1e-2)


def logits(params, images):
    hidden = jax.nn.relu(jax.lax.conv(images, params["kernel"], (1, 1), "SAME"))
    return jax.nn.relu(hidden.reshape(len(images), -1) @ params["dense"]) @ params["head"]


def loss(params, batch):
    images, labels = batch
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, images), labels).mean()


def train_step(params, opt_state, batch):
    value, grads = jax.value_and_grad(loss)(params, batch)
    updates, opt_state = optimiser.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, value


@jax.jit
def make_batch(seed):
    """Is the upper half of the image the brighter one?"""
    images = jax.random.normal(jax.random.key(seed), (64, 1, 16, 16))
    return images, (images[:, 0, :8].sum((1, 2)) > images[:, 0, 8:].sum((1, 2))).astype(int)


def train_step_args():
    shapes = {"kernel": (8, 1, 3, 3), "dense": (8 * 16 * 16, 128), "head": (128, 2)}
    params = {name: 0.05 * jax.random.normal(jax.random.key(0), s) for name, s in shapes.items()}
    return params, optimiser.init(params), make_batch(0)


def main():
    params, opt_state, batch = train_step_args()
    print(jaxmem.inspect(train_step, (params, opt_state, batch)), end="\n\n")

    step = jax.jit(train_step, donate_argnums=(0, 1))  # as that report advises
    validate = jax.jit(loss)
    jaxmem.testing.assert_fits(step, (params, opt_state, batch), "8MiB")
    with jaxmem.watch() as watcher:
        for epoch in range(3):
            for index in range(15):
                params, opt_state, _ = step(params, opt_state, make_batch(100 * epoch + index))
                watcher.step()
            losses = [validate(params, make_batch(-seed)) for seed in range(1, 5)]
            print(f"epoch {epoch}: validation loss {jnp.mean(jnp.stack(losses)):.3f}")
    print(watcher.report())


if __name__ == "__main__":
    main()
