"""What a model family gives the engine, which never asks which family it holds."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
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
PICTURE_OPTIONS = (
    "negative_prompt",
    "mask_image",
    "height",
    "width",
    "num_inference_steps",
    "num_images_per_prompt",
    "guidance_scale",
)
TOKEN_OPTIONS = ("max_tokens", *Sampling._fields)


@dataclass(frozen=True)
class Request:
    """A request with every option decided."""

    prompt: str
    seed: int
    output: str = "image"
    image: Sequence[Image] = ()  # RGB
    extra_args: dict[str, Any] = field(default_factory=dict)
    # For pictures:
    negative_prompt: str | None = None
    mask_image: Image | None = None  # 255 where the first source may change
    height: int = 0
    width: int = 0
    num_inference_steps: int = 0
    num_images_per_prompt: int = 1
    guidance_scale: float = 1.0
    # Where tokens are drawn:
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None

    @property
    def sampling(self) -> Sampling:
        return Sampling(*(getattr(self, name) for name in Sampling._fields))

    def options(self) -> dict[str, Any]:
        """As a user would pass them. What the request has no use for is left out."""
        options = {**vars(self), "image": list(self.image) or None, "extra_args": dict(self.extra_args)}
        used = {name: x for name, x in options.items() if x is not None or name == "negative_prompt"}
        return {name: x for name, x in used.items() if self.output == "image" or name not in PICTURE_OPTIONS}


@dataclass(frozen=True)
class Step:
    """A pipeline has queued the work of step `step` (from 1) of `total` in `stage`."""

    stage: str
    step: int = 1
    total: int = 1
    preview: Callable[[], Image] | None = None
    text: str = ""


@dataclass(frozen=True)
class Output:
    images: list[Image]
    usage: dict[str, int]
    text: str | None = None
    finish_reason: str = "stop"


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

    defaults: dict[str, Any]  # for pictures
    outputs: tuple[str, ...] = ("image",)
    longest_side = LONGEST_SIDE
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

    def token_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Those of TOKEN_OPTIONS that would act in this request."""
        return {}

    def notes_on(self, options: Mapping[str, Any], request: Request) -> list[str]:
        return []

    def without_negative_prompt(self, request: Request) -> Request:
        if (request.negative_prompt or "").strip():
            raise RequestError(
                f"{self.checkpoint.name} takes no negative_prompt: it is guided away from no prompt"
            )
        return replace(request, negative_prompt=None, guidance_scale=max(request.guidance_scale, 1.0))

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
        output, token_defaults = options.get("output", "image"), self.token_defaults(options)
        if output not in self.outputs:
            raise RequestError(f"{self.checkpoint.name} cannot give output={output!r}; Bagel can")
        idle = [name for name in TOKEN_OPTIONS if name not in token_defaults]
        for name in options.keys() & {*idle, *(PICTURE_OPTIONS if output == "text" else ())}:
            raise RequestError(
                f"{name} has no effect on this request: {self._why_idle(name, bool(token_defaults))}"
            )
        sources, mask = options.get("image", ()), options.get("mask_image")
        self._check_sources(sources, mask)
        chosen = {"seed": secrets.randbelow(2**32), **token_defaults, **options}
        notes: list[str] = []
        if output == "image":
            size, notes = self._size_from_sources(options) if sources else ({}, [])
            chosen = {**self.defaults, **self.card.defaults, **size, **chosen}
            notes += self._settle_size(chosen)
            notes += self.card.notes_on(chosen["prompt"], (chosen["width"], chosen["height"]))
        request = self.finish(Request(**chosen))
        return request, notes + self.notes_on(options, request)

    def _why_idle(self, option: str, draws_tokens: bool) -> str:
        if option in PICTURE_OPTIONS:
            return "its output is text"
        if draws_tokens:
            return "the picture's size decides how many tokens are drawn"
        return "it draws no tokens" + (" unless it thinks" if "text" in self.outputs else "")

    def _check_sources(self, sources: Sequence[Image], mask: Image | None) -> None:
        name, counts = self.checkpoint.name, self.source_counts
        if sources and not counts[-1]:
            raise RequestError(
                f"{name} cannot edit, so it takes no image; Qwen-Image-Edit, GLM-Image and Bagel can"
            )
        if len(sources) not in counts:
            allowed = f"{counts[0]} to {counts[-1]} pictures" if len(counts) > 1 else "one picture"
            raise RequestError(f"image must be {allowed} for {name}, not {len(sources)}")
        if mask is not None and not sources:
            raise RequestError("mask_image needs an image to lie on")
        if mask is not None and mask.size != sources[0].size:
            sizes = ["{}x{}".format(*picture.size) for picture in (mask, sources[0])]
            raise RequestError(f"mask_image is {sizes[0]}, and must have the first image's size, {sizes[1]}")

    def _size_from_sources(self, options: Mapping[str, Any]) -> tuple[dict[str, int], list[str]]:
        """With one side given, the other keeps the source's shape."""
        # A masked result goes back into the first source, so it has to have that one's shape.
        sources = options["image"][: 1 if "mask_image" in options else None]
        size = dict(
            zip(("width", "height"), self.size_of_edit([source.size for source in sources]), strict=True)
        )
        scales = {Fraction(options[side], size[side]) for side in size if side in options}
        notes = []
        if "mask_image" in options and scales - {1}:
            notes.append(
                "with a mask the result has the first image's size; height and width set only its detail"
            )
        if len(options.keys() & size.keys()) == 1:
            (scale,), multiple = scales, self.side_multiple
            size = {
                side: max(round(scale * length / multiple), 1) * multiple for side, length in size.items()
            }
        return size, notes

    def _settle_size(self, chosen: dict[str, Any]) -> list[str]:
        """Round `chosen`'s sides, and say so."""
        notes, multiple = [], self.side_multiple
        for side in ("height", "width"):
            asked = chosen[side]
            if not multiple <= asked <= self.longest_side:
                raise RequestError(f"{side} must be from {multiple} to {self.longest_side}, not {asked}")
            chosen[side] = asked - asked % multiple
            if chosen[side] != asked:
                notes.append(f"{side} {asked} is not a multiple of {multiple}; using {chosen[side]}")
        if chosen["height"] * chosen["width"] > MOST_PIXELS:
            raise RequestError(
                f"width x height is {chosen['width']}x{chosen['height']}, "
                f"past the limit of {MOST_PIXELS:,} pixels (2048x2048)"
            )
        return notes
