"""Qwen-Image's autoencoder.

It was trained as a video model. On a single frame each causal 3D convolution equals a 2D one with the
kernel's last time slice, and nothing is resampled in time: 40% of the arithmetic, and far less memory.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omni_kernels import rms_norm

from ..checkpoint.loading import Piece, Pieced
from ..context import Context
from ..latents import Autoencoder
from .config import AutoencoderConfig


def _pixel_rows(x: Tensor) -> Tensor:
    """`[pixels, channels]`: a view, because maps are kept channels-last."""
    return x[0].permute(1, 2, 0).flatten(0, 1)


def _map_like(x: Tensor, rows: Tensor) -> Tensor:
    return rows.view(1, *x.shape[2:], -1).permute(0, 3, 1, 2)


class Conv(Pieced):
    def __init__(self, inputs: int, outputs: int, size: int, *, stored_3d: bool = True) -> None:
        super().__init__()
        self.stored_3d = stored_3d
        self.weight = nn.Parameter(
            torch.empty(outputs, inputs, size, size, memory_format=torch.channels_last)
        )
        self.bias = nn.Parameter(torch.empty(outputs))

    def pieces(self, parameter: str) -> list[Piece]:
        shape = tuple(getattr(self, parameter).shape)
        if parameter == "bias" or not self.stored_3d:
            return [Piece(shape)]
        return [Piece((*shape, shape[-1]), source=(slice(None), slice(None), shape[-1] - 1))]

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight, self.bias, padding=self.weight.shape[-1] // 2)


class ChannelNorm(Pieced):
    def __init__(self, channels: int, *, silu: bool = True, stored_3d: bool = True) -> None:
        super().__init__()
        self.silu, self.stored_axes = silu, 3 if stored_3d else 2
        self.gamma = nn.Parameter(torch.empty(channels))

    def pieces(self, parameter: str) -> list[Piece]:
        return [Piece((len(self.gamma), *[1] * self.stored_axes), (slice(None), *[0] * self.stored_axes))]

    def forward(self, x: Tensor) -> Tensor:
        return _map_like(x, rms_norm(_pixel_rows(x), self.gamma, eps=1e-24, silu=self.silu))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = ChannelNorm(inputs), Conv(inputs, outputs, 3)
        self.norm2, self.conv2 = ChannelNorm(outputs), Conv(outputs, outputs, 3)
        self.conv_shortcut = nn.Identity() if inputs == outputs else Conv(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.norm2(self.conv1(self.norm1(x)))).add_(self.conv_shortcut(x))


class PixelAttention(nn.Module):
    """One head as wide as the map, over all its pixels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = ChannelNorm(channels, silu=False, stored_3d=False)
        self.to_qkv = Conv(channels, 3 * channels, 1, stored_3d=False)
        self.proj = Conv(channels, channels, 1, stored_3d=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = _pixel_rows(self.to_qkv(self.norm(x)))[None, None].chunk(3, dim=-1)
        return x + self.proj(_map_like(x, F.scaled_dot_product_attention(q, k, v)[0, 0]))


class Halving(Conv):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, stored_3d=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(F.pad(x, (0, 1, 0, 1)), self.weight, self.bias, stride=2)


def _middle(channels: int) -> nn.Sequential:
    return nn.Sequential(
        ResidualBlock(channels, channels), PixelAttention(channels), ResidualBlock(channels, channels)
    )


class Encoder(nn.Module):
    def __init__(self, config: AutoencoderConfig) -> None:
        super().__init__()
        widths = [config.base_dim * multiple for multiple in (1, *config.dim_mult)]
        self.conv_in = Conv(3, widths[0], 3)
        self.blocks = nn.Sequential()
        for level, (inputs, outputs) in enumerate(pairwise(widths)):
            if level:
                self.blocks.append(Halving(inputs))
            for block in range(config.num_res_blocks):
                self.blocks.append(ResidualBlock(outputs if block else inputs, outputs))
        self.middle = _middle(widths[-1])
        self.norm_out = ChannelNorm(widths[-1])
        self.conv_out = Conv(widths[-1], 2 * config.z_dim, 3)
        self.latents_out = Conv(2 * config.z_dim, 2 * config.z_dim, 1)

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.middle(self.blocks(self.conv_in(pixels)))
        mean, _log_variance = self.latents_out(self.conv_out(self.norm_out(x))).chunk(2, dim=1)
        return mean


class Level(nn.Module):
    """The blocks at one resolution, then a doubling that halves the channels."""

    def __init__(self, inputs: int, outputs: int, blocks: int, last: bool) -> None:
        super().__init__()
        self.resnets = nn.Sequential(
            *(ResidualBlock(outputs if i else inputs, outputs) for i in range(blocks))
        )
        self.upsample = None if last else Conv(outputs, outputs // 2, 3, stored_3d=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.resnets(x)
        return x if self.upsample is None else self.upsample(F.interpolate(x, scale_factor=2))


class Decoder(nn.Module):
    def __init__(self, config: AutoencoderConfig) -> None:
        super().__init__()
        widths = [config.base_dim * multiple for multiple in reversed(config.dim_mult)]
        inputs = [widths[0], *(width // 2 for width in widths[:-1])]
        self.latents_in = Conv(config.z_dim, config.z_dim, 1)
        self.conv_in = Conv(config.z_dim, widths[0], 3)
        self.middle = _middle(widths[0])
        self.levels = nn.Sequential(
            *(
                Level(inputs[i], widths[i], config.num_res_blocks + 1, last=i == len(widths) - 1)
                for i in range(len(widths))
            )
        )
        self.norm_out = ChannelNorm(widths[-1])
        self.conv_out = Conv(widths[-1], 3, 3)

    def forward(self, latents: Tensor) -> Tensor:
        x = self.levels(self.middle(self.conv_in(self.latents_in(latents))))
        return self.conv_out(self.norm_out(x))


class QwenAutoencoder(Autoencoder):
    def __init__(self, config: AutoencoderConfig, encodes: bool, context: Context) -> None:
        super().__init__(config.latents_mean, config.latents_std, config.downscale, context)
        self.encoder, self.decoder = Encoder(config) if encodes else None, Decoder(config)

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        assert self.encoder is not None
        return self.encoder(pixels.contiguous(memory_format=torch.channels_last))

    def decode_latents(self, latents: Tensor) -> Tensor:
        return self.decoder(latents.contiguous(memory_format=torch.channels_last))
