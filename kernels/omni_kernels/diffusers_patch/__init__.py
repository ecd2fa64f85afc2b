"""Runs the blocks of a stock diffusers transformer on these kernels. The weights stay where they are."""

from collections import defaultdict
from typing import Any

from omni_kernels._hooks import is_wrapped

from .base import FusedForward, MetadataCache, is_patched
from .flux import FluxAttention, FluxDoubleBlock, FluxSingleBlock
from .qwen_image import QwenImageBlock
from .qwen_image_21 import QwenImage21Block

# By the name of diffusers' class of block: the replacement for its `forward`, and for its submodules'.
REPLACEMENTS: dict[str, dict[str, type[FusedForward]]] = {
    "QwenImageTransformerBlock": {"": QwenImageBlock},
    "QwenImage21TransformerBlock": {"": QwenImage21Block},
    "FluxTransformerBlock": {"": FluxDoubleBlock, "attn": FluxAttention},
    "FluxSingleTransformerBlock": {"": FluxSingleBlock, "attn": FluxAttention},
}


def _replacements(pipeline: Any) -> list[Any]:
    """Return a `FusedForward` for each module whose `forward` is replaced."""
    transformer = getattr(pipeline, "transformer", pipeline)
    blocks = [
        *getattr(transformer, "transformer_blocks", []),
        *getattr(transformer, "single_transformer_blocks", []),
    ]
    if not blocks or any(type(block).__name__ not in REPLACEMENTS for block in blocks):
        raise ValueError(
            f"expected a Qwen-Image or FLUX.1 pipeline or its transformer, not {type(pipeline).__name__}"
        )
    caches: dict[type[FusedForward], MetadataCache] = defaultdict(MetadataCache)
    replacements = []
    for block in blocks:
        for submodule_name, forward_class in REPLACEMENTS[type(block).__name__].items():
            module = block.get_submodule(submodule_name)
            if is_wrapped(module) and not is_patched(module):
                raise ValueError(
                    "the blocks have been wrapped by offloading or a cache: patch before that, unpatch after"
                )
            replacements.append(forward_class(module, caches[forward_class]))
    return replacements


def patch_diffusers(pipeline: Any) -> None:
    """Speed up a diffusers pipeline or transformer in place, for inference.

    It takes Qwen-Image with its editors, Qwen-Image 2.1 and FLUX.1.
    """
    replacements = _replacements(pipeline)
    for replacement in replacements:  # Check every block first, so that a refusal leaves none patched.
        replacement.check()
    for replacement in replacements:
        # torch.compile guards on a callable object's identity, and would compile each block again.
        replacement.module.forward = replacement.forward


def unpatch_diffusers(pipeline: Any) -> None:
    """Undo `patch_diffusers`."""
    for replacement in _replacements(pipeline):
        vars(replacement.module).pop("forward", None)
