"""torch's scaled_dot_product_attention, a sequence at a time. Runs anywhere."""

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_platforms import Platform

from .sequences import Sequences

RECORDABLE = False  # it reads the lengths on the host


def why_unusable(platform: Platform, dtype: torch.dtype, head_dim: int) -> str | None:
    return None


def run(
    q: Tensor, k: Tensor, v: Tensor, queries: Sequences, keys: Sequences, causal: bool, scale: float
) -> Tensor:
    out = q.new_zeros(q.shape)
    for q_rows, k_rows in zip(queries.slices(), keys.slices(), strict=True):
        q_length, k_length = q_rows.stop - q_rows.start, k_rows.stop - k_rows.start
        if causal and q_length > k_length:  # the first queries see no key, and stay zero
            q_rows, q_length = slice(q_rows.stop - k_length, q_rows.stop), k_length
        if q_length == 0 or k_length == 0:
            continue
        mask = None
        if causal and q_length < k_length:
            mask = q.new_ones(q_length, k_length, dtype=torch.bool).tril(k_length - q_length)
        out[q_rows] = F.scaled_dot_product_attention(
            q[None, q_rows].transpose(1, 2),
            k[None, k_rows].transpose(1, 2),
            v[None, k_rows].transpose(1, 2),
            attn_mask=mask,
            is_causal=causal and mask is None,
            scale=scale,
            enable_gqa=q.shape[1] != k.shape[1],
        )[0].transpose(0, 1)
    return out
