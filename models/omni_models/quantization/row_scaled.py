"""What FP8 and INT8 weights share: 8-bit values, and a scale for each output."""

from abc import abstractmethod

import torch
from torch import Tensor

from omni_kernels.gated_residual_linear import gated_residual_linear, residual_tiles
from omni_models.checkpoint.component import WeightShard
from omni_models.checkpoint.tensors import TensorInfo, TensorSource

from .at_load import QuantizeAtLoadMethod
from .base import VerbatimTarget, Weights
from .inputs import QuantizedInput


class RowScaledMethod(QuantizeAtLoadMethod):
    @property
    @abstractmethod
    def weight_dtype(self) -> torch.dtype: ...

    def create_weights(self, out_features: int, in_features: int) -> dict[str, Tensor]:
        return {
            "weight": torch.empty(out_features, in_features, dtype=self.weight_dtype),
            "weight_scales": torch.empty(out_features, dtype=torch.float32),
        }

    @abstractmethod
    def _keeps_as_stored(self, info: TensorInfo) -> bool:
        """A matrix stored in our format keeps its values and scales, so that it is not rounded twice."""

    def load(self, weights: Weights, source: TensorSource, name: str, shard: WeightShard) -> None:
        if not self._keeps_as_stored(source.infos[name]):
            super().load(weights, source, name, shard)
            return
        raw = source.read_raw(name, shard.source)
        weights["weight"][shard.target].copy_(raw["values"])
        weights["weight_scales"][shard.target].copy_(raw["scales"])

    def verbatim_target(self, info: TensorInfo, shard: WeightShard) -> VerbatimTarget | None:
        return VerbatimTarget("weight", shard.first_target_row) if self._keeps_as_stored(info) else None

    def has_residual_epilogue(self, weights: Weights, num_rows: int) -> bool:
        return residual_tiles(weights["weight"], num_rows) is not None

    def add_to_residual(
        self,
        weights: Weights,
        x: QuantizedInput,
        bias: Tensor | None,
        residual: Tensor,
        gate: Tensor | None,
        modulation_index: Tensor | None,
    ) -> None:
        weight = weights["weight"]
        weight_scales = weights["weight_scales"]
        gated_residual_linear(*x, weight, weight_scales, bias, residual, gate, modulation_index)

    def _widened_bytes(self, weights: Weights) -> int:
        """Without an 8-bit matmul, each call dequantizes its weight to float32, and then casts that."""
        return weights["weight"].numel() * (torch.float32.itemsize + self.dtype.itemsize)
