"""The shapes that the published models give their layers and kernels."""

from dataclasses import replace
from typing import NamedTuple

import torch

from internals import tp_rank_context
from omni_bench.families import family_of
from omni_bench.measure.kernel_cases import Cases
from omni_bench.suites.kernels import EIGHT_BIT_MATMULS
from omni_kernels import Sequences
from omni_kernels.dequantize_gguf import BLOCK_SIZES
from omni_kernels.int4 import GROUP_BYTES, num_groups
from omni_kernels.samples import Sample, gguf_sample
from omni_models.families.registry import open_model
from omni_models.layers.linear import Linear
from omni_models.layers.mlp import MLP
from omni_models.runtime.context import RuntimeContext
from omni_models.runtime.loader import choose_formats
from omni_models.vae.layers import GroupNorm
from omni_models.vae.wan import ChannelNorm

MODELS = ["Qwen/Qwen-Image", "Qwen/Qwen-Image-2.1", "zai-org/GLM-Image", "ByteDance-Seed/BAGEL-7B-MoT"]


class LinearShape(NamedTuple):
    out_features: int
    in_features: int
    is_quantized: bool
    has_bias: bool
    batch_invariant: bool
    activation: str


def real_modules(name, quantization=None, tp_size=1):
    """Every module of the model's first tensor-parallel rank, on the meta device."""
    context = replace(tp_rank_context(0, tp_size), quantization=quantization)
    model = open_model(name, dummy=True)
    _, components = model.build(context)
    choose_formats(model.checkpoint, components, context)
    return [module for component in components for module in component.module.modules()]


def real_linears(name, quantization, tp_size=1):
    modules = real_modules(name, quantization, tp_size)
    activations = {mlp.up: mlp.activation for mlp in modules if isinstance(mlp, MLP)}
    return {
        LinearShape(
            *layer.weight.shape,
            is_quantized=layer.weight.element_size() == 1,
            has_bias=layer.bias is not None,
            batch_invariant=layer.batch_invariant,
            activation=activations.get(layer, ""),
        )
        for layer in modules
        if isinstance(layer, Linear)
    }


def _empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


class _EmptyCases(Cases):
    new = staticmethod(_empty)


def _empty_quantized(num_rows, in_features, dtype):
    """Values, and a scale for each row."""
    return _empty(num_rows, in_features, dtype=dtype), _empty(num_rows, dtype=torch.float32)


def _quantized_samples(shape):
    bias = _empty(shape.out_features) if shape.has_bias else None
    formats = [
        ("quantize", "fp8_linear", torch.float8_e4m3fn, (32, 1000)),
        ("quantize_int8", "int8_linear", torch.int8, (1, 32, 1000)),
    ]
    for quantize_op, linear_op, dtype, row_counts in formats:
        yield Sample(quantize_op, "", (_empty(32, shape.in_features),), {})
        weight, weight_scales = _empty_quantized(shape.out_features, shape.in_features, dtype)
        for num_rows in row_counts:
            x, x_scales = _empty_quantized(num_rows, shape.in_features, dtype)
            options = {"activation": shape.activation or None}
            yield Sample(linear_op, "", (x, x_scales, weight, weight_scales, bias), options)
        operands = (x, x_scales, weight, weight_scales, bias)
        if not shape.activation:
            gated = (_empty(len(x), len(weight)), _empty(2, len(weight)), _empty(len(x), dtype=torch.int64))
            yield Sample("gated_residual_linear", "", (*operands, *gated), {})
        if shape.activation and linear_op == "fp8_linear":
            yield Sample("fp8_linear_quantize", "", operands, options)
    weight, weight_scales = _empty_quantized(shape.out_features, shape.in_features, torch.float8_e4m3fn)
    options = {"weight_scales": weight_scales, "gated": shape.activation == "swiglu"}
    yield Sample("fused_linear", "", (_empty(1, shape.in_features), weight, bias), options)


def _int4_samples(shape):
    groups = (shape.out_features, num_groups(shape.in_features))
    weight = _empty(*groups, GROUP_BYTES, dtype=torch.uint8)
    bias = _empty(shape.out_features) if shape.has_bias else None
    options = {"activation": shape.activation or None}
    yield Sample("int4_linear", "", (_empty(1, shape.in_features), weight, _empty(*groups, 2), bias), options)
    # The kernel for many rows is the same at any shape. The library's product after it would really run.
    yield Sample("int4_linear", "", (_empty(17, shape.in_features), weight[:2], _empty(2, groups[1], 2)), {})


def _attention_sample(num_heads, num_kv_heads, head_dim):
    q = _empty(32, num_heads, head_dim)
    k, v = _empty(2, 32, num_kv_heads, head_dim)
    sequences = Sequences.of([32], "cpu")
    return Sample("attention", "", (q, k, v, sequences, sequences), {})


def _vae_norm_samples(name):
    for norm in real_modules(name):
        if isinstance(norm, GroupNorm):
            channels = len(norm.weight)
            weight, bias = _empty(2, channels)
            yield Sample("group_norm", "", (_empty(32, channels), weight, bias), {"silu": norm.silu})
        elif isinstance(norm, ChannelNorm):
            channels = len(norm.gamma)
            yield Sample("rms_norm", "", (_empty(32, channels), _empty(channels)), {"silu": norm.silu})


def _qwen_image_21_samples():
    """Its vision tower's heads are 72 wide, and its text norm has a float32 weight."""
    q, k, v = _empty(32, 3 * 16, 72).chunk(3, dim=1)
    rows = torch.arange(32)
    options = {
        "q_to": (_empty(32, 16, 72), rows),
        "kv_to": (_empty(32, 2, 16, 72), rows),
        "pair_distance": 36,
    }
    yield Sample("qk_norm_rope", "", (q, k, v, _empty(32, 36, 2, dtype=torch.float32)), options)
    yield Sample("rms_norm", "", (_empty(32, 4096), _empty(4096, dtype=torch.float32)), {})


def real_samples():
    """For compiling: their tensors hold no values."""
    for block_type in BLOCK_SIZES:
        yield gguf_sample(block_type, _empty(32, 3072))
    yield Sample(
        "dequantize_fp8", "", (*_empty_quantized(32, 3584, torch.float8_e4m3fn), _empty(32, 3584)), {}
    )
    yield from _qwen_image_21_samples()
    for name in MODELS:
        family = family_of(open_model(name, dummy=True))
        step = family.step((64, 64), 0)
        empty_cases = _EmptyCases(family.model, RuntimeContext.for_cpu())
        for case in family.kernel_cases(empty_cases, [step]):
            if case.op not in (*EIGHT_BIT_MATMULS, "int4_linear"):  # the next loop covers these
                yield Sample(case.op, "", *case.arguments())
        for shape in real_linears(name, "fp8-all"):
            if shape.is_quantized:
                yield from _quantized_samples(shape)
                yield from _int4_samples(shape)
        yield _attention_sample(*step.heads)
        yield from _vae_norm_samples(name)
