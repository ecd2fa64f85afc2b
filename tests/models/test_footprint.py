"""`omni-rt info MODEL`: predicting a model's memory without its weights."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import omni_rt
from gguf_files import write_gguf
from internals import budget_of, host_plan_of
from omni_models.families.registry import DEMO_FOLDER, open_model
from omni_models.runtime.context import RuntimeContext
from omni_models.runtime.parallel import ParallelConfig
from omni_platforms.cpu import Cpu
from omni_rt.cli.commands import app
from omni_rt.engine.footprints import Hardware, footprint_of, measure_hardware
from omni_rt.engine.plan import GIB, Plan
from weight_files import stored_weights

RESULTS = Path(__file__).parents[2] / "docs/results"
DUMMY_QWEN = ["Qwen/Qwen-Image", "--load-format", "dummy", "--device", "cpu", "--dtype", "bfloat16"]


@pytest.fixture
def card(cpu_as_gpu, monkeypatch):
    """A device that multiplies FP8, on a host with 64 GiB free."""
    monkeypatch.setattr(Cpu, "has_fp8", True)
    monkeypatch.setattr(Cpu, "free_memory", lambda self: 64 * GIB)
    return cpu_as_gpu


def info(*arguments):
    words = [str(argument) for argument in arguments]
    return CliRunner().invoke(app, ["info", *words], catch_exceptions=False).stdout


def measured_peaks(results_file):
    """The benchmark's peak memory in GiB for a default request, by `quantization`, with no limit."""
    tables = json.loads((RESULTS / results_file).read_text())["tables"]
    rows = [row for table in tables.values() for row in table if "peak_GiB" in row]
    comparable = [row for row in rows if row.get("size") == "1024x1024" and not row.get("memory_limit_gib")]
    return {row.get("quantization"): row["peak_GiB"] for row in comparable}


@pytest.mark.parametrize(
    ("name", "results_file"),
    [
        ("Qwen/Qwen-Image", "qwen.json"),
        ("zai-org/GLM-Image", "glm.json"),
        ("ByteDance-Seed/BAGEL-7B-MoT", "bagel.json"),
    ],
)
def test_the_prediction_is_within_a_tenth_of_the_measured_peak(name, results_file, card):
    model = open_model(name, dummy=True)
    peaks = measured_peaks(results_file)
    assert len(peaks) >= 2
    for mode, peak_gib in peaks.items():
        context = RuntimeContext(card, torch.bfloat16, "sdpa", quantization=mode)
        footprint = model.footprint(context, ParallelConfig(), free_bytes=78 * GIB)
        assert footprint.device_bytes / GIB == pytest.approx(peak_gib, rel=0.1)


def test_an_engine_places_its_weights_as_predicted_and_its_advice_ends_the_streaming(card):
    options = {"device": "cpu", "memory_limit_gib": 0.02}
    plan = Plan.make("demo", options)
    predicted = footprint_of(plan, None, measure_hardware(plan)).host
    with pytest.warns(UserWarning, match=r"copied at every step.*memory_limit_gib=([\d.]+) would") as caught:
        engine = omni_rt.Engine("demo", **options)
    with engine:
        assert host_plan_of(engine).pinned_bytes == predicted.pinned_bytes > 0

    advised_limit = float(str(caught[0].message).partition("memory_limit_gib=")[2].split()[0])
    with omni_rt.Engine("demo", device="cpu", memory_limit_gib=advised_limit) as engine:
        assert not budget_of(engine).placement.streams_steps


@pytest.mark.parametrize(("limit_gib", "best_mode"), [(60, None), (22, "fp8")])
def test_it_ends_with_a_command_for_the_most_exact_mode_that_does_not_stream(limit_gib, best_mode, card):
    command = shlex.split(info(*DUMMY_QWEN, "--memory-limit-gib", limit_gib).splitlines()[-1])
    flags = dict(zip(command[4::2], command[5::2], strict=True))
    assert command[:3] == ["run:", "omni-rt", "generate"]
    assert float(flags["--memory-limit-gib"]) == limit_gib
    assert flags.get("--quantization") == best_mode


def test_the_hosts_need_covers_glm_images_prior(card, monkeypatch, tmp_path):
    plan = Plan.make("zai-org/GLM-Image", {"load_format": "dummy", "device": "cpu", "dtype": "bfloat16"})
    monkeypatch.setattr(plan.model.checkpoint, "folder", tmp_path)  # so that weights may wait in its files
    footprint = footprint_of(plan, "int4", Hardware(card, device_bytes=7 * GIB, pinned_bytes=10.5 * GIB))
    prior = footprint.prior_placement
    offloaded_bytes = sum(layer.nbytes for group in prior.groups for layer in prior.offloaded_layers(group))
    assert footprint.peak_pinned_bytes == offloaded_bytes > footprint.host.pinned_bytes


def test_no_mode_is_advised_for_a_quantized_file_and_asking_for_one_is_warned_of(card, tmp_path):
    file = str(tmp_path / "denoiser.gguf")
    write_gguf(file, stored_weights(DEMO_FOLDER, "transformer"), "qwen_image", ["Q8_0"])
    lines = info("demo", "--device", "cpu", "--transformer", file).splitlines()
    (mode,) = [line for line in lines if "on the host" in line]
    assert mode.startswith("  as the files are: ")
    assert lines[-1].startswith("run: ")
    assert "--quantization" not in lines[-1]
    with pytest.raises(omni_rt.EngineError, match=r"; raise memory_limit_gib$"):
        omni_rt.Engine("demo", device="cpu", transformer=file, memory_limit_gib=1e-5)
    with pytest.warns(UserWarning, match="quantization='int4' changes nothing"):
        Plan.make("demo", {"transformer": file, "quantization": "int4"})


def test_it_says_what_does_not_fit(card, monkeypatch):
    assert "does not fit; it needs at least" in info(
        *DUMMY_QWEN, "--quantization", "fp8", "--memory-limit-gib", 1
    )
    monkeypatch.setattr(Cpu, "free_memory", lambda self: 8 * GIB)
    assert "GiB from a cache in" in info(*DUMMY_QWEN, "--quantization", "fp8")
    monkeypatch.setattr("omni_models.memory.weight_cache.free_disk_bytes", lambda folder: GIB)
    assert "which has room for 1.0 GiB" in info(*DUMMY_QWEN, "--quantization", "fp8")


def test_an_engine_flag_without_a_model_is_refused():
    with pytest.raises(omni_rt.RequestError, match="quantization applies to a model"):
        info("--quantization", "fp8")
