"""Weights that fit neither the device nor the host's memory wait in files, and no bit changes."""

import os
import shutil
import threading
import weakref
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import omni_rt
from internals import budget_of, host_plan_of, record_calls, tp_rank_context
from marks import GPU
from offloading import forced_weight_budget, limit_pinning
from omni_models.families.registry import open_model
from omni_models.memory.budget import Budget
from omni_models.memory.host_plan import pinnable_bytes
from omni_models.memory.host_store import HostStore
from omni_models.memory.weight_cache import CacheEntry
from omni_models.runtime import loader
from omni_models.runtime.context import RuntimeContext
from omni_models.runtime.parallel import ParallelConfig, ProcessGroups
from omni_platforms.collectives import ProcessGroup
from omni_platforms.cpu import Cpu
from omni_platforms.staging import StagingBuffers
from omni_rt.engine.errors import RanksOutOfSyncError
from weight_files import REQUEST, draw

GIB = 2**30
QUANTIZED = {"device": "cpu", "quantization": "int8"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, cpu_as_gpu):
    """The cache's folder, on a host that can pin nothing."""
    monkeypatch.setenv("OMNI_RT_CACHE_ROOT", str(tmp_path / "cache"))
    limit_pinning(monkeypatch, 0)
    return tmp_path / "cache/weights"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def change_the_denoiser(folder, in_place):
    """As a fine-tune would: the same names and sizes, and even the same mtime unless it is `in_place`."""
    other = folder / "other"
    for path in (folder / "transformer").glob("*.safetensors"):
        stat = path.stat()
        save_file({name: -weight for name, weight in load_file(path).items()}, other, {"format": "pt"})
        assert other.stat().st_size == stat.st_size
        if in_place:
            path.write_bytes(other.read_bytes())
        else:
            os.utime(other, ns=(stat.st_atime_ns, stat.st_mtime_ns))
            other.replace(path)


def draw_from_files(folder, **options):
    with forced_weight_budget():
        return draw(folder, **options)


def picture_of(engine):
    return engine.generate(**REQUEST).images[0]


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("quantization", [pytest.param(None, marks=pytest.mark.long), "int4"])
def test_moving_between_the_device_pinned_memory_and_files_changes_no_bit(
    family, device, quantization, monkeypatch
):
    options = {"device": device, "quantization": quantization}
    with omni_rt.Engine(family.checkpoint, **options) as engine:
        expected = engine.generate(**family.request)
    with forced_weight_budget(), omni_rt.Engine(family.checkpoint, **options) as engine:
        offloaded_bytes = sum(layer.nbytes for layer in host_plan_of(engine).in_files)

    pinnable_bytes = offloaded_bytes * 15 // 16  # Most of what tiny Bagel offloads is one swapped layer.
    limit_pinning(monkeypatch, pinnable_bytes)
    plans = []
    with forced_weight_budget() as weight_budget, omni_rt.Engine(family.checkpoint, **options) as engine:
        for fraction in (0, 0.9, 0, 1):
            weight_budget.fraction = fraction
            result = engine.generate(**family.request)
            assert (result.images, result.text) == (expected.images, expected.text)
            plans.append(host_plan_of(engine))
    assert [bool(plan.in_files) for plan in plans] == [True, False, True, False]
    assert all(plan.pinned_bytes <= pinnable_bytes for plan in plans)
    assert plans[0].pinned


def test_weights_that_return_to_the_device_are_unpinned_before_others_are_pinned(tiny, monkeypatch):
    with forced_weight_budget(), omni_rt.Engine(tiny, device="cpu") as engine:
        pinnable_bytes = sum(layer.nbytes for layer in host_plan_of(engine).in_files) // 2
    limit_pinning(monkeypatch, pinnable_bytes)
    pinned_bytes = []
    pin = HostStore._pin

    def pin_and_count(store, layer):
        pin(store, layer)
        pinned_bytes.append(sum(each.nbytes for each in list(store._pinned)))

    monkeypatch.setattr(HostStore, "_pin", pin_and_count)
    with forced_weight_budget() as weight_budget, omni_rt.Engine(tiny, device="cpu") as engine:
        for fraction in (0.2, 0, 0.5, 0, 0.8):
            weight_budget.fraction = fraction
            picture_of(engine)
            assert set(budget_of(engine)._store._pinned) == set(host_plan_of(engine).pinned)
    assert 0 < max(pinned_bytes) <= pinnable_bytes


def test_weights_that_run_as_they_are_stored_are_neither_loaded_nor_cached(tiny, cache, monkeypatch):
    expected = draw(tiny)
    loaded = record_calls(monkeypatch, loader, "_fill", lambda call: call.name)
    with forced_weight_budget(), omni_rt.Engine(tiny, device="cpu") as engine:
        assert picture_of(engine) == expected
    assert "transformer_blocks.1.attn.to_q.bias" in loaded
    assert "transformer_blocks.1.attn.to_q.weight" not in loaded
    assert not cache.exists()


def test_the_start_says_what_it_reads_from_files(tiny, cache):
    with pytest.warns(UserWarning, match="wait on the host") as caught:
        omni_rt.Engine(tiny, **QUANTIZED, memory_limit_gib=0.01).close()
    assert f"GiB from the checkpoint's files and 0.0 GiB from a cache in {cache}" in str(caught[0].message)


def test_loading_holds_one_of_the_cached_layers_at_a_time(tiny, monkeypatch):
    def count_in_memory(call):
        return sum(layer.has_values for layer in call.self.plan.in_files)

    counts = record_calls(monkeypatch, HostStore, "filling", count_in_memory)
    draw_from_files(tiny, **QUANTIZED)
    assert len(counts) > 1
    assert set(counts) == {0}


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a flipped bit": flip_a_bit,
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": lambda path: path.unlink(),
    "another layer's": lambda path: shutil.copy(max(path.parent.iterdir()), path),
}


def test_a_later_start_rebuilds_only_what_is_damaged(tiny, cache, monkeypatch):
    expected = draw(tiny, **QUANTIZED)
    assert draw_from_files(tiny, **QUANTIZED) == expected
    written = record_calls(monkeypatch, CacheEntry, "write", lambda call: call.self.path)
    assert draw_from_files(tiny, **QUANTIZED) == expected
    assert written == []

    victim = min(cache.iterdir())
    for name, damage in DAMAGE.items():
        written.clear()
        damage(victim)
        assert draw_from_files(tiny, **QUANTIZED) == expected, name
        assert written == [victim], name


def test_a_changed_checkpoint_or_version_replaces_its_stale_entries(folder, cache, monkeypatch):
    before = draw_from_files(folder, **QUANTIZED)
    entries = set(cache.iterdir())
    change_the_denoiser(folder, in_place=False)
    assert draw_from_files(folder, **QUANTIZED) == draw(folder, **QUANTIZED) != before
    assert set(cache.iterdir()) == entries

    written = record_calls(monkeypatch, CacheEntry, "write", lambda call: call.self.path)
    monkeypatch.setattr("omni_models.memory.weight_cache._code_digest", lambda: "a later release")
    draw_from_files(folder, **QUANTIZED)
    assert set(written) == entries


def test_modes_of_the_same_size_do_not_share_entries(tiny):
    for mode in ("int8", "fp8-all"):
        assert draw_from_files(tiny, quantization=mode) == draw(tiny, quantization=mode)


def test_deleting_the_cache_and_the_checkpoint_does_a_running_engine_no_harm(folder, cache):
    with forced_weight_budget(), omni_rt.Engine(folder, **QUANTIZED) as engine:
        expected = picture_of(engine)
        shutil.rmtree(cache)
        shutil.rmtree(folder)
        assert picture_of(engine) == expected


def test_writing_over_a_file_in_use_is_an_error_and_never_another_picture(folder):
    with forced_weight_budget(), omni_rt.Engine(folder, device="cpu") as engine:
        change_the_denoiser(folder, in_place=True)
        with pytest.raises(omni_rt.CheckpointError, match="was changed while the engine used it"):
            picture_of(engine)


def test_a_rank_that_cannot_read_its_file_stops_the_engine_as_the_others_wait_for_it(folder):
    with forced_weight_budget(), omni_rt.Engine(folder, device="cpu") as engine:
        engine._core._scheduler._runner._groups = ProcessGroups(world=ProcessGroup(size=2))
        change_the_denoiser(folder, in_place=True)
        with pytest.raises(omni_rt.EngineError, match="was changed while the engine used it") as caught:
            picture_of(engine)
        assert isinstance(caught.value.__cause__, RanksOutOfSyncError)
        assert engine.closed


def test_a_file_that_is_written_over_while_a_layer_leaves_gives_no_other_picture(folder, monkeypatch):
    """A tensor-parallel rank's layers lie partly in the checkpoint, and partly in the cache."""
    with forced_weight_budget() as weight_budget:
        weight_budget.fraction = 1
        context = tp_rank_context(0, 2)
        open_model(str(folder)).load(context)
    offloader = context.budget._offloader
    layer = offloader._layers[0]
    files = offloader._store._files
    record_calls(monkeypatch, CacheEntry, "write", lambda call: change_the_denoiser(folder, in_place=True))
    files.add(layer)
    with pytest.raises(omni_rt.CheckpointError, match="was changed while the engine used it"):
        files.read(layer, torch.empty(layer.nbytes, dtype=torch.uint8))


def test_memory_is_unpinned_only_on_a_thread_that_has_the_device(tiny, monkeypatch):
    """On any other thread, CUDA would start a context on device 0 to do it."""
    thread = threading.local()
    had_device = []

    @contextmanager
    def activated(self):
        thread.depth = getattr(thread, "depth", 0) + 1
        yield
        thread.depth -= 1

    def pinned(self, size):
        buffer = torch.empty(size, dtype=torch.uint8)
        weakref.finalize(buffer.untyped_storage(), lambda: had_device.append(getattr(thread, "depth", 0) > 0))
        return buffer

    monkeypatch.setattr(Cpu, "activated", activated)
    monkeypatch.setattr(Cpu, "pinned", pinned)
    limit_pinning(monkeypatch, GIB)
    with forced_weight_budget() as weight_budget:
        weight_budget.fraction = 0.5
        with omni_rt.Engine(tiny, device="cpu") as engine:
            limit_pinning(monkeypatch, 0)
            weight_budget.fraction = 0
            picture_of(engine)
            assert set(had_device) == {True}


@pytest.fixture
def entry(cache):
    return CacheEntry.describing(cache, "a layer", "a version", nbytes=8)


def test_what_a_killed_writer_left_is_removed_by_the_next(entry, cache):
    killed = mock.patch.object(Path, "replace", side_effect=SystemExit)
    with killed, mock.patch.object(Path, "unlink"), pytest.raises(SystemExit):
        entry.write([torch.ones(2)])
    assert len(list(cache.iterdir())) == 1
    entry.write([torch.ones(2)])
    assert list(cache.iterdir()) == [entry.path]


def test_a_writer_that_another_overtakes_shares_its_file(entry, cache):
    """Replicas write the same entries at once. A file for each would fill the disk and the page cache."""
    files = []

    def slow_tensors():
        files.append(entry.write([torch.ones(2)]))
        yield torch.ones(2)

    files.append(entry.write(slow_tensors()))
    assert files[0].stat.st_ino == files[1].stat.st_ino
    assert list(cache.iterdir()) == [entry.path]


def test_an_entry_that_windows_will_not_replace_as_it_is_open_is_used(entry):
    first = entry.write([torch.ones(2)])
    with mock.patch.object(Path, "replace", side_effect=PermissionError(13, "Access is denied")):
        assert entry.write([torch.ones(2)]).stat.st_ino == first.stat.st_ino


@pytest.mark.parametrize("in_place", [False, True])
def test_layers_that_leave_the_device_after_their_file_has_changed_go_to_the_cache(folder, cache, in_place):
    with forced_weight_budget() as weight_budget:
        weight_budget.fraction = 1
        with omni_rt.Engine(folder, device="cpu") as engine:
            expected = picture_of(engine)
            change_the_denoiser(folder, in_place)
            weight_budget.fraction = 0
            assert picture_of(engine) == expected
    assert list(cache.iterdir())


def test_a_cache_that_cannot_be_written_is_named(tiny, cache):
    cache.parent.write_text("a file, where a folder should be")
    with pytest.raises(omni_rt.EngineError, match=r"cannot be written to .*weights.*OMNI_RT_CACHE_ROOT"):
        draw_from_files(tiny, **QUANTIZED)


def test_a_write_that_fails_leaves_no_file_and_the_engine_goes_on(tiny, cache):
    with forced_weight_budget() as weight_budget:
        weight_budget.fraction = 1
        with omni_rt.Engine(tiny, **QUANTIZED) as engine:
            expected = picture_of(engine)
            weight_budget.fraction = 0
            disk_full = mock.patch("zlib.crc32", side_effect=OSError(28, "No space left on device"))
            with disk_full, pytest.raises(omni_rt.EngineError, match="No space left on device"):
                picture_of(engine)
            assert not list(cache.iterdir())
            assert picture_of(engine) == expected


def test_files_are_uploaded_through_staging_buffers_in_chunks(tiny, monkeypatch):
    expected = draw(tiny, **QUANTIZED)

    def staging_buffers(self, num_buffers, buffer_bytes):
        return StagingBuffers(self.device, num_buffers, buffer_bytes, self.pinned, self.record_event)

    monkeypatch.setattr(Cpu, "staging_buffers", staging_buffers)
    monkeypatch.setattr("omni_models.memory.file_store.STAGING_BUFFER_BYTES", 3000)
    sizes = record_calls(monkeypatch, StagingBuffers, "copy_to", lambda call: call.target.nbytes)
    assert draw_from_files(tiny, **QUANTIZED) == expected
    assert max(sizes) == 3000


@pytest.mark.parametrize("rank", [0, 1])
def test_a_tensor_parallel_rank_reads_its_rows_from_the_checkpoint_and_caches_its_columns(tiny, rank):
    def load(fraction):
        context = tp_rank_context(rank, 2)
        with forced_weight_budget() as weight_budget:
            weight_budget.fraction = fraction
            open_model(str(tiny)).load(context)
        return context.budget

    resident = load(fraction=1)._offloader
    offloaded = load(fraction=0)._offloader
    plan = offloaded._store.plan
    assert plan.checkpoint_bytes > plan.cache_bytes > 0
    for expected, layer in zip(resident._layers, offloaded._layers, strict=True):
        offloaded._before_forward(layer)
        for expected_weight, weight in zip(expected.weights, layer.weights, strict=True):
            assert torch.equal(weight.tensor, expected_weight.tensor)


@pytest.mark.parametrize("host_free_gib", [13, 60])
def test_int4_on_a_small_card_pins_what_every_step_reads_and_needs_no_cache(
    tiny, host_free_gib, cpu_as_gpu, monkeypatch
):
    monkeypatch.setattr(Cpu, "free_memory", lambda self: host_free_gib * GIB)
    monkeypatch.setattr(Cpu, "why_no_triton", lambda self: None)  # for a GPU's `scratch_bytes`
    model = open_model("Qwen/Qwen-Image", dummy=True)
    model.checkpoint.folder = tiny  # so that the weights are taken to be in files
    budget = Budget(max_pinned_bytes=pinnable_bytes())
    context = RuntimeContext(cpu_as_gpu, torch.bfloat16, "sdpa", quantization="int4", budget=budget)
    plan = model.footprint(context, ParallelConfig(), free_bytes=7 * GIB).host
    assert plan.cache_bytes == 0
    assert not plan.reads_steps
    if host_free_gib == 13:
        assert plan.pinned_bytes < 7 * GIB
    else:
        assert not plan.in_files
