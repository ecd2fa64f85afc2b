"""`make test-ui`: the playground in headless Chromium. Each test leaves screenshots in its `tmp_path`."""

import io
import re
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect, sync_playwright

import omni_rt
from bagel_cases import CASES, CHECKPOINT
from lora_files import random_lora, write_lora
from pictures import assert_same_image, scene
from qwen_workflows import write_tiny_controlnet
from saved_pictures import metadata_of
from servers import free_port, in_a_subprocess, wait_until

SCREENSHOT = Path(__file__).parents[2] / "docs/playground.webp"
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
LAPTOP = {"width": 1366, "height": 650}  # what a browser's own bars leave of a 1366x768 screen
PHONE = {"viewport": {"width": 390, "height": 664}, "is_mobile": True, "has_touch": True}
SMALL = ["--default-sampling-params", "{size: 64x64, num_inference_steps: 2}"]
MARKUP = "<img src=/markup> **b** $$c$$ ${d} &amp; 'e'"
DECODE_SLOWLY = """() => {
  const decode = Image.prototype.decode;
  Image.prototype.decode = async function () {
    await new Promise((resolve) => setTimeout(resolve, 2000));
    return decode.call(this);
  };
}"""
expect.set_options(timeout=45_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


@contextmanager
def playground(browser, folder, *arguments, screen=None):
    with in_a_subprocess(folder, "ui", "--port", free_port(), *arguments) as server:
        page = browser.new_page(**(screen or {"viewport": LAPTOP}))
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(server.url)
        expect(page.get_by_role("tab").first).to_be_visible()
        try:
            yield page, server
        finally:
            if not page.is_closed():
                page.screenshot(path=folder / "last.png", full_page=True)
                page.close()
        outside_urls = [url for url in fetched if url.startswith("http") and not url.startswith(server.url)]
        assert not outside_urls
        assert f"{server.url}/markup" not in fetched
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log.read_text()


def field(page, label):
    """A field's message follows its label."""
    return page.get_by_role("textbox", name=re.compile(f"^{label}"))


def fill(page, **values):
    for label, value in values.items():
        field(page, label.replace("_", " ")).fill(str(value))


def message_at(page, label):
    return page.locator(".block", has=field(page, label)).last.locator(".info-text")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()
    expect(button(page, name)).to_be_in_viewport(ratio=1)


def shown_image(page):
    return page.locator("#result img")


def thumbnails(page):
    return page.locator("#gallery img")


def messages_of(page):
    return page.locator("#conversation [data-testid=user], #conversation [data-testid=bot]")


def choose_file(page, path, position=0):
    page.get_by_role("tabpanel").locator("input[type=file]").nth(position).set_input_files(path)


def paint(page, start, end):
    """Drag between two points, which are given as shares of the picture's width and height."""
    canvas = page.get_by_role("img", name="The picture to edit")
    expect(canvas).to_have_attribute("width", re.compile(r"\d+"))
    box = canvas.bounding_box()
    points = [(box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in (start, end)]
    page.mouse.move(*points[0])
    page.mouse.down()
    page.mouse.move(*points[1], steps=4)
    page.mouse.up()


def run(page, task, seed):
    """Each call needs a seed of its own, which tells its status from the last one's."""
    fill(page, Seed=seed)
    button(page, task).click()
    expect(field(page, "Status")).to_have_value(re.compile(rf"^Seed {seed} · "))
    expect(button(page, task)).to_be_enabled()


def download(page, seed):
    expect(field(page, "Settings")).to_have_value(re.compile(rf"^Seed {seed} · "))
    with page.expect_download() as started:
        page.locator("#result").get_by_role("button", name="Download").click()
    assert started.value.suggested_filename == f"omni-rt-{seed}.png"
    return Image.open(io.BytesIO(started.value.path().read_bytes()))


def write_photo(path):
    """24 megapixels, taken with the camera on its side. It is so noisy that as a PNG it is too large."""
    noise = np.random.default_rng(0).integers(48, size=(4000, 6000, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.asarray(scene(6000, 4000)) // 2 + noise).save(path, quality=90, exif=exif)


def is_idle(server):
    return psutil.Process(server.process.pid).cpu_percent(1) < 15


def check_mistakes_are_shown_at_their_fields(page):
    fill(page, Width=100, Height=99999, Steps=2.5, Seed="one", Pictures=0, Guidance="2,5")
    button(page, "Draw").click()
    expect(message_at(page, "Width")).to_have_text("Type a multiple of 16, such as 96 or 112.")
    expect(message_at(page, "Height")).to_have_text("Type a whole number from 16 to 4096.")
    expect(message_at(page, "Steps")).to_have_text("Type a whole number from 1 to 1000.")
    expect(message_at(page, "Seed")).to_contain_text("Type a whole number from 0 to")
    expect(message_at(page, "Pictures")).to_have_text("Type a whole number from 1 to 64.")
    expect(message_at(page, "Guidance")).to_have_text("Type a number from 0 to 100.")
    expect(field(page, "Height")).to_have_value("99999")

    fill(page, Width=4096, Height=4096, Steps="", Seed="", Pictures=5, Guidance="")
    expect(message_at(page, "Width")).to_have_count(0)
    expect(field(page, "Width")).to_have_value("4096")
    button(page, "Draw").click()
    expect(message_at(page, "Pictures")).to_contain_text("ask for at most 4")
    expect(field(page, "Status")).to_have_value("Error: Check Pictures.")
    fill(page, Width=256, Height=256, Pictures=1)


def test_the_demo(browser, tmp_path):
    with playground(browser, tmp_path) as (page, server):
        assert page.get_by_role("tab").all_inner_texts() == ["Draw", "Edit"]
        expect(button(page, "Draw")).to_be_in_viewport(ratio=1)
        check_mistakes_are_shown_at_their_fields(page)

        fill(page, Prompt="a ring", Steps=160)
        button(page, "Draw").click()
        expect(shown_image(page)).to_be_visible()
        assert field(page, "Status").input_value().startswith("Denoise")
        expect(button(page, "Draw")).to_be_disabled()
        field(page, "Prompt").press("Enter")
        expect(page.get_by_text("Wait for the request that is running")).to_be_visible()
        expect(button(page, "Draw")).to_be_disabled()
        button(page, "Stop").click()
        expect(field(page, "Status")).to_have_value("Stopped")
        expect(thumbnails(page)).to_have_count(0)

        fill(page, Prompt="a green ring on a yellow background", Steps=16, Pictures=3)
        run(page, "Draw", seed=10)
        fill(page, Prompt="a small red circle at the top left on a blue background", Steps=16, Pictures=1)
        run(page, "Draw", seed=1)
        assert download(page, seed=1).getpixel((220, 220)) == pytest.approx((40, 80, 215), abs=20)
        expect(thumbnails(page)).to_have_count(4)
        expect(page.get_by_text("Wait for the request that is running")).to_have_count(0)
        page.mouse.move(0, 0)
        Image.open(io.BytesIO(page.screenshot())).save(SCREENSHOT, quality=80)

        thumbnails(page).nth(2).click()
        settings = "Seed 11 · 256x256 · Steps 16 · Guidance 2\nPrompt: a green ring on a yellow background"
        expect(field(page, "Settings")).to_have_value(settings)
        ring = download(page, seed=11)
        assert metadata_of(ring)["seed"] == 11

        button(page, "Send to Edit").click()
        expect(button(page, "Edit")).to_be_in_viewport(ratio=1)
        paint(page, (0.4, 0.5), (0.6, 0.5))
        fill(page, Prompt="a red square", Steps=4)
        page.get_by_label("number input for Strength").fill("1")
        run(page, "Edit", seed=20)
        edit = download(page, seed=20)
        assert metadata_of(edit)["strength"] == 1
        changed = (np.asarray(edit) != np.asarray(ring)).any(axis=2)
        assert changed[128].any() and not changed[:100].any()
        expect(page.locator("#gallery .selected")).to_have_text("20")
        page.screenshot(path=tmp_path / "edit.png", full_page=True)

        other_page = browser.new_page()
        other_page.goto(server.url)
        fill(other_page, Prompt=MARKUP, Steps=1)
        run(other_page, "Draw", seed=30)
        expect(thumbnails(other_page)).to_have_count(1)
        expect(field(other_page, "Settings")).to_have_value(re.compile(re.escape(MARKUP)))
        other_page.close()

        open_tab(page, "Draw")
        button(page, "Send to Edit").click()  # The new source starts with nothing painted.
        expect(button(page, "Edit")).to_be_visible()
        run(page, "Edit", seed=21)
        assert metadata_of(download(page, seed=21))["inputs"] == {"image": 1}

        open_tab(page, "Draw")
        fill(page, Steps=1000)
        button(page, "Draw").click()
        expect(field(page, "Status")).to_have_value(re.compile("^Denoise"))
        expect(thumbnails(page)).to_have_count(6)
        assert not is_idle(server)
        page.close()
        wait_until(lambda: is_idle(server), seconds=8)


def test_a_large_photo_with_adapters_and_a_controlnet(browser, tiny, tmp_path):
    write_photo(tmp_path / "photo.jpg")
    scene(96, 64).save(tmp_path / "edges.png")
    (tmp_path / "loras").mkdir()
    ink = write_lora(tmp_path / "loras/ink.safetensors", random_lora(tiny))
    controlnet = write_tiny_controlnet(tmp_path / "controlnet", num_layers=1)
    flags = ["--lora-dir", tmp_path / "loras", "--controlnet", controlnet, *SMALL]
    with playground(browser, tmp_path, tiny, *flags) as (page, _):
        oil = write_lora(tmp_path / "loras/oil", random_lora(tiny, 1), "peft")
        page.get_by_role("tabpanel").get_by_label("Adapters").click()
        for name in ("ink", "oil"):
            page.get_by_role("option", name=name).click()
        fill(page, Prompt="a ring", Adapter_scales="1, 2, 3")
        button(page, "Draw").click()
        expect(message_at(page, "Adapter scales")).to_contain_text("or one for each")
        fill(page, Adapter_scales="0.5, 2")
        choose_file(page, tmp_path / "edges.png")
        expect(page.get_by_role("tabpanel").locator(".image-frame img")).to_be_visible()
        run(page, "Draw", seed=1)
        expect(field(page, "Settings")).to_have_value(re.compile("Control scale 1 .* ink at 0.5 · oil at 2"))
        options = {"control_image": tmp_path / "edges.png", "num_inference_steps": 2}
        with omni_rt.Engine(tiny, controlnet=controlnet, device="cpu") as engine:
            expected = engine.generate("a ring", seed=1, lora=[(ink, 0.5), (oil, 2)], **options)
        assert_same_image(download(page, seed=1), expected.images[0])
        page.screenshot(path=tmp_path / "draw.png", full_page=True)

        open_tab(page, "Edit")
        choose_file(page, tmp_path / "photo.jpg")
        paint(page, (0.1, 0.1), (0.9, 0.1))
        button(page, "Undo").click()
        fill(page, Prompt="a hat", Width=128)
        run(page, "Edit", seed=2)
        assert download(page, seed=2).size == (128, 192)

        paint(page, (0.1, 0.75), (0.9, 0.75))
        button(page, "Eraser").click()
        paint(page, (0.8, 0.5), (0.8, 0.95))
        run(page, "Edit", seed=3)
        upright = Image.open(tmp_path / "photo.jpg").transpose(Image.Transpose.ROTATE_270)
        changed = (np.asarray(download(page, seed=3)) != np.asarray(upright)).any(axis=2)
        assert changed[4500, 500:2500].mean() > 0.99
        assert not changed[:4100].any()
        assert not changed[:, 3100:3300].any()


def test_a_controlnet_for_inpainting_follows_the_painted_picture(browser, tiny, tmp_path):
    scene(96, 64).save(tmp_path / "source.png")
    controlnet = write_tiny_controlnet(tmp_path / "controlnet", num_layers=1, extra_condition_channels=4)
    with playground(browser, tmp_path, tiny, "--controlnet", controlnet, *SMALL) as (page, _):
        open_tab(page, "Edit")
        choose_file(page, tmp_path / "source.png")
        paint(page, (0.3, 0.5), (0.7, 0.5))
        run(page, "Edit", seed=1)
        inputs = metadata_of(download(page, seed=1))["inputs"]
        assert inputs == {"image": 1, "mask_image": 1, "control_image": 1}

        button(page, "Clear mask").click()
        run(page, "Edit", seed=2)
        assert metadata_of(download(page, seed=2))["inputs"] == {"image": 1}


def test_a_phone(browser, tmp_path):
    with playground(browser, tmp_path, screen=PHONE) as (page, _):
        expect(button(page, "Draw")).to_be_in_viewport(ratio=1)
        page.screenshot(path=tmp_path / "start.png")
        fill(page, Prompt="a green square on a white background", Steps=8, Pictures=2)
        run(page, "Draw", seed=1)
        expect(shown_image(page)).to_be_in_viewport(ratio=1)
        page.screenshot(path=tmp_path / "result.png")

        page.evaluate(DECODE_SLOWLY)
        button(page, "Send to Edit").tap()
        canvas = page.get_by_role("img", name="The picture to edit")
        expect(canvas).to_be_in_viewport()
        canvas.tap()
        assert canvas.get_attribute("width"), "the canvas took a stroke before it had its picture"
        page.screenshot(path=tmp_path / "edit.png")
        fill(page, Prompt="a red square on a white background", Steps=4)
        run(page, "Edit", seed=3)
        expect(field(page, "Settings")).to_have_value(re.compile("Masked edit"))
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]


def test_qwen_image_21_with_transparency_and_several_sources(browser, tiny_qwen21, tmp_path):
    source = scene(192, 128)
    source.putalpha(Image.linear_gradient("L").resize(source.size))
    source.save(tmp_path / "source.png")
    with playground(browser, tmp_path, tiny_qwen21, *SMALL) as (page, _):
        fill(page, Prompt="a ring")
        run(page, "Draw", seed=5)
        options = {"width": 64, "height": 64, "num_inference_steps": 2}
        with omni_rt.Engine(tiny_qwen21, device="cpu") as engine:
            assert_same_image(download(page, seed=5), engine.generate("a ring", seed=5, **options).images[0])

        open_tab(page, "Edit")
        choose_file(page, tmp_path / "source.png")
        paint(page, (0.5, 0.8), (0.8, 0.8))
        choose_file(page, tmp_path / "source.png", position=-1)
        expect(page.get_by_role("tabpanel").get_by_role("table")).to_be_visible()
        fill(page, Prompt="a hat", Resolution=64)
        run(page, "Edit", seed=1)
        edit = download(page, seed=1)
        assert metadata_of(edit)["inputs"] == {"image": 2, "mask_image": 1}
        assert np.array_equal(np.asarray(edit)[:64], np.asarray(source)[:64])


def test_bagel_edits_and_holds_a_conversation(browser, tmp_path):
    scene(384, 256).save(tmp_path / "input.png")
    (tmp_path / "photo.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(200))
    with playground(browser, tmp_path, CHECKPOINT, *SMALL) as (page, server):
        assert page.get_by_role("tab").all_inner_texts() == ["Draw", "Edit", "Ask"]
        assert not field(page, "Negative prompt").count()
        open_tab(page, "Edit")
        button(page, "Edit").click()
        expect(field(page, "Status")).to_have_value("Error: Add a picture to edit.")
        choose_file(page, tmp_path / "photo.heic")
        expect(page.get_by_text("Cannot read the picture")).to_be_visible()
        choose_file(page, tmp_path / "input.png")
        expect(button(page, "Remove picture")).to_be_visible()
        fill(page, Prompt="a hat", Width=96)
        page.get_by_role("checkbox", name="Think first").check()
        run(page, "Edit", seed=5)
        assert download(page, seed=5).size == (96, 64)
        expect(field(page, "Thought")).not_to_be_empty()
        page.screenshot(path=tmp_path / "edit.png", full_page=True)
        button(page, "Remove picture").click()
        expect(button(page, "Remove picture")).to_be_hidden()
        expect(page.get_by_text("Cannot read the picture")).to_be_hidden()

        open_tab(page, "Ask")
        messages = messages_of(page)
        case = CASES["text_only"]
        question, answer = case["inputs"][0]["text"], case["expected"]["text"]
        fill(page, Prompt=question)
        run(page, "Ask", seed=1)
        expect(messages).to_have_text([question, answer])
        expect(field(page, "Prompt")).to_have_value("")

        choose_file(page, tmp_path / "input.png")
        expect(page.get_by_role("tabpanel").locator(".image-frame img")).to_be_visible()
        fill(page, Prompt=MARKUP, Most_tokens=12)
        run(page, "Ask", seed=2)
        expect(messages.get_by_text(MARKUP, exact=True)).to_be_attached()
        fill(page, Prompt=question)
        run(page, "Ask", seed=3)

        history = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        options = {"output": "text", "max_tokens": 12}
        with omni_rt.Engine(CHECKPOINT, device="cpu") as engine:
            second = engine.generate(MARKUP, image=tmp_path / "input.png", history=history, **options).text
            history.append({"role": "user", "content": [tmp_path / "input.png", MARKUP]})
            history.append({"role": "assistant", "content": second})
            third = engine.generate(question, history=history, **options).text
        assert not answer.startswith(third)
        expect(messages.last).to_have_text(third)
        page.screenshot(path=tmp_path / "conversation.png")

        other_page = browser.new_page()
        other_page.goto(server.url)
        open_tab(other_page, "Ask")
        fill(other_page, Prompt=question)
        run(other_page, "Ask", seed=1)
        expect(messages_of(other_page)).to_have_text([question, answer])
        other_page.close()

        button(page, "New conversation").click()
        expect(messages).to_have_count(0)
        fill(page, Prompt=question, Most_tokens="")
        run(page, "Ask", seed=4)
        expect(messages).to_have_text([question, answer])

        choose_file(page, tmp_path / "photo.heic")
        expect(page.get_by_role("tabpanel").locator(".image-frame img")).to_be_attached()
        button(page, "Ask").click()
        expect(field(page, "Status")).to_have_value(re.compile("^Error: Cannot read the picture"))
