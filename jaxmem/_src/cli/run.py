"""`jaxmem run`: run a script as it is, and inspect each program before it runs."""

import argparse
import contextlib
import os
import sys
from typing import TYPE_CHECKING, Any

from jaxmem._src import terminal
from jaxmem._src.cli import flags, importing, output, script

if TYPE_CHECKING:
    from jaxmem._src.cli.script_guard import ScriptGuard
    from jaxmem._src.reports.report import Report
    from jaxmem._src.watch.watch import Watcher

_EPILOG = """\
examples:
  jaxmem run train.py --epochs 3          stop before a program that would not fit
  jaxmem run --shrink --budget 2GiB fit.py
  jaxmem run --watch -m my_package.train

exit status: the script's own, 2 wrong usage, 3 stopped as over the budget
"""


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a script, and inspect each program before it runs",
        description="Run a script unchanged. Stop or shrink each JAX program that would not fit.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    flags.add_for_guard(parser)
    add("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as for python -m")
    add("script", metavar="SCRIPT", nargs=argparse.PARSER, help="the script, and its own arguments")
    parser.set_defaults(command=run)


_until_exit = contextlib.ExitStack()  # the script's threads may outlive it


class _Hooks:
    """The guard and the watcher, which are installed only once the script has imported JAX."""

    def __init__(self, options: argparse.Namespace, cleanup: contextlib.ExitStack) -> None:
        self._options, self._cleanup = options, cleanup
        self.guard: ScriptGuard | None = None
        self.watcher: Watcher | None = None

    def install(self) -> None:
        from jaxmem._src.cli.script_guard import ScriptGuard
        from jaxmem._src.guard import guarding, stepping
        from jaxmem._src.watch import watch

        options, on_step = self._options, []
        self.guard = ScriptGuard(options.budget, options.shrink, options.confirm, options.debug)
        if options.watch:
            self.watcher = self._cleanup.enter_context(watch.watch())
            on_step = [stepping.Stepper(self.watcher)]
            self._cleanup.enter_context(stepping.counting_jitted_calls(*on_step))
        self.guarding = guarding.Guarding(self.guard, *on_step)
        _until_exit.enter_context(self.guarding.in_all_threads())


def run(options: argparse.Namespace) -> int:
    name, *arguments = options.script[options.script[0] == "--" :]
    flags.check_common(options)
    script.check(name, options.is_module)
    error: BaseException | None = None
    with contextlib.ExitStack() as cleanup:
        hooks = _Hooks(options, cleanup)
        importing.after_jax(hooks.install)
        try:
            script.execute(name, arguments, options.is_module)
        except BaseException as raised:
            error = raised
    sys.stdout.flush()
    if hooks.guard and hooks.guard.stopped_by:
        status = flags.EXIT_OVER_BUDGET
        hooks.guard.explain_stop()
    else:
        status = script.exit_status(error)
        if hooks.guard and error and _is_out_of_memory(error):
            hooks.guard.explain_failure(error, hooks.guarding.compiles)
    reports = _summarise(hooks)
    has_failed = status and not (hooks.guard and hooks.guard.stopped_by)
    if has_failed and options.output and os.path.isfile(options.output):
        print(f"jaxmem: the script failed, so {options.output} is left as it was.", file=sys.stderr)
    elif options.output or options.format != "text":
        output.write(reports, options.format, options.output)
    return status


def _is_out_of_memory(error: BaseException) -> bool:
    """Whether the error is XLA running out of memory. On CPU, XLA calls that an internal error."""
    return any(words in str(error) for words in ("RESOURCE_EXHAUSTED", "Out of memory allocating"))


def _summarise(hooks: _Hooks) -> "list[Report]":
    if hooks.guard is None:
        print("\njaxmem: saw no JAX program.", file=sys.stderr)
        return []
    reports = hooks.guard.summarise()
    watched = [hooks.watcher.report()] if hooks.watcher else []
    terminal.show(watched, sys.stderr)
    return [*reports, *watched]
