"""Dividing memory between the offloadable weights and a request's transient activations."""

from typing import NamedTuple

from .placement import WeightSizes
from .workspace import Workspace


class Split(NamedTuple):
    weight_bytes: int  # for the offloadable weights
    feature_map_bytes: int  # for the VAE's activations
    captures_steps: bool = True  # whether there is room for a CUDA graph of a denoising step


def _clamp(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)


def unstreamed_bytes(sizes: WeightSizes, workspace: Workspace) -> int:
    """The least `total_bytes` for which `split_memory` lets nothing stream at every step."""
    tiled_bytes = workspace._replace(feature_maps=workspace.tiled_feature_maps).total
    if workspace.deferrable:  # `sizes.unstreamed` may be the prior's, and the denoiser fit beside its graph.
        return sizes.unstreamed + tiled_bytes
    return sizes.unstreamed + min(tiled_bytes, workspace.eager_total)


def must_defer(weight_bytes: int, sizes: WeightSizes, workspace: Workspace) -> bool:
    """Whether a prior would stream its weights for every token, unless the denoiser gets its room later."""
    return workspace.deferrable > 0 and weight_bytes < sizes.unstreamed


def prior_weight_bytes(total_bytes: int, sizes: WeightSizes, workspace: Workspace) -> int:
    """What the weights get at the start of a request, while GLM-Image samples its tokens."""
    weight_bytes = split_memory(total_bytes, sizes, workspace).weight_bytes
    if must_defer(weight_bytes, sizes, workspace):
        return split_memory(total_bytes, sizes, workspace.for_prior).weight_bytes
    return weight_bytes


def split_memory(total_bytes: int, sizes: WeightSizes, workspace: Workspace) -> Split:
    """Divide what is left of `total_bytes` beside all that the request holds throughout."""
    divisible_bytes = total_bytes - workspace.held
    min_transient = max(workspace.step, workspace.tiled_feature_maps)
    can_avoid_streaming = divisible_bytes >= sizes.unstreamed + min_transient
    if not can_avoid_streaming and total_bytes >= unstreamed_bytes(sizes, workspace):
        # Steps that stream cannot replay a graph either, so the weights get the graph's memory.
        return Split(sizes.unstreamed, workspace.feature_maps, captures_steps=False)

    # If tiles can avoid streaming, the weights are served first. If steps must stream anyway, the VAE is:
    # more streamed layers mostly hide behind the compute, whereas tiles always cost time.
    weights_claim = sizes.unstreamed if can_avoid_streaming else sizes.minimum
    transient_bytes = _clamp(divisible_bytes - weights_claim, min_transient, workspace.transient)
    weight_bytes = _clamp(divisible_bytes - transient_bytes, sizes.minimum, sizes.resident)
    return Split(weight_bytes, feature_map_bytes=min(transient_bytes, workspace.feature_maps))
