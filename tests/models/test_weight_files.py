"""Single safetensors files in place of the denoiser, the text encoder and the VAE."""

import json
from pathlib import Path

import pytest
import torch
from diffusers import AutoencoderKLQwenImage
from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers
from safetensors.torch import save, save_file

import omni_rt
from lora_files import random_lora, write_lora
from marks import GPU
from omni_bench.peers.diffusers import level_differences
from omni_models.checkpoint.open_file import open_weight_file
from omni_models.families.qwen_image.other_names import vae_name
from omni_models.families.registry import open_model
from omni_models.runtime.context import RuntimeContext
from omni_models.runtime.loader import linear_layers, load
from omni_rt.engine.plan import Plan
from pictures import assert_same_image, scene
from stand_in_hub import Hub, files_of
from weight_files import (
    assert_draws_as_diffusers,
    assert_streaming_changes_no_bit,
    copy_with_weights,
    copy_without_weights,
    draw,
    marker,
    stored_weights,
    to_fp8_encoder_file,
    to_int8_file,
    wan_name,
)

LAYER = "transformer_blocks.0.attn.to_q"


def mixed_group_size(layer):
    """The second block's Q differs from its K and V, and a group of 64 is more than a rank's inputs."""
    if layer == "transformer_blocks.1.attn.to_q":
        return 4
    if "mlp" in layer:
        return 1 if "txt" in layer else 16
    return 64


def write_files(folder, to):
    """Return the options that name three files, and a plain checkpoint of what the files mean."""
    int8, widened_denoiser = to_int8_file(stored_weights(folder, "transformer"), mixed_group_size)
    fp8, widened_encoder = to_fp8_encoder_file(stored_weights(folder, "text_encoder"))
    vae = {wan_name(name, 1): weight for name, weight in stored_weights(folder, "vae").items()}
    files = {}
    for component, tensors in {"transformer": int8, "text_encoder": fp8, "vae": vae}.items():
        files[component] = str(to / f"{component}.safetensors")
        save_file(tensors, files[component])
    widened = copy_with_weights(
        folder, to / "widened", transformer=widened_denoiser, text_encoder=widened_encoder
    )
    return files, widened


@pytest.fixture(scope="module")
def written(tiny, tmp_path_factory):
    return write_files(tiny, tmp_path_factory.mktemp("files"))


def test_three_files_and_a_folder_without_weights_draw_as_diffusers(tiny, written, tmp_path):
    files, widened = written
    with omni_rt.Engine(copy_without_weights(tiny, tmp_path / "bare"), device="cpu", **files) as engine:
        assert_draws_as_diffusers(engine, widened)


@pytest.mark.parametrize(("component", "flag"), [("text_encoder", "--text-encoder"), ("vae", "--vae")])
def test_a_folder_without_weights_names_the_missing_option(tiny, written, tmp_path, component, flag):
    files, _ = written
    others = {name: path for name, path in files.items() if name != component}
    with pytest.raises(omni_rt.CheckpointError, match=rf"lacks weights.* as {component} \({flag}\)"):
        omni_rt.Engine(copy_without_weights(tiny, tmp_path / "bare"), device="cpu", **others)


@pytest.mark.long
def test_three_files_edit_as_diffusers(tiny_editors, tmp_path):
    files, widened = write_files(tiny_editors["2511"], tmp_path)
    with omni_rt.Engine(tiny_editors["2511"], device="cpu", **files) as engine:
        assert_draws_as_diffusers(engine, widened, image=scene(64, 96))


def loaded(model, context):
    _, components = model.build(context)
    load(model.checkpoint, components, context)
    return components


def test_8_bit_matrices_stay_as_they_are(tiny, written):
    files, _ = written
    encoder, denoiser, _ = loaded(open_model(str(tiny), files=files), RuntimeContext.for_cpu())
    assert {layer.weight.dtype for layer in linear_layers([encoder])} == {torch.float8_e4m3fn}
    blocks = denoiser.module.blocks
    assert blocks[0].image.qkv.weight.dtype == blocks[0].text.mlp.up.weight.dtype == torch.int8
    assert denoiser.module.image_modulation[0].weight.dtype == torch.int8
    assert blocks[1].image.qkv.weight.dtype == torch.float32  # Its three rotations differ.


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.long), GPU])
def test_bfloat16_rows_are_rotated_as_the_file_is(tiny, written, device):
    files, widened = written
    actual = draw(tiny, device=device, dtype="bfloat16", **files)
    assert level_differences(actual, draw(widened)).mean() < 4


@pytest.mark.long
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_lora_on_the_files(tiny, written, tmp_path, ranks):
    files, widened = written
    lora = write_lora(tmp_path / "lora.safetensors", random_lora(tiny))
    assert_same_image(draw(tiny, lora, tensor_parallel_size=ranks, **files), draw(widened, lora))


@pytest.mark.filterwarnings("ignore:to fit in memory")
@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.long), GPU])
def test_streaming_the_files_changes_no_bit(tiny, written, cpu_as_gpu, monkeypatch, device):
    files, _ = written
    assert_streaming_changes_no_bit(monkeypatch, tiny, device=device, **files)


def test_wan_names_are_those_that_diffusers_converts():
    with torch.device("meta"):
        names = list(AutoencoderKLQwenImage().state_dict())
    stored = {wan_name(name, 2): name for name in names}
    assert convert_wan_vae_to_diffusers(dict(stored)) == {name: name for name in names}
    assert [vae_name(name, 2) for name in stored] == names
    assert [vae_name(name, 2) for name in names] == names


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    hub = Hub(files_of(tiny))
    hub.receive_requests(monkeypatch, tmp_path / "cache")
    yield hub
    hub.close()


@pytest.mark.long
def test_files_from_the_hub_replace_the_models_own(hub, written):
    files, widened = written
    hub.files |= {f"split/{part}.safetensors": Path(path).read_bytes() for part, path in files.items()}
    names = {part: f"team/files/split/{part}.safetensors" for part in files}
    assert_same_image(draw("team/tiny", **names), draw(widened))
    assert hub.fetched_weights == {f"split/{part}.safetensors" for part in files}

    for_workers = Plan.make("team/tiny", {"device": "cpu", **names}).to_dict()
    hub.status = 500
    assert Path(for_workers["options"]["vae"]).is_file()
    assert Plan.from_dict(for_workers).model.checkpoint.overrides.keys() == files.keys()


def test_a_foreign_file_is_refused_before_any_download(hub, written):
    files, _ = written
    with pytest.raises(
        omni_rt.CheckpointError, match=r"vae\.safetensors holds none .* Qwen-Image's denoiser"
    ):
        omni_rt.Engine("team/tiny", device="cpu", transformer=files["vae"])
    assert not hub.fetched_weights


@pytest.mark.parametrize(
    ("description", "message"),
    [
        (marker(format="nvfp4"), "is in the format nvfp4"),
        (marker(format="mxfp8"), "is in the format mxfp8"),
        (marker(format="convrot_w4a4"), "is in the format convrot_w4a4"),
        (marker(format="int8_tensorwise", convrot=True), "rotation of .*to_q.* 256.* width of 64"),
        (marker(format="int8_tensorwise", convrot=True, convrot_groupsize=32), "group_size is 32"),
        (marker(format="int8_tensorwise")[:-1], "damaged description"),
    ],
)
def test_an_unsupported_layer_is_refused_by_name(tiny, tmp_path, description, message):
    stored, _ = to_int8_file(stored_weights(tiny, "transformer"), lambda layer: 1)
    save_file(stored | {f"{LAYER}.comfy_quant": description}, tmp_path / "odd")
    with pytest.raises(omni_rt.CheckpointError, match=f"odd.*{message}"):
        open_model(str(tiny), files={"transformer": str(tmp_path / "odd")})


def test_a_rotation_may_be_described_in_the_header(tiny, tmp_path):
    stored, widened = to_int8_file(stored_weights(tiny, "transformer"), lambda layer: 16)
    description = json.loads(bytes(stored.pop(f"{LAYER}.comfy_quant").tolist()))
    metadata = {"_quantization_metadata": json.dumps({"layers": {LAYER: description}})}
    save_file(stored, tmp_path / "file", metadata)
    file = open_weight_file(str(tmp_path / "file"), "transformer")
    weight = file.read_float(f"{LAYER}.weight", (slice(3, 9), slice(8, 40)), torch.device("cpu"))
    torch.testing.assert_close(weight, widened[f"{LAYER}.weight"][3:9, 8:40])


@pytest.mark.parametrize("component", ["text_encoder", "vae"])
def test_a_cut_file_is_refused_by_name(tiny, tmp_path, component):
    (tmp_path / "cut").write_bytes(save(stored_weights(tiny, component))[:-1])
    with pytest.raises(omni_rt.CheckpointError, match="cut is truncated"):
        omni_rt.Engine(tiny, device="cpu", **{component: tmp_path / "cut"})
