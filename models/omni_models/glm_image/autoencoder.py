"""GLM-Image's autoencoder, borrowed from diffusers."""

from dataclasses import dataclass
from typing import Any

from diffusers import AutoencoderKL
from torch import Tensor

from ..context import Context
from ..latents import Autoencoder


@dataclass(frozen=True)
class AutoencoderConfig:
    """The part that we read; diffusers gets all of it."""

    latents_mean: tuple[float, ...]
    latents_std: tuple[float, ...]
    block_out_channels: tuple[int, ...]

    @property
    def downscale(self) -> int:
        return 2 ** (len(self.block_out_channels) - 1)


class GlmAutoencoder(Autoencoder):
    def __init__(self, config: AutoencoderConfig, stored: dict[str, Any], context: Context) -> None:
        super().__init__(config.latents_mean, config.latents_std, config.downscale, context)
        self.networks = AutoencoderKL.from_config(stored).eval()

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        return self.networks.encode(pixels.contiguous()).latent_dist.mode()

    def decode_latents(self, latents: Tensor) -> Tensor:
        return self.networks.decode(latents.contiguous()).sample
