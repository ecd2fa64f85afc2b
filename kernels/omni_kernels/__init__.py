"""Fused ops for diffusion transformers: tensors in, tensors out.

Each runs a Triton kernel where the tensor's platform has Triton, and its plain torch reference elsewhere.
"""

from .attention import Sequences, attention, attention_backends
from .linear_gelu import linear_gelu
from .modulated_norm import modulated_norm
from .qk_norm_rope import qk_norm_rope
from .rms_norm import rms_norm

__all__ = [
    "Sequences",
    "attention",
    "attention_backends",
    "linear_gelu",
    "modulated_norm",
    "qk_norm_rope",
    "rms_norm",
]
