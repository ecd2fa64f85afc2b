"""What torch and Liger-Kernel offer in place of each op. Converting inputs to their layout is not timed."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_bench.measure.timing import Call
from omni_kernels._launch import without_triton
from omni_kernels._scaled_mm import reference as fp8_linear_reference
from omni_kernels.quantize import ACTIVATIONS
from omni_kernels.quantize import reference as quantize_reference
from omni_kernels.samples import Sample
from omni_platforms import Platform

EPS = 1e-6
NUM_GROUPS = 32


def _sdpa_decode_attention(q: Tensor, kv_cache: Tensor) -> Tensor:
    """`q` is `[1, heads, head_dim]`, and `kv_cache` is `[slots, 2, kv_heads, head_dim]`."""
    k, v = kv_cache.permute(1, 2, 0, 3)[:, None]
    return F.scaled_dot_product_attention(q[:, :, None], k, v, enable_gqa=True)[:, :, 0]


def _matmul_then_activation(matmul: Callable[..., Tensor], *operands: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](matmul(*operands))


def _matmul_then_quantize(
    matmul: Callable[..., Tensor], *operands: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    return quantize_reference(matmul(*operands), activation=activation)


def _matmul_then_add(matmul: Callable[..., Tensor], *arguments: Tensor) -> None:
    *operands, residual, gate = arguments
    residual.addcmul_(matmul(*operands), gate)


AFTER_FP8_MATMUL: dict[str, Callable[..., object]] = {
    "fp8_linear": _matmul_then_activation,
    "fp8_linear_quantize": _matmul_then_quantize,
    "gated_residual_linear": _matmul_then_add,
}


def _torch_int8_linear(
    x: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor
) -> Tensor:
    return (torch._int_mm(x, weight.T) * scales[:, None] * weight_scales + bias).bfloat16()


def torch_call(sample: Sample, compiled: bool) -> Call:
    """The op's torch reference, unless that would be unfairly slow."""
    function = sample.reference
    args = sample.arguments
    if sample.op == "decode_attention":
        # The reference copies the lengths to the host. SDPA needs none, as the whole cache is in use.
        function = _sdpa_decode_attention
        args = args[:2]
    elif sample.op in AFTER_FP8_MATMUL:
        # The reference multiplies in float32, so torch's FP8 product takes its place.
        fp8_matmul = without_triton("fp8_linear", fp8_linear_reference, args[0])
        function = partial(AFTER_FP8_MATMUL[sample.op], fp8_matmul)
    elif sample.op == "int8_linear":
        function = partial(_matmul_then_activation, _torch_int8_linear)
    if compiled:
        function = torch.compile(function, fullgraph=True, dynamic=False)
    return partial(function, *args, **sample.options)


def _then_silu(norm: Callable[[], Tensor]) -> Call:
    """Liger's norms have no SiLU, so torch's follows them."""
    return lambda: F.silu(norm(), inplace=True)


def _liger_ops(name: str) -> Any:
    return import_module(f"liger_kernel.ops.{name}")


def _liger_rms_norm(x: Tensor, weight: Tensor, silu: bool) -> Call:
    function = _liger_ops("rms_norm").LigerRMSNormFunction
    norm = partial(function.apply, x, weight, EPS)
    return _then_silu(norm) if silu else norm


def _liger_residual_norm(x: Tensor, weight: Tensor, update: Tensor) -> Call:
    function = _liger_ops("fused_add_rms_norm").LigerFusedAddRMSNormFunction
    return partial(function.apply, update, x, weight, EPS)


def _liger_group_norm(x: Tensor, weight: Tensor, bias: Tensor, silu: bool) -> Call:
    function = _liger_ops("group_norm").LigerGroupNormFunction
    num_channels = x.shape[1]
    channels_first = x.T[None].contiguous()
    norm = partial(function.apply, channels_first, weight, bias, num_channels, NUM_GROUPS, EPS)
    return _then_silu(norm) if silu else norm


def _liger_swiglu(gate_up: Tensor) -> Call:
    function = _liger_ops("swiglu").LigerFusedGateUpSiLUMulFunction
    return partial(function.apply, gate_up)


# Each function takes the arguments of our op, and binds Liger's to them.
LIGER_OPS: dict[str, Callable[..., Call]] = {
    "rms_norm": _liger_rms_norm,
    "residual_norm": _liger_residual_norm,
    "group_norm": _liger_group_norm,
    "swiglu": _liger_swiglu,
}


def why_no_liger(op: str, platform: Platform) -> str | None:
    if op not in LIGER_OPS:
        return "no such op"
    if not find_spec("liger_kernel"):
        return "not installed"
    if platform.why_no_triton():
        return "no Triton"
    return None


def liger_call(sample: Sample) -> Call:
    return LIGER_OPS[sample.op](*sample.arguments, **sample.options)
