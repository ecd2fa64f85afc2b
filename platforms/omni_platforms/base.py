"""What a platform must answer. The defaults suit a device that runs each call before it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Tiles:
    """Launch settings of a Triton kernel that multiplies matrices."""

    rows: int
    columns: int
    warps: int
    stages: int


class Recorder(Protocol):
    """Records device work for replay. Recordings of one recorder share memory, so run one at a time."""

    def __call__(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Return the replay function, and the tensors that each replay writes."""


class Platform(ABC):
    """One device, and every choice that is made for its kind of hardware."""

    name: ClassVar[str]
    device_type: ClassVar[str]
    default_dtype: ClassVar[torch.dtype]
    attention_preference: ClassVar[tuple[str, ...]]
    collective_backend: ClassVar[str]

    def __init__(self, index: int) -> None:
        self.device = torch.device(self.device_type, index)

    @classmethod
    @abstractmethod
    def why_absent(cls) -> str | None:
        """Why this machine has no such device, or None if it has."""

    @classmethod
    @abstractmethod
    def device_indices(cls, ranks: int) -> list[int]:
        """A device for each of up to `ranks` ranks; fewer if the machine has fewer."""

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def why_no_triton(self) -> str | None: ...

    @abstractmethod
    def total_memory(self) -> int: ...

    def free_memory(self) -> int:
        """An upper bound on the bytes that can still be allocated."""
        return self.total_memory()

    @abstractmethod
    def peak_memory(self) -> int:
        """Most bytes held since `reset_peak_memory`."""

    @abstractmethod
    def attention_tiles(self, head_dim: int, dtype: torch.dtype) -> Tiles:
        """Queries by keys."""

    @abstractmethod
    def matvec_tiles(self, outputs: int, dtype: torch.dtype) -> Tiles:
        """Of the weights. They must not depend on the batch, or a row's rounding would."""

    def flash_attention_modules(self) -> tuple[str, ...]:
        """Modules with a `flash_attn_varlen_func` that can run here, best first."""
        return ()

    def linear_gelu(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor | None:
        """The vendor's fused `gelu_tanh(x @ weight.T + bias)`, if it has one."""
        return None

    def rank_environment(self, rank: int, devices: Sequence[torch.device]) -> dict[str, str]:
        """Variables for one of the ranks on `devices`, when all the ranks are on this machine."""
        return {}

    def activated(self) -> AbstractContextManager[object]:
        """Make this the calling thread's current device."""
        return nullcontext()

    def varying_shapes(self) -> AbstractContextManager[object]:
        """Keep torch from choosing kernels that must plan for every new shape."""
        return nullcontext()

    def fence(self) -> Callable[[], None]:
        """Return a function that waits for all the work queued so far."""
        return lambda: None

    def recorder(self) -> Recorder | None:
        return None

    def reset_peak_memory(self) -> None:
        return None

    def release_memory(self) -> None:
        return None

    def synchronize(self) -> None:
        self.fence()()
