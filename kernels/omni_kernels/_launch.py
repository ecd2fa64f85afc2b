"""What every kernel file needs: Triton if it is installed, dispatch, and argument checks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

import torch
from torch import Tensor

from omni_platforms import platform_of

try:
    import triton.language as tl
    from triton import jit
    from triton.tools.tensor_descriptor import TensorDescriptor
except ImportError:  # the references need only torch, and no platform will ask for a kernel
    tl = TensorDescriptor = None

    def jit(kernel: Callable | None = None, **options: object) -> Callable:
        return kernel or jit


__all__ = ["TensorDescriptor", "jit", "tl"]

MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)


def runs_triton(x: Tensor) -> bool:
    return platform_of(x.device).why_no_triton() is None


def on_device_of(x: Tensor) -> AbstractContextManager[object]:
    """Triton launches on the current device, wherever the tensors are."""
    return platform_of(x.device).activated()


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def dense_rows(x: MaybeTensor) -> MaybeTensor:
    """Kernels take any stride but the last."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


def multiplies_wide(x: Tensor) -> bool:
    return x.dtype == torch.float32 or x.is_cpu  # the interpreter cannot multiply bfloat16


@jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    if WIDE:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total)
    return total


def expect(name: str, x: Tensor | None, shape: tuple[int | None, ...], beside: Tensor) -> None:
    """Refuse a tensor that would send a kernel out of bounds. None in `shape` allows any size."""
    if x is None or (x.shape == shape and x.device == beside.device):
        return
    if x.ndim != len(shape) or any(want not in (None, got) for want, got in zip(shape, x.shape, strict=True)):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(x.shape)}, expected [{wanted}]")
    if x.device != beside.device:
        raise ValueError(f"{name} is on {x.device}, expected {beside.device}")
