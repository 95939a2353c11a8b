"""Read an argument from the command line: a shape such as f32[1000,3], or a Python literal."""

import ast
import re
from typing import Any

import jax
import jax.numpy as jnp

from jaxmem._src.errors import UsageError

_SHAPE = re.compile(r"(?P<dtype>[A-Za-z]\w*)\s*\[(?P<axes>[^\[\]]*)\]")
_SHORT_TYPE = re.compile(r"(bf|f|i|u|c)(\d+)")
_LONG_NAMES = {"bf": "bfloat", "f": "float", "i": "int", "u": "uint", "c": "complex"}
_HELP = (
    "Write a shape in quotes, such as 'f32[1000,3]', 'i32[]' or 'key[]'; a Python literal, such as "
    """0.5 or "'tanh'"; or a tuple, list or dict of these."""
)


def _abstract(dtype: str, axes: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    if dtype == "key":
        return jax.ShapeDtypeStruct(axes, jax.eval_shape(jax.random.key, 0).dtype)
    if jax.dtypes.canonicalize_dtype(dtype) != jnp.dtype(dtype):
        raise UsageError(
            f"JAX would turn {dtype} into 32 bits, and halve the figures. Set JAX_ENABLE_X64=1, "
            "or ask for a 32-bit type."
        )
    return jax.ShapeDtypeStruct(axes, dtype)


def parse(text: str) -> Any:
    """Parses one command-line argument into a pytree of literals and `jax.ShapeDtypeStruct`s."""
    shapes: list[jax.ShapeDtypeStruct] = []

    def set_aside(match: re.Match[str]) -> str:
        shapes.append(_abstract(_dtype(match["dtype"], text), _axes(match["axes"], text)))
        return repr(b"%d" % (len(shapes) - 1))

    literal = _SHAPE.sub(set_aside, text.strip())
    try:
        tree = ast.literal_eval(literal)
    except (ValueError, SyntaxError, TypeError):
        raise UsageError(f"Cannot read the argument {text!r}. {_HELP}") from None
    if not shapes and isinstance(tree, list | tuple) and tree and all(type(n) is int for n in tree):
        axes = ",".join(map(str, tree))
        raise UsageError(f"The shape {text!r} needs a type: write 'f32[{axes}]'.")
    return jax.tree.map(lambda x: shapes[int(x)] if isinstance(x, bytes) and shapes else x, tree)


def _dtype(name: str, text: str) -> str:
    if short := _SHORT_TYPE.fullmatch(name):
        name = _LONG_NAMES[short[1]] + short[2]
    try:
        if name == "key" or (len(name) > 3 and jnp.dtype(name).kind in "biufcV"):
            return name
    except TypeError:
        pass
    raise UsageError(f"The argument {text!r} has an unknown type. Try f32, bf16, i32, bool or key.")


def _axes(axes: str, text: str) -> tuple[int, ...]:
    words = [word.strip() for word in axes.removesuffix(",").split(",")] if axes.strip() else []
    if not all(re.fullmatch(r"[0-9]+(_[0-9]+)*", word) for word in words):
        raise UsageError(f"The sizes in {text!r} must be whole numbers, as in 'f32[1000,3]'.")
    return tuple(map(int, words))
