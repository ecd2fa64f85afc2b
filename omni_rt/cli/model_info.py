"""What `omni-rt info MODEL` prints: the memory and disk that a model needs, with no weights fetched."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from omni_models.checkpoint.hub_header import header_copies
from omni_models.memory.weight_cache import cache_folder, room_for_cache
from omni_models.runtime.footprint import Footprint
from omni_rt.engine.footprints import Hardware, footprint_of, footprints_by_mode, measure_hardware
from omni_rt.engine.options import check_engine_options, weight_files
from omni_rt.engine.plan import GIB, Plan

from .assumed_card import ASSUMPTIONS, assume_card, needs_assumed_card
from .command import flag_name

PROCESS_BYTES = int(1.2 * GIB)  # of the host's memory: Python, torch and a GPU's libraries


def describe_model(model: str, options: Mapping[str, Any]) -> str:
    """With no `quantization` among the engine's `options`, it compares the modes and recommends one."""
    if needs_assumed_card(options):
        cpu_plan, download_bytes = _plan_from_headers(model, {**options, "device": "cpu"})
        plan, hardware = assume_card(cpu_plan)
        place = f"an assumed CUDA card of {options['memory_limit_gib']:g} GiB"
        notes = [ASSUMPTIONS]
    else:
        plan, download_bytes = _plan_from_headers(model, options)
        hardware = measure_hardware(plan)
        place = f"{plan.devices[0]} ({hardware.platform.describe()})"
        notes = []
    defaults = plan.model.defaults
    lines = [
        f"{model} on {place}, with {_gib(hardware.device_bytes)} to use",
        *notes,
        f"to download: {_gib(download_bytes)}",
        f"memory for each rank, with one {defaults['width']}x{defaults['height']} request:",
    ]
    if plan.quantization is None:
        lines += _compare_modes(model, plan, hardware)
    else:
        footprint = footprint_of(plan, plan.quantization, hardware)
        lines += _describe_mode(plan, plan.quantization, footprint, hardware.device_bytes)
    return "\n".join(lines)


def _plan_from_headers(model: str, options: Mapping[str, Any]) -> tuple[Plan, int]:
    """Return a plan that can be sized but not loaded, and the bytes that loading would download."""
    files = weight_files(check_engine_options(options))
    with header_copies() as copies:
        plan = Plan.make(model, {**options, **copies.stand_ins_for(files)})
    paths = [path for file in plan.model.checkpoint.overrides.values() for path in file.paths]
    download_bytes = plan.model.download_bytes() + sum(copies.download_bytes.get(path, 0) for path in paths)
    return replace(plan, options=plan.options | files), download_bytes


def _gib(nbytes: int) -> str:
    return f"{nbytes / GIB:.1f} GiB"


def _obstacle(plan: Plan, footprint: Footprint, free_bytes: int) -> str | None:
    """Why a default request could not run, if it could not."""
    if footprint.min_device_bytes > free_bytes:
        return f"it needs at least {_gib(footprint.min_device_bytes)} on the device"
    cache_bytes = footprint.host.cache_bytes * plan.parallel.tp
    disk_bytes = room_for_cache(cache_folder()) if cache_bytes else 0
    if cache_bytes > disk_bytes:
        return f"it needs {_gib(cache_bytes)} in {cache_folder()}, which has room for {_gib(disk_bytes)}"
    return None


def _describe_mode(plan: Plan, mode: str | None, footprint: Footprint, free_bytes: int) -> Iterator[str]:
    label = mode or str(plan.dtype).removeprefix("torch.")
    if not plan.model.effective_quantizations:
        label = "as the files are"
    obstacle = _obstacle(plan, footprint, free_bytes)
    if obstacle is not None:
        yield f"  {label}: does not fit; {obstacle}"
        return
    placement = footprint.placement
    host_bytes = footprint.peak_pinned_bytes + PROCESS_BYTES
    needs = f"{_gib(footprint.device_bytes)} on the device, {_gib(host_bytes)} on the host"
    yield f"  {label}: {needs}{'; streams weights at every step' if placement.streams_steps else ''}"
    for group in placement.describe_groups(footprint.prior_placement):
        yield f"    {group}"
    if footprint.host.in_files:
        yield f"    {footprint.host.describe_files(cache_folder())}"


def _compare_modes(model: str, plan: Plan, hardware: Hardware) -> Iterator[str]:
    free_bytes = hardware.device_bytes
    footprints = footprints_by_mode(plan, hardware)
    for mode, footprint in footprints.items():
        yield from _describe_mode(plan, mode, footprint, free_bytes)

    fitting = [mode for mode, each in footprints.items() if _obstacle(plan, each, free_bytes) is None]
    if not fitting:
        yield "no mode fits"
        return
    unstreamed = [mode for mode in fitting if not footprints[mode].placement.streams_steps]
    best_mode = unstreamed[0] if unstreamed else fitting[-1]  # the most exact, or else the smallest
    command = ["omni-rt", "generate", "a tea house at dusk", "--model", model]
    for name, value in (plan.options | {"quantization": best_mode}).items():
        if value is not None:
            command += [flag_name(name), str(value)]
    if min(plan.model.input_image_counts) > 0:
        command += ["--image", "input.png"]
    yield f"run: {shlex.join(command)}"
