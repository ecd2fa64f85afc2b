"""`LinearMethod`: how a linear layer's weight is stored, loaded and multiplied."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omni_models.checkpoint.component import ShardedModule, WeightShard
from omni_models.checkpoint.tensors import TensorInfo, TensorSource
from omni_platforms import Platform

from .inputs import PLAIN, InputFormat, MatmulInput, QuantizedInput

Weights = Mapping[str, Tensor]  # all that stands for one matrix, such as its values and its scales


class LayerRole(Enum):
    """All that a model says about quantization. `registry.py` decides what each role gets."""

    BLOCK = auto()  # a matrix of a transformer block
    SENSITIVE = auto()  # a block's matrix whose input has large outliers
    EMBEDDING = auto()  # a language model's table of tokens, which is looked up and never multiplied
    FULL_PRECISION = auto()  # small or seldom read, so not worth any error


class VerbatimTarget(NamedTuple):
    """Where among a layer's weights the rows of a stored matrix go."""

    name: str
    first_row: int


class LinearMethod(ABC):
    def __init__(self, platform: Platform, dtype: torch.dtype) -> None:
        """`dtype` is the engine's: that of the layer's input and output."""
        self.platform = platform
        self.dtype = dtype

    @abstractmethod
    def create_weights(self, out_features: int, in_features: int) -> dict[str, Tensor]:
        """Return empty tensors in their final dtypes. They become the layer's parameters."""

    @abstractmethod
    def load(self, weights: Weights, source: TensorSource, name: str, shard: WeightShard) -> None:
        """Fill the rows `shard.target` from the stored matrix `name`. The weights may be on the host."""

    def verbatim_target(self, info: TensorInfo, shard: WeightShard) -> VerbatimTarget | None:
        """If `load` only copies such a stored matrix, or casts it, say where to.

        A host that is short of memory can then leave the matrix in its file.
        """
        return None

    def input_format(self, weights: Weights, num_rows: int) -> InputFormat:
        """The form in which `apply` takes a batch of that many rows. It must not read the weights' values."""
        return PLAIN

    @abstractmethod
    def apply(
        self,
        weights: Weights,
        x: MatmulInput,
        bias: Tensor | None,
        activation: str | None,
        batch_invariant: bool,
    ) -> Tensor:
        """Return `activation(x @ weight.T + bias)`.

        With `batch_invariant`, a row of a decode batch must get the same bits whatever else is in the batch.
        """

    def has_quantizing_epilogue(self, num_rows: int) -> bool:
        """Whether `apply_and_quantize` exists, and is faster than quantizing the result of `apply`."""
        return False

    def apply_and_quantize(
        self, weights: Weights, x: QuantizedInput, bias: Tensor | None, activation: str
    ) -> QuantizedInput:
        """Return what `apply` would, in the format in which `x` came."""
        raise NotImplementedError

    def has_residual_epilogue(self, weights: Weights, num_rows: int) -> bool:
        """Whether `add_to_residual` exists for a quantized batch of that many rows."""
        return False

    def add_to_residual(
        self,
        weights: Weights,
        x: QuantizedInput,
        bias: Tensor | None,
        residual: Tensor,
        gate: Tensor | None,
        modulation_index: Tensor | None,
    ) -> None:
        """Do `residual += gate[modulation_index] * (x @ weight.T + bias)`."""
        raise NotImplementedError

    def embed(self, weights: Weights, indices: Tensor, in_features: int) -> Tensor:
        """Return those rows of the matrix. A method that quantizes the `EMBEDDING` role must override it."""
        return F.embedding(indices, weights["weight"])

    def scratch_bytes(self, weights: Weights) -> int:
        """Temporary memory that `apply` needs beside its input and output."""
        return 0


class LinearBase(ShardedModule):
    """What the loader and the offloader know of a linear layer. `layers/linear.py` has the rest."""

    method: LinearMethod

    def __init__(self, in_features: int, out_features: int, role: LayerRole) -> None:
        """The sizes are those of this rank's slice. The layer has no weights until `set_method`."""
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.role = role
        self._weight_names: list[str] = []

    def set_method(self, method: LinearMethod) -> None:
        """Create the method's weights, on the default device."""
        for name in self._weight_names:
            delattr(self, name)
        weights = method.create_weights(self.out_features, self.in_features)
        for name, tensor in weights.items():
            self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        self._weight_names = list(weights)
        self.method = method

    @property
    def weights(self) -> Weights:
        return {name: getattr(self, name) for name in self._weight_names}
