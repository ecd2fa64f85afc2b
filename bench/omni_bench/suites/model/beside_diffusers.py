"""Our step and our VAE decode, beside the floor and diffusers on the same device."""

from functools import partial
from typing import Any

import torch

import omni_rt
from omni_bench.families.base import DiffusersFamily
from omni_bench.families.glm_image import GlmFamily
from omni_bench.measure.ceilings import step_floor_seconds
from omni_bench.measure.report import Row
from omni_bench.measure.timing import free_memory, median_interval, now, seconds_per_call
from omni_bench.measure.workload import GuidedStep, random_tensor
from omni_bench.suites.setup import Setup
from omni_models.runtime.context import RuntimeContext

from .prior import compare_prior
from .requests import Effort, median_at_size

PEER_WARM_UP_STEPS = 3


def title(step: GuidedStep) -> str:
    kind = step.guidance_with_article.capitalize()
    return f"{kind} step, and the decode, against diffusers (floor and diffusers on one device)"


def compile_anew(denoiser: Any) -> None:
    """Compile the blocks for only the shapes that come next, which is the peer's best case."""
    torch.compiler.reset()
    denoiser.compile_repeated_blocks(fullgraph=True, dynamic=False)


def peer_step_seconds(
    family: DiffusersFamily, pipeline: Any, step: GuidedStep, timed_steps: int, context: RuntimeContext
) -> float:
    step_ends = []

    def record_step_end(*_: Any) -> dict[str, Any]:
        context.platform.synchronize()
        step_ends.append(now())
        return {}

    width, height = step.size
    pipeline(
        **family.peer_encoded_inputs(step, context),
        width=width,
        height=height,
        num_inference_steps=PEER_WARM_UP_STEPS + timed_steps,
        output_type="latent",
        callback_on_step_end=record_step_end,
    )
    # The first timed step starts when the last step of the warm-up ends.
    return median_interval(step_ends[PEER_WARM_UP_STEPS - 1 :])


def _peer_decode_seconds(
    family: DiffusersFamily, pipeline: Any, step: GuidedStep, context: RuntimeContext
) -> float:
    width, height = step.size
    downscale = family.latent_format.downscale
    shape = (*family.peer_latent_dims, height // downscale, width // downscale)
    decode = partial(pipeline.vae.decode, random_tensor(context, *shape))
    return seconds_per_call(decode, context.platform, duration=0)


@torch.no_grad()
def _time_peer(
    family: DiffusersFamily, steps: list[GuidedStep], effort: Effort, context: RuntimeContext
) -> list[dict[str, float]]:
    """For each size, the milliseconds of diffusers' "decode", and of a step by the name of each variant."""
    if not effort.peer_steps:
        return [{} for _ in steps]
    pipeline = family.peer_denoising_pipeline(context)
    timings = [{"decode": 1e3 * _peer_decode_seconds(family, pipeline, step, context)} for step in steps]
    for variant in family.runnable_peer_variants(context):
        if variant.compiled and not effort.compile_peer:
            continue
        for step, peer_ms in zip(steps, timings, strict=True):
            if variant.compiled:
                compile_anew(pipeline.transformer)
            with variant.patch(pipeline.transformer):
                seconds = peer_step_seconds(family, pipeline, step, effort.peer_steps, context)
            peer_ms[variant.name] = 1e3 * seconds
    return timings


def compare(setup: Setup, family: DiffusersFamily, requests: list[Row], effort: Effort) -> list[Row]:
    """Close our engine, time the floor and the peer, and report a row for each size."""
    context = setup.context
    omni_rt.close()
    free_memory(context.platform)
    if isinstance(family, GlmFamily):
        compare_prior(setup, family, requests, effort.peer_tokens)
        free_memory(context.platform)
    floors = [step_floor_seconds(step, context, duration=1.0) for step in setup.steps]
    free_memory(context.platform)
    peer_timings = _time_peer(family, setup.steps, effort, context)

    rows = []
    for step, floor_seconds, peer_ms in zip(setup.steps, floors, peer_timings, strict=True):
        ours_ms = 1e3 * median_at_size(requests, step, "denoise_s") / effort.num_steps
        row: Row = {"size": step.label, "floor_ms": 1e3 * floor_seconds, "ours_ms": ours_ms}
        their_decode_ms = peer_ms.pop("decode", None)
        for variant_name, variant_ms in peer_ms.items():
            row[f"{variant_name}_ms"] = variant_ms
            row[f"vs_{variant_name}"] = variant_ms / ours_ms
        if effort.times_compiled_peers and "fa3" not in peer_ms:
            row["fa3_note"] = family.why_no_flash_attention(context)
        row["our_decode_ms"] = 1e3 * median_at_size(requests, step, "decode_s")
        row["their_decode_ms"] = their_decode_ms
        rows.append(row)
    setup.report.add(title(setup.steps[0]), rows)
    return rows
