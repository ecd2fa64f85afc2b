"""Whole requests through `omni_rt.generate`, beside the floor and diffusers on the same device."""

import time
from itertools import count, pairwise
from statistics import median
from typing import Any

import torch

import omni_rt
from omni_models.checkpoint.source import Checkpoint
from omni_models.context import Context

from . import ours, peer
from .report import Report, Row
from .timing import seconds_per_call
from .workload import PROMPT_TOKENS, GuidedStep, floor_seconds, random_rows

CLOSING_TOKENS = 5
SHORT_STEPS = 4  # a new shape's cost would drown in the drift of a long request
PEER_WARM_STEPS = 3


def _request(options: dict[str, Any], side: int, steps: int, tokens: int) -> Row:
    prompt = "7" * (tokens - CLOSING_TOKENS)  # a digit is always one token
    options = options | {"height": side, "width": side, "num_inference_steps": steps}
    started = time.perf_counter()
    result = omni_rt.generate(prompt, **options, guidance_scale=4.0, seed=0)
    return {
        "side": side,
        "prompt_tokens": result.usage["prompt_tokens"],
        "request_s": time.perf_counter() - started,
        **{f"{stage}_s": seconds for stage, seconds in result.stage_durations.items()},
        "peak_GiB": result.peak_memory_mb / 1024,
    }


def _time_ours(
    options: dict[str, Any], sides: list[int], steps: int, repeats: int, report: Report
) -> list[Row]:
    def surprise(what: str, side: int, tokens: int) -> Row:
        first, again = (_request(options, side, SHORT_STEPS, tokens)["request_s"] for _ in range(2))
        return {"what": what, "side": side, "first_s": first, "again_s": again, "added_s": first - again}

    first = _request(options, sides[0], SHORT_STEPS, PROMPT_TOKENS[0])
    first["load_s"] = first.pop("request_s") - sum(first[f"{s}_s"] for s in ("encode", "denoise", "decode"))
    report.add(f"Loading, and the first request ({SHORT_STEPS} steps, with compiling)", [first])
    unseen_lengths = (PROMPT_TOKENS[0] + n for n in count(1))
    requests, surprises = [], []
    for side in sides:
        if side != sides[0]:
            surprises.append(surprise("new size", side, PROMPT_TOKENS[0]))
        requests += [_request(options, side, steps, next(unseen_lengths)) for _ in range(repeats)]
        surprises.append(surprise("new prompt length", side, 200 + next(unseen_lengths)))
    omni_rt.close()
    report.add(f"Guided requests of {steps} steps, each with a prompt length not seen before", requests)
    report.add(f"What a new shape adds to a request of {SHORT_STEPS} steps", surprises)
    return requests


def _peer_step(pipeline: Any, step: GuidedStep, timed_steps: int, context: Context) -> float:
    _, (prompt, negative) = ours.random_inputs(step.config, 1, context)
    times = []

    def note_time(*arguments: Any) -> dict[str, Any]:
        context.platform.synchronize()
        times.append(time.perf_counter())
        return {}

    pipeline(
        prompt_embeds=prompt[None],
        negative_prompt_embeds=negative[None],
        height=step.side,
        width=step.side,
        num_inference_steps=PEER_WARM_STEPS + timed_steps,
        output_type="latent",
        callback_on_step_end=note_time,
    )
    return median(later - earlier for earlier, later in pairwise(times[PEER_WARM_STEPS - 1 :]))


@torch.no_grad()
def _time_peer(
    checkpoint: Checkpoint, steps: list[GuidedStep], timed_steps: int, compiled: bool, context: Context
) -> list[Row]:
    pipeline = peer.load_without_encoder(checkpoint, context.device, context.dtype)
    rows = []
    for step in steps:
        latents = random_rows(context, 1, pipeline.vae.config.z_dim, 1, step.side // 8, step.side // 8)
        decode = seconds_per_call(lambda latents=latents: pipeline.vae.decode(latents), context.platform, 0)  # type: ignore[misc]
        rows.append(
            {"eager_ms": 1e3 * _peer_step(pipeline, step, timed_steps, context), "decode_ms": 1e3 * decode}
        )
    if compiled:
        pipeline.transformer.compile_repeated_blocks(fullgraph=True, dynamic=False)
        for step, row in zip(steps, rows, strict=True):
            torch.compiler.reset()  # each size gets code of its own, which is the peer's best case
            row["compiled_ms"] = 1e3 * _peer_step(pipeline, step, timed_steps, context)
    return rows


def run(
    checkpoint: Checkpoint,
    options: dict[str, Any],
    steps: list[GuidedStep],
    context: Context,
    report: Report,
    *,
    denoising_steps: int,
    repeats: int,
    peer_steps: int,
    compiled: bool,
) -> None:
    # Ours first: on a CPU, an OpenMP pool on this thread would slow the engine's.
    requests = _time_ours(options, [step.side for step in steps], denoising_steps, repeats, report)
    ours.free(context)
    floors = [floor_seconds(step, context, duration=1.0) for step in steps]
    ours.free(context)
    peers = (
        _time_peer(checkpoint, steps, peer_steps, compiled, context) if peer_steps else [{} for _ in steps]
    )
    rows = []
    for step, floor, theirs in zip(steps, floors, peers, strict=True):
        mine = [request for request in requests if request["side"] == step.side]
        step_ms = 1e3 * median(request["denoise_s"] for request in mine) / denoising_steps
        row = {"side": step.side, "floor_ms": 1e3 * floor, "ours_ms": step_ms}
        for mode in ("eager", "compiled"):
            if f"{mode}_ms" in theirs:
                row |= {f"{mode}_ms": theirs[f"{mode}_ms"], f"vs_{mode}": theirs[f"{mode}_ms"] / step_ms}
        decode_ms = 1e3 * median(request["decode_s"] for request in mine)
        rows.append(row | {"our_decode_ms": decode_ms, "their_decode_ms": theirs.get("decode_ms")})
    report.add("A guided step, and the decode, against diffusers (floor and diffusers on one device)", rows)
