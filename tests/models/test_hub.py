"""Hub ids, through the real client against a small hub on loopback."""

import pytest
from huggingface_hub import constants

import bagel_fine_tunes as fine_tunes
import omni_rt
from bagel_cases import CHECKPOINT
from pictures import assert_same_picture, scene
from stand_in_hub import Hub, files_of
from tiny_checkpoint import SMALL

UNREAD = {"banner.png": b"1", "transformer/diffusion_pytorch_model.fp16.safetensors": b"2"}


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    hub = Hub(files_of(tiny) | UNREAD)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    yield hub
    hub.close()


def test_only_needed_files_are_fetched_and_then_serve_offline(hub, engine):
    with omni_rt.Engine("team/tiny", device="cpu") as downloaded:
        assert_same_picture(
            downloaded.generate("x", **SMALL).images[0], engine.generate("x", **SMALL).images[0]
        )
    assert hub.files.keys() - hub.fetched == {*UNREAD, "text_encoder/generation_config.json"}
    hub.close()
    with (
        pytest.warns(UserWarning, match="using the cached team/tiny"),
        omni_rt.Engine("team/tiny", device="cpu") as cached,
    ):
        assert cached.generate("x", **SMALL).images


@pytest.mark.parametrize("family", ["glm", "editor", "bagel"])
def test_each_family_fetches_all_it_needs(hub, family, tiny_glm, tiny_editors):
    hub.files = files_of({"glm": tiny_glm, "editor": tiny_editors["2511"], "bagel": CHECKPOINT}[family])
    with omni_rt.Engine("team/tiny", device="cpu"):
        assert {name for name in hub.files if name.endswith(".safetensors")} <= hub.fetched


def test_a_bad_request_fetches_no_weights(hub):
    with pytest.raises(omni_rt.RequestError, match="tokens long"):
        omni_rt.generate("7" * 6000, model="team/tiny")
    assert hub.fetched
    assert not hub.fetched_weights


@pytest.mark.parametrize("files", [fine_tunes.renamed, fine_tunes.sharded])
def test_a_bagel_fine_tune_is_judged_by_its_headers_and_then_loads(hub, tmp_path, files):
    changes = fine_tunes.without_vision, fine_tunes.with_small_table, fine_tunes.without_tokenizer_json
    hub.files = files_of(fine_tunes.write_fine_tune(tmp_path / "tuned", *changes, files))
    for options, message in [({"width": 528}, "16 to 512"), ({"image": scene(64, 64)}, "no vision tower")]:
        with pytest.raises(omni_rt.RequestError, match=message):
            omni_rt.generate("x", model="team/tiny", **options)
    assert not hub.fetched_weights
    with omni_rt.Engine("team/tiny", device="cpu") as engine:
        assert engine.generate("x", height=32, width=32, num_inference_steps=2).images


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("team/absent", None, "not a folder here or a model on the hub"),
        ("Qwen/Qwen Image", None, "did you mean 'Qwen/Qwen-Image'"),
        ("team/gated", None, "is gated"),
        ("team/tiny", "nightly", "has no revision 'nightly'"),
    ],
)
def test_unreachable_models(hub, name, revision, message):
    with pytest.raises(omni_rt.CheckpointError, match=message):
        omni_rt.Engine(name, revision=revision)
