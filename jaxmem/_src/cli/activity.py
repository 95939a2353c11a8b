"""Show what is going on, on standard error, once it has taken a while."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from jaxmem._src import progress

_QUIET_SECONDS = 1.0  # on a terminal, where the line is wiped afterwards
_LOG_SECONDS = 3.0  # elsewhere, a line for each activity that lasts this long
_TICK_SECONDS = 0.2


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    console, started = Console(file=sys.stderr), time.monotonic()
    activity, since = "Starting", started
    done = threading.Event()

    def listen(news: str) -> None:
        nonlocal activity, since
        activity, since = news, time.monotonic()

    def spin() -> None:
        if not done.wait(_QUIET_SECONDS):
            spinner = "dots" if console.encoding.startswith("utf") else "line"
            with console.status("", spinner=spinner) as status:
                while not done.is_set():
                    status.update(Text(f"{activity} ({time.monotonic() - started:.0f} s)"))
                    done.wait(_TICK_SECONDS)

    def log() -> None:
        logged = None
        while not done.wait(_TICK_SECONDS):
            if activity != logged and time.monotonic() - since >= _LOG_SECONDS:
                print(f"{activity}...", file=sys.stderr, flush=True)
                logged = activity

    # A thread, because tracing and compiling do not return until they are done.
    thread = threading.Thread(target=spin if console.is_terminal else log, daemon=True)
    thread.start()
    try:
        with progress.listening(listen):
            yield
    finally:
        done.set()
        thread.join()
