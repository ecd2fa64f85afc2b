"""Running convolutions over a large map a tile at a time, with no seams.

Each tile brings a border as wide as the convolutions reach, which is cut off again. Group norms look at
the whole map, so all the tiles take their statistics from one mosaic of it, and compute one function.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise, product

import torch
from torch import Tensor, nn

from .convolutional import GroupNorm, as_map

MOSAIC_RUN = 8  # cells taken together: shorter runs sample the map better, and add more false edges


def _run(layers: Sequence[nn.Module], x: Tensor) -> Tensor:
    x = as_map(x.clone())  # the layers may overwrite it
    for layer in layers:
        x = layer(x)
    return x


def _sampled(length: int, side: int, cell: int) -> Tensor:
    """Up to `side` cells from along an axis, in evenly spread runs."""
    if length <= side:
        return torch.arange(length * cell)
    runs = side // MOSAIC_RUN
    starts = ((torch.arange(runs) + 0.5) * length / runs - MOSAIC_RUN / 2).long()
    return (starts[:, None] * cell + torch.arange(MOSAIC_RUN * cell)).flatten()


@contextmanager
def _one_set_of_statistics(layers: Sequence[nn.Module], mosaic: Tensor) -> Iterator[None]:
    norms = [norm for layer in layers for norm in layer.modules() if isinstance(norm, GroupNorm)]
    try:
        for norm in norms:
            norm.remembered = []
        if norms:
            _run(layers, mosaic)
        yield
    finally:
        for norm in norms:
            norm.remembered = None


def _spans(length: int, side: int, border: int) -> list[tuple[int, int]]:
    count = 1 if length <= side else -(-length // (side - 2 * border))
    return list(pairwise(length * index // count for index in range(count + 1)))


def tiled(layers: Sequence[nn.Module], x: Tensor, cell: int, side: int, border: int) -> Tensor:
    """`side` and `border` are in latent cells, each of which is `cell` pixels of `x` wide."""
    rows, columns = (length // cell for length in x.shape[2:])
    mosaic = x[:, :, _sampled(rows, side, cell)[:, None], _sampled(columns, side, cell)]
    out = None
    with _one_set_of_statistics(layers, mosaic):
        for (top, bottom), (left, right) in product(
            _spans(rows, side, border), _spans(columns, side, border)
        ):
            y0, x0 = max(top - border, 0), max(left - border, 0)
            y1, x1 = min(bottom + border, rows), min(right + border, columns)
            tile = _run(layers, x[..., y0 * cell : y1 * cell, x0 * cell : x1 * cell])
            n = tile.shape[2] // (y1 - y0)
            out = tile.new_empty(*tile.shape[:2], rows * n, columns * n) if out is None else out
            inner = tile[..., (top - y0) * n : (bottom - y0) * n, (left - x0) * n : (right - x0) * n]
            out[..., top * n : bottom * n, left * n : right * n] = inner
            del tile, inner
    assert out is not None
    return as_map(out)
