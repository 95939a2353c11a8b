"""`jaxmem.inspect`: how much memory a gradient needs, which lines hold it, and what cures it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from jaxmem._src import compat
from jaxmem._src.calls import arguments, reading, tracing
from jaxmem._src.calls.arguments import Argnums, Args, Kwargs
from jaxmem._src.compat import Jaxpr
from jaxmem._src.cost.device import Target, planning_for
from jaxmem._src.cost.holders import scaled_to
from jaxmem._src.errors import UsageError
from jaxmem._src.jaxprs import avals
from jaxmem._src.planning.problem import Problem
from jaxmem._src.planning.search import Search
from jaxmem._src.reports import (
    assembly,
    attention,
    cures,
    hints,
    large_arguments,
    options,
    train_steps,
)
from jaxmem._src.reports.contents import Option, decisive_bytes
from jaxmem._src.reports.donation import Donation
from jaxmem._src.reports.report import Report
from jaxmem._src.reports.spelling import Spelling, expression_for
from jaxmem._src.sizes import MIB, Budget, format_size

_MANY_RESIDUALS = 16 * MIB  # smaller residuals that XLA never stores are not worth a note


def inspect(
    fn: Callable[..., Any],
    args: Args,
    kwargs: Kwargs | None = None,
    *,
    argnums: Argnums = 0,
    has_aux: bool = False,
    grad: bool | None = None,
    donate_argnums: Argnums = (),
    budget: Budget | None = None,
    confirm: bool | None = None,
    device: Target = None,
    measure: bool = False,
) -> Report:
    """Report on the memory of `fn(*args, **kwargs)`, or of its gradient, without running it.

    It traces the program, and follows XLA's fusion and buffer assignment on shapes alone to find
    the lines that hold the memory. The verdict and its figure come from compiling the program.

    >>> import jax, jax.numpy as jnp
    >>> def loss(w):
    ...     return jax.lax.fori_loop(0, 10**6, lambda i, u: jnp.sin(u * w), w).sum()
    >>> report = inspect(loss, (jax.ShapeDtypeStruct((10**7,), jnp.float32),))
    >>> report.fits, round(report.peak_bytes / 1e12), report.findings[0].code
    (False, 80, 'loop-residuals')

    Args:
      fn: a function that `jax.jit` could trace. If it returns an array, the gradient is that of
        the array's sum.
      args: its arguments. Arrays, floats and `jax.ShapeDtypeStruct`s in them are traced, and
        other leaves, ints included, stay as they are.
      kwargs: its keyword arguments.
      argnums: the arguments to differentiate with respect to.
      has_aux: whether `fn` returns `(value, aux)`.
      grad: whether to differentiate `fn`. By default it is differentiated, unless it is a gradient,
        a Jacobian or a train step, or returns anything but one array of floats.
      donate_argnums: the arguments whose memory the results may take over.
      budget: bytes, or text such as "2GiB" or "50%" of the device. The default is 80%.
      confirm: whether to compile the program too, so that XLA's own figure decides. The default
        is to do so unless it would fit on CPU with nothing fused or freed, or is unrolled so far
        that this could take minutes. With False, nothing is compiled.
      device: a `jax.Device`, or a card that need not be here, such as "h100" or "rtx-4090".
        XLA compiles for such a card if `jaxmem[cuda]` is installed.
      measure: whether to run the options that fit after all, and give their times.
    Returns:
      A `jaxmem.Report`: the peak, the lines that hold it, the causes, and the options.

    Raises:
      JaxmemError: if `fn` cannot be traced, or differentiated for any reason but a while loop.
    """
    arguments.check_callable(fn, "inspect")
    check_arguments(args, kwargs, "jaxmem.inspect(fn, (x,))")
    call = arguments.Call.of(fn, args, kwargs or {})
    spelling = Spelling(expression_for(fn), argnums, has_aux, grad, donate_argnums, device, measure)
    return inspect_call(call, spelling, budget, confirm)


def check_arguments(args: object, kwargs: object, example: str) -> None:
    if not isinstance(args, tuple | list) or hasattr(args, "_fields"):
        raise UsageError(
            f"args is the tuple of all the arguments, not a {type(args).__name__}. For a single "
            f"argument write {example}."
        )
    if not isinstance(kwargs, Mapping | None):
        raise UsageError(f"kwargs is a dict of keyword arguments, not a {type(kwargs).__name__}.")


def inspect_call(
    call: arguments.Call, spelling: Spelling, budget: Budget | None, confirm: bool | None
) -> Report:
    """Reports on a call. `spelling` holds the options of `inspect` as the user gave them."""
    argnums, has_aux, grad = spelling.argnums, spelling.has_aux, spelling.grad
    with planning_for(spelling.device):
        program = tracing.trace(call)
        given = argnums, has_aux, grad, spelling.donate_argnums
        problem = Problem.of_call(call, program, budget, *given)
        if grad == reading.is_loss(call, program, argnums, has_aux):  # no line needs to repeat it
            spelling = dataclasses.replace(spelling, grad=None)
        if not problem.transform.parameters:
            return _inspect_as_it_is(call, problem, spelling, confirm)
        report = _inspect_gradient(problem, spelling, confirm)
        is_in_doubt = report.fits is False and grad is None
        return (
            assembly.with_notes(report, *hints.about_the_value(problem)) if is_in_doubt else report
        )


def _inspect_gradient(problem: Problem, spelling: Spelling, confirm: bool | None) -> Report:
    value, copies = problem.program.output_avals[0], problem.allowance.copies
    summed = f"It returns {avals.describe(value)}; this is the gradient of the sum."
    notes = [summed] if value.shape else []
    if problem.is_runnable:
        notes += [f"It is under a vmap, so it is counted {copies:,} times."] * (copies > 1)
        report = _as_written(problem, "gradient", notes, confirm)
    else:
        report = assembly.assemble_irreversible(problem, "gradient", notes)
    return _with_cures(report, problem, spelling, confirm)


def _wants_options(report: Report, spelling: Spelling) -> bool:
    is_hopeless = any(finding.code == "large-arguments" for finding in report.findings)
    return not is_hopeless and (spelling.measure or assembly.needs_advice(report))


def _with_cures(
    report: Report, problem: Problem, spelling: Spelling, confirm: bool | None
) -> Report:
    if not _wants_options(report, spelling):
        donation = Donation.find(problem) if report.fits else None
        found = [donation.finding(spelling)] if donation else []
        return dataclasses.replace(report, findings=(*report.findings, *found))
    rewrites = options.advise(Search(problem), spelling, confirm)
    advice, found = cures.beside(rewrites, problem, report.holders, spelling, confirm)
    if not advice and report.fits is False:
        advice = [Option((), "jaxmem.shrink", why_not="no loop or array in it can be rewritten")]
    # The large arrays are those of the Jacobian, and the better mode is the better cure.
    modes = [each for each in found if each.code.endswith("-mode")]
    hidden = ["large-intermediate" for each in modes if each.code == "jacobian-mode"]
    others = (each for each in (*report.findings, *found) if each.code not in hidden)
    findings = tuple(dict.fromkeys([*modes, *others]))
    report = dataclasses.replace(report, findings=findings, options=tuple(advice))
    return attention.with_fused_kernel(report, problem, confirm) if problem.is_runnable else report


def _inspect_as_it_is(
    call: arguments.Call, problem: Problem, spelling: Spelling, confirm: bool | None
) -> Report:
    program, needs = problem.program, problem.needs
    notes = [] if spelling.grad is False else hints.about_reading(call, program)
    report = _as_written(problem, "program", notes, confirm)
    report = _with_cures(report, problem, spelling, confirm)
    if not reading.holds_backward_pass(program):
        return dataclasses.replace(report, residual_bytes=None)
    if not train_steps.is_train_step(problem):
        return report
    peak = decisive_bytes(report) or 0
    whole = peak if program.automatic_devices == 1 else needs.peak_bytes
    shares = problem.unchanged.shares()
    roles = scaled_to(train_steps.split_peak(call, needs, shares, whole), peak)
    return dataclasses.replace(report, roles=tuple(roles))


def _as_written(problem: Problem, kind: str, notes: list[str], confirm: bool | None) -> Report:
    if problem.call and compat.traces_opaquely() and confirm is not False:
        problem.unchanged.native = _as_jax_traces_it(problem, problem.call)
    assembly.confirm_as_asked(problem, problem.unchanged, confirm)
    report, needs = assembly.assemble(problem, problem.unchanged, kind, notes), problem.needs
    if report.fits:
        report = assembly.with_notes(report, *hints.about_no_jit(problem))
    elif first := large_arguments.over_budget(problem):
        report = dataclasses.replace(report, findings=(first, *report.findings))
    temporaries = (report.confirmed or needs).temp_bytes
    if report.findings or needs.residual_bytes < max(_MANY_RESIDUALS, 4 * temporaries):
        return report
    size = format_size(needs.residual_bytes)
    return assembly.with_notes(
        report, f"Its jaxpr shows {size} of residuals, but XLA never stores them."
    )


def _as_jax_traces_it(problem: Problem, call: arguments.Call) -> Jaxpr:
    """Traces the transformed call with JAX's flags for high-level primitives left as they are.

    Under those flags `jax.checkpoint` saves other arrays than in the jaxpr that jaxmem reads.
    """
    with compat.taking_compiler_options():
        transformed = functools.partial(problem.transform, call.flat)
        return compat.make_jaxpr(transformed, *problem.program.input_avals)[0]
