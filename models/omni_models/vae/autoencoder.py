"""The one VAE, of which each family's is a case: between images and patches, in tiles if memory is short."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from math import isqrt, prod
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from omni_models.errors import AllRanksError
from omni_models.layers.embeddings import Grid
from omni_models.runtime.context import RuntimeContext

from .convolutional import Decoder, Encoder, Tiler, VAEArchitecture
from .latent_format import LatentFormat, Size
from .tiling import run_tiled

MIN_TILE_SIDE = 384  # in pixels
TILE_OVERHEAD = 2  # a tile's norms do not work in place, and its statistics are taken from a float32 copy


class FeatureMapElements(NamedTuple):
    """Upper estimates of the activations that the VAE holds at once."""

    whole: int
    tiled: int  # in the smallest tiles


@dataclass(frozen=True)
class VAEConfig(ABC):
    latents_mean: tuple[float, ...]
    latents_std: tuple[float, ...]
    truncates_pixels: ClassVar[bool] = False  # to 8 bits, where most references round

    def __post_init__(self) -> None:
        if not len(self.latents_mean) == len(self.latents_std) == self.architecture.latent_channels:
            raise ValueError("latents_mean and latents_std must each have a value for every latent channel")

    @property
    @abstractmethod
    def architecture(self) -> VAEArchitecture: ...

    @property
    def latent_format(self) -> LatentFormat:
        return LatentFormat(self.latents_mean, self.latents_std, self.architecture.downscale)

    def feature_map_elements(self, num_pixels: int) -> FeatureMapElements:
        tileable, untileable = self.architecture.peak_elements_per_pixel
        whole = tileable * num_pixels
        in_tiles = TILE_OVERHEAD * tileable * MIN_TILE_SIDE**2 + untileable * num_pixels
        return FeatureMapElements(whole, min(whole, in_tiles))


def to_pixel_values(image: Image.Image, context: RuntimeContext) -> Tensor:
    """`[channels, height, width]` in [-1, 1]."""
    pixels = context.to_device(torch.from_numpy(np.array(image)))
    return (pixels.permute(2, 0, 1).float() / 255 * 2 - 1).to(context.dtype)


def require_finite(x: Tensor, what: str) -> None:
    if not x.isfinite().all():
        raise AllRanksError(
            f"the {what} hold NaN or infinity, so there is no picture; "
            "the weights or an adapter may be damaged"
        )


class VAE(nn.Module):
    """Its patches are normalised, and in float32."""

    def __init__(self, config: VAEConfig, context: RuntimeContext, with_encoder: bool = True) -> None:
        super().__init__()
        self.config = config
        self.context = context
        self.latent_format = config.latent_format
        image_channels = Image.getmodebands(self.latent_format.image_mode)
        self.encoder = Encoder(config.architecture, image_channels) if with_encoder else None
        self.decoder = Decoder(config.architecture, image_channels)

        def per_channel(values: tuple[float, ...]) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=context.device)[:, None, None]

        self.mean = per_channel(self.latent_format.mean)
        self.std = per_channel(self.latent_format.std)

    def encode(self, image: Image.Image, size: Size, generator: torch.Generator | None = None) -> Tensor:
        """Encode the image resized to `size`: the posterior's mean, or with a `generator` a sample of it."""
        assert self.encoder is not None
        pixel_values = to_pixel_values(image.resize(size, Image.Resampling.LANCZOS), self.context)
        with self.context.platform.varying_shapes():
            tiler = self._tiler(prod(size), input_scale=self.latent_format.downscale)
            latents, log_variance = self.encoder(pixel_values[None], tiler)[0].float().chunk(2)
        if generator is not None:
            noise = torch.randn(latents.shape, generator=generator, dtype=torch.float32)
            latents = latents + (log_variance / 2).exp() * self.context.to_device(noise)
        return self.latent_format.patchify((latents - self.mean) / self.std)

    def decode(self, patches: Tensor, grid: Grid) -> Image.Image:
        latents = self.latent_format.unpatchify(patches, grid) * self.std + self.mean
        num_pixels = len(patches) * self.latent_format.patch_pixels**2
        with self.context.platform.varying_shapes():
            tiler = self._tiler(num_pixels, input_scale=self.decoder.tiled_input_scale)
            pixel_values = self.decoder(latents[None].to(self.context.dtype), tiler)[0]
        pixels = (pixel_values.float() / 2 + 0.5).clamp(0, 1) * 255
        if not self.config.truncates_pixels:
            pixels = pixels.round()
        pixels = pixels.to(torch.uint8).permute(1, 2, 0).contiguous()
        # Unlike `np.zeros`, this touches every page, so their faults come while the device is still busy.
        host_pixels = np.full(pixels.shape, 0, np.uint8)

        # These checks wait for the device, so they come after all the host's other work.
        require_finite(patches, "latents")
        require_finite(pixel_values, "decoded pixels")
        torch.from_numpy(host_pixels).copy_(pixels)
        return Image.fromarray(host_pixels)

    def _tiler(self, num_pixels: int, input_scale: int) -> Tiler | None:
        """Choose the largest tiles that fit the budget, or None if the whole image does.

        One latent covers `input_scale` pixels of the network's input along a side.
        """
        available = self.context.budget.feature_map_bytes / self.context.dtype.itemsize
        tileable, untileable = self.config.architecture.peak_elements_per_pixel
        if tileable * num_pixels <= available:
            return None
        for_tile = max(int(available) - untileable * num_pixels, 0)
        tile_pixels = for_tile // (TILE_OVERHEAD * tileable)
        tile_side = max(isqrt(tile_pixels), MIN_TILE_SIDE) // self.latent_format.downscale
        return partial(run_tiled, scale=input_scale, max_side=tile_side)
