"""The GPUs that a user can name, and how to compile for one that this machine does not have."""

import functools
import os
import re
from typing import NamedTuple

import jax

from jaxmem._src import compat
from jaxmem._src.sizes import KIB, MIB

_DRIVERS_SHARE = 0.015  # of a card's memory
_INLINE_ECC = 1 / 16  # of GDDR memory, where error correction is on
_JAXS_SHARE = 0.75  # of what is left, unless one of the environment variables below is set
_SHARE_VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"

# By compute capability, from the CUDA programming guide: the threads of one multiprocessor, its
# shared memory in KiB, and the most of that for one block.
_MULTIPROCESSORS = {
    (7, 5): (1024, 64, 64),
    (8, 0): (2048, 164, 163),
    (8, 9): (1536, 100, 99),
    (9, 0): (2048, 228, 227),
}


class Card(NamedTuple):
    """A GPU's figures, from NVIDIA's data sheets. The A100 and the H100 are the SXM models."""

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


CARDS = {
    "a100-40gb": Card(
        "NVIDIA A100-SXM4-40GB", (8, 0), 40, 108, 64, 1.41, 1555, 40, (312, 156, 19.5)
    ),
    "a100-80gb": Card(
        "NVIDIA A100-SXM4-80GB", (8, 0), 80, 108, 64, 1.41, 2039, 40, (312, 156, 19.5)
    ),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 80, 132, 128, 1.98, 3350, 50, (989, 495, 67)),
    "l4": Card(
        "NVIDIA L4", (8, 9), 24, 58, 128, 2.04, 300, 48, (121, 60, 0.47), has_inline_ecc=True
    ),
    "t4": Card("Tesla T4", (7, 5), 16, 40, 64, 1.59, 320, 4, (65, 8.1, 0.25), has_inline_ecc=True),
    "rtx-4090": Card(
        "NVIDIA GeForce RTX 4090", (8, 9), 24, 128, 128, 2.52, 1008, 72, (165, 83, 1.3)
    ),
}


def listed_as(name: str) -> str | None:
    """Returns the key of `CARDS` that matches `name`, or None.

    Letter case, spaces, underscores and hyphens are ignored.
    """
    plain = functools.partial(re.sub, r"[\s_-]", "")
    return next((known for known in CARDS if plain(known) == plain(name.lower())), None)


def jaxs_share_of(memory_bytes: int) -> int:
    """Returns the most bytes that JAX's allocator will take of a card with this much memory."""
    given = next(filter(None, map(os.environ.get, _SHARE_VARIABLES)), _JAXS_SHARE)
    return int(float(given) * memory_bytes)


@functools.cache
def compile_only_device(card: Card) -> jax.Device | None:
    """Returns a device that compiles for the card but cannot run programs.

    Returns None if XLA's CUDA plugin is not installed.
    """
    threads, shared_kib, block_kib = _MULTIPROCESSORS[card.capability]
    # The text form of XLA's GpuTargetConfigProto.
    return compat.compile_only_gpu(f"""
        platform_name: "CUDA"
        device_description_str: "{card.kind}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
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
    """)
