"""The GPUs that a user can name, and how to compile for one that this machine does not have."""

import difflib
import functools
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxmem._src import compat
from jaxmem._src.errors import UsageError
from jaxmem._src.sizes import KIB, MIB

_DRIVERS_SHARE = 0.015  # of a card's memory
_INLINE_ECC = 1 / 16  # of GDDR memory, where error correction is on
_FIRST_SHARE = 0.75  # of what is left, unless one of the environment variables below is set
_SHARE_VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"

_SIZE_IN_NAME = re.compile(r"(?<![a-z\d])(\d+) ?gi?b\b")
_BESIDE_THE_MODEL = re.compile(r"nvidia|geforce|tesla|rtx|sxm\d?|pcie|hbm\d?e?|[^a-z\d]")

# By compute capability, from the CUDA programming guide: the threads of one multiprocessor, its
# shared memory in KiB, and the most of that for one block.
_MULTIPROCESSORS = {
    (7, 0): (2048, 96, 96),
    (7, 5): (1024, 64, 64),
    (8, 0): (2048, 164, 163),
    (8, 6): (1536, 100, 99),
    (8, 9): (1536, 100, 99),
    (9, 0): (2048, 228, 227),
    (10, 0): (2048, 228, 227),
    (12, 0): (1536, 100, 99),
}


class Card(NamedTuple):
    """A GPU's figures, from NVIDIA's data sheets. Where there is an SXM model, it is that one."""

    kind: str  # as in `jax.Device.device_kind`
    capability: tuple[int, int]
    memory_gib: int
    multiprocessors: int
    cores_each: int
    clock_ghz: float
    gb_per_second: int
    cache_mib: int
    product_tflops: tuple[float, float, float]  # dense: for 16 bits, TF32 or else FP32, and FP64
    has_inline_ecc: bool = False

    @property
    def memory_bytes(self) -> int:
        """The memory that CUDA sees, after the driver and error correction take their parts."""
        left = (1 - _DRIVERS_SHARE) * (1 - _INLINE_ECC * self.has_inline_ecc)
        return int(left * self.memory_gib * 1024) * MIB

    @property
    def operations_per_second(self) -> float:
        return 2e9 * self.clock_ghz * self.multiprocessors * self.cores_each


_A100 = Card("NVIDIA A100-SXM4-40GB", (8, 0), 40, 108, 64, 1.41, 1555, 40, (312, 156, 19.5))
_V100 = Card("Tesla V100-SXM2-16GB", (7, 0), 16, 80, 64, 1.53, 900, 6, (125, 15.7, 7.8))
_GEFORCE = "NVIDIA GeForce RTX"

CARDS = {
    "a100-40gb": _A100,
    "a100-80gb": _A100._replace(kind="NVIDIA A100-SXM4-80GB", memory_gib=80, gb_per_second=2039),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 80, 132, 128, 1.98, 3350, 50, (989, 495, 67)),
    "h200": Card("NVIDIA H200", (9, 0), 141, 132, 128, 1.98, 4800, 50, (989, 495, 67)),
    "b200": Card("NVIDIA B200", (10, 0), 180, 148, 128, 1.965, 7700, 126, (2250, 1100, 37)),
    "l4": Card("NVIDIA L4", (8, 9), 24, 58, 128, 2.04, 300, 48, (121, 60, 0.47), True),
    "l40s": Card("NVIDIA L40S", (8, 9), 48, 142, 128, 2.52, 864, 96, (362, 183, 1.4), True),
    "a10g": Card("NVIDIA A10G", (8, 6), 24, 80, 128, 1.71, 600, 6, (70, 35, 0.55), True),
    "t4": Card("Tesla T4", (7, 5), 16, 40, 64, 1.59, 320, 4, (65, 8.1, 0.25), True),
    "v100": _V100,
    "v100-32gb": _V100._replace(kind="Tesla V100-SXM2-32GB", memory_gib=32),
    "rtx-3090": Card(f"{_GEFORCE} 3090", (8, 6), 24, 82, 128, 1.7, 936, 6, (71, 35.6, 0.56)),
    "rtx-4090": Card(f"{_GEFORCE} 4090", (8, 9), 24, 128, 128, 2.52, 1008, 72, (165, 83, 1.3)),
    "rtx-5090": Card(f"{_GEFORCE} 5090", (12, 0), 32, 170, 128, 2.41, 1792, 96, (210, 105, 1.6)),
    "rtx-a6000": Card("NVIDIA RTX A6000", (8, 6), 48, 84, 128, 1.8, 768, 6, (155, 77, 0.6)),
}


def listed_as(name: str) -> str:
    """Returns the key of `CARDS` for a name as people type it, or as `nvidia-smi` prints it."""
    model, gib = _model_and_size(name)
    alike = [key for key in CARDS if _model_and_size(key)[0] == model]
    found = [key for key in alike if gib in (None, CARDS[key].memory_gib)]
    if found and (len(found) == 1 or found[0] == model):
        return found[0]
    within = [key for key in CARDS if _model_and_size(key)[0] in model]
    close = alike or within or difflib.get_close_matches(name.lower(), CARDS, 2)
    guess = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
    raise UsageError(
        f"There is no device named {name!r}.{guess} The names are {', '.join(CARDS)} and cpu."
    )


def _model_and_size(name: str) -> tuple[str, int | None]:
    size = _SIZE_IN_NAME.search(words := name.lower())
    return _BESIDE_THE_MODEL.sub("", _SIZE_IN_NAME.sub("", words)), int(size[1]) if size else None


def of_handle(handle: jax.Device) -> Card | None:
    """Returns the listed card, or else one that is described by what the device reports.

    That has the device's own capability and multiprocessors. Its rates are those of the most
    similar listed card, for each multiprocessor. Returns None for a GPU that is not NVIDIA's.
    """
    if listed := next((card for card in CARDS.values() if card.kind == handle.device_kind), None):
        return listed
    if not (stated := re.match(r"(\d+)\.(\d+)", str(getattr(handle, "compute_capability", "")))):
        return None
    (major, minor), count = map(int, stated.groups()), getattr(handle, "core_count", 0)
    similar = min(
        CARDS.values(),
        key=lambda card: (
            abs(10 * (card.capability[0] - major) + card.capability[1] - minor),
            abs(card.multiprocessors - count),
        ),
    )
    share = (count or similar.multiprocessors) / similar.multiprocessors
    half, single, double = (share * rate for rate in similar.product_tflops)
    return similar._replace(
        kind=handle.device_kind,
        capability=(major, minor),
        memory_gib=0,
        multiprocessors=count or similar.multiprocessors,
        gb_per_second=round(share * similar.gb_per_second),
        product_tflops=(half, single, double),
    )


def jaxs_share_of(memory_bytes: int) -> int:
    """Returns the most bytes that JAX's allocator will take of a card with this much memory."""
    default = 1 if compat.allocator_grows() else _FIRST_SHARE
    given = next(filter(None, map(os.environ.get, _SHARE_VARIABLES)), default)
    return int(float(given) * memory_bytes)


@functools.cache
def compile_only_devices(card: Card, count: int = 1) -> Sequence[jax.Device]:
    """Returns devices that compile for such cards but cannot run programs.

    There are none if XLA's CUDA plugin is not installed.
    """
    threads, shared_kib, block_kib = _MULTIPROCESSORS[card.capability]
    # XLA sorts with CUB, as on a real card, only if its table of CUB's buffers has this name.
    tabled = CARDS["h100" if card.capability >= (9, 0) else "a100-40gb"].kind
    versions = f'name: "{tabled}" cub_version: "3.1.2"' * compat.target_names_libraries()
    # The text form of XLA's GpuTargetConfigProto.
    target = f"""
        platform_name: "CUDA"
        device_description_str: "{tabled}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
          {versions}
          cuda_compute_capability {{ major: {card.capability[0]} minor: {card.capability[1]} }}
          device_memory_size: {card.memory_bytes}
          memory_bandwidth: {card.gb_per_second * 10**9}
          l2_cache_size: {card.cache_mib * MIB}
          core_count: {card.multiprocessors}
          fpus_per_core: {card.cores_each}
          clock_rate_ghz: {card.clock_ghz}
          threads_per_core_limit: {threads}
          shared_memory_per_core: {shared_kib * KIB}
          shared_memory_per_block_optin: {block_kib * KIB}
          shared_memory_per_block: {48 * KIB}
          threads_per_warp: 32
          threads_per_block_limit: 1024
          registers_per_core_limit: 65536
          registers_per_block_limit: 65536
          block_dim_limit_x: {2**31 - 1}
          block_dim_limit_y: 65535
          block_dim_limit_z: 65535
        }}
    """
    return compat.compile_only_gpus(target, count)
