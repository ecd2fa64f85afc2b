"""FP8 weights with a scale for each output, and, where the device multiplies FP8, a scale for each token."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_kernels import (
    dequantize_fp8,
    fp8_linear,
    fp8_linear_quantize,
    modulated_norm_fp8,
    quantize,
    residual_norm_fp8,
)
from omni_kernels.quantize import reference as quantize_with_torch
from omni_kernels.weight_formats import takes_fp8_rows
from omni_models.checkpoint.tensors import TensorInfo

from .base import Weights
from .inputs import PLAIN, InputFormat, MatmulInput, QuantizedInput, QuantizedInputFormat, apply_activation
from .row_scaled import RowScaledMethod
from .stored import MethodFactory, StoredSlice
from .unquantized import decode_linear

# The quantizing epilogue needs the matmul's largest tile. It has not been timed on small batches.
MIN_ROWS_TO_QUANTIZE_IN_EPILOGUE = 2048


class Fp8Method(RowScaledMethod):
    @property
    def weight_dtype(self) -> torch.dtype:
        return self.platform.fp8_dtype

    def quantize_weight(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return quantize_with_torch(weight)

    def _keeps_as_stored(self, info: TensorInfo) -> bool:
        return info.dtype == "F8_E4M3" and self.weight_dtype == torch.float8_e4m3fn

    def input_format(self, weights: Weights, num_rows: int) -> InputFormat:
        if not takes_fp8_rows(weights["weight"], self.dtype, num_rows):
            return PLAIN
        has_swiglu_epilogue = self.platform.fp8_tiles() is not None
        return QuantizedInputFormat(quantize, modulated_norm_fp8, residual_norm_fp8, has_swiglu_epilogue)

    def apply(
        self,
        weights: Weights,
        x: MatmulInput,
        bias: Tensor | None,
        activation: str | None,
        batch_invariant: bool,
    ) -> Tensor:
        weight = weights["weight"]
        weight_scales = weights["weight_scales"]
        if isinstance(x, QuantizedInput):
            return fp8_linear(x.values, x.scales, weight, weight_scales, bias, activation=activation)
        return decode_linear(x, weight, bias, activation, weight_scales)

    def has_quantizing_epilogue(self, num_rows: int) -> bool:
        return num_rows >= MIN_ROWS_TO_QUANTIZE_IN_EPILOGUE and self.platform.fp8_tiles() is not None

    def apply_and_quantize(
        self, weights: Weights, x: QuantizedInput, bias: Tensor | None, activation: str
    ) -> QuantizedInput:
        weight = weights["weight"]
        weight_scales = weights["weight_scales"]
        return QuantizedInput(*fp8_linear_quantize(*x, weight, weight_scales, bias, activation=activation))

    def scratch_bytes(self, weights: Weights) -> int:
        if self.platform.has_fp8 and self.dtype == torch.bfloat16:
            return 0
        return self._widened_bytes(weights)


class Fp8WeightOnlyMethod(Fp8Method):
    """For a text encoder. Rounding its rows would save little time, and the error would reach every step."""

    def input_format(self, weights: Weights, num_rows: int) -> InputFormat:
        return PLAIN

    def apply(
        self,
        weights: Weights,
        x: MatmulInput,
        bias: Tensor | None,
        activation: str | None,
        batch_invariant: bool,
    ) -> Tensor:
        assert isinstance(x, Tensor)
        widened = x.new_empty(weights["weight"].shape)
        dequantize_fp8(weights["weight"], weights["weight_scales"], widened)
        return apply_activation(F.linear(x, widened, bias), activation)

    def scratch_bytes(self, weights: Weights) -> int:
        return weights["weight"].numel() * self.dtype.itemsize


def keep_encoder_fp8(stored: Sequence[StoredSlice]) -> MethodFactory | None:
    return Fp8WeightOnlyMethod if all(part.info.scheme == "encoder_fp8" for part in stored) else None
