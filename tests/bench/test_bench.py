"""The benchmark's commands run, and its arithmetic is right."""

import json

import pytest
from typer.testing import CliRunner

from omni_bench import cli, peer
from omni_bench.workload import GuidedStep
from omni_models.qwen_image.config import DenoiserConfig


@pytest.fixture
def bench(tiny, tmp_path):
    def run(*arguments, exit_code=0):
        path = tmp_path / "out.json"
        common = ["--model", tiny, "--device", "cpu", "--json", path]
        result = CliRunner().invoke(cli.app, list(map(str, [*arguments, *common])), catch_exceptions=False)
        assert result.exit_code == exit_code
        tables = json.loads(path.read_text())["tables"]
        assert all(title in result.stdout for title in tables)
        return list(tables.values())

    return run


def test_model(bench):
    _, requests, _, (step,) = bench("model", "--side", 32, "--steps", 2, "--peer-steps", 2, "--no-compiled")
    assert [request["prompt_tokens"] for request in requests] == [65, 66]
    assert step["ours_ms"] == pytest.approx(1e3 * sum(request["denoise_s"] for request in requests) / 4)
    assert step["vs_eager"] == pytest.approx(step["eager_ms"] / step["ours_ms"])


def test_kernels(bench):
    memory_bound, (rates,) = bench("kernels", "--side", 32, "--seconds", 0)
    assert [row["op"] for row in memory_bound] == ["modulated_norm", "qk_norm_rope", "rms_norm", "copy"]
    assert rates["lengths"] == "68 + 10" and rates["sdpa"] > 0


def test_parity_passes_and_can_fail(bench, monkeypatch):
    arguments = ("parity", "--side", 48, "--steps", 2)
    assert all(row["passed"] for table in bench(*arguments) for row in table)
    draw = peer.draw
    monkeypatch.setattr(peer, "draw", lambda pipeline, request: draw(pipeline, request | {"seed": 9}))
    assert not bench(*arguments, exit_code=1)[-1][0]["passed"]


def test_load_gives_diffusers_output(bench):
    assert bench("load")[0][0]["output_difference"] < 1e-4


def test_projection_counts_the_bytes_sent(bench, monkeypatch):
    monkeypatch.setattr("omni_bench.projection.seconds_per_call", lambda *_, **__: 1.0)
    (rows,) = bench("projection", "--side", 64, "--link-gb-s", 1, "--latency-us", 10)
    by_layout = {(row["tensor"], row["ulysses"], row["guidance"]): row for row in rows}
    assert (by_layout[1, 1, 2]["collectives"], by_layout[1, 1, 2]["sent_MB"]) == (1, 16 * 64 * 4 / 1e6)
    # Two blocks sum 32 image rows and 96 text rows twice each.
    sent = 2 * 2 * (32 + 96) * 64 * 4
    assert by_layout[2, 1, 1]["projected_ms"] == pytest.approx(1000 + sent / 1e6 + 8 * 0.01)


def test_flops_of_a_real_step():
    step = GuidedStep(DenoiserConfig(), 1024)
    assert step.linear_flops(1) == 2 * 12 * 3072**2
    assert step.attention_flops == 4 * 24 * 128 * (4160**2 + 4102**2)
