"""GLM-Image, beside diffusers' denoiser and transformers' prior."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from types import SimpleNamespace
from typing import Any
from unittest import mock

import diffusers
import torch
from PIL.Image import Image
from torch import Tensor
from transformers import GlmImageForConditionalGeneration

from omni_bench.measure.kernel_cases import Case, Cases
from omni_bench.measure.workload import GuidedStep, dit_block_shapes, noise_images
from omni_bench.peers import diffusers as peer
from omni_models.diffusion.guidance import local_branches
from omni_models.families.glm_image.transformer import Branch, ImageInputs
from omni_models.layers.embeddings import Grid, rope_angles
from omni_models.runtime.context import RuntimeContext
from omni_models.vae.latent_format import Size

from .base import PIXELS_PER_PATCH, DiffusersFamily, PeerVariant, num_patches, patch_grid, seeded_tensor

PRIOR_FOLDER = "vision_language_encoder"
NUM_TRAIN_TIMESTEPS = 1000
VAE_LAST_STAGE_CHANNELS = 128
# The glyph encoder reads the text that a prompt quotes, and gives one token if it quotes none.
NO_GLYPH_TOKENS = 1
COMPARED_GLYPH_TOKENS = 9


def _repair_input_image_tokens(prior: Any) -> None:
    """Make diffusers' editor work with newer versions of transformers.

    diffusers joins the input images' features as rows, but transformers now returns them as feature maps.
    """
    original_get_image_features = prior.get_image_features

    def get_image_features(*args: Tensor, **kwargs: Any) -> Any:
        if not args:  # transformers itself passes only keywords, and diffusers passes none.
            return original_get_image_features(**kwargs)
        pixel_values, grid_thw = args
        rows = prior.model.visual(pixel_values, grid_thw=grid_thw).last_hidden_state
        return SimpleNamespace(pooler_output=[rows])

    def get_image_tokens(rows: Tensor, grid_thw: Tensor) -> Tensor:
        rows_by_image = rows.split(grid_thw.prod(1).tolist())
        tokens = []
        for image_rows, grid in zip(rows_by_image, grid_thw.tolist(), strict=True):
            feature_map = image_rows.view(*grid, -1).permute(0, 3, 1, 2)
            tokens.append(prior.model.vqmodel.encode(feature_map).image_tokens)
        return torch.cat(tokens)

    prior.get_image_features = get_image_features
    prior.get_image_tokens = get_image_tokens


@contextmanager
def _with_rope_on_device(denoiser: Any) -> Iterator[None]:
    """diffusers makes its rotary tables on the host at each pass, and every block waits to copy them."""
    compute_on_host = denoiser.rope.forward
    cos_sin: list[Tensor] = []

    def cached_forward(latents: Tensor) -> tuple[Tensor, ...]:
        if not cos_sin:
            cos_sin.extend(table.to(latents.device) for table in compute_on_host(latents))
        return tuple(cos_sin)

    with mock.patch.object(denoiser.rope, "forward", cached_forward):
        yield


def _image_size(grid: Grid) -> Size:
    rows, columns = grid
    return PIXELS_PER_PATCH * columns, PIXELS_PER_PATCH * rows


class GlmFamily(DiffusersFamily):
    peer_denoiser_class = diffusers.GlmImageTransformer2DModel
    peer_latent_dims = (1, 16)

    @property
    def _codebook_size(self) -> int:
        return self.config.prior_vq_quantizer_codebook_size

    def _resized_input(self, size: Size) -> Size:
        """The size at which the model reads an input image that is as large as its output."""
        return self.model.processor.input_size(size, prod(size))

    def step(self, size: Size, num_input_images: int) -> GuidedStep:
        seq_len = num_patches(size) + NO_GLYPH_TOKENS
        prefix_len = num_input_images * num_patches(self._resized_input(size))
        return GuidedStep(
            size=size,
            num_input_images=num_input_images,
            num_layers=self.config.num_layers,
            heads=self.config.heads,
            block_shapes=dit_block_shapes(self.config.hidden_size),
            image_rows=2 * seq_len,
            q_lens=[seq_len, seq_len],
            kv_lens=[prefix_len + seq_len, seq_len],  # Only the conditional branch sees the input images.
        )

    def kernel_cases(self, cases: Cases, steps: list[GuidedStep]) -> Iterator[Case]:
        for step in steps:
            yield cases.modulated_norm(step.image_rows, step.hidden_size)
            yield cases.qk_norm_rope(step, rms_norm=False, rotate_half=True)
            yield cases.linear_gelu(step.image_rows, step.hidden_size)
            yield cases.copy_rows(step)
            yield cases.group_norm(prod(step.size), VAE_LAST_STAGE_CHANNELS)
            yield cases.bias_add(step.size, VAE_LAST_STAGE_CHANNELS)
        yield from cases.decode_step(vocab_size=self._codebook_size, gumbel=True)

    def peer_variants(self) -> list[PeerVariant]:
        return [*super().peer_variants(), PeerVariant("repaired", compiled=True, patch=_with_rope_on_device)]

    def _denoiser_inputs(self, grid: Grid, context: RuntimeContext) -> tuple[Tensor, list[Branch]]:
        """The latents, and the conditional and unconditional branches."""
        rows, columns = grid
        # A token of the prior covers 2 x 2 patches. A prime stride spreads the ids over the codebook.
        prior_tokens = 31 * torch.arange(rows * columns // 4).view(rows // 2, -1) % self._codebook_size
        glyphs = seeded_tensor(context, COMPARED_GLYPH_TOKENS, self.config.text_embed_dim)
        no_glyphs = seeded_tensor(context, NO_GLYPH_TOKENS, self.config.text_embed_dim)
        latents = seeded_tensor(context, rows * columns, self.latent_format.patch_dim)
        return latents, [Branch(glyphs, prior_tokens.to(context.device)), Branch(no_glyphs, None)]

    def denoiser_args(self, denoiser: Any, grid: Grid, sigma: float) -> tuple[Any, ...]:
        latents, branches = self._denoiser_inputs(grid, denoiser.context)
        packed = denoiser.pack([ImageInputs(local_branches(branches, denoiser.context.groups.cfg), grid)])
        modulation = next(denoiser.modulations([NUM_TRAIN_TIMESTEPS * sigma], _image_size(grid)))
        return latents, packed, modulation

    def peer_velocity(self, denoiser: Any, grid: Grid, sigma: float, context: RuntimeContext) -> Tensor:
        latents, branches = self._denoiser_inputs(grid, context)
        rows, columns = grid
        width, height = _image_size(grid)
        token_ids = diffusers.GlmImagePipeline._upsample_token_ids(branches[0].codes, rows // 2, columns // 2)
        velocities = []
        for glyphs, prior_tokens in branches:
            output = denoiser(
                hidden_states=self.latent_format.unpatchify(latents, grid)[None],
                encoder_hidden_states=glyphs[None],
                prior_token_id=token_ids,
                prior_token_drop=torch.full_like(token_ids, prior_tokens is None, dtype=torch.bool),
                timestep=torch.tensor([NUM_TRAIN_TIMESTEPS * sigma], device=context.device),
                target_size=torch.tensor([[height, width]], device=context.device),
                crop_coords=torch.tensor([[0, 0]], device=context.device),
            )
            velocities.append(self.latent_format.patchify(output.sample[0]))
        return torch.stack(velocities)

    def peer_denoising_pipeline(self, context: RuntimeContext) -> Any:
        scheduler_config = self.checkpoint.read_json("scheduler/scheduler_config.json")
        pipeline = diffusers.GlmImagePipeline(
            tokenizer=None,
            processor=None,
            text_encoder=None,
            vision_language_encoder=None,
            vae=peer.load_component(diffusers.AutoencoderKL, self.checkpoint, "vae", context),
            transformer=self.load_peer_denoiser(context),
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler.from_config(scheduler_config),
        )
        peer.silence(pipeline)
        return pipeline

    def peer_encoded_inputs(self, step: GuidedStep, context: RuntimeContext) -> dict[str, Any]:
        def random_token_ids(count: int) -> Tensor:
            return torch.randint(self._codebook_size, (count,), device=context.device)

        no_glyphs = seeded_tensor(context, 1, NO_GLYPH_TOKENS, self.config.text_embed_dim)
        kwargs: dict[str, Any] = {
            "prompt_embeds": no_glyphs,
            "negative_prompt_embeds": no_glyphs,
            "prior_token_ids": random_token_ids(num_patches(step.size))[None],
        }
        if step.num_input_images:
            input_size = self._resized_input(step.size)
            grid_thw = (1, *patch_grid(input_size))
            kwargs["image"] = noise_images(input_size, step.num_input_images)
            kwargs["prior_token_image_ids"] = [random_token_ids(step.num_input_images * prod(grid_thw))]
            kwargs["source_image_grid_thw"] = [torch.tensor([grid_thw] * step.num_input_images)]
        return kwargs

    def their_pipeline(self, context: RuntimeContext) -> Any:
        pipeline = diffusers.GlmImagePipeline.from_pretrained(self.checkpoint.folder, dtype=context.dtype)
        prior = pipeline.vision_language_encoder
        _repair_input_image_tokens(prior)
        # Like ours at temperature 0, the prior picks the likeliest token of those in the codebook.
        outside_codebook = range(self._codebook_size, self.model.text_config.vision_vocab_size)
        prior.generation_config.update(top_k=1, suppress_tokens=list(outside_codebook))
        pipeline.to(context.device)
        peer.silence(pipeline)
        return pipeline

    def their_image(self, pipeline: Any, request: dict[str, Any]) -> Image:
        assert request["temperature"] == 0, "sampled tokens differ, so only greedy pictures can be compared"
        kwargs = self._pipeline_kwargs(request)
        if pipeline.dtype != torch.float32:
            grid = patch_grid((request["width"], request["height"]))
            kwargs["latents"] = self.latent_format.unpatchify(self._initial_noise(request), grid)[None]
        return pipeline(**kwargs, guidance_scale=request["guidance_scale"]).images[0]

    def load_peer_prior(self, context: RuntimeContext) -> Any:
        prior = peer.load_component(GlmImageForConditionalGeneration, self.checkpoint, PRIOR_FOLDER, context)
        # The rotary frequencies were computed on the meta device, so they are built again.
        language_model = prior.model.language_model
        with context.device:
            language_model.rotary_emb = type(language_model.rotary_emb)(language_model.config)
        return prior

    def prior_logits(self, token_ids: Tensor, num_decoded: int, context: RuntimeContext) -> Tensor:
        """Our prior's logits for the last `num_decoded` tokens, decoded one at a time after a prefill."""
        model = self.load_ours(PRIOR_FOLDER, context).language_model
        num_prefilled = len(token_ids) - num_decoded
        positions = torch.arange(len(token_ids), device=context.device)
        rope_theta = self.model.text_config.rope_parameters.rope_theta
        angles = rope_angles(positions, model.config.rotary_dim, rope_theta)
        first_slot = positions[:1]
        logits = []
        with model.kv_pool.allocate() as kv_cache:
            kv_cache.reserve(len(token_ids))
            model.prefill(model.embedding(token_ids[:num_prefilled]), angles[:num_prefilled], kv_cache)
            for position in range(num_prefilled, len(token_ids)):
                token = slice(position, position + 1)
                cos_sin = model.cos_sin(angles[token])
                logits.append(model(token_ids[token], cos_sin, first_slot, positions[token], kv_cache.tensor))
        return torch.cat(logits)
