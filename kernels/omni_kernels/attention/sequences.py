"""Where each sequence lies among packed rows."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor


class Sequences(NamedTuple):
    """Sequence `i` is rows `offsets[i]:offsets[i + 1]`, none is longer than `longest`, and `rows` is the sum.

    The offsets (int32) live on the device, so a recorded graph can be replayed with other lengths.
    Checking them would mean waiting for it: whoever writes them must keep to those two numbers.
    """

    offsets: Tensor
    longest: int
    rows: int

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device | str) -> "Sequences":
        if min(lengths, default=0) < 0:
            raise ValueError(f"a sequence cannot be {min(lengths)} rows long")
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
        return cls(offsets.to(device, non_blocking=True), max(lengths, default=0), sum(lengths))

    def slices(self) -> list[slice]:
        """Each sequence's rows. Waits for the device."""
        return [slice(start, stop) for start, stop in pairwise(self.offsets.tolist())]
