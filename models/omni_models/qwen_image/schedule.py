"""The noise levels that denoising steps through."""

import math
from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True)
class Schedule:
    """The checkpoint's scheduler config. An absent key means what it means to diffusers."""

    shift: float = 1.0
    use_dynamic_shifting: bool = False
    base_shift: float = 0.5
    max_shift: float = 1.15
    base_image_seq_len: int = 256
    max_image_seq_len: int = 4096
    time_shift_type: Literal["exponential", "linear"] = "exponential"
    shift_terminal: float | None = None
    # Variants that we do not run are refused here.
    _class_name: Literal["FlowMatchEulerDiscreteScheduler"] = "FlowMatchEulerDiscreteScheduler"
    invert_sigmas: Literal[False] = False
    stochastic_sampling: Literal[False] = False
    use_beta_sigmas: Literal[False] = False
    use_exponential_sigmas: Literal[False] = False
    use_karras_sigmas: Literal[False] = False

    def shift_for(self, tokens: int) -> float:
        """Larger pictures spend more of their steps at high noise."""
        if not self.use_dynamic_shifting:
            return self.shift
        along = (tokens - self.base_image_seq_len) / (self.max_image_seq_len - self.base_image_seq_len)
        mu = self.base_shift + along * (self.max_shift - self.base_shift)
        return math.exp(mu) if self.time_shift_type == "exponential" else mu

    def sigmas(self, steps: int, tokens: int) -> list[float]:
        """`steps + 1` levels from 1 (noise) to 0 (picture)."""
        shift = self.shift_for(tokens)
        sigmas = shift / (shift + 1 / torch.linspace(1, 1 / steps, steps, dtype=torch.float64) - 1)
        if self.shift_terminal and steps > 1:  # a lone step starts at 1, so it cannot be stretched
            sigmas = 1 - (1 - sigmas) * (1 - self.shift_terminal) / (1 - sigmas[-1])
        return [*sigmas.tolist(), 0.0]
