"""Qwen-Image 2.1's block. Its one stream is a prefix of text and source images, then the target image.

The first step runs the whole stream and stores the prefix's keys and values. Later steps run only the target.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni_kernels.attention import Sequences, attention
from omni_kernels.attention.drop_in import scaled_dot_product_attention
from omni_kernels.modulated_norm import modulated_norm

from .base import FusedForward, check_norms, check_nothing_is_bypassed
from .linears import linear, modulated_linears
from .streams import IMAGE_QKV, offsets, qkv_projections, saturated, write_qkv


class Modulation(NamedTuple):
    """All blocks share these. `choices` gives each row's timestep, as a row of the others."""

    choices: Tensor
    no_shift: Tensor
    scale_msa: Tensor
    gate_msa: Tensor
    scale_mlp: Tensor
    gate_mlp_by_row: Tensor


class Segment(NamedTuple):
    """A run of text or an image in the prefix. It attends to the keys before its `end`."""

    start: int
    end: int
    mask: Tensor | None


class BatchMetadata(NamedTuple):
    modulation: Modulation
    cos_sin: Tensor
    q_indices: Tensor
    kv_indices: Tensor  # These leave room for the cached keys of each batch item.
    segments: list[Segment]
    target_start: int  # among the queries
    target_queries: Sequences
    keys: Sequences
    key_order: Tensor | None  # With masked text, this order puts the visible keys first.


def _modulation(vectors: Tensor, is_target: Tensor | None, batch_size: int, q_len: int) -> Modulation:
    """With `is_target`, the last of the vectors is for timestep 0, which the prefix uses."""
    choices = torch.arange(batch_size, device=vectors.device)[:, None].expand(-1, q_len)
    if is_target is not None:
        choices = torch.where(is_target, choices.clamp(max=len(vectors) - 2), len(vectors) - 1)
    choices = choices.clamp(max=len(vectors) - 1).flatten()  # One timestep may serve the whole batch.
    scale_msa, gate_msa, scale_mlp, gate_mlp = vectors.chunk(4, dim=1)
    return Modulation(
        choices=choices,
        no_shift=vectors.new_zeros(scale_msa.shape),
        scale_msa=scale_msa.contiguous(),
        gate_msa=gate_msa.tanh(),
        scale_mlp=scale_mlp.contiguous(),
        gate_mlp_by_row=gate_mlp.tanh()[choices],
    )


def _segment(start: int, end: int, is_text: bool, key_mask: Tensor | None, device: torch.device) -> Segment:
    mask = None if key_mask is None else key_mask[..., :end]
    if is_text:
        causal = torch.ones(end - start, end, dtype=torch.bool, device=device).tril(start)
        mask = causal if mask is None else causal & mask
    return Segment(start, end, mask)


def _build_metadata(
    batch_size: int,
    num_cached: int,
    vectors: Tensor,
    freqs: Tensor,
    is_target: Tensor | None,
    segments: list[tuple[int, int, bool]] | None,
    cached_step_mask: Tensor | None,
    first_step_mask: Tensor | None,
) -> BatchMetadata:
    """Nothing here waits for the device."""
    device = freqs.device
    q_len = len(freqs)
    k_len = num_cached + q_len
    num_keys = batch_size * k_len
    key_mask = cached_step_mask if first_step_mask is None else first_step_mask[:, None, None]
    target_start = segments[-1][1] if segments else 0
    target_len = q_len - target_start
    items_so_far = torch.arange(1, batch_size + 1, device=device)

    # Masked keys go in a last sequence, which has no queries.
    key_ends = items_so_far * k_len
    key_order = None
    if key_mask is not None:
        key_ends = key_mask.flatten(1).sum(1).cumsum(0)
        key_order = (~key_mask).flatten().int().argsort(stable=True)
    max_masked_keys = batch_size * (k_len - target_len)
    num_targets = batch_size * target_len

    return BatchMetadata(
        modulation=_modulation(vectors, is_target, batch_size, q_len),
        cos_sin=torch.view_as_real(freqs).repeat(batch_size, 1, 1),
        q_indices=torch.arange(batch_size * q_len, device=device),
        kv_indices=torch.arange(num_keys, device=device).view(batch_size, k_len)[:, num_cached:].flatten(),
        segments=[_segment(*segment, key_mask, device) for segment in segments or []],
        target_start=target_start,
        target_queries=Sequences(offsets(items_so_far * target_len, num_targets), target_len, num_targets),
        keys=Sequences(offsets(key_ends, num_keys), max(k_len, max_masked_keys), num_keys),
        key_order=key_order,
    )


def _attend(q: Tensor, kv: Tensor, metadata: BatchMetadata) -> Tensor:
    """`q` is `[batch, tokens, heads, dim]`, as the result is. `kv` is `[batch, keys, 2, heads, dim]`."""
    outputs = []
    for start, end, mask in metadata.segments:
        k, v = kv[:, :end].transpose(1, 3).unbind(2)
        out = scaled_dot_product_attention(q[:, start:end].transpose(1, 2), k, v, mask)
        outputs.append(out.transpose(1, 2))

    packed_kv = kv.flatten(0, 1)
    if metadata.key_order is not None:
        packed_kv = packed_kv.index_select(0, metadata.key_order)
    target = q[:, metadata.target_start :]
    k, v = packed_kv.unbind(1)
    out = attention(target.flatten(0, 1), k, v, metadata.target_queries, metadata.keys).view(target.shape)
    return torch.cat([*outputs, out], dim=1) if outputs else out


class QwenImage21Block(FusedForward):
    build_metadata = staticmethod(_build_metadata)

    def check(self) -> None:
        modules = self.module._modules
        attn = modules["attn"]
        qk_norms = [attn._modules["norm_q"], attn._modules["norm_k"]]
        block_norms = [modules["img_norm1"], modules["img_norm2"]]
        check_nothing_is_bypassed(attn, "QwenImage21AttnProcessor", attn, *qk_norms, *block_norms)
        check_norms(qk_norms, "RMSNorm")
        check_norms(block_norms, "LayerNorm")

    def forward(
        self,
        hidden_states: Tensor,
        modulation: Tensor,
        rotary_emb: Tensor,
        attention_mask: Tensor | None = None,
        target_token_mask: Tensor | None = None,
        layer_cache: Any = None,
        kv_cache_mode: str | None = None,
        cache_write_slice: slice | None = None,
        segments: list[tuple[int, int, bool]] | None = None,
        key_valid: Tensor | None = None,
    ) -> Tensor:
        self.check_call()
        modules = self.module._modules
        attn = modules["attn"]
        eps = modules["img_norm1"].eps
        batch_size, q_len, _ = hidden_states.shape
        heads_shape = (attn.heads, attn.inner_dim // attn.heads)
        cached = layer_cache.get() if kv_cache_mode == "cached" else None
        num_cached = 0 if cached is None else cached[0].shape[1]
        metadata = self.metadata(
            batch_size,
            num_cached,
            modulation,
            rotary_emb,
            target_token_mask,
            segments,
            attention_mask,
            key_valid,
        )
        choices, no_shift, scale_msa, gate_msa, scale_mlp, gate_mlp_by_row = metadata.modulation

        x = hidden_states.flatten(0, 1)
        q = x.new_empty(len(x), *heads_shape)
        packed_kv = x.new_empty(metadata.keys.rows, 2, *heads_shape)
        projections = qkv_projections(attn, IMAGE_QKV)
        _, *qkv = modulated_linears(projections, x, no_shift, scale_msa, choices=choices, eps=eps)
        write_qkv(
            attn,
            IMAGE_QKV,
            qkv,
            metadata.cos_sin,
            q_to=(q, metadata.q_indices),
            kv_to=(packed_kv, metadata.kv_indices),
        )
        kv = packed_kv.unflatten(0, (batch_size, -1))
        if cached is not None:
            kv[:, :num_cached, 0], kv[:, :num_cached, 1] = cached
        elif kv_cache_mode == "extract":
            layer_cache.store(*kv[:, cache_write_slice].clone().unbind(2))

        attn_out = _attend(q.unflatten(0, (batch_size, q_len)), kv, metadata)
        update = linear(attn._modules["to_out"]._modules["0"], attn_out.reshape(len(x), -1))
        residual, normed = modulated_norm(x, no_shift, scale_mlp, update, gate_msa, choices, eps=eps)
        out = residual.addcmul_(gate_mlp_by_row, modules["img_mlp"](normed)).view(hidden_states.shape)
        return saturated(out)
