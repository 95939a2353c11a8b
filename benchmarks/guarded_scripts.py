"""Unedited scripts under `python`, `jaxmem run` and `jaxmem run --shrink`, with their real peaks.

python benchmarks/guarded_scripts.py [PART OF A NAME]
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np


def run(*words):
    """The exit status, the numbers that it printed, and its peak of resident MiB."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *words], text=True, **pipes) as process:
        numbers = np.array(process.stdout.read().split(), float)
        _, status, usage = os.wait4(process.pid, 0)
    mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return os.waitstatus_to_exitcode(status), numbers, mib


if __name__ == "__main__":
    (part,) = sys.argv[1:] or [""]
    for path in sorted(Path(__file__).parent.glob(f"scripts/*{part}*.py")):
        budget = re.search(r'BUDGET = "(.*)"', path.read_text())[1]
        guard = "-m", "jaxmem", "run", "--budget", budget
        _, want, plain = run(path)
        stop, _, stopped = run(*guard, path)
        status, got, shrunk = run(*guard, "--shrink", path)
        error = np.abs(got / want - 1).max() if got.size == want.size > 0 else np.nan
        print(
            f"{path.stem:20} python {plain:.0f} MiB; {budget}: exit {stop}, {stopped:.0f} MiB; "
            f"--shrink: exit {status}, {shrunk:.0f} MiB, error {error:.0e}",
            flush=True,
        )
