"""The layers of a VAE. A feature map is `[1, channels, height, width]`, channels-last if that is faster."""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omni_kernels import bias_add, group_norm
from omni_models.checkpoint.component import ShardedModule, WeightShard
from omni_platforms import platform_of

NORM_EPS = 1e-6


def to_conv_format(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=platform_of(x.device).conv_memory_format)


def to_pixel_rows(x: Tensor) -> Tensor:
    """`[pixels, channels]`, which for a channels-last feature map is only a view."""
    return x[0].permute(1, 2, 0).flatten(0, 1)


def from_pixel_rows(rows: Tensor, like: Tensor) -> Tensor:
    height, width = like.shape[2:]
    return rows.reshape(1, height, width, -1).permute(0, 3, 1, 2)


def add_maps(x: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor) -> Tensor:
    """Return `out`, filled with `x + bias + residual`."""

    def channels_last(feature_map: Tensor) -> Tensor:
        return feature_map[0].permute(1, 2, 0)

    residual = None if residual is None else channels_last(residual)
    bias_add(channels_last(x), bias, residual, channels_last(out))
    return out


class ConvBase(nn.Module):
    """A convolution's weights. Each subclass has its own way to apply them."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__()
        shape = (out_channels, in_channels, kernel_size, kernel_size)
        self.weight = nn.Parameter(torch.empty(shape, memory_format=torch.channels_last))
        self.bias = nn.Parameter(torch.empty(out_channels))


class Conv(ConvBase):
    """A convolution that keeps the height and width."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = F.conv2d(x, self.weight, padding=self.weight.shape[-1] // 2)
        return add_maps(out, self.bias, residual, out)


class QKVConv(Conv, ShardedModule):
    """The convolutions for queries, keys and values, which are stored apart, fused into one."""

    def weight_shards(self) -> dict[str, list[WeightShard]]:
        out_channels = len(self.weight) // 3
        targets = [slice(index * out_channels, (index + 1) * out_channels) for index in range(3)]
        return {
            name: [WeightShard((out_channels, *parameter.shape[1:]), target=(target,)) for target in targets]
            for name, parameter in self.named_parameters()
        }


class Downsample(ConvBase):
    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(F.pad(x, (0, 1, 0, 1)), self.weight, self.bias, stride=2)


class Upsample(ConvBase):
    """Equal to repeating each pixel 2x2 and then convolving, but it never builds the repeated map.

    Each pixel of a 2x2 cell sees only 2x2 input pixels. So each of the four gets a 2x2 kernel, whose taps
    are sums of the 3x3 kernel's. A transposed convolution would do the same, but is not deterministic.
    """

    def forward(self, x: Tensor) -> Tensor:
        summed_taps = F.avg_pool2d(self.weight, 2, stride=1, padding=1, divisor_override=1)
        height, width = x.shape[2:]
        out = x.new_empty(1, 2 * height, 2 * width, len(summed_taps)).permute(0, 3, 1, 2)
        for row, column in product((0, 1), repeat=2):
            convolved = F.conv2d(x, summed_taps[..., row::2, column::2], padding=1)
            cropped = convolved[..., row : row + height, column : column + width]
            add_maps(cropped, self.bias, residual=None, out=out[..., row::2, column::2])
            del convolved, cropped  # so that the next convolution can reuse their memory
        return out


class GroupNorm(nn.Module):
    def __init__(self, num_channels: int, num_groups: int = 32, silu: bool = True) -> None:
        super().__init__()
        self.num_groups = num_groups
        self.silu = silu
        self.weight = nn.Parameter(torch.empty(num_channels))
        self.bias = nn.Parameter(torch.empty(num_channels))
        # While tiles run: the mean and variance of each channel's group, over the whole feature map.
        self.fixed_statistics: tuple[Tensor, Tensor] | None = None

    def fix_statistics(self, channel_means: Tensor, channel_variances: Tensor) -> None:
        """From now on, normalise as for a feature map whose channels have these means and variances."""
        variance_of_means, mean = torch.var_mean(channel_means.view(self.num_groups, -1), dim=1, correction=0)
        variance = channel_variances.view(self.num_groups, -1).mean(dim=1) + variance_of_means
        group_size = len(channel_means) // self.num_groups
        self.fixed_statistics = mean.repeat_interleave(group_size), variance.repeat_interleave(group_size)

    def forward(self, x: Tensor, overwrite: bool = False) -> Tensor:
        if self.fixed_statistics is not None:
            mean, variance = self.fixed_statistics
            x = F.batch_norm(x, mean, variance, self.weight.float(), self.bias.float(), eps=NORM_EPS)
            return F.silu(x, inplace=True) if self.silu else x
        normed = group_norm(
            to_pixel_rows(x),
            self.weight,
            self.bias,
            groups=self.num_groups,
            eps=NORM_EPS,
            silu=self.silu,
            overwrite=overwrite,
        )
        return from_pixel_rows(normed, like=x)


class PixelAttention(nn.Module):
    """Attention among all the pixels, with one head as wide as the channels."""

    def __init__(self, norm: nn.Module, to_qkv: Conv) -> None:
        super().__init__()
        channels = to_qkv.weight.shape[1]
        self.norm = norm
        self.to_qkv = to_qkv
        self.proj = Conv(channels, channels, kernel_size=1)

    def forward(self, x: Tensor) -> Tensor:
        qkv = to_pixel_rows(self.to_qkv(self.norm(x)))
        q, k, v = qkv[None, None].chunk(3, dim=-1)
        attended = F.scaled_dot_product_attention(q, k, v)[0, 0]
        return self.proj(from_pixel_rows(attended, like=x), residual=x)
