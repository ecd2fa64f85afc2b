"""A tensor-parallel, decoder-only transformer over a KV cache."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omni_kernels import Sequences, attention, decode_attention, qk_norm_rope
from omni_kernels.fused_linear import MAX_DECODE_ROWS
from omni_models.layers.embeddings import cos_sin_table
from omni_models.layers.linear import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    all_gather_columns,
)
from omni_models.layers.mlp import MLP
from omni_models.layers.norm import QKNorm, RMSNorm
from omni_models.layers.packing import MAX_SEQLEN_BUCKET, TEXT_BUCKET, round_up
from omni_models.layers.residual import PendingResidual
from omni_models.memory.offload_group import OffloadGroup
from omni_models.quantization.base import LayerRole
from omni_models.quantization.inputs import LinearInput
from omni_models.runtime.context import RuntimeContext
from omni_models.runtime.graph_runner import CUDAGraphRunner
from omni_platforms.collectives import ProcessGroup

from .config import MAX_CAPTURED_ROWS, LanguageConfig
from .kv_cache import KVCache, KVCachePool

# The offload groups, under the names that users see.
LAYERS_GROUP = "language model"
LM_HEAD_GROUP = "its head"
EMBEDDING_GROUP = "its embedding"


class DecoderLayer(nn.Module):
    """The caller supplies the attention. Bagel calls the parts, as it shares one between two layers."""

    def __init__(
        self, config: LanguageConfig, group: ProcessGroup, down_role: LayerRole = LayerRole.BLOCK
    ) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        eps = config.rms_norm_eps
        q_size = config.num_attention_heads * config.head_dim
        kv_size = config.num_key_value_heads * config.head_dim
        self._local_heads = config.heads.shard(group.size)
        self._rotary_dim = config.rotary_dim

        self.attention_norm = RMSNorm(hidden_size, eps)
        self.qkv = ColumnParallelLinear(
            hidden_size,
            [q_size, kv_size, kv_size],
            group=group,
            unit=config.head_dim,
            bias=config.qkv_bias,
            role=LayerRole.BLOCK,
            batch_invariant=True,
        )
        self.qk_norm = QKNorm("rms", config.head_dim, eps) if config.qk_norm else None
        self.out = RowParallelLinear(
            q_size, hidden_size, group=group, bias=False, role=LayerRole.BLOCK, batch_invariant=True
        )
        self.post_attention_norm = RMSNorm(hidden_size, eps) if config.post_norms else None

        self.mlp_norm = RMSNorm(hidden_size, eps)
        self.mlp = MLP(
            hidden_size,
            config.intermediate_size,
            "swiglu",
            group=group,
            bias=False,
            down_role=down_role,
            stored_fused=config.gate_up_stored_fused,
            batch_invariant=True,
        )
        self.post_mlp_norm = RMSNorm(hidden_size, eps) if config.post_norms else None

    def forward(
        self,
        hidden: PendingResidual,
        cos_sin: Tensor,
        q_indices: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        attend: Callable[[Tensor, Tensor], Tensor],
    ) -> PendingResidual:
        """`q_indices` counts the rows from 0. Their keys and values go to `slot_mapping` in `kv_cache`."""
        residual, qkv = self.before_attention(hidden)
        q, k, v = self._local_heads.split_qkv(qkv)
        rotated_q = q.new_empty(q.shape)
        qk_norm_rope(
            q,
            k,
            v,
            cos_sin,
            q_to=(rotated_q, q_indices),
            kv_to=(kv_cache, slot_mapping),
            norm=None if self.qk_norm is None else self.qk_norm.for_kernel(),
            pair_distance=self._rotary_dim // 2,
        )
        hidden = self.after_attention(residual, attend(rotated_q, kv_cache).flatten(1))
        return self.feed_forward(hidden)

    def before_attention(self, hidden: PendingResidual) -> tuple[Tensor, Tensor]:
        """Return the summed hidden states, and the fused queries, keys and values."""
        residual, normed = hidden.rms_norm(self.attention_norm, self.qkv.input_format(len(hidden.x)))
        return residual, self.qkv(normed)

    def after_attention(self, residual: Tensor, attended: LinearInput) -> PendingResidual:
        return PendingResidual(residual, self.out(attended), self.post_attention_norm)

    def feed_forward(self, hidden: PendingResidual) -> PendingResidual:
        residual, normed = hidden.rms_norm(self.mlp_norm, self.mlp.up.input_format(len(hidden.x)))
        down = self.mlp.down
        rows = len(residual)
        # A decode batch has a kernel of its own, without this epilogue.
        if rows > MAX_DECODE_ROWS and self.post_mlp_norm is None and down.has_residual_epilogue(rows):
            # The norm wrote attention's sum to a new tensor, so the caller's is not changed.
            down.add_to_residual(self.mlp.intermediate(normed), residual)
            return PendingResidual(residual)
        return PendingResidual(residual, self.mlp(normed), self.post_mlp_norm)


class LanguageModel(nn.Module):
    """Only tensor parallelism splits it. Ranks along the other axes repeat its work."""

    def __init__(self, config: LanguageConfig, context: RuntimeContext) -> None:
        super().__init__()
        self.config = config
        self.context = context
        group = context.groups.tp
        self.local_heads = config.heads.shard(group.size)
        self.kv_pool = KVCachePool(config.num_hidden_layers, self.local_heads, context)

        self.embedding = VocabParallelEmbedding(config.vocab_size, config.hidden_size, group=group)
        self.layers: Any = nn.ModuleList(DecoderLayer(config, group) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = ColumnParallelLinear(
            config.hidden_size, [config.lm_head_size], group=group, bias=False, batch_invariant=True
        )
        self._prefill_graphs = CUDAGraphRunner(self._prefill, context, [LAYERS_GROUP])

    def offload_groups(self, stage: str) -> list[OffloadGroup]:
        return [
            OffloadGroup(LAYERS_GROUP, stage, self.layers, repeated=True),
            OffloadGroup(LM_HEAD_GROUP, stage, [self.lm_head], repeated=True),
            OffloadGroup(EMBEDDING_GROUP, stage, [self.embedding], repeated=True),
        ]

    def embed(self, token_ids: Sequence[int]) -> Tensor:
        return self.embedding(self.context.to_device(torch.tensor(token_ids)))

    def cos_sin(self, rope_angles: Tensor) -> Tensor:
        """The RoPE table for `[tokens, rotary_dim / 2]` angles. A head's other channels get an angle of 0."""
        num_unrotated_pairs = self.config.head_dim // 2 - rope_angles.shape[1]
        return cos_sin_table(self.context.to_device(F.pad(rope_angles, (0, num_unrotated_pairs))))

    def prefill(
        self,
        embeddings: Tensor,
        rope_angles: Tensor,
        cache: KVCache,
        prefix: range = range(0),
        causal: bool = True,
    ) -> None:
        """Cache the keys and values of `embeddings`, in the slots after `prefix`, which they all attend to.

        Padding may overwrite a few slots beyond theirs.
        """
        # For a short prompt, launching the kernels would take several times as long as running them.
        use_graph = causal and len(embeddings) <= MAX_CAPTURED_ROWS
        if use_graph:
            padding = (0, 0, 0, round_up(len(embeddings), TEXT_BUCKET) - len(embeddings))
            embeddings = F.pad(embeddings, padding)
            rope_angles = F.pad(rope_angles, padding)
        end_slot = prefix.stop + len(embeddings)
        cache.reserve(end_slot)

        queries = Sequences.of([len(embeddings)], embeddings.device)
        key_offsets = self.context.to_device(torch.tensor([prefix.start, end_slot], dtype=torch.int32))
        max_key_length = round_up(end_slot - prefix.start, MAX_SEQLEN_BUCKET)
        keys = Sequences(key_offsets, max_key_length, len(cache.pool_slots))
        slot_mapping = torch.arange(prefix.stop, end_slot, device=embeddings.device)
        run = self._prefill_graphs if use_graph else self._prefill
        run(embeddings, self.cos_sin(rope_angles), slot_mapping, queries, keys, causal, kv_cache=cache.tensor)

    def _prefill(
        self,
        embeddings: Tensor,
        cos_sin: Tensor,
        slot_mapping: Tensor,
        queries: Sequences,
        keys: Sequences,
        causal: bool,
        kv_cache: Tensor,
    ) -> Tensor:
        def attend(q: Tensor, kv: Tensor) -> Tensor:
            k, v = kv.unbind(1)
            return attention(q, k, v, queries, keys, causal=causal, backend=self.context.attention_backend)

        return self.run_layers(embeddings, cos_sin, kv_cache, slot_mapping, attend).x

    def forward(
        self, token_ids: Tensor, cos_sin: Tensor, first_slots: Tensor, slot_mapping: Tensor, kv_cache: Tensor
    ) -> Tensor:
        """Decode one token in each row, and return the logits for the next.

        Row `i` is cached in slot `slot_mapping[i]`, and attends from `first_slots[i]` up to itself.
        """

        def attend(q: Tensor, kv: Tensor) -> Tensor:
            return decode_attention(q, kv, first_slots, slot_mapping)

        hidden = self.run_layers(self.embedding(token_ids), cos_sin, kv_cache, slot_mapping, attend)
        return self.compute_logits(hidden)

    def compute_logits(self, hidden: PendingResidual) -> Tensor:
        _, normed = hidden.rms_norm(self.norm)
        return all_gather_columns(self.lm_head(normed), self.context.groups.tp)

    def run_layers(
        self,
        embeddings: Tensor,
        cos_sin: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        attend: Callable[[Tensor, Tensor], Tensor],
    ) -> PendingResidual:
        """`attend` takes the queries and one layer's KV cache, which by then holds these rows too."""
        hidden = PendingResidual(embeddings)
        q_indices = torch.arange(len(embeddings), device=embeddings.device)
        for layer, layer_kv in zip(self.layers, kv_cache, strict=True):
            hidden = layer(hidden, cos_sin, q_indices, layer_kv, slot_mapping, attend)
        return hidden
