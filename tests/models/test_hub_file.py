"""`owner/repo/file`, through the real client against a small hub on loopback."""

from pathlib import Path

import pytest
from safetensors.torch import save

import omni_rt
from gguf_files import write_encoder, write_gguf
from omni_models.checkpoint.hub_file import resolve_file
from omni_models.errors import CheckpointError
from omni_models.families.registry import DEMO_FOLDER
from stand_in_hub import Hub
from weight_files import stored_weights


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub({"split/a.gguf": b"a", "b.gguf": b"b"})
    hub.receive_requests(monkeypatch, tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    yield hub
    hub.close()


def test_one_file_is_fetched_and_then_serves_offline(hub, monkeypatch):
    path = resolve_file("team/tiny/split/a.gguf")
    assert path.read_bytes() == b"a"
    assert hub.fetched == {"split/a.gguf"}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert resolve_file("team/tiny/split/a.gguf") == path


@pytest.mark.parametrize(
    "name", ["b.gguf", "tiny/b.gguf", "./a/tiny/b.gguf", "/a/b.gguf", "team/here/b.gguf"]
)
def test_a_path_never_goes_to_the_hub(hub, name):
    Path("team/here").mkdir(parents=True)
    assert resolve_file(name) == Path(name)
    assert not hub.fetched


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("team/absent/b.gguf", "the hub has no team/absent"),
        ("team/gated/b.gguf", "team/gated is gated"),
        ("team/tiny/c.gguf", "team/tiny on the hub has no c.gguf"),
    ],
)
def test_a_file_that_the_hub_does_not_give_is_named(hub, name, cause):
    with pytest.raises(CheckpointError, match=f"'{name}' is not a file here, and {cause}"):
        resolve_file(name)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cut.gguf", "truncated"),
        ("cut.safetensors", "truncated"),
        ("page.safetensors", "not safetensors"),
        ("encoder.gguf", "has the architecture 'qwen2vl'"),
        ("partial.safetensors", "is missing"),
    ],
)
def test_a_bad_file_is_refused_from_its_header(hub, name, cause):
    weights = stored_weights(DEMO_FOLDER, "transformer")
    write_gguf("whole.gguf", weights, "qwen_image", ["Q8_0"])
    write_encoder("encoder.gguf", stored_weights(DEMO_FOLDER, "text_encoder"), ["Q8_0"])
    hub.files = {
        "cut.gguf": Path("whole.gguf").read_bytes()[:-1000],
        "cut.safetensors": save(weights)[:-1000],
        "page.safetensors": b"<!doctype html>",
        "encoder.gguf": Path("encoder.gguf").read_bytes(),
        "partial.safetensors": save({key: x for key, x in weights.items() if key != "proj_out.weight"}),
    }
    with pytest.raises(CheckpointError, match=f"^team/tiny/{name}.*{cause}"):
        omni_rt.Engine("demo", transformer=f"team/tiny/{name}")
    assert not hub.fetched


@pytest.mark.parametrize("option", ["transformer", "controlnet", "lora"])
def test_a_pasted_link_is_refused_with_the_name_to_use(option):
    with pytest.raises(omni_rt.RequestError, match="it is a link; name a file on the hub as owner/repo/file"):
        omni_rt.generate("x", **{option: "https://example.invalid/team/tiny/blob/main/b.gguf"})
