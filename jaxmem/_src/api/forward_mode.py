"""`jaxmem.forward_mode`: a function whose gradient is computed forwards."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from jaxmem._src.calls import arguments, wrapping
from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.transforms import LEAKY_RULE, Transform, find_parameters, value_avals
from jaxmem._src.errors import JaxmemError, UsageError
from jaxmem._src.rewrites.forward_mode.jacobians import DEFAULT_CHUNK, ForwardMode

P = ParamSpec("P")
R = TypeVar("R")


def forward_mode(
    fn: Callable[P, R],
    *,
    argnums: arguments.Argnums = 0,
    has_aux: bool = False,
    chunk: int | None = None,
) -> Callable[P, R]:
    """`fn`, with a gradient that is computed forwards and so keeps no step of any loop.

    It is a `custom_jvp` that pushes `chunk` unit tangents through `fn` at a time, as `jax.jacfwd`
    pushes all of them. The gradient takes about `chunk + 1` times the memory of the value, and
    time in proportion to the number of parameters. It also passes through `while_loop`, which
    reverse mode cannot.

    >>> import jax
    >>> def loss(rate):
    ...     return jax.lax.fori_loop(0, 10_000, lambda i, x: x - rate * x, 1.0)
    >>> print(f"{jax.grad(forward_mode(loss))(1e-4):.0f}")
    -3679

    Args:
      fn: a function that `jax.jit` could trace. It is traced on each call, so it sees what it
        closes over as it is then.
      argnums: the arguments that hold the parameters.
      has_aux: whether `fn` returns `(value, aux)`. No Jacobian is computed for `aux`.
      chunk: how many parameters to differentiate in one pass. The default is 32.

    Returns:
      A function that is called as `fn` is, and that any JAX transformation accepts.

    Raises:
      JaxmemError: on a call, if `fn` has side effects, a collective over an outer axis, or a
        `custom_vjp` that its gradient passes through.
    """
    arguments.check_callable(fn, "forward_mode")
    arguments.as_positions(argnums)
    if chunk is not None and (not arguments.is_count(chunk) or chunk < 1):
        raise UsageError(f"chunk is a number of parameters, 1 or more, not {chunk!r}.")

    def prepare(call: arguments.Call, program: Program) -> Callable[[arguments.Call], Any]:
        transform = Transform(find_parameters(call, argnums), len(value_avals(program, has_aux)))
        mode = ForwardMode(program, transform)
        if reason := LEAKY_RULE if mode.has_leaky_rule() else mode.obstacle():
            raise JaxmemError(f"Forward mode cannot differentiate {program.name}: {reason}.")
        return wrapping.replacement(program, mode.function(chunk or DEFAULT_CHUNK), is_loss=True)

    prepared = wrapping.PerSignature(prepare)

    @wrapping.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        call = arguments.Call.of(fn, args, kwargs)
        return prepared(call)(call)

    return wrapper
