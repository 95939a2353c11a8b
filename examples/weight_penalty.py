"""A penalty on the largest weight. Its jaxpr keeps copies of the weights; compiled, it keeps none.

jaxmem report examples/weight_penalty.py --confirm
"""

import jax
import jax.numpy as jnp

import jaxmem


def penalty(weights):
    return sum(jnp.abs(layer).max() for layer in weights)


penalty_args = ([jax.ShapeDtypeStruct((2048, 2048), jnp.float32)] * 8,)


def main():
    print(jaxmem.inspect(penalty, penalty_args, confirm=True))


if __name__ == "__main__":
    main()
