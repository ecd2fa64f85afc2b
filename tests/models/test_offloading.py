"""Weights that wait on the host: where each layer is placed, and that moving it changes no result."""

import gc
import shutil
from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import omni_rt
from internals import budget_of
from linear_layers import METHODS, linear_layer
from lora_files import random_lora, write_deltas, write_lokr, write_lora
from marks import GPU
from offloading import forced_weight_budget
from omni_bench.peers.diffusers import level_differences
from omni_models.families.qwen_image import denoiser
from omni_models.layers.modulation import ModulationLayers
from omni_models.memory.host_store import HostStore
from omni_models.memory.offload_group import OffloadGroup
from omni_models.memory.offloader import WeightOffloader
from omni_models.memory.placement import NUM_STREAMING_SLOTS, Placement
from omni_platforms import platform_of
from omni_platforms.cpu import Cpu
from tiny_checkpoint import SMALL


def offload(layers, platform, num_layers_that_fit=0):
    """Place `layers` as one repeated group, and return their offloader."""
    group = OffloadGroup("blocks", "denoiser", layers, repeated=True)
    placement = Placement([group], max_bytes=num_layers_that_fit * group.layer_bytes)
    offloader = WeightOffloader([group], platform, HostStore(platform, {}, "model"))
    offloader.vacate(placement)
    offloader.occupy(placement)
    return offloader


def fill_free_blocks(platform):
    """Earlier tests leave room in segments that cannot be released. Take it, so that ours are new."""
    gc.collect()
    platform.release_memory()
    reserved = platform.reserved_memory()
    fillers = []
    while platform.reserved_memory() == reserved:
        fillers.append(torch.empty(14 * 2**20, dtype=torch.uint8, device=platform.device))
    return fillers


@pytest.mark.parametrize("device", ["cpu", GPU])
@torch.no_grad()
def test_a_layer_that_leaves_the_device_frees_all_of_its_memory(device, cpu_as_gpu):
    """A layer of 12.5 MiB would leave 1.5 MiB of its segment for the allocator to give to another tensor."""
    platform = platform_of(torch.device(device))
    layers = [nn.Linear(1024, 3200, bias=False, device="meta") for _ in range(8)]
    group = OffloadGroup("blocks", "denoiser", layers, repeated=True)
    offloader = WeightOffloader([group], platform, HostStore(platform, {}, "model"))
    fillers = fill_free_blocks(platform) if device == "cuda" else []
    offloader.vacate(Placement([group], max_bytes=len(layers) * group.layer_bytes))
    assert {layer.weight.untyped_storage().nbytes() for layer in layers} == {14 * 2**20}

    if device == "cuda":
        small_weights = [torch.empty(5 * 2**18, dtype=torch.uint8, device=device) for _ in layers]
        reserved_before = platform.reserved_memory()
        offloader.vacate(Placement([group], max_bytes=0))
        assert reserved_before - platform.reserved_memory() >= len(layers) * group.layer_bytes
        del small_weights, fillers


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("quantization", [None, "fp8", pytest.param("int4", marks=pytest.mark.long)])
def test_where_the_weights_lie_changes_no_bit(family, device, quantization, cpu_as_gpu, monkeypatch):
    # The quantizing epilogue runs no forward hook, and these batches would be too small for it.
    monkeypatch.setattr("omni_models.quantization.fp8.MIN_ROWS_TO_QUANTIZE_IN_EPILOGUE", 1)
    options = {"device": device, "quantization": quantization}
    with omni_rt.Engine(family.checkpoint, **options) as engine:
        expected = engine.generate(**family.request)

    placements = set()
    with forced_weight_budget() as weight_budget, omni_rt.Engine(family.checkpoint, **options) as engine:
        for fraction in (0, 0.5, 0.5, 1, 0.2):
            weight_budget.fraction = fraction
            result = engine.generate(**family.request)
            assert result.images == expected.images
            assert result.text == expected.text
            placements.add(budget_of(engine).describe())
    assert "" in placements  # all resident
    assert len(placements) > 1


@pytest.mark.long
@pytest.mark.parametrize("device", ["cpu", GPU])
def test_adapters_change_streamed_weights_as_they_do_resident_ones(tiny, tmp_path, device, cpu_as_gpu):
    options = {"device": device, "dtype": "bfloat16"}
    loras = [write_lokr(tmp_path / "a", tiny).path, write_deltas(tmp_path / "b", tiny).path]
    with omni_rt.Engine(tiny, **options) as engine:
        expected = engine.generate("x", **SMALL, lora=loras).images
    with forced_weight_budget(), omni_rt.Engine(tiny, **options) as engine:
        assert engine.generate("x", **SMALL, lora=loras).images == expected
        assert not budget_of(engine).is_resident("denoiser")


@pytest.mark.parametrize("num_layers", [3, 4, 7])
@pytest.mark.parametrize("num_kept", [0, 1, 3])
@pytest.mark.parametrize("device", ["cpu", GPU])
@torch.no_grad()
def test_streamed_layers_give_the_same_result_in_every_pass(num_layers, num_kept, device, cpu_as_gpu):
    platform = platform_of(torch.device(device))
    hidden_size = 16 if device == "cpu" else 2048
    model = nn.Sequential(*(nn.Linear(hidden_size, hidden_size, device=device) for _ in range(num_layers)))
    x = torch.randn(hidden_size, hidden_size, device=device)
    expected = model(x)

    offload(model, platform, num_layers_that_fit=NUM_STREAMING_SLOTS + num_kept)

    for _ in range(5):
        assert torch.equal(model(x), expected)


@pytest.mark.fast
@pytest.mark.parametrize("method", METHODS)
@torch.no_grad()
def test_all_the_tensors_of_a_method_leave_the_device(method, cpu_as_gpu):
    torch.manual_seed(0)
    model = nn.Sequential(*(linear_layer(method, torch.randn(256, 256) / 16) for _ in range(4)))
    x = torch.randn(3, 256)
    expected = model(x)

    offloader = offload(model, cpu_as_gpu)

    storages = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    assert storages == {offloader._shared_buffer.data_ptr()}
    assert not list(model.buffers())
    assert torch.equal(model(x), expected)


@pytest.mark.fast
@pytest.mark.parametrize(
    ("num_layers", "num_kept", "first_copies", "one_pass"),
    [
        (4, 0, "copy 0", "copy 1, run 0, copy 2, run 1, copy 3, run 2, copy 0, run 3"),
        # While a resident layer runs, both slots are free.
        (
            8,
            4,
            "copy 1",
            "copy 3, run 0, run 1, copy 5, run 2, run 3, copy 7, run 4, run 5, copy 1, run 6, run 7",
        ),
    ],
)
@torch.no_grad()
def test_streamed_layers_are_fetched_ahead_and_once_a_pass(
    num_layers, num_kept, first_copies, one_pass, cpu_as_gpu, monkeypatch
):
    events = []

    def log_product(index, *_hook_arguments):
        events.append(f"run {index}")

    def log_copy(target, source):
        index = int(source.view(torch.float32)[0])
        events.append(f"copy {index}")
        return lambda: None

    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(num_layers)))
    for index, layer in enumerate(model):
        layer.weight.fill_(index)  # so that a copy can tell whose weight it has
        layer.register_forward_hook(partial(log_product, index))
    monkeypatch.setattr(Cpu, "copier", lambda self: log_copy)
    offload(model, cpu_as_gpu, num_layers_that_fit=NUM_STREAMING_SLOTS + num_kept)

    for _ in range(2):
        model(torch.zeros(16))

    assert ", ".join(events) == ", ".join([first_copies, one_pass, one_pass])


@pytest.mark.fast
@pytest.mark.parametrize("num_layers", [1, 7, 28, 60])
def test_streamed_layers_are_spread_out(num_layers):
    layers = [nn.Linear(128, 1, device="meta") for _ in range(num_layers)]
    group = OffloadGroup("blocks", "denoiser", layers, repeated=True)
    for num_that_fit in range(num_layers):
        streamed = Placement([group], num_that_fit * group.layer_bytes).streamed_layers(group)
        indices = [group.layers.index(layer) for layer in streamed]
        gaps = [later - earlier for earlier, later in pairwise([-1, *indices])]
        assert not gaps or sum(gaps) == num_layers
        assert max(gaps, default=0) <= 2 * min(gaps, default=0) + 1


@pytest.mark.fast
@torch.no_grad()
def test_a_new_placement_pins_only_the_layers_that_it_adds(cpu_as_gpu):
    """Midway through a move, the host holds the old placement's layers as well as the new one's."""
    group = OffloadGroup("blocks", "denoiser", [nn.Linear(128, 1) for _ in range(60)], repeated=True)
    store = HostStore(cpu_as_gpu, {}, "model")
    offloader = WeightOffloader([group], cpu_as_gpu, store)
    num_held_before = 0
    for num_that_fit in (26, 25, 27, 44, 43, 10, 59):
        placement = Placement([group], num_that_fit * group.layer_bytes)
        num_held_after = len(placement.offloaded_layers(group))
        offloader.vacate(placement)
        assert sum(map(store.holds, group.layers)) == max(num_held_before, num_held_after)
        offloader.occupy(placement)
        num_held_before = num_held_after


def test_a_schedule_seen_before_needs_no_modulation_weights(tiny, engine, cpu_as_gpu, tmp_path, monkeypatch):
    lora = write_lora(tmp_path / "a", random_lora(tiny, pattern="_mod"))
    plain = SMALL | {"prompt": "x"}
    distinct_requests = [plain, plain | {"lora": lora}, plain | {"width": 32}]
    requests = distinct_requests * 2
    expected = [engine.generate(**request).images for request in requests]

    forward = mock.create_autospec(ModulationLayers.forward, side_effect=ModulationLayers.forward)
    monkeypatch.setattr(ModulationLayers, "forward", forward)
    with forced_weight_budget(), omni_rt.Engine(tiny, device="cpu") as offloading:
        got = [offloading.generate(**request).images for request in requests]

    assert got == expected
    assert forward.call_count == len(distinct_requests) * 2  # for the image stream and the text stream


def test_the_cache_of_modulations_is_bounded_in_bytes(tiny, cpu_as_gpu, monkeypatch):
    forward = mock.create_autospec(ModulationLayers.forward, side_effect=ModulationLayers.forward)
    monkeypatch.setattr(ModulationLayers, "forward", forward)
    bytes_per_timestep = 2 * 2 * 6 * 64 * 4  # layers, streams, vectors, hidden_size, float32
    monkeypatch.setattr(denoiser, "MAX_CACHED_MODULATION_BYTES", 8 * bytes_per_timestep)

    with forced_weight_budget(), omni_rt.Engine(tiny, device="cpu") as offloading:

        def is_cached(num_steps):
            forward.reset_mock()
            offloading.generate("x", **SMALL | {"num_inference_steps": num_steps})
            return not forward.called

        # A schedule holds one timestep more than it has steps.
        assert [is_cached(num_steps) for num_steps in (2, 3, 2, 3)] == [False, False, True, True]
        assert [is_cached(num_steps) for num_steps in (6, 6, 3)] == [False, True, False]


@st.composite
def offload_groups(draw):
    """Up to five groups, whose layers take from 1 to 4 times 512 bytes."""
    groups = []
    for index in range(draw(st.integers(0, 5))):
        stage = draw(st.sampled_from("abc"))
        num_layers = draw(st.integers(0, 9))
        layer = nn.Linear(128, draw(st.integers(1, 4)), device="meta")
        repeated = draw(st.booleans())
        groups.append(OffloadGroup(str(index), stage, [layer] * num_layers, repeated))
    return groups


@pytest.mark.fast
@given(groups=offload_groups(), budget=st.integers(0, 80).map(lambda count: 512 * count))
def test_a_placement_keeps_to_its_budget_and_streams_no_step_that_it_need_not(groups, budget):
    sizes = Placement.weight_sizes(groups)
    assert sizes.minimum <= sizes.unstreamed <= sizes.resident
    assert sizes.resident == sum(len(group.layers) * group.layer_bytes for group in groups)

    placement = Placement(groups, budget)
    assert placement.device_bytes <= max(budget, sizes.minimum)
    if budget >= sizes.unstreamed:
        assert not any(placement.num_streamed(group) for group in groups if group.repeated)
    if budget >= sizes.resident:
        assert not placement.describe_groups(placement)


@pytest.mark.gpu
def test_two_ranks_of_one_gpu_stream_fp8_with_an_adapter(tiny, tmp_path):
    lora = write_lora(tmp_path / "a", random_lora(tiny))
    request = SMALL | {"prompt": "x", "lora": lora}
    # This copy's default image is so large that it leaves no memory for the weights.
    large = shutil.copytree(tiny, tmp_path / "large")
    (large / "card.json").write_text('{"defaults": {"height": 2048, "width": 2048}}')

    options = {"device": "cuda:0,cuda:0", "tensor_parallel_size": 2, "quantization": "fp8"}
    with pytest.warns(UserWarning, match="wait on the host"):
        offloading = omni_rt.Engine(large, **options, memory_limit_gib=0.4)
    with offloading:
        first = offloading.generate(**request).images[0]
        second = offloading.generate(**request).images[0]
    with omni_rt.Engine(tiny, quantization="fp8") as resident:
        expected = resident.generate(**request).images[0]

    assert first == second
    assert level_differences(first, expected).mean() < 8
