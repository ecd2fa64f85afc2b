"""Feed-forward layers, for diffusion transformers and language models alike."""

from typing import Literal

from torch import Tensor, nn

from omni_models.quantization.base import LayerRole
from omni_models.quantization.inputs import MatmulInput, QuantizedInput, num_rows
from omni_platforms.collectives import ProcessGroup

from .linear import ColumnParallelLinear, Linear, RowParallelLinear


class MLP(nn.Module):
    """`down(activation(up(x)))`. For SwiGLU, `up` fuses the gate and up projections, in that order."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        activation: Literal["gelu", "swiglu"],
        *,
        group: ProcessGroup,
        bias: bool = True,
        down_role: LayerRole = LayerRole.BLOCK,
        stored_fused: bool = False,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        self.activation = activation
        num_projections = 2 if activation == "swiglu" else 1
        self.up = ColumnParallelLinear(
            hidden_size,
            [intermediate_size] * num_projections,
            group=group,
            stored_fused=stored_fused,
            bias=bias,
            role=LayerRole.BLOCK,
            batch_invariant=batch_invariant,
        )
        self.down = RowParallelLinear(
            intermediate_size,
            hidden_size,
            group=group,
            bias=bias,
            role=down_role,
            batch_invariant=batch_invariant,
        )

    def forward(self, x: MatmulInput) -> Tensor:
        return self.down(self.intermediate(x))

    def intermediate(self, x: MatmulInput) -> MatmulInput:
        """`activation(up(x))`. The activation is fused into `up`'s matmul, or into quantizing its output."""
        up = self.up
        rows = num_rows(x)
        down_format = self.down.input_format(rows)
        if isinstance(x, QuantizedInput) and down_format.is_quantized:
            formats_agree = type(up.method) is type(self.down.method)
            if formats_agree and up.method.has_quantizing_epilogue(rows):
                # No forward hook runs here. Offloaded weights came with the block's attention.
                return up.method.apply_and_quantize(up.weights, x, up.bias, self.activation)
        if down_format.fuses(self.activation):
            return down_format.convert(up(x), self.activation)
        return up(x, self.activation)


class Projector(nn.Module):
    """Two small layers that embed a timestep or another condition. Every rank holds them whole."""

    def __init__(self, in_features: int, out_features: int, activation: nn.Module, bias: bool = True) -> None:
        super().__init__()
        self.linear_1 = Linear(in_features, out_features, bias=bias)
        self.activation = activation
        self.linear_2 = Linear(out_features, out_features, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_2(self.activation(self.linear_1(x)))
