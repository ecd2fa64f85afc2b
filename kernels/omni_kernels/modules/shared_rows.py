"""Runs `QuantizedLinear` layers that read the same rows, such as Q, K and V, on one quantized copy of them.

The layers are not called, so they must have no hooks. As in `quantized_linear`, the choice of kernels is
inside an op, where torch.compile neither traces the platform nor guards on the number of rows.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from omni_kernels._custom_op import custom_op
from omni_kernels._hooks import has_hooks
from omni_kernels.modulated_norm import modulated_norm
from omni_kernels.quantize import ACTIVATIONS

from .formats import ROW_FORMATS
from .linear import QuantizedLinear


def shared_quantization(layers: Sequence[nn.Module], x: Tensor) -> str | None:
    """Return the layers' format if they can share `x`'s quantized rows, or None if they must be called."""
    quantizations = set()
    for layer in layers:
        if type(layer) is not QuantizedLinear or layer.quantization not in ROW_FORMATS:
            return None
        quantizations.add(layer.quantization)
    if len(quantizations) != 1 or has_hooks(*layers) or torch.is_autocast_enabled(x.device.type):
        return None
    return quantizations.pop()


def operand_lists(layers: Sequence[Any]) -> tuple[list[Tensor], list[Tensor], list[Tensor | None]]:
    """Return the layers' values, scales and biases, because an op cannot take modules."""
    values, scales, biases = zip(*map(QuantizedLinear.operands, layers), strict=True)
    return list(values), list(scales), list(biases)


def _fake_outputs(x: Tensor, values: list[Tensor], *args: object, **kwargs: object) -> list[Tensor]:
    return [x.new_empty(x.shape[0], weight.shape[0]) for weight in values]


def _fake_residual_and_outputs(x: Tensor, *args: Any, **kwargs: Any) -> list[Tensor]:
    return [x.new_empty(x.shape), *_fake_outputs(x, *args, **kwargs)]


@custom_op(_fake_outputs)
def quantized_linears(
    x: Tensor,
    values: list[Tensor],
    scales: list[Tensor],
    biases: list[Tensor | None],
    quantization: str,
    *,
    gelu_first: bool = False,
) -> list[Tensor]:
    """Return each layer's output for 2D `x`, or with `gelu_first` for its GELU in the tanh form."""
    row_format = ROW_FORMATS[quantization]
    activation = "gelu" if gelu_first else None
    layers = zip(values, scales, biases, strict=True)
    if not all(row_format.takes_rows(weight, x) for weight in values):
        x = ACTIVATIONS[activation](x)
        return [row_format.linear(x, *operands) for operands in layers]
    rows, row_scales = row_format.quantize_rows(x, activation=activation)
    return [row_format.matmul(rows, row_scales, *operands) for operands in layers]


@custom_op(_fake_residual_and_outputs)
def modulated_quantized_linears(
    x: Tensor,
    values: list[Tensor],
    scales: list[Tensor],
    biases: list[Tensor | None],
    quantization: str,
    shift: Tensor,
    scale: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    choices: Tensor,
    eps: float,
) -> list[Tensor]:
    """Return `modulated_norm`'s residual, and then each layer's output for the normed rows."""
    row_format = ROW_FORMATS[quantization]
    layers = zip(values, scales, biases, strict=True)
    if not all(row_format.takes_rows(weight, x) for weight in values):
        residual, normed = modulated_norm(x, shift, scale, update, gate, choices, eps=eps)
        return [residual, *[row_format.linear(normed, *operands) for operands in layers]]
    residual, rows, row_scales = row_format.modulated_norm(x, shift, scale, update, gate, choices, eps=eps)
    return [residual, *[row_format.matmul(rows, row_scales, *operands) for operands in layers]]
