"""A diffusion transformer's block, for one stream of rows."""

from typing import NamedTuple

from torch import Tensor, nn

from omni_models.quantization.base import LayerRole
from omni_models.quantization.inputs import IndexedRows
from omni_platforms.collectives import ProcessGroup

from .heads import Heads
from .linear import ColumnParallelLinear, RowParallelLinear
from .mlp import MLP
from .norm import QKNorm
from .residual import GatedResidual

# If a stream has this share of attention's rows, projecting all of them costs less than gathering its own.
MIN_SHARE_TO_PROJECT_ALL = 0.9


class BlockModulation(NamedTuple):
    """What the timestep does to one block (adaLN). `GatedResidual` gives the shapes."""

    attention_shift: Tensor
    attention_scale: Tensor
    attention_gate: Tensor
    mlp_shift: Tensor
    mlp_scale: Tensor
    mlp_gate: Tensor


class DiTBlock(nn.Module):
    """The halves before and after attention. The family runs attention, since streams may share it.

    x += attention_gate * out(attention(qkv(modulated_norm(x))))
    x += mlp_gate * mlp(modulated_norm(x))
    """

    def __init__(
        self, heads: Heads, qk_norm: QKNorm, mlp: MLP, *, group: ProcessGroup, bias: bool = True
    ) -> None:
        super().__init__()
        hidden_size = heads.num_heads * heads.head_dim
        role = LayerRole.BLOCK
        self.qkv = ColumnParallelLinear(hidden_size, [hidden_size] * 3, group=group, bias=bias, role=role)
        self.qk_norm = qk_norm
        self.out = RowParallelLinear(hidden_size, hidden_size, group=group, bias=bias, role=role)
        self.mlp = mlp

    def before_attention(
        self, hidden: GatedResidual, modulation: BlockModulation
    ) -> tuple[GatedResidual, Tensor]:
        """Return the hidden states, and the fused queries, keys and values."""
        qkv_format = self.qkv.input_format(len(hidden.x))
        hidden, normed = hidden.modulated_norm(
            modulation.attention_shift, modulation.attention_scale, qkv_format
        )
        return hidden, self.qkv(normed)

    def after_attention(
        self, hidden: GatedResidual, attended: Tensor | IndexedRows, modulation: BlockModulation
    ) -> GatedResidual:
        hidden = self._add_attention(hidden, attended, modulation.attention_gate)
        mlp_format = self.mlp.up.input_format(len(hidden.x))
        hidden, normed = hidden.modulated_norm(modulation.mlp_shift, modulation.mlp_scale, mlp_format)
        return hidden.add_linear(self.mlp.down, self.mlp.intermediate(normed), modulation.mlp_gate)

    def _add_attention(
        self, hidden: GatedResidual, attended: Tensor | IndexedRows, gate: Tensor
    ) -> GatedResidual:
        if isinstance(attended, IndexedRows):
            all_rows, indices = attended
            has_nearly_all = len(indices) > MIN_SHARE_TO_PROJECT_ALL * len(all_rows)
            # A quantizing kernel can gather for free, and so can the next norm's.
            if has_nearly_all and not self.out.input_format(len(indices)).is_quantized:
                return hidden.add(IndexedRows(self.out(all_rows), indices), gate)
        return hidden.add_linear(self.out, attended, gate)
