"""Sinusoids for positions and time."""

import torch
from torch import Tensor


def angles(positions: Tensor, channels: int, base: float = 10000.0) -> Tensor:
    """`[positions, channels / 2]`: each position times a geometric series of frequencies from 1 down."""
    frequencies = base ** -(torch.arange(0, channels, 2, device=positions.device).float() / channels)
    return positions[:, None] * frequencies


def timestep_features(timesteps: Tensor, channels: int) -> Tensor:
    turns = angles(timesteps, channels)
    return torch.cat([turns.cos(), turns.sin()], dim=-1)
