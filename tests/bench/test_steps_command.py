"""The benchmark's `steps` command."""

import pytest

import omni_rt
from internals import record_calls
from omni_bench.suites.steps import GUIDANCE_SCALE, NUM_ROUNDS
from omni_models.families.qwen_image.controlnet import QwenImageControlNet
from qwen_workflows import write_tiny_controlnet


@pytest.mark.long
@pytest.mark.parametrize("extra_condition_channels", [0, 4])
def test_only_the_controlled_case_runs_the_controlnet(bench, tmp_path, monkeypatch, extra_condition_channels):
    controlnet = write_tiny_controlnet(tmp_path / "controlnet", 1, extra_condition_channels)
    passes = record_calls(monkeypatch, QwenImageControlNet, "forward", lambda call: None)
    (rows,) = bench("steps", "--size", 32, "--steps", 4, "--controlnet", controlnet)
    assert [row["steps"] for row in rows] == ["guided", "cfg_interval guides 2 of 4", "controlled"]
    assert rows[2]["vs_guided"] == pytest.approx(rows[2]["step_ms"] / rows[0]["step_ms"])
    assert len(passes) == 4 * (1 + NUM_ROUNDS)


def test_a_model_that_is_unguided_by_default_is_guided(bench, tiny_qwen21, monkeypatch):
    requests = record_calls(monkeypatch, omni_rt.Engine, "generate", lambda call: call.options)
    bench("steps", "--size", 32, "--steps", 4, model=tiny_qwen21)
    assert {request.get("guidance_scale") for request in requests} == {GUIDANCE_SCALE}
