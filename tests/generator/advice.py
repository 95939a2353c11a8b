"""Hold a report to what it says: each line gives its figure, and the refusal agrees with it."""

import ast
import warnings

import jax
import pytest

import jaxmem
from generator import checking, drawing, prelude
from generator.checking import Outcome

_ROUNDING = 1.05, 8192  # the figure of a line may be so many times as large, and so many bytes more


def typed(line, fn):
    """The line's first argument is the user's own name for `fn`."""
    call = ast.parse(line, mode="eval")
    call.body.args[0] = ast.Name("fn", ast.Load())
    names = {"jax": jax, "jaxmem": jaxmem, "fn": fn}
    return eval(compile(ast.fix_missing_locations(call), "", "eval"), names)


def disagreements(fn, args, budget, **options):
    """Yields what is untrue in the report on this call, or differs from what `shrink` does."""
    report = jaxmem.inspect(fn, args, budget=budget, **options)
    is_loss = report.kind == "gradient"
    for option in report.options:
        if (option.how or "").startswith(("jaxmem.", "jax.jit(")) and "..." not in option.how:
            small = typed(option.how, fn)
            if hasattr(small, "plan") and small.plan(*args).peak_bytes != option.peak_bytes:
                yield f"{option} is planned as {small.plan(*args)}"
            if is_loss:
                small = jax.jit(jax.value_and_grad(small, has_aux=options.get("has_aux", False)))
            memory = small.lower(*args).compile().memory_analysis()
            held = memory.argument_size_in_bytes + memory.output_size_in_bytes
            peak = memory.temp_size_in_bytes + held - memory.alias_size_in_bytes
            if option.confirmed and peak > _ROUNDING[0] * option.peak_bytes + _ROUNDING[1]:
                yield f"{option} takes {peak:,} bytes"
    if report.fits is not False or "large-arguments" in str(report):
        return
    rewrites = [each for each in report.options if each.remedies and "donate" not in each.summary]
    if any(each.fits and not each.summary.startswith("without") for each in rewrites):
        jaxmem.shrink(fn, budget, **options).plan(*args)
        return
    with pytest.raises(jaxmem.BudgetError) as caught:
        jaxmem.shrink(fn, budget, **options).plan(*args)
    figures = [report.confirmed.peak_bytes, *filter(None, (each.peak_bytes for each in rewrites))]
    if min(figures) != caught.value.smallest_bytes:
        yield f"the report's least is {min(figures):,}, and {caught.value}"
    for option in report.options:
        if option.fits and option.how not in str(caught.value):
            yield f"the refusal lacks {option.how}"


def draw(seed):
    return drawing.draw(seed, ["tile", "checkpoint-loop", "roll-loop", "segments"][seed % 4])


def check(case):
    """The case's loss, or its gradient as a program, with a part of the memory that it needs."""
    with prelude.in_64_bits(), warnings.catch_warnings(action="ignore"):
        script = checking.execute(case.script(), dict(prelude.NAMES))
        loss, extra = script["program"](prelude.jax_loops()), script["make_extra"](0.5)
        if case.form not in ("array", "NumPy array", "a list of rates", "named tuple"):
            return Outcome("skipped", "its argument changes")
        args, is_whole = (script["P"], script["S"]), "whole" in case.stack
        fn = lambda p, s: loss(p, s, extra)[0]  # noqa: E731
        fn = jax.grad(fn) if is_whole else fn
        try:
            peak = jaxmem.inspect(fn, args, confirm=True, budget="1TiB").confirmed.peak_bytes
        except (jaxmem.JaxmemError, AttributeError):
            return Outcome("skipped", "it has no gradient as it is written")
        try:
            found = [*disagreements(fn, args, int(peak * (0.5 if case.size % 3 else 0.03)))]
        except (Exception, pytest.fail.Exception) as error:
            return Outcome("crash", checking.last_words(error))
        return Outcome("untrue", found[0][:600]) if found else Outcome("agrees")
