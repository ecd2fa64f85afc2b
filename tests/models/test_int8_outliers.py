"""With outlier channels, as trained models have, INT8's error is at most half of FP8's."""

from dataclasses import replace

import pytest
import torch

from linear_layers import load_dummy_block
from omni_bench.families import family_of
from omni_models.families.qwen_image.transformer import DualStreamBlock
from omni_models.families.registry import open_model
from omni_models.layers.dit_block import BlockModulation
from omni_models.layers.packing import pack
from omni_models.layers.residual import GatedResidual
from omni_models.runtime.context import RuntimeContext
from omni_platforms import platform_of
from omni_platforms.cpu import Cpu
from omni_rt.cli.selftest import relative_error

STREAM_ROWS = (288, 32)  # On a GPU, the image's rows take the large tiles and the text's the small ones.
OUTLIER_CHANNELS = [3, 77, 1500, 2900]
OUTLIER_FACTOR = 30


@torch.no_grad()
def block_updates(device, dtype, quantization):
    """What one of Qwen-Image's blocks adds to each stream. The sums' own rounding would hide its error."""
    config = family_of(open_model("Qwen/Qwen-Image", dummy=True)).config
    context = replace(RuntimeContext(platform_of(device), dtype, "sdpa"), quantization=quantization)
    with torch.device("meta"):
        block = DualStreamBlock(config, context)
    load_dummy_block(block, context)
    for stream in (block.image, block.text):
        stream.mlp.up.bias[OUTLIER_CHANNELS] = OUTLIER_FACTOR  # outliers in the MLP's activations

    generator = torch.Generator().manual_seed(0)

    def randn(*shape):
        return torch.randn(shape, generator=generator).bfloat16().to(device, dtype)

    # Small hidden states round finely, and the norms bring them back to size.
    streams = [GatedResidual(randn(rows, config.hidden_size) / 64) for rows in STREAM_ROWS]
    modulation = BlockModulation(*randn(6, config.hidden_size) / 4)
    for scale in (modulation.attention_scale, modulation.mlp_scale):
        scale[OUTLIER_CHANNELS] = OUTLIER_FACTOR  # outliers in the inputs of attention and of the MLP
    angles = [[torch.zeros(rows, config.attention_head_dim // 2, device=device)] for rows in STREAM_ROWS]
    packing = pack(angles, buckets=[1, 1], context=context)

    outputs = block(*streams, modulation, modulation, packing)
    return [after.summed().float() - before.x for before, after in zip(streams, outputs, strict=True)]


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.long), pytest.param("cuda:0", marks=pytest.mark.gpu)]
)
def test_a_block_at_real_width(device, monkeypatch):
    monkeypatch.setattr(Cpu, "has_fp8", True)  # so that FP8 rounds its rows too, as it does on a GPU
    device = torch.device(device)
    exact = block_updates(device, torch.float32, None)
    int8 = block_updates(device, torch.bfloat16, "int8")
    fp8 = block_updates(device, torch.bfloat16, "fp8-all")
    for exact_update, int8_update, fp8_update in zip(exact, int8, fp8, strict=True):
        int8_error = relative_error(int8_update, exact_update)
        fp8_error = relative_error(fp8_update, exact_update)
        print(f"relative error {int8_error:.4f} in INT8, and {fp8_error:.4f} in FP8")
        assert int8_error <= fp8_error / 2
        assert fp8_error < 0.2
