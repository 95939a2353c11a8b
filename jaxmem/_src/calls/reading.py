"""Decide whether to differentiate a function, or to read it as it is."""

import itertools

from jax.extend import core

from jaxmem._src import compat
from jaxmem._src.calls.tracing import Program
from jaxmem._src.compat import Equation, Jaxpr
from jaxmem._src.errors import UsageError
from jaxmem._src.jaxprs import walk
from jaxmem._src.jaxprs.source import Frame

_MOST_EQUATIONS_SEARCHED = 2000  # for a name, which is not worth a long search


def needs_differentiating(program: Program, has_aux: bool) -> bool:
    if has_aux or not holds_backward_pass(program):
        return True
    if is_gradient_or_step(program):
        return False
    if not program.output_avals[0].shape:
        return True  # a loss with a derivative in it, such as a gradient penalty
    raise UsageError(
        f"{program.name} takes a gradient inside and returns one array, so it could be an update "
        "step or a batch of losses. Pass grad=False to inspect it as it is, or grad=True to "
        "inspect its gradient."
    )


def is_gradient_or_step(program: Program) -> bool:
    if len(program.result_avals) == 1:
        return _ends_backwards(program.jaxpr, 0) or _updates_by_gradient(program)
    return holds_backward_pass(program)


def _updates_by_gradient(program: Program) -> bool:
    """Whether an array that it puts into its arguments is computed from a backward pass."""
    if not (updated := program.jaxpr.outvars[program.outputs.size :]):
        return False
    backward_equations, reached = walk.Tally(_is_backward), set[int]()
    for eqn in program.jaxpr.eqns:
        if backward_equations.within(eqn) or not reached.isdisjoint(map(id, eqn.invars)):
            reached.update(map(id, eqn.outvars))
    return not reached.isdisjoint(map(id, updated))


def holds_backward_pass(program: Program) -> bool:
    return any(_is_backward(found.eqn) for found in walk.equations(program.jaxpr))


def _is_backward(eqn: Equation) -> bool:
    return bool(compat.is_backward(eqn.source_info.name_stack))


def _ends_backwards(jaxpr: Jaxpr, index: int) -> bool:
    """Whether a backward pass makes this output, so that it is itself a gradient."""
    output = jaxpr.outvars[index]
    for eqn in reversed(jaxpr.eqns):
        if isinstance(output, core.Literal) or output not in eqn.outvars:
            continue
        if _is_backward(eqn):
            return True
        if eqn.primitive.name == "jit":
            return _ends_backwards(walk.inner_jaxprs(eqn)[0], eqn.outvars.index(output))
        if eqn.primitive.name not in ("transpose", "reshape", "convert_element_type", "add_any"):
            break
        output = eqn.invars[0]
    return False


def own_donations(program: Program) -> list[int]:
    """The inputs that a function donates because it was jitted so."""
    donated = {
        id(var)
        for eqn in program.jaxpr.eqns
        for var, is_donated in zip(eqn.invars, eqn.params.get("donated_invars", ()), strict=False)
        if is_donated
    }
    return [index for index, var in enumerate(program.jaxpr.invars) if id(var) in donated]


def differentiated_function(program: Program) -> Frame | None:
    """The user's outermost frame under the derivative, and one with a name if there is one."""
    found = None
    for located in itertools.islice(walk.equations(program.jaxpr), _MOST_EQUATIONS_SEARCHED):
        tracebacks = (eqn.source_info.traceback for eqn in located.outwards())
        frames = [at for each in tracebacks for at in compat.code_locations(each)]
        entries = [i for i, (code, _) in enumerate(frames) if compat.enters_derivative(code)]
        for code, line in reversed(frames[: entries[-1]] if entries else ()):
            if program.user.owns(code.co_filename):
                found = Frame(code.co_filename, line, code.co_name)
                if code.co_name.isidentifier():
                    return found
    return found


def outermost_function(program: Program) -> str | None:
    """The name of the first function of the user's that the program enters."""
    located = itertools.islice(walk.equations(program.jaxpr), _MOST_EQUATIONS_SEARCHED)
    frames = (frame for each in located for frame in reversed(each.stack(program.user)))
    return next((frame.function for frame in frames if frame.function.isidentifier()), None)
