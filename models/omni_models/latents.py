"""Between noise, latent grids, rows of patches and pictures."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from .context import Context
from .errors import NonFiniteError
from .layers.convolutional import Decoder, Design, Encoder
from .layers.embeddings import Grid

PATCH = 2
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
        raise NonFiniteError(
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


class Autoencoder(nn.Module):
    """Turns pictures into the denoiser's float32 patches, if it `encodes`, and those back into pictures."""

    def __init__(self, config: AutoencoderConfig, encodes: bool, context: Context) -> None:
        super().__init__()
        self.encoder, self.decoder = Encoder(config.design) if encodes else None, Decoder(config.design)
        self.truncates_levels = config.truncates_levels
        mean, std = config.latents_mean, config.latents_std
        self.channels, self.patch_pixels, self.context = len(mean), config.patch_pixels, context
        statistics = torch.tensor([mean, std], dtype=torch.float32, device=context.device)
        self.mean, self.std = statistics[..., None, None]

    def grid(self, size: Size) -> Grid:
        return size[1] // self.patch_pixels, size[0] // self.patch_pixels

    def encode(self, picture: Image.Image, size: Size, noise: torch.Generator | None = None) -> Tensor:
        """Of the picture scaled to `size`: the posterior's mean, or with `noise` a sample of it."""
        assert self.encoder is not None
        pixels = to_pixels(picture.resize(size, Image.Resampling.LANCZOS), self.context)
        with self.context.platform.varying_shapes():
            latents, log_variance = self.encoder(pixels[None])[0].float().chunk(2)
        if noise is not None:
            draw = torch.randn(latents.shape, generator=noise, dtype=torch.float32)
            latents = latents + (log_variance / 2).exp() * draw.to(latents.device)
        return to_patches((latents - self.mean) / self.std)

    def decode(self, patches: Tensor, grid: Grid) -> Image.Image:
        latents = from_patches(patches, grid) * self.std + self.mean
        with self.context.platform.varying_shapes():
            pixels = self.decoder(latents[None].to(self.context.dtype))[0]
        require_finite(pixels, "decoded pixels")
        levels = (pixels.float() / 2 + 0.5).clamp(0, 1) * 255
        levels = (levels if self.truncates_levels else levels.round()).to(torch.uint8)
        return Image.fromarray(levels.permute(1, 2, 0).contiguous().cpu().numpy())
