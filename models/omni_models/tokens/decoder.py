"""The decoding loop: one graph replay a token, and nothing in it waits for the host."""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_kernels import sample

from ..errors import NonFiniteError
from ..layers.replay import Replayed
from .cache import Cache
from .language_model import LanguageModel


class Sampling(NamedTuple):
    """In the order of `omni_kernels.sample`'s settings."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0


def require_valid(lowest_token: int) -> None:
    if lowest_token < 0:
        raise NonFiniteError("the language model's logits hold NaN or infinity; the weights may be damaged")


class TokenDecoder:
    """Draws from `model` only ids below `choices`. Where the logits are not finite it gives -1."""

    def __init__(self, model: LanguageModel, choices: int) -> None:
        self._model, self._choices = model, choices
        context, groups = model.context, model.context.groups

        def step(
            ids: Tensor,
            turn: Tensor,
            span: Tensor,
            settings: Tensor,
            draws: Tensor,
            seen: Tensor,
            cache: Tensor,
        ) -> Tensor:
            tokens = sample(model(ids, turn, span[0], span[1], cache)[:, :choices], settings, draws, seen)
            # Ranks that repeat each other's work might round differently, and must not part ways.
            return (
                groups.everyone.broadcast(tokens, 0) if groups.everyone.size > groups.tensor.size else tokens
            )

        self._step = Replayed(step, context, recordable=context.platform.why_no_triton() is None)

    def generate(
        self, prompt: Sequence[int], angles: Tensor, sampling: Sampling, seeds: Sequence[int]
    ) -> Iterator[Tensor]:
        """`decode` after a whole prompt. `angles` covers its tokens, and each new one but the last."""
        known, length = len(prompt) - 1, len(angles)
        pasts = [range(row * length, row * length + known) for row in range(len(seeds))]
        with self._model.caches.lend() as cache:
            cache.reserve(len(seeds) * length)
            if known:
                self._model.prefill(self._model.embed(prompt[:known]), angles[:known], cache)
            for past in pasts[1:]:
                cache.slots[:, past.start : past.stop] = cache.slots[:, :known]
            yield from self.decode(cache, pasts, prompt, angles[known:], sampling, seeds)

    def decode(
        self,
        cache: Cache,
        pasts: Sequence[range],
        prompt: Sequence[int],
        angles: Tensor,
        sampling: Sampling,
        seeds: Sequence[int],
    ) -> Iterator[Tensor]:
        """Continue each past under its seed, yielding a token each, on the device, for each row of `angles`.

        The last of `prompt` is read first; the rest matters only to the repetition penalty.
        """
        device, rows, steps = self._model.context.device, len(seeds), len(angles)
        cache.reserve(max(past.stop for past in pasts) + steps)
        spans = torch.tensor([(past.start, past.stop) for past in pasts]).T.repeat(steps, 1, 1)
        spans[:, 1] += torch.arange(steps)[:, None]
        uniforms = np.stack(
            [np.random.default_rng(seed).random(steps, dtype=np.float32) for seed in seeds], 1
        )
        settings = torch.tensor([sampling] * rows, dtype=torch.float32, device=device)
        seen = torch.zeros(rows, self._choices, dtype=torch.bool, device=device)
        seen[:, [token for token in prompt if token < self._choices]] = True

        tokens = torch.full([rows], prompt[-1], device=device)
        turns = self._model.rotation(angles)[:, None].expand(-1, rows, -1, -1)
        for turn, span, draws in zip(
            turns, spans.to(device), torch.from_numpy(uniforms).to(device), strict=True
        ):
            tokens = self._step(tokens, turn, span, settings, draws, seen, cache=cache.slots)
            if sampling.repetition_penalty != 1:
                seen.scatter_(1, tokens.clamp(min=0)[:, None], True)
            yield tokens

    def on_host(self, tokens: Iterator[Tensor]) -> Iterator[int]:
        """One sequence's tokens, each fetched while the device works on the next."""
        fence = self._model.context.platform.fence
        copies = ((token.to("cpu", non_blocking=True), fence()) for token in tokens)
        for current, _next_is_queued in pairwise(chain(copies, [None])):
            assert current is not None
            token, wait = current
            wait()
            require_valid(int(token))
            yield int(token)
