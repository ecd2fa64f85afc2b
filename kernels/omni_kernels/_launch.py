"""What every kernel file needs: Triton if it is installed, dispatch, and argument checks."""

from collections.abc import Callable
from contextlib import AbstractContextManager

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


def runs_triton(x: Tensor) -> bool:
    return platform_of(x.device).why_no_triton() is None


def on_device_of(x: Tensor) -> AbstractContextManager[object]:
    """Triton launches on the current device, wherever the tensors are."""
    return platform_of(x.device).activated()


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def dense_rows(x: Tensor) -> Tensor:
    """Kernels take any stride but the last."""
    return x if x.stride(-1) == 1 else x.contiguous()


def expect(name: str, x: Tensor, shape: tuple[int | None, ...], beside: Tensor) -> None:
    """Refuse a tensor that would send a kernel out of bounds. None in `shape` allows any size."""
    if x.ndim != len(shape) or any(want not in (None, got) for want, got in zip(shape, x.shape, strict=True)):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(x.shape)}, expected [{wanted}]")
    if x.device != beside.device:
        raise ValueError(f"{name} is on {x.device}, expected {beside.device}")
