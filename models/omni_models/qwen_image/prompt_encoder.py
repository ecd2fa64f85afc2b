"""Qwen2.5-VL, borrowed from transformers, as the prompt encoder."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLTextModel
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

from ..context import Context
from ..layers.embeddings import token_positions
from ..memory.placement import Stack
from .tokenizer import Seen


def _with_real_rotary(model: Any, context: Context) -> Any:
    """Its frequencies are computed, not loaded, so they cannot stay on the meta device."""
    for name, child in list(model.named_children()):
        if name.startswith("rotary"):
            with context.device:
                setattr(model, name, type(child)(model.config))
    return model.eval()


class PromptEncoder(nn.Module):
    """Each rank holds a run of the layers and hands its result on. The first also looks at the sources.

    The encoder runs once a request, so this costs little, and unlike a split by heads it fits any layout.
    """

    def __init__(self, whole: Qwen2_5_VLConfig, sees: bool, context: Context) -> None:
        super().__init__()
        config = whole.text_config
        self.context, self.width = context, config.hidden_size
        group, layers = context.groups.everyone, config.num_hidden_layers
        self.own_layers = range(layers * group.rank // group.size, layers * (group.rank + 1) // group.size)
        own = deepcopy(config)
        own.num_hidden_layers = len(self.own_layers)
        own.layer_types = [config.layer_types[layer] for layer in self.own_layers]
        self.model = _with_real_rotary(Qwen2_5_VLTextModel(own), context)
        self.visual = None
        if sees and group.rank == 0:
            self.visual = _with_real_rotary(
                Qwen2_5_VisionTransformerPretrainedModel(whole.vision_config), context
            )
        if group.rank > 0:
            self.model.embed_tokens = None
        if group.rank < group.size - 1:
            self.model.norm = nn.Identity()

    def stacks(self) -> list[Stack]:
        return [
            Stack("prompt encoder", "encode", self.model.layers),
            Stack("its embedding", "embed", [self.model.embed_tokens]),
            Stack("vision tower", "see", [] if self.visual is None else self.visual.blocks),
        ]

    def forward(self, prompts: Sequence[Sequence[int]], seen: Seen | None) -> list[Tensor]:
        """The last hidden state, `[tokens, width]`, of each list of token ids."""
        context, group = self.context, self.context.groups.everyone
        # Attention is causal, so padding on the right needs no mask.
        ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True).to(context.device)
        positions = None
        if seen is not None:  # the prompts differ only after the pictures, where all is text
            positions = token_positions(max(prompts, key=len), seen.cell_id, seen.cell_grids)
            positions = positions.T[:, None].expand(-1, len(prompts), -1).to(context.device)
        with context.platform.varying_shapes():
            hidden = self._embed(ids, seen)
        for rank in range(group.size):
            if rank == group.rank:
                with context.platform.varying_shapes():
                    hidden = self.model(inputs_embeds=hidden, position_ids=positions, use_cache=False)[0]
            hidden = group.broadcast(hidden, source=rank)
        return [states[: len(prompt)] for states, prompt in zip(hidden, prompts, strict=True)]

    def _embed(self, ids: Tensor, seen: Seen | None) -> Tensor:
        if self.model.embed_tokens is None:
            return ids.new_empty(*ids.shape, self.width, dtype=self.context.dtype)
        hidden = self.model.embed_tokens(ids)
        if seen is not None and self.visual is not None:
            pixels, grids = seen.pixels.to(hidden), seen.patch_grids.to(ids.device)
            hidden[:, ids[0] == seen.cell_id] = self.visual(pixels, grid_thw=grids).pooler_output
        return hidden
