"""The example and the benchmark that speed up diffusers' FLUX.1, at a tiny size."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from omni_bench import cli
from omni_models.errors import RequestError

EXAMPLE = Path(__file__).parents[2] / "examples/flux_fp8.py"


def bench(*flags):
    CliRunner().invoke(cli.app, ["flux", *flags], catch_exceptions=False)


@pytest.mark.long
def test_the_example_runs_each_stage(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    lines = subprocess.check_output([sys.executable, EXAMPLE], text=True).splitlines()
    assert [line.partition(":")[0] for line in lines] == ["bfloat16", "fp8", "fp8, patched"]


@pytest.mark.long
def test_the_benchmark_compares_the_same_weights(tmp_path):
    bench("--tiny", "--no-compiled", "--mode", "int8", "--seconds", "0", "--json", tmp_path / "flux.json")
    ((exact, peer, *ours),) = json.loads((tmp_path / "flux.json").read_text())["tables"].values()
    assert (exact["transformer"], peer["transformer"]) == ("bfloat16", "torchao fp8")
    assert [row["transformer"] for row in ours] == ["int8", "int8, our attention", "int8, patched"]
    for row in ours:
        assert 0 < row["error"] < 0.02
        assert row["vs_eager"] == exact["step_ms"] / row["step_ms"]


def test_the_benchmark_refuses_an_unknown_mode():
    with pytest.raises(RequestError, match="unknown mode 'fp8-all'; choose from fp8, int8, int4"):
        bench("--tiny", "--mode", "fp8-all")
