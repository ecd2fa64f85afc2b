"""diffusers, as the peer for speed and the reference for results."""

from typing import Any

import numpy as np
import torch
from diffusers import (
    AutoencoderKLQwenImage,
    FlowMatchEulerDiscreteScheduler,
    QwenImagePipeline,
    QwenImageTransformer2DModel,
)
from PIL.Image import Image
from torch import Tensor, nn

from omni_models.checkpoint.source import Checkpoint
from omni_models.latents import draw_noise, to_patches


def empty_part(kind: Any, checkpoint: Checkpoint, folder: str) -> Any:
    with torch.device("meta"):
        return kind.from_config(checkpoint.read_json(f"{folder}/config.json")).eval()


def stored_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


def _load_part(
    kind: Any, checkpoint: Checkpoint, folder: str, device: torch.device, dtype: torch.dtype
) -> Any:
    """Through our reader, so that with dummy weights both sides get the same ones."""
    module = empty_part(kind, checkpoint, folder)
    tensors = checkpoint.tensors(folder, stored_shapes(module))
    weights = {name: tensors.read(name, (...,), device).to(device, dtype) for name in tensors.shapes}
    module.load_state_dict(weights, assign=True)
    return module.requires_grad_(False)


def load_denoiser(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Any:
    denoiser = _load_part(QwenImageTransformer2DModel, checkpoint, "transformer", device, dtype)
    rope = denoiser.pos_embed  # its tables were computed on meta
    denoiser.pos_embed = type(rope)(rope.theta, rope.axes_dim, rope.scale_rope)
    return denoiser


def load_without_encoder(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Any:
    scheduler = FlowMatchEulerDiscreteScheduler.from_config(
        checkpoint.read_json("scheduler/scheduler_config.json")
    )
    vae = _load_part(AutoencoderKLQwenImage, checkpoint, "vae", device, dtype)
    pipeline = QwenImagePipeline(scheduler, vae, None, None, load_denoiser(checkpoint, device, dtype))
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def load_pipeline(folder: object, device: torch.device, dtype: torch.dtype) -> Any:
    pipeline = QwenImagePipeline.from_pretrained(folder, dtype=dtype).to(device)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def predict(
    denoiser: Any, latents: Tensor, prompts: list[Tensor], grid: tuple[int, int], sigma: float
) -> Tensor:
    """Each branch's velocity, in `prompts`' dtype."""
    timestep = torch.tensor([sigma], device=latents.device)
    return torch.cat(
        [
            denoiser(
                latents[None].to(prompt.dtype), prompt[None], timestep=timestep, img_shapes=[[(1, *grid)]]
            )[0]
            for prompt in prompts
        ]
    )


def draw(pipeline: Any, request: dict[str, Any]) -> Image:
    """The first picture of one of our resolved requests."""
    start: dict[str, Any] = {"generator": torch.Generator("cpu").manual_seed(request["seed"])}
    if pipeline.dtype != torch.float32:  # it would draw in its own dtype, which gives other noise
        scale = pipeline.vae_scale_factor
        size = (pipeline.vae.config.z_dim, request["height"] // scale, request["width"] // scale)
        start = {"latents": to_patches(draw_noise(request["seed"], *size), 2)[None]}
    same = ("prompt", "negative_prompt", "height", "width", "num_inference_steps")
    options = {name: request[name] for name in same}
    return pipeline(**options, **start, true_cfg_scale=request["guidance_scale"]).images[0]


def level_differences(first: Image, second: Image) -> np.ndarray:
    return np.abs(np.asarray(first, dtype=np.int64) - np.asarray(second, dtype=np.int64))
