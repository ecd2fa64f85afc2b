"""What the NVIDIA and AMD platforms choose."""

import sys
from types import SimpleNamespace

import pytest
import torch

from flash_stand_ins import LIBRARIES, install
from omni_kernels import attention_backends
from omni_kernels.attention import choose_backend
from omni_platforms import choose_devices, platform_of
from omni_rt.info import describe_machine
from posing import GPUS, posing_as_gpu

CALL = torch.device("cpu"), torch.bfloat16, 128


@pytest.fixture
def build(monkeypatch):
    def build(cuda, hip, cards):
        monkeypatch.setattr(torch, "version", SimpleNamespace(cuda=cuda, hip=hip))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: cards > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)

    platform_of.cache_clear()
    yield build
    platform_of.cache_clear()


@pytest.mark.parametrize(("cuda", "hip", "name"), [("13.0", None, "cuda"), (None, "7.1", "rocm")])
def test_the_build_of_torch_says_whose_cuda_device_it_is(build, cuda, hip, name):
    build(cuda, hip, cards=2)
    assert [platform_of(device).name for device in choose_devices(None, 2)] == [name, name]


def test_a_missing_card_is_explained_for_both_vendors(build):
    build(None, "7.1", cards=0)
    with pytest.raises(ValueError, match="has no CUDA; no AMD GPU is visible"):
        choose_devices("cuda")


@pytest.mark.parametrize(
    ("architecture", "fp8", "lanes", "first"),
    [
        ("gfx942", torch.float8_e4m3fnuz, 64, "aiter"),
        ("gfx950", torch.float8_e4m3fn, 64, "aiter"),
        ("gfx1201", torch.float8_e4m3fn, 32, "flash-attn-2"),
    ],
)
def test_each_amd_architecture(architecture, fp8, lanes, first):
    with posing_as_gpu(GPUS["gfx942"]._replace(architecture=architecture)) as platform:
        assert (platform.fp8_dtype, platform.lanes, platform.attention_preference()[0]) == (fp8, lanes, first)
        assert platform.describe() == f"A card, {architecture}, 64 GiB"


@pytest.mark.parametrize(
    ("gpu", "best"),
    [
        ("sm_80", "flash-attn-2"),
        ("sm_90", "flash-attn-3"),
        ("sm_100", "flash-attn-4"),
        ("gfx942", "flash-attn-2"),
    ],
)
def test_flash_attn_means_the_best_version_for_the_card(gpu, best, monkeypatch):
    calls = {name: install(library, monkeypatch) for name, library in LIBRARIES.items()}
    with posing_as_gpu(GPUS[gpu]):
        assert choose_backend("flash-attn", *CALL) == best
        assert choose_backend(None, *CALL) == ("aiter" if gpu == "gfx942" else best)
    assert not calls["vllm"], "importing vllm changes the environment, so only its being chosen may"


@pytest.mark.parametrize(("gpu", "version"), [("sm_89", 2), ("sm_90", 3), ("sm_100", 4)])
def test_vllm_is_told_the_version_for_the_card(gpu, version, monkeypatch):
    calls = install(LIBRARIES["vllm"], monkeypatch)
    with posing_as_gpu(GPUS[gpu]):
        assert choose_backend("vllm", *CALL) == "vllm"
    assert calls[0].fa_version == version


def test_missing_and_broken_libraries_are_passed_over_with_their_reasons(monkeypatch, tmp_path):
    for library in LIBRARIES.values():
        monkeypatch.setitem(sys.modules, library.module, None)
    (tmp_path / "fa3_fwd_interface.py").write_text("import a_lost_extension")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "fa3_fwd_interface", raising=False)
    wrong = SimpleNamespace(flash_attn_varlen_func=lambda q, *_, **__: 0 * q)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", wrong)
    with posing_as_gpu(GPUS["sm_90"]) as platform:
        monkeypatch.setattr(platform, "default_dtype", torch.bfloat16)
        report = describe_machine(platform)
        with pytest.raises(ValueError, match=r"flash-attn-3: .*; flash-attn-4: .*; flash-attn-2: "):
            choose_backend("flash-attn", *CALL)
    assert "attention: triton\n  flash-attn-3: fa3_fwd_interface fails: ModuleNotFoundError" in report
    assert "  flash-attn-4: flash_attn.cute gives a wrong result\n  vllm: vllm is not installed\n" in report
    with posing_as_gpu(GPUS["sm_80"]):
        assert attention_backends(*CALL)["flash-attn-3"] == "it is not made for this device"
