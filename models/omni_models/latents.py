"""Between noise, latent grids, rows of patches and pictures."""

import torch
from PIL import Image
from torch import Tensor

from .errors import NonFiniteError


def draw_noise(seed: int, channels: int, height: int, width: int) -> Tensor:
    """On the CPU in float32, so that a seed means the same on every device and rank."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(channels, height, width, generator=generator, dtype=torch.float32)


def to_patches(grid: Tensor, patch: int) -> Tensor:
    """`[channels, height, width]` to `[patches, channels * patch²]`."""
    channels, height, width = grid.shape
    cells = grid.view(channels, height // patch, patch, width // patch, patch)
    return cells.permute(1, 3, 0, 2, 4).reshape(-1, channels * patch**2)


def from_patches(patches: Tensor, rows: int, patch: int) -> Tensor:
    cells = patches.view(rows, len(patches) // rows, -1, patch, patch)
    return cells.permute(2, 0, 3, 1, 4).flatten(3, 4).flatten(1, 2)


def require_finite(x: Tensor, what: str) -> None:
    if not x.isfinite().all():
        raise NonFiniteError(
            f"the {what} hold NaN or infinity, so there is no picture; "
            "the weights may be damaged, or guidance_scale too high"
        )


def to_picture(pixels: Tensor) -> Image.Image:
    """`[3, height, width]`, nominally in [-1, 1]."""
    require_finite(pixels, "decoded pixels")
    levels = ((pixels.float() / 2 + 0.5).clamp(0, 1) * 255).round().to(torch.uint8)
    return Image.fromarray(levels.permute(1, 2, 0).contiguous().cpu().numpy())
