"""Our denoiser on its own, for measurements finer than a request."""

import gc

import torch
from torch import Tensor

from omni_models.checkpoint.loading import load
from omni_models.checkpoint.source import Checkpoint
from omni_models.context import Context
from omni_models.qwen_image.config import DenoiserConfig
from omni_models.qwen_image.denoiser import Denoiser
from omni_models.qwen_image.names import denoiser_component

from .workload import PROMPT_TOKENS


def denoiser_config(checkpoint: Checkpoint) -> DenoiserConfig:
    return checkpoint.config("transformer/config.json", DenoiserConfig)


def load_denoiser(checkpoint: Checkpoint, context: Context) -> Denoiser:
    with torch.device("meta"):
        denoiser = Denoiser(denoiser_config(checkpoint), context)
    load(checkpoint, [denoiser_component(denoiser)], context)
    return denoiser


def random_inputs(config: DenoiserConfig, patches: int, context: Context) -> tuple[Tensor, list[Tensor]]:
    """Float32 latents and encoded prompts, the same each time, with values that bfloat16 holds exactly."""
    generator = torch.Generator().manual_seed(0)
    shapes = [
        (patches, config.in_channels),
        *((tokens, config.joint_attention_dim) for tokens in PROMPT_TOKENS),
    ]
    latents, *prompts = (
        torch.randn(shape, generator=generator).bfloat16().to(context.device) for shape in shapes
    )
    return latents.float(), [prompt.to(context.dtype) for prompt in prompts]


def predict(
    denoiser: Denoiser, latents: Tensor, prompts: list[Tensor], grid: tuple[int, int], sigma: float
) -> Tensor:
    return denoiser(latents, denoiser.condition(prompts, *grid), next(denoiser.modulations([sigma])))


def free(context: Context) -> None:
    """Two real-size denoisers do not fit on one card."""
    gc.collect()
    context.platform.release_memory()
