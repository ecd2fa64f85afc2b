"""Blocks whose matmuls take over their neighbours' work give what separate kernels give."""

from dataclasses import replace
from importlib import import_module

import pytest
import torch

from internals import record_calls
from linear_layers import load_dummy_block
from omni_models.layers.dit_block import BlockModulation, DiTBlock
from omni_models.layers.heads import Heads
from omni_models.layers.mlp import MLP
from omni_models.layers.norm import QKNorm
from omni_models.layers.residual import GatedResidual
from omni_models.llm.config import LanguageConfig
from omni_models.llm.model import DecoderLayer
from omni_models.quantization.fp8 import Fp8Method
from omni_models.quantization.row_scaled import RowScaledMethod
from omni_models.runtime.context import RuntimeContext
from omni_platforms import platform_of
from omni_rt.cli.selftest import relative_error

HIDDEN_SIZE = 64
NUM_ROWS = 20
LANGUAGE_CONFIG = LanguageConfig(
    vocab_size=1,
    lm_head_size=1,
    num_hidden_layers=1,
    hidden_size=HIDDEN_SIZE,
    intermediate_size=2 * HIDDEN_SIZE,
    num_attention_heads=1,
    num_key_value_heads=1,
    head_dim=HIDDEN_SIZE,
    rotary_dim=HIDDEN_SIZE,
    rms_norm_eps=1e-6,
)


def context_for(device, quantization):
    return replace(RuntimeContext(platform_of(device), torch.bfloat16, "sdpa"), quantization=quantization)


def dummy_block(device, quantization, activation):
    context = context_for(device, quantization)
    group = context.groups.tp
    with torch.device("meta"):
        mlp = MLP(HIDDEN_SIZE, 2 * HIDDEN_SIZE, activation, group=group)
        block = DiTBlock(Heads(1, 1, HIDDEN_SIZE), QKNorm("rms", HIDDEN_SIZE), mlp, group=group)
    load_dummy_block(block, context, activation)
    return block


@pytest.mark.parametrize(("quantization", "num_quantizing"), [("fp8", 2), ("int8", 0)])
@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
@torch.no_grad()
def test_two_blocks(fp8_device, monkeypatch, activation, quantization, num_quantizing):
    monkeypatch.setattr("omni_models.quantization.fp8.MIN_ROWS_TO_QUANTIZE_IN_EPILOGUE", NUM_ROWS)
    monkeypatch.setattr(import_module("omni_kernels.gated_residual_linear"), "MIN_BUSY_SHARE", 0)
    block = dummy_block(fp8_device, quantization, activation)
    torch.manual_seed(0)
    x, attended = torch.randn(2, NUM_ROWS, HIDDEN_SIZE, device=fp8_device).bfloat16()
    x /= 16  # so that rounding the sums does not hide the updates
    modulation = BlockModulation(*torch.randn(6, 2, HIDDEN_SIZE, device=fp8_device).bfloat16())
    modulation_index = torch.arange(NUM_ROWS, device=fp8_device) % 2
    original_x = x.clone()

    def updates():
        hidden = GatedResidual(x, modulation_index=modulation_index)
        for _ in range(2):
            hidden, _ = block.before_attention(hidden, modulation)
            hidden = block.after_attention(hidden, attended, modulation)
        return hidden.summed().float() - original_x

    additions = record_calls(monkeypatch, RowScaledMethod, "add_to_residual", lambda call: None)
    quantizings = record_calls(monkeypatch, Fp8Method, "apply_and_quantize", lambda call: None)
    fused = updates()
    assert torch.equal(x, original_x)
    assert len(additions) == 3  # The first would have changed the caller's tensor.
    assert len(quantizings) == (num_quantizing if platform_of(fp8_device).fp8_tiles() else 0)

    monkeypatch.setattr(RowScaledMethod, "has_residual_epilogue", lambda *_: False)
    monkeypatch.setattr(Fp8Method, "has_quantizing_epilogue", lambda *_: False)
    assert relative_error(fused, updates()) < 0.05  # Two different roundings to FP8 lie 0.04 apart.


@pytest.mark.parametrize("quantization", ["fp8", "int8"])
@pytest.mark.parametrize(
    ("num_rows", "post_norms", "num_additions"), [(NUM_ROWS, False, 1), (NUM_ROWS, True, 0), (1, False, 0)]
)
@torch.no_grad()
def test_a_decoder_layer(fp8_device, monkeypatch, quantization, num_rows, post_norms, num_additions):
    monkeypatch.setattr(import_module("omni_kernels.gated_residual_linear"), "MIN_BUSY_SHARE", 0)
    context = context_for(fp8_device, quantization)
    with torch.device("meta"):
        layer = DecoderLayer(replace(LANGUAGE_CONFIG, post_norms=post_norms), context.groups.tp)
    load_dummy_block(layer, context, "swiglu")
    torch.manual_seed(0)
    x, attended = torch.randn(2, num_rows, HIDDEN_SIZE, device=fp8_device).bfloat16()
    original_x = x.clone()

    def summed():
        hidden = layer.feed_forward(layer.after_attention(x, attended))
        return hidden.rms_norm(layer.attention_norm)[0]

    additions = record_calls(monkeypatch, RowScaledMethod, "add_to_residual", lambda call: None)
    fused = summed()
    assert torch.equal(x, original_x)
    assert len(additions) == num_additions

    monkeypatch.setattr(RowScaledMethod, "has_residual_epilogue", lambda *_: False)
    assert relative_error(fused, summed()) < torch.finfo(torch.bfloat16).eps
