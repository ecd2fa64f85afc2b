"""What one guided step computes, and the fastest that this device does each kind of work."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_kernels import Sequences, attention, attention_backends
from omni_kernels.attention import BACKENDS
from omni_models.context import Context
from omni_models.qwen_image.config import DenoiserConfig

from .timing import seconds_per_call, seconds_per_kernel

PROMPT_TOKENS = (64, 6)  # a typical prompt, and the default negative one


def random_rows(context: Context, *shape: int) -> Tensor:
    return torch.randn(shape, device=context.device, dtype=context.dtype)


@dataclass(frozen=True)
class GuidedStep:
    config: DenoiserConfig
    side: int

    @property
    def grid(self) -> int:
        return self.side // 16

    @property
    def lengths(self) -> list[int]:
        return [self.grid**2 + tokens for tokens in PROMPT_TOKENS]

    @property
    def image_rows(self) -> int:
        return len(PROMPT_TOKENS) * self.grid**2

    @property
    def linear_shapes(self) -> list[tuple[int, int]]:
        width = self.config.width
        return [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]

    def linear_flops(self, rows: int) -> int:
        """Of one block."""
        return 2 * rows * sum(outputs * inputs for outputs, inputs in self.linear_shapes)

    @property
    def attention_flops(self) -> int:
        """Of one block."""
        return 4 * self.config.width * sum(length**2 for length in self.lengths)


def linear_rate(step: GuidedStep, context: Context, duration: float) -> float:
    """FLOP/s of a block's four matrix products, bare."""
    calls = [
        partial(F.linear, random_rows(context, step.image_rows, shape[1]), random_rows(context, *shape) / 50)
        for shape in step.linear_shapes
    ]
    return (
        step.linear_flops(step.image_rows)
        / len(calls)
        / seconds_per_kernel(calls, context.platform, duration)
    )


def attention_rates(step: GuidedStep, context: Context, duration: float) -> dict[str, float]:
    """FLOP/s of each backend that can run."""
    heads, head_dim = step.config.num_attention_heads, step.config.attention_head_dim
    q, k, v = random_rows(context, sum(step.lengths), 3, heads, head_dim).unbind(1)
    sequences, rates = Sequences.of(step.lengths, context.device), {}
    for name, why_not in attention_backends(context.device, context.dtype, head_dim).items():
        if why_not is None:
            call = partial(attention, q, k, v, sequences, backend=name)
            if BACKENDS[name].RECORDABLE:
                seconds = seconds_per_kernel([call] * 4, context.platform, duration)
            else:
                seconds = seconds_per_call(call, context.platform, duration)
            rates[name] = step.attention_flops / seconds
    return rates


def floor_seconds(step: GuidedStep, context: Context, duration: float) -> float:
    """The step's matrix products and attention at this device's best rates, with nothing else."""
    linear = step.linear_flops(sum(step.lengths)) / linear_rate(step, context, duration)
    attending = step.attention_flops / max(attention_rates(step, context, duration).values())
    return step.config.num_layers * (linear + attending)
