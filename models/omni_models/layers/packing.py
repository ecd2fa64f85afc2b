"""Packed rows: all tokens of all guidance branches, in one tensor for each set of weights.

A *stream* is the rows that share weights (image, text). A *sequence* is the rows that attend to each other
(one branch's image and text). Linear layers want rows by stream and attention wants them by sequence;
a `Packing`, built once for a request, maps between the two.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_kernels import Sequences
from omni_platforms.collectives import Group

from ..context import Context


class StreamRows(NamedTuple):
    """For each row of a stream, padding included: its place in sequence order, and its rotary angles."""

    places: Tensor
    rotation: Tensor

    def own(self, x: Tensor, ulysses: Group) -> Tensor:
        """Pad the stream's real rows `x`, and return this rank's share of them."""
        if padding := len(self.places) - len(x):
            x = F.pad(x, (0, 0, 0, padding))
        return x.chunk(ulysses.size)[ulysses.rank]


class Packing(NamedTuple):
    streams: tuple[StreamRows, ...]
    sequences: Sequences

    @property
    def branches(self) -> int:
        return len(self.sequences.offsets) - 2


def pack(angles: Sequence[Sequence[Tensor]], buckets: Sequence[int], context: Context) -> Packing:
    """`angles[stream][branch]` is `[tokens, head_dim / 2]`; a stream is padded to a multiple of its bucket.

    Requests whose lengths fall in the same buckets get the same shapes, and so share a recorded graph.
    The padding rows form a last sequence of their own: no token sees them, and they stay finite.
    """
    ranks = context.groups.ulysses.size
    lengths = [[len(branch) for branch in stream] for stream in angles]
    longest = 0
    for stream, bucket in zip(lengths, buckets, strict=True):
        capacity = _round_up(_round_up(sum(stream), bucket), ranks)
        longest += capacity if bucket > 1 else max(*stream, ranks)
        stream.append(capacity - sum(stream))

    by_sequence = torch.tensor(lengths).T
    runs = torch.arange(int(by_sequence.sum())).split(by_sequence.flatten().tolist())
    streams = []
    for index, stream_angles in enumerate(angles):
        padded = F.pad(torch.cat(list(stream_angles)), (0, 0, 0, lengths[index][-1])).to(context.device)
        places = torch.cat(runs[index :: len(angles)]).to(context.device)
        streams.append(StreamRows(places, torch.stack([padded.cos(), padded.sin()], dim=-1)))
    offsets = Sequences.of(by_sequence.sum(1).tolist(), context.device).offsets
    return Packing(tuple(streams), Sequences(offsets, longest))


def _round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple
