"""Time and memory under quantization and memory limits, and with a LoRA adapter or the step cache."""

import tempfile
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

import omni_rt
from omni_bench.families.base import DiffusersFamily
from omni_bench.measure.report import Row
from omni_bench.measure.requests import SHORT_STEPS, Mode, mode_figures
from omni_bench.measure.timing import median_interval, now
from omni_bench.measure.workload import PROMPT_DIGITS, GuidedStep, digit_prompt, guided_request
from omni_bench.suites.setup import Setup

from . import beside_torchao
from .errors import error_columns
from .requests import Effort

LORA_RANK = 64
LORA_REQUESTS = 4
# These are the settings that Qwen-Image-Lightning's adapters are made for.
LIGHTNING_OPTIONS: dict[str, Any] = {
    "num_inference_steps": SHORT_STEPS,
    "guidance_scale": 1,
    "extra_args": {"flow_shift": 3},
}
SKIP_MOST_STEPS: dict[str, Any] = {"num_inference_steps": 20, "cache_threshold": 1e9}
LARGE_IMAGE_STEPS = 2  # Only the peak memory of that request is reported.


def modes_title(num_steps: int, step: GuidedStep) -> str:
    return (
        f"Other modes: {step.guidance_with_article} request of {num_steps} steps, on a schedule seen before"
    )


def _random_lora(model: Any) -> dict[str, Tensor]:
    """An adapter for the same layers as Lightning's: those of the blocks, except the modulation."""
    tensors = {}
    for name, (out_features, in_features) in model.adaptable_shapes.items():
        if "blocks" in name and "_mod" not in name:
            tensors[f"{name}.lora_down.weight"] = torch.randn(LORA_RANK, in_features).div_(100).bfloat16()
            tensors[f"{name}.lora_up.weight"] = torch.randn(out_features, LORA_RANK).div_(100).bfloat16()
    return tensors


def _time_lora(model: Any, options: dict[str, Any]) -> Row:
    """Time the first request with an adapter, which loads it, and the median of the later ones."""
    with tempfile.NamedTemporaryFile(suffix=".safetensors") as file:
        save_file(_random_lora(model), file.name)
        options = options | LIGHTNING_OPTIONS | {"lora": file.name}
        start = now()
        request_ends = []
        for index in range(LORA_REQUESTS):
            options["prompt"] = digit_prompt(PROMPT_DIGITS - index)
            omni_rt.generate(**options)
            request_ends.append(now())
    return {"lora_first_s": request_ends[0] - start, "lora_request_s": median_interval(request_ends)}


def _skipped_step_ms(options: dict[str, Any]) -> float:
    """When the step cache skips most steps, the median step is a skipped one."""
    step_ends: list[float] = []

    def record_step_end(progress: omni_rt.Progress) -> None:
        if progress.stage == "denoise":
            step_ends.append(now())

    result = omni_rt.generate(**options | SKIP_MOST_STEPS, on_progress=record_step_end)
    assert result.skipped_steps > len(step_ends) / 2, "most steps must be skipped"
    return 1e3 * median_interval(step_ends)


def _add_errors_and_fp8_peer(setup: Setup, lossy_rows: list[Row], effort: Effort) -> None:
    family = setup.family
    step = setup.steps[0]
    quantizations = {row["quantization"] for row in lossy_rows}
    errors = error_columns(family, step, quantizations, setup.context)
    fp8_peer: Row = {}
    if isinstance(family, DiffusersFamily) and effort.times_compiled_peers:
        fp8_peer = beside_torchao.time_peer(family, step, effort.peer_steps, setup.context)
    for row in lossy_rows:
        row |= errors[row["quantization"]] | fp8_peer
        if "torchao_ms" in row:
            row["vs_torchao"] = row["torchao_ms"] / row["step_ms"]


def time_modes(
    setup: Setup, modes: list[Mode], effort: Effort, peer_row: Row, large_size: dict[str, int]
) -> None:
    """Report a row for each mode, at the first size. A mode with a limit also makes any `large_size`.

    `peer_row` has the step times of the unquantized peers at that size.
    """
    num_steps = effort.num_steps
    compiled_peer_ms = peer_row.get("repaired_ms", peer_row.get("compiled_ms"))
    model = setup.family.model
    step = setup.steps[0]
    rows = []
    for mode in modes:
        row = mode_figures(setup.engine_options, mode, step, num_steps)
        if compiled_peer_ms is not None:
            row["vs_compiled"] = compiled_peer_ms / row["step_ms"]
        if "fa3_ms" in peer_row:
            row["vs_fa3"] = peer_row["fa3_ms"] / row["step_ms"]

        options = setup.engine_options | mode._asdict() | guided_request(step, num_steps)
        has_limit = mode.memory_limit_gib is not None
        if not has_limit and model.supports_lora:
            row |= _time_lora(model, options)
            row["skipped_step_ms"] = _skipped_step_ms(options)
        if has_limit and large_size:
            options |= {**large_size, "num_inference_steps": LARGE_IMAGE_STEPS}
            row["large_GiB"] = omni_rt.generate(**options).peak_memory_mb / 1024
        omni_rt.close()
        rows.append(row)
    # Our times are saved first: the FP8 peer can take minutes, and a compile that is cut off can hold memory.
    setup.report.add(modes_title(num_steps, step), rows)
    if lossy_rows := [row for row in rows if row["quantization"]]:
        with setup.context.platform.activated():
            _add_errors_and_fp8_peer(setup, lossy_rows, effort)
        setup.report.add(modes_title(num_steps, step), rows)
