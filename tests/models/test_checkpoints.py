import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import omni_rt
from pictures import assert_same_picture
from tiny_checkpoint import SMALL


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "my model")


def edit_tensors(folder, change, holding=None):
    for path in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        if holding is None or holding in tensors:
            change(tensors)
            save_file(tensors, path)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("img_in.bias"), "img_in.bias is missing"),
        (lambda t: t.update(stray=torch.zeros(1)), "stray is not expected"),
        (
            lambda t: t.update({"img_in.bias": torch.zeros(1)}),
            r"img_in.bias has shape \[1\], expected \[64\]",
        ),
        (lambda t: t.update({"img_in.bias": torch.zeros(64).to(torch.float8_e4m3fn)}), "quantised"),
    ],
)
def test_a_wrong_tensor_is_named(copy, change, message):
    edit_tensors(copy / "transformer", change, holding="img_in.bias")
    with pytest.raises(omni_rt.CheckpointError, match=message):
        omni_rt.Engine(copy)


@pytest.mark.parametrize(
    "pattern",
    [
        "model_index.json",
        "transformer/config.json",
        "transformer/*00002*.safetensors",
        "text_encoder/config.json",
        "vae/*index.json",
        "tokenizer/vocab.json",
    ],
)
@pytest.mark.parametrize("damage", ["delete", "truncate"])
def test_a_missing_or_truncated_file_is_named(copy, pattern, damage):
    path = next(copy.glob(pattern))
    if damage == "delete":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(omni_rt.CheckpointError, match=pattern.split("/")[0]):
        omni_rt.Engine(copy)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("model_index.json", {"_class_name": "FluxPipeline"}, "is a FluxPipeline; omni_rt runs"),
        ("transformer/config.json", {"guidance_embeds": True}, "guidance_embeds"),
        ("transformer/config.json", {"num_layers": "many"}, "num_layers"),
        ("scheduler/scheduler_config.json", {"use_karras_sigmas": True}, "use_karras_sigmas"),
        ("scheduler/scheduler_config.json", {"num_train_timesteps": 500}, "num_train_timesteps"),
        ("scheduler/scheduler_config.json", {"_class_name": "UniPCMultistepScheduler"}, "UniPC"),
        ("text_encoder/config.json", {"use_sliding_window": True, "max_window_layers": 1}, "sliding_window"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused(copy, file, changes, message):
    edit_json(copy / file, **changes)
    with pytest.raises(omni_rt.CheckpointError, match=message):
        omni_rt.Engine(copy)


def test_both_spellings_of_the_encoder_and_unknown_config_keys_load(copy, engine):
    def respell(tensors):
        for name in list(tensors):
            newer = name.replace("model.", "model.language_model.").replace("visual.", "model.visual.")
            tensors[newer] = tensors.pop(name)

    assert any(
        "model.layers.0.mlp.up_proj.weight" in load_file(f) for f in copy.glob("text_encoder/*.safetensors")
    )
    edit_tensors(copy / "text_encoder", respell)
    edit_json(copy / "transformer/config.json", pooled_projection_dim=768)
    with omni_rt.Engine(copy, device="cpu") as other:
        assert_same_picture(other.generate("x", **SMALL).images[0], engine.generate("x", **SMALL).images[0])


def test_a_tokenizer_that_splits_the_template_differently_warns(copy):
    merges = copy / "tokenizer/merges.txt"
    merges.write_text("".join(merges.read_text().splitlines(keepends=True)[:-30]))
    with pytest.warns(UserWarning, match="Qwen-Image's makes 34"):
        omni_rt.Engine(copy).close()


@pytest.mark.parametrize(
    ("part", "name", "message"),
    [
        ("transformer", "proj_out.bias", "latents hold NaN"),
        ("vae", "decoder.conv_out.bias", "pixels hold NaN"),
    ],
)
def test_non_finite_values_raise_instead_of_making_a_black_picture(copy, part, name, message):
    edit_tensors(copy / part, lambda tensors: tensors[name][:1].fill_(torch.inf), holding=name)
    with omni_rt.Engine(copy) as engine, pytest.raises(omni_rt.EngineError, match=message):
        engine.generate("x", **SMALL)


@pytest.mark.parametrize(("ranks", "needs"), [(1, "102"), (2, "180")])
def test_weights_that_cannot_fit_are_refused_before_any_download(monkeypatch, ranks, needs):
    monkeypatch.setattr("omni_platforms.cpu.Cpu.total_memory", lambda self: 2**30)
    monkeypatch.delattr("omni_models.checkpoint.loading.open_checked")
    monkeypatch.delattr("omni_models.model.open_checked")
    with pytest.raises(omni_rt.EngineError, match=rf"needs {needs}\.\d GiB on .* 1 GiB is free"):
        omni_rt.Engine("Qwen/Qwen-Image", load_format="dummy", device="cpu", cfg_parallel_size=ranks)


def test_a_card_with_an_unknown_default_is_refused(copy):
    (copy / "card.json").write_text('{"defaults": {"steps": 4}}')
    with pytest.raises(omni_rt.CheckpointError, match=r"defaults\.steps"):
        omni_rt.Engine(copy)


@pytest.mark.parametrize("name", ["~no such user/x", "x" * 300], ids=["home", "long"])
def test_names_that_no_path_can_have(name):
    with pytest.raises(omni_rt.CheckpointError, match="not an existing folder"):
        omni_rt.Engine(name)


def test_paths_that_are_not_models(tmp_path):
    (tmp_path / "file").touch()
    for path, message in [
        ("", "no model_index.json"),
        ("file", "is a file"),
        ("absent", "not an existing folder"),
    ]:
        with pytest.raises(omni_rt.CheckpointError, match=message):
            omni_rt.Engine(tmp_path / path)
