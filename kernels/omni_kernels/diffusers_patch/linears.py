"""Running a block's linear layers with little host time.

A layer is called only if a hook, a wrapper or an adapter has changed it, or if it is quantized and has no
work to share.
"""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from omni_kernels._hooks import has_hooks
from omni_kernels.modulated_norm import modulated_norm
from omni_kernels.modules.shared_rows import (
    modulated_quantized_linears,
    operand_lists,
    quantized_linears,
    shared_quantization,
)


def plain_weight_and_bias(layer: Any) -> tuple[Tensor, Tensor] | None:
    """Return None if the linear layer has an adapter or a hook, or is quantised."""
    parameters = layer._parameters
    is_stock = type(layer) is nn.Linear and type(parameters.get("weight")) is nn.Parameter
    if not is_stock or has_hooks(layer):
        return None
    return parameters["weight"], parameters["bias"]


def linear(layer: Any, x: Tensor) -> Tensor:
    weight_and_bias = plain_weight_and_bias(layer)
    if weight_and_bias is None:
        return layer(x)
    return F.linear(x, *weight_and_bias)


def linears(layers: Sequence[Any], x: Tensor) -> list[Tensor]:
    """Return each layer's output for 2D `x`, which is quantized once for each format among them."""
    quantizations = [shared_quantization([layer], x) for layer in layers]
    outputs: dict[int, Tensor] = {}
    for quantization in dict.fromkeys(quantizations):
        indices = [index for index, other in enumerate(quantizations) if other == quantization]
        group = [layers[index] for index in indices]
        if quantization is None:
            group_outputs = [linear(layer, x) for layer in group]
        else:
            group_outputs = quantized_linears(x, *operand_lists(group), quantization)
        outputs.update(zip(indices, group_outputs, strict=True))
    return [outputs[index] for index in range(len(layers))]


def modulated_linears(
    layers: Sequence[Any],
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    update: Tensor | None = None,
    gate: Tensor | None = None,
    *,
    choices: Tensor,
    eps: float,
) -> list[Tensor]:
    """Return `modulated_norm`'s residual, and then each layer's output for the normed rows."""
    quantization = shared_quantization(layers, x)
    if quantization is None:
        residual, normed = modulated_norm(x, shift, scale, update, gate, choices, eps=eps)
        return [residual, *linears(layers, normed)]
    return modulated_quantized_linears(
        x, *operand_lists(layers), quantization, shift, scale, update, gate, choices, eps
    )
