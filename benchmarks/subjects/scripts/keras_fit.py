"""`model.fit` of an LSTM on long sequences."""

import os

import numpy as np

BUDGET = "256MiB"

if __name__ == "__main__":
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(512, 1500, 4)).astype("float32")
    model = keras.Sequential(
        [keras.Input(x.shape[1:]), keras.layers.LSTM(96), keras.layers.Dense(1)]
    )
    model.compile("adam", "mse")
    print(*model.fit(x, x[:, -1, :1], batch_size=256, epochs=2, verbose=0).history["loss"])
