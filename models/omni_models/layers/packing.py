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
from .embeddings import rotation

TEXT_BUCKET = 32
LONGEST_BUCKET = 256  # attention needs only a bound on its sequences, and a loose one changes less often


class StreamRows(NamedTuple):
    """For each row of a stream, padding included: its place in sequence order, and its rotary angles."""

    places: Tensor
    rotation: Tensor

    def own(self, x: Tensor, ulysses: Group) -> Tensor:
        """Pad the stream's real rows `x`, and return this rank's share of them."""
        if padding := len(self.places) - len(x):
            x = torch.cat([x, x.new_zeros(padding, *x.shape[1:])])
        return x.chunk(ulysses.size)[ulysses.rank]


class Packing(NamedTuple):
    streams: tuple[StreamRows, ...]
    queries: Sequences
    keys: Sequences

    @property
    def branches(self) -> int:
        return len(self.queries.offsets) - 2


def pack(
    angles: Sequence[Sequence[Tensor]], buckets: Sequence[int], context: Context, prefix: int = 0
) -> Packing:
    """`angles[stream][branch]` is `[tokens, head_dim / 2]`; a stream is padded to a multiple of its bucket.

    Requests whose lengths fall in the same buckets get the same shapes, and so share a recorded graph.
    The padding rows form a last sequence of their own: no token sees them, and they stay finite.
    The first branch also sees `prefix` keys that lie ahead of all the rows.
    """
    lengths = [[len(branch) for branch in stream] for stream in angles]
    for stream, bucket in zip(lengths, buckets, strict=True):
        stream.append(round_up(round_up(sum(stream), bucket), context.groups.ulysses.size) - sum(stream))

    by_sequence = torch.tensor(lengths).T
    runs = torch.arange(int(by_sequence.sum())).split(by_sequence.flatten().tolist())
    streams = []
    for index, stream_angles in enumerate(angles):
        padded = F.pad(torch.cat(list(stream_angles)), (0, 0, 0, lengths[index][-1])).to(context.device)
        streams.append(StreamRows(torch.cat(runs[index :: len(angles)]).to(context.device), rotation(padded)))
    first, *others = by_sequence.sum(1).tolist()
    queries, keys = (Sequences.of([extra + first, *others], context.device) for extra in (0, prefix))
    bounded = (each._replace(longest=round_up(each.longest, LONGEST_BUCKET)) for each in (queries, keys))
    return Packing(tuple(streams), *bounded)


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple
