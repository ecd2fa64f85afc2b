"""Bagel's mixture of transformers: two experts that share each layer's attention.

Latent patches go through the generation expert. Everything else (text, vision tokens, and the two marker
tokens around an image) goes through the understanding expert, which is an ordinary language model.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from omni_models.layers.batch_index import BatchIndex, index_batch
from omni_models.layers.embeddings import Grid, grid_position_ids, rope_angles, sinusoidal_embedding
from omni_models.layers.joint_attention import JointAttention
from omni_models.layers.linear import Linear
from omni_models.layers.mlp import Projector
from omni_models.layers.norm import RMSNorm
from omni_models.layers.packing import Packing, pack
from omni_models.layers.residual import PendingResidual
from omni_models.layers.sequence_parallel import SequenceParallel
from omni_models.llm.kv_cache import KVCache
from omni_models.llm.model import DecoderLayer, LanguageModel
from omni_models.quantization.base import LayerRole
from omni_models.runtime.context import RuntimeContext
from omni_models.vae.latent_format import LatentFormat

from .config import LlmConfig, VitConfig
from .vision import VisionTower

# The streams, in the order of `Packing.streams`.
PATCHES = 0
MARKERS = 1
TIMESTEP_FEATURES = 256


class KVPrefix(NamedTuple):
    """What has been prefilled: its slots in the KV cache, and the RoPE position of whatever comes next."""

    slots: range = range(0)
    next_position: int = 0

    def extended(self, num_slots: int, num_positions: int) -> "KVPrefix":
        """Each token of text takes a position, but a whole image takes only one."""
        slots = range(self.slots.start, self.slots.stop + num_slots)
        return KVPrefix(slots, self.next_position + num_positions)


class ImageInputs(NamedTuple):
    """What one image of a batch is conditioned on."""

    prefixes: Sequence[KVPrefix]  # one for each guidance branch
    grid: Grid


class PackedBatch(NamedTuple):
    """The transformer's inputs that stay the same from step to step."""

    # These two have an entry for each patch of the images' joined latents.
    position_ids: Tensor  # its row in the learned table of positions
    image_of_patch: Tensor

    marker_embeds: Tensor  # this rank's rows of the marker stream
    rows: BatchIndex  # of the patch stream
    packing: Packing


class KVWriteBack(NamedTuple):
    """Which of attention's keys and values each layer leaves in the KV cache, and where."""

    rows: slice
    slots: slice


class BagelTransformer(nn.Module):
    """The `prefill_*` methods read the context into a KV cache, and `forward` is one denoising step."""

    def __init__(
        self,
        llm_config: LlmConfig,
        vit_config: VitConfig | None,
        latent_format: LatentFormat,
        max_grid_side: int,
        marker_ids: Sequence[int],
        context: RuntimeContext,
    ) -> None:
        super().__init__()
        self.context = context
        self._config = llm_config.language_config
        self._rope_theta = llm_config.rope_theta
        self._latent_format = latent_format
        self._max_grid_side = max_grid_side
        self._marker_ids = list(marker_ids)
        hidden_size = llm_config.hidden_size

        self.language_model = LanguageModel(self._config, context)
        self.generation_layers: Any = nn.ModuleList(
            DecoderLayer(self._config, context.groups.tp, down_role=LayerRole.SENSITIVE)
            for _ in range(llm_config.num_hidden_layers)
        )
        self.generation_norm = RMSNorm(hidden_size, llm_config.rms_norm_eps)
        self.vision_tower = None if vit_config is None else VisionTower(vit_config, hidden_size, context)
        self.time_in = Projector(TIMESTEP_FEATURES, hidden_size, nn.SiLU())
        self.position_embedding = nn.Embedding(max_grid_side**2, hidden_size)
        self.image_in = Linear(latent_format.patch_dim, hidden_size)
        self.image_out = Linear(hidden_size, latent_format.patch_dim, batch_invariant=True)

    def rope_angles(self, positions: Tensor) -> Tensor:
        return rope_angles(positions, self._config.head_dim, self._rope_theta)

    def embed_sigmas(self, sigmas: Sequence[float]) -> Tensor:
        timesteps = self.context.to_device(torch.tensor(sigmas, dtype=torch.float32))
        return self.time_in(sinusoidal_embedding(timesteps, TIMESTEP_FEATURES).to(self.context.dtype))

    # Prefilling. Each method appends to `prefix` in the cache, and returns the longer prefix.

    def prefill_text(self, token_ids: Sequence[int], prefix: KVPrefix, cache: KVCache) -> KVPrefix:
        angles = self.rope_angles(prefix.next_position + torch.arange(len(token_ids)))
        self.language_model.prefill(self.language_model.embed(token_ids), angles, cache, prefix.slots)
        return prefix.extended(len(token_ids), num_positions=len(token_ids))

    def prefill_pixels(self, pixel_values: Tensor, prefix: KVPrefix, cache: KVCache) -> KVPrefix:
        """Read an image through the vision tower, to understand it."""
        assert self.vision_tower is not None
        with self.context.platform.varying_shapes():
            embeds = torch.cat([self.language_model.embed(self._marker_ids), self.vision_tower(pixel_values)])
        angles = self.rope_angles(torch.full([len(embeds)], prefix.next_position))
        self.language_model.prefill(embeds, angles, cache, prefix.slots, causal=False)
        return prefix.extended(len(embeds), num_positions=1)

    def prefill_latents(self, latents: Tensor, grid: Grid, prefix: KVPrefix, cache: KVCache) -> KVPrefix:
        """Read an image's latents through the generation expert at timestep 0, for an edit to copy from."""
        extended = prefix.extended(len(latents) + len(self._marker_ids), num_positions=1)
        cache.reserve(extended.slots.stop)
        # The cache holds all of a tensor rank's heads, so the image is not split among Ulysses ranks.
        context = self.context.tensor_parallel_only()
        batch = self.pack([ImageInputs([prefix], grid)], context)
        time_embeddings = self.embed_sigmas([0])
        write_back = KVWriteBack(
            rows=slice(
                len(prefix.slots), len(extended.slots)
            ),  # among the keys, the image follows its prefix
            slots=slice(prefix.slots.stop, extended.slots.stop),
        )
        self._run_layers(latents, batch, time_embeddings, cache.tensor, context, write_back)
        return extended

    # Denoising.

    def pack(self, images: Sequence[ImageInputs], context: RuntimeContext) -> PackedBatch:
        """All of an image's tokens share one RoPE position, so their order is free."""
        patch_angles = []
        marker_angles = []
        slots = []
        for prefixes, grid in images:
            for prefix in prefixes:
                angles = self.rope_angles(torch.tensor([prefix.next_position]))
                patch_angles.append(angles.expand(prod(grid), -1))
                marker_angles.append(angles.expand(len(self._marker_ids), -1))
                slots.append(prefix.slots)
        packing = pack([patch_angles, marker_angles], buckets=[1, 1], context=context, prefixes=slots)

        num_patches = [prod(image.grid) for image in images]
        no_other_rows = [[0] * len(image.prefixes) for image in images]
        position_ids = torch.cat([grid_position_ids(image.grid, self._max_grid_side) for image in images])
        marker_embeds = self.language_model.embed(self._marker_ids * packing.num_branches)
        return PackedBatch(
            position_ids=context.to_device(position_ids),
            image_of_patch=context.to_device(torch.repeat_interleave(torch.tensor(num_patches))),
            marker_embeds=SequenceParallel(context).shard(packing.streams[MARKERS].pad(marker_embeds)),
            rows=index_batch(num_patches, no_other_rows, packing.streams[PATCHES], context),
            packing=packing,
        )

    def forward(
        self, latents: Tensor, batch: PackedBatch, time_embeddings: Tensor, kv_cache: Tensor
    ) -> Tensor:
        """From all the images' `[patches, patch_dim]`, return each image's velocities, branch by branch."""
        hidden = self._run_layers(latents, batch, time_embeddings, kv_cache, self.context)
        _, normed = hidden.rms_norm(self.generation_norm)
        velocities = SequenceParallel(self.context).unshard(self.image_out(normed))
        return self._latent_format.from_model_order(velocities[batch.rows.patch_rows])

    def _run_layers(
        self,
        latents: Tensor,
        batch: PackedBatch,
        time_embeddings: Tensor,
        kv_cache: Tensor,
        context: RuntimeContext,
        write_back: KVWriteBack | None = None,
    ) -> PendingResidual:
        """Return the patches' last hidden states."""
        patches = self._latent_format.to_model_order(latents).to(context.dtype)
        embeds = self.image_in(patches) + time_embeddings[batch.image_of_patch]
        embeds += self.position_embedding(batch.position_ids)
        streams = [PendingResidual(embeds[batch.rows.patch_of_row]), PendingResidual(batch.marker_embeds)]
        for layer, layer_kv in enumerate(SequenceParallel(context).local_kv(kv_cache)):
            experts = [self.generation_layers[layer], self.language_model.layers[layer]]
            self._attend(experts, streams, batch.packing, layer_kv, context, write_back)
            streams = [expert.feed_forward(hidden) for expert, hidden in zip(experts, streams, strict=True)]
        return streams[PATCHES]

    def _attend(
        self,
        experts: list[DecoderLayer],
        streams: list[PendingResidual],
        packing: Packing,
        layer_kv: Tensor,
        context: RuntimeContext,
        write_back: KVWriteBack | None,
    ) -> None:
        """Run one layer's attention over both streams.

        It replaces the items of `streams`, so that the old ones are free before the MLP. Tensors that
        lingered would push later ones into the MLP's large blocks, which would then be reserved twice.
        """
        attention = JointAttention(
            packing, self._config.heads, context, interleaved_rope=False, kv_cache=layer_kv
        )
        for stream, expert in enumerate(experts):
            residual, qkv = expert.before_attention(streams[stream])
            streams[stream] = PendingResidual(residual)
            attention.write(stream, qkv, expert.qk_norm)
        attention.attend()
        if write_back is not None:
            layer_kv[write_back.slots] = attention.kv[write_back.rows]
        for stream, expert in enumerate(experts):
            streams[stream] = expert.after_attention(streams[stream].x, attention.read(stream))
