import copy

import pytest
import torch
from diffusers import QwenImagePipeline, QwenImageTransformer2DModel
from diffusers.hooks import FirstBlockCacheConfig
from torch._dynamo.testing import CompileCounter

from omni_kernels import patch_diffusers, quantize_module, unpatch_diffusers
from omni_rt.cli.selftest import relative_error
from pictures import assert_same_image
from tiny_checkpoint import enliven

SIZES = {"num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6)}


def tiny_transformer(**options):
    torch.manual_seed(0)
    return enliven(QwenImageTransformer2DModel(num_layers=2, joint_attention_dim=8, **SIZES, **options))


@torch.no_grad()
def predict(model, mask=((1, 1, 1),), grids=((1, 3, 2),), masked=True, num_timesteps=None):
    generator = torch.Generator().manual_seed(0)

    def randn(*shape):
        return torch.randn(shape, generator=generator).to(model.device, model.dtype)

    mask = torch.tensor(mask, device=model.device)
    batch_size, text_len = mask.shape
    num_patches = sum(height * width for _, height, width in grids)
    return model(
        hidden_states=randn(batch_size, num_patches, 64),
        encoder_hidden_states=randn(batch_size, text_len, 8),
        encoder_hidden_states_mask=mask if masked else None,
        timestep=randn(num_timesteps or batch_size).sigmoid(),
        img_shapes=[list(grids)] * batch_size,
    ).sample


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_one_call_patches_a_pipeline_and_one_undoes_it(tiny):
    pipeline = QwenImagePipeline.from_pretrained(tiny)

    def generate(**options):
        return pipeline(
            ["a ring", "a longer one"],
            negative_prompt=[" ", "no"],
            height=48,
            width=80,
            num_inference_steps=3,
            generator=torch.manual_seed(1),
            **options,
        ).images

    stock_images = generate()
    latents = generate(output_type="latent")
    patch_diffusers(pipeline)
    for got, expected in zip(generate(), stock_images, strict=True):
        assert_same_image(got, expected)
    assert not torch.equal(generate(output_type="latent"), latents)
    unpatch_diffusers(pipeline)
    assert torch.equal(generate(output_type="latent"), latents)


@pytest.mark.parametrize("edits", [False, True])
def test_masks_batches_and_input_images(triton_device, edits):
    stock = tiny_transformer(zero_cond_t=edits).to(triton_device)
    patched = copy.deepcopy(stock)
    patch_diffusers(patched)
    grids = [(1, 3, 2), (1, 2, 2)] if edits else [(1, 3, 2)]
    for case in [
        {"masked": False},
        {"mask": [(1, 0, 1, 1), (1, 1, 0, 0)]},
        {"mask": [(0, 0, 0, 1), (1,) * 4], "num_timesteps": 1},
    ]:
        assert_same(predict(patched, grids=grids, **case), predict(stock, grids=grids, **case))


@pytest.mark.parametrize(
    "layer",
    ["img_mlp", "img_mlp.net.0", "txt_mlp.net.0.proj", "attn.to_v", "img_mod", "txt_mod.0", "img_mod.1"],
)
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_layer_with_an_adapter_is_still_called(layer, quantization):
    model = tiny_transformer()
    if quantization:
        quantize_module(model, quantization)
    before = predict(model)
    model.transformer_blocks[0].get_submodule(layer).register_forward_hook(lambda _, x, out: 2 * out)
    expected = predict(model)
    patch_diffusers(model)
    assert_same(predict(model), expected)
    assert not torch.allclose(before, expected, atol=0.01)


def test_float16_overflow_saturates_as_it_does_unpatched():
    model = tiny_transformer().half()
    model.transformer_blocks[0].txt_mlp.net[2].bias.data[0] = 65000
    model.transformer_blocks[0].txt_mod[1].bias.data[5 * 32] = (
        30  # This is the first channel of the MLP's gate.
    )
    expected = predict(model)
    patch_diffusers(model)
    torch.testing.assert_close(predict(model), expected, rtol=0.02, atol=0.02)


def test_patched_blocks_compile_whole():
    model = tiny_transformer()
    expected = predict(model, [(1, 0, 1)])
    patch_diffusers(model)
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    assert_same(predict(model, [(1, 0, 1)]), expected)


@pytest.mark.long
def test_new_lengths_compile_the_blocks_only_once_more():
    model = tiny_transformer()
    patch_diffusers(model)
    counter = CompileCounter()
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend=counter)
    for length in range(4, 8):
        predict(model, mask=[(1,) * length], grids=[(1, 3, length)])
    assert counter.frame_count == 2


def test_a_float32_model_runs_under_autocast():
    model = tiny_transformer()
    with torch.autocast("cpu", torch.bfloat16):
        expected = predict(model)
        patch_diffusers(model)
        assert relative_error(predict(model), expected) < 0.02


@pytest.mark.parametrize(
    ("name", "norm"), [("img_norm2", torch.nn.RMSNorm), ("attn.norm_q", torch.nn.LayerNorm)]
)
def test_a_norm_of_another_kind_is_refused(name, norm):
    model = tiny_transformer()
    model.transformer_blocks[1].set_submodule(name, norm(16))
    with pytest.raises(ValueError, match=f"would bypass a {norm.__name__}"):
        patch_diffusers(model)


def test_what_it_would_bypass_is_refused():
    with pytest.raises(ValueError, match=r"expected a Qwen-Image or FLUX\.1 pipeline .*, not Linear"):
        patch_diffusers(torch.nn.Linear(1, 1))
    cached = tiny_transformer()
    cached.enable_cache(FirstBlockCacheConfig())
    with pytest.raises(ValueError, match="patch before that"):
        patch_diffusers(cached)
    cached.disable_cache()
    patch_diffusers(cached)
    cached.transformer_blocks[0].attn.register_forward_pre_hook(lambda *_: None)
    with pytest.raises(ValueError, match="would bypass a hook"):
        predict(cached)
    custom = tiny_transformer()
    custom.transformer_blocks[1].attn.processor = object()
    with pytest.raises(ValueError, match="own attention processor"):
        patch_diffusers(custom)
    assert "forward" not in vars(custom.transformer_blocks[0])
