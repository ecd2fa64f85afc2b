"""Qwen-Image's block, with its text and image streams."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_kernels._hooks import has_hooks
from omni_kernels.attention import Sequences

from .base import FusedForward, check_norms, check_nothing_is_bypassed
from .linears import linear
from .streams import Modulation, Stream, StreamMetadata, double_stream_block, offsets, saturated

BLOCK_NORMS = ("txt_norm1", "txt_norm2", "img_norm1", "img_norm2")
QK_NORMS = ("norm_added_q", "norm_added_k", "norm_q", "norm_k")


class BatchMetadata(NamedTuple):
    text: StreamMetadata
    image: StreamMetadata
    queries: Sequences
    keys: Sequences


def _build_metadata(
    batch_size: int,
    text_mask: Tensor | None,
    rotary_emb: tuple[Tensor, Tensor],
    modulate_index: Tensor | None,
    temb: Tensor,
) -> BatchMetadata:
    """Pack each batch item as one sequence: its text, then its image. Nothing here waits for the device."""
    image_freqs, text_freqs = rotary_emb
    text_len = len(text_freqs)
    image_len = len(image_freqs)
    seq_len = text_len + image_len
    num_rows = batch_size * seq_len
    q_indices = torch.arange(num_rows, device=image_freqs.device).view(batch_size, seq_len)

    # Visible keys are packed at the front. Masked text follows them, in a last sequence that has no queries.
    visible = (
        torch.ones_like(q_indices) if text_mask is None else F.pad(text_mask.long(), (0, image_len), value=1)
    )
    visible_so_far = visible.flatten().cumsum(0).view_as(q_indices)
    num_visible = visible_so_far[-1, -1]
    masked_so_far = q_indices + 1 - visible_so_far
    kv_indices = torch.where(visible > 0, visible_so_far - 1, num_visible + masked_so_far - 1)

    # Some editors give the input images a timestep of their own. `modulate_index` is 1 on those tokens, and
    # `temb` then holds a second batch of embeddings.
    modulation_index = q_indices // seq_len
    num_timesteps = 1
    if modulate_index is not None:
        modulation_index = modulation_index + batch_size * F.pad(modulate_index, (text_len, 0))
        num_timesteps = 2
    temb = temb.unflatten(0, (num_timesteps, -1)).expand(-1, batch_size, -1).flatten(0, 1)

    cos_sin = torch.cat([torch.view_as_real(text_freqs), torch.view_as_real(image_freqs)])
    cos_sin = cos_sin.expand(batch_size, -1, -1, -1)

    # Under torch.compile, a `slice` object would turn the lengths into constants.
    def stream_metadata(start: int, stop: int, stream_temb: Tensor) -> StreamMetadata:
        def stream_rows(x: Tensor) -> Tensor:
            return x[:, start:stop].flatten(0, 1).contiguous()

        return StreamMetadata(
            q_indices=stream_rows(q_indices),
            kv_indices=stream_rows(kv_indices),
            cos_sin=stream_rows(cos_sin),
            modulation_index=stream_rows(modulation_index),
            temb=stream_temb,
            silu_temb=F.silu(stream_temb),
        )

    max_masked_keys = batch_size * text_len
    return BatchMetadata(
        text=stream_metadata(0, text_len, temb[:batch_size]),
        image=stream_metadata(text_len, seq_len, temb),
        queries=Sequences(offsets(q_indices[:, -1] + 1, num_rows), longest=seq_len, rows=num_rows),
        keys=Sequences(
            offsets(visible_so_far[:, -1], num_rows), longest=max(seq_len, max_masked_keys), rows=num_rows
        ),
    )


def _modulation(module: Any, stream: StreamMetadata) -> Modulation:
    silu, projection = module._modules.values()
    vectors = module(stream.temb) if has_hooks(module, silu) else linear(projection, stream.silu_temb)
    return Modulation(*vectors.chunk(6, dim=1))


class QwenImageBlock(FusedForward):
    build_metadata = staticmethod(_build_metadata)

    def check(self) -> None:
        block = self.module
        attn = block._modules["attn"]
        qk_norms = [attn._modules[name] for name in QK_NORMS]
        block_norms = [block._modules[name] for name in BLOCK_NORMS]
        check_nothing_is_bypassed(attn, "QwenDoubleStreamAttnProcessor2_0", attn, *qk_norms, *block_norms)
        check_norms(qk_norms, "RMSNorm")
        check_norms(block_norms, "LayerNorm")

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_mask: Tensor | None,
        temb: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor],
        joint_attention_kwargs: dict[str, Any] | None = None,
        modulate_index: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        self.check_call(joint_attention_kwargs)
        modules = self.module._modules
        metadata = self.metadata(
            hidden_states.shape[0], encoder_hidden_states_mask, image_rotary_emb, modulate_index, temb
        )
        text_modulation = _modulation(modules["txt_mod"], metadata.text)
        image_modulation = _modulation(modules["img_mod"], metadata.image)
        text, image = double_stream_block(
            modules["attn"],
            text=Stream(encoder_hidden_states, text_modulation, modules["txt_mlp"], metadata.text),
            image=Stream(hidden_states, image_modulation, modules["img_mlp"], metadata.image),
            queries=metadata.queries,
            keys=metadata.keys,
            eps=modules["img_norm1"].eps,
        )
        return saturated(text), saturated(image)
