"""Where one rank computes, and with whom. Layers get this as an argument; nothing about it is global."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from weakref import WeakSet

import torch

from omni_models.memory.budget import Budget
from omni_platforms import Platform, platform_of

from .parallel import ProcessGroups

T = TypeVar("T")
# With more rows, `side` fills the device by itself, and a second CUDA stream would only cost memory.
MAX_SIDE_ROWS = 512


@dataclass(frozen=True)
class RuntimeContext:
    platform: Platform
    dtype: torch.dtype
    attention_backend: str
    groups: ProcessGroups = field(default_factory=ProcessGroups)
    quantization: str | None = None
    budget: Budget = field(default_factory=Budget)
    replica: int = 0  # in data parallelism
    graph_runners: WeakSet[Any] = field(default_factory=WeakSet, compare=False)  # each `CUDAGraphRunner`

    @classmethod
    def for_cpu(cls) -> "RuntimeContext":
        """A single rank on the CPU."""
        return cls(platform_of(torch.device("cpu")), torch.float32, "sdpa")

    @property
    def device(self) -> torch.device:
        return self.platform.device

    def to_device(self, x: torch.Tensor) -> torch.Tensor:
        """Copy `x` without waiting for the device's queued work, so that the host can run ahead."""
        return x.to(self.device, non_blocking=True)

    def run_concurrently(self, main: Callable[[], T], side: Callable[[], T], side_rows: int) -> tuple[T, T]:
        """As `Platform.run_concurrently`, where that is safe and a gain."""
        # Every rank must run its collectives in the same order, which two CUDA streams would not ensure.
        if self.groups.has_collectives_in_forward or side_rows > MAX_SIDE_ROWS:
            return main(), side()
        return self.platform.run_concurrently(main, side)

    def tensor_parallel_only(self) -> "RuntimeContext":
        """The context for work that is split only by its weights, and that all other ranks repeat."""
        return replace(self, groups=ProcessGroups(tp=self.groups.tp, world=self.groups.world))
