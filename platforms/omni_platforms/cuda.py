"""NVIDIA GPUs."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .base import Platform, Recorder, T, Tiles

AMPERE, HOPPER = 8, 9
_SDPA_FLAGS = threading.RLock()  # they are process-wide: two engines could restore them out of order


class Cuda(Platform):
    name = "cuda"
    device_type = "cuda"
    default_dtype = torch.bfloat16
    attention_preference = ("flash-attn", "triton", "sdpa")
    collective_backend = "nccl"

    @classmethod
    def why_absent(cls) -> str | None:
        if torch.version.cuda is None:
            return "this build of torch has no CUDA"
        return None if torch.cuda.is_available() else "no NVIDIA GPU is visible"

    @classmethod
    def device_indices(cls, ranks: int) -> list[int]:
        return list(range(min(ranks, torch.cuda.device_count())))

    @cached_property
    def _properties(self) -> Any:
        return torch.cuda.get_device_properties(self.device)

    @cached_property
    def _has_triton(self) -> bool:
        return find_spec("triton") is not None

    def describe(self) -> str:
        gpu = self._properties
        return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"

    def why_no_triton(self) -> str | None:
        if self._properties.major < AMPERE:
            return "Triton needs compute capability 8.0 or later"
        return None if self._has_triton else "triton is not installed"

    def total_memory(self) -> int:
        return self._properties.total_memory

    def free_memory(self) -> int:
        self.release_memory()
        return torch.cuda.mem_get_info(self.device)[0]

    def peak_memory(self) -> int:
        # Reserved, not allocated: it includes the graphs' pool, which a replay uses without allocating.
        return torch.cuda.max_memory_reserved(self.device)

    def reset_peak_memory(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.device)

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def attention_tiles(self, head_dim: int, dtype: torch.dtype) -> Tiles:
        if dtype == torch.float32 or head_dim > 128:
            return Tiles(rows=32, columns=32, warps=4, stages=1)
        if self._properties.major == HOPPER:
            return Tiles(rows=128, columns=128, warps=8, stages=3)
        return Tiles(rows=128, columns=32, warps=4, stages=2)

    def matvec_tiles(self, outputs: int, dtype: torch.dtype) -> Tiles:
        columns = 512 // dtype.itemsize
        if self._properties.major != HOPPER:  # some have only 99 KiB of shared memory
            return Tiles(rows=32, columns=columns, warps=2, stages=3)
        warps = 4 if outputs > 4096 else 2  # a small matrix needs short tiles to reach every multiprocessor
        return Tiles(rows=16 * warps, columns=columns, warps=warps, stages=4)

    def flash_attention_modules(self) -> tuple[str, ...]:
        if self._properties.major != HOPPER:
            return ()
        return ("flash_attn_3.flash_attn_interface", "flash_attn_interface", "fa3_fwd_interface")

    def linear_gelu(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        # cuBLASLt's epilogue is the tanh form; on a CPU the same call would be the erf form.
        return torch._addmm_activation(bias, x, weight.t(), use_gelu=True)

    def rank_environment(self, rank: int, devices: Sequence[torch.device]) -> dict[str, str]:
        variables = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        if len(set(devices)) < len(devices):
            variables["NCCL_HOSTID"] = f"rank-{rank}"  # NCCL shares a card only between different hosts
        return variables

    def activated(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device)

    @contextmanager
    def varying_shapes(self) -> Iterator[None]:
        # cuDNN, the default on Hopper, plans each new sequence length for about 40 ms.
        backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        with _SDPA_FLAGS, sdpa_kernel(backends):
            yield

    def fence(self) -> Callable[[], None]:
        return torch.cuda.current_stream(self.device).record_event().synchronize

    def recorder(self) -> Recorder:
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)

        def record(work: Callable[[], T]) -> tuple[Callable[[], None], T]:
            # torch.cuda.graph() would wait for the device; this way recording hides behind queued work.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    output = work()
                finally:
                    graph.capture_end()
            return graph.replay, output

        return record
