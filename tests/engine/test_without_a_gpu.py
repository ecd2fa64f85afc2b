"""`omni-rt info` and `omni-rt download` on a machine with no GPU."""

import re
from contextlib import closing

import pytest

from omni_platforms.cpu import Cpu
from omni_rt.cli.assumed_card import UNUSABLE_GIB
from results import read_rows
from stand_in_hub import Hub, files_of

DUMMY_QWEN = ["Qwen/Qwen-Image", "--load-format", "dummy"]


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr("omni_platforms.PLATFORMS", (Cpu,))


def test_info_without_a_limit_says_how_to_name_a_card(run):
    code, _, err = run("info", *DUMMY_QWEN)
    assert code == 2
    assert "omni-rt info MODEL --memory-limit-gib" in err


def test_info_estimates_for_a_card_of_the_limits_size_whatever_this_hosts_ram(run, monkeypatch):
    monkeypatch.setattr(Cpu, "free_memory", lambda self: 2**30)
    code, out, _ = run("info", *DUMMY_QWEN, "--memory-limit-gib", 12, "--quantization", "int4")
    place, assumptions, _, _, needs, *details = out.splitlines()
    assert code == 0
    assert place == "Qwen/Qwen-Image on an assumed CUDA card of 12 GiB, with 10.5 GiB to use"
    assert "1.5 GiB" in assumptions
    assert needs == "  int4: 10.5 GiB on the device, 27.7 GiB on the host"
    assert not any("reads" in line for line in details)


@pytest.mark.parametrize(
    ("result", "model"),
    [
        ("small-int4", "Qwen/Qwen-Image"),
        ("small-host-int4", "Qwen/Qwen-Image"),
        ("small-glm", "zai-org/GLM-Image"),
        ("small-bagel", "ByteDance-Seed/BAGEL-7B-MoT"),
    ],
)
def test_info_is_within_a_tenth_of_what_a_gpu_measured(run, result, model):
    (measured,) = read_rows(result, "On a small card")
    card_gib = measured["memory_limit_gib"] + UNUSABLE_GIB
    flags = f"--load-format dummy --quantization int4 --memory-limit-gib {card_gib}"
    out = run("info", model, *flags.split()).out
    needs = re.search(r"(\S+) GiB on the device, (\S+) GiB on the host", out)
    assert float(needs[1]) == pytest.approx(measured["peak_GiB"], rel=0.1)
    if "host_limit_GiB" not in measured:  # The assumed card's host has enough RAM.
        assert float(needs[2]) == pytest.approx(measured["host_GiB"], rel=0.1)


def test_info_places_a_prior_as_it_is_while_it_samples(run):
    flags = "--load-format dummy --quantization int4 --memory-limit-gib 8.5"
    out = run("info", "zai-org/GLM-Image", *flags.split()).out
    assert "streamed" not in re.search("language model: .*", out)[0]
    assert "streamed" in re.search("denoiser: .*", out)[0]


@pytest.mark.long
@pytest.mark.parametrize(("card_gib", "mode"), [(12, "int4"), (24, "fp8")])
def test_the_advised_command_is_the_readmes_and_names_no_device(run, card_gib, mode):
    out = run("info", *DUMMY_QWEN, "--memory-limit-gib", card_gib).out
    flags = f"--memory-limit-gib {card_gib}.0 --load-format dummy --quantization {mode}"
    assert out.endswith(f"--model Qwen/Qwen-Image {flags}\n")


def test_info_for_the_cpu_assumes_no_card(run):
    assert run("info", "demo", "--device", "cpu", "--memory-limit-gib", 12).out.startswith("demo on cpu")


def test_download_takes_a_model_that_is_too_large_to_run_here(run, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("omni_rt.engine.plan.MAX_CPU_FALLBACK_BYTES", 0)
    with closing(Hub(files_of(tiny))) as hub:
        hub.receive_requests(monkeypatch, tmp_path / "cache")
        assert "needs a GPU" in run("generate", "x", "--model", "team/tiny").err
        assert not hub.fetched_weights
        assert run("download", "team/tiny", "--quantization", "fp8").code == 0
        assert hub.fetched_weights
