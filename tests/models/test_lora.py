"""LoRA adapters: every file format, mixing, caching and refusals."""

import os
import re
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import omni_rt
from internals import disable_graph_capture, runner_of
from linear_layers import linear_layer
from lora_files import FORMATS, random_lora, write_denoiser, write_lora
from omni_bench.peers.diffusers import level_differences
from omni_models.checkpoint.single_file import SingleFile
from omni_models.layers.linear import LoRAWeights
from omni_models.lora.adapters import Adapter
from omni_models.lora.files import read_lora
from omni_models.quantization.fp8 import Fp8Method
from omni_platforms import platform_of
from pictures import Reference, assert_same_image
from tiny_checkpoint import SMALL

REQUEST = SMALL | {"prompt": "a red circle"}


def generate_merged(folder, request, scaled_loras):
    """diffusers' image, with each `(lora, scale)` merged into the weights."""
    reference = Reference(folder)
    for lora, scale in scaled_loras:
        for name, (down, up) in lora.items():
            layer = reference.pipeline.transformer.get_submodule(name)
            layer.weight.data += scale * up @ down
    return reference.generate(request)


def test_every_format_gives_the_image_of_merged_weights(tiny, engine, tmp_path):
    lora = random_lora(tiny)
    base = engine.generate(**REQUEST)
    expected = generate_merged(tiny, base.request, [(lora, 1)])
    assert level_differences(expected, base.images[0]).mean() > 5

    for format_name in FORMATS:
        path = write_lora(tmp_path / format_name, lora, format_name)
        assert_same_image(engine.generate(**REQUEST, lora=path).images[0], expected)
    assert engine.generate(**REQUEST).images == base.images


@pytest.mark.parametrize(
    ("dtype", "scale_name", "is_unscaled"),
    [
        (torch.float8_e4m3fn, None, True),
        (torch.float8_e5m2, None, True),
        (torch.float8_e4m3fn, "weight_scale", False),
        (torch.float8_e4m3fn, "scale_weight", False),
        (torch.bfloat16, None, False),
    ],
)
def test_unscaled_fp8_is_recognised(tiny, tmp_path, dtype, scale_name, is_unscaled):
    path = write_denoiser(tmp_path / "file", tiny, dtype, scale_name)
    assert SingleFile(path, "transformer").has_unscaled_fp8 == is_unscaled


def test_a_lora_on_unscaled_fp8_gets_a_warning(tiny, tmp_path):
    file = write_denoiser(tmp_path / "plain.safetensors", tiny, torch.float8_e4m3fn)
    lora = write_lora(tmp_path / "lora", random_lora(tiny))
    with omni_rt.Engine(tiny, device="cpu", transformer=file) as engine:
        with warnings.catch_warnings(action="error"):
            engine.generate(**REQUEST)
        with pytest.warns(UserWarning, match=r"^plain\.safetensors holds FP8 weights without scales.* grid"):
            engine.generate(**REQUEST, lora=lora)


def test_several_add_each_with_its_scale_on_two_ranks_too(tiny, engine, tmp_path):
    first = random_lora(tiny)
    second = random_lora(tiny, seed=1, pattern=r"to_k|net\.2|img_mod")
    first_path = write_lora(tmp_path / "a b.safetensors", first)
    second_path = write_lora(tmp_path / "c", second, "kohya")

    result = engine.generate(**REQUEST, lora=[(first_path, 0.5), f"{second_path}:-20e-1"])
    assert result.request["lora"] == [(str(first_path), 0.5), (str(second_path), -2)]
    expected = generate_merged(tiny, result.request, [(first, 0.5), (second, -2)])
    assert_same_image(result.images[0], expected)

    with_step_cache = result.request | {"cache_threshold": 1.0, "num_inference_steps": 8}
    with omni_rt.Engine(tiny, device="cpu", tensor_parallel_size=2) as two_ranks:
        jobs = [two_ranks.submit(**with_step_cache), two_ranks.submit(**REQUEST)]
        results = [job.result() for job in jobs]
    for got in results:
        on_one_rank = engine.generate(**got.request)
        assert_same_image(got.images[0], on_one_rank.images[0])
        assert got.skipped_steps == on_one_rank.skipped_steps
    assert results[0].skipped_steps > 0


def test_an_overtaking_request_keeps_to_its_own_adapter(tiny, engine, tmp_path):
    first_lora = write_lora(tmp_path / "a", random_lora(tiny))
    second_lora = write_lora(tmp_path / "b", random_lora(tiny, seed=1))
    long_request = REQUEST | {"num_inference_steps": 12, "lora": first_lora}
    short_requests = [REQUEST, REQUEST | {"lora": second_lora}]
    short_jobs = []

    def submit_short_requests(progress):
        if progress.stage == "denoise" and progress.step == 2:
            short_jobs.extend(engine.submit(**request) for request in short_requests)

    long_result = engine.generate(**long_request, on_progress=submit_short_requests)

    assert all(job.done() for job in short_jobs)
    short_results = [job.result() for job in short_jobs]
    for result in [long_result, *short_results]:
        assert result.images == engine.generate(**result.request).images


def test_a_rewritten_file_is_read_again_and_a_lost_one_fails_only_its_request(tiny, engine, tmp_path):
    path = write_lora(tmp_path / "a", random_lora(tiny))
    first = engine.generate(**REQUEST, lora=path).images
    before = path.stat()
    write_lora(path, random_lora(tiny, seed=1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as a copy that keeps the times would
    assert engine.generate(**REQUEST, lora=path).images != first

    jobs = []

    def submit_and_delete(progress):
        if progress.stage == "encode":
            jobs.append(engine.submit(**REQUEST, lora=path))
            path.unlink()

    engine.generate(**REQUEST, on_progress=submit_and_delete)
    with pytest.raises(omni_rt.EngineError, match="a lora file changed"):
        jobs[0].result()


def test_a_header_is_read_again_only_when_its_file_changes(tiny, engine, tmp_path):
    path = write_lora(tmp_path / "a", random_lora(tiny))
    engine.generate(**REQUEST, lora=path)
    with mock.patch("omni_models.lora.adapters.read_lora", wraps=read_lora) as reading:
        engine.generate(**REQUEST, lora=path)
    assert not reading.called
    save_file({"unknown.lora_A.weight": torch.ones(1, 1)}, path)
    with pytest.raises(omni_rt.RequestError, match="matches no linear layer"):
        engine.submit(**REQUEST, lora=path)


@pytest.mark.parametrize("has_fp8", [False, True])
def test_half_a_percent_survives_fp8_weights(triton_device, monkeypatch, has_fp8):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    platform = platform_of(triton_device)
    monkeypatch.setattr(type(platform), "has_fp8", has_fp8)
    torch.manual_seed(0)
    with triton_device, torch.no_grad():
        weight = torch.randn(256, 256)
        layer = linear_layer(Fp8Method, weight, dtype=torch.bfloat16)
        down = torch.randn(8, 256)
        up = torch.randn(256, 8)
        x = torch.randn(512, 256).bfloat16()
        up *= 0.005 * weight.norm() / (up @ down).norm()
        with Adapter({layer: LoRAWeights(down.bfloat16(), up.bfloat16())}).applied():
            adapted = layer(x).float()
        change = (adapted - layer(x)).flatten()
        expected_change = (x.float() @ (up @ down).T).flatten()
    gain = change @ expected_change / (expected_change @ expected_change)
    assert 0.95 < gain < 1.05
    assert torch.cosine_similarity(change, expected_change, dim=0) > 0.9

    # The activation must come after the adapter's term. A strong adapter would show it if not.
    with torch.no_grad(), Adapter({layer: LoRAWeights(down.bfloat16(), 100 * up.bfloat16())}).applied():
        assert torch.equal(layer(x, "gelu"), F.gelu(layer(x), approximate="tanh"))


def test_pefts_other_ways_to_scale(tmp_path):
    lora = {name: (torch.ones(4, 3), torch.ones(2, 4)) for name in ("x.to_q", "x.to_k")}
    path = write_lora(tmp_path / "a", lora, "peft")
    (path / "adapter_config.json").write_text(
        '{"lora_alpha": 8, "alpha_pattern": {"to_k": 3}, "use_rslora": true}'
    )
    stored = read_lora(path, {"x.to_q.weight": (2, 3), "x.to_k.weight": (2, 3)})
    assert {name: layer.scaling for name, layer in stored} == {"x.to_q.weight": 4, "x.to_k.weight": 1.5}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            {"transformer_blocks.9.attn.to_q.lora_A.weight": (4, 64)},
            "blocks.9.attn.to_q.lora_A.weight matches no",
        ),
        ({"lora_te1_layer.lora_down.weight": (4, 64)}, "te1_layer.lora_down.weight is for the text encoder"),
        ({"text_encoder.layer.lora_A.weight": (4, 64)}, "is for the text encoder"),
        ({"text_encoders.qwen25_7b.transformer.model.norm.diff": (4,)}, "is for the text encoder"),
        ({"img_in.lora_A.weight_scale": ()}, "img_in.lora_A.weight_scale matches no"),
        ({"img_in.alpha": ()}, "img_in lacks one of its two"),
        ({"txt_norm.lora_A.weight": (4, 64)}, "txt_norm is a norm"),
        ({"img_in.lora_A.weight": (4, 64)}, "img_in lacks one of its two"),
        (
            {"img_in.lora_A.weight": (4, 63), "img_in.lora_B.weight": (64, 4)},
            "needs [64, rank] by [rank, 64]",
        ),
        ({"img_in.lora_A.weight": (4, 64), "img_in.lora_down.weight": (4, 64)}, "repeats another key"),
        ({"img_in.dora_scale": (64,)}, "is DoRA"),
        ({"img_in.lokr_w1": (4, 4)}, "needs either lokr_w2, or lokr_w2_a and lokr_w2_b"),
        ({"img_in.lokr_w1": (4, 4), "img_in.lokr_w2": (16, 8)}, "product of [64, 32], and needs [64, 64]"),
        ({"img_in.lokr_w1_a": (4, 2), "img_in.lokr_w1_b": (3, 4)}, "makes no matrix"),
        ({"img_in.lokr_w1": (4,)}, "makes no matrix"),
        ({"img_in.lokr_w1": (4, 4), "img_in.lora_A.weight": (4, 64)}, "both a LoRA and a LoKr"),
        ({"img_in.lokr_t2": (4, 4, 1, 1)}, "is a convolution's LoKr"),
        ({"img_in.hada_w1_a": (4, 4)}, "is LoHa"),
        ({"img_in.diff_b": (4,)}, "img_in.bias is [4], and needs to be [64]"),
        ({"txt_norm.diff_b": (4,)}, "txt_norm.bias, which this model's denoiser does not have"),
        ({}, "holds no tensors"),
        (b"PK a pickle", "not safetensors"),
        (None, "is missing; name one on the hub as owner/repo/file"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_at_once(engine, tmp_path, content, message):
    if isinstance(content, dict):  # the tensors' shapes
        save_file({name: torch.ones(shape) for name, shape in content.items()}, tmp_path / "a")
    elif content is not None:
        (tmp_path / "a").write_bytes(content)
    with pytest.raises(omni_rt.RequestError, match=re.escape(message)):
        engine.submit("x", lora=tmp_path / "a")


@pytest.mark.parametrize(
    "lora", [3, [("a", "b")], [("a", float("nan"))], [("a", 1e6)], [("a", 1, 2)], "", ["a"] * 17, {"a": 1}]
)
def test_a_malformed_option_is_refused(engine, lora):
    with pytest.raises(omni_rt.RequestError, match=r"^lora[.:]"):
        engine.submit("x", lora=lora)


def test_other_families_refuse(glm_engine):
    with pytest.raises(omni_rt.RequestError, match="takes no lora"):
        glm_engine.submit("x", lora="a")


def test_a_peft_folder_follows_its_config_and_needs_one(tiny, engine, tmp_path):
    path = write_lora(tmp_path / "a", random_lora(tiny), "peft")
    config = path / "adapter_config.json"
    at_half_scale = engine.generate(**REQUEST, lora=(path, 0.5)).images[0]
    engine.generate(**REQUEST, lora=path)  # so that the old config is cached

    config.write_text('{"lora_alpha": 1}')
    assert engine.generate(**REQUEST, lora=path).images[0] == at_half_scale

    config.write_text(f'{{"lora_alpha": {10**400}}}')
    with pytest.raises(omni_rt.RequestError, match="too large"):
        engine.submit("x", lora=path)

    config.unlink()
    with pytest.raises(omni_rt.RequestError, match=r"adapter_config\.json"):
        engine.submit("x", lora=path)


@pytest.mark.parametrize(("limit_gib", "num_kept"), [(None, 3), (0.004, 1)])
def test_adapters_pile_up_only_where_memory_is_spare(tiny, tmp_path, limit_gib, num_kept):
    path = write_lora(tmp_path / "a", random_lora(tiny))
    with omni_rt.Engine(tiny, device="cpu", memory_limit_gib=limit_gib) as engine:
        for scale in (0.1, 0.2, 0.3):
            engine.generate(**REQUEST, lora=(path, scale))
        adapters = runner_of(engine)._pipeline.adapters
        assert adapters._cached_load.cache_info().currsize == num_kept


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "fp8-all"])
def test_graphs_keep_adapters_apart(tiny, tmp_path, quantization, monkeypatch):
    paths = [write_lora(tmp_path / str(seed), random_lora(tiny, seed)) for seed in range(2)]
    loras = [None, *paths] * 2

    def generate_all():
        with omni_rt.Engine(tiny, quantization=quantization) as engine:
            return [engine.generate(**REQUEST, lora=lora).images[0].tobytes() for lora in loras]

    replayed = generate_all()
    disable_graph_capture(monkeypatch)
    assert replayed == generate_all()
    assert replayed[:3] == replayed[3:]
    assert len(set(replayed)) == 3
