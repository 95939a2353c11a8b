"""The store of texts that the processes of `jax.distributed` share."""

import jax

from jaxmem._src.compat.private import distributed


def publish(key: str, text: str) -> None:
    """Gives the text to the other processes of `jax.distributed`, unless the key has one."""
    try:
        distributed.global_state.client.key_value_set(key, text)
    except jax.errors.JaxRuntimeError as error:
        if "ALREADY_EXISTS" not in str(error):
            raise


def published(key: str, seconds: int) -> str:
    """Waits for the text of this key, and raises `JaxRuntimeError` after so many seconds."""
    return distributed.global_state.client.blocking_key_value_get(key, 1000 * seconds)
