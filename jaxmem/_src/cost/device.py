"""A device as a value: how much memory it has, and how XLA compiles for it.

Nothing else asks JAX which backend it runs on. So the rules of any device can be tested on a CPU.
"""

import contextlib
import dataclasses
import functools
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from jaxmem._src import compat, sizes
from jaxmem._src.cost import cards, host
from jaxmem._src.errors import UsageError
from jaxmem._src.hooks import PerThread
from jaxmem._src.sizes import MIB

DEFAULT_BUDGET = "80%"
_ATTAINED = 0.6  # we assume that a product runs at this share of the data sheet's rate
_NEARLY_ALL = 0.94  # an allocator that has more than this share of a card cannot be given more
MEMORY_SCHEDULER = "xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"

Target: TypeAlias = str | jax.Device | None  # how a user names a device


class Speeds(NamedTuple):
    """The seconds that a device takes for one kernel launch, one operation, one byte and so on."""

    kernel: float
    tiny_kernel: float  # a CPU starts one that has next to no work far sooner
    operation: float
    cached_byte: float  # of an array that fits in `Device.cache_bytes`
    byte: float
    fresh_byte: float = 0  # the first touch of a page, which is why storing is often slower on CPU
    decision: float = 0  # the host's wait for the predicate of a `cond` or a `while_loop`
    # One multiply-add of a product in 16, 32 and 64 bits, where it has units of its own for those.
    products: tuple[float, ...] = ()


@dataclasses.dataclass(frozen=True)
class Device:
    """What the estimate and the rewrites need to know of a device.

    Attributes:
      platforms: the names under which `lax.platform_dependent` knows it.
      working_set_bytes: how much work at once is enough to keep it busy.
      widest_pair_tile: the longest side, in rows, of a tile of `pairwise_sum`. None if unlimited.
      shares_host_memory: whether all devices of this kind keep their arrays in the process's RAM.
      is_modelled: whether the rules below were written for it. If not, they are those of a GPU.
      gains_by_unrolling: whether the steps in one pass of an unrolled scan share their launches.
      fuses_by_time: whether XLA fuses what saves time by its cost model, and not by fixed rules.
      schedules_for_memory: whether XLA orders kernels for the least memory, and not breadth first.
      has_triton: whether XLA generates matrix products, and so can fuse their operands into them.
      overwrites_beside_reductions: whether a kernel that also reduces can write over its operand.
      blas_workspace_bytes: the scratch memory that XLA gives to a call of the BLAS library.
      wants_features_last: whether a convolution's operands are copied so that the feature axis is
        last. XLA itself does this only outside loops and branches.
      unpools_by_index: whether the gradient of max pooling stores the index of each maximum.
      keeps_checkpoint_barriers: whether what `jax.checkpoint` recomputes stays apart from the
        original, outside loops too.
      recomputes_in_branches: whether a segment has to be recomputed in a `cond` to save memory.
      compile_options: XLA's options for a compile whose only use is its figures.
      memory_bytes: the memory of a card, where that is known without asking its allocator.
      handle: JAX's own device. Without one, nothing is compiled and the estimate decides.
      card: the card that the user has named, if any. Any number of those can be compiled for.
      is_present: whether programs can be run on it, and not only compiled.
    """

    name: str
    platforms: frozenset[str]
    speeds: Speeds
    cache_bytes: int
    working_set_bytes: int
    widest_pair_tile: int | None = None
    shares_host_memory: bool = False
    is_modelled: bool = True
    gains_by_unrolling: bool = False
    fuses_by_time: bool = False
    schedules_for_memory: bool = False
    has_triton: bool = False
    overwrites_beside_reductions: bool = True
    blas_workspace_bytes: int = 0
    wants_features_last: bool = False
    unpools_by_index: bool = False
    keeps_checkpoint_barriers: bool = True
    recomputes_in_branches: bool = False
    compile_options: compat.CompilerOptions = ()
    memory_bytes: int | None = None
    handle: jax.Device | None = None
    card: cards.Card | None = None
    is_present: bool = False

    @property
    def is_accelerator(self) -> bool:
        return "cpu" not in self.platforms

    def compiling_with(self, options: compat.CompilerOptions) -> "Device":
        """Returns this device as it compiles a program that is given these `compiler_options`."""
        if not options:
            return self
        return dataclasses.replace(
            self,
            compile_options=(*(dict(self.compile_options) | dict(options)).items(),),
            schedules_for_memory=self.schedules_for_memory or MEMORY_SCHEDULER in options,
        )

    def peers(self, count: int) -> Sequence[jax.Device]:
        """Returns `count` of JAX's devices like this one, or as many as there are."""
        if self.card and count > 1:
            return cards.compile_only_devices(self.card, count)
        assert self.handle is not None
        return [self.handle] if count == 1 else self.handle.client.devices()[:count]

    def budget_bytes(self, budget: sizes.Budget | None) -> int:
        return sizes.parse_size(DEFAULT_BUDGET if budget is None else budget, self.capacity)

    def why_budget(self, budget: int) -> str | None:
        """Returns a sentence on where the budget comes from, if it is the default for a card."""
        if not self.memory_bytes or budget != self.budget_bytes(None):
            return None
        own, whole = sizes.format_size(self.capacity()), sizes.format_size(self.memory_bytes)
        if self.capacity() > _NEARLY_ALL * self.memory_bytes:
            return f'The budget is {DEFAULT_BUDGET} of the card\'s {own}. budget="100%" raises it.'
        return (
            f"The budget is {DEFAULT_BUDGET} of the {own} that JAX takes of the card's {whole}. "
            'budget="100%" raises the first, and XLA_CLIENT_MEM_FRACTION=0.95 the second.'
        )

    def capacity(self) -> int:
        """Returns the bytes of this device's memory that JAX may use."""
        if limit := self._known_limit():
            return limit
        if self.shares_host_memory:
            return host.capacity()
        least = cards.jaxs_share_of(min(card.memory_bytes for card in cards.CARDS.values()))
        warnings.warn(
            f"jaxmem: {self.name} does not say how much memory it has, so it is taken to have "
            f'{sizes.format_size(least)}. Give the budget as a size, such as "20GiB".',
            RuntimeWarning,
            stacklevel=1,
        )
        return least

    def free_bytes(self) -> int:
        if limit := self._known_limit():
            return limit - self._memory_stats().get("bytes_in_use", 0)
        return host.free_bytes() if self.shares_host_memory else sizes.UNLIMITED

    def obtainable_bytes(self, in_one_piece: float) -> int:
        """Returns what a program can still allocate, if it needs so many bytes in one piece."""
        if not self._known_limit():
            return host.obtainable_bytes() if self.shares_host_memory else sizes.UNLIMITED
        stats = self._memory_stats()
        if not (piece := stats.get("largest_free_block_bytes")):  # many allocators do not tell
            return self.free_bytes()
        piece = max(piece, self.capacity() - stats.get("pool_bytes", self.capacity()))
        return self.free_bytes() if in_one_piece <= piece else piece

    def _known_limit(self) -> int | None:
        """Returns the allocator's limit, or else JAX's share of the card's memory, if known.

        Some GPU allocators report no limit, or a limit of zero.
        """
        of_card = self.memory_bytes and cards.jaxs_share_of(self.memory_bytes)
        return self._memory_stats().get("bytes_limit") or of_card

    def _memory_stats(self) -> dict[str, int]:
        return (self.handle.memory_stats() if self.handle and self.is_present else None) or {}


CPU = Device(
    "cpu",
    frozenset({"cpu"}),
    # Fitted to the programs in benchmarks/ on two cores.
    Speeds(
        kernel=1.2e-6,
        tiny_kernel=1.5e-7,
        operation=8.5e-11,
        cached_byte=1.2e-11,
        byte=8e-11,
        fresh_byte=4.5e-10,
    ),
    cache_bytes=8 * MIB,
    working_set_bytes=32 * MIB,  # more at once was slower
    widest_pair_tile=512,  # a wider tile of the simplest terms no longer stays in the cache
    shares_host_memory=True,
    wants_features_last=True,
    unpools_by_index=True,
    keeps_checkpoint_barriers=compat.cpu_keeps_checkpoint_barriers(),
    recomputes_in_branches=True,
    # XLA assigns buffers before it optimises the machine code, so that work can be skipped.
    compile_options=(
        ("xla_backend_optimization_level", 0),
        ("xla_llvm_disable_expensive_passes", True),
    ),
)


def _gpu_like(card: cards.Card) -> Device:
    byte, products = (
        1e-9 / card.gb_per_second,
        tuple(2e-12 / (_ATTAINED * rate) for rate in card.product_tflops),
    )
    return Device(
        "gpu",
        frozenset({"cuda", "rocm"}),
        # From the data sheet, with round figures for a launch and for a wait. None is measured.
        Speeds(5e-6, 5e-6, 1 / card.operations_per_second, byte / 2.5, byte, 0, 2e-5, products),
        cache_bytes=card.cache_mib * MIB,
        working_set_bytes=1024 * MIB,
        gains_by_unrolling=True,
        fuses_by_time=True,
        schedules_for_memory=True,
        has_triton=card.capability >= (8, 0),
        overwrites_beside_reductions=card.capability >= (8, 0),
        blas_workspace_bytes=(32 if card.capability >= (9, 0) else 4) * MIB,
        # Autotuning would allocate the operands of each kernel that it tries, at their full size.
        compile_options=(("xla_gpu_autotune_level", 0),),
    )


GPU = _gpu_like(cards.CARDS["a100-40gb"])

_BY_PLATFORM = {"cpu": CPU, "gpu": GPU}
_planned_for = PerThread()


def default_device() -> Device:
    """Returns the device that `planning_for` has set, or else JAX's default device.

    Asking for JAX's default device starts its backend.
    """
    return _planned_for.value or of_handle(jaxs_default())


def jaxs_default() -> jax.Device:
    chosen = jax.config.jax_default_device  # a device, a platform or None
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen or jax.default_backend())[0]
    return chosen


@contextlib.contextmanager
def planning_for(target: Target) -> Iterator[None]:
    """Makes `target` jaxmem's default device in this block. None changes nothing.

    jaxmem's loops and maps that are traced in the block plan for it too.
    """
    if target is None:
        yield
        return
    check_target(target)
    device = _of_target(target)
    with _planned_for.set_to(device), _key_of_traces()(device.name):
        yield


@functools.cache
def _key_of_traces() -> Any:
    """Returns a context whose value is part of the key under which `jax.jit` caches a trace.

    It holds the device's name, so a batch size chosen for one device is not reused on another.
    """
    return jax.make_user_context()


def _of_target(target: str | jax.Device) -> Device:
    if not isinstance(target, str):
        return of_handle(target)
    if (name := _listed_name(target)) == "cpu":
        return of_handle(jax.local_devices(backend="cpu")[0])
    card = cards.CARDS[name]
    handle = next(iter(cards.compile_only_devices(card)), None)
    return dataclasses.replace(
        _gpu_like(card), name=name, memory_bytes=card.memory_bytes, handle=handle, card=card
    )


def of_handle(handle: jax.Device) -> Device:
    platform, kind = handle.platform, handle.device_kind
    card = cards.of_handle(handle) if platform == "gpu" else None
    rules = _gpu_like(card) if card else _BY_PLATFORM.get(platform)
    rules = rules or dataclasses.replace(
        GPU,
        platforms=frozenset({platform}),
        shares_host_memory=platform.lower() == "metal",
        is_modelled=False,
        gains_by_unrolling=False,
        compile_options=(),
    )
    memory = getattr(handle, "device_memory_bytes_limit", None) or (card and card.memory_bytes)
    return dataclasses.replace(
        rules,
        name=kind,
        memory_bytes=memory,
        handle=handle,
        is_present=not compat.is_compile_only(handle),
    )


def _listed_name(target: str) -> str:
    return "cpu" if target.strip().lower() == "cpu" else cards.listed_as(target)


def check_target(target: object) -> None:
    """Raises `UsageError` if `target` is not a valid device. It starts no backend."""
    if isinstance(target, str):
        _listed_name(target)
    elif not isinstance(target, jax.Device | None):
        raise UsageError(f'device is a jax.Device or a name such as "a100-40gb", not {target!r}.')


def check_budget(budget: sizes.Budget | None) -> None:
    """Raises if `budget` is not a valid size. It does not ask the device for its capacity."""
    if budget is not None:
        sizes.parse_size(budget, lambda: sys.maxsize)
