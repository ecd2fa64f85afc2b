"""Between noise, latent grids, rows of patches and pictures."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from math import isqrt, prod
from typing import ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from .context import Context
from .errors import SharedError
from .layers.convolutional import Decoder, Design, Encoder, Tiler
from .layers.embeddings import Grid
from .layers.tiling import tiled

PATCH = 2
SMALLEST_TILE = 48  # latent cells a side
TILE_OVERHEAD = 2  # the norms of a tile do not work in place
Size = tuple[int, int]  # width, height


def draw_noise(seed: int, channels: int, grid: Grid) -> Tensor:
    """As patches. On the CPU in float32, so that a seed means the same on every device and rank."""
    generator = torch.Generator().manual_seed(seed)
    shape = (channels, PATCH * grid[0], PATCH * grid[1])
    return to_patches(torch.randn(shape, generator=generator, dtype=torch.float32))


def to_patches(latents: Tensor) -> Tensor:
    """`[channels, height, width]` to `[patches, channels * PATCH²]`."""
    channels, height, width = latents.shape
    cells = latents.reshape(channels, height // PATCH, PATCH, width // PATCH, PATCH)
    return cells.permute(1, 3, 0, 2, 4).reshape(-1, channels * PATCH**2)


def from_patches(patches: Tensor, grid: Grid) -> Tensor:
    return patches.view(*grid, -1, PATCH, PATCH).permute(2, 0, 3, 1, 4).flatten(3, 4).flatten(1, 2)


def to_pixels(picture: Image.Image, context: Context) -> Tensor:
    """`[3, height, width]` in [-1, 1]."""
    levels = torch.from_numpy(np.array(picture)).to(context.device)
    return (levels.permute(2, 0, 1).float() / 255 * 2 - 1).to(context.dtype)


def require_finite(x: Tensor, what: str) -> None:
    if not x.isfinite().all():
        raise SharedError(
            f"the {what} hold NaN or infinity, so there is no picture; "
            "the weights may be damaged, or guidance_scale too high"
        )


@dataclass(frozen=True)
class AutoencoderConfig(ABC):
    latents_mean: tuple[float, ...]
    latents_std: tuple[float, ...]
    truncates_levels: ClassVar[bool] = False  # where the others round

    def __post_init__(self) -> None:
        if not len(self.latents_mean) == len(self.latents_std) == self.design.latent_channels:
            raise ValueError("latents_mean and latents_std must each have a value for every latent channel")

    @property
    @abstractmethod
    def design(self) -> Design: ...

    @property
    def patch_pixels(self) -> int:
        return PATCH * 2 ** (len(self.design.widths) - 1)

    def map_elements(self, pixels: int) -> tuple[int, int]:
        """Held at once for a picture: whole, and in the smallest tiles."""
        fine, coarse = self.design.live_channels
        tile = (SMALLEST_TILE * self.patch_pixels // PATCH) ** 2
        return fine * pixels, min(fine * pixels, TILE_OVERHEAD * fine * tile + coarse * pixels)


class Autoencoder(nn.Module):
    """Turns pictures into the denoiser's float32 patches, if it `encodes`, and those back into pictures."""

    def __init__(self, config: AutoencoderConfig, encodes: bool, context: Context) -> None:
        super().__init__()
        self.encoder, self.decoder = Encoder(config.design) if encodes else None, Decoder(config.design)
        self.design, self.truncates_levels = config.design, config.truncates_levels
        mean, std = config.latents_mean, config.latents_std
        self.channels, self.patch_pixels, self.context = len(mean), config.patch_pixels, context
        statistics = torch.tensor([mean, std], dtype=torch.float32, device=context.device)
        self.mean, self.std = statistics[..., None, None]

    def grid(self, size: Size) -> Grid:
        return size[1] // self.patch_pixels, size[0] // self.patch_pixels

    def _tiler(self, pixels: int, cell: int) -> Tiler | None:
        """None unless the whole picture would not fit."""
        room = self.context.budget.room_for_maps / self.context.dtype.itemsize
        fine, coarse = self.design.live_channels
        if fine * pixels <= room:
            return None
        side = (
            isqrt(max(int(room) - coarse * pixels, 0) // (TILE_OVERHEAD * fine)) * PATCH // self.patch_pixels
        )
        border = 2 * self.design.blocks + 3  # a level's convolutions; the finer levels' reach less in all
        return partial(tiled, cell=cell, side=max(side, SMALLEST_TILE), border=border)

    def encode(self, picture: Image.Image, size: Size, noise: torch.Generator | None = None) -> Tensor:
        """Of the picture scaled to `size`: the posterior's mean, or with `noise` a sample of it."""
        assert self.encoder is not None
        pixels = to_pixels(picture.resize(size, Image.Resampling.LANCZOS), self.context)
        with self.context.platform.varying_shapes():
            tiler = self._tiler(prod(size), cell=self.patch_pixels // PATCH)
            latents, log_variance = self.encoder(pixels[None], tiler)[0].float().chunk(2)
        if noise is not None:
            draw = torch.randn(latents.shape, generator=noise, dtype=torch.float32)
            latents = latents + (log_variance / 2).exp() * draw.to(latents.device)
        return to_patches((latents - self.mean) / self.std)

    def decode(self, patches: Tensor, grid: Grid) -> Image.Image:
        latents = from_patches(patches, grid) * self.std + self.mean
        with self.context.platform.varying_shapes():
            tiler = self._tiler(len(patches) * self.patch_pixels**2, cell=1)
            pixels = self.decoder(latents[None].to(self.context.dtype), tiler)[0]
        require_finite(pixels, "decoded pixels")
        levels = (pixels.float() / 2 + 0.5).clamp(0, 1) * 255
        levels = (levels if self.truncates_levels else levels.round()).to(torch.uint8)
        return Image.fromarray(levels.permute(1, 2, 0).contiguous().cpu().numpy())
