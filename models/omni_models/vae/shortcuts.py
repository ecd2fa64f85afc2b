"""Wan 2.2's blocks, which add their resampled input to their output. The shortcuts have no weights.

They were made for video, and fold or unfold `frames` frames along with each 2x2 cell of pixels.
"""

from itertools import product

import torch.nn.functional as F
from torch import Tensor, nn

from .layers import add_maps

CELL_PIXELS = 4


class ShortcutBlock(nn.Module):
    def __init__(self, layers: nn.Sequential, frames: int) -> None:
        super().__init__()
        self.layers = layers
        self._frames = frames


class ShortcutDownBlock(ShortcutBlock):
    """It folds (channel, frame, row, column) into channels, and averages neighbouring ones."""

    def forward(self, x: Tensor) -> Tensor:
        out = self.layers(x)
        _, out_channels, height, width = out.shape
        side = x.shape[2] // height
        cells = x[0].unflatten(2, (width, side)).unflatten(1, (height, side))
        cells = cells.permute(1, 3, 0, 2, 4).flatten(3)  # [height, width, channels, pixels of a cell]
        # The frames before an image are zeros, and count in the mean.
        folded = F.pad(cells, ((self._frames - 1) * side**2, 0))
        means = folded.reshape(height, width, out_channels, -1).mean(dim=-1)
        return out.add_(means.permute(2, 0, 1))


class ShortcutUpBlock(ShortcutBlock):
    """It repeats each channel, unfolds them to (channel, frame, row, column), and keeps the last frame.

    So each pixel of a cell takes evenly spaced channels of the input, and nothing has to be repeated.
    """

    def forward(self, x: Tensor) -> Tensor:
        out = self.layers(x)
        channel_step = x.shape[1] // out.shape[1]
        num_repeats = self._frames * CELL_PIXELS // channel_step
        last_frame_start = (self._frames - 1) * CELL_PIXELS
        for pixel, (row, column) in enumerate(product((0, 1), repeat=2)):
            first_channel = (last_frame_start + pixel) // num_repeats
            pixels = out[..., row::2, column::2]
            add_maps(pixels, bias=None, residual=x[:, first_channel::channel_step], out=pixels)
        return out
