"""`omni-rt info` sizes single files on the hub by their headers."""

from contextlib import closing

import pytest
from safetensors.torch import save_file

from gguf_files import write_encoder, write_mmproj
from omni_models.checkpoint.hub_file import resolve_file
from omni_rt.cli import model_info
from stand_in_hub import Hub, files_of
from weight_files import stored_weights, to_int8_file


@pytest.mark.long
def test_info_fetches_no_file_whole(tiny_editors, tmp_path, monkeypatch):
    editor = tiny_editors["2511"]
    folder = tmp_path / "files"
    folder.mkdir()
    int8, _ = to_int8_file(stored_weights(editor, "transformer"), lambda layer: 16)
    save_file(int8, folder / "int8.safetensors")
    encoder = stored_weights(editor, "text_encoder")
    write_encoder(folder / "encoder.gguf", encoder, ["Q4_0"])
    for name in ("mmproj-BF16.gguf", "mmproj-F16.gguf"):
        write_mmproj(folder / name, encoder, ["BF16"])
    names = {"transformer": "int8.safetensors", "text_encoder": "encoder.gguf"}
    monkeypatch.setattr(model_info, "_gib", str)
    monkeypatch.setattr("omni_models.checkpoint.hub_header.GGUF_HEADER_BYTES", 30_000)

    def describe(prefix):
        files = {component: f"{prefix}/{name}" for component, name in names.items()}
        return model_info.describe_model(str(editor), {"device": "cpu", **files}).splitlines()

    with closing(Hub(files_of(folder))) as hub:
        hub.receive_requests(monkeypatch, tmp_path / "cache")
        _, to_download, *needs, command = describe("team/files")
        assert not hub.fetched
        needed = [*names.values(), "mmproj-BF16.gguf"]
        assert to_download == f"to download: {sum(len(hub.files[name]) for name in needed)}"
        assert needs == describe(folder)[2:-1]
        assert "--transformer team/files/int8.safetensors" in command

        for name in needed:
            resolve_file(f"team/files/{name}")
        assert describe("team/files")[1] == "to download: 0"
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert describe("team/files")[1:-1] == ["to download: 0", *needs]
