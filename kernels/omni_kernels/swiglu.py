"""The gated activation of a language model's MLP."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from ._checks import expect
from ._custom_op import custom_op
from ._launch import cdiv, dense_rows, jit, on_device_of, runs_triton, tl, warps_of, without_triton

BLOCK = 2048


def reference(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(x.dtype)


@jit
def _swiglu_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, x_stride: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x_ptr + row * x_stride + columns, columns < WIDTH).to(tl.float32)
    up = tl.load(x_ptr + row * x_stride + WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)


@custom_op(lambda x: x.new_empty(x.shape[0], x.shape[1] // 2))
def swiglu(x: Tensor) -> Tensor:
    """Return `silu(gate) * up` from `[rows, 2 * width]`, gate first. Computes in float32 and rounds once."""
    expect("x", x, (None, None), x)
    rows, width = len(x), x.shape[1] // 2
    expect("x", x, (None, 2 * width), x)
    if not runs_triton(x):
        return without_triton("swiglu", reference, x)(x)

    x, out = dense_rows(x), x.new_empty(rows, width)
    with on_device_of(x):
        _swiglu_kernel[(rows * cdiv(width, BLOCK),)](
            x, out, x.stride(0), WIDTH=width, BLOCK=BLOCK, num_warps=warps_of(256, x)
        )
    return out
