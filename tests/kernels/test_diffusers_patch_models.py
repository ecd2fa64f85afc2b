"""`patch_diffusers` on Qwen-Image 2.1 and FLUX.1, against the same models unpatched."""

import copy
from unittest import mock

import pytest
import torch
from diffusers import FluxTransformer2DModel, QwenImage21Pipeline, QwenImage21Transformer2DModel
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from diffusers.models.transformers.transformer_qwenimage21 import (
    QwenImage21FlexAttnProcessor,
    QwenImage21KVCache,
)
from torch._dynamo.testing import CompileCounter

from marks import GPU
from omni_bench.families.qwen_image_21 import byte_processor
from omni_kernels import patch_diffusers, quantize_module, unpatch_diffusers
from omni_rt.cli.selftest import relative_error
from pictures import assert_same_image, scene
from tiny_checkpoint import enliven

SIZES = {"in_channels": 8, "num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6)}


def qwen21(**options):
    torch.manual_seed(0)
    return enliven(QwenImage21Transformer2DModel(num_layers=2, context_in_dim=8, **SIZES, **options))


def flux(num_layers=2):
    torch.manual_seed(0)
    sizes = SIZES | {"joint_attention_dim": 8, "pooled_projection_dim": 8}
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
def predict_flux(model, batch_size=2, **options):
    randn = randn_for(model)
    return model(
        hidden_states=randn(batch_size, 18, 8),
        encoder_hidden_states=randn(batch_size, 3, 8),
        pooled_projections=randn(batch_size, 8),
        timestep=randn(batch_size).sigmoid(),
        img_ids=3 * randn(18, 3),
        txt_ids=randn(3, 3),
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
    for batch_size in (1, 2):
        with mock.patch.object(FluxAttnProcessor, "__call__", side_effect=AssertionError):
            got = predict_flux(model, batch_size)
        assert_same(got, predict_flux(stock, batch_size))
    unpatch_diffusers(model)
    assert not any("forward" in vars(module) for module in model.modules())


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


def test_patched_blocks_of_a_kind_share_one_graph():
    """With a graph for each, a real model would pass torch's limit of eight."""
    stock = flux(num_layers=9)
    model = patched(stock)
    counter = CompileCounter()
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, dynamic=False, backend=counter)
    assert_same(predict_flux(model), predict_flux(stock))
    assert counter.frame_count <= 3  # The first single block's input has other strides than the rest.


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
    model.fuse_qkv_projections()
    with pytest.raises(ValueError, match="fused projections"):
        predict_flux(model)
