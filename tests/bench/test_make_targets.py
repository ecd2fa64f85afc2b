"""The Makefile's benchmark targets, read from dry runs, against the docs and the stored results."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import draw
import omni_rt
import results
from bagel_cases import CHECKPOINT
from full_size_files import write_gguf_files, write_int8_file
from omni_bench import cli
from omni_models.families.registry import open_model
from tables import TABLES

ROOT = Path(__file__).parents[2]


def commands_of(*make_arguments):
    """Each benchmark command that make would run."""
    dry_run = ["make", "--dry-run", "-o", ".venv/.bench", "-o", ".venv/.serve", *make_arguments]
    output = subprocess.run(dry_run, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    return re.findall(r"python -m omni_rt\.bench .* --json \S+", output)


def result_file(command):
    return ROOT / command.split()[-1]


@pytest.mark.parametrize("table", TABLES)
def test_a_tables_target_measures_just_the_files_that_it_reads(table, monkeypatch):
    runs_read = set()
    read_tables = results.read_tables
    monkeypatch.setattr(results, "read_tables", lambda run: runs_read.add(run) or read_tables(run))
    list(TABLES[table]())
    target = "bench-" + table.replace("_", "-")
    assert sorted(result_file(command).stem for command in commands_of(target)) == sorted(runs_read)
    assert f"`make {target}`" in (ROOT / "docs/benchmarks.md").read_text()


def without_folders(command):
    """FULL_SIZE_DIR may have been anywhere."""
    return [Path(word).name for word in command.split()]


def test_make_bench_measures_each_file_once_by_its_stored_command():
    stored = [json.loads(path.read_text())["command"] for path in results.FOLDER.glob("*.json")]
    stored.remove("make test-load")
    commands = commands_of("bench")
    assert sorted(map(without_folders, commands)) == sorted(map(without_folders, stored))
    assert len(set(map(result_file, commands))) == len(commands)


@pytest.mark.long
@pytest.mark.parametrize(("table", "num_rows"), [("small_cards", 7), ("batching", 3), ("starting", 2)])
def test_a_table_is_drawn_once_its_commands_have_run(table, num_rows, tiny, tiny_glm, tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FOLDER", tmp_path)
    monkeypatch.setattr("omni_bench.measure.ceilings.COPY_BYTES", 2**20)

    model = open_model(str(tiny))
    write_gguf_files(model, tmp_path)
    write_int8_file(model, tmp_path, torch.device("cpu"))
    (tmp_path / "Qwen-Image").symlink_to(tiny)
    (tmp_path / "BAGEL-7B-MoT").symlink_to(CHECKPOINT)
    tiny_models = {"Qwen/Qwen-Image": tiny, "zai-org/GLM-Image": tiny_glm}
    target = "bench-" + table.replace("_", "-")
    for command in commands_of(target, f"RESULTS={tmp_path}", f"FULL_SIZE_DIR={tmp_path}"):
        words = shlex.split(re.sub(r"--load-format dummy|--size \d+", "", command))[3:]
        arguments = [str(tiny_models.get(word, word)) for word in words]
        arguments += ["--size", "32", "--steps", "2", "--device", "cpu"]
        if "small-card" in arguments:
            arguments.append("--no-compiled")
        assert CliRunner().invoke(cli.app, arguments, catch_exceptions=False).exit_code == 0

    print(draw.markdown_table(table))
    rows = list(TABLES[table]())
    assert len(rows) == num_rows
    for row in rows:
        is_lossy = any("`" in row.get(column, "") for column in ("Model", "Mode"))
        assert is_lossy == row.get("Error", row.get("The mode's error", "")).endswith("%")
        assert row["On"] == "CPU"


def fake_generate(prompt, on_progress=None, **options):
    """A request at the real size would take hours on a CPU."""
    durations = {"denoise": 10.0, "text": 1.0}
    usage = {"completion_tokens": 256}
    if "GLM" in options["model"]:
        durations["prior"] = 6.4
        usage["prior_tokens"] = 1280
    request = {"guidance_scale": 4}
    return omni_rt.Result([], 0, request, usage, stage_durations=durations, peak_memory_mb=1024)


def test_bench_quick_finds_every_headline_figure_in_the_stored_results(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(omni_rt, "generate", fake_generate)
    commands = commands_of("bench-quick", f"QUICK_RESULTS={tmp_path}")
    for command, readme_row in zip(commands, TABLES["headline"](), strict=True):
        arguments = shlex.split(command.removeprefix("python -m omni_rt.bench"))
        result = CliRunner().invoke(cli.app, [*arguments, "--device", "cpu"], catch_exceptions=False)
        assert result.exit_code == 0
        assert result_file(command).parent == tmp_path

        cells = []
        for title, rows in json.loads(result_file(command).read_text())["tables"].items():
            if "1024x1024, 50 steps" in title:
                stored = {row["figure"]: row["stored"] for row in rows}
                cells.append(f"{stored['request_s']:.1f} s, in {stored['peak_GiB']:.0f} GiB")
        _, *readme_cells = readme_row.values()
        assert cells == [cell.partition(" (")[0] for cell in readme_cells]  # `quick` measures no error.
