"""Whole requests through `omni_rt.generate`, beside the floor and diffusers on the same device."""

import time
from dataclasses import dataclass
from itertools import count, pairwise
from statistics import median
from typing import Any

import torch

import omni_rt
from omni_models.context import Context

from . import prior
from .families import Family
from .families.glm_image import GlmFamily
from .report import Report, Row
from .timing import free, seconds_per_call
from .workload import GuidedStep, floor_seconds, noise_pictures, random_rows

PROMPT_DIGITS = 59  # a digit is always one token; Qwen-Image's template makes that 64
SHORT_STEPS = 4  # a new shape's cost would drown in the drift of a long request
PEER_WARM_STEPS = 3
PEER_TOKENS_A_STEP = 6


@dataclass(frozen=True)
class Effort:
    steps: int
    repeats: int
    peer_steps: int
    compiled: bool
    new_shapes: bool


def _request(options: dict[str, Any], step: GuidedStep, steps: int, digits: int) -> Row:
    options = options | {
        "width": step.size[0],
        "height": step.size[1],
        "num_inference_steps": steps,
        "seed": 0,
    }
    sources = noise_pictures(step.size, step.sources) or None
    started = time.perf_counter()
    result = omni_rt.generate("7" * digits, **options, image=sources)
    assert result.request["guidance_scale"] > 1
    return {
        "size": step.label,
        **{name: tokens for name, tokens in result.usage.items() if name != "image_tokens"},
        "request_s": time.perf_counter() - started,
        **{f"{stage}_s": seconds for stage, seconds in result.stage_durations.items()},
        "peak_GiB": result.peak_memory_mb / 1024,
    }


def _time_ours(options: dict[str, Any], steps: list[GuidedStep], effort: Effort, report: Report) -> list[Row]:
    def surprise(what: str, step: GuidedStep, digits: int) -> Row:
        first, again = (_request(options, step, SHORT_STEPS, digits)["request_s"] for _ in range(2))
        return {
            "what": what,
            "size": step.label,
            "first_s": first,
            "again_s": again,
            "added_s": first - again,
        }

    first = _request(options, steps[0], SHORT_STEPS, PROMPT_DIGITS)
    first["load_s"] = first.pop("request_s") - sum(s for name, s in first.items() if name.endswith("_s"))
    report.add(f"Loading, and the first request ({SHORT_STEPS} steps, with compiling)", [first])
    unseen_lengths = count(PROMPT_DIGITS + 1)
    requests, surprises = [], []
    for step in steps:
        if effort.new_shapes and step is not steps[0]:
            surprises.append(surprise("new size", step, PROMPT_DIGITS))
        requests += [
            _request(options, step, effort.steps, next(unseen_lengths)) for _ in range(effort.repeats)
        ]
        if effort.new_shapes:
            surprises.append(surprise("new prompt length", step, 200 + next(unseen_lengths)))
    omni_rt.close()
    kind = f"edits of {steps[0].sources} source(s)" if steps[0].sources else "requests"
    report.add(f"Guided {kind} of {effort.steps} steps, each with a prompt length not seen before", requests)
    if surprises:
        report.add(f"What a new shape adds to a request of {SHORT_STEPS} steps", surprises)
    return requests


def _peer_step(family: Family, pipeline: Any, step: GuidedStep, timed_steps: int, context: Context) -> float:
    times = []

    def note_time(*arguments: Any) -> dict[str, Any]:
        context.platform.synchronize()
        times.append(time.perf_counter())
        return {}

    pipeline(
        **family.their_steps(step, context),
        width=step.size[0],
        height=step.size[1],
        num_inference_steps=PEER_WARM_STEPS + timed_steps,
        output_type="latent",
        callback_on_step_end=note_time,
    )
    return median(later - earlier for earlier, later in pairwise(times[PEER_WARM_STEPS - 1 :]))


@torch.no_grad()
def _time_peer(family: Family, steps: list[GuidedStep], effort: Effort, context: Context) -> list[Row]:
    pipeline = family.their_denoising_pipeline(context)
    rows = []
    for step in steps:
        latents = random_rows(context, *family.their_latent_axes, step.size[1] // 8, step.size[0] // 8)
        decode = seconds_per_call(lambda latents=latents: pipeline.vae.decode(latents), context.platform, 0)  # type: ignore[misc]
        eager = _peer_step(family, pipeline, step, effort.peer_steps, context)
        rows.append({"eager_ms": 1e3 * eager, "decode_ms": 1e3 * decode})
    if effort.compiled:
        pipeline.transformer.compile_repeated_blocks(fullgraph=True, dynamic=False)
        for step, row in zip(steps, rows, strict=True):
            torch.compiler.reset()  # each size gets code of its own, which is the peer's best case
            row["compiled_ms"] = 1e3 * _peer_step(family, pipeline, step, effort.peer_steps, context)
    return rows


def run(
    family: Family,
    options: dict[str, Any],
    steps: list[GuidedStep],
    effort: Effort,
    context: Context,
    report: Report,
) -> None:
    # Ours first: on a CPU, an OpenMP pool on this thread would slow the engine's.
    requests = _time_ours(options, steps, effort, report)
    free(context.platform)
    if isinstance(family, GlmFamily):
        seconds = median(request["prior_s"] / request["prior_tokens"] for request in requests)
        row = prior.token_times(family, seconds, PEER_TOKENS_A_STEP * effort.peer_steps, context)
        report.add("A token of the prior, with its share of the prefill, against transformers", [row])
        free(context.platform)
    floors = [floor_seconds(step, context, duration=1.0) for step in steps]
    free(context.platform)
    peers = _time_peer(family, steps, effort, context) if effort.peer_steps else [{} for _ in steps]
    rows = []
    for step, floor, theirs in zip(steps, floors, peers, strict=True):
        mine = [request for request in requests if request["size"] == step.label]
        step_ms = 1e3 * median(request["denoise_s"] for request in mine) / effort.steps
        row = {"size": step.label, "floor_ms": 1e3 * floor, "ours_ms": step_ms}
        for mode in ("eager", "compiled"):
            if f"{mode}_ms" in theirs:
                row |= {f"{mode}_ms": theirs[f"{mode}_ms"], f"vs_{mode}": theirs[f"{mode}_ms"] / step_ms}
        decode_ms = 1e3 * median(request["decode_s"] for request in mine)
        rows.append(row | {"our_decode_ms": decode_ms, "their_decode_ms": theirs.get("decode_ms")})
    report.add("A guided step, and the decode, against diffusers (floor and diffusers on one device)", rows)
