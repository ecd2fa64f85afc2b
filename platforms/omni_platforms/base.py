"""The interface of a platform. Its defaults suit a synchronous device, such as a CPU."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from operator import attrgetter
from types import ModuleType
from typing import Any, ClassVar, Protocol, Self, TypeVar

import torch
from torch import Tensor

from .staging import StagingBuffers

T = TypeVar("T")


@dataclass(frozen=True)
class TileConfig:
    """Launch settings of a Triton kernel that multiplies matrices."""

    block_m: int
    block_n: int
    num_warps: int
    num_stages: int


@dataclass(frozen=True)
class MatmulConfig(TileConfig):
    """Launch settings of the 8-bit matmul."""

    block_k: int = 128
    persistent: bool = False  # The persistent kernel needs tensor descriptors.
    programs_per_sm: int = 1  # of the persistent kernel


@dataclass(frozen=True)
class FlashLibrary:
    """A package that offers FlashAttention's `flash_attn_varlen_func`."""

    package: str
    modules: tuple[str, ...]  # The function may be in any of these, and the first that works is used.
    find_function: Callable[[ModuleType], Callable[..., Any]] = attrgetter("flash_attn_varlen_func")


class GraphCapture(Protocol):
    """Captures device work as a graph. Its graphs share a memory pool, so replay only one at a time."""

    def __call__(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Return the replay function, and the tensors that each replay writes."""


class Copier(Protocol):
    """Copies on a side stream. Each copy waits for the work queued before it, and overlaps later work."""

    def __call__(self, target: Tensor, source: Tensor) -> Callable[[], None]:
        """Start the copy, and return a function that makes the current stream wait for it."""


class Event(Protocol):
    """The moment at which the device finishes the work that was queued before it."""

    def wait(self) -> None: ...

    def seconds_since(self, earlier: Self) -> float:
        """Return the time between two events. Call `wait` first."""


class _HostEvent:
    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def wait(self) -> None:
        return None

    def seconds_since(self, earlier: Self) -> float:
        return self._seconds - earlier._seconds


class Platform(ABC):
    """One device, and every choice that is made for its kind of hardware."""

    name: ClassVar[str]
    device_type: ClassVar[str]
    collective_backend: ClassVar[str]
    # Convolutions keep their weights and feature maps in this format.
    conv_memory_format: ClassVar[torch.memory_format] = torch.channels_last
    min_dot_rows: ClassVar[int] = 1  # With fewer rows, `tl.dot` does not use the tensor cores.
    has_ptx: ClassVar[bool] = False  # Whether kernels may hold inline PTX.
    has_fast_tanh: ClassVar[bool] = False  # Whether kernels may use PTX's `tanh.approx`.
    logits_per_thread: ClassVar[int] = 32  # The sampler holds this many in registers at once.
    flash_libraries: ClassVar[Mapping[str, FlashLibrary]] = {}  # The keys are attention backends' names.
    # These are the vendor's ops, used where no Triton kernel runs. They have the names and signatures of
    # `omni_kernels`' references, but "attention" takes one sequence, like `PerSequenceBackend.attend`.
    native_ops: ClassVar[Mapping[str, Callable[..., Any]]] = {}

    def __init__(self, index: int) -> None:
        self.device = torch.device(self.device_type, index)

    @classmethod
    @abstractmethod
    def why_absent(cls) -> str | None:
        """Return the reason that this machine has no such device, or None if it has."""

    @classmethod
    @abstractmethod
    def device_indices(cls, ranks: int) -> list[int]:
        """Return a device index for each rank, or fewer if the machine has too few devices."""

    @abstractmethod
    def describe(self) -> str:
        """Return one line about the device, for `omni-rt info`."""

    @property
    @abstractmethod
    def default_dtype(self) -> torch.dtype: ...

    @abstractmethod
    def why_no_triton(self) -> str | None:
        """Return the reason that Triton kernels cannot run here, or None if they can."""

    def prepare_kernels(self) -> None:
        """Do ahead, on any thread, the slow work that the first kernel launch would otherwise do."""
        return None

    def setup_warning(self) -> str | None:
        """Return a warning if installing something would make this device faster."""
        return None

    @property
    def has_own_memory(self) -> bool:
        """Whether the device's memory is separate from the host's. If not, offloading gains nothing."""
        return False

    @abstractmethod
    def total_memory(self) -> int: ...

    def free_memory(self) -> int:
        """Return an upper bound on the bytes that can still be allocated."""
        return self.total_memory()

    @abstractmethod
    def peak_memory(self) -> int:
        """Return the highest number of bytes held since `reset_peak_memory`."""

    @property
    def fp8_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn

    @property
    def has_fp8(self) -> bool:
        """Whether its tensor cores multiply `fp8_dtype`."""
        return False

    @property
    def warp_size(self) -> int:
        """The number of threads in what Triton calls a warp."""
        return 32

    @property
    def num_sms(self) -> int:
        """The number of multiprocessors, which is the grid size of a persistent kernel."""
        return 1

    @property
    def supports_pdl(self) -> bool:
        """Whether it has programmatic dependent launch, which starts a kernel before the last one ends."""
        return False

    @property
    def has_tensor_descriptors(self) -> bool:
        """Whether the hardware loads tiles through tensor descriptors, as NVIDIA's TMA does."""
        return False

    def attention_tiles(self, head_dim: int, dtype: torch.dtype) -> TileConfig:
        """Return the attention kernel's tile: `block_m` queries by `block_n` keys."""
        return TileConfig(block_m=64, block_n=32, num_warps=4, num_stages=1)

    def matvec_tiles(self, dtype: torch.dtype) -> TileConfig:
        """Return the decode matmul's tile of the weight: `block_m` rows by `block_n` columns.

        It must not depend on the batch size, or a row's rounding would too.
        """
        return TileConfig(block_m=64, block_n=128, num_warps=4, num_stages=1)

    def int4_matvec_tiles(self, dtype: torch.dtype, out_features: int) -> TileConfig:
        """As `matvec_tiles`, for INT4 weights and rows of `dtype`. `block_n` is one group for each warp."""
        return TileConfig(block_m=32, block_n=256, num_warps=4, num_stages=2)

    def fp8_tiles(self) -> MatmulConfig | None:
        """Return the tile of the FP8 matmul with a fused epilogue, or None if fusing is no known gain."""
        return None

    def fp8_gemm_tiles(self, rows: int, out_features: int) -> MatmulConfig | None:
        """Return the tile of our plain FP8 matmul, or None if the vendor's library can be trusted."""
        return None

    def int8_tiles(self, rows: int, out_features: int) -> MatmulConfig:
        """Return the tile of the INT8 matmul."""
        return MatmulConfig(block_m=64, block_n=64, block_k=64, num_warps=4, num_stages=2)

    @abstractmethod
    def attention_preference(self) -> tuple[str, ...]:
        """Return the backends that this device can run if they are installed, best first."""

    def flash_options(self, backend: str) -> dict[str, Any]:
        """Return the keyword arguments that one of `flash_libraries` needs beyond the common ones."""
        return {}

    def rank_environment(self, rank: int, devices: Sequence[torch.device]) -> dict[str, str]:
        """Return the environment variables for one rank, when all of `devices` are on this machine."""
        return {}

    def activated(self) -> AbstractContextManager[object]:
        """Make this the calling thread's current device."""
        return nullcontext()

    def varying_shapes(self) -> AbstractContextManager[object]:
        """Within this context, torch avoids kernels that must plan for every new shape."""
        return nullcontext()

    def record_event(self) -> Event:
        return _HostEvent()

    def graph_capture(self) -> GraphCapture | None:
        """Return None if the device has no graphs."""
        return None

    def run_concurrently(self, main: Callable[[], T], side: Callable[[], T]) -> tuple[T, T]:
        """Return both results. The device may run the small kernels of `side` among those of `main`.

        Neither may read what the other writes, or free a tensor that the other reads.
        """
        return main(), side()

    def reserved_memory(self) -> int:
        """Return the bytes that torch's caching allocator holds now, or 0 if there is none."""
        return 0

    def limited(self, size: int) -> AbstractContextManager[object]:
        """Within this context, the caching allocator reserves at most `size` bytes."""
        return nullcontext()

    def pinned(self, size: int) -> Tensor:
        """Allocate `size` bytes on the host, pinned where possible so that copies overlap computing."""
        return torch.empty(size, dtype=torch.uint8)

    def staging_buffers(self, num_buffers: int, buffer_bytes: int) -> StagingBuffers | None:
        """Return buffers to upload weights through, or None if the device reads the host's memory itself."""
        return None

    def copier(self) -> Copier:
        def copy(target: Tensor, source: Tensor) -> Callable[[], None]:
            target.copy_(source)
            return lambda: None

        return copy

    def reset_peak_memory(self) -> None:
        return None

    def release_memory(self) -> None:
        """Return the allocator's cached blocks to the driver."""
        return None

    def after_request(self) -> None:
        """Clean up after a request, whether or not it succeeded."""
        return None

    def synchronize(self) -> None:
        self.record_event().wait()
