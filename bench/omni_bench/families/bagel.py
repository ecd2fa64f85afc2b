"""Bagel. No library runs it, so its peer is our own model in plain torch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from typing import Any
from unittest import mock

from torch import Tensor

from omni_bench.measure.kernel_cases import NUMBER_FORMATS, Case, Cases
from omni_bench.measure.workload import PROMPT_DIGITS, GuidedStep, decoder_layer_shapes, digit_prompt
from omni_models.diffusion.guidance import guided_steps, local_branches
from omni_models.families.bagel.guidance import EDIT_ARGS, ImageArgs
from omni_models.families.bagel.resize import VAE_RESIZE, VISION_RESIZE
from omni_models.families.bagel.transformer import ImageInputs, KVPrefix
from omni_models.layers.embeddings import Grid
from omni_models.runtime.context import RuntimeContext
from omni_models.vae.latent_format import Size

from .base import Family, num_patches, seeded_tensor

MARKER_TOKENS = 2  # A start token and an end token surround each text and each image.


@contextmanager
def plain_torch(context: RuntimeContext) -> Iterator[RuntimeContext]:
    """Run each op's torch reference and SDPA in place of the kernels, which also rules out graphs."""
    with mock.patch.multiple(type(context.platform), why_no_triton=lambda self: "a baseline", native_ops={}):
        yield replace(context, attention_backend="sdpa")


def count_steps(step: GuidedStep, num_inference_steps: int) -> tuple[int, int]:
    """The numbers of guided and of unguided steps in a request, under the authors' defaults."""
    args = ImageArgs(**EDIT_ARGS) if step.num_input_images else ImageArgs()
    is_guided = guided_steps(args.sigmas(num_inference_steps), args.cfg_interval)
    return is_guided.count(True), is_guided.count(False)


def _input_image_tokens(size: Size) -> int:
    """Bagel reads an input image twice: through the VAE, and through the vision tower."""
    vae_size = VAE_RESIZE.target_size(size)
    vision_patches = prod(VISION_RESIZE.target_size(vae_size)) // VISION_RESIZE.stride**2
    return num_patches(vae_size) + vision_patches + 2 * MARKER_TOKENS


class BagelFamily(Family):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.denoiser_location = model.stored.transformer_file

    def step(self, size: Size, num_input_images: int) -> GuidedStep:
        image_prefix = num_input_images * _input_image_tokens(size)
        text_prefix = PROMPT_DIGITS + MARKER_TOKENS
        # The first branch sees everything, the second no text, and an edit's third no input image.
        prefix_lens = [image_prefix + text_prefix, image_prefix]
        if num_input_images:
            prefix_lens.append(text_prefix)
        num_branches = len(prefix_lens)
        q_len = num_patches(size) + MARKER_TOKENS
        config = self.model.language_config
        return GuidedStep(
            size=size,
            num_input_images=num_input_images,
            num_layers=config.num_hidden_layers,
            heads=config.heads,
            block_shapes=decoder_layer_shapes(config),
            image_rows=num_branches * num_patches(size),
            q_lens=[q_len] * num_branches,
            kv_lens=[prefix_len + q_len for prefix_len in prefix_lens],
        )

    def kernel_cases(self, cases: Cases, steps: list[GuidedStep]) -> Iterator[Case]:
        intermediate_size = self.model.language_config.intermediate_size
        for step in steps:
            yield cases.residual_norm(step.image_rows, step.hidden_size)
            yield cases.qk_norm_rope(step, rms_norm=True, rotate_half=True)
            yield cases.swiglu(step.image_rows, intermediate_size)
            yield cases.copy_rows(step)
        first = steps[0]
        for number_format in NUMBER_FORMATS:
            yield cases.residual_norm(first.image_rows, first.hidden_size, number_format)
            yield cases.quantize(first.image_rows, intermediate_size, number_format)
            yield cases.quantized_linear(first.image_rows, first.block_shapes.up, number_format, "swiglu")
        yield cases.fp8_linear_quantize(first.image_rows, first.block_shapes.up, "swiglu")
        yield from cases.decode_step(vocab_size=self.model.tokenizer.vocab_size)

    def denoiser_args(self, denoiser: Any, grid: Grid, sigma: float) -> tuple[Any, ...]:
        context = denoiser.context
        token_ids = self.model.tokenizer.encode_segment(digit_prompt(PROMPT_DIGITS))
        with denoiser.language_model.kv_pool.allocate() as kv_cache:
            text_prefix = denoiser.prefill_text(token_ids, KVPrefix(), kv_cache)
        prefixes = local_branches([text_prefix, KVPrefix()], context.groups.cfg)
        packed = denoiser.pack([ImageInputs(prefixes, grid)], context)
        latents = seeded_tensor(context, prod(grid), self.model.stored.vae_config.latent_format.patch_dim)
        return latents, packed, denoiser.embed_sigmas([sigma]), kv_cache.tensor

    def peer_velocities(self, grid: Grid, sigmas: Sequence[float], context: RuntimeContext) -> list[Tensor]:
        with plain_torch(context) as plain_context:
            denoiser = self.load_ours(self.denoiser_location, plain_context)
            return [self.our_velocities(denoiser, grid, sigma) for sigma in sigmas]
