"""Our results against diffusers', on any checkpoint."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import omni_rt
from omni_models.checkpoint.source import Checkpoint
from omni_models.context import Context

from . import ours, peer
from .report import Report, Row

SIGMAS = (1.0, 0.75, 0.5)  # exact in bfloat16; elsewhere diffusers' rounded timestep swamps the comparison
ALLOWED_ERROR_RATIO = 1.2
ALLOWED_LEVELS = 1


def relative_error(value: Tensor, truth: Tensor) -> float:
    return ((value.double() - truth.double()).norm() / truth.double().norm()).item()


def _widen(denoiser: Any) -> None:
    """Compute in float32, widening one block at a time: the whole would not fit on a card."""

    def to_float32(block: nn.Module, *_: object) -> None:
        block.float()

    def to_bfloat16(block: nn.Module, *_: object) -> None:
        block.bfloat16()

    for part in denoiser.children():
        if part is not denoiser.transformer_blocks:
            part.float()
    for block in denoiser.transformer_blocks:
        block.register_forward_pre_hook(to_float32)
        block.register_forward_hook(to_bfloat16)


@torch.no_grad()
def rounding_errors(checkpoint: Checkpoint, grid: tuple[int, int], context: Context) -> list[Row]:
    """One denoiser call in bfloat16, ours and diffusers', each against diffusers' in float32."""
    context = replace(context, dtype=torch.bfloat16)
    latents, prompts = ours.random_inputs(ours.denoiser_config(checkpoint), grid[0] * grid[1], context)
    denoiser = ours.load_denoiser(checkpoint, context)
    mine = [ours.predict(denoiser, latents, prompts, grid, sigma) for sigma in SIGMAS]
    del denoiser
    ours.free(context)
    reference = peer.load_denoiser(checkpoint, context.device, context.dtype)
    theirs = [peer.predict(reference, latents, prompts, grid, sigma) for sigma in SIGMAS]
    _widen(reference)
    rows = []
    for sigma, my_value, their_value in zip(SIGMAS, mine, theirs, strict=True):
        truth = peer.predict(reference, latents, [prompt.float() for prompt in prompts], grid, sigma)
        my_error, their_error = relative_error(my_value, truth), relative_error(their_value, truth)
        ratio = my_error / their_error
        errors = {"ours": my_error, "diffusers": their_error, "ratio": ratio}
        rows.append({"sigma": sigma, **errors, "passed": ratio <= ALLOWED_ERROR_RATIO})
    return rows


@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)  # or float32 convolutions keep 10 bits
def _compare_pictures(checkpoint: Checkpoint, prompt: str, options: dict[str, Any], context: Context) -> Row:
    result = omni_rt.generate(prompt, **options, seed=0)
    omni_rt.close()
    theirs = peer.draw(peer.load_pipeline(checkpoint.folder, context.device, context.dtype), result.request)
    differences = peer.level_differences(result.images[0], theirs)
    mean_square = float(np.square(differences).mean())
    return {
        "dtype": str(context.dtype).removeprefix("torch."),
        "most_levels": int(differences.max()),
        "PSNR_dB": float(10 * np.log10(255**2 / mean_square)) if mean_square else None,
        # In bfloat16 two right answers drift apart over the steps, so there is no mark to pass.
        "passed": bool(differences.max() <= ALLOWED_LEVELS) if context.dtype == torch.float32 else None,
    }


def run(
    checkpoint: Checkpoint, prompt: str, options: dict[str, Any], context: Context, report: Report
) -> bool:
    rows = rounding_errors(checkpoint, (options["height"] // 16, options["width"] // 16), context)
    report.add("Relative L2 error of one bfloat16 denoiser call, against float32", rows)
    ours.free(context)
    if checkpoint.folder is None:
        print("Whole pictures are compared only for a checkpoint with files, which diffusers can load.")
    else:
        rows = [*rows, _compare_pictures(checkpoint, prompt, options, context)]
        report.add("A whole picture against diffusers'", rows[-1:])
    return all(row["passed"] is not False for row in rows)
