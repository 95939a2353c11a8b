"""An Adam fit that jits its step in each pass and keeps every prediction. watch() names both.

python examples/leaky_fit.py
"""

import jax
import jax.numpy as jnp
from jax.example_libraries import optimizers

import jaxmem


class Fit:
    def __init__(self, x, y):
        self.x, self.y = x, y
        start, self.update, self.get_params = optimizers.adam(0.1)
        self.state = start(jnp.zeros(3))

    def predict(self, coefficients):
        return jnp.polyval(coefficients, self.x)

    def loss(self, coefficients):
        return jnp.mean((self.predict(coefficients) - self.y) ** 2)

    def train_step(self, step, state):
        coefficients = self.get_params(state)
        return self.update(step, jax.grad(self.loss)(coefficients), state), self.predict(
            coefficients
        )


def leaky(fit, watcher):
    history = []
    for step in range(20):
        fit.state, prediction = jax.jit(fit.train_step)(step, fit.state)
        history.append(prediction)
        watcher.step()


def mended(fit, watcher):
    train_step, history = jax.jit(fit.train_step), []
    for step in range(20):
        fit.state, prediction = train_step(step, fit.state)
        history.append(float(prediction.mean()))
        watcher.step()


def main():
    x = jnp.linspace(-1.0, 1.0, 50_000)
    for loop in leaky, mended:
        with jaxmem.watch() as watcher:
            loop(Fit(x, 2 * x**2 - x), watcher)
        print(f"{loop.__name__}:\n{watcher.report()}\n")


if __name__ == "__main__":
    main()
