"""Where each sequence lies among packed rows."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor


class Sequences(NamedTuple):
    """Sequence `i` is rows `offsets[i]:offsets[i + 1]`, and none is longer than `longest`.

    The offsets (int32) live on the device, so a recorded graph can be replayed with other lengths.
    """

    offsets: Tensor
    longest: int

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device | str) -> "Sequences":
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        return cls(offsets, max(lengths, default=0))

    def slices(self) -> list[slice]:
        """Each sequence's rows. Waits for the device."""
        return [slice(start, stop) for start, stop in pairwise(self.offsets.tolist())]
