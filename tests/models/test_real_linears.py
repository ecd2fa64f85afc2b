"""Matrix libraries choose a kernel by shape and refuse some, so every real shape runs at every few rows."""

import pytest
import torch
import torch.nn.functional as F

from omni_kernels import quantize
from omni_kernels.quantize import ACTIVATIONS
from omni_models.layers.linear import Linear
from real_shapes import MODELS, real_linears

ROWS = [*range(1, 131), 255, 256, 257, 259, 513, 1021, 4099, 8263]
# Of a row's relative L2 error against float32, on the same weights. FP8 rounds a row by 0.027.
BFLOAT16_LIMIT, FP8_LIMIT = torch.finfo(torch.bfloat16).eps, 0.08


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
@torch.inference_mode()
def test_every_layer_takes_every_row_count_in_every_mode(name):
    layers = set().union(
        *(real_linears(name, mode, ranks) for mode in (None, "fp8", "fp8-all") for ranks in (1, 2))
    )
    assert len(layers) > 16
    for outputs, inputs, fp8, biased, decodes, activation in sorted(layers):
        with torch.device("cuda"):
            layer = Linear(inputs, outputs, bias=biased, decodes=decodes).bfloat16()
            x = torch.randn(ROWS[-1], inputs).bfloat16()
        weight = layer.weight.normal_(0, inputs**-0.5).float()
        bias = layer.bias.normal_().float() if biased else None
        if fp8:
            layer.weight.data, layer.weight_scales = quantize(weight)
            weight = layer.weight.float() * layer.weight_scales[:, None]
        exact = ACTIVATIONS[activation or None](F.linear(x.float(), weight, bias))
        for rows in ROWS:
            error = (layer(x[:rows], activation or None) - exact[:rows]).norm(dim=1) / exact[:rows].norm(
                dim=1
            )
            assert error.max() < (FP8_LIMIT if fp8 else BFLOAT16_LIMIT), (rows, outputs, inputs, fp8)
