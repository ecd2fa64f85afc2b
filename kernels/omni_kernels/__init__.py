"""Fused ops for diffusion transformers and token decoding: tensors in, tensors out.

Each runs a Triton kernel where the tensor's platform has Triton. Elsewhere it runs the vendor's own op
if there is one, or else its plain torch reference.
"""

from .attention import Sequences, attention, attention_backends
from .attention.drop_in import scaled_dot_product_attention
from .attention_with_lse import attention_with_lse
from .bias_add import bias_add
from .copy_rows import copy_rows
from .decode_attention import decode_attention
from .dequantize_fp8 import dequantize_fp8
from .dequantize_gguf import dequantize_gguf
from .diffusers_patch import patch_diffusers, unpatch_diffusers
from .fp8_linear import fp8_linear
from .fp8_linear_quantize import fp8_linear_quantize
from .fused_linear import fused_linear
from .gated_residual_linear import gated_residual_linear
from .group_norm import group_norm
from .int4_linear import int4_linear
from .int8_linear import int8_linear
from .linear_gelu import linear_gelu
from .modulated_norm import modulated_norm, modulated_norm_fp8, modulated_norm_int8
from .modules import quantize_module
from .qk_norm_rope import HeadNorm, qk_norm_rope
from .quantize import quantize, quantize_int8
from .residual_norm import residual_norm, residual_norm_fp8, residual_norm_int8
from .rms_norm import rms_norm
from .sample import sample
from .swiglu import swiglu

__all__ = [
    "HeadNorm",
    "Sequences",
    "attention",
    "attention_backends",
    "attention_with_lse",
    "bias_add",
    "copy_rows",
    "decode_attention",
    "dequantize_fp8",
    "dequantize_gguf",
    "fp8_linear",
    "fp8_linear_quantize",
    "fused_linear",
    "gated_residual_linear",
    "group_norm",
    "int4_linear",
    "int8_linear",
    "linear_gelu",
    "modulated_norm",
    "modulated_norm_fp8",
    "modulated_norm_int8",
    "patch_diffusers",
    "qk_norm_rope",
    "quantize",
    "quantize_int8",
    "quantize_module",
    "residual_norm",
    "residual_norm_fp8",
    "residual_norm_int8",
    "rms_norm",
    "sample",
    "scaled_dot_product_attention",
    "swiglu",
    "unpatch_diffusers",
]
