"""Decide whether to differentiate a function, or to read it as it is."""

from jax.extend import core

from jaxmem._src import compat
from jaxmem._src.errors import UsageError
from jaxmem._src.program import walk
from jaxmem._src.program.tracing import Program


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
    if len(program.output_avals) == 1:
        return _ends_backwards(program.jaxpr, 0)
    return holds_backward_pass(program)


def holds_backward_pass(program: Program) -> bool:
    return any(_is_backward(found.eqn) for found in walk.equations(program.jaxpr))


def _is_backward(eqn: compat.Equation) -> bool:
    return bool(compat.is_backward(eqn.source_info.name_stack))


def _ends_backwards(jaxpr: compat.Jaxpr, index: int) -> bool:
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
    if len(program.jaxpr.eqns) != 1:
        return []
    (eqn,) = program.jaxpr.eqns
    flags = zip(eqn.invars, eqn.params.get("donated_invars", ()), strict=False)
    donated = {id(var) for var, is_donated in flags if is_donated}
    return [index for index, var in enumerate(program.jaxpr.invars) if id(var) in donated]
