"""From what a user calls a model to the family that runs it."""

import os
from collections.abc import Callable
from pathlib import Path

from .checkpoint.dummy import DummyCheckpoint
from .checkpoint.hub import HubCheckpoint
from .checkpoint.source import Checkpoint, FolderCheckpoint
from .errors import CheckpointError, RequestError
from .glm_image import published as glm_image
from .model import Model
from .qwen_image import published as qwen_image
from .qwen_image.model import QwenImage
from .qwen_image.template import VARIANTS


def _glm_image(checkpoint: Checkpoint) -> Model:
    from .glm_image.model import GlmImage  # it imports diffusers, which takes seconds

    return GlmImage(checkpoint)


DEMO_FOLDER = Path(__file__).parent / "demo"
FAMILIES: dict[str, Callable[[Checkpoint], Model]] = {
    **dict.fromkeys(VARIANTS, QwenImage),
    "GlmImagePipeline": _glm_image,
}
PUBLISHED = {**qwen_image.MODELS, "zai-org/GLM-Image": glm_image.CONFIGS}


def _find(name: str, revision: str | None, dummy: bool) -> Checkpoint:
    if dummy:
        if name not in PUBLISHED:
            raise RequestError(f"load_format='dummy' knows the sizes of {', '.join(PUBLISHED)}; not {name!r}")
        found: Checkpoint = DummyCheckpoint(name, PUBLISHED[name])
    elif name == "demo":
        found = FolderCheckpoint(name, DEMO_FOLDER)
    elif os.path.exists(path := os.path.expanduser(name)):  # noqa: PTH110, PTH111 (Path's can raise)
        found = FolderCheckpoint(name, Path(path))
    else:
        return HubCheckpoint(name, revision)
    if revision is not None:
        raise RequestError(f"revision applies only to a model from the hub, and {name!r} is not read from it")
    return found


def open_model(name: str, revision: str | None = None, dummy: bool = False) -> Model:
    """Read the small files of a hub id, a folder or "demo"."""
    checkpoint = _find(name, revision, dummy)
    family = checkpoint.read_json("model_index.json").get("_class_name")
    if not isinstance(family, str) or family not in FAMILIES:
        raise CheckpointError(f"{name} is a {family}; omni_rt runs {', '.join(FAMILIES)}")
    return FAMILIES[family](checkpoint)
