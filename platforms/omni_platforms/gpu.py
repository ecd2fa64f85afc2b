"""What NVIDIA's and AMD's GPUs share: `torch.cuda` drives both, and Triton compiles for both."""

from collections.abc import Callable, Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from .accelerator import Accelerator
from .base import FlashLibrary, Recorder, T

FLASH_ATTN_2 = FlashLibrary("flash-attn", ("flash_attn.flash_attn_interface",))


def _linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    # The matrix library's epilogue is the tanh form; on a CPU the same call would be the erf form.
    return torch._addmm_activation(bias, x, weight.t(), use_gelu=True)


class Gpu(Accelerator):
    device_type = "cuda"
    collective_backend = "nccl"  # on AMD, the library behind this name is RCCL
    native_ops = {"linear_gelu": _linear_gelu}

    @classmethod
    def _module(cls) -> Any:
        return torch.cuda

    @cached_property
    def _has_triton(self) -> bool:
        return find_spec("triton") is not None

    def why_no_triton(self) -> str | None:
        return None if self._has_triton else "triton is not installed"

    def rank_environment(self, rank: int, devices: Sequence[torch.device]) -> dict[str, str]:
        variables = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        if len(set(devices)) < len(devices):
            variables["NCCL_HOSTID"] = f"rank-{rank}"  # NCCL shares a card only between different hosts
        return variables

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
