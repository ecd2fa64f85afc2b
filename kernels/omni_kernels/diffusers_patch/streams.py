"""The work on a block's text rows and image rows, around their joint attention."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_kernels._hooks import has_hooks
from omni_kernels.attention import Sequences, attention
from omni_kernels.linear_gelu import linear_gelu
from omni_kernels.modulated_norm import modulated_norm
from omni_kernels.modules.shared_rows import (
    operand_lists,
    quantized_linears,
    shared_quantization,
)
from omni_kernels.qk_norm_rope import HeadNorm, qk_norm_rope

from .linears import linear, modulated_linears, plain_weight_and_bias


def offsets(sequence_ends: Tensor, num_rows: int) -> Tensor:
    """Return `[0, *sequence_ends, num_rows]`. The added last sequence holds any rows that are left over."""
    starts = F.pad(sequence_ends, (1, 0))
    end = starts.new_full((1,), num_rows)  # Under torch.compile, a value to pad with would be a constant.
    return torch.cat([starts, end]).int()


class QkvModules(NamedTuple):
    """The names that diffusers gives to the children of an attention that serve one stream."""

    projections: tuple[str, str, str]
    q_norm: str
    k_norm: str


IMAGE_QKV = QkvModules(("to_q", "to_k", "to_v"), q_norm="norm_q", k_norm="norm_k")
TEXT_QKV = QkvModules(
    ("add_q_proj", "add_k_proj", "add_v_proj"), q_norm="norm_added_q", k_norm="norm_added_k"
)


def qkv_projections(attn: Any, names: QkvModules) -> list[Any]:
    return [attn._modules[name] for name in names.projections]


def write_qkv(
    attn: Any,
    names: QkvModules,
    qkv: Sequence[Tensor],
    cos_sin: Tensor,
    *,
    q_to: tuple[Tensor, Tensor],
    kv_to: tuple[Tensor, Tensor],
) -> None:
    """Write the outputs of one stream's `qkv_projections` as `qk_norm_rope` does."""
    modules = attn._modules
    _, num_heads, head_dim = q_to[0].shape
    q, k, v = [x.view(-1, num_heads, head_dim) for x in qkv]
    q_norm = modules[names.q_norm]
    k_norm = modules[names.k_norm]
    norm = HeadNorm("rms", q_norm.weight, k_norm.weight, q_norm.eps)
    qk_norm_rope(q, k, v, cos_sin, q_to=q_to, kv_to=kv_to, norm=norm)


def saturated(x: Tensor) -> Tensor:
    """As in diffusers, an overflow of float16 saturates and a NaN stays."""
    return x.nan_to_num(nan=torch.nan) if x.dtype == torch.float16 else x


class StreamMetadata(NamedTuple):
    """What the kernels need to know about the text rows or the image rows of the whole batch."""

    q_indices: Tensor  # These give each row's position among the packed queries.
    kv_indices: Tensor
    cos_sin: Tensor
    modulation_index: Tensor  # This gives each row's timestep, as a row of `temb`.
    temb: Tensor
    silu_temb: Tensor


class Modulation(NamedTuple):
    """One stream's AdaLN vectors, in the order in which diffusers lays them out."""

    shift_msa: Tensor
    scale_msa: Tensor
    gate_msa: Tensor
    shift_mlp: Tensor
    scale_mlp: Tensor
    gate_mlp: Tensor


class Stream(NamedTuple):
    """The text or the image of a double-stream block."""

    hidden_states: Tensor  # [batch, tokens, hidden_size]
    modulation: Modulation
    mlp: Any
    metadata: StreamMetadata


def empty_q_and_kv(attn: Any, x: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    head_dim = attn.inner_dim // attn.heads
    q = x.new_empty(num_rows, attn.heads, head_dim)
    kv = x.new_empty(num_rows, 2, attn.heads, head_dim)
    return q, kv


def add_gated(residual: Tensor, update: Tensor, gate: Tensor, stream: StreamMetadata) -> Tensor:
    """Do `residual += gate * update`, with each row's own gate."""
    if gate.shape[0] > 1:  # A single gate broadcasts, which saves the gather.
        gate = gate[stream.modulation_index]
    return residual.addcmul_(gate, update)


def _before_attention(
    attn: Any, names: QkvModules, stream: Stream, q: Tensor, kv: Tensor, eps: float
) -> None:
    """Write one stream's rows of the joint Q, K and V."""
    metadata = stream.metadata
    _, *qkv = modulated_linears(
        qkv_projections(attn, names),
        stream.hidden_states.flatten(0, 1),
        stream.modulation.shift_msa,
        stream.modulation.scale_msa,
        choices=metadata.modulation_index,
        eps=eps,
    )
    q_to = (q, metadata.q_indices)
    kv_to = (kv, metadata.kv_indices)
    write_qkv(attn, names, qkv, metadata.cos_sin, q_to=q_to, kv_to=kv_to)


def is_tanh_gelu(activation: Any) -> bool:
    """It takes torch's GELU and diffusers', which has a linear layer in it."""
    return type(activation).__name__ == "GELU" and activation.approximate == "tanh"


def _modulated_mlp(
    mlp: Any, x: Tensor, update: Tensor, modulation: Modulation, *, choices: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return `x` plus the gated `update`, and the output of diffusers' `FeedForward` for its norm."""
    activation, dropout, down_proj = mlp._modules["net"]._modules.values()
    up_proj = activation._modules.get("proj")
    norm_inputs = (x, modulation.shift_mlp, modulation.scale_mlp, update, modulation.gate_msa)
    is_stock = is_tanh_gelu(activation) and not has_hooks(mlp, activation, dropout)

    quantization = shared_quantization([down_proj], x) if is_stock else None
    if quantization is not None:
        # The rows must be quantized anyway, so GELU there costs no launch. In the matmul's epilogue it
        # would cost a Triton launch with tensor descriptors, in place of the library's cheaper call.
        residual, hidden = modulated_linears([up_proj], *norm_inputs, choices=choices, eps=eps)
        (out,) = quantized_linears(hidden, *operand_lists([down_proj]), quantization, gelu_first=True)
        return residual, out

    residual, normed = modulated_norm(*norm_inputs, choices, eps=eps)
    can_fuse = is_stock and not torch.is_autocast_enabled(x.device.type)  # Autocast cannot see into our op.
    up_weight_and_bias = plain_weight_and_bias(up_proj) if can_fuse else None
    if up_weight_and_bias is None:
        return residual, mlp(normed)
    return residual, linear(down_proj, linear_gelu(normed, *up_weight_and_bias))


def _after_attention(out_proj: Any, stream: Stream, attn_out: Tensor, eps: float) -> Tensor:
    """Return one stream's hidden states, plus its attention's output and then its MLP's."""
    hidden_states, modulation, mlp, metadata = stream
    x = hidden_states.flatten(0, 1)
    update = linear(out_proj, attn_out.flatten(0, 1))
    residual, mlp_out = _modulated_mlp(mlp, x, update, modulation, choices=metadata.modulation_index, eps=eps)
    return add_gated(residual, mlp_out, modulation.gate_mlp, metadata).view(hidden_states.shape)


def double_stream_block(
    attn: Any, text: Stream, image: Stream, queries: Sequences, keys: Sequences, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the text's new hidden states, and the image's. Qwen-Image and FLUX share this block."""
    batch_size, image_len, hidden_size = image.hidden_states.shape
    text_len = text.hidden_states.shape[1]
    q, kv = empty_q_and_kv(attn, image.hidden_states, queries.rows)
    _before_attention(attn, TEXT_QKV, text, q, kv, eps)
    _before_attention(attn, IMAGE_QKV, image, q, kv, eps)

    k, v = kv.unbind(1)
    attn_out = attention(q, k, v, queries, keys).view(batch_size, -1, hidden_size)
    text_attn_out, image_attn_out = attn_out.split_with_sizes([text_len, image_len], dim=1)

    text_out = _after_attention(attn._modules["to_add_out"], text, text_attn_out, eps)
    image_out = _after_attention(attn._modules["to_out"]._modules["0"], image, image_attn_out, eps)
    return text_out, image_out
