"""What NVIDIA's and AMD's GPUs share: `torch.cuda` drives both, and Triton compiles for both."""

import mmap
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .accelerator import Accelerator
from .base import FlashLibrary, GraphCapture, T
from .toolchain import compute_triton_cache_key, why_triton_cannot_build

FLASH_ATTN_2 = FlashLibrary("flash-attn", ("flash_attn.flash_attn_interface",))
MAX_SMALL_INT8_ROWS = 256  # Up to here, large tiles would leave most multiprocessors idle.


def _linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    # On a GPU this epilogue is GELU's tanh form. On a CPU the same call would give the erf form.
    return torch._addmm_activation(bias, x, weight.t(), use_gelu=True)


def _aligned(x: Tensor) -> Tensor:
    """cuBLAS refuses an FP8 matmul unless each operand is dense and starts on 16 bytes."""
    if torch.compiler.is_compiling() or x.data_ptr() % 16 == 0:  # Inductor aligns its inputs itself.
        return x.contiguous()
    return x.clone(memory_format=torch.contiguous_format)


def _fp8_linear(
    x: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None
) -> Tensor:
    return torch._scaled_mm(
        _aligned(x),
        _aligned(weight).t(),
        scale_a=_aligned(scales)[:, None],
        scale_b=_aligned(weight_scales)[None],
        bias=None if bias is None else _aligned(bias),
        out_dtype=torch.bfloat16,
        use_fast_accum=True,
    )


@cache
def _capture_stream(device: torch.device, thread_id: int) -> torch.cuda.Stream:
    """Return one stream for each device and thread, because cuBLAS keeps a workspace for every stream."""
    return torch.cuda.Stream(device)


@cache
def _side_stream(device: torch.device, thread_id: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # Its small kernels should not queue behind large ones.


class Gpu(Accelerator):
    device_type = "cuda"
    collective_backend = "nccl"  # On AMD, the library behind this name is RCCL.
    native_ops = {"fp8_linear": _fp8_linear, "linear_gelu": _linear_gelu}

    @classmethod
    def _module(cls) -> Any:
        return torch.cuda

    @classmethod
    def _why_unavailable(cls, vendor: str, built_for: str) -> str | None:
        if torch.cuda.is_available():
            return None
        reason = f"no {vendor} GPU is visible{cls._visibility_hint()}"
        try:
            torch.cuda.init()  # Only its error tells a missing or old driver from a missing card.
        except Exception as error:
            cause = str(error).partition("\n")[0]
            return f"{reason} (torch for {built_for} says: {cause})"
        return reason

    @property
    def num_sms(self) -> int:
        return self._properties.multi_processor_count

    def why_no_triton(self) -> str | None:
        return why_triton_cannot_build()

    def prepare_kernels(self) -> None:
        if self.why_no_triton() is None:
            compute_triton_cache_key()

    def setup_warning(self) -> str | None:
        reason = self.why_no_triton()
        if reason is None or reason != why_triton_cannot_build():  # A card too old for Triton has no remedy.
            return None
        return f"{reason}; until then {self.device} runs plain torch, which is much slower"

    def _memory_fraction(self) -> float:
        return torch.cuda.get_per_process_memory_fraction(self.device)

    def free_memory(self) -> int:
        free = super().free_memory()
        allowed = int(self._memory_fraction() * self._properties.total_memory)
        return min(free, allowed - self.reserved_memory())

    def _allocate_pinned(self, size: int) -> Tensor:
        # torch's own pinned memory is rounded up to a power of two, and is never given back.
        runtime = torch.cuda.cudart()
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        buffer = torch.frombuffer(pages, dtype=torch.uint8)
        try:
            torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), size, 0))
        except RuntimeError:
            # The runtime reports the error again at this thread's next kernel, so a dummy kernel clears it.
            with suppress(RuntimeError):
                torch.ones(1, device=self.device)
            raise
        finalizer = weakref.finalize(buffer.untyped_storage(), runtime.cudaHostUnregister, buffer.data_ptr())
        finalizer.atexit = False  # The process's exit frees the pages anyway.
        return buffer

    def rank_environment(self, rank: int, devices: Sequence[torch.device]) -> dict[str, str]:
        variables = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        if len(set(devices)) < len(devices):
            # NCCL lets two ranks share a GPU only if it takes them to be on different hosts.
            variables["NCCL_HOSTID"] = f"rank-{rank}"
        return variables

    def graph_capture(self) -> GraphCapture:
        pool = torch.cuda.graph_pool_handle()

        def capture(work: Callable[[], T]) -> tuple[Callable[[], None], T]:
            # torch.cuda.graph() would wait for the device. This way, capturing overlaps the queued work.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(_capture_stream(self.device, threading.get_ident())):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    output = work()
                finally:
                    graph.capture_end()
            return graph.replay, output

        return capture

    def run_concurrently(self, main: Callable[[], T], side: Callable[[], T]) -> tuple[T, T]:
        # Outside a graph, the host's launches set the pace, and streamed weights wait on only one stream.
        if not torch.cuda.is_current_stream_capturing():
            return super().run_concurrently(main, side)
        main_stream = torch.cuda.current_stream(self.device)
        side_stream = _side_stream(self.device, threading.get_ident())
        side_stream.wait_stream(main_stream)
        try:
            with torch.cuda.stream(side_stream):
                side_result = side()
            return main(), side_result
        finally:
            main_stream.wait_stream(side_stream)  # Even a failed capture can end only once it is joined.
