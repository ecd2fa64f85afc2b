"""The convolutional encoder and decoder. A `VAEArchitecture` makes them any one family's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from .layers import Conv, Downsample, Upsample, to_conv_format
from .shortcuts import ShortcutBlock, ShortcutDownBlock, ShortcutUpBlock

Tiler = Callable[[Sequence[nn.Module], Tensor], Tensor]  # runs layers over a feature map, a tile at a time


class PeakElementsPerPixel(NamedTuple):
    """Upper estimates of the activations held at once, for each pixel of the image."""

    tileable: int  # by the layers above the latents' resolution
    untileable: int  # by the image itself, and the layers around attention


@dataclass(frozen=True)
class VAEArchitecture:
    block_out_channels: tuple[int, ...]  # from the image's resolution down to the latents'
    layers_per_block: int  # resnets in a block of the encoder; the decoder has one more
    latent_channels: int
    norm: Callable[[int], nn.Module]  # includes SiLU, and may work in place if called with `overwrite`
    conv: type[Conv] = Conv
    attention: Callable[[int], nn.Module] = nn.Identity
    upsample_halves_channels: bool = False
    use_quant_conv: bool = False  # a 1x1 convolution on either side of the latents
    decoder_block_out_channels: tuple[int, ...] = ()  # if they are not the encoder's
    # If blocks have Wan 2.2's shortcuts: the frames that each downsampler would fold into one.
    shortcut_frames: tuple[int, ...] = ()

    @property
    def downscale(self) -> int:
        return 2 ** (len(self.block_out_channels) - 1)

    @property
    def decoder_channels(self) -> tuple[int, ...]:
        return self.decoder_block_out_channels or self.block_out_channels

    def upsampled_channels(self, channels: int) -> int:
        return channels // 2 if self.upsample_halves_channels else channels

    @property
    def peak_elements_per_pixel(self) -> PeakElementsPerPixel:
        # The peak is at full resolution: the last upsampler's output, and four maps of the last block.
        channels = max(self.block_out_channels, self.decoder_channels)
        last_block = channels[0]
        upsampled = self.upsampled_channels(channels[:2][-1])
        tileable = (upsampled + 4 * last_block) * 5 // 4  # with a quarter more for what the allocator wastes
        image_copies = 24
        mid_block = 10 * channels[-1] // self.downscale**2
        return PeakElementsPerPixel(tileable, untileable=image_copies + mid_block)


class ResnetBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, architecture: VAEArchitecture) -> None:
        super().__init__()
        self.norm1 = architecture.norm(in_channels)
        self.conv1 = architecture.conv(in_channels, out_channels, kernel_size=3)
        self.norm2 = architecture.norm(out_channels)
        self.conv2 = architecture.conv(out_channels, out_channels, kernel_size=3)
        self.conv_shortcut: nn.Module = nn.Identity()
        if in_channels != out_channels:
            self.conv_shortcut = architecture.conv(in_channels, out_channels, kernel_size=1)

    def forward(self, x: Tensor) -> Tensor:
        shortcut = self.conv_shortcut(x)
        x = self.conv1(self.norm1(x, overwrite=shortcut is not x))
        return self.conv2(self.norm2(x, overwrite=True), residual=shortcut)


def _resnets(in_channels: int, out_channels: int, count: int, architecture: VAEArchitecture) -> nn.Sequential:
    resnets = nn.Sequential(ResnetBlock(in_channels, out_channels, architecture))
    for _ in range(count - 1):
        resnets.append(ResnetBlock(out_channels, out_channels, architecture))
    return resnets


def _mid_block(channels: int, architecture: VAEArchitecture) -> nn.Sequential:
    return nn.Sequential(
        ResnetBlock(channels, channels, architecture),
        architecture.attention(channels),
        ResnetBlock(channels, channels, architecture),
    )


def _quant_conv(channels: int, architecture: VAEArchitecture) -> nn.Module:
    return (
        architecture.conv(channels, channels, kernel_size=1) if architecture.use_quant_conv else nn.Identity()
    )


def _flatten(blocks: nn.ModuleList) -> list[nn.Module]:
    """Layers run from one flat list, because a nested `forward` would keep its input's memory alive."""
    layers: list[nn.Module] = []
    for block in blocks:
        layers += [block] if isinstance(block, ShortcutBlock) else block.children()
    return layers


class Encoder(nn.Module):
    def __init__(self, architecture: VAEArchitecture, image_channels: int = 3) -> None:
        super().__init__()
        block_out_channels = architecture.block_out_channels
        channels = block_out_channels[0]
        self.conv_in = architecture.conv(image_channels, channels, kernel_size=3)
        self.down_blocks = nn.ModuleList()
        for depth, out_channels in enumerate(block_out_channels):
            block = _resnets(channels, out_channels, architecture.layers_per_block, architecture)
            if depth < len(block_out_channels) - 1:
                block.append(Downsample(out_channels, out_channels, kernel_size=3))
            if architecture.shortcut_frames:
                frames = (*architecture.shortcut_frames, 1)[depth]
                self.down_blocks.append(ShortcutDownBlock(block, frames))
            else:
                self.down_blocks.append(block)
            channels = out_channels
        self.mid_block = _mid_block(channels, architecture)
        self.norm_out = architecture.norm(channels)
        self.conv_out = architecture.conv(channels, 2 * architecture.latent_channels, kernel_size=3)
        self.quant_conv = _quant_conv(2 * architecture.latent_channels, architecture)

    def forward(self, pixel_values: Tensor, tiler: Tiler | None = None) -> Tensor:
        """Return the posterior's mean and log variance, as the two halves of the channels."""
        high_resolution = [self.conv_in, *_flatten(self.down_blocks[:-1])]
        low_resolution = [*_flatten(self.down_blocks[-1:]), *self.mid_block]
        if tiler is None:
            x = to_conv_format(pixel_values)
            for layer in high_resolution:
                x = layer(x)
        else:
            x = tiler(high_resolution, pixel_values)
        for layer in low_resolution:
            x = layer(x)
        return self.quant_conv(self.conv_out(self.norm_out(x, overwrite=True)))


def _first_tiled_layer(layers: Sequence[nn.Module]) -> int:
    for index, layer in enumerate(layers):
        if isinstance(layer, Upsample):
            return index
        if isinstance(layer, ShortcutUpBlock):
            return index + 1
    return len(layers)


class Decoder(nn.Module):
    def __init__(self, architecture: VAEArchitecture, image_channels: int = 3) -> None:
        super().__init__()
        block_out_channels = architecture.decoder_channels
        channels = block_out_channels[-1]
        self.post_quant_conv = _quant_conv(architecture.latent_channels, architecture)
        self.conv_in = architecture.conv(architecture.latent_channels, channels, kernel_size=3)
        self.mid_block = _mid_block(channels, architecture)
        self.up_blocks = nn.ModuleList()
        for depth in reversed(range(len(block_out_channels))):
            out_channels = block_out_channels[depth]
            block = _resnets(channels, out_channels, architecture.layers_per_block + 1, architecture)
            if depth > 0:
                channels = architecture.upsampled_channels(out_channels)
                block.append(Upsample(out_channels, channels, kernel_size=3))
            if depth > 0 and architecture.shortcut_frames:
                self.up_blocks.append(ShortcutUpBlock(block, architecture.shortcut_frames[depth - 1]))
            else:
                self.up_blocks.append(block)
        self.norm_out = architecture.norm(block_out_channels[0])
        self.conv_out = architecture.conv(block_out_channels[0], image_channels, kernel_size=3)
        # Tiles start at the first upsampler. A shortcut cannot be cut there, so its whole block runs first.
        self.tiled_input_scale = 2 if architecture.shortcut_frames else 1

    def forward(self, latents: Tensor, tiler: Tiler | None = None) -> Tensor:
        layers = [*self.mid_block, *_flatten(self.up_blocks)]
        first_tiled = _first_tiled_layer(layers)
        low_resolution = layers[:first_tiled]
        high_resolution = layers[first_tiled:]

        x = self.conv_in(self.post_quant_conv(to_conv_format(latents)))
        for layer in low_resolution:
            x = layer(x)
        if tiler is not None:
            return tiler([*high_resolution, self.norm_out, self.conv_out], x)
        for layer in high_resolution:
            x = layer(x)
        return self.conv_out(self.norm_out(x, overwrite=True))
