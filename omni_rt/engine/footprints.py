"""What a plan would take in each number format, and which settings suit the hardware."""

from math import ceil
from typing import NamedTuple

import torch

from omni_models.memory.budget import Budget, available_bytes
from omni_models.memory.host_plan import pinnable_bytes
from omni_models.runtime.context import RuntimeContext
from omni_models.runtime.footprint import Footprint
from omni_platforms import Platform, platform_of

from .plan import GIB, Plan


class MemoryShare(NamedTuple):
    """One rank's part of the memory that was free before any rank of the engine loaded."""

    device_bytes: int
    pinned_bytes: int  # of the host's memory, for offloaded weights


class Hardware(NamedTuple):
    """What a footprint is predicted for: one rank's device, and its share of the memory."""

    platform: Platform
    device_bytes: int
    pinned_bytes: float


def measure_share(plan: Plan, device: torch.device) -> MemoryShare:
    """Divide what is free now among the plan's ranks. None of them may have loaded its weights yet."""
    return MemoryShare(
        device_bytes=available_bytes(
            platform_of(device), plan.memory_limit_bytes, plan.devices.count(device)
        ),
        pinned_bytes=_pinned_share(plan),
    )


def _pinned_share(plan: Plan) -> int:
    return pinnable_bytes() // len(plan.devices)


def measure_hardware(plan: Plan) -> Hardware:
    """What the first rank would have, if it were started now."""
    return Hardware(platform_of(plan.devices[0]), *measure_share(plan, plan.devices[0]))


def footprint_of(plan: Plan, quantization: str | None, hardware: Hardware) -> Footprint:
    budget = Budget(max_pinned_bytes=hardware.pinned_bytes)
    context = RuntimeContext(hardware.platform, plan.dtype, "sdpa", quantization=quantization, budget=budget)
    return plan.model.footprint(context, plan.parallel, hardware.device_bytes)


def footprints_by_mode(plan: Plan, hardware: Hardware) -> dict[str | None, Footprint]:
    """For each `quantization` that suits the device and the files, from the most exact to the smallest."""
    has_fp8 = hardware.platform.has_fp8
    modes = [mode for mode in plan.model.effective_quantizations if has_fp8 or not mode.startswith("fp8")]
    footprints = {mode: footprint_of(plan, mode, hardware) for mode in [None, *modes]}
    return dict(sorted(footprints.items(), key=lambda item: -item[1].weight_bytes))


def advice_against_streaming(plan: Plan, free_bytes: int) -> str:
    """Name a setting with which no weights would be streamed at every step."""
    hardware = Hardware(platform_of(plan.devices[0]), free_bytes, _pinned_share(plan))
    footprints = footprints_by_mode(plan, hardware)
    for mode, footprint in footprints.items():
        if mode is not None and footprint.unstreamed_device_bytes <= free_bytes:
            return f"quantization={mode!r} would avoid that"
    needed_bytes = footprint_of(plan, plan.quantization, hardware).unstreamed_device_bytes
    needed_gib = ceil(10 * needed_bytes / GIB) / 10
    if plan.memory_limit_bytes is not None and plan.memory_limit_bytes < needed_bytes:
        return f"memory_limit_gib={needed_gib:g} would avoid that, if the device has as much free"
    return f"{needed_gib:g} GiB of free device memory would avoid that"
