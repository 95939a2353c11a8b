"""`jaxmem.inspect`: how much memory a gradient needs, who holds it, and what cures it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxmem._src import progress
from jaxmem._src.calls import arguments, reading, tracing
from jaxmem._src.calls.arguments import Argnums
from jaxmem._src.calls.transforms import Objective
from jaxmem._src.calls.tracing import Program
from jaxmem._src.cost import device, xla
from jaxmem._src.cost.estimate import Estimate, estimate
from jaxmem._src.cost.holders import Holder, find_holders
from jaxmem._src.cost.timeline import timeline
from jaxmem._src.errors import JaxmemError, UsageError
from jaxmem._src.jaxprs import avals, meshes
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.search import Search
from jaxmem._src.reports import findings, options, train_steps
from jaxmem._src.reports.report import Report
from jaxmem._src.rewrites.remedy import Baseline
from jaxmem._src.sizes import MIB, Budget, format_size

_MANY_RESIDUALS = 16 * MIB
_MOST_TO_COMPILE = 2**60  # XLA counts bytes in 64 bits, and ends the process if they overflow
_AUTOMATIC_AXES = (
    "Automatic axes are the compiler's to split, so jaxmem asked XLA. The figure is for each "
    "device; the holders share it as they would on one."
)


@dataclasses.dataclass
class ConfirmIfPossible:
    """Stands for `confirm=True`, but keeps the error where the program cannot be compiled."""

    error: Exception | None = None


def inspect(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    argnums: Argnums = 0,
    has_aux: bool = False,
    grad: bool | None = None,
    donate_argnums: Argnums = (),
    budget: Budget | None = None,
    confirm: bool = False,
) -> Report:
    """Report on the memory of the gradient of `fn(*args, **kwargs)`, without running it.

    >>> import jax, jax.numpy as jnp
    >>> def loss(w):
    ...     return jax.lax.fori_loop(0, 10**6, lambda i, u: jnp.sin(u * w), w).sum()
    >>> report = inspect(loss, (jax.ShapeDtypeStruct((10**7,), jnp.float32),))
    >>> report.fits, round(report.peak_bytes / 1e12), report.findings[0].code
    (False, 80, 'loop-residuals')

    Args:
      fn: a function that `jax.jit` could trace. An array that it returns counts as summed.
      args: its arguments. Arrays, floats and `jax.ShapeDtypeStruct`s in them are traced, and
        other leaves, ints included, stay as they are.
      kwargs: its keyword arguments.
      argnums: the arguments to differentiate with respect to.
      has_aux: whether `fn` returns `(value, aux)`.
      grad: whether to differentiate `fn`. By default it is, unless it already is a gradient or a
        train step.
      donate_argnums: the arguments whose memory the results may take over.
      budget: bytes, or text such as "2GiB" or "50%" of the device. The default is 80%.
      confirm: also compile the program, and report XLA's own figure.

    Raises:
      JaxmemError: if `fn` cannot be traced, or differentiated for any reason but a while loop.
    """
    arguments.check_callable(fn, "inspect")
    check_arguments(args, kwargs, "jaxmem.inspect(fn, (x,))")
    call = arguments.Call.of(fn, args, kwargs or {})
    spelling = options.FunctionSpelling(options.variable_name(fn), argnums, has_aux)
    return inspect_call(call, spelling, grad, donate_argnums, device.budget_bytes(budget), confirm)


def check_arguments(args: object, kwargs: object, example: str) -> None:
    if not isinstance(args, tuple | list) or hasattr(args, "_fields"):
        raise UsageError(
            f"args is the tuple of all the arguments, not a {type(args).__name__}. For a single "
            f"argument write {example}."
        )
    if not isinstance(kwargs, Mapping | None):
        raise UsageError(f"kwargs is a dict of keyword arguments, not a {type(kwargs).__name__}.")


def inspect_call(
    call: arguments.Call,
    spelling: options.FunctionSpelling,
    grad: bool | None,
    donate_argnums: Argnums,
    budget: int,
    confirm: bool,
) -> Report:
    donated = call.arrays_of(donate_argnums, "donate_argnums")
    program = tracing.trace(call)
    if grad is None:
        grad = reading.needs_differentiating(program, spelling.has_aux)
    if not grad:
        donated = donated or reading.own_donations(program)
        return _inspect_as_it_is(call, program, donated, budget, confirm)
    objective = Objective.of(call, program, spelling.argnums, spelling.has_aux)
    return inspect_gradient(
        Baseline.of(call, objective), spelling, Allowance(budget), confirm, donated
    )


def inspect_gradient(
    baseline: Baseline,
    spelling: options.Spelling,
    allowance: Allowance,
    confirm: bool,
    donated: Sequence[int] = (),
) -> Report:
    program, plain = baseline.objective.program, baseline.plain
    search, value = Search(baseline, allowance), program.output_avals[0]
    budget = allowance.for_program
    notes = (
        [f"It returns {avals.describe(value)}; this is the gradient of the sum."]
        if value.shape
        else []
    )
    if plain is None:
        fields: dict[str, Any] = {
            "findings": (
                *findings.irreversible_loops(program, baseline.irreversible),
                *findings.accidental_broadcasts(program),
            ),
            "notes": tuple(notes),
        }
    else:
        needs = estimate(plain.gradient, donated) if donated else plain.estimate
        confirmed = _confirm_if(confirm, program, plain.gradient, needs, donated)
        fields = _figures(program, needs, confirmed, budget, notes)
        if confirmed is not None and not donated:
            search.confirmed[plain] = confirmed
    if allowance.copies > 1 and plain is not None:
        fields |= _times(fields, allowance.copies)
    is_curable = any(finding.code in findings.CURABLE for finding in fields["findings"])
    needs_advice = is_curable or not fields.get("fits")
    return Report(
        program.name,
        "gradient",
        value_peak_bytes=baseline.value.peak_bytes,
        budget_bytes=allowance.total,
        options=tuple(options.advise(search, spelling)) if needs_advice else (),
        **fields,
    )


def _times(fields: dict[str, Any], copies: int) -> dict[str, Any]:
    confirmed = fields["confirmed"]
    return {
        **{name: copies * fields[name] for name in ("peak_bytes", "temp_bytes", "residual_bytes")},
        "confirmed": confirmed
        and xla.Confirmed(copies * confirmed.peak_bytes, copies * confirmed.temp_bytes),
        "holders": tuple(holder.times(copies) for holder in fields["holders"]),
        "notes": (*fields["notes"], f"It is under a vmap, so it is counted {copies:,} times."),
        "timeline": (),
    }


def _inspect_as_it_is(
    call: arguments.Call, program: Program, donated: list[int], budget: int, confirm: bool
) -> Report:
    needs = estimate(program.jaxpr, donated)
    confirmed = _confirm_if(confirm, program, program.jaxpr, needs, donated)
    fields = _figures(program, needs, confirmed, budget, [])
    if not reading.holds_backward_pass(program):
        fields["residual_bytes"] = None
        return Report(program.name, "program", budget_bytes=budget, **fields)
    if not fields["fits"] or any(
        finding.code in findings.CURABLE for finding in fields["findings"]
    ):
        fields["notes"] += (f"To shrink it, {reading.how_to_shrink_its_loss(program)}.",)
    if train_steps.PARAMETERS in train_steps.roles_of_inputs(needs):
        fields["roles"] = _on_one_device(train_steps.split_peak(call, needs), fields["peak_bytes"])
        fields["findings"] += (
            *train_steps.missing_donation(call, program, needs, donated, budget),
        )
    return Report(program.name, "program", budget_bytes=budget, **fields)


def _confirm_if(
    is_asked: bool | ConfirmIfPossible,
    program: Program,
    jaxpr: Any,
    needs: Estimate,
    donated: Sequence[int],
) -> xla.Confirmed | None:
    if isinstance(is_asked, ConfirmIfPossible):
        try:
            if needs.peak_bytes > _MOST_TO_COMPILE:
                raise JaxmemError(f"{format_size(needs.peak_bytes)} is too much for XLA to count.")
            return confirm_program(program, jaxpr, needs, donated)
        except Exception as error:  # JAX has no one type for what a backend cannot lower
            is_asked.error = error
            return None
    is_needed = program.automatic_devices > 1 and xla.can_compile(jaxpr)
    return confirm_program(program, jaxpr, needs, donated) if is_asked or is_needed else None


def _on_one_device(holders: Sequence[Holder], peak: int) -> tuple[Holder, ...]:
    total = sum(holder.bytes for holder in holders)
    return tuple(holder if total == peak else holder.times(peak / total) for holder in holders)


def confirm_program(
    program: Program, jaxpr: Any, needs: Estimate, donated: Sequence[int] = ()
) -> xla.Confirmed:
    if not xla.can_compile(jaxpr):
        raise UsageError(
            f"{program.name} cannot be compiled apart from the transformation that it is called "
            "in. Inspect it outside, or pass confirm=False."
        )
    progress.announce(f"Compiling {program.name}")
    return xla.confirm(jaxpr, needs.constant_bytes, program.shardings, donated)


def _figures(
    program: Program,
    needs: Estimate,
    confirmed: xla.Confirmed | None,
    budget: int,
    notes: list[str],
) -> dict[str, Any]:
    """The fields of a report that come from one estimate."""
    peak = (confirmed or needs).peak_bytes
    figures: Estimate | xla.Confirmed = needs
    if program.automatic_devices > 1 and confirmed:
        figures = confirmed
        notes = [*notes, _AUTOMATIC_AXES]
    elif meshes.meshes_in(program.jaxpr):
        notes = [*notes, "The figures are for each device."]
    found = findings.diagnose(
        program, needs, budget * needs.peak_bytes // max(figures.peak_bytes, 1)
    )
    if not found and needs.residual_bytes >= max(_MANY_RESIDUALS, 4 * needs.temp_bytes):
        size = format_size(needs.residual_bytes)
        notes = [*notes, f"Its jaxpr shows {size} of residuals, but XLA never stores them."]
    return {
        "peak_bytes": figures.peak_bytes,
        "temp_bytes": figures.temp_bytes,
        "residual_bytes": needs.residual_bytes,
        "fits": peak <= budget,
        "confirmed": confirmed,
        "holders": _on_one_device(find_holders(needs, program), figures.peak_bytes),
        "findings": tuple(found),
        "notes": (*notes, *free_memory_notes(peak, budget)),
        "timeline": timeline(needs) if figures is needs else (),
    }


def free_memory_notes(peak: int, budget: int) -> list[str]:
    free = device.free_bytes()
    return [f"Only {format_size(free)} is free right now."] if free < peak <= budget else []
