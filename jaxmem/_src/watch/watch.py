"""`jaxmem.watch`: what grows from one step of a loop to the next."""

import collections
import contextlib
import time
import warnings
from typing import Self

import jax

from jaxmem._src import compat
from jaxmem._src.errors import UsageError
from jaxmem._src.jaxprs.source import UserCode
from jaxmem._src.reports.report import Report
from jaxmem._src.sizes import plural
from jaxmem._src.watch import samples
from jaxmem._src.watch.compiles import Compiles

_ENOUGH_STEPS = 20
_FIRST_SAMPLES = (7, 11, 15, 19)  # after a warm-up, and in time for the twentieth step
_SPACING = 1.25  # later samples are at step numbers that grow by at least this factor
_WAIT = 200  # the next sample waits at least this many times as long as the last one took


class Watcher:
    """Made by `jaxmem.watch()`."""

    def __init__(self) -> None:
        self._user = UserCode()
        self._compiles = Compiles(self._user)
        self._window: collections.deque[samples.Sample] = collections.deque(maxlen=samples.WINDOW)
        self._next_step, self._next_time = _ENOUGH_STEPS * 2.0, 0.0
        self._is_open = self._has_warned = False

    def __enter__(self) -> Self:
        if self._is_open:
            raise UsageError("This watcher is already in use. Make another with jaxmem.watch().")
        jax.monitoring.register_event_duration_secs_listener(self._compiles.listen)
        self._is_open = True
        return self

    def __exit__(self, *_: object) -> None:
        self._is_open = False
        # `clear_event_listeners` may have removed it already.
        with contextlib.suppress(AssertionError, ValueError):
            compat.stop_listening(self._compiles.listen)

    def step(self) -> None:
        """Call this once in each pass of the loop, outside `jax.jit`."""
        if not self._is_open:
            raise UsageError("Call step() inside the block: with jaxmem.watch() as watcher: ...")
        self._compiles.step = step = self._compiles.step + 1
        is_due = step >= self._next_step and time.perf_counter() >= self._next_time
        if step in _FIRST_SAMPLES or is_due:
            started = time.perf_counter()
            before = self._window[-1] if self._window else None
            is_recompiling = any(self._compiles.findings())
            self._window.append(samples.take(step, before, self._user, is_recompiling))
            self._next_step = max(self._next_step, step * _SPACING)
            self._next_time = started + _WAIT * (time.perf_counter() - started)
        if (is_due or step == _ENOUGH_STEPS) and not self._has_warned:
            self._warn()

    def _warn(self) -> None:
        if findings := self.report().findings:
            self._has_warned = True
            self._next_time = 0.0  # do not delay the next sample, which may clear the finding
            lines = (f"jaxmem: {finding.code}: {finding.message}" for finding in findings)
            warnings.warn("\n".join(lines), RuntimeWarning, stacklevel=3)

    def report(self) -> Report:
        """What has been growing lately. It can be asked for at any time, also after the block."""
        steps, window = self._compiles.step, [*self._window]
        is_full, recompiled = len(window) == samples.WINDOW, [*self._compiles.findings()]
        growing = [*samples.growing_arrays(window)] if is_full else []
        findings = [*(finding for _, finding in growing), *recompiled]
        findings += samples.growing_process(window) if is_full and not recompiled else []
        note = f"Watched {plural(steps, 'step')}."
        if not is_full:
            note += f" It takes {_ENOUGH_STEPS} to tell growth from a warm-up."
        elif not findings:
            note += " Nothing grows."
        holders = tuple(holder for holder, _ in growing)
        return Report("the loop", "watch", holders=holders, findings=tuple(findings), notes=(note,))


def watch() -> Watcher:
    """Watch a loop for memory that climbs from step to step, and for repeated compiling.

    >>> import jax.numpy as jnp
    >>> with watch() as watcher:
    ...     for step in range(20):
    ...         x = jnp.ones(1000) * step
    ...         watcher.step()
    >>> watcher.report().findings
    ()

    It warns once, as soon as it can tell. Twenty steps are enough, and it looks ever more rarely
    after that. It compares samples of the live JAX arrays and of the process's resident memory.

    Returns:
      A context manager. Call its `step()` once in each pass, and its `report()` at any time.
    """
    return Watcher()
