"""`Workspace`: the device memory that one request needs beside the weights."""

from typing import NamedTuple


class Workspace(NamedTuple):
    """Upper estimates. A family gives them in elements, and `Budget` takes them in bytes."""

    step: int = 0  # the activations of one pass of the denoiser
    persistent: int = 0  # what lives from step to step: latents, modulations, KV caches, a LoRA
    feature_maps: int = 0  # the VAE's activations, for the whole image at once
    tiled_feature_maps: int = 0  # the same, in the smallest tiles
    deferrable: int = 0  # the part of `total` that GLM-Image needs only after sampling its tokens

    @property
    def held(self) -> int:
        """What stays allocated throughout: the persistent tensors, and a CUDA graph's pool of activations."""
        return self.step + self.persistent

    @property
    def transient(self) -> int:
        """What an eager step and the VAE need in turn. The first step of each shape runs eagerly."""
        return max(self.step, self.feature_maps)

    @property
    def total(self) -> int:
        """What the request needs to run at full speed. A step counts twice: in its graph, and run eagerly."""
        return self.held + self.transient

    @property
    def for_prior(self) -> "Workspace":
        """What GLM-Image needs while it samples its tokens."""
        return Workspace(persistent=self.total - self.deferrable)

    @property
    def eager_total(self) -> int:
        """As `total`, if no graph of a step is captured."""
        return self.persistent + self.transient

    @property
    def minimum(self) -> int:
        """What the request needs to run at all: with no graph, and the VAE in its smallest tiles."""
        return self.persistent + max(self.step, self.tiled_feature_maps)
