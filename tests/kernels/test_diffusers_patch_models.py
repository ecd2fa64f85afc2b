"""`patch_diffusers` on Qwen-Image 2.1 and FLUX.1, against the same models unpatched."""

import copy
from importlib import import_module
from unittest import mock

import pytest
import torch
from diffusers import FluxTransformer2DModel, QwenImage21Pipeline, QwenImage21Transformer2DModel
from diffusers.hooks import FirstBlockCacheConfig, PyramidAttentionBroadcastConfig, TaylorSeerCacheConfig
from diffusers.models.attention import FeedForward
from diffusers.models.normalization import AdaLayerNormZero, AdaLayerNormZeroSingle
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from diffusers.models.transformers.transformer_qwenimage21 import (
    QwenImage21FlexAttnProcessor,
    QwenImage21KVCache,
)
from torch import nn
from torch._dynamo.testing import CompileCounter

from marks import GPU
from omni_bench.families.qwen_image_21 import byte_processor
from omni_kernels import patch_diffusers, quantize_module, unpatch_diffusers
from omni_platforms.cpu import Cpu
from omni_rt.cli.selftest import relative_error
from pictures import assert_same_image, scene
from tiny_checkpoint import enliven

SIZES = {"in_channels": 8, "num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6)}


def qwen21(**options):
    torch.manual_seed(0)
    return enliven(QwenImage21Transformer2DModel(num_layers=2, context_in_dim=8, **SIZES, **options))


def flux(num_layers=2, **sizes):
    torch.manual_seed(0)
    sizes = SIZES | {"joint_attention_dim": 8, "pooled_projection_dim": 8} | sizes
    return enliven(FluxTransformer2DModel(num_layers=num_layers, num_single_layers=2, **sizes))


def randn_for(model):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(model.device, model.dtype)


@torch.no_grad()
def predict_qwen21(model, mask=None, use_cache=True, num_timesteps=2):
    """Two steps of an edit: two tokens of text, a source image, two more tokens, and the target."""
    randn = randn_for(model)
    is_image = torch.tensor([[0, 0, 1, 0, 0, 1, 1]] * 2, dtype=torch.bool, device=model.device)
    conditions = {
        "encoder_hidden_states": randn(2, 5, 8),
        "encoder_hidden_states_mask": mask and torch.tensor(mask, device=model.device),
        "img_shapes": [[(1, 2, 2), (1, 2, 4)]] * 2,
        "img_mask": is_image,
        "kv_cache": QwenImage21KVCache(2) if use_cache else None,
    }
    return [
        model(randn(2, 12, 8), timestep=randn(num_timesteps).sigmoid(), kv_cache_mode=mode, **conditions)[0]
        for mode in (["extract", "cached"] if use_cache else [None])
    ]


@torch.no_grad()
def predict_flux(model, batch_size=2, num_timesteps=None, image_len=18, text_len=3, **options):
    randn = randn_for(model)
    num_timesteps = num_timesteps or batch_size
    return model(
        hidden_states=randn(batch_size, image_len, 8),
        encoder_hidden_states=randn(batch_size, text_len, 8),
        pooled_projections=randn(num_timesteps, 8),
        timestep=randn(num_timesteps).sigmoid(),
        img_ids=3 * randn(image_len, 3),
        txt_ids=randn(text_len, 3),
        **options,
    ).sample


def patched(model):
    model = copy.deepcopy(model)
    patch_diffusers(model)
    return model


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize(
    ("config", "case"),
    [
        ({}, {}),
        ({}, {"mask": [(1, 1, 1, 1, 0), (1, 0, 1, 0, 0)]}),
        ({}, {"use_cache": False, "num_timesteps": 1}),
        ({"causal_condition": False}, {"use_cache": False}),
    ],
)
def test_qwen21_with_masks_sources_and_its_cache(device, config, case):
    stock = qwen21(**config).to(device)
    got, expected = predict_qwen21(patched(stock), **case), predict_qwen21(stock, **case)
    assert_same(got, expected)
    assert not torch.equal(got[-1], expected[-1])


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_flux(device):
    stock = flux().to(device)
    model = patched(stock)
    residuals = list(randn_for(model)(2, 2, 18, 32))
    for case in [
        {"batch_size": 1},
        {"batch_size": 2},
        {"batch_size": 2, "num_timesteps": 1},
        {"controlnet_block_samples": residuals, "controlnet_single_block_samples": residuals},
    ]:
        with (
            mock.patch.object(AdaLayerNormZero, "forward", side_effect=AssertionError),
            mock.patch.object(AdaLayerNormZeroSingle, "forward", side_effect=AssertionError),
        ):
            got = predict_flux(model, **case)
        assert_same(got, predict_flux(stock, **case))
    unpatch_diffusers(model)
    assert not any("forward" in vars(module) for module in model.modules())


class Adapted(nn.Module):
    """It takes a module's place and changes its output, as PEFT's layers do."""

    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer

    def forward(self, x):
        return self.base_layer(x).flip(-1)


def flip_output(module, inputs, out):
    return tuple(x.flip(-1) for x in out) if isinstance(out, tuple) else out.flip(-1)


def hook(model, name):
    model.get_submodule(name).register_forward_hook(flip_output)


def adapt(model, name):
    model.set_submodule(name, Adapted(model.get_submodule(name)))


DOUBLE = "transformer_blocks.0."
SINGLE = "single_transformer_blocks.0."
LINEAR_LAYERS = [
    *(DOUBLE + name for name in ["norm1.linear", "attn.add_k_proj", "ff.net.0.proj", "ff.net.2"]),
    *(SINGLE + name for name in ["norm.linear", "attn.to_v", "proj_mlp", "proj_out"]),
]
OTHER_CHILDREN = [
    *(DOUBLE + name for name in ["attn", "norm1", "norm1.silu", "norm1_context.norm", "norm2", "ff.net.0"]),
    *(SINGLE + name for name in ["attn", "norm", "norm.norm", "act_mlp"]),
]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        *((hook, name) for name in LINEAR_LAYERS + OTHER_CHILDREN),
        *((adapt, name) for name in [*LINEAR_LAYERS, DOUBLE + "ff_context", SINGLE + "act_mlp"]),
    ],
)
def test_a_changed_child_of_a_quantized_flux_block_is_still_called(change, name):
    stock = quantize_module(flux(), "fp8")
    model = patched(stock)
    unchanged = predict_flux(stock)
    change(stock, name)
    change(model, name)
    expected = predict_flux(stock)
    with mock.patch.object(FluxAttnProcessor, "__call__", side_effect=AssertionError):
        assert_same(predict_flux(model), expected)
    assert not torch.allclose(unchanged, expected, atol=0.01)


@pytest.mark.parametrize("activation", ["gelu", "geglu"])
def test_a_swapped_activation_of_flux_is_still_called(activation):
    stock = flux()
    stock.set_submodule(DOUBLE + "ff", enliven(FeedForward(32, activation_fn=activation)))
    stock.set_submodule(SINGLE + "act_mlp", nn.GELU())
    torch.testing.assert_close(predict_flux(patched(stock)), predict_flux(stock))


@pytest.mark.parametrize("name", [DOUBLE, SINGLE])
@torch.no_grad()
def test_a_block_sees_inputs_that_were_refilled_in_place(name):
    stock = flux()
    block = patched(stock).get_submodule(name.rstrip("."))
    randn = randn_for(stock)
    temb = randn(2, 32)
    inputs = (randn(2, 18, 32), randn(2, 3, 32), temb, stock.pos_embed(randn(21, 3)))
    block(*inputs)
    temb.copy_(randn(2, 32))
    assert_same(block(*inputs), stock.get_submodule(name.rstrip("."))(*inputs))


@pytest.mark.parametrize(
    "config",
    [
        FirstBlockCacheConfig(threshold=1e9),
        TaylorSeerCacheConfig(disable_cache_before_step=1, taylor_factors_dtype=torch.float32),
        PyramidAttentionBroadcastConfig(spatial_attention_block_skip_range=2),
    ],
    ids=lambda config: type(config).__name__,
)
def test_a_cache_on_fluxs_blocks_or_their_attention_works_after_patching(config):
    def second_step(model):
        model.enable_cache(config)
        with model.cache_context("cond", timestep=500):
            predict_flux(model, num_timesteps=1)
            out = predict_flux(model)
        model.disable_cache()
        return out

    stock = flux()
    model = patched(stock)
    exact = predict_flux(stock)
    expected = second_step(stock)
    assert_same(second_step(model), expected)
    assert not torch.allclose(exact, expected, atol=0.01)
    with mock.patch.object(nn.LayerNorm, "forward", autospec=True, side_effect=nn.LayerNorm.forward) as norm:
        assert_same(predict_flux(model), exact)
    assert norm.call_count == 1  # The blocks are fused again, which leaves the output's norm.


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_flux_can_be_offloaded_by_block_after_patching(device):
    stock = quantize_module(flux(), "int8", skip="*embed*")
    model = patched(stock)
    model.enable_group_offload(torch.device(device), offload_type="block_level", num_blocks_per_group=1)
    assert_same(predict_flux(model), predict_flux(stock.to(device)))


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_flux_under_autocast_attends_in_its_dtype(device, monkeypatch):
    flux_patch = import_module("omni_kernels.diffusers_patch.flux")
    attention = mock.Mock(wraps=flux_patch.attention)
    monkeypatch.setattr(flux_patch, "attention", attention)
    stock = flux().to(device)
    with torch.autocast(device, torch.bfloat16):
        assert relative_error(predict_flux(patched(stock)), predict_flux(stock)) < 0.02
    assert {call.args[0].dtype for call in attention.call_args_list} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("layer", "modulation", "gate_index"),
    [(DOUBLE + "ff_context.net.2", DOUBLE + "norm1_context", 5), (SINGLE + "proj_out", SINGLE + "norm", 2)],
)
def test_fluxs_float16_overflow_saturates_as_it_does_unpatched(layer, modulation, gate_index):
    stock = flux().half()
    stock.get_submodule(layer).bias.data[0] = 65000
    stock.get_submodule(modulation).linear.bias.data[gate_index * 32] = 30
    torch.testing.assert_close(predict_flux(patched(stock)), predict_flux(stock), rtol=0.02, atol=0.02)


@pytest.fixture
def _has_fp8(monkeypatch):
    monkeypatch.setattr(Cpu, "has_fp8", True)


def count_quantizations(model):
    """Count the times that rows are quantized in one call on a CPU."""
    quantize = import_module("omni_kernels.quantize")
    with mock.patch.object(quantize, "_row_scales", wraps=quantize._row_scales) as row_scales:
        predict_flux(model, text_len=9)
    return row_scales.call_count


@pytest.mark.usefixtures("_has_fp8")
@pytest.mark.parametrize(("quantization", "other"), [("fp8", "int8"), ("int8", "fp8")])
def test_layers_that_read_the_same_rows_quantize_them_once(quantization, other):
    def quantized(*others):
        model = flux(num_layers=1).bfloat16()
        for name in others:
            quantize_module(model.get_submodule(name), other)
        return quantize_module(model, quantization, skip=["*embed*", "*norm*", "proj_out"])

    # A double-stream block has two streams, and here there are two single-stream blocks.
    assert count_quantizations(quantized()) == 2 * 6 + 2 * 5
    shared = 2 * 4 + 2 * 2
    assert count_quantizations(patched(quantized())) == shared

    hooked = patched(quantized())
    hook(hooked, SINGLE + "attn.to_k")
    assert count_quantizations(hooked) == shared + 1

    mixed = quantized(SINGLE + "attn.to_q", SINGLE + "attn.to_v")
    assert count_quantizations(patched(mixed)) == shared + 1
    assert relative_error(predict_flux(patched(mixed)), predict_flux(mixed)) < 0.1


def assert_as_accurate_as_unpatched(exact, quantization, prepare=lambda model: None, **case):
    """8-bit rows magnify any change of rounding, so both models are compared with the unquantized one."""
    stock = quantize_module(copy.deepcopy(exact), quantization, skip=["*embed*", "norm_out", "proj_out"])
    model = patched(stock)
    prepare(model)
    expected = predict_flux(exact, **case)
    stock_error = relative_error(predict_flux(stock, **case), expected)
    assert relative_error(predict_flux(model, **case), expected) < 1.3 * stock_error < 0.2


def compile_blocks(model):
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, dynamic=False)


@pytest.mark.long
@pytest.mark.parametrize("quantization", ["fp8", "int8"])
def test_fluxs_shared_rows_on_the_triton_kernels(fp8_device, quantization):
    assert_as_accurate_as_unpatched(flux(num_layers=1).to(fp8_device, torch.bfloat16), quantization)


@pytest.mark.long
@pytest.mark.usefixtures("_has_fp8")
@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("quantization", ["fp8", "int8"])
def test_flux_with_enough_rows_for_the_large_matmuls_eager_and_compiled(device, quantization):
    exact = flux(attention_head_dim=128, axes_dims_rope=(16, 56, 56)).to(device, torch.bfloat16)
    lengths = {"image_len": 320, "text_len": 272}
    assert_as_accurate_as_unpatched(exact, quantization, batch_size=2, **lengths)
    assert_as_accurate_as_unpatched(exact, quantization, batch_size=1, **lengths)
    assert_as_accurate_as_unpatched(exact, quantization, compile_blocks, batch_size=1, **lengths)


MODELS = {
    "qwen21": (qwen21, lambda model: predict_qwen21(model, mask=[(1, 1, 1, 1, 0)] * 2)[-1]),
    "flux": (flux, predict_flux),
}


@pytest.mark.long
@pytest.mark.parametrize(("build", "predict"), MODELS.values(), ids=MODELS)
def test_quantized_on_the_triton_kernels(triton_device, build, predict):
    stock = quantize_module(build(), "int8").to(triton_device, torch.float16)
    assert relative_error(predict(patched(stock)), predict(stock)) < 0.01


@pytest.mark.long
@pytest.mark.parametrize(("build", "predict"), MODELS.values(), ids=MODELS)
def test_quantized_and_patched_blocks_compile_whole(build, predict):
    stock = quantize_module(build(), "fp8")
    model = patched(stock)
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    assert_same(predict(model), predict(stock))


@pytest.mark.parametrize("quantization", [None, pytest.param("fp8", marks=pytest.mark.long)])
def test_patched_blocks_of_a_kind_share_one_graph(quantization):
    """With a graph for each, a real model would pass torch's limit of eight."""
    stock = flux(num_layers=9)
    if quantization:
        quantize_module(stock, quantization)
    model = patched(stock)
    counter = CompileCounter()
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, dynamic=False, backend=counter)
    assert_same(predict_flux(model), predict_flux(stock))
    assert counter.frame_count <= 3  # The first single block's input has other strides than the rest.


@pytest.mark.long
def test_flux_blocks_with_a_hook_or_an_adapter_compile_whole():
    stock = quantize_module(flux(num_layers=1), "fp8")
    model = patched(stock)
    for each in (stock, model):
        hook(each, DOUBLE + "attn")
        adapt(each, SINGLE + "attn.to_q")
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    assert_same(predict_flux(model), predict_flux(stock))


@pytest.mark.long
def test_a_qwen21_pipeline_edits_as_it_did(tiny_qwen21):
    pipeline = QwenImage21Pipeline.from_pretrained(tiny_qwen21, processor=byte_processor(min_pixels=32**2))
    options = {"image": scene(64, 64), "height": 64, "width": 96, "output_resolution": 64}

    def edit():
        return pipeline(prompt="green", num_inference_steps=3, generator=torch.manual_seed(1), **options)[0]

    (expected,) = edit()
    patch_diffusers(pipeline)
    assert_same_image(edit()[0], expected)


def test_what_it_would_bypass_is_refused():
    with_flex = qwen21()
    with_flex.set_attn_processor(QwenImage21FlexAttnProcessor())
    with pytest.raises(ValueError, match="own attention processor"):
        patch_diffusers(with_flex)
    model = patched(flux())
    with pytest.raises(ValueError, match="takes no attention_kwargs"):
        predict_flux(model, joint_attention_kwargs={"attention_mask": torch.ones(2, 21)})
    for name in (SINGLE + "attn.norm_k", DOUBLE + "attn.to_out.1"):
        handle = model.get_submodule(name).register_forward_hook(flip_output)
        with pytest.raises(ValueError, match="would bypass a hook"):
            predict_flux(model)
        handle.remove()
    model.fuse_qkv_projections()
    with pytest.raises(ValueError, match="fused projections"):
        predict_flux(model)
