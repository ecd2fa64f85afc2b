"""What a model family gives the engine, which never asks which family it holds."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Protocol

from PIL.Image import Image
from pydantic import ConfigDict, PositiveInt, with_config
from typing_extensions import TypedDict

from omni_platforms.collectives import Group

from .checkpoint.loading import Component, count_parameters, load, open_checked
from .checkpoint.source import Checkpoint
from .context import Context, Groups, Layout
from .errors import RequestError
from .latents import Size
from .tokens.decoder import Sampling

LONGEST_SIDE = 4096
MOST_PIXELS = 2048 * 2048


@dataclass(frozen=True)
class Request:
    """A request with every option decided."""

    prompt: str
    negative_prompt: str | None
    height: int
    width: int
    num_inference_steps: int
    num_images_per_prompt: int
    guidance_scale: float
    seed: int
    extra_args: dict[str, Any]
    image: Sequence[Image] = ()  # RGB
    mask_image: Image | None = None  # 255 where the first source may change
    temperature: float | None = None  # these four are None for a model that draws no tokens
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None

    def options(self) -> dict[str, Any]:
        """As a user would pass them. What the request has no use for is left out."""
        options = {**vars(self), "image": list(self.image) or None, "extra_args": dict(self.extra_args)}
        return {name: x for name, x in options.items() if x is not None or name == "negative_prompt"}


@dataclass(frozen=True)
class Step:
    """A pipeline has queued the work of step `step` (from 1) of `total` in `stage`."""

    stage: str
    step: int = 1
    total: int = 1
    preview: Callable[[], Image] | None = None


@dataclass(frozen=True)
class Output:
    images: list[Image]
    usage: dict[str, int]


class Pipeline(Protocol):
    def run(self, request: Request) -> Generator[Step, None, Output]: ...


@with_config(ConfigDict(extra="forbid"))
class Defaults(TypedDict, total=False):
    height: int
    width: int
    num_inference_steps: PositiveInt
    guidance_scale: float


@dataclass(frozen=True)
class Card:
    """The optional `card.json`, by which a small model states its defaults and what it was trained on."""

    defaults: Defaults = field(default_factory=Defaults)
    words: frozenset[str] = frozenset()
    sizes: tuple[tuple[int, int], ...] = ()  # width, height
    world: str = ""

    def notes_on(self, prompt: str, size: tuple[int, int]) -> list[str]:
        notes = []
        words = "".join(letter if letter.isalnum() else " " for letter in prompt.lower()).split()
        unknown = [word for word in dict.fromkeys(words) if word not in self.words]
        if self.words and unknown:
            notes.append(f"this model does not know {', '.join(map(repr, unknown[:5]))}. {self.world}")
        if self.sizes and size not in self.sizes:
            known = ", ".join(f"{width}x{height}" for width, height in self.sizes)
            notes.append(f"this model does not know the size {size[0]}x{size[1]}; it draws well at {known}")
        return notes


class Model(ABC):
    """A checkpoint whose small files have been read: enough to judge a request before any weights load."""

    defaults: dict[str, Any]
    source_counts: range  # how many pictures a request may bring
    side_multiple: int
    head_dim: int

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.card = checkpoint.config("card.json", Card) if checkpoint.has("card.json") else Card()

    @abstractmethod
    def fits(self, layout: Layout) -> bool: ...

    @abstractmethod
    def size_of_edit(self, sources: Sequence[Size]) -> Size:
        """Where the request names no size."""

    @abstractmethod
    def finish(self, request: Request) -> Request:
        """Apply the family's own rules, or raise RequestError."""

    @abstractmethod
    def build(self, context: Context) -> tuple[Pipeline, list[Component]]:
        """One rank's pipeline on the meta device, and the parts of it that the checkpoint fills."""

    def load(self, context: Context) -> Pipeline:
        pipeline, components = self.build(context)
        load(self.checkpoint, components, context)
        return pipeline

    def parameters_a_rank(self, layout: Layout) -> int:
        groups = Groups.connect(layout, lambda partition: Group(size=len(partition[0])))
        return count_parameters(self.build(replace(Context.on_host(), groups=groups))[1])

    def check_weights(self) -> None:
        """Download the weights if need be, and check their names and shapes without reading them."""
        _, components = self.build(Context.on_host())
        for component in components:
            open_checked(self.checkpoint, component)

    def layouts(self, most_ranks: int) -> list[Layout]:
        """Those that fit, fewest ranks first."""
        candidates = map(Layout._make, product(range(1, most_ranks + 1), repeat=3))
        fitting = [layout for layout in candidates if layout.ranks <= most_ranks and self.fits(layout)]
        return sorted(fitting, key=lambda layout: layout.ranks)

    def check_layout(self, layout: Layout) -> None:
        if self.fits(layout):
            return
        raise RequestError(
            f"{self.checkpoint.name} cannot be split as (tensor_parallel_size, ulysses_degree, "
            f"cfg_parallel_size) = {tuple(layout)}. On up to 8 ranks it takes "
            + ", ".join(str(tuple(other)) for other in self.layouts(most_ranks=8))
        )

    def resolve(self, options: Mapping[str, Any]) -> tuple[Request, list[str]]:
        """Decide what well-typed `options` leave unset. Also returns notes for the user."""
        for name in Sampling._fields:
            if name in options and name not in self.defaults:
                raise RequestError(f"{name} has no effect on {self.checkpoint.name}, which draws no tokens")
        chosen: dict[str, Any] = {"negative_prompt": None, "num_images_per_prompt": 1, "extra_args": {}}
        chosen |= {"seed": secrets.randbelow(2**32), **self.defaults, **self.card.defaults}
        chosen |= {**self._size_from_sources(options.get("image", ()), options.get("mask_image")), **options}
        notes = []
        for side in ("height", "width"):
            asked = chosen[side]
            if not self.side_multiple <= asked <= LONGEST_SIDE:
                raise RequestError(f"{side} must be from {self.side_multiple} to {LONGEST_SIDE}, not {asked}")
            chosen[side] = asked - asked % self.side_multiple
            if chosen[side] != asked:
                notes.append(
                    f"{side} {asked} is not a multiple of {self.side_multiple}; using {chosen[side]}"
                )
        if chosen["height"] * chosen["width"] > MOST_PIXELS:
            raise RequestError(
                f"width x height is {chosen['width']}x{chosen['height']}, "
                f"past the limit of {MOST_PIXELS:,} pixels (2048x2048)"
            )
        notes += self.card.notes_on(chosen["prompt"], (chosen["width"], chosen["height"]))
        return self.finish(Request(**chosen)), notes

    def _size_from_sources(self, sources: Sequence[Image], mask: Image | None) -> dict[str, int]:
        name, counts = self.checkpoint.name, self.source_counts
        if sources and not counts[-1]:
            raise RequestError(f"{name} cannot edit, so it takes no image; Qwen-Image-Edit and GLM-Image can")
        if len(sources) not in counts:
            allowed = f"{counts[0]} to {counts[-1]} pictures" if len(counts) > 1 else "one picture"
            raise RequestError(f"image must be {allowed} for {name}, not {len(sources)}")
        if mask is not None and not sources:
            raise RequestError("mask_image needs an image to lie on")
        if mask is not None and mask.size != sources[0].size:
            sizes = ["{}x{}".format(*picture.size) for picture in (mask, sources[0])]
            raise RequestError(f"mask_image is {sizes[0]}, and must have the first image's size, {sizes[1]}")
        if not sources:
            return {}
        # A masked result goes back into the first source, so it has to have that one's shape.
        width, height = self.size_of_edit(
            [source.size for source in (sources if mask is None else sources[:1])]
        )
        return {"width": width, "height": height}
