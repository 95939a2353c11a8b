"""Keep from the user what XLA logs about a program that is compiled only for its figures."""

import contextlib
import os
import re
import tempfile
import threading
from collections.abc import Iterator

_STDERR = 2
_MESSAGE = re.compile(
    rb"""^(?:[IWE]\d{4}\ [\d:.]+\ +\d+|[\d-]+\ [\d:.]+:\ [IWE])\ \S+:\d+\].*\n
    (?:(?:[\ \t*].*|(?:\[Compiling|Constant\ folding|This\ isn't|If\ you'd).*|)\n)*
    |^WARNING:\ All\ log\ messages\ before.*\n""",
    re.MULTILINE | re.VERBOSE,
)

_redirected = threading.RLock()  # the descriptor belongs to the whole process


@contextlib.contextmanager
def withheld() -> Iterator[None]:
    """Drops XLA's messages from standard error, and passes on all else when the block ends.

    Each plugin has a logger of its own, whose level cannot be changed once it is loaded.
    """
    with _redirected, contextlib.ExitStack() as stack:
        if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "0":  # which asks for them all
            with contextlib.suppress(OSError):  # a daemon may have no standard error
                stack.enter_context(_filtered())
        yield


@contextlib.contextmanager
def _filtered() -> Iterator[None]:
    with open(os.dup(_STDERR), "wb") as stderr, tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), _STDERR)
            held.seek(0)
            stderr.write(_MESSAGE.sub(b"", held.read()))
