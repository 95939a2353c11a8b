"""Parse the command line, and turn errors into one message and an exit status."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from jaxmem._src.cli import report, run
from jaxmem._src.errors import JaxmemError
from jaxmem._src.version import VERSION

EXIT_ERROR = 2
EXIT_INTERRUPTED = 130
EXIT_CLOSED_PIPE = 141

# JAX looks for these files to tell whether there is an NVIDIA GPU.
_NVIDIA_FILES = "/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg"


def main(argv: Sequence[str] | None = None) -> int:
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # source lines may not fit the terminal's encoding
            stream.reconfigure(errors="backslashreplace")
    options = _parser().parse_args(argv)
    _quieten_cuda_plugin()
    try:
        return int(options.command(options))
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # Send stdout to the null device, or Python's flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_CLOSED_PIPE
    except Exception as error:
        if options.debug:
            sys.excepthook(type(error), error, error.__traceback__)
        elif isinstance(error, JaxmemError):
            print(f"jaxmem: {error}", file=sys.stderr)
        else:
            print(f"jaxmem: unexpected {type(error).__name__}: {error}", file=sys.stderr)
            print("Run again with --debug for the traceback.", file=sys.stderr)
        return EXIT_ERROR


def _quieten_cuda_plugin() -> None:
    """Skips the CUDA plugin's check of the driver, if this machine has no NVIDIA GPU.

    The check would log a traceback, and JAX would then go on without the plugin anyway.
    """
    if not any(map(os.path.exists, _NVIDIA_FILES)):
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaxmem",
        description="Find out why a JAX gradient needs so much memory, and how to make it fit.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"jaxmem {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    report.register(commands)
    run.register(commands)
    return parser
