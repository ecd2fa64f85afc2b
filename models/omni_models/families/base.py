"""What a model family gives the engine, which never asks which family it holds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, ClassVar, Protocol

import torch

from omni_models.checkpoint.base import Checkpoint
from omni_models.checkpoint.component import Component, open_checked
from omni_models.diffusion.guidance import GuidanceArgs, guided_steps
from omni_models.diffusion.scheduler import Schedule
from omni_models.errors import RequestError
from omni_models.memory.budget import available_bytes
from omni_models.memory.offload_group import OffloadGroup
from omni_models.memory.workspace import Workspace
from omni_models.quantization.registry import MODES
from omni_models.quantization.unquantized import UnquantizedMethod
from omni_models.request.alpha import with_images_in
from omni_models.request.batching import images_per_step
from omni_models.request.options import Request
from omni_models.request.outputs import Output, Step
from omni_models.request.resolution import MAX_SIDE, notes_on_grids, scale_to_area
from omni_models.request.resolving import acting_defaults, resolve_request
from omni_models.runtime.budgeted_loader import load_within_budget
from omni_models.runtime.context import RuntimeContext
from omni_models.runtime.footprint import Footprint, predict_footprint
from omni_models.runtime.loader import choose_formats, linear_layers, weight_bytes
from omni_models.runtime.parallel import ParallelConfig, ProcessGroups
from omni_models.vae.latent_format import Size
from omni_platforms.collectives import ProcessGroup

from .card import ModelCard

# A step holds up to this many latents beside the finished ones: the noise, the velocities and their sums.
MAX_LATENTS_PER_STEP = 16
DEFAULT_SIDE = 1024
MAX_KEPT_AREAS = 2  # An input image of up to this many default areas gives the result its own size.
MAX_SUGGESTED_RANKS = 8


class Pipeline(Protocol):
    def offload_groups(self) -> list[OffloadGroup]:
        """Return the layers that may leave the device. The first group is the last to leave."""

    def run(self, request: Request) -> Generator[Step, None, Output]: ...


def _offload_groups(pipeline: Pipeline, context: RuntimeContext) -> list[OffloadGroup]:
    """A device that shares the host's memory gains nothing by offloading."""
    return pipeline.offload_groups() if context.platform.has_own_memory else []


def _without_peers(parallel: ParallelConfig) -> ProcessGroups:
    """The first rank's groups, good for sharding weights but not for communicating."""
    return ProcessGroups.connect(parallel, lambda partition: ProcessGroup(size=len(partition[0])))


def _notes_on_resolution(request: Request) -> list[str]:
    if request.resolution is None:
        return []
    shaping_image = request.image[-1] if request.mask_image is None else request.image[0]
    input_size = scale_to_area(shaping_image.size, request.resolution**2)
    return notes_on_grids(input_size, (request.width, request.height))


class ModelFamily(ABC):
    """A checkpoint whose configs have been read, which is enough to judge a request before weights load.

    It implements `RequestRules`, where the members that resolve a request are described.
    """

    outputs: ClassVar[tuple[str, ...]] = ("image",)
    features: frozenset[str] = frozenset()
    extra_args_classes: ClassVar[Mapping[str, type]] = {"image": GuidanceArgs}
    no_sampling_reason: ClassVar[str] = "no tokens are drawn"
    counts_final_sigma: ClassVar[bool] = False
    replaceable_components: ClassVar[frozenset[str]] = frozenset()  # those that a single file may stand for
    image_mode: ClassVar[str] = "RGB"  # of its input images and its results; "RGBA" keeps transparency
    input_image_counts: range
    side_multiple: int
    max_side = MAX_SIDE
    head_dim: int

    def __init__(self, checkpoint: Checkpoint, steps: int, guidance_scale: float) -> None:
        """`steps` and `guidance_scale` are those that the model's authors recommend."""
        self.checkpoint = checkpoint
        self.card = checkpoint.config("card.json", ModelCard) if checkpoint.has("card.json") else ModelCard()
        self.defaults: dict[str, Any] = {
            "height": DEFAULT_SIDE,
            "width": DEFAULT_SIDE,
            "num_inference_steps": steps,
            "guidance_scale": guidance_scale,
            **self.card.defaults,
        }

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @property
    def supports_lora(self) -> bool:
        return "lora" in self.features

    @abstractmethod
    def supports_parallel(self, parallel: ParallelConfig) -> bool: ...

    @abstractmethod
    def schedule(self, request: Request) -> Schedule:
        """Return the schedule that the family's denoiser will follow."""

    @abstractmethod
    def validate_request(self, request: Request) -> Request:
        """Apply the rules that only this family has. Return the final request, or raise RequestError."""

    @abstractmethod
    def build(self, context: RuntimeContext) -> tuple[Pipeline, list[Component]]:
        """Return one rank's pipeline on the meta device, and the parts of it that the checkpoint fills."""

    @abstractmethod
    def workspace_elements(self, request: Request) -> Workspace:
        """Estimate a request's memory on a single rank, in elements of the engine's dtype."""

    def default_edit_size(self, image_sizes: Sequence[Size]) -> Size:
        """The last image's own size. A far larger one than the model draws is scaled to the default area."""
        width, height = image_sizes[-1]
        default_pixels = self.defaults["width"] * self.defaults["height"]
        num_pixels = width * height if width * height <= MAX_KEPT_AREAS * default_pixels else default_pixels
        return scale_to_area((width, height), num_pixels, self.side_multiple)

    def token_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    def default_extra_args(self, request: Request) -> Mapping[str, Any]:
        return {}

    def max_sampled_tokens(self, request: Request) -> int:
        """Return how many tokens may be sampled for each image or answer."""
        return request.max_tokens or 0

    def notes_on(self, request: Request) -> list[str]:
        """Return warnings for the user about a request that is valid."""
        return []

    def load(
        self,
        context: RuntimeContext,
        free_bytes: int | None = None,
        check_peers: Callable[[], None] = lambda: None,
    ) -> Pipeline:
        """Build and load this rank's pipeline, within `free_bytes` of the device (by default, all).

        `check_peers` raises if another rank has failed. It is called before the first collective.
        """
        if free_bytes is None:
            free_bytes = available_bytes(context.platform, limit=None)
        pipeline, components = self.build(context)
        choose_formats(self.checkpoint, components, context)
        load_within_budget(
            self.checkpoint,
            components,
            context,
            groups=_offload_groups(pipeline, context),
            default_workspace=self._default_workspace(context.dtype),
            free_bytes=free_bytes,
            check_peers=check_peers,
        )
        return pipeline

    def weight_bytes_per_rank(
        self, parallel: ParallelConfig, dtype: torch.dtype, quantization: str | None = None
    ) -> int:
        """Return the size of the first rank's weights, without loading them or starting other ranks."""
        groups = _without_peers(parallel)
        context = replace(RuntimeContext.for_cpu(), groups=groups, dtype=dtype, quantization=quantization)
        _, components = self.build(context)
        choose_formats(self.checkpoint, components, context)
        return weight_bytes(components)

    @cached_property
    def effective_quantizations(self) -> list[str]:
        """The modes that would change some layer. A user's file may have quantized all layers already."""
        if "transformer" not in self.checkpoint.overrides:
            return list(MODES)
        context = RuntimeContext.for_cpu()
        _, components = self.build(context)
        choose_formats(self.checkpoint, components, context)
        layers = linear_layers(components)
        unquantized_roles = {layer.role for layer in layers if type(layer.method) is UnquantizedMethod}
        return [name for name, mode in MODES.items() if unquantized_roles.intersection(mode.roles)]

    def footprint(self, context: RuntimeContext, parallel: ParallelConfig, free_bytes: int) -> Footprint:
        """Predict the first rank's memory for a default request, without loading or downloading weights."""
        context = replace(context, groups=_without_peers(parallel))
        pipeline, components = self.build(context)
        choose_formats(self.checkpoint, components, context)
        workspace = self._default_workspace(context.dtype)
        groups = _offload_groups(pipeline, context)
        return predict_footprint(
            self.checkpoint, components, groups, workspace, free_bytes, context.budget.max_pinned_bytes
        )

    def download_bytes(self) -> int:
        """The size of the weight files that loading would have to download."""
        _, components = self.build(RuntimeContext.for_cpu())
        return sum(self.checkpoint.download_bytes(component.name) for component in components)

    def _default_workspace(self, dtype: torch.dtype) -> Workspace:
        defaults = acting_defaults(self, self.defaults, options={})
        return self.workspace(Request("", seed=0, **defaults), dtype)

    def workspace(self, request: Request, dtype: torch.dtype) -> Workspace:
        """Estimate the bytes that a request needs beside the weights."""
        workspace = Workspace._make(count * dtype.itemsize for count in self.workspace_elements(request))
        latent_bytes = request.width * request.height  # Float32 latents take a byte for each pixel.
        num_latents = request.num_images_per_prompt + images_per_step(request) * MAX_LATENTS_PER_STEP
        return workspace._replace(persistent=workspace.persistent + num_latents * latent_bytes)

    def check_weights(self) -> None:
        """Download the weights if need be, and check their names and shapes without reading them."""
        _, components = self.build(RuntimeContext.for_cpu())
        for component in components:
            open_checked(self.checkpoint, component)
        self.checkpoint.mark_complete()

    def parallel_configs(self, max_ranks: int) -> list[ParallelConfig]:
        """Return the configs that the model supports on up to `max_ranks`, those with fewest ranks first."""
        supported = []
        for sizes in product(range(1, max_ranks + 1), repeat=len(ParallelConfig._fields)):
            parallel = ParallelConfig(*sizes)
            if parallel.world_size <= max_ranks and self.supports_parallel(parallel):
                supported.append(parallel)
        return sorted(supported, key=lambda parallel: parallel.world_size)

    def check_parallel(self, parallel: ParallelConfig) -> None:
        if self.supports_parallel(parallel):
            return

        def sizes_of(config: ParallelConfig) -> str:
            return str((config.tp, config.ulysses, config.cfg))

        configs = [config for config in self.parallel_configs(MAX_SUGGESTED_RANKS) if config.ring == 1]
        raise RequestError(
            f"{self.name} cannot be split as (tensor_parallel_size, ulysses_degree, cfg_parallel_size) = "
            f"{sizes_of(parallel)}. On up to {MAX_SUGGESTED_RANKS} ranks it takes "
            f"{', '.join(map(sizes_of, configs))}, each with any ring_degree"
        )

    def resolve(self, options: Mapping[str, Any]) -> tuple[Request, list[str]]:
        """Check well-typed `options` and fill in the rest. Return the request, and notes for the user."""
        request, notes = resolve_request(self, options)
        request = self.validate_request(with_images_in(self.image_mode, request))
        if request.output == "image":
            notes += self.card.notes_on(request.prompt, (request.width, request.height))
            notes += _notes_on_resolution(request)
            notes += self._notes_on_guidance(request)
        return request, notes + self.notes_on(request)

    def _notes_on_guidance(self, request: Request) -> list[str]:
        if request.guidance_scale > 1:
            sigmas = self.schedule(request).for_strength(request.strength).sigmas
            is_guided = guided_steps(sigmas, request.extra_args.get("cfg_interval"))
            return [] if any(is_guided) else ["no step falls inside cfg_interval, so there is no guidance"]
        default_args = self.extra_args_classes["image"](**self.default_extra_args(request))
        return [
            f"{name} has no effect unless guidance_scale is above 1"
            for name, value in request.extra_args.items()
            if name.startswith("cfg_") and value != getattr(default_args, name)
        ]
