"""From noise to pictures by Euler steps, inside the request's mask if it has one."""

from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial
from typing import TypeVar

import torch
from PIL.Image import Image
from torch import Tensor

from .latents import Autoencoder, draw_noise, require_finite
from .masking import feather, paste_inside, touched_cells
from .request import Request, Step

Modulation = TypeVar("Modulation")


class Canvas:
    """One request's pictures: `denoise` each in turn, then `finish`."""

    def __init__(self, request: Request, autoencoder: Autoencoder) -> None:
        self._request, self._autoencoder = request, autoencoder
        self._finished: list[Tensor] = []
        size = request.width, request.height
        self.grid = autoencoder.grid(size)
        if request.mask_image is not None:
            self._source = autoencoder.encode(request.image[0], size)
            self._free = touched_cells(request.mask_image, *self.grid).to(self._source.device)[:, None]
            self._weights = feather(request.mask_image)

    def denoise(
        self,
        sigmas: Sequence[float],
        modulations: Iterable[Modulation],
        velocity_of: Callable[[Tensor, Modulation], Tensor],
        noise: Tensor | None = None,
    ) -> Generator[Step, None, None]:
        picture, steps = len(self._finished), len(sigmas) - 1
        if noise is None:
            noise = draw_noise(self._request.seed + picture, self._autoencoder.channels, self.grid)
        latents = noise = noise.to(self._autoencoder.context.device)
        for step, modulation in enumerate(modulations, 1):
            velocity = velocity_of(latents, modulation)
            if self._request.mask_image is not None:
                # The kept patches head straight for the source, so the rest is drawn to fit them.
                velocity = torch.where(self._free, velocity, noise - self._source)
            latents = latents + (sigmas[step] - sigmas[step - 1]) * velocity
            preview = partial(self._decode, latents - sigmas[step] * velocity)
            yield Step(
                "denoise", picture * steps + step, self._request.num_images_per_prompt * steps, preview
            )
        require_finite(latents, "latents")  # now, and not after the other pictures
        self._finished.append(latents)

    def finish(self) -> Generator[Step, None, list[Image]]:
        images = []
        for latents in self._finished:
            images.append(self._decode(latents))
            yield Step("decode", len(images), len(self._finished))
        return images

    def _decode(self, latents: Tensor) -> Image:
        picture = self._autoencoder.decode(latents, self.grid)
        if self._request.mask_image is None:
            return picture
        return paste_inside(self._request.image[0], picture, self._weights)
