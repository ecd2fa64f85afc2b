"""Residual streams that put off each addition until the next norm, whose kernel reads the rows anyway.

An 8-bit matmul can do better still, and add its result in its own epilogue.
"""

from typing import NamedTuple

from torch import Tensor

from omni_models.quantization.inputs import PLAIN, IndexedRows, InputFormat, LinearInput, MatmulInput

from .linear import RowParallelLinear
from .norm import RMSNorm


class PendingResidual(NamedTuple):
    """A language model's hidden states: `x + update_norm(update)`."""

    x: Tensor
    update: Tensor | None = None
    update_norm: RMSNorm | None = None

    def rms_norm(self, norm: RMSNorm, input_format: InputFormat = PLAIN) -> tuple[Tensor, MatmulInput]:
        """Return the summed hidden states, and their norm in `input_format`."""
        update_weight = None if self.update_norm is None else self.update_norm.weight
        return input_format.rms_norm(self.x, norm.weight, self.update, update_weight, eps=norm.eps)


class GatedResidual(NamedTuple):
    """A diffusion transformer's hidden states: `x + gate * update`.

    Each shift, scale and gate is `[hidden_size]`, for all the rows. With a `modulation_index`, each is
    `[num_modulations, hidden_size]`, and the index says which one each row takes.
    """

    x: Tensor
    update: Tensor | IndexedRows | None = None
    gate: Tensor | None = None
    modulation_index: Tensor | None = None
    eps: float = 1e-6
    owns_x: bool = False  # The first `x` is the caller's, and must not be changed in place.

    def add(self, update: Tensor | IndexedRows, gate: Tensor) -> "GatedResidual":
        return self._replace(x=self.summed(), update=update, gate=gate)

    def add_linear(self, layer: RowParallelLinear, x: LinearInput, gate: Tensor) -> "GatedResidual":
        """Add `layer(x)`, perhaps in place: only the result may be used afterwards."""
        if self.owns_x and self.update is None and layer.has_residual_epilogue(len(self.x)):
            layer.add_to_residual(x, self.x, gate, self.modulation_index)
            return self
        return self.add(layer(x), gate)

    def summed(self) -> Tensor:
        """Apply a pending update now, rounding once as the norm's kernel would."""
        if self.update is None or self.gate is None:
            return self.x
        update = PLAIN.gather(self.update) if isinstance(self.update, IndexedRows) else self.update
        gate = self.gate if self.modulation_index is None else self.gate[self.modulation_index]
        return (self.x.float() + gate.float() * update).to(self.x.dtype)

    def modulated_norm(
        self, shift: Tensor, scale: Tensor, input_format: InputFormat = PLAIN
    ) -> tuple["GatedResidual", MatmulInput]:
        """Return the summed hidden states, and `LayerNorm(them) * (1 + scale) + shift` in `input_format`."""
        update = self.update
        update_indices = None
        if isinstance(update, IndexedRows):
            update, update_indices = update
        x, normed = input_format.modulated_norm(
            self.x, shift, scale, update, self.gate, self.modulation_index, update_indices, eps=self.eps
        )
        owns_x = self.owns_x or update is not None
        return self._replace(x=x, update=None, gate=None, owns_x=owns_x), normed
