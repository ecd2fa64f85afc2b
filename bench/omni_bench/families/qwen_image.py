"""Qwen-Image and its editors, beside diffusers."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import diffusers
import torch
from PIL.Image import Image
from torch import Tensor
from transformers import ProcessorMixin, Qwen2Tokenizer, Qwen2VLImageProcessorPil, Qwen2VLProcessor

from omni_bench.measure.kernel_cases import NUMBER_FORMATS, PROMPT_ROWS, Case, Cases
from omni_bench.measure.workload import GuidedStep, dit_block_shapes, noise_images
from omni_bench.peers import diffusers as peer
from omni_kernels import patch_diffusers, unpatch_diffusers
from omni_models.diffusion.guidance import local_branches
from omni_models.families.qwen_image.denoiser import QwenImageConditioning, QwenImageDenoiser
from omni_models.families.qwen_image.transformer import EncodedImage, ImageInputs
from omni_models.layers.embeddings import Grid
from omni_models.qwen_vl.chat import IMAGE_PAD
from omni_models.request.resolution import DEFAULT_RESOLUTION, scale_to_area
from omni_models.runtime.context import RuntimeContext
from omni_models.vae.latent_format import Size

from .base import DiffusersFamily, PeerVariant, num_patches, seeded_tensor

PROMPT_TOKENS = (64, 6)  # These are the lengths of a typical prompt and of the default negative one.
INPUT_IMAGE_GRID = (3, 4)  # An editor gets an input image this small when its output is compared.
VAE_LAST_STAGE_CHANNELS = 96
MAX_SEQUENCE_LENGTH = 1024  # This is the most that diffusers allows. By default it cuts a prompt at 512.


class ImageOnlyProcessor(Qwen2VLProcessor):
    """Qwen2-VL's processor without its video processor, which needs torchvision."""

    def __init__(self, image_processor: Any, tokenizer: Any) -> None:
        self.image_token = IMAGE_PAD
        self.image_token_id = tokenizer.convert_tokens_to_ids(IMAGE_PAD)
        ProcessorMixin.__init__(self, image_processor, tokenizer)


def _add_token_type_ids(text_encoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """diffusers leaves these out, and an image's tokens then get the positions of plain text."""
    is_image_token = kwargs["input_ids"] == text_encoder.config.image_token_id
    kwargs["mm_token_type_ids"] = is_image_token.int()


@contextmanager
def _with_our_kernels(denoiser: Any) -> Iterator[None]:
    patch_diffusers(denoiser)
    yield
    unpatch_diffusers(denoiser)


class _DenoiserInputs(NamedTuple):
    latents: list[Tensor]  # The output image's come first, and then any input image's.
    grids: list[Grid]
    prompt_embeds: list[Tensor]  # There is one for each guidance branch.


class QwenFamily(DiffusersFamily):
    peer_denoiser_class = diffusers.QwenImageTransformer2DModel
    peer_latent_dims = (1, 16, 1)

    @property
    def _pipeline_class(self) -> Any:
        return getattr(diffusers, self.checkpoint.read_json("model_index.json")["_class_name"])

    def peer_variants(self) -> list[PeerVariant]:
        eager, compiled = super().peer_variants()
        return [eager, PeerVariant("patched", patch=_with_our_kernels), compiled]

    def _text_lens(self, size: Size, num_input_images: int) -> list[int]:
        """The length of each branch's prompt, which includes the vision tokens of the input images."""
        tokenizer = self.model.tokenizer
        vision_tokens = 0
        if num_input_images:
            vision_inputs = tokenizer.preprocess_images(noise_images(size, num_input_images))
            with_images = tokenizer.encode_with_template("", vision_inputs)
            vision_tokens = len(with_images) - len(tokenizer.encode_with_template(""))
        return [prompt_tokens + vision_tokens for prompt_tokens in PROMPT_TOKENS]

    def step(self, size: Size, num_input_images: int) -> GuidedStep:
        input_image_tokens = num_patches(scale_to_area(size, DEFAULT_RESOLUTION**2))
        image_tokens = num_patches(size) + num_input_images * input_image_tokens
        seq_lens = [image_tokens + text_len for text_len in self._text_lens(size, num_input_images)]
        return GuidedStep(
            size=size,
            num_input_images=num_input_images,
            num_layers=self.config.num_layers,
            heads=self.config.heads,
            block_shapes=dit_block_shapes(self.config.hidden_size),
            image_rows=len(seq_lens) * image_tokens,
            q_lens=seq_lens,
            kv_lens=seq_lens,
        )

    def kernel_cases(self, cases: Cases, steps: list[GuidedStep]) -> Iterator[Case]:
        for step in steps:
            yield cases.modulated_norm(step.image_rows, step.hidden_size)
            yield cases.qk_norm_rope(step, rms_norm=True, rotate_half=False)
            yield cases.linear_gelu(step.image_rows, step.hidden_size)
            yield cases.rms_norm(prod(step.size), VAE_LAST_STAGE_CHANNELS, silu=True)
        yield cases.rms_norm(PROMPT_ROWS, self.config.joint_attention_dim, silu=False)
        first = steps[0]
        intermediate_size = first.block_shapes.down.in_features
        for number_format in NUMBER_FORMATS:
            yield cases.modulated_norm(first.image_rows, first.hidden_size, number_format)
            yield cases.quantize(first.image_rows, intermediate_size, number_format, gelu=True)
            yield cases.quantized_linear(first.image_rows, first.block_shapes.up, number_format, "gelu")
        yield cases.fp8_linear_quantize(first.image_rows, first.block_shapes.up, "gelu")
        yield cases.gated_residual_linear(first.image_rows, first.block_shapes.down)
        yield cases.dequantize_fp8(first.block_shapes.down)
        for block_type in ("Q4_K", "Q6_K"):
            yield cases.dequantize_gguf(first.block_shapes.down, block_type)

    def _denoiser_inputs(self, grid: Grid, context: RuntimeContext) -> _DenoiserInputs:
        grids = [grid, INPUT_IMAGE_GRID] if self.model.variant.is_editor else [grid]
        latents = [seeded_tensor(context, rows * columns, self.config.in_channels) for rows, columns in grids]
        embed_dim = self.config.joint_attention_dim
        prompt_embeds = [seeded_tensor(context, tokens, embed_dim) for tokens in PROMPT_TOKENS]
        return _DenoiserInputs(latents, grids, prompt_embeds)

    def denoiser_args(self, denoiser: Any, grid: Grid, sigma: float) -> tuple[Any, ...]:
        inputs = self._denoiser_inputs(grid, denoiser.context)
        local_prompts = local_branches(inputs.prompt_embeds, denoiser.context.groups.cfg)
        input_images = list(map(EncodedImage, inputs.latents[1:], inputs.grids[1:]))
        conditioning = QwenImageConditioning(local_prompts, grid, input_images)
        loop_side = QwenImageDenoiser(denoiser, self.model.scheduler_config)
        (modulation,) = loop_side.embed_timesteps(conditioning, [sigma])
        return inputs.latents[0], denoiser.pack([ImageInputs(local_prompts, grid, input_images)]), modulation

    def peer_velocity(self, denoiser: Any, grid: Grid, sigma: float, context: RuntimeContext) -> Tensor:
        inputs = self._denoiser_inputs(grid, context)
        hidden_states = torch.cat(inputs.latents)[None]
        timestep = torch.tensor([sigma]).to(context.device)
        img_shapes = [[(1, rows, columns) for rows, columns in inputs.grids]]
        velocities = [
            denoiser(hidden_states, prompt_embeds[None], timestep=timestep, img_shapes=img_shapes)[0]
            for prompt_embeds in inputs.prompt_embeds
        ]
        return torch.cat(velocities)[:, : prod(grid)]  # The rows after these are the input image's.

    def load_peer_denoiser(self, context: RuntimeContext) -> Any:
        denoiser = super().load_peer_denoiser(context)
        # The rotary tables were computed on the meta device, so they are built again.
        rope = denoiser.pos_embed
        denoiser.pos_embed = type(rope)(rope.theta, rope.axes_dim, rope.scale_rope)
        return denoiser

    def peer_denoising_pipeline(self, context: RuntimeContext) -> Any:
        encoders = {"text_encoder": None, "tokenizer": None}
        if self.model.variant.is_editor:
            encoders["processor"] = None
        scheduler_config = self.checkpoint.read_json("scheduler/scheduler_config.json")
        pipeline = self._pipeline_class(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler.from_config(scheduler_config),
            vae=peer.load_component(diffusers.AutoencoderKLQwenImage, self.checkpoint, "vae", context),
            transformer=self.load_peer_denoiser(context),
            **encoders,
        )
        peer.silence(pipeline)
        return pipeline

    def peer_encoded_inputs(self, step: GuidedStep, context: RuntimeContext) -> dict[str, Any]:
        prompt_len, negative_len = self._text_lens(step.size, step.num_input_images)
        embed_dim = self.config.joint_attention_dim
        kwargs: dict[str, Any] = {
            "prompt_embeds": seeded_tensor(context, 1, prompt_len, embed_dim),
            "negative_prompt_embeds": seeded_tensor(context, 1, negative_len, embed_dim),
        }
        if step.num_input_images:
            kwargs["image"] = noise_images(step.size, step.num_input_images)
        return kwargs

    def their_pipeline(self, context: RuntimeContext) -> Any:
        folder = self.checkpoint.folder
        overrides = {}
        if self.model.variant.is_editor:
            image_processor = Qwen2VLImageProcessorPil.from_pretrained(folder / "processor")
            tokenizer = Qwen2Tokenizer.from_pretrained(folder / "tokenizer")
            overrides["processor"] = ImageOnlyProcessor(image_processor, tokenizer)
        pipeline = self._pipeline_class.from_pretrained(folder, dtype=context.dtype, **overrides)
        pipeline.to(context.device)
        if self.model.variant.is_editor:
            pipeline.text_encoder.register_forward_pre_hook(_add_token_type_ids, with_kwargs=True)
        peer.silence(pipeline)
        return pipeline

    def their_image(self, pipeline: Any, request: dict[str, Any]) -> Image:
        kwargs = self._pipeline_kwargs(request)
        if pipeline.dtype != torch.float32:
            kwargs["latents"] = self._initial_noise(request)[None]
        output = pipeline(
            **kwargs,
            true_cfg_scale=request["guidance_scale"],
            negative_prompt=request["negative_prompt"],
            max_sequence_length=MAX_SEQUENCE_LENGTH,
        )
        return output.images[0]
