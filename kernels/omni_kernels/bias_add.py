"""A convolution's bias and a residual, added to a feature map in one pass.

torch adds a bias in a pass of its own, and vectorizes neither that nor any sum of strided maps.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ._checks import check_tensor
from ._custom_op import custom_op
from ._launch import cdiv, contiguous, device_guard, jit, num_warps_for, runs_triton, tl

BLOCK_SIZE = 4096
NUM_THREADS = 256


def reference(x: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor) -> None:
    # It makes no float32 copy, which would be the largest tensor of a VAE.
    if bias is None:
        out.copy_(x)
    else:
        torch.add(x, bias, out=out)
    if residual is not None:
        out.add_(residual)


@jit
def _pointers(
    ptr: tl.tensor, strides: tl.tuple, row: tl.tensor, columns: tl.tensor, channels: tl.tensor
) -> tl.tensor:
    return ptr + row * strides[0] + columns * strides[1] + channels * strides[2]


@jit
def _bias_add_kernel(
    x_ptr: tl.tensor,  # [height, width, num_channels], as are the residual and the output
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_strides: tl.tuple,
    residual_strides: tl.tuple,
    out_strides: tl.tuple,
    row_size: tl.tensor,  # width * num_channels
    num_channels: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each program takes BLOCK_SIZE values of one row of pixels."""
    blocks_per_row = tl.cdiv(row_size, BLOCK_SIZE)
    row = (tl.program_id(0) // blocks_per_row).to(tl.int64)
    offsets = tl.program_id(0) % blocks_per_row * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = offsets < row_size
    columns = (offsets // num_channels).to(tl.int64)
    channels = (offsets % num_channels).to(tl.int64)

    out = tl.load(_pointers(x_ptr, x_strides, row, columns, channels), mask=mask).to(tl.float32)
    if bias_ptr is not None:
        out += tl.load(bias_ptr + channels).to(tl.float32)
    if residual_ptr is not None:
        residual_ptrs = _pointers(residual_ptr, residual_strides, row, columns, channels)
        out += tl.load(residual_ptrs, mask=mask).to(tl.float32)
    tl.store(_pointers(out_ptr, out_strides, row, columns, channels), out, mask=mask)


@custom_op(mutates_args=["out"])
def bias_add(x: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor) -> None:
    """Fill `out` with `x + bias + residual`. `bias` is `[channels]`.

    The others are `[height, width, channels]` with any strides, and `out` may be `x` itself.
    It must not overlap `residual`.
    """
    device = x.device
    check_tensor("x", x, (None, None, None), device)
    height, width, num_channels = x.shape
    check_tensor("bias", bias, (num_channels,), device, [x.dtype])
    check_tensor("residual", residual, x.shape, device, [x.dtype])
    check_tensor("out", out, x.shape, device, [x.dtype])
    if residual is not None and out.numel() and residual.data_ptr() == out.data_ptr():
        raise ValueError("out is residual, expected x or another tensor")
    if not runs_triton(x):
        reference(x, bias, residual, out)
        return

    row_size = width * num_channels
    grid = (height * cdiv(row_size, BLOCK_SIZE),)
    with device_guard(x):
        _bias_add_kernel[grid](
            x_ptr=x,
            bias_ptr=contiguous(bias),
            residual_ptr=residual,
            out_ptr=out,
            x_strides=x.stride(),
            residual_strides=None if residual is None else residual.stride(),
            out_strides=out.stride(),
            row_size=row_size,
            num_channels=num_channels,
            BLOCK_SIZE=BLOCK_SIZE,
            num_warps=num_warps_for(NUM_THREADS, x),
        )
