"""FLUX's double-stream and single-stream blocks.

Some caches hook a block's attention. A block with a hook that fusing would bypass runs diffusers' own
`forward` instead. The attention has a replacement too, so that it is still fused there.
"""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_kernels._hooks import has_hooks
from omni_kernels.attention import Sequences, attention
from omni_kernels.linear_gelu import linear_gelu
from omni_kernels.modulated_norm import modulated_norm

from .base import FusedForward, MetadataCache, check_norms, check_nothing_is_bypassed, is_patched
from .linears import linear, linears, modulated_linears, plain_weight_and_bias
from .streams import (
    IMAGE_QKV,
    TEXT_QKV,
    Modulation,
    Stream,
    StreamMetadata,
    add_gated,
    double_stream_block,
    empty_q_and_kv,
    is_tanh_gelu,
    qkv_projections,
    saturated,
    write_qkv,
)


class Positions(NamedTuple):
    indices: Tensor  # These give each row's position among the packed queries and keys.
    cos_sin: Tensor


class AttentionMetadata(NamedTuple):
    text: Positions  # A single-stream block has none, and all its rows are in `image`.
    image: Positions
    sequences: Sequences


class BlockMetadata(NamedTuple):
    text: StreamMetadata
    image: StreamMetadata
    sequences: Sequences


def _build_attention_metadata(batch_size: int, text_len: int, cos: Tensor, sin: Tensor) -> AttentionMetadata:
    seq_len = len(cos)
    indices = torch.arange(batch_size * seq_len, device=cos.device).view(batch_size, seq_len)
    cos_sin = torch.stack([cos[:, ::2], sin[:, ::2]], dim=2).float()  # diffusers repeats each pair's value.

    def positions(tokens: slice) -> Positions:
        return Positions(indices[:, tokens].flatten(), cos_sin[tokens].repeat(batch_size, 1, 1))

    return AttentionMetadata(
        text=positions(slice(0, text_len)),
        image=positions(slice(text_len, seq_len)),
        sequences=Sequences.equal(batch_size, seq_len, cos.device),
    )


def _build_block_metadata(
    batch_size: int, text_len: int, cos: Tensor, sin: Tensor, temb: Tensor
) -> BlockMetadata:
    text, image, sequences = _build_attention_metadata(batch_size, text_len, cos, sin)
    temb = temb.expand(batch_size, -1)  # One timestep may serve the whole batch.
    silu_temb = F.silu(temb)

    def stream_metadata(positions: Positions) -> StreamMetadata:
        return StreamMetadata(
            q_indices=positions.indices,
            kv_indices=positions.indices,
            cos_sin=positions.cos_sin,
            modulation_index=positions.indices // len(cos),
            temb=temb,
            silu_temb=silu_temb,
        )

    return BlockMetadata(stream_metadata(text), stream_metadata(image), sequences)


def _check_attention(attn: Any) -> None:
    norms = [module for name, module in attn._modules.items() if name.startswith("norm_")]
    check_nothing_is_bypassed(attn, "FluxAttnProcessor", *norms)
    check_norms(norms, "RMSNorm")
    if attn.fused_projections:
        raise ValueError("the patch would bypass this model's fused projections")


class FluxAttention(FusedForward):
    build_metadata = staticmethod(_build_attention_metadata)

    def check(self) -> None:
        _check_attention(self.module)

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

        image_qkv = linears(qkv_projections(attn, IMAGE_QKV), hidden_states.flatten(0, 1))
        streams = [(IMAGE_QKV, image_qkv, metadata.image)]
        if encoder_hidden_states is not None:
            text_qkv = linears(qkv_projections(attn, TEXT_QKV), encoder_hidden_states.flatten(0, 1))
            streams.append((TEXT_QKV, text_qkv, metadata.text))
        # Q, K and V keep the projections' dtype: under CUDA's autocast, the normed input is float32.
        q, kv = empty_q_and_kv(attn, image_qkv[0], metadata.sequences.rows)
        for names, qkv, (indices, cos_sin) in streams:
            write_qkv(attn, names, qkv, cos_sin, q_to=(q, indices), kv_to=(kv, indices))

        k, v = kv.unbind(1)
        out = attention(q, k, v, metadata.sequences).view(batch_size, text_len + image_len, -1)
        if encoder_hidden_states is None:
            return out
        text, image = out.split_with_sizes([text_len, image_len], dim=1)
        return linear(attn._modules["to_out"]._modules["0"], image), linear(attn._modules["to_add_out"], text)


class FluxBlock(FusedForward):
    """What both kinds of block do before their `fused_forward`."""

    build_metadata = staticmethod(_build_block_metadata)
    # These are the children that `fused_forward` does not call, each with the name of its stock class.
    fused_children: ClassVar[dict[str, str]]
    ada_norms: ClassVar[tuple[str, ...]]  # Of their own children, it calls only `linear`.

    def __init__(self, module: Any, cache: MetadataCache) -> None:
        super().__init__(module, cache)
        self.stock_forward = type(module).forward  # torch.compile cannot look it up on diffusers' class.

    def check(self) -> None:
        _check_attention(self.module._modules["attn"])

    def can_fuse(self) -> bool:
        """Whether `fused_forward` would bypass no hook, and no child that has been swapped for another."""
        modules = self.module._modules
        attn = modules["attn"]
        if attn._forward_hooks or attn._forward_pre_hooks or not is_patched(attn):
            return False
        uncalled = []
        for name, stock_class in self.fused_children.items():
            if type(modules[name]).__name__ != stock_class:
                return False
            uncalled.append(modules[name])
        for name in self.ada_norms:
            children = modules[name]._modules
            uncalled += [children["silu"], children["norm"]]
        return not has_hooks(*uncalled)

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor],
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor]:
        # Autocast picks a dtype for each torch op, and cannot see into a fused one.
        if not self.can_fuse() or torch.is_autocast_enabled(hidden_states.device.type):
            return self.stock_forward(
                self.module,
                hidden_states,
                encoder_hidden_states,
                temb,
                image_rotary_emb,
                joint_attention_kwargs,
            )
        self.check_call(joint_attention_kwargs)
        return self.fused_forward(hidden_states, encoder_hidden_states, temb, image_rotary_emb)

    @abstractmethod
    def fused_forward(
        self, image: Tensor, text: Tensor, temb: Tensor, rotary_emb: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the text and then the image, as diffusers does. The inputs are left as they are."""


def _modulation_vectors(ada_norm: Any, stream: StreamMetadata, num_vectors: int) -> tuple[Tensor, ...]:
    return linear(ada_norm._modules["linear"], stream.silu_temb).chunk(num_vectors, dim=1)


class FluxDoubleBlock(FluxBlock):
    fused_children: ClassVar[dict[str, str]] = {
        "norm1": "AdaLayerNormZero",
        "norm1_context": "AdaLayerNormZero",
        "norm2": "LayerNorm",
        "norm2_context": "LayerNorm",
        "ff": "FeedForward",
        "ff_context": "FeedForward",
    }
    ada_norms = ("norm1", "norm1_context")

    def fused_forward(
        self, image: Tensor, text: Tensor, temb: Tensor, rotary_emb: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        modules = self.module._modules
        batch_size, text_len, _ = text.shape
        metadata = self.metadata(batch_size, text_len, *rotary_emb, temb)
        text_modulation = Modulation(*_modulation_vectors(modules["norm1_context"], metadata.text, 6))
        image_modulation = Modulation(*_modulation_vectors(modules["norm1"], metadata.image, 6))
        text, image = double_stream_block(
            modules["attn"],
            text=Stream(text, text_modulation, modules["ff_context"], metadata.text),
            image=Stream(image, image_modulation, modules["ff"], metadata.image),
            queries=metadata.sequences,
            keys=metadata.sequences,
            eps=modules["norm2"].eps,
        )
        return saturated(text), image  # diffusers clips only the text here.


def _qkv_and_mlp(
    block: Any, x: Tensor, shift: Tensor, scale: Tensor, choices: Tensor
) -> tuple[list[Tensor], Tensor]:
    """Return a single-stream block's Q, K and V, and its MLP's hidden rows after GELU."""
    modules = block._modules
    projections = qkv_projections(modules["attn"], IMAGE_QKV)
    proj_mlp = modules["proj_mlp"]
    eps = modules["norm"]._modules["norm"].eps
    mlp_weight_and_bias = plain_weight_and_bias(proj_mlp)
    if mlp_weight_and_bias is not None:
        _, normed = modulated_norm(x, shift, scale, choices=choices, eps=eps)
        return linears(projections, normed), linear_gelu(normed, *mlp_weight_and_bias)
    _, *qkv, hidden = modulated_linears([*projections, proj_mlp], x, shift, scale, choices=choices, eps=eps)
    # An 8-bit matmul's GELU epilogue needs a Triton launch, which costs the host more than this op.
    return qkv, F.gelu(hidden, approximate="tanh")


class FluxSingleBlock(FluxBlock):
    fused_children: ClassVar[dict[str, str]] = {"norm": "AdaLayerNormZeroSingle", "act_mlp": "GELU"}
    ada_norms = ("norm",)

    def can_fuse(self) -> bool:
        return is_tanh_gelu(self.module._modules["act_mlp"]) and FluxBlock.can_fuse(self)

    def fused_forward(
        self, image: Tensor, text: Tensor, temb: Tensor, rotary_emb: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        modules = self.module._modules
        attn = modules["attn"]
        batch_size, image_len, hidden_size = image.shape
        _, stream, sequences = self.metadata(batch_size, 0, *rotary_emb, temb)

        x = torch.cat([text, image], dim=1).flatten(0, 1)
        shift, scale, gate = _modulation_vectors(modules["norm"], stream, 3)
        qkv, mlp_hidden = _qkv_and_mlp(self.module, x, shift, scale, stream.modulation_index)
        q, kv = empty_q_and_kv(attn, x, sequences.rows)
        write_qkv(
            attn, IMAGE_QKV, qkv, stream.cos_sin, q_to=(q, stream.q_indices), kv_to=(kv, stream.kv_indices)
        )

        k, v = kv.unbind(1)
        attn_out = attention(q, k, v, sequences).flatten(1)
        update = linear(modules["proj_out"], torch.cat([attn_out, mlp_hidden], dim=1))
        out = saturated(add_gated(x, update, gate, stream)).view(batch_size, -1, hidden_size)
        text, image = out.split_with_sizes([text.shape[1], image_len], dim=1)
        return text, image
