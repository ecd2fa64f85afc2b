"""The decoding loop: one graph replay a token, and nothing in it waits for the host."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_kernels import sample

from ..layers.packing import round_up
from ..layers.replay import Replayed
from .language_model import LanguageModel

SLOT_BUCKET = 1024  # caches of one size tend to get one address, and so share a recorded graph


class Sampling(NamedTuple):
    """In the order of `omni_kernels.sample`'s settings."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0


class TokenDecoder:
    """Draws from `model` only ids below `choices`. Where the logits are not finite it gives -1."""

    def __init__(self, model: LanguageModel, choices: int) -> None:
        self._model, self._choices = model, choices

        def step(
            ids: Tensor,
            turn: Tensor,
            span: Tensor,
            settings: Tensor,
            draws: Tensor,
            seen: Tensor,
            cache: Tensor,
        ) -> Tensor:
            return sample(model(ids, turn, span[0], span[1], cache)[:, :choices], settings, draws, seen)

        context = model.context
        self._step = Replayed(step, context, recordable=context.platform.why_no_triton() is None)

    def generate(
        self, prompt: Sequence[int], angles: Tensor, sampling: Sampling, seeds: Sequence[int]
    ) -> Iterator[Tensor]:
        """Continue `prompt` once for each seed, yielding `[seeds]` tokens at a time on the device.

        `angles` has a row for each token that is read: the prompt's, then each new one but the last.
        """
        model, device, rows = self._model, self._model.context.device, len(seeds)
        known, length = len(prompt) - 1, len(angles)  # the loop reads the prompt's last token itself
        ids = torch.tensor(prompt, device=device)
        turns = model.rotation(angles)
        cache = model.new_cache(round_up(rows * length, SLOT_BUCKET))
        if known:
            model.prefill(ids[:known], turns[:known], cache)
        for row in range(1, rows):
            cache[:, row * length : row * length + known] = cache[:, :known]

        first = length * torch.arange(rows).expand(length - known, -1)
        spans = torch.stack([first, first + torch.arange(known, length)[:, None]], dim=1).to(device)
        uniforms = [np.random.default_rng(seed).random(length - known, dtype=np.float32) for seed in seeds]
        draws = torch.from_numpy(np.stack(uniforms, axis=1)).to(device)
        settings = torch.tensor([sampling] * rows, dtype=torch.float32, device=device)
        seen = torch.zeros(rows, self._choices, dtype=torch.bool, device=device)
        seen[:, [token for token in prompt if token < self._choices]] = True

        tokens = ids[known:].expand(rows)
        for step in range(length - known):
            turn = turns[known + step].expand(rows, -1, -1)
            tokens = self._step(tokens, turn, spans[step], settings, draws[step], seen, cache=cache)
            if sampling.repetition_penalty != 1:
                seen.scatter_(1, tokens.clamp(min=0)[:, None], True)
            yield tokens
