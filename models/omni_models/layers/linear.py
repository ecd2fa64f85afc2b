"""Linear layers, whole or tensor-parallel. Each holds only its rank's slice, and knows where that is stored.

The number format is the layer's `LinearMethod`, which the loader chooses. LoRA and the all-reduce are here,
once for all methods.
"""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from types import MappingProxyType
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omni_models.checkpoint.component import WeightShard
from omni_models.quantization.base import LayerRole, LinearBase, Weights
from omni_models.quantization.inputs import (
    PLAIN,
    IndexedRows,
    InputFormat,
    LinearInput,
    MatmulInput,
    QuantizedInput,
    apply_activation,
    num_rows,
)
from omni_platforms.collectives import ProcessGroup


class LinearChange(Protocol):
    """What a request's adapters do to one linear layer."""

    def add_to(self, out: Tensor, x: Tensor) -> None:
        """Add to the layer's output, in place, what the change makes of its input `x`."""


class LoRAWeights(NamedTuple):
    """A change of `up @ down` to a weight. It is never merged, as rounding the weight would lose it."""

    down: Tensor  # [rank, in_features]
    up: Tensor  # [out_features, rank]

    def add_to(self, out: Tensor, x: Tensor) -> None:
        out.addmm_(F.linear(x, self.down), self.up.T)


# Set by `Adapter.applied`.
ACTIVE_LORA = ContextVar[Mapping["Linear", LinearChange]]("active_lora", default=MappingProxyType({}))


def _local_slice(size: int, group: ProcessGroup, unit: int = 1) -> slice:
    """This rank's part of `size`, in whole units. If ranks outnumber the units, neighbours hold the same."""
    num_units = size // unit
    start = group.rank * num_units // group.size * unit
    return slice(start, start + max(size // group.size, unit))


def _length(part: slice) -> int:
    return part.stop - part.start


class Linear(LinearBase):
    """Whole on every rank. Its input is `[rows, in_features]`.

    A `batch_invariant` layer runs decode batches on a kernel that gives a row the same bits in any batch.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        role: LayerRole = LayerRole.FULL_PRECISION,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, role)
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None
        self.batch_invariant = batch_invariant

    def weight_shards(self) -> dict[str, list[WeightShard]]:
        shards = {"weight": self._matrix_shards()}
        if self.bias is not None:
            shards["bias"] = self._bias_shards()
        return shards

    def _matrix_shards(self) -> list[WeightShard]:
        return [WeightShard((self.out_features, self.in_features))]

    def _bias_shards(self) -> list[WeightShard]:
        return [WeightShard((self.out_features,))]

    def input_format(self, rows: int) -> InputFormat:
        """The format in which the op before this layer should write a batch of `rows`."""
        if self in ACTIVE_LORA.get():  # a LoRA multiplies the unquantized rows
            return PLAIN
        return self.method.input_format(self.weights, rows)

    def forward(self, x: LinearInput, activation: str | None = None) -> Tensor:
        return self._linear(x, self.bias, activation)

    def _linear(self, x: LinearInput, bias: Tensor | None, activation: str | None) -> Tensor:
        weights = self.weights
        lora = ACTIVE_LORA.get().get(self)
        if lora is None:
            matmul_input = self._matmul_input(weights, x)
            return self.method.apply(weights, matmul_input, bias, activation, self.batch_invariant)

        if isinstance(x, IndexedRows):
            x = PLAIN.gather(x)
        assert isinstance(x, Tensor)
        # The LoRA's product comes before the activation, so that cannot be fused into the matmul.
        out = self.method.apply(weights, self._matmul_input(weights, x), bias, None, self.batch_invariant)
        lora.add_to(out, x)
        return apply_activation(out, activation)

    def _matmul_input(self, weights: Weights, x: LinearInput) -> MatmulInput:
        """Bring `x` into the method's format, unless the op before this layer has done so."""
        if isinstance(x, QuantizedInput):
            return x
        input_format = self.method.input_format(weights, num_rows(x))
        return input_format.gather(x) if isinstance(x, IndexedRows) else input_format.convert(x)


class ColumnParallelLinear(Linear):
    """Splits the output features among the ranks, never inside a `unit` (such as a head).

    Several `output_sizes` are layers fused into one matmul, such as Q, K and V, and each is split alone. The
    checkpoint has a tensor for each of them or, with `stored_fused`, one tensor for all.
    """

    def __init__(
        self,
        in_features: int,
        output_sizes: Sequence[int],
        *,
        group: ProcessGroup,
        unit: int = 1,
        stored_fused: bool = False,
        bias: bool = True,
        role: LayerRole = LayerRole.FULL_PRECISION,
        batch_invariant: bool = False,
    ) -> None:
        local_slices = [_local_slice(size, group, unit) for size in output_sizes]
        out_features = sum(_length(local) for local in local_slices)
        super().__init__(in_features, out_features, bias=bias, role=role, batch_invariant=batch_invariant)
        self._output_sizes = output_sizes
        self._local_slices = local_slices
        self._stored_fused = stored_fused

    def _bias_shards(self) -> list[WeightShard]:
        shards = []
        target_start = 0
        for index, local in enumerate(self._local_slices):
            if self._stored_fused:
                stored_size = sum(self._output_sizes)
                offset = sum(self._output_sizes[:index])
            else:
                stored_size = self._output_sizes[index]
                offset = 0
            source = slice(offset + local.start, offset + local.stop)
            target = slice(target_start, target_start + _length(local))
            shards.append(WeightShard((stored_size,), (source,), (target,)))
            target_start = target.stop
        return shards

    def _matrix_shards(self) -> list[WeightShard]:
        """The matrix's rows are split just as the bias is."""
        return [
            shard._replace(stored_shape=(*shard.stored_shape, self.in_features))
            for shard in self._bias_shards()
        ]


class RowParallelLinear(Linear):
    """Splits the input features, as a `ColumnParallelLinear` leaves them, and sums the ranks' results."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        group: ProcessGroup,
        bias: bool = True,
        role: LayerRole = LayerRole.FULL_PRECISION,
        batch_invariant: bool = False,
    ) -> None:
        local_features = in_features // group.size
        super().__init__(local_features, out_features, bias=bias, role=role, batch_invariant=batch_invariant)
        self.group = group
        self._full_in_features = in_features

    def _matrix_shards(self) -> list[WeightShard]:
        columns = _local_slice(self._full_in_features, self.group)
        return [WeightShard((self.out_features, self._full_in_features), source=(slice(None), columns))]

    def forward(self, x: LinearInput, activation: str | None = None) -> Tensor:
        bias = self.bias if self.group.rank == 0 else None  # or the sum would hold it once for each rank
        return apply_activation(self.group.all_reduce(self._linear(x, bias, None)), activation)

    def has_residual_epilogue(self, rows: int) -> bool:
        """Whether the matmul can add the layer's output to a residual, for a batch of `rows`."""
        # With other ranks, the matmul gives only a part of the output. With a LoRA, the format is plain.
        if self.group.size > 1 or not self.input_format(rows).is_quantized:
            return False
        return self.method.has_residual_epilogue(self.weights, rows)

    def add_to_residual(
        self,
        x: LinearInput,
        residual: Tensor,
        gate: Tensor | None = None,
        modulation_index: Tensor | None = None,
    ) -> None:
        """Do `residual += gate[modulation_index] * self(x)`, if the layer `has_residual_epilogue`.

        No forward hook runs, so offloaded weights must have come with an earlier layer of the same block.
        """
        weights = self.weights
        x = self._matmul_input(weights, x)
        assert isinstance(x, QuantizedInput)
        self.method.add_to_residual(weights, x, self.bias, residual, gate, modulation_index)


class VocabParallelEmbedding(LinearBase):
    """Splits the vocabulary among the ranks. An id outside the vocabulary gives zeros."""

    def __init__(self, vocab_size: int, hidden_size: int, *, group: ProcessGroup) -> None:
        local_ids = _local_slice(vocab_size, group)
        super().__init__(hidden_size, _length(local_ids), LayerRole.EMBEDDING)
        self.group = group
        self._stored_shape = (vocab_size, hidden_size)
        self._local_ids = local_ids

    def weight_shards(self) -> dict[str, list[WeightShard]]:
        return {"weight": [WeightShard(self._stored_shape, source=(self._local_ids,))]}

    def forward(self, token_ids: Tensor) -> Tensor:
        clamped = token_ids.clamp(self._local_ids.start, self._local_ids.stop - 1)
        embeddings = self.method.embed(self.weights, clamped - self._local_ids.start, self.in_features)
        is_local = clamped == token_ids
        return self.group.all_reduce(embeddings * is_local[:, None])


def all_gather_columns(x: Tensor, group: ProcessGroup) -> Tensor:
    """Join the ranks' outputs of a `ColumnParallelLinear` that has one output size."""
    return group.all_gather(x).movedim(0, -2).flatten(-2)
