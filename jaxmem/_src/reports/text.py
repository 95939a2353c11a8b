"""A report for the terminal: the verdict, the cause in the user's own lines, and what to type.

All strings go in as `Text`, so that nothing in a file name or a source line is taken for markup.
"""

import io
from collections.abc import Iterator, Sequence

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from jaxmem._src.cost.holders import Holder, total_of
from jaxmem._src.jaxprs.source import Frame, Stack
from jaxmem._src.reports.contents import Contents, Option, decisive_bytes
from jaxmem._src.sizes import format_need, format_seconds, format_size

WIDTH = 80

_MOST_HOLDERS = 4
_MOST_PARTS = 3
_WIDEST_SUMMARY = 50
_SMALLEST_SHARE = 0.02
_NAME_A_CHANGE = """
    accidental-broadcast attention-scores dense-mass hessian-mode jacobian-mode large-arguments
    live-arrays stored-draws
""".split()
_SUBJECTS = {
    "gradient": "the gradient",
    "mcmc": "the run",
    "svi": "the fit",
    "predictive": "the prediction",
}


def plain(report: Contents) -> str:
    file = io.StringIO()
    console = Console(file=file, width=WIDTH, color_system=None, force_jupyter=False)
    console.print(render(report), crop=False)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def render(report: Contents) -> RenderableType:
    is_healthy = not report.findings and report.fits is not False
    parts = [_verdict, _roles, *([] if is_healthy else [_holders, _findings]), _options]
    sections = [[*part(report)] for part in parts]
    return Group(*[row for section in sections if section for row in (Text(), *section)][1:])


def claim_of(report: Contents) -> str:
    """Returns the words before the verdict's figure, such as "the gradient needs about "."""
    subject = "as it is, the step" if report.roles else _SUBJECTS.get(report.kind, "as it is, it")
    place = f"on {report.device}, " if is_on_accelerator(report) else ""
    return f"{place}{subject} needs {'' if _is_xlas(report) else 'about '}"


def source_of(report: Contents) -> str:
    """Returns the sentence that says whether the figure is XLA's own or an estimate."""
    if report.peak_bytes is None:
        return ""
    if not report.confirmed or report.unconfirmed_bytes == report.confirmed.peak_bytes:
        return "That is an estimate. "
    if not _is_xlas(report):
        own = format_size(report.confirmed.peak_bytes - report.unconfirmed_bytes)
        return f"Of that, {own} is XLA's own figure. "
    own, estimate = (format_size(each.peak_bytes or 0) for each in (report.confirmed, report))
    return f"That is XLA's own figure{'' if own == estimate else f'; the estimate is {estimate}'}. "


def _is_xlas(report: Contents) -> bool:
    """Whether the figure, once rounded, comes from XLA alone, with no estimated part added."""
    peak = report.confirmed.peak_bytes if report.confirmed else None
    return peak is not None and format_size(peak - report.unconfirmed_bytes) == format_size(peak)


def lack_of_figure(report: Contents) -> str:
    return "reverse mode cannot take the gradient" if report.findings else "it was not judged"


def need_of(report: Contents, peak: int) -> str:
    return format_need(peak, report.budget_bytes or peak)


def size_of(option: Option) -> str:
    return "~" * (not option.confirmed) + format_size(option.peak_bytes or 0)


def is_on_accelerator(report: Contents) -> bool:
    return report.device not in (None, "cpu")


def _verdict(report: Contents) -> Iterator[RenderableType]:
    line = Text.assemble((report.name, "bold"), ": ")
    if report.kind == "watch":
        yield Text(" ".join(report.notes), "bold")
        return
    if (peak := decisive_bytes(report)) is None:
        line.append(lack_of_figure(report), "bold red")
    else:
        line.append(claim_of(report)).append(need_of(report, peak), "bold")
    if report.value_peak_bytes is not None:
        line.append(f"; the value alone, about {format_size(report.value_peak_bytes)}")
    yield line.append(".")

    line = Text(source_of(report))
    if report.fits is not None and report.budget_bytes is not None:
        word, style = ("Fits", "green") if report.fits else ("Over", "bold red")
        line.append(f"{word} the {format_size(report.budget_bytes)} budget.", style)
        line.append(" Nothing to fix." if report.fits and not report.findings else "")
    if line:
        yield line
    yield from map(Text, report.notes)


def _roles(report: Contents) -> Iterator[RenderableType]:
    if report.roles:
        table = _table()
        for role in (role for role in report.roles if role.bytes):
            share = role.bytes / (decisive_bytes(report) or 1)
            table.add_row(Text(format_size(role.bytes), "bold"), f"{share:.0%}", Text(role.label))
        yield Text("What it is for", "bold")
        yield table


def _table() -> Table:
    table = Table.grid(padding=(0, 2, 0, 0))
    table.add_column(justify="right", min_width=10, no_wrap=True)
    table.add_column(justify="right", no_wrap=True)
    table.add_column(overflow="fold")
    return table


def _holders(report: Contents) -> Iterator[RenderableType]:
    total = total_of(report.holders)
    if not total:
        return
    table = _table()
    shown = _largest(report.holders, _MOST_HOLDERS, total)
    for holder in shown:
        size, share = Text(format_size(holder.bytes), "bold"), Text(f"{holder.bytes / total:.0%}")
        table.add_row(size, share, Group(*_describe(holder, total)))
    if (rest := total - total_of(shown)) >= _SMALLEST_SHARE * total:
        table.add_row(format_size(rest), f"{rest / total:.0%}", "all the rest", style="dim")
    yield Text("Growing" if report.kind == "watch" else "Held at the peak", "bold")
    yield table


def _largest(holders: Sequence[Holder], most: int, total: int) -> list[Holder]:
    return [holder for holder in holders[:most] if holder.bytes >= _SMALLEST_SHARE * total]


def _describe(holder: Holder, total: int, loop: Holder | None = None) -> Iterator[RenderableType]:
    """Yields the lines for a holder, or for a part of `loop`. A long source line is cut short."""
    line = Text(f"{format_size(holder.bytes)}  " if loop else "")
    is_elsewhere = holder.stack[:1] != (loop.stack[:1] if loop else ())
    has_site = holder.site is not None and not (loop and loop.site == holder.site)
    if holder.stack and is_elsewhere:
        line.append(_place(holder.stack[0], loop.stack if loop else ()), "cyan")
        callers = [frame for frame in holder.stack if str(frame) != str(holder.stack[0])]
        if callers and not loop:
            line.append(f" from {_place(callers[0], holder.stack)}", "dim")
        line.append(", " if has_site else "  ")
    if has_site:
        line.append(f'site "{holder.site}"  ')
    if any(part.stack for part in holder.parts):  # a loop, or the results
        yield line.append(holder.label.heading)
        yield _indented(Text(holder.label.detail), 2 if loop else 0)
    else:
        yield line.append(holder.label)
        if holder.stack and is_elsewhere and (quote := holder.stack[0].text):
            yield _indented(_Cut(quote), 2)
    for part in _largest(holder.parts, _MOST_PARTS, total):
        yield _indented(Group(*_describe(part, total, holder)), 2)


def _place(frame: Frame, context: Stack) -> str:
    return f"line {frame.line}" if context and context[0].file == frame.file else str(frame)


def _indented(content: RenderableType, columns: int) -> RenderableType:
    return Padding(content, (0, 0, 0, columns), expand=False)


class _Cut:
    """One line of source, ending in three dots if it is too long. Rich's own dots are not ASCII."""

    def __init__(self, line: str) -> None:
        self._line = line

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        text = Text(self._line, "dim", no_wrap=True)
        if text.cell_len > options.max_width:
            text.truncate(options.max_width - 3, overflow="crop")
            text.append("...")
        yield text


def _findings(report: Contents) -> Iterator[RenderableType]:
    if report.findings:
        yield Text("Why", "bold")
    for finding in report.findings:
        line = Text.assemble((f"{finding.code}: ", "yellow"), finding.message)
        yield _indented(line, 2)


def _options(report: Contents) -> Iterator[RenderableType]:
    if not report.options:
        return
    width = min(max(len(option.summary) for option in report.options) + 2, _WIDEST_SUMMARY)
    yield Text(f"{'Options':{width}}  {'memory':>9}  time ({basis_of_times(report)})", "bold")
    for option in report.options:
        summary = f"{'>' if option.recommended else ' '} {option.summary}"
        style = "bold green" if option.recommended else "dim" if option.why_not else ""
        figures = (
            f"{size_of(option):>9}  {time_of(option)}" if option.peak_bytes is not None else ""
        )
        if len(summary) > width:
            yield Text(summary, style)
            summary = ""
        yield Text(f"{summary:{width}}  {figures or 'does not apply'}", style)
        if option.why_not:
            yield _indented(Text(option.why_not, "dim"), 4)
        elif option.how:  # on one line however long, so that it can be copied
            yield Text(f"    {option.how}", "cyan", no_wrap=True, overflow="ignore")
        yield from (_indented(Text(reason, "dim"), 4) for reason in option.reasons)
    if any(option.peak_bytes is not None and not option.confirmed for option in report.options):
        yield Text("  ~ marks an estimate.", "dim")
    if words := lack_of_cure(report):
        yield Text(words, "bold red")


def lack_of_cure(report: Contents) -> str:
    if report.fits is not False or any(each.fits for each in report.options):
        return ""
    if any(finding.code in _NAME_A_CHANGE for finding in report.findings):
        return 'No rewrite makes it fit. It takes a change such as that under "Why".'
    return "None of these makes it fit."


def basis_of_times(report: Contents) -> str:
    if any(option.seconds for option in report.options):
        return "measured"
    return "unmeasured" if is_on_accelerator(report) else "predicted"


def time_of(option: Option) -> str:
    if option.seconds:
        return format_seconds(option.seconds)
    ratio = option.relative_time
    if ratio is None:
        return "-"
    if 0.7 <= ratio <= 1.4:
        return "about the same"
    times = max(ratio, 1 / ratio) if ratio else 1
    return f"{times:,.{0 if times >= 3 else 1}f}x {'slower' if ratio > 1 else 'faster'}"
