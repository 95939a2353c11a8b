"""A Keras 3 functional transformer encoder, through stateless_call."""

import jax
import jax.numpy as jnp
import keras
from keras import layers as L


def make(t, d, n):
    x = inp = keras.Input((t, d))
    for _ in range(n):
        h = L.LayerNormalization()(x)
        x = x + L.Dropout(0.1)(L.MultiHeadAttention(4, d // 4)(h, h))
        x = x + L.Dense(d)(L.Dense(4 * d, activation="gelu")(L.LayerNormalization()(x)))
    return keras.Model(inp, L.Dense(1)(L.GlobalAveragePooling1D()(x)))


def build(is_full, by_hand=False):
    b, t, d, n = (64, 512, 256, 6) if is_full else (32, 256, 128, 3)
    model = make(t, d, n)

    def one(weights, state, x):
        y, _ = model.stateless_call(weights, state, x, training=True)
        return jnp.mean(y**2)

    def micro(weights, state, x):
        return jax.lax.map(
            jax.checkpoint(lambda x: one(weights, state, x)), x.reshape(-1, 2, t, d)
        ).mean()

    x = (
        jax.ShapeDtypeStruct((b, t, d), jnp.float32)
        if is_full
        else jax.random.normal(jax.random.key(0), (b, t, d))
    )
    return micro if by_hand else one, (
        [v.value for v in model.trainable_variables],
        [v.value for v in model.non_trainable_variables],
        x,
    )
