"""GLM-Image's prior beside transformers': the time of a token, and the rounding of its logits."""

import time
from dataclasses import replace

import torch
from torch import Tensor

from omni_models.context import Context
from omni_models.layers.embeddings import angles

from . import peer
from .families.glm_image import GlmFamily
from .report import Row
from .timing import free
from .workload import copy_rate

WARM_TOKENS = 4
COMPARED_TOKENS = 48  # the last few are decoded one at a time
DECODED_TOKENS = 8


def bytes_a_token(family: GlmFamily, context: Context) -> int:
    """The weights of the layers and the head, which each token reads once."""
    language = family.model.build(context)[0].prior.language
    weights = [*language.layers.parameters(), *language.head.parameters()]
    return sum(weight.numel() for weight in weights) * context.dtype.itemsize


@torch.no_grad()
def _their_token_seconds(family: GlmFamily, tokens: int, context: Context) -> float:
    prior, prompt = family.load_their_prior(context), family.model.process("7" * 50, (1024, 1024), [])
    defaults = {name: family.model.defaults[name] for name in ("temperature", "top_k", "top_p")}

    def timed(count: int) -> float:
        started = time.perf_counter()
        with context.platform.varying_shapes():  # its best case: cuDNN would plan each new length
            prior.generate(
                input_ids=torch.tensor([prompt.ids], device=context.device),
                image_grid_thw=torch.tensor(
                    [(1, *grid) for grid in prompt.targets[::-1]], device=context.device
                ),
                **{"min_new_tokens": count, "max_new_tokens": count, "do_sample": True, **defaults},
            )
        context.platform.synchronize()
        return time.perf_counter() - started

    timed(WARM_TOKENS)
    return (timed(WARM_TOKENS + tokens) - timed(WARM_TOKENS)) / tokens


def token_times(family: GlmFamily, our_seconds: float, peer_tokens: int, context: Context) -> Row:
    floor = bytes_a_token(family, context) / copy_rate(context, duration=0.5)
    row = {
        "floor_ms": 1e3 * floor,
        "ours_ms": 1e3 * our_seconds,
        "percent_of_copy": 100 * floor / our_seconds,
    }
    if peer_tokens:
        theirs = _their_token_seconds(family, peer_tokens, context)
        row |= {"transformers_ms": 1e3 * theirs, "vs_transformers": theirs / our_seconds}
    return row


def _our_logits(family: GlmFamily, ids: Tensor, context: Context) -> Tensor:
    model = family.load_ours("vision_language_encoder", context).language
    config, known = model.config, len(ids) - DECODED_TOKENS
    slots = torch.arange(len(ids), device=context.device)
    turns = model.rotation(
        angles(slots, config.turned_channels, family.model.text_config.rope_parameters.rope_theta)
    )
    cache = model.new_cache(len(ids))
    model.prefill(ids[:known], turns[:known], cache)
    return torch.cat(
        [model(ids[[n]], turns[[n]], slots[:1], slots[[n]], cache) for n in range(known, len(ids))]
    )


@torch.no_grad()
def logits(family: GlmFamily, context: Context) -> tuple[Tensor, Tensor, Tensor]:
    """Ours and transformers' in bfloat16, and transformers' in float32."""
    context = replace(context, dtype=torch.bfloat16)
    ids = torch.arange(COMPARED_TOKENS, device=context.device) * 37 % family.model.text_config.vocab_size
    mine = _our_logits(family, ids, context)
    free(context.platform)
    reference = family.load_their_prior(context)
    theirs = reference(input_ids=ids[None]).logits[0, -DECODED_TOKENS:]
    peer.widen(reference, reference.model.language_model.layers)
    return mine, theirs, reference(input_ids=ids[None]).logits[0, -DECODED_TOKENS:]
