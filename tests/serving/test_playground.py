"""The playground through Gradio's HTTP API. `slow_playground.py` drives it in a browser."""

import json
import secrets
import signal
import socket
from importlib.util import find_spec

import pytest
from PIL import Image

from bagel_cases import CHECKPOINT
from omni_rt import RequestError
from omni_rt.playground.strokes import mask_from_layers
from pictures import scene
from servers import command, form, free_port, png

BOX = (16, 16, 40, 32)
META = {"meta": {"_type": "gradio.FileData"}}
needs_gradio = pytest.mark.skipif(not find_spec("gradio"), reason="needs the `ui` extra")


def layer(box, around, clear=()):
    image = Image.new("RGBA", (64, 48), around)
    image.paste(box, BOX)
    for pixel in clear:
        image.putpixel(pixel, (0, 0, 0, 0))
    return png(image)


def test_strokes_mark_what_they_cover():
    blank = layer((0, 0, 0, 0), (0, 0, 0, 0))
    for colour in ("#ff2d7899", "#ff2d7801", "white"):
        assert mask_from_layers([blank, layer(colour, (0, 0, 0, 0))]).getbbox() == BOX
    assert mask_from_layers([blank]) is None


@pytest.mark.parametrize(
    "file",
    [
        layer("white", "black"),
        layer("white", "black", [(0, 0)]),
        layer("white", "black", [(0, 0), (63, 0), (0, 47), (63, 47)]),
        layer("#fffffffe", "#000000fe"),
        layer("#ffffffc8", "#000000c8"),
    ],
    ids=["opaque", "a clear pixel", "clear corners", "alpha 254", "alpha 200"],
)
def test_a_mask_file_as_a_layer_marks_its_box_or_is_refused(file):
    try:
        assert mask_from_layers([file]).getbbox() == BOX
    except RequestError as error:
        assert "ambiguous" in str(error)


@pytest.fixture(scope="module")
def playground(tmp_path_factory):
    folder = tmp_path_factory.mktemp("playground")
    (temporary := folder / "temporary").mkdir()
    flags = "--port", free_port(), "--default-sampling-params", "{size: 32x32, num_inference_steps: 2}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(temporary))
        patch.delenv("GRADIO_TEMP_DIR", raising=False)
        with command(folder, "ui", CHECKPOINT, *flags) as server:
            server.temporary = temporary
            yield server


def press(server, button, **values):
    """The status that the button ends with, or Gradio's own error. `values` are by kind of component."""
    config = server.call("/config").json
    components = {component["id"]: component for component in config["components"]}
    (event,) = (
        event
        for event in config["dependencies"]
        if components.get(event["targets"][0][0], {}).get("props", {}).get("value") == button
    )
    values = {"textbox": "1", **values}
    inputs = [components[number] for number in event["inputs"]]
    data = [values.get(each["type"], each["props"].get("value")) for each in inputs]
    session = secrets.token_hex(4)
    body = {"data": data, "fn_index": event["id"], "session_hash": session}
    server.call("/gradio_api/queue/join", body, {"Content-Type": "application/json"})
    lines = server.call(f"/gradio_api/queue/data?session_hash={session}").content.splitlines()
    messages = [json.loads(line.removeprefix(b"data:")) for line in lines if line]
    (last,) = (message for message in messages if message["msg"] == "process_completed")
    return last["output"]["data"][-1] if last["success"] else f"error: {last['output']['error']}"


def upload(server, picture):
    return {"path": server.call("/gradio_api/upload", *form(("files", png(picture)))).json[0], **META}


@pytest.mark.long
@needs_gradio
class TestAProcess:
    def test_only_uploads_are_read(self, playground, tmp_path):
        (picture := scene(512, 16)).save(private := tmp_path / "private.png")
        uploaded = upload(playground, picture)
        canvas = {"background": uploaded, "layers": []}
        assert press(playground, "Ask", image=uploaded).startswith("seed 1")
        assert press(playground, "Edit", imageeditor=canvas, file=[uploaded]).startswith("seed 1")
        climbing = uploaded["path"].rpartition("/")[0] + "/.." * 20 + str(private)
        for file in ({"path": str(private)}, {"path": climbing}, {"path": str(private), **META}):
            assert press(playground, "Ask", image=file).startswith("error")
            assert press(playground, "Edit", imageeditor=canvas | {"background": file}).startswith("error")
            assert press(playground, "Edit", imageeditor=canvas | {"layers": [file]}).startswith("error")
            assert press(playground, "Edit", imageeditor=canvas, file=[file]).startswith("error")

    def test_no_url_is_fetched(self, playground):
        with socket.create_server(("127.0.0.1", 0)) as bait:
            url = f"http://127.0.0.1:{bait.getsockname()[1]}/a.png"
            assert "opens no URL" in press(playground, "Ask", image={"path": url, **META})
            assert b"opens no URL" in playground.call(f"/gradio_api/file={url}").content

    def test_other_pages_are_refused_and_the_models_path_is_not_shown(self, playground):
        for foreign in ({"Origin": "https://page.example"}, {"Host": "page.example"}):
            assert playground.call("/gradio_api/queue/join", {"data": []}, foreign).status == 403
        page = playground.call("/").content.decode()
        assert CHECKPOINT.name in page and CHECKPOINT.parent.name not in page

    def test_last_its_files_go_when_it_stops(self, playground):
        upload(playground, scene(8, 8))
        playground.call("/gradio_api/upload", *form(("files", b"never used")))
        assert any(playground.temporary.rglob("*.png"))
        playground.process.send_signal(signal.SIGHUP)
        assert playground.process.wait(20) == 0
        left = [path for path in playground.temporary.iterdir() if "torchinductor" not in path.name]
        assert not left
