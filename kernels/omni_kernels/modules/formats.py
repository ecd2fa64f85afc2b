"""How a `QuantizedLinear` stores and multiplies its weight in each number format.

Values and scales are held as integers with the same bits, because `module.to(dtype)` and checkpoint tools
cast every floating-point tensor.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from omni_kernels import int4
from omni_kernels._custom_op import custom_op
from omni_kernels.fp8_linear import fp8_linear
from omni_kernels.fused_linear import fused_linear
from omni_kernels.hadamard import rotate
from omni_kernels.int4_linear import int4_linear
from omni_kernels.int8_linear import int8_linear
from omni_kernels.modulated_norm import modulated_norm_fp8, modulated_norm_int8
from omni_kernels.quantize import int8_reference, quantize, quantize_int8, round_to_fp8
from omni_kernels.weight_formats import takes_fp8_rows, takes_int8_rows
from omni_platforms import platform_of

STORED_FP8_DTYPE = torch.float8_e4m3fn  # It is the same on every device, so that a layer can move.
FP8_NEGATIVE_ZERO = 0x80


class WeightFormat(Protocol):
    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values and scales of some rows of a float32 matrix."""

    def dequantize(self, values: Tensor, scales: Tensor, in_features: int) -> Tensor:
        """Return the float32 matrix that they stand for."""

    def linear(self, x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        """Return `x @ weight.T + bias` for 2D `x`, in its dtype."""


class RowFormat(WeightFormat, Protocol):
    """A format whose matmul can take quantized rows, which several layers may then share."""

    quantize_rows: Callable[..., tuple[Tensor, Tensor]]
    modulated_norm: Callable[..., tuple[Tensor, Tensor, Tensor]]  # It quantizes its output.

    def takes_rows(self, values: Tensor, x: Tensor) -> bool:
        """Whether `linear` would quantize `x`."""

    def matmul(
        self, rows: Tensor, row_scales: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None
    ) -> Tensor:
        """Return `linear`'s result, given the quantized rows."""


def _native_fp8(values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Return a stored weight in its device's FP8 type, and its float32 scales."""
    fp8_dtype = platform_of(values.device).fp8_dtype
    weight_scales = scales.view(torch.float32)
    if fp8_dtype != STORED_FP8_DTYPE:  # In AMD's type, the same bits are worth half as much.
        weight_scales = 2 * weight_scales
    return values.view(fp8_dtype), weight_scales


class Fp8Format:
    quantize_rows: Callable[..., tuple[Tensor, Tensor]] = staticmethod(quantize)
    modulated_norm: Callable[..., tuple[Tensor, Tensor, Tensor]] = staticmethod(modulated_norm_fp8)

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        values, scales = round_to_fp8(weight, STORED_FP8_DTYPE)
        values = values.view(torch.uint8)
        # The bits of negative zero are NaN in AMD's type.
        return values.masked_fill(values == FP8_NEGATIVE_ZERO, 0), scales.view(torch.int32)

    def dequantize(self, values: Tensor, scales: Tensor, in_features: int) -> Tensor:
        return values.view(STORED_FP8_DTYPE).float() * scales.view(torch.float32)[:, None]

    def linear(self, x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        if self.takes_rows(values, x):
            return self.matmul(*quantize(x), values, scales, bias)
        weight, weight_scales = _native_fp8(values, scales)
        return fused_linear(x, weight, bias, weight_scales=weight_scales)[1]

    def takes_rows(self, values: Tensor, x: Tensor) -> bool:
        return takes_fp8_rows(values, x.dtype, x.shape[0])

    def matmul(
        self, rows: Tensor, row_scales: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None
    ) -> Tensor:
        return fp8_linear(rows, row_scales, *_native_fp8(values, scales), bias)


class Int8Format:
    quantize_rows: Callable[..., tuple[Tensor, Tensor]] = staticmethod(quantize_int8)
    modulated_norm: Callable[..., tuple[Tensor, Tensor, Tensor]] = staticmethod(modulated_norm_int8)

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        values, scales = int8_reference(weight)
        return values, scales.view(torch.int32)

    def dequantize(self, values: Tensor, scales: Tensor, in_features: int) -> Tensor:
        return rotate(values * scales.view(torch.float32)[:, None])  # The rotation is its own inverse.

    def linear(self, x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        if self.takes_rows(values, x):
            return self.matmul(*quantize_int8(x), values, scales, bias)
        return fused_linear(rotate(x).to(x.dtype), values, bias, weight_scales=scales.view(torch.float32))[1]

    def takes_rows(self, values: Tensor, x: Tensor) -> bool:
        return takes_int8_rows(values, x.dtype)

    def matmul(
        self, rows: Tensor, row_scales: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None
    ) -> Tensor:
        return int8_linear(rows, row_scales, values, scales.view(torch.float32), bias)


class Int4Format:
    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        values, scales = int4.pack(weight)
        return values, scales.view(torch.int16)

    def dequantize(self, values: Tensor, scales: Tensor, in_features: int) -> Tensor:
        return int4.unpack(values, scales.view(torch.bfloat16), in_features)

    def linear(self, x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        return int4_linear(x, values, scales.view(torch.bfloat16), bias)


ROW_FORMATS: dict[str, RowFormat] = {"fp8": Fp8Format(), "int8": Int8Format()}
FORMATS: dict[str, WeightFormat] = {**ROW_FORMATS, "int4": Int4Format()}


def _fake(x: Tensor, values: Tensor, *args: object) -> Tensor:
    return x.new_empty(x.shape[0], values.shape[0])


@custom_op(_fake)
def quantized_linear(
    x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None, quantization: str
) -> Tensor:
    """A whole layer is one op, so that its choice of kernels puts no guard on the number of rows."""
    return FORMATS[quantization].linear(x, values, scales, bias)
