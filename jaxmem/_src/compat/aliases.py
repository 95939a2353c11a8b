"""Names for the types that recur."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxmem._src.compat import private

if TYPE_CHECKING:
    # JAX's classes with `aval` as a `ShapedArray`. JAX says `AbstractValue`, which has no shape.
    from jax.core import ShapedArray
    from jax.extend import core
    from jax.extend.core import Primitive

    class Var(core.Var):
        aval: ShapedArray

    class Literal(core.Literal):  # type: ignore[misc]
        aval: ShapedArray

    class Equation(core.JaxprEqn):
        invars: list[Var | Literal]  # type: ignore[assignment]
        outvars: list[Var]  # type: ignore[assignment]

    class Jaxpr(core.ClosedJaxpr):
        """Up to JAX 0.10, the jaxpr of a call may be open, and then has no `consts`."""

        constvars: list[Var]  # type: ignore[assignment]
        invars: list[Var]  # type: ignore[assignment]
        eqns: list[Equation]  # type: ignore[assignment]
        outvars: list[Var | Literal]  # type: ignore[assignment]
else:
    # `jax.extend` has these too, but importing it imports Pallas and all that Pallas needs.
    core = private.core
    Var, Literal, Equation, Primitive = core.Var, core.Literal, core.JaxprEqn, core.Primitive
    Jaxpr = getattr(core, "ClosedJaxpr", core.Jaxpr)

Atom = Var | Literal
Aval = Any  # an abstract value, or a `jax.ShapeDtypeStruct` or an array that stands for one
Traceback = Any
Array = Any  # what a variable holds: an array, a tracer, or one of NumPy's or Python's numbers
PyTree = Any
Indices = tuple[int, ...]  # positions among the inputs or the outputs
Arrays = Sequence[Array]
Cotangents = dict[int, Array]  # keyed by the output's index; symbolic zeros are left out
Pushed = tuple[Arrays, Arrays]  # what a JVP rule returns: the outputs and their tangents
BatchAxes = Sequence[Any]  # each operand's batch axis, or None if it is not mapped
Batched = tuple[Arrays, BatchAxes]  # what a batching rule returns
CompilerOptions = tuple[tuple[str, Any], ...]  # as given to `jax.jit`
FlatFunction = Callable[..., Arrays]  # from a jaxpr's inputs to its outputs
