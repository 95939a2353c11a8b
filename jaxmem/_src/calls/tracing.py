"""Trace a call to a program, without running it."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import jax

from jaxmem._src import compat, progress
from jaxmem._src.calls import aliases, arguments, numpyro_mistakes, trees
from jaxmem._src.calls.updates import Updates
from jaxmem._src.compat import Array, Arrays, Aval, FlatFunction, Jaxpr
from jaxmem._src.errors import JaxmemError, optional
from jaxmem._src.jaxprs import avals, limit, meshes, scopes, source, walk
from jaxmem._src.jaxprs.evaluate import evaluate, input_avals, retrace

CLOSED_OVER = "(closed over)"  # the name of an input that is not an argument


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A traced call: a jaxpr with no tracers among its constants.

    If the function closes over tracers of an outer transformation, those are `captured`, and follow
    the call's own arrays as inputs of the jaxpr. Arrays that the function stores in its arguments
    follow its results as outputs.
    """

    name: str
    jaxpr: Jaxpr
    captured: list[Array]
    input_names: list[str]
    outputs: trees.Skeleton
    user: source.UserCode
    sites: dict[str, scopes.Site]
    shardings: list[Any]  # those of the first inputs, with None where one is not known
    updates: Updates = dataclasses.field(default_factory=Updates)
    untraced: dict[int, Any] = dataclasses.field(default_factory=dict)  # concrete outputs, by index
    compiler_options: compat.CompilerOptions = ()  # those given to the function's own `jax.jit`

    @classmethod
    def of_jaxpr(cls, name: str, jaxpr: Jaxpr) -> "Program":
        """Wraps a jaxpr that is part of a larger program, and so has no call of its own."""
        outputs = trees.split([0.0] * len(jaxpr.outvars))[1]
        return cls(name, jaxpr, [], [], outputs, source.UserCode(), {}, [])

    def rewritten(self, fn: FlatFunction) -> "Program":
        return dataclasses.replace(self, jaxpr=retrace(fn, self.input_avals))

    @property
    def input_avals(self) -> list[Aval]:
        return input_avals(self.jaxpr)

    @property
    def output_avals(self) -> list[Aval]:
        return [atom.aval for atom in self.jaxpr.outvars]

    @property
    def result_avals(self) -> list[Aval]:
        return self.output_avals[: self.outputs.size]

    def result_paths(self) -> dict[int, str]:
        """Maps the index of each result to the expression for it, such as "result[1].position"."""
        shapes = [jax.ShapeDtypeStruct((), bool) for _ in self.result_avals]
        indices = {id(shape): index for index, shape in enumerate(shapes)}
        leaves = []
        # A class may refuse shapes in the place of arrays, and a dict's keys may not sort.
        with optional("name the results", TypeError, ValueError, AttributeError, AssertionError):
            leaves = jax.tree.leaves_with_path(self.outputs.fill(shapes))
        paths = {indices.get(id(leaf)): jax.tree_util.keystr(path) for path, leaf in leaves}
        return {i: f"result{paths[i]}" if i in paths else "a result" for i in range(len(shapes))}

    @property
    def is_repeatable(self) -> bool:
        """Whether this trace can be reused, because its outputs hold no mutable object."""
        mutables = [field.owner for field in self.updates.fields if field.owner is not None]
        self.outputs.key(mutables)
        self.updates.values.key(mutables)
        return not mutables

    @functools.cached_property
    def automatic_devices(self) -> int:
        return meshes.automatic_devices(self.jaxpr, self.shardings)

    @functools.cached_property
    def share_of_inputs(self) -> float:
        """The part of its inputs' bytes that automatic axes leave on each device.

        It is 1 if the program has a `shard_map`, whose types are those of one device already.
        """
        if self.automatic_devices == 1 or walk.find(self.jaxpr, "shard_map"):
            return 1
        pairs = [*itertools.zip_longest(self.input_avals, self.shardings)]
        own = sum(
            avals.nbytes(aval) / meshes.automatic_shards(sharding) for aval, sharding in pairs
        )
        return own / sum(map(avals.nbytes, self.input_avals)) if own else 1

    @property
    def hides_shardings(self) -> bool:
        """Whether an input may be split over automatic axes, and JAX does not tell how."""
        pairs = itertools.zip_longest(self.input_avals, self.shardings)
        return any(not own and meshes.may_be_split(aval) for aval, own in pairs)

    def __call__(self, *inputs: Array) -> list[Array]:
        return evaluate(self.jaxpr, *inputs)

    def finish(self, call: arguments.Call, outputs: Arrays) -> Any:
        """Make the function's changes to the arguments of `call`, and return its result."""
        self.updates.apply(call.arguments, outputs[self.outputs.size :])
        return self.outputs.fill(outputs)


def trace(
    call: arguments.Call, user: source.UserCode | None = None, keeps_host_values: bool = False
) -> Program:
    """Traces `call` to a `Program`.

    With `keeps_host_values`, the function gets its Python floats and NumPy arrays as they are, and
    not as tracers.
    """
    name, user = call.name, user or source.UserCode(source.module_of(call.fn))
    outcomes: list[tuple[trees.Skeleton, Updates, dict[int, Any]]] = []

    def flat(is_tied: bool, *tracers: Array) -> list[Array]:
        arrays = [
            own if keeps_host_values and arguments.is_host_value(own) else tracer
            for own, tracer in zip(call.arrays, tracers, strict=True)
        ]
        outputs, result, updates = call.on(arrays, is_tied)
        untraced = {k: x for k, x in enumerate(outputs) if not isinstance(x, jax.core.Tracer)}
        outcomes.append((result, updates, untraced))
        return outputs

    progress.announce(f"Tracing {name}")
    with explaining(f"Cannot trace {name}", call, user):
        # `[layer] * 12` is traced as twelve separate layers. If the function changes one of them,
        # it is traced again with all twelve as one object.
        for is_tied in False, True:
            with (
                limit.limiting_equations(name, user),
                _marking_sites() as met,
                compat.taking_compiler_options() as options,
            ):
                jaxpr = retrace(functools.partial(flat, is_tied), call.arrays)
            result, updates, untraced = outcomes[-1]
            if not (updates.fields and call.changes_a_tie(updates)):
                break
    again = functools.partial(retrace, functools.partial(flat, is_tied), call.arrays)
    with compat.taking_compiler_options():
        aliases.check(call, updates, jaxpr, again)
    limit.check_inlined_length(jaxpr, name, user)
    if compat.OPAQUE_PMAP and walk.find(jaxpr, compat.OPAQUE_PMAP):
        raise JaxmemError(
            f"jaxmem cannot see inside the jax.pmap of JAX {jax.__version__}, which {name} uses. "
            "Give it the function inside, or use jax.shard_map or JAX 0.8."
        )
    names, shardings = call.argument_names(), call.shardings
    program = Program(name, jaxpr, [], names, result, user, met, shardings, updates, untraced)
    program = dataclasses.replace(program, compiler_options=(*options.items(),))
    return capturing(program, *_with_consts_as_inputs(jaxpr, jax.core.Tracer))


def with_arrays_as_inputs(program: Program) -> Program:
    """Returns the program with all the constants of its jaxpr turned into captured inputs."""
    return capturing(program, *_with_consts_as_inputs(program.jaxpr, object))


def capturing(program: Program, jaxpr: Jaxpr, captured: list[Any]) -> Program:
    """Returns the program with `jaxpr` as its jaxpr, which takes `captured` as further inputs."""
    names = program.input_names + [CLOSED_OVER] * len(captured)
    shardings = program.shardings + meshes.shardings_of(captured)
    program = dataclasses.replace(program, jaxpr=jaxpr, captured=program.captured + captured)
    return dataclasses.replace(program, input_names=names, shardings=shardings)


def _with_consts_as_inputs(jaxpr: Jaxpr, kind: type) -> tuple[Jaxpr, list[Any]]:
    consts: Arrays = compat.consts_of(jaxpr)
    captured = [const for const in consts if isinstance(const, kind)]
    if not captured:
        return jaxpr, []
    own = len(jaxpr.invars)

    def lifted(*inputs: Array) -> list[Array]:
        supply = iter(inputs[own:])
        filled = [next(supply) if isinstance(c, kind) else c for c in consts]
        return evaluate(jaxpr, *inputs[:own], consts=filled)

    return retrace(lifted, input_avals(jaxpr) + [jax.typeof(c) for c in captured]), captured


_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


class NeedsValues(JaxmemError):
    """The function cannot be traced with only the shapes of its arguments."""


@contextlib.contextmanager
def explaining(failure: str, call: arguments.Call, user: source.UserCode) -> Iterator[None]:
    """Turns an exception from the user's code into a short error that points at their line."""
    try:
        yield
    except JaxmemError:
        raise
    except Exception as error:
        line = source.quote(user.stack_of_error(error) or _definition(call.fn, user))
        if isinstance(error, _NEEDS_VALUES):
            raise NeedsValues(
                f"{failure}:{line}\nThis line needs an array's values, but jaxmem, like jax.jit, "
                "knows only shapes. Use jnp.where or jax.lax.cond for a branch, jax.numpy in place "
                "of NumPy, and Python ints for sizes."
            ) from error
        words = "\n".join(filter(None, [source.summarise(error), _way_out(error)]))
        raise JaxmemError(f"{failure}:{line}\n{words}") from error


def _way_out(error: Exception) -> str | None:
    if "forward-mode autodiff (jvp) to a custom_vjp" in str(error):
        return (
            "A custom_vjp, such as odeint, has only reverse mode. Use jax.jacrev in the place of "
            "jax.jacfwd, and jax.jacrev(jax.jacrev(f)) in the place of jax.hessian(f)."
        )
    return numpyro_mistakes.MODEL if numpyro_mistakes.is_unseeded_model(error) else None


def _marking_sites() -> contextlib.AbstractContextManager[dict[str, scopes.Site]]:
    """Returns a context that marks NumPyro's sites, or does nothing if NumPyro is not imported."""
    if "numpyro" not in sys.modules:
        return contextlib.nullcontext({})
    return importlib.import_module("jaxmem._src.numpyro.sites").marking()


def _definition(fn: Any, user: source.UserCode) -> source.Stack:
    code = getattr(inspect.unwrap(fn), "__code__", None)
    if code is None or not user.owns(code.co_filename):
        return ()
    return (source.Frame(code.co_filename, code.co_firstlineno, code.co_name),)
