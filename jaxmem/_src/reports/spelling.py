"""How the user would type a cure."""

import dataclasses
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any, ClassVar

from jaxmem._src import compat
from jaxmem._src.calls.arguments import Argnums, name_of
from jaxmem._src.cost.device import Target
from jaxmem._src.jaxprs.source import UserCode
from jaxmem._src.rewrites.forward_mode.jacobians import DEFAULT_CHUNK

_DEFAULTS = {"argnums": 0, "has_aux": False, "in_axes": 0, "out_axes": 0, "axis_name": None}


@dataclasses.dataclass(frozen=True)
class Spelling:
    """Writes the calls that a report suggests. Subclasses do so for NumPyro and `jaxmem run`."""

    name: str
    argnums: Argnums = 0
    has_aux: bool = False
    grad: bool | None = None  # set only if jaxmem's guess would be wrong
    donate_argnums: Argnums = ()
    device: Target = None
    measure: bool = False
    module: ClassVar[str] = "jaxmem"

    def shrink(self, budget: str | None, remedies: tuple[str, ...] | None) -> str:
        chosen = ", ".join(f'"{name}"' for name in remedies or ())
        extras = (
            None if self.grad is None else f"grad={self.grad}",
            None if self.donate_argnums == () else f"donate_argnums={self.donate_argnums}",
            chosen and f"remedies=[{chosen}]",
            None if self.device is None else f"device={_expression_for_device(self.device)}",
            "measure=True" if self.measure and not remedies else None,
        )
        return self._call("shrink", budget and f'"{budget}"', *extras)

    def forward_mode(self, chunk: int, parameters: int) -> str | None:
        """Returns the call of `forward_mode`. A subclass returns None if `shrink` must be used."""
        is_default = chunk == min(parameters, DEFAULT_CHUNK)
        return self._call("forward_mode", None, None if is_default else f"chunk={chunk}")

    def _call(self, function: str, budget: str | None, *extras: str | None) -> str:
        argnums = None if self.argnums == 0 else f"argnums={self.argnums}"
        words = self.name, budget, argnums, "has_aux=True" if self.has_aux else None, *extras
        return f"{self.module}.{function}({', '.join(filter(None, words))})"


def expression_for(fn: Callable[..., Any]) -> str:
    """Returns an expression for `fn` in the user's code, such as "step" or "jax.grad(loss)".

    `__name__` is not enough, because a wrapper has the name of the function that it wraps.
    """
    own = name_of(fn)
    if hasattr(fn, "__wrapped__") or not own.isidentifier() or not hasattr(fn, "__name__"):
        if variable := _variable_holding(fn, own):
            return variable
        if made := compat.transformation_of(fn):
            name, given = made
            changed = (
                f"{k}={given[k]!r}"
                for k, usual in _DEFAULTS.items()
                if given.get(k, usual) != usual
            )
            text = f"jax.{name}({', '.join([expression_for(given['fun']), *changed])})"
            return re.sub(r"^jax\.jacfwd\(jax\.jacrev\((\w+)\)\)$", r"jax.hessian(\1)", text)
        if compat.is_jitted(fn) and compat.transformation_of(inner := fn.__wrapped__):  # type: ignore[attr-defined]
            return f"jax.jit({expression_for(inner)})"
    return own if hasattr(fn, "__name__") and own.isidentifier() else "fn"


def _expression_for_device(device: Target) -> str:
    if isinstance(device, str):
        return f'"{device}"'
    return _variable_holding(device, "device") or "device"


def _variable_holding(fn: object, preferred: str) -> str | None:
    user = UserCode()
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if user.owns(frame.f_code.co_filename):
            scope = frame.f_globals | dict(frame.f_locals)
            names = [name for name, value in scope.items() if value is fn and name[0].isalpha()]
            return preferred if preferred in names else next(iter(names), None)
    return None
