"""`omni-rt generate --prompts FILE -o FOLDER`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from PIL import Image

from lora_files import overflowing_lora, random_lora, write_lora
from omni_rt import RequestError
from omni_rt.cli import batch as batch_module
from omni_rt.cli.prompts_file import read_lines
from omni_rt.engine.runners.local import LocalRunner
from pictures import assert_same_image, scene
from saved_pictures import metadata_of
from stand_in_hub import Hub, files_of

SMALL_FLAGS = ["--height", "32", "--width", "32", "--steps", "2", "--device", "cpu"]


class Batch(NamedTuple):
    code: int
    paths: list[Path]
    err: str

    @property
    def summary(self):
        return self.err.splitlines()[-1]


@pytest.fixture
def draw(run, tiny):
    def draw(lines, *flags):
        texts = [line if isinstance(line, str) else json.dumps(line) for line in lines]
        Path("p.txt").write_text("\n".join(texts))
        code, out, err = run(
            "generate", "--prompts", "p.txt", "-o", "out", "--model", tiny, *SMALL_FLAGS, *flags
        )
        return Batch(code, [Path(name) for name in out.splitlines()], err)

    return draw


def contents():
    return {path: path.read_bytes() for path in Path("out").iterdir()}


def test_each_image_is_that_of_its_lone_request(draw, engine):
    batch = draw(["a cat", "", {"prompt": "a dog", "seed": 7, "num-images-per-prompt": 2}], "--seed", 1)
    assert (batch.code, batch.summary) == (0, "3 drawn, 0 kept")
    assert [path.name[:6] for path in batch.paths] == ["a-cat-", "a-dog-", "a-dog-"]
    small = {"height": 32, "width": 32, "num_inference_steps": 2}
    expected = engine.generate("a cat", seed=1, **small).images
    expected += engine.generate("a dog", seed=7, num_images_per_prompt=2, **small).images
    for path, image in zip(batch.paths, expected, strict=True):
        with Image.open(path) as saved:
            assert_same_image(saved, image)
    assert [metadata_of(path)["seed"] for path in batch.paths] == [1, 7, 8]


def test_a_rerun_follows_the_edits_and_loses_nothing(draw, monkeypatch):
    first = draw(["cat", "dog", "owl", "owl"])
    before = contents()
    assert len(set(before.values())) == 4

    second = draw(["new", "owl", "Dog", {"prompt": "cat", "steps": 2}, "owl", "owl"])
    assert second.summary == "3 drawn, 3 kept"
    assert [metadata_of(path)["prompt"] for path in second.paths] == [
        "new",
        "owl",
        "Dog",
        "cat",
        "owl",
        "owl",
    ]
    assert (second.paths[3], second.paths[1]) == (first.paths[0], first.paths[2])
    assert "made 1 of the pictures in out" in second.err
    assert contents().items() >= before.items()

    monkeypatch.delattr(LocalRunner, "__init__")  # With nothing to draw, nothing is loaded.
    assert draw(["cat", "dog", "owl", "owl"], "--max-num-seqs", 1).paths == first.paths


@pytest.mark.parametrize("flags", [["--seed", 3], ["--dtype", "bfloat16"]])
def test_a_flag_that_changes_the_image_draws_another(draw, flags):
    first = draw(["cat"])
    assert draw(["cat"], *flags).paths != first.paths
    assert len(contents()) == 2


def test_more_images_of_a_line_keep_the_first(draw):
    first = draw(["cat"])
    second = draw(["cat"], "--num-images-per-prompt", 2)
    assert (second.summary, second.paths[:1]) == ("1 drawn, 1 kept", first.paths)


@pytest.mark.long
def test_new_weights_under_an_old_name_draw_again(draw, tiny, tmp_path):
    shutil.copytree(tiny, "model")
    lora = tmp_path / "ink.safetensors"
    write_lora(lora, random_lora(tiny))
    arguments = (["cat", {"prompt": "cat", "lora": lora.name}], "--model", "model")
    draw(*arguments)
    write_lora(lora, random_lora(tiny, seed=1))
    assert draw(*arguments).summary == "1 drawn, 1 kept"
    os.utime(next(Path("model/vae").glob("*.safetensors")))
    assert draw(*arguments).summary == "2 drawn, 0 kept"


@pytest.mark.long
def test_a_hub_model_is_known_by_its_commit(draw, tiny, tmp_path, monkeypatch):
    hub = Hub(files_of(tiny))
    hub.receive_requests(monkeypatch, tmp_path / "cache")
    try:
        assert draw(["cat"], "--model", "team/tiny").summary == "1 drawn, 0 kept"
        assert draw(["cat"], "--model", "team/tiny").summary == "0 drawn, 1 kept"
        hub.files["vae/config.json"] += b"\n"
        assert draw(["cat"], "--model", "team/tiny").summary == "1 drawn, 0 kept"
    finally:
        hub.close()


def test_an_input_that_changes_is_never_taken_for_the_old_one(draw, monkeypatch):
    lines = [{"prompt": "x", "image": "photo.png"}]
    scene(64, 64).save("photo.png")
    draw(lines)
    scene(64, 64, seed=1).save("photo.png")
    start_core = batch_module.start_core

    def change_it_while_loading(plan):
        scene(64, 64, seed=2).save("photo.png")
        return start_core(plan)

    monkeypatch.setattr(batch_module, "start_core", change_it_while_loading)
    assert "line 1: an input or a LoRA changed" in draw(lines).err
    assert draw(lines).summary == "1 drawn, 0 kept"
    assert len(contents()) == 2


def test_a_bad_line_costs_only_itself(draw):
    bad_lines = {
        '{"prompt": "x",}': "not valid JSON, at column",
        "{red|blue} car": 'if it is a prompt, write it as {"prompt"',
        '{"prompt": "x", "seed": 1, "seed": 2}': "sets 'seed' more than once",
        '{"promt": "x"}': "did you mean 'prompt'",
        '{"seed": 1}': "prompt is missing",
        '{"prompt": "x", "dtype": "float32"}': "set it with --dtype",
        '{"prompt": "x", "height": 9000}': "height must be from",
        '{"prompt": "x", "image": "absent.png"}': "cannot read image 'absent.png'",
        r'{"prompt": "x", "lora": "\u001b[2J\n[red]"}': r"\x1b[2J\n[red]",
        '{"prompt":' * 100_000: "nested too deep",
    }
    batch = draw(["first", *bad_lines, "#1 fan", "last"])
    assert (batch.code, batch.summary) == (2, "2 drawn, 0 kept; lines 2-11 failed")
    note, *errors, _ = batch.err.splitlines()
    assert note.startswith("note: line 12: skipped as a comment")
    for number, (error, message) in enumerate(zip(errors, bad_lines.values(), strict=True), start=2):
        assert error.startswith(f"error: line {number}: ")
        assert message in error


def test_a_line_that_fails_while_it_runs_costs_only_itself(draw, tiny, tmp_path):
    overflowing_lora(tmp_path / "wild.safetensors", tiny)
    batch = draw(["first", {"prompt": "x", "lora": "wild.safetensors"}, "last"])
    assert (batch.code, batch.summary) == (1, "2 drawn, 0 kept, 1 still to draw; line 2 failed")


def test_a_bad_flag_is_reported_once(draw):
    batch = draw(["a", "b", "", "c"], "--height", 9000)
    assert batch.code == 2
    assert batch.err.startswith("error: lines 1-2, 4: height must be")
    assert not Path("out").exists()


def test_a_prompt_is_only_words_in_a_name(draw):
    batch = draw(["../../$(x) -rf `y` %s {0}", "नमस्ते 茶", "?!", "茶" * 200])
    slugs = [path.name.rpartition("-")[0] for path in batch.paths]
    assert slugs == ["x-rf-y-s-0", "नमस्ते-茶", "picture", "茶" * 21]
    assert set(contents()) == set(batch.paths)


def test_what_a_killed_run_was_writing_is_removed(draw):
    Path("out").mkdir()
    Path("out/.omni-rt-0a.part").write_text("half a picture")
    assert draw(["cat"]).paths == list(contents())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a prompt, --prompts"),
        (["x", "--prompts", "p.txt"], "not both"),
        (["--prompts", "p.txt"], "needs a folder"),
        (["--prompts", "p.txt", "-o", "a.png"], "names a folder"),
        (["--prompts", "p.txt", "-o", "p.txt"], "names a folder"),
        (["--prompts", "p.txt", "-o", "p.txt/out"], "cannot make the folder"),
        (["--prompts", "absent.txt", "-o", "out"], "cannot read absent.txt"),
    ],
)
def test_a_bad_command_is_refused_before_loading(run, monkeypatch, arguments, message):
    monkeypatch.delattr(LocalRunner, "__init__")
    Path("p.txt").write_text("a red circle")
    code, _, err = run("generate", *arguments)
    assert code == 2
    assert message in err


def parse(tmp_path, data, name="p.txt"):
    (tmp_path / name).write_bytes(data)
    return read_lines(tmp_path / name)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \xa0\n\n", "\n\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_file_as_editors_save_it(tmp_path, newline, encoding):
    text = newline.join(["café, au lait", '{"prompt": "a\u2028b", "steps": 2}', "\x1a"])
    assert [line.parse() for line in parse(tmp_path, text.encode(encoding))] == [
        ({"prompt": "café, au lait"}, []),
        ({"prompt": "a\u2028b", "num_inference_steps": 2}, []),
    ]


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        ("a cat\n".encode("utf-16"), "p.txt", "may be UTF-16"),
        ("café".encode("cp1252"), "p.txt", "save the file as UTF-8"),
        (b'[\n  {"prompt": "x"}\n]', "p.json", "must be JSON Lines"),
        (b'{\n  "prompt": "x"\n}', "p.txt", "must be JSON Lines"),
        (b"a cat", "p.jsonl", "not valid JSON"),
        (b"prompt,seed\na cat,1", "p.csv", "is a table"),
        (b"\n# nothing\n```\n", "p.txt", "has no prompts"),
    ],
)
def test_another_kind_of_file_is_named(tmp_path, data, name, message):
    with pytest.raises(RequestError, match=message):
        parse(tmp_path, data, name)[0].parse()


def test_what_a_spreadsheet_may_have_added_gets_a_note(tmp_path):
    lines = parse(tmp_path, b'Prompt\n"a cat, asleep"\na dog\t7')
    notes = [note for line in lines for note in line.parse()[1]]
    for note, word in zip(notes, ["heading", "quotes", "tabs"], strict=True):
        assert word in note


@pytest.mark.long
@pytest.mark.parametrize("ranks", [[], ["--tp", "2"]], ids=["one rank", "two ranks"])
def test_a_killed_run_resumes(draw, tiny, ranks):
    prompts = [f"cat {number}" for number in range(40)]
    Path("p.txt").write_text("\n".join(prompts))
    flags = ["--prompts", "p.txt", "-o", "out", "--model", tiny, *SMALL_FLAGS, *ranks]
    with subprocess.Popen(
        [sys.executable, "-m", "omni_rt", "generate", *flags], stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.kill()
    finished = {path: data for path, data in contents().items() if path.suffix == ".png"}
    assert 0 < len(finished) < 40
    batch = draw(prompts)
    assert batch.summary == f"{40 - len(finished)} drawn, {len(finished)} kept"
    assert [metadata_of(path)["prompt"] for path in batch.paths] == prompts
    assert {metadata_of(path)["model"] for path in batch.paths} == {tiny.name}
    assert contents().items() >= finished.items()
    assert len(contents()) == 40
