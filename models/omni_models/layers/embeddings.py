"""Sinusoids for positions and time."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

Grid = tuple[int, int]  # rows, columns


def angles(positions: Tensor, channels: int, base: float = 10000.0) -> Tensor:
    """`[positions, channels / 2]`: each position times a geometric series of frequencies from 1 down."""
    frequencies = base ** -(torch.arange(0, channels, 2, device=positions.device).float() / channels)
    return positions[:, None] * frequencies


def rotation(turns: Tensor) -> Tensor:
    """Angles in the form that `qk_norm_rope` takes."""
    return torch.stack([turns.cos(), turns.sin()], dim=-1)


def timestep_features(timesteps: Tensor, channels: int) -> Tensor:
    turns = angles(timesteps, channels)
    return torch.cat([turns.cos(), turns.sin()], dim=-1)


def cells(grid: Grid) -> Tensor:
    """`[cells, 3]`, row by row: frame 0, the row and the column."""
    return torch.cartesian_prod(*map(torch.arange, (1, *grid)))


def table_rows(grid: Grid, side: int) -> Tensor:
    """Each cell's row in a table of positions for `side` by `side` cells."""
    return cells(grid) @ torch.tensor([0, side, 1])


def token_positions(ids: Sequence[int], cell_id: int, grids: Iterable[Grid]) -> Tensor:
    """`[tokens, 3]` for text among pictures, whose cells have `cell_id`.

    Text runs along the diagonal. A grid spreads from there, and what follows starts past its longer side.
    """
    positions, grids, token, start = torch.empty(len(ids), 3, dtype=torch.int64), iter(grids), 0, 0
    while token < len(ids):
        rows, columns = next(grids) if ids[token] == cell_id else (1, 1)
        positions[token : token + rows * columns] = start + (
            cells((rows, columns)) if ids[token] == cell_id else 0
        )
        token, start = token + rows * columns, start + max(rows, columns)
    return positions
