"""Each kernel at a model's shapes, beside its torch reference and the device's ceiling."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch

import omni_kernels
from omni_models.context import Context

from .report import Report, Row
from .timing import seconds_per_kernel
from .workload import GuidedStep, attention_rates, linear_rate, random_rows

TENSOR_SETS = 4
COPIED_BYTES = 2**28


class Case(NamedTuple):
    op: str
    shape: str
    elements_moved: int
    arguments: Callable[[], tuple[tuple[Any, ...], dict[str, Any]]]


def _memory_bound_cases(step: GuidedStep, context: Context) -> Iterator[Case]:
    new, rows, width = partial(random_rows, context), step.image_rows, step.config.width
    heads, dim = step.config.num_attention_heads, step.config.attention_head_dim
    yield Case(
        "modulated_norm",
        f"{rows} x {width}",
        4 * rows * width,
        lambda: (
            (new(rows, width), new(width), new(width)),
            {"update": new(rows, width), "gate": new(width)},
        ),
    )
    yield Case(
        "qk_norm_rope",
        f"{rows} x 3 x {heads} x {dim}",
        6 * rows * width,
        lambda: (
            (new(rows, 3, heads, dim), new(dim), new(dim), new(rows, dim // 2, 2).float()),
            {"out": new(rows, 3, heads, dim), "rows": torch.arange(rows, device=context.device).roll(64)},
        ),
    )
    pixels, channels = step.side**2, 96  # the autoencoder's last level
    yield Case(
        "rms_norm",
        f"{pixels} x {channels}",
        2 * pixels * channels,
        lambda: ((new(pixels, channels), new(channels)), {"silu": True}),
    )


def _measure(case: Case, context: Context, copy_rate: float, duration: float) -> Row:
    sets = [case.arguments() for _ in range(TENSOR_SETS)]
    functions = getattr(omni_kernels, case.op), import_module(f"omni_kernels.{case.op}").reference
    ours, reference = (
        seconds_per_kernel([partial(function, *a, **k) for a, k in sets], context.platform, duration)
        for function in functions
    )
    rate = case.elements_moved * context.dtype.itemsize / ours
    return {
        "op": case.op,
        "shape": case.shape,
        "ours_us": ours * 1e6,
        "torch_us": reference * 1e6,
        "GB/s": rate / 1e9,
        "percent_of_copy": 100 * rate / copy_rate,
    }


def run(steps: list[GuidedStep], context: Context, duration: float, report: Report) -> None:
    blocks = [random_rows(context, COPIED_BYTES // context.dtype.itemsize) for _ in range(2)]
    copy_rate = (
        2 * COPIED_BYTES / seconds_per_kernel([block.clone for block in blocks], context.platform, duration)
    )
    cases = [case for step in steps for case in _memory_bound_cases(step, context)]
    rows = [_measure(case, context, copy_rate, duration) for case in cases]
    report.add("Memory-bound kernels", [*rows, {"op": "copy", "shape": "256 MiB", "GB/s": copy_rate / 1e9}])
    report.add(
        "Attention over both branches, and the block's bare matrix products (TFLOP/s)",
        [
            {
                "side": step.side,
                "lengths": " + ".join(map(str, step.lengths)),
                **{name: rate / 1e12 for name, rate in attention_rates(step, context, duration).items()},
                "linear": linear_rate(step, context, duration) / 1e12,
            }
            for step in steps
        ],
    )
