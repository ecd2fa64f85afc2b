"""The memory budget: what fits within a limit, what gives way, and what is refused."""

import gc
import re
import warnings
import weakref
from itertools import groupby
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import omni_rt
from omni_models.families.registry import open_model
from omni_models.memory.budget import Budget
from omni_models.memory.host_store import HostStore
from omni_models.memory.offload_group import OffloadGroup
from omni_models.memory.origins import WeightOrigin
from omni_models.memory.workspace import Workspace
from omni_models.runtime.context import RuntimeContext
from omni_platforms.ascend import Ascend
from omni_platforms.collectives import ProcessGroup
from omni_platforms.cpu import Cpu
from pictures import scene
from soak import Requests, soak
from tiny_checkpoint import SMALL
from tiny_glm import EDIT

GIB = 2**30
LAYER_BYTES = 512


def forty_layers(name):
    """A repeated group in a stage of its own. Each layer takes `LAYER_BYTES`."""
    layers = [nn.Linear(128, 1) for _ in range(40)]
    return OffloadGroup(name, stage=name, layers=layers, repeated=True)


def fill_the_host_and_its_disk(monkeypatch):
    monkeypatch.setattr(Cpu, "free_memory", lambda self: 0)
    monkeypatch.setattr("omni_models.memory.host_store.free_disk_bytes", lambda folder: 0)


def loaded_budget(groups, total_bytes, default_workspace, platform):
    budget = Budget()
    weights = [weight for group in groups for layer in group.layers for weight in layer.weights]
    origins = {weight: WeightOrigin([], f"weight {number}", []) for number, weight in enumerate(weights)}
    store = HostStore(platform, origins, "model")
    with budget.loading(groups, total_bytes, default_workspace, platform, ProcessGroup(), store):
        pass
    return budget


@pytest.mark.parametrize(
    ("name", "quantization", "limit_gib", "is_streamed"),
    [
        ("Qwen/Qwen-Image", None, 42, False),
        ("Qwen/Qwen-Image", "fp8", 22, False),
        ("zai-org/GLM-Image", "fp8", 22, False),
        ("ByteDance-Seed/BAGEL-7B-MoT", "fp8-all", 22, False),
        ("Qwen/Qwen-Image", None, 10, True),
    ],
)
def test_the_real_models_fit_their_gpus(name, quantization, limit_gib, is_streamed, cpu_as_gpu, monkeypatch):
    # With these two mocked, the weights stay on the meta device.
    monkeypatch.setattr("omni_models.memory.budget.WeightOffloader", mock.Mock())
    monkeypatch.setattr("omni_models.runtime.budgeted_loader.fill_weights", mock.Mock())
    monkeypatch.setattr(Cpu, "total_memory", lambda self: 64 * GIB)
    monkeypatch.setattr(Cpu, "free_memory", lambda self: 64 * GIB)
    monkeypatch.setattr(Cpu, "has_fp8", True)
    model = open_model(name, dummy=True)
    context = RuntimeContext(cpu_as_gpu, torch.bfloat16, "sdpa", quantization=quantization)
    groups = model.load(context, limit_gib * GIB).offload_groups()
    request, _ = model.resolve({"prompt": "a cat"})
    workspace = model.workspace(request, torch.bfloat16)

    context.budget.prepare(workspace)
    context.budget.after_prior()

    assert workspace.minimum < context.budget.max_workspace
    all_on_device = context.budget.swap_in([group.name for group in groups if group.repeated])
    assert all_on_device == (not is_streamed)


def test_streaming_ends_with_the_request_that_needed_it_or_is_refused(cpu_as_gpu, monkeypatch):
    total_bytes = 40 * LAYER_BYTES
    budget = loaded_budget([forty_layers("blocks")], total_bytes, Workspace(), cpu_as_gpu)

    budget.prepare(Workspace(persistent=LAYER_BYTES))
    assert not budget.swap_in(["blocks"])

    budget.prepare(Workspace())
    assert budget.swap_in(["blocks"])
    assert not any(budget._store.holds(layer) for layer in budget._offloader._layers)

    fill_the_host_and_its_disk(monkeypatch)
    with pytest.raises(omni_rt.EngineError, match="fit neither the device nor the host"):
        budget.prepare(Workspace(persistent=total_bytes // 2))
    assert budget.swap_in(["blocks"])


def test_a_large_image_does_not_crowd_out_its_prior(cpu_as_gpu, monkeypatch):
    groups = [forty_layers("prior"), forty_layers("denoiser")]
    default = Workspace(persistent=5 * LAYER_BYTES)
    large = Workspace(persistent=45 * LAYER_BYTES, deferrable=40 * LAYER_BYTES)
    budget = loaded_budget(groups, 50 * LAYER_BYTES, default, cpu_as_gpu)

    budget.prepare(large)
    assert budget.swap_in(["prior"])
    budget.after_prior()
    assert budget.placement.device_bytes <= 5 * LAYER_BYTES

    # If the host is full, the refusal comes before the prior's work.
    budget.prepare(Workspace())
    fill_the_host_and_its_disk(monkeypatch)
    with pytest.raises(omni_rt.EngineError, match="fit neither the device nor the host"):
        budget.prepare(large)


def test_the_warning_says_where_a_prior_is_while_it_runs(cpu_as_gpu):
    groups = [forty_layers("prior"), forty_layers("denoiser")]
    default = Workspace(persistent=45 * LAYER_BYTES, deferrable=40 * LAYER_BYTES)
    prior, denoiser = loaded_budget(groups, 50 * LAYER_BYTES, default, cpu_as_gpu).describe().split("; ")
    assert "streamed" not in prior
    assert "streamed" in denoiser


def test_glm_image_takes_the_denoisers_memory_only_after_its_prior(glm_engine, monkeypatch):
    events = []
    monkeypatch.setattr(Budget, "after_prior", lambda self: events.append("after_prior"))
    glm_engine.generate(**EDIT, image=scene(64, 96), on_progress=lambda step: events.append(step.stage))
    order = [event for event, _ in groupby(events)]
    assert order == ["encode", "prior", "after_prior", "encode", "denoise", "decode"]


def test_a_context_does_not_keep_its_models_alive(family):
    context = RuntimeContext.for_cpu()

    def build_and_forget():
        _, components = open_model(str(family.checkpoint)).build(context)
        return [weakref.ref(module) for component in components for module in component.module.modules()]

    references = build_and_forget()
    gc.collect()
    context.budget.drop_caches()
    assert references
    assert all(reference() is None for reference in references)


def test_overlapping_limits_leave_none_behind():
    fractions = []
    torch_npu = SimpleNamespace(
        set_per_process_memory_fraction=lambda fraction, device: fractions.append(fraction),
        get_device_properties=lambda device: SimpleNamespace(total_memory=100),
    )

    class FakeNpu(Ascend):
        device_type = "cpu"

        @staticmethod
        def _module():
            return torch_npu

    platform = FakeNpu(0)
    first = platform.limited(20)
    second = platform.limited(60)
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
    assert fractions == [0.2, 0.6, 0.6, 1]


def test_it_says_what_it_chose_and_refuses_what_cannot_run(tiny, cpu_as_gpu):
    placement = r"wait on the host\. denoiser: .* GiB (streamed by layer|swapped in)"
    with pytest.warns(UserWarning, match=placement):
        omni_rt.Engine(tiny, device="cpu", memory_limit_gib=0.01).close()

    options = {"load_format": "dummy", "dtype": "bfloat16", "device": "cpu"}
    with pytest.raises(omni_rt.EngineError, match=r"needs 1\.\d+ GiB on cpu .* within memory_limit_gib"):
        omni_rt.Engine("Qwen/Qwen-Image", **options, memory_limit_gib=1)


@pytest.mark.filterwarnings("ignore:to fit in memory")
def test_a_request_that_cannot_fit_is_refused_before_any_work(tiny, cpu_as_gpu):
    with omni_rt.Engine(tiny, device="cpu", memory_limit_gib=0.25) as engine:
        with pytest.raises(omni_rt.RequestError, match=r"needs \d\.\d+ GiB .* at most 0\.2\d GiB is free"):
            engine.submit("x", width=4096, height=4096)
        assert engine.generate("x", **SMALL).images


@pytest.mark.parametrize(("quantization", "advised"), [(None, ["fp8"]), ("fp8", ["int4"]), ("int4", [])])
def test_advice_fits_the_case(tiny, quantization, advised):
    with pytest.raises(omni_rt.EngineError, match="raise memory_limit_gib") as refusal:
        omni_rt.Engine(tiny, device="cpu", quantization=quantization, memory_limit_gib=1e-4)
    assert re.findall(r"quantization='(.*?)'", str(refusal.value)) == advised


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_soak_on_a_tiny_device(family, cpu_as_gpu):
    with omni_rt.Engine(family.checkpoint, device="cpu", quantization="fp8", memory_limit_gib=0.2) as engine:
        requests = Requests(engine._core.model, max_prompt_tokens=300, max_side=400)
        outcomes, _ = soak(engine, requests, count=12)
    assert outcomes["finished"] > 6


@pytest.mark.gpu
def test_under_a_limit_memory_levels_off_and_running_out_fails_one_request():
    torch.cuda.empty_cache()
    limit_gib = torch.cuda.memory_reserved() / GIB + 1
    with (
        omni_rt.Engine("demo", memory_limit_gib=limit_gib) as engine,
        warnings.catch_warnings(action="ignore"),
    ):
        first = engine.generate("a red circle", seed=1).images
        for index in range(200):  # each with a new size
            width = 16 * (8 + index * 37 % 90)
            height = 16 * (8 + index * 53 % 97)
            result = engine.generate("a red circle", width=width, height=height, num_inference_steps=2)
            assert result.peak_memory_mb <= 1024 * limit_gib

        hog = torch.empty(GIB, dtype=torch.uint8, device="cuda")
        with pytest.raises(omni_rt.EngineError, match="ran out of memory; ask for a smaller picture"):
            engine.generate("a red circle", width=2048, height=2048)
        del hog
        assert engine.generate("a red circle", seed=1).images == first
