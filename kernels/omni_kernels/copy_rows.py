"""A gather and a scatter in one pass."""

from __future__ import annotations

from torch import Tensor

from ._checks import INDICES, expect
from ._custom_op import custom_op
from ._launch import dense_rows, jit, next_power_of_2, on_device_of, runs_triton, tl

LARGEST_BLOCK = 8192  # a load cannot pass the store before it, so few blocks are faster


def reference(source: Tensor, source_rows: Tensor, target: Tensor, target_rows: Tensor) -> None:
    target[target_rows] = source[source_rows].to(target.dtype)


@jit(do_not_specialize=["source_count", "target_count"])
def _copy_rows_kernel(
    source_ptr: tl.tensor,
    source_rows_ptr: tl.tensor,
    target_ptr: tl.tensor,
    target_rows_ptr: tl.tensor,
    source_count: tl.tensor,
    target_count: tl.tensor,
    source_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    source = tl.load(source_rows_ptr + tl.program_id(0)).to(tl.int64)
    target = tl.load(target_rows_ptr + tl.program_id(0)).to(tl.int64)
    exist = (source >= 0) & (source < source_count) & (target >= 0) & (target < target_count)
    for start in tl.static_range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(source_ptr + source * source_stride + columns, exist & (columns < WIDTH))
        tl.store(target_ptr + target * WIDTH + columns, values, exist & (columns < WIDTH))


@custom_op(mutates=["target"])
def copy_rows(source: Tensor, source_rows: Tensor, target: Tensor, target_rows: Tensor) -> None:
    """`target[target_rows] = source[source_rows]`, for matrices of one width and distinct target rows.

    Rows count from 0, never from the end. What one outside its matrix does depends on the device.
    """
    expect("source", source, (None, None), source)
    expect("target", target, (None, source.shape[1]), source)
    expect("source_rows", source_rows, (None,), source, INDICES)
    expect("target_rows", target_rows, source_rows.shape, source, INDICES)
    if not target.is_contiguous():
        raise ValueError("target must be contiguous")
    if not runs_triton(source):
        return reference(source, source_rows, target, target_rows)

    source = dense_rows(source)
    with on_device_of(source):
        _copy_rows_kernel[(len(source_rows),)](
            *(source, dense_rows(source_rows), target, dense_rows(target_rows)),
            *(len(source), len(target), source.stride(0)),
            WIDTH=source.shape[1],
            BLOCK=min(next_power_of_2(source.shape[1]), LARGEST_BLOCK),
        )
    return None
