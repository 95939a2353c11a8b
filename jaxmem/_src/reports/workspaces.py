"""Tell of the memory that NVIDIA's libraries take while they run, which no compile shows."""

from jaxmem._src.compat import Jaxpr
from jaxmem._src.jaxprs import avals, walk
from jaxmem._src.planning.problem import Problem
from jaxmem._src.sizes import format_size

_LIBRARIES = {
    "fft": "cuFFT",
    "conv_general_dilated": "cuDNN",
    **dict.fromkeys(["eigh", "svd", "qr", "geqrf", "lu", "cholesky"], "cuSOLVER"),
}
_TIMES_THE_OPERAND = 4  # with less room than this to spare, a workspace may not fit


def warnings(jaxpr: Jaxpr, problem: Problem, spare: int) -> list[str]:
    """Returns a note on the largest call of such a library, if it may take the `spare` bytes."""

    def operand_bytes(found: walk.Located) -> int:
        return avals.nbytes(found.eqn.invars[0].aval) // problem.program.automatic_devices

    calls = walk.find(jaxpr, *_LIBRARIES) if "cuda" in problem.device.platforms else []
    return [
        f"{_LIBRARIES[found.eqn.primitive.name]} takes a workspace at "
        f"{found.place(problem.program.user)} that this figure leaves out. It can be a few times "
        f"that line's {format_size(operand_bytes(found))}, so leave room for it."
        for found in sorted(calls, key=operand_bytes)[-1:]
        if _TIMES_THE_OPERAND * operand_bytes(found) > spare
    ]
