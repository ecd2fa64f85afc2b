"""The layer that `quantize_module` makes of an `nn.Linear`."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from omni_kernels.weight_formats import quantize_in_chunks

from .formats import FORMATS, quantized_linear
from .lazy_weight import LazyWeight


def _quantize_weight(weight: Tensor, quantization: str) -> tuple[Tensor, Tensor]:
    quantize = FORMATS[quantization].quantize
    one_row = quantize(torch.zeros(1, weight.shape[1], dtype=torch.float32, device="cpu"))
    values, scales = (weight.new_empty(len(weight), *part.shape[1:], dtype=part.dtype) for part in one_row)
    if not weight.is_meta:
        quantize_in_chunks(quantize, weight.detach(), values, scales, weight.device)
    return values, scales


class _LinearWithBackward(torch.autograd.Function):
    """The same forward pass outside `torch.no_grad()`. Gradients are those of the rounded weight."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None, quantization: str
    ) -> Tensor:
        ctx.save_for_backward(values, scales)
        ctx.quantization = quantization
        ctx.in_features = x.shape[1]
        ctx.has_bias = bias is not None
        return quantized_linear(x, values, scales, bias, quantization)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        values, scales = ctx.saved_tensors
        weight = FORMATS[ctx.quantization].dequantize(values, scales, ctx.in_features)
        grad_bias = grad_output.sum(0) if ctx.has_bias else None
        return grad_output @ weight.to(grad_output.dtype), None, None, grad_bias, None


class QuantizedLinear(nn.Linear):
    """A linear layer whose weight is in two buffers: `weight_<quantization>` and `weight_scales`."""

    quantization: str
    weight_scales: Tensor
    _weight_dtype: torch.dtype

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("make an nn.Linear, and pass it to quantize_module")

    @classmethod
    def convert(cls, layer: Any, quantization: str) -> None:
        """Change the layer's class, so that its hooks and every reference to it stay valid."""
        values, scales = _quantize_weight(layer.weight, quantization)
        layer._weight_dtype = layer.weight.dtype
        del layer.weight
        vars(layer).pop("forward", None)  # A removed wrapper leaves `nn.Linear`'s here.
        layer.__class__ = cls
        layer.quantization = quantization
        layer.register_buffer(layer._values_name, values)
        layer.register_buffer("weight_scales", scales)

    @property
    def _values_name(self) -> str:
        """It names the format, so that another format's state dict is refused."""
        return f"weight_{self.quantization}"

    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the weight's values and scales, and the bias."""
        buffers: dict[str, Any] = self._buffers  # `nn.Module.__getattr__` is slow.
        return buffers[self._values_name], buffers["weight_scales"], self.bias

    def dequantize(self) -> Tensor:
        """Return the rounded weight, in the layer's dtype."""
        values, scales, _ = self.operands()
        weight = FORMATS[self.quantization].dequantize(values, scales, self.in_features)
        return weight.to(self._weight_dtype).contiguous()

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if torch.compiler.is_compiling():  # The compiler drops the work if only the dtype or device is read.
            return self.dequantize()
        shape = (self.out_features, self.in_features)
        return LazyWeight(self.dequantize, shape, self._weight_dtype, self.weight_scales.device)

    def forward(self, input: Tensor) -> Tensor:
        # INT4's padded groups would hide a wrong width from the op.
        if input.ndim == 0 or input.shape[-1] != self.in_features:
            raise ValueError(f"input has shape {list(input.shape)}, expected [..., {self.in_features}]")
        is_matrix = input.ndim == 2  # Even a reshape that changes nothing costs the host a torch op.
        x = input if is_matrix else input.reshape(-1, self.in_features)
        values, scales, bias = self.operands()
        device_type = x.device.type
        if torch.is_autocast_enabled(device_type):
            x = x.to(torch.get_autocast_dtype(device_type))
            bias = None if bias is None else bias.to(x.dtype)

        arguments = (x, values, scales, bias, self.quantization)
        if torch.is_grad_enabled():
            out = _LinearWithBackward.apply(*arguments)
        else:
            out = quantized_linear(*arguments)
        return out if is_matrix else out.view(*input.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, quantization={self.quantization!r}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `half` and the like come here. `weight` takes the dtype that a plain one would."""
        self._weight_dtype = fn(self.weight_scales.new_empty(0, dtype=self._weight_dtype)).dtype
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Add a scalar placeholder as `weight`, so that an unquantized layer refuses this state.

        `from_pretrained` raises for a wrong shape, but only warns of a missing key and leaves it random.
        """
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = self.weight_scales.new_zeros(())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """The placeholder is dropped. An unquantized layer's state is quantized as it loads."""
        weight = state_dict.get(f"{prefix}weight")
        if weight is not None and weight.ndim == 0:
            del state_dict[f"{prefix}weight"]
        elif weight is not None and weight.shape == (self.out_features, self.in_features):
            values, scales = _quantize_weight(state_dict.pop(f"{prefix}weight"), self.quantization)
            state_dict[prefix + self._values_name] = values
            state_dict[f"{prefix}weight_scales"] = scales
        super()._load_from_state_dict(state_dict, prefix, *args)
