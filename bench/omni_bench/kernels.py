"""Each kernel at a model's shapes, beside its torch reference and the device's ceiling."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch

import omni_kernels
from omni_kernels.samples import Sample
from omni_models.context import Context
from omni_models.tokens.language_model import LanguageConfig

from .report import Report, Row
from .timing import seconds_per_kernel
from .workload import GuidedStep, attention_rates, copy_rate, language_shapes, linear_rate, random_rows

TENSOR_SETS = 4
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Case(NamedTuple):
    op: str
    shape: str
    elements_moved: int
    arguments: Callable[[], Arguments]


def _memory_bound_cases(step: GuidedStep, context: Context) -> Iterator[Case]:
    new, rows, width = partial(random_rows, context), step.image_rows, step.width
    heads, _, dim = step.heads
    yield Case(
        "modulated_norm",
        f"{rows} x {width}",
        4 * rows * width,
        lambda: (
            (new(rows, width), new(width), new(width)),
            {"update": new(rows, width), "gate": new(width)},
        ),
    )
    places = torch.arange(rows, device=context.device).roll(64)
    yield Case(
        "qk_norm_rope",
        f"{rows} x 3 x {heads} x {dim}",
        6 * rows * width,
        lambda: (
            (*new(rows, 3, heads, dim).unbind(1), new(rows, dim // 2, 2).float()),
            {
                "q_to": (new(rows, heads, dim), places),
                "kv_to": (new(rows, 2, heads, dim), places),
                "norm": omni_kernels.HeadNorm("rms", new(dim), new(dim)),
            },
        ),
    )
    pixels, channels = prod(step.size), 96  # Qwen-Image's autoencoder, at its last level
    yield Case(
        "rms_norm",
        f"{pixels} x {channels}",
        2 * pixels * channels,
        lambda: ((new(pixels, channels), new(channels)), {"silu": True}),
    )


def _map_case(step: GuidedStep, context: Context) -> Case:
    """It reads the map three times: for the mean, for the variance and for the result."""
    new, pixels, channels = partial(random_rows, context), prod(step.size), 128
    return Case(
        "group_norm",
        f"{pixels} x {channels}",
        4 * pixels * channels,
        lambda: ((new(pixels, channels), new(channels), new(channels)), {"silu": True}),
    )


def _decoding_cases(config: LanguageConfig, context: Context) -> Iterator[Case]:
    """A layer's four products, with all that is folded into each."""
    new = partial(random_rows, context)

    def arguments(rows: int, outputs: int, inputs: int, normed: bool, gated: bool) -> Arguments:
        folded = (
            {"norm": new(inputs), "update": new(rows, inputs), "update_weight": new(inputs)} if normed else {}
        )
        return (new(rows, inputs), new(outputs, inputs) / 50), {**folded, "gated": gated}

    folds = [(True, False), (False, False), (True, True), (False, False)]
    products = [(*shape, *fold) for shape, fold in zip(language_shapes(config), folds, strict=True)]
    for rows in (1, 16):
        for product in products:
            shape = "{} x {} x {}".format(rows, *product[:2])
            yield Case("fused_linear", shape, prod(product[:2]), partial(arguments, rows, *product))


def _measure(case: Case, context: Context, ceiling: float, duration: float) -> Row:
    sets = [Sample(case.op, case.shape, *case.arguments()) for _ in range(TENSOR_SETS)]
    ours, reference = (
        seconds_per_kernel(
            [partial(function, *s.arguments, **s.options) for s in sets], context.platform, duration
        )
        for function in (sets[0].function, sets[0].reference)
    )
    rate = case.elements_moved * context.dtype.itemsize / ours
    return {
        "op": case.op,
        "shape": case.shape,
        "ours_us": ours * 1e6,
        "torch_us": reference * 1e6,
        "GB/s": rate / 1e9,
        "percent_of_copy": 100 * rate / ceiling,
    }


def run(
    steps: list[GuidedStep],
    language: LanguageConfig | None,
    context: Context,
    duration: float,
    report: Report,
) -> None:
    ceiling = copy_rate(context, duration)
    cases = [case for step in steps for case in _memory_bound_cases(step, context)]
    cases += [_map_case(step, context) for step in steps[:1]]
    cases += _decoding_cases(language, context) if language else []
    rows = [_measure(case, context, ceiling, duration) for case in cases]
    report.add("Memory-bound kernels", [*rows, {"op": "copy", "shape": "256 MiB", "GB/s": ceiling / 1e9}])
    report.add(
        "Attention over both branches, and the block's bare matrix products (TFLOP/s)",
        [
            {
                "size": step.label,
                "lengths": " + ".join(map(str, step.keys)),
                **{name: rate / 1e12 for name, rate in attention_rates(step, context, duration).items()},
                "linear": linear_rate(step, context, duration) / 1e12,
            }
            for step in steps
        ],
    )
