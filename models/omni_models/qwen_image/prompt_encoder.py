"""Qwen2.5-VL's language model, borrowed from transformers, as the prompt encoder."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import Qwen2_5_VLTextConfig, Qwen2_5_VLTextModel

from ..context import Context


class PromptEncoder(nn.Module):
    """Each rank holds a run of the layers and hands its result on.

    The encoder runs once a request, so this costs little, and unlike a split by heads it fits any layout.
    """

    def __init__(self, config: Qwen2_5_VLTextConfig, context: Context) -> None:
        super().__init__()
        self.context, self.width = context, config.hidden_size
        group, layers = context.groups.everyone, config.num_hidden_layers
        self.own_layers = range(layers * group.rank // group.size, layers * (group.rank + 1) // group.size)
        own = deepcopy(config)
        own.num_hidden_layers = len(self.own_layers)
        own.layer_types = [config.layer_types[layer] for layer in self.own_layers]
        self.model = Qwen2_5_VLTextModel(own).eval()
        with context.device:  # its frequencies are computed, not loaded, so they cannot stay on meta
            self.model.rotary_emb = type(self.model.rotary_emb)(own)
        if group.rank > 0:
            self.model.embed_tokens = None
        if group.rank < group.size - 1:
            self.model.norm = nn.Identity()

    def forward(self, prompts: Sequence[Sequence[int]]) -> list[Tensor]:
        """The last hidden state, `[tokens, width]`, of each list of token ids."""
        context, group = self.context, self.context.groups.everyone
        # Attention is causal, so padding on the right needs no mask.
        ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True).to(context.device)
        if group.rank == 0:
            hidden = self.model.embed_tokens(ids)
        else:
            hidden = ids.new_empty(*ids.shape, self.width, dtype=context.dtype)
        for rank in range(group.size):
            if rank == group.rank:
                with context.platform.varying_shapes():
                    hidden = self.model(inputs_embeds=hidden, use_cache=False).last_hidden_state
            hidden = group.broadcast(hidden, source=rank)
        return [states[: len(prompt)] for states, prompt in zip(hidden, prompts, strict=True)]
