"""Hub ids, through the real client against a small hub on loopback."""

import hashlib
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import snapshot_download

import omni_rt
from bagel_cases import CHECKPOINT
from pictures import assert_same_picture
from tiny_checkpoint import SMALL

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        if "/team/absent" in path:
            self.reply(404, error="RepoNotFound")
        elif path.endswith("/revision/nightly"):
            self.reply(404, error="RevisionNotFound")
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": etag(data)}
                for name, data in files.items()
            ]
            self.reply(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            listing = {"id": "team/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self.reply(200, json.dumps(listing).encode())
        elif "/team/gated" in path:
            self.reply(401, error="GatedRepo")
        else:
            name = path.split(f"/resolve/{COMMIT}/")[1]
            self.server.fetched.add(name)
            self.reply(200, files[name])

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=None):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": f'"{etag(body)}"', "X-Repo-Commit": COMMIT}
        for name, value in (headers | ({"X-Error-Code": error} if error else {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def etag(data):
    return hashlib.sha1(data).hexdigest()


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.fetched = set()
    server.files = files_of(tiny)
    server.files |= {"banner.png": b"1", "transformer/diffusion_pytorch_model.fp16.safetensors": b"2"}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    local = partial(
        snapshot_download, endpoint=f"http://127.0.0.1:{server.server_port}", cache_dir=tmp_path, token=False
    )
    monkeypatch.setattr("omni_models.checkpoint.hub.snapshot_download", local)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    yield server
    server.shutdown()
    server.server_close()


def test_only_needed_files_are_fetched_and_then_serve_offline(hub, engine):
    with omni_rt.Engine("team/tiny", device="cpu") as downloaded:
        assert_same_picture(
            downloaded.generate("x", **SMALL).images[0], engine.generate("x", **SMALL).images[0]
        )
    assert hub.files.keys() - hub.fetched == {
        "banner.png",
        "transformer/diffusion_pytorch_model.fp16.safetensors",
    }
    hub.shutdown()
    hub.server_close()
    with omni_rt.Engine("team/tiny", device="cpu") as cached:
        assert cached.generate("x", **SMALL).images


@pytest.mark.parametrize("family", ["glm", "editor", "bagel"])
def test_each_family_fetches_all_it_needs(hub, family, tiny_glm, tiny_editors):
    hub.files = files_of({"glm": tiny_glm, "editor": tiny_editors["2511"], "bagel": CHECKPOINT}[family])
    with omni_rt.Engine("team/tiny", device="cpu"):
        assert {name for name in hub.files if name.endswith(".safetensors")} <= hub.fetched


def test_a_bad_request_fetches_no_weights(hub):
    with pytest.raises(omni_rt.RequestError, match="tokens long"):
        omni_rt.generate("7" * 600, model="team/tiny")
    assert hub.fetched
    assert not [name for name in hub.fetched if name.endswith(".safetensors")]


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
