"""From what a user calls a model to the family that runs it."""

import os
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from pkgutil import resolve_name

from omni_models.checkpoint.base import Checkpoint
from omni_models.checkpoint.dummy import DummyCheckpoint
from omni_models.checkpoint.folder import FolderCheckpoint
from omni_models.checkpoint.open_file import open_weight_file
from omni_models.checkpoint.overlay import OverlayCheckpoint
from omni_models.checkpoint.quantized import refuse_quantized
from omni_models.errors import CheckpointError, RequestError
from omni_models.request.hub_name import WEIGHT_FILE_ENDINGS, as_hub_file
from omni_models.request.validation import correct_typo

from .bagel import published as bagel
from .base import ModelFamily
from .glm_image import published as glm_image
from .qwen_image import published as qwen_image
from .qwen_image_21 import published as qwen_image_21

DEMO_FOLDER = Path(__file__).parents[1] / "demo"
# By diffusers' pipeline class. Families are named and not imported, because each import takes a second.
FAMILIES = {
    "QwenImagePipeline": "qwen_image.model:QwenImage",
    "QwenImageEditPipeline": "qwen_image.model:QwenImage",
    "QwenImageEditPlusPipeline": "qwen_image.model:QwenImage",
    "QwenImage21Pipeline": "qwen_image_21.model:QwenImage21",
    "GlmImagePipeline": "glm_image.model:GlmImage",
    "Bagel": "bagel.model:Bagel",
}
# The same, for an engine with a ControlNet.
CONTROLLED_FAMILIES = {"QwenImagePipeline": "qwen_image.controlled_model:ControlledQwenImage"}
# The configs that `load_format="dummy"` knows, by hub id.
PUBLISHED = {
    **qwen_image.MODELS,
    **qwen_image_21.MODELS,
    "zai-org/GLM-Image": glm_image.CONFIGS,
    "ByteDance-Seed/BAGEL-7B-MoT": bagel.CONFIGS,
}
WEIGHT_FOLDERS = ("transformer", "text_encoder", "vision_language_encoder", "vae")


def open_model(
    name: str,
    revision: str | None = None,
    dummy: bool = False,
    files: Mapping[str, str] | None = None,
    dummy_controlnet: str | None = None,
) -> ModelFamily:
    """Read the small files of a hub id, a folder or "demo". None of its weights are downloaded or read.

    `files` maps a component, such as "transformer", to a single file that replaces its weights. Its header
    is checked, and then it is downloaded if it is on the hub. A "controlnet" among them is added to the
    model. With `dummy`, that may instead be a published one's hub id, as `dummy_controlnet`.
    """
    checkpoint = _find_checkpoint(name, revision, dummy)
    if dummy_controlnet is not None:
        checkpoint = _with_dummy_controlnet(name, dummy_controlnet)
    if not files:
        return read_model(checkpoint)
    if any(as_hub_file(file) for file in files.values()):
        _check_before_download(checkpoint, files)
    return _with_files(checkpoint, files)


def _check_before_download(checkpoint: Checkpoint, files: Mapping[str, str]) -> None:
    """Refuse a cut or foreign file on the hub from its header, as the whole may be 20 GB."""
    from omni_models.checkpoint.hub_header import header_copies, needs_download  # It imports huggingface_hub.

    if not any(map(needs_download, files.values())):
        return
    with header_copies() as copies, warnings.catch_warnings(action="ignore"):  # The true files will warn.
        _with_files(checkpoint, copies.stand_ins_for(files))


def _with_files(checkpoint: Checkpoint, files: Mapping[str, str]) -> ModelFamily:
    """The family's constructor checks the names and shapes in the files."""
    family = _family_class(checkpoint, replaced=files)
    overrides = {component: open_weight_file(file, component) for component, file in files.items()}
    return family(OverlayCheckpoint(checkpoint, overrides))


def read_model(checkpoint: Checkpoint) -> ModelFamily:
    return _family_class(checkpoint, replaced=checkpoint.overrides)(checkpoint)


def _family_class(checkpoint: Checkpoint, replaced: Collection[str]) -> Callable[[Checkpoint], ModelFamily]:
    if any(checkpoint.has(path) for path in bagel.CONFIGS):
        pipeline_class = "Bagel"
        config_paths = ["config.json", *bagel.CONFIGS]
    else:
        pipeline_class = _pipeline_class(checkpoint)
        folders = [folder for folder in WEIGHT_FOLDERS if folder not in replaced]
        config_paths = [f"{folder}/config.json" for folder in folders]
    refuse_quantized(checkpoint, config_paths)

    has_dummy_controlnet = checkpoint.folder is None and checkpoint.has(qwen_image.CONTROLNET_CONFIG)
    families = CONTROLLED_FAMILIES if "controlnet" in replaced or has_dummy_controlnet else FAMILIES
    if pipeline_class not in families:
        raise RequestError(f"{checkpoint.name} takes no controlnet; Qwen-Image and Qwen-Image-2512 do")

    family = resolve_name(f"{__package__}.{families[pipeline_class]}")
    for component in replaced:
        if component != "controlnet" and component not in family.replaceable_components:
            raise RequestError(f"{checkpoint.name} takes no {component} file; Qwen-Image and its editors do")
    return family


def _pipeline_class(checkpoint: Checkpoint) -> str:
    if not checkpoint.has("model_index.json"):
        raise CheckpointError(f"{checkpoint.name} has no model_index.json, nor Bagel's llm_config.json")
    pipeline_class = checkpoint.read_json("model_index.json").get("_class_name")
    if not isinstance(pipeline_class, str) or pipeline_class not in FAMILIES:
        raise CheckpointError(f"{checkpoint.name} is a {pipeline_class}; omni_rt runs {', '.join(FAMILIES)}")
    return pipeline_class


def _find_checkpoint(name: str, revision: str | None, dummy: bool) -> Checkpoint:
    # os.path is used because Path's methods raise for some strings that are not paths.
    path = os.path.expanduser(name)  # noqa: PTH111
    checkpoint: Checkpoint
    if dummy:
        if name not in PUBLISHED:
            raise RequestError(f"load_format='dummy' knows the sizes of {', '.join(PUBLISHED)}; not {name!r}")
        checkpoint = DummyCheckpoint(name, PUBLISHED[name])
    elif name == "demo":
        checkpoint = FolderCheckpoint(name, DEMO_FOLDER)
    elif name.endswith(WEIGHT_FILE_ENDINGS) and not os.path.isdir(path):  # noqa: PTH112
        raise CheckpointError(
            f"{name} is a file; a model is a folder or a hub id. Pass the file as transformer "
            "(--transformer), and its base model, such as Qwen/Qwen-Image, as the model"
        )
    elif os.path.exists(path):  # noqa: PTH110
        checkpoint = FolderCheckpoint(name, Path(path))
    else:
        return _from_hub(name, revision)
    if revision is not None:
        raise RequestError(f"revision applies only to a model from the hub, and {name!r} is not read from it")
    return checkpoint


def _with_dummy_controlnet(name: str, controlnet: str) -> Checkpoint:
    known = qwen_image.CONTROLNETS
    if controlnet not in known:
        raise RequestError(f"load_format='dummy' knows the sizes of {', '.join(known)}; not {controlnet!r}")
    return DummyCheckpoint(name, PUBLISHED[name] | {qwen_image.CONTROLNET_CONFIG: known[controlnet]})


def _from_hub(name: str, revision: str | None) -> Checkpoint:
    # huggingface_hub is slow to import, and a folder does not need it.
    from omni_models.checkpoint.hub import HubCheckpoint, ModelNotFoundError

    try:
        return HubCheckpoint(name, revision)
    except ModelNotFoundError as error:
        raise CheckpointError(f"{_typo_hint(name)}{error}") from None


def _typo_hint(name: str) -> str:
    # Owners are left out of the comparison, or all the models of one owner would look alike.
    by_short_name = {known.rpartition("/")[2]: known for known in ("demo", *PUBLISHED)}
    closest = correct_typo(name.rpartition("/")[2], by_short_name)
    if closest is None or by_short_name[closest] == name:
        return ""
    return f"did you mean {by_short_name[closest]!r}? "
