"""Qwen-Image's diffusion transformer: an image stream and a text stream that meet only in attention."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omni_kernels._launch import cdiv
from omni_models.layers.batch_index import BatchIndex, index_batch
from omni_models.layers.dit_block import BlockModulation, DiTBlock
from omni_models.layers.embeddings import (
    Grid,
    axial_rope_angles,
    centred_grid_positions,
    sinusoidal_embedding,
)
from omni_models.layers.joint_attention import JointAttention
from omni_models.layers.linear import Linear
from omni_models.layers.mlp import MLP, Projector
from omni_models.layers.modulation import ModulationLayers
from omni_models.layers.norm import QKNorm, RMSNorm
from omni_models.layers.packing import TEXT_BUCKET, Packing, StreamRows, pack
from omni_models.layers.residual import GatedResidual
from omni_models.layers.sequence_parallel import SequenceParallel
from omni_models.quantization.base import LayerRole
from omni_models.runtime.context import RuntimeContext

from .config import NUM_TRAIN_TIMESTEPS, TransformerConfig

# The streams, in the order of `Packing.streams`.
IMAGE = 0
TEXT = 1
TIMESTEP_FEATURES = 256
MLP_RATIO = 4


class EncodedImage(NamedTuple):
    patches: Tensor
    grid: Grid


class ImageInputs(NamedTuple):
    """What one image of a batch is conditioned on."""

    prompt_embeds: Sequence[Tensor]  # one for each guidance branch
    grid: Grid
    input_images: Sequence[EncodedImage] = ()


class PackedBatch(NamedTuple):
    """The transformer's inputs that stay the same from step to step. The tensors hold this rank's rows."""

    text: Tensor
    text_modulation_index: Tensor
    input_patches: Tensor  # for each row of the image stream; zeros where it is not an input image's
    image_modulation_index: Tensor
    rows: BatchIndex  # of the image stream
    packing: Packing


class Modulation(NamedTuple):
    """What the timestep does to every block. The axis of 6 is a `BlockModulation`.

    Each image has one modulation. With `zero_cond_t`, its image stream has a second, for its input images.
    """

    image: Tensor  # [layers, 6, num_modulations, hidden_size]
    text: Tensor  # the same
    output: Tensor  # [2, num_modulations, hidden_size]: the final norm's scale, then its shift


class DualStreamBlock(nn.Module):
    def __init__(self, config: TransformerConfig, context: RuntimeContext) -> None:
        super().__init__()
        self._heads = config.heads
        self._context = context
        group = context.groups.tp

        def stream(down_role: LayerRole) -> DiTBlock:
            hidden_size = config.hidden_size
            mlp = MLP(hidden_size, MLP_RATIO * hidden_size, "gelu", group=group, down_role=down_role)
            return DiTBlock(config.heads, QKNorm("rms", config.attention_head_dim), mlp, group=group)

        self.image = stream(down_role=LayerRole.SENSITIVE)  # the image MLP's activations have large outliers
        self.text = stream(down_role=LayerRole.BLOCK)

    def forward(
        self,
        image: GatedResidual,
        text: GatedResidual,
        image_modulation: BlockModulation,
        text_modulation: BlockModulation,
        packing: Packing,
    ) -> tuple[GatedResidual, GatedResidual]:
        attention = JointAttention(packing, self._heads, self._context, interleaved_rope=True)

        def write(
            stream: int, block: DiTBlock, hidden: GatedResidual, modulation: BlockModulation
        ) -> GatedResidual:
            hidden, qkv = block.before_attention(hidden, modulation)
            attention.write(stream, qkv, block.qk_norm)
            return hidden

        image, text = self._context.run_concurrently(
            lambda: write(IMAGE, self.image, image, image_modulation),
            lambda: write(TEXT, self.text, text, text_modulation),
            side_rows=len(text.x),
        )
        attention.attend()
        return self._context.run_concurrently(
            lambda: self.image.after_attention(image, attention.read(IMAGE), image_modulation),
            lambda: self.text.after_attention(text, attention.read(TEXT), text_modulation),
            side_rows=len(text.x),
        )


class DualStreamNetwork(nn.Module):
    """The layers that the transformer and a ControlNet both have, and what they compute ahead."""

    def __init__(self, config: TransformerConfig, num_layers: int, context: RuntimeContext) -> None:
        super().__init__()
        self.config = config
        self.context = context
        self._sp = SequenceParallel(context)
        hidden_size = config.hidden_size
        modulation_size = len(BlockModulation._fields) * hidden_size
        group = context.groups.tp

        self.time_in = Projector(TIMESTEP_FEATURES, hidden_size, nn.SiLU())
        self.image_modulation = ModulationLayers(num_layers, hidden_size, modulation_size, group)
        self.text_modulation = ModulationLayers(num_layers, hidden_size, modulation_size, group)

        self.text_norm = RMSNorm(config.joint_attention_dim)
        self.text_in = Linear(config.joint_attention_dim, hidden_size)
        self.image_in = Linear(config.in_channels, hidden_size)
        self.blocks: Any = nn.ModuleList(DualStreamBlock(config, context) for _ in range(num_layers))

    def modulation_layers(self) -> list[nn.Module]:
        return [*self.image_modulation, *self.text_modulation]

    def pack(self, images: Sequence[ImageInputs]) -> PackedBatch:
        image_angles = []
        text_angles = []
        for image in images:
            grids = [image.grid, *(input_image.grid for input_image in image.input_images)]
            image_angles += [self._rope_angles(_image_positions(grids))] * len(image.prompt_embeds)
            max_prompt_length = max(len(embeds) for embeds in image.prompt_embeds)
            longest_text_angles = self._rope_angles(_text_positions(grids, max_prompt_length))
            text_angles += [longest_text_angles[: len(embeds)] for embeds in image.prompt_embeds]
        packing = pack([image_angles, text_angles], buckets=[1, TEXT_BUCKET], context=self.context)

        text, text_modulation_index = self._pack_text(images, packing.streams[TEXT])
        input_patches, index = self._pack_patches(images, packing.streams[IMAGE])
        image_modulation_index = index.image_of_row
        if self.config.zero_cond_t:
            image_modulation_index = 2 * index.image_of_row + ~index.is_patch
        return PackedBatch(text, text_modulation_index, input_patches, image_modulation_index, index, packing)

    def _pack_text(self, images: Sequence[ImageInputs], stream: StreamRows) -> tuple[Tensor, Tensor]:
        """Return this rank's rows of the text stream, and the image that each belongs to."""
        prompt_embeds = torch.cat([embeds for image in images for embeds in image.prompt_embeds])
        text = self.text_in(self.text_norm(self._sp.shard(stream.pad(prompt_embeds))))
        rows_per_image = [sum(len(embeds) for embeds in image.prompt_embeds) for image in images]
        image_of_row = torch.repeat_interleave(torch.tensor(rows_per_image))
        return text, self.context.to_device(self._sp.shard(stream.pad(image_of_row)))

    def _pack_patches(self, images: Sequence[ImageInputs], stream: StreamRows) -> tuple[Tensor, BatchIndex]:
        """Return this rank's rows of the image stream, with zeros for the noisy patches, and their index."""
        num_patches = [prod(image.grid) for image in images]
        rows = []
        num_input_rows = []
        for image, count in zip(images, num_patches, strict=True):
            zeros = image.prompt_embeds[0].new_zeros(count, self.config.in_channels)
            input_patches = [input_image.patches.to(zeros.dtype) for input_image in image.input_images]
            num_branches = len(image.prompt_embeds)
            rows += [zeros, *input_patches] * num_branches
            num_input_rows.append([sum(len(patches) for patches in input_patches)] * num_branches)
        index = index_batch(num_patches, num_input_rows, stream, self.context)
        return self._sp.shard(stream.pad(torch.cat(rows))), index

    def embed_sigmas(self, sigmas: Sequence[float]) -> Tensor:
        """`[sigmas, hidden_size]`: what the modulation layers take."""
        timesteps = NUM_TRAIN_TIMESTEPS * self.context.to_device(torch.tensor(sigmas, dtype=torch.float32))
        features = sinusoidal_embedding(timesteps, TIMESTEP_FEATURES)
        return F.silu(self.time_in(features.to(self.context.dtype)))

    def _rope_angles(self, positions: Tensor) -> Tensor:
        return axial_rope_angles(self.context.to_device(positions), self.config.axes_dims_rope)


class QwenImageTransformer(DualStreamNetwork):
    """`forward` is one step."""

    def __init__(self, config: TransformerConfig, context: RuntimeContext) -> None:
        super().__init__(config, config.num_layers, context)
        self.output_modulation = Linear(config.hidden_size, 2 * config.hidden_size)
        self.image_out = Linear(config.hidden_size, config.in_channels)

    def forward(
        self, latents: Tensor, batch: PackedBatch, modulation: Modulation, residuals: Sequence[Tensor] = ()
    ) -> Tensor:
        """From all the images' `[patches, patch_dim]`, return each image's velocities, branch by branch.

        A ControlNet's `residuals` have a row for each patch. Each is added after every block of a run.
        """
        noisy_patches = latents.to(self.context.dtype)[batch.rows.patch_of_row]
        patches = torch.where(batch.rows.is_patch[:, None], noisy_patches, batch.input_patches)

        image = GatedResidual(self.image_in(patches), modulation_index=batch.image_modulation_index)
        text = GatedResidual(batch.text, modulation_index=batch.text_modulation_index)
        for layer, block in enumerate(self.blocks):
            image_modulation = BlockModulation(*modulation.image[layer])
            text_modulation = BlockModulation(*modulation.text[layer])
            image, text = block(image, text, image_modulation, text_modulation, batch.packing)
            if residuals:
                run, place_in_run = divmod(layer, cdiv(len(self.blocks), len(residuals)))
                if place_in_run == 0:
                    residual = residuals[run][batch.rows.patch_of_row]
                # If the block's own update is pending, the next norm's kernel still adds that.
                image = image._replace(x=image.x + residual)

        scale, shift = modulation.output
        _, normed = image.modulated_norm(shift, scale)
        return self._sp.unshard(self.image_out(normed))[batch.rows.patch_rows]

    def pack(self, images: Sequence[ImageInputs]) -> PackedBatch:
        batch = super().pack(images)
        # At a new size the output layer may need a new cuBLAS kernel, and loading one waits for the device.
        # This dummy call loads it now, so that the first step stays queued while its graph is captured.
        self.image_out(batch.text.new_zeros(len(batch.input_patches), self.config.hidden_size))
        return batch


def _image_positions(grids: Sequence[Grid]) -> Tensor:
    """`[patches, 3]`: frame, row and column. Each image has a frame of its own, and is centred in it."""
    return torch.cat([centred_grid_positions(grid, frame) for frame, grid in enumerate(grids)])


def _text_positions(grids: Sequence[Grid], num_tokens: int) -> Tensor:
    """`[tokens, 3]`: text runs along the diagonal, from just outside the largest image."""
    start = max(side for grid in grids for side in grid) // 2
    return (start + torch.arange(num_tokens))[:, None].repeat(1, 3)
