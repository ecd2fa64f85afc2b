"""FLUX's attention, in both kinds of block. One kernel norms, rotates and joins the streams' Q, K and V."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni_kernels.attention import Sequences, attention

from .base import IMAGE_QKV, TEXT_QKV, FusedForward, check_nothing_is_bypassed, linear, write_qkv


class StreamMetadata(NamedTuple):
    indices: Tensor  # These give each row's position among the packed queries and keys.
    cos_sin: Tensor


class BatchMetadata(NamedTuple):
    text: StreamMetadata  # A single-stream block has none, and all its rows are in `image`.
    image: StreamMetadata
    sequences: Sequences


def _build_metadata(batch_size: int, text_len: int, cos: Tensor, sin: Tensor) -> BatchMetadata:
    seq_len = len(cos)
    indices = torch.arange(batch_size * seq_len, device=cos.device).view(batch_size, seq_len)
    cos_sin = torch.stack([cos[:, ::2], sin[:, ::2]], dim=2).float()  # diffusers repeats each pair's value.

    def stream_metadata(tokens: slice) -> StreamMetadata:
        return StreamMetadata(indices[:, tokens].flatten(), cos_sin[tokens].repeat(batch_size, 1, 1))

    return BatchMetadata(
        text=stream_metadata(slice(0, text_len)),
        image=stream_metadata(slice(text_len, seq_len)),
        sequences=Sequences.equal(batch_size, seq_len, cos.device),
    )


class FluxAttention(FusedForward):
    build_metadata = staticmethod(_build_metadata)

    def check(self) -> None:
        attn = self.module
        norms = [module for name, module in attn._modules.items() if name.startswith("norm_")]
        check_nothing_is_bypassed(attn, "FluxAttnProcessor", *norms)
        if attn.fused_projections:
            raise ValueError("the patch would bypass this model's fused projections")

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        *,
        image_rotary_emb: tuple[Tensor, Tensor],
        **attention_kwargs: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        self.check_call(attention_kwargs)
        attn = self.module
        batch_size, image_len, _ = hidden_states.shape
        text_len = 0 if encoder_hidden_states is None else encoder_hidden_states.shape[1]
        metadata = self.metadata(batch_size, text_len, *image_rotary_emb)

        q = hidden_states.new_empty(metadata.sequences.rows, attn.heads, attn.head_dim)
        kv = hidden_states.new_empty(metadata.sequences.rows, 2, attn.heads, attn.head_dim)
        streams = [(IMAGE_QKV, hidden_states, metadata.image)]
        if encoder_hidden_states is not None:
            streams.append((TEXT_QKV, encoder_hidden_states, metadata.text))
        for names, x, (indices, cos_sin) in streams:
            write_qkv(attn, names, x, cos_sin, q_to=(q, indices), kv_to=(kv, indices))

        k, v = kv.unbind(1)
        out = attention(q, k, v, metadata.sequences).view(batch_size, text_len + image_len, -1)
        if encoder_hidden_states is None:
            return out
        text, image = out.split_with_sizes([text_len, image_len], dim=1)
        return linear(attn._modules["to_out"]._modules["0"], image), linear(attn._modules["to_add_out"], text)
