"""Qwen-Image from prompt to picture."""

from collections.abc import Generator
from dataclasses import dataclass
from functools import partial

from PIL.Image import Image
from torch import Tensor

from ..context import Context
from ..latents import draw_noise, from_patches, require_finite, to_patches, to_picture
from ..layers.guidance import join_branches, own_branches
from ..layers.replay import Replayed
from ..model import Output, Request, Step
from .autoencoder import Decoder
from .denoiser import Denoiser
from .prompt_encoder import PromptEncoder
from .schedule import Schedule
from .template import OPENING_TOKENS
from .tokenizer import PromptTokenizer


def guide(velocities: Tensor, scale: float) -> Tensor:
    """Push away from the negative branch, keeping each patch's velocity as long as the prompt's own."""
    if len(velocities) == 1:
        return velocities[0]
    positive, negative = velocities
    guided = negative + scale * (positive - negative)
    return guided * (positive.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True))


@dataclass
class QwenImagePipeline:
    tokenize: PromptTokenizer
    encoder: PromptEncoder
    denoiser: Denoiser
    decoder: Decoder
    schedule: Schedule
    context: Context

    def __post_init__(self) -> None:
        self.predict = Replayed(self.denoiser, self.context)

    def run(self, request: Request) -> Generator[Step, None, Output]:
        patch, branch_group = self.denoiser.config.patch_size, self.context.groups.guidance
        height, width = (side // self.decoder.config.downscale for side in (request.height, request.width))
        rows, columns = height // patch, width // patch

        texts = [text for text in (request.prompt, request.negative_prompt) if text is not None]
        prompts = [states[OPENING_TOKENS:] for states in self.encoder(list(map(self.tokenize, texts)))]
        conditioning = self.denoiser.condition(own_branches(prompts, branch_group), rows, columns)
        yield Step("encode")

        steps, count = request.num_inference_steps, request.num_images_per_prompt
        shift = request.extra_args.get("flow_shift")
        sigmas = (self.schedule if shift is None else Schedule(shift)).sigmas(steps, rows * columns)
        finished = []
        for picture in range(count):
            noise = draw_noise(request.seed + picture, self.decoder.config.z_dim, height, width)
            latents = to_patches(noise, patch).to(self.context.device)
            for step, modulation in enumerate(self.denoiser.modulations(sigmas[:-1])):
                own = self.predict(latents, conditioning, modulation)
                velocity = guide(
                    join_branches(own, len(prompts), branch_group).float(), request.guidance_scale
                )
                latents = latents + (sigmas[step + 1] - sigmas[step]) * velocity
                preview = partial(self.decode, latents - sigmas[step + 1] * velocity, rows)
                yield Step("denoise", picture * steps + step + 1, count * steps, preview)
            require_finite(latents, "latents")  # now, and not after the other pictures
            finished.append(latents)

        images = []
        for latents in finished:
            images.append(self.decode(latents, rows))
            yield Step("decode", len(images), count)
        return Output(images, {"prompt_tokens": len(prompts[0]), "image_tokens": count * rows * columns})

    def decode(self, latents: Tensor, rows: int) -> Image:
        with self.context.platform.varying_shapes():
            return to_picture(self.decoder(from_patches(latents, rows, self.denoiser.config.patch_size)))
