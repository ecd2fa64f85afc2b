"""The types that options are declared with, and how pydantic normalises their values."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral, Real
from os import PathLike
from typing import Annotated, Any

from PIL.Image import Image
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from .hub_name import as_hub_file, is_hub_id
from .validation import validate

MAX_LORAS = 16
MAX_LORA_SCALE = 100
MAX_STEPS = 1000
MAX_TEXT_LENGTH = 32768
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256
DEFAULT_LORA_SCALE = 1.0

_PATH_WITH_SCALE = re.compile(r"(?P<path>.+):(?P<scale>[-+]?[\d.]+(?:[eE][-+]?\d+)?)")


def _to_python_number(value: object) -> object:
    """Convert numpy's numbers, which the strict check would refuse."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


def _check_encodable(text: str) -> str:
    text.encode()  # A lone surrogate raises a ValueError that says where it is.
    return text


def _to_absolute_path(path: object) -> object:
    """An absolute path names the same file later, and in a worker process."""
    if not isinstance(path, str | PathLike):
        return path
    name = os.fsdecode(path)
    if not name or "\0" in name:
        raise ValueError("it is not a file's name")
    # Path.expanduser can raise, and Path.absolute keeps `..`.
    return os.path.abspath(os.path.expanduser(name))  # noqa: PTH100, PTH111


def as_list(value: Any) -> list[Any]:
    """For an option that takes one value or several."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _to_file_name(name: object) -> object:
    """`owner/repo/file` stays as it is. Only a string can name a file on the hub."""
    if isinstance(name, str) and name.startswith(("https://", "http://")):
        raise ValueError("it is a link; name a file on the hub as owner/repo/file, or download it first")
    is_on_hub = isinstance(name, str) and as_hub_file(name) is not None
    return name if is_on_hub else _to_absolute_path(name)


def _to_model_name(name: object) -> object:
    return name if isinstance(name, str) and is_hub_id(name) else _to_file_name(name)


Int = Annotated[int, BeforeValidator(_to_python_number)]
Count = Annotated[Int, Field(ge=1)]
Number = Annotated[float, BeforeValidator(_to_python_number)]
Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH), AfterValidator(_check_encodable)]
FileOrHubFile = Annotated[str | PathLike[str], BeforeValidator(_to_file_name)]
PathOrHubName = Annotated[str | PathLike[str], BeforeValidator(_to_model_name)]
ImageInput = str | PathLike[str] | bytes | Image
LoRAInput = str | PathLike[str] | tuple[str | PathLike[str], float]

_LoRAPath = Annotated[str, BeforeValidator(_to_file_name)]
_LoRAScale = Annotated[Number, Field(strict=True, allow_inf_nan=False, ge=-MAX_LORA_SCALE, le=MAX_LORA_SCALE)]
_LoRAList: Any = Annotated[list[tuple[_LoRAPath, _LoRAScale]], Field(max_length=MAX_LORAS)]


_Sigma = Annotated[Number, Field(strict=True, allow_inf_nan=False, gt=0, le=1)]
_SigmaList: Any = Annotated[list[_Sigma], Field(min_length=1, max_length=MAX_STEPS)]


def _parse_sigmas(value: Any) -> list[float]:
    if isinstance(value, str):  # from a flag or a form
        value = [float(word) for word in value.strip("[] ").replace(",", " ").split()]
    elif hasattr(value, "tolist"):  # an array or a tensor
        value = value.tolist()
    sigmas = as_list(value)
    if sigmas[-1:] == [0]:
        raise ValueError("leave out the final 0; these are the values before shifting, unlike ComfyUI's")
    sigmas = validate(_SigmaList, sigmas, ValueError)
    if any(later >= earlier for earlier, later in pairwise(sigmas)):
        raise ValueError("each value must be below the one before it")
    return sigmas


# `str` comes first, so that the flag takes the whole list as one word.
Sigmas = Annotated[str | Sequence[float], PlainValidator(_parse_sigmas, json_schema_input_type=list[float])]


_StopString = Annotated[str, Field(strict=True, min_length=1, max_length=MAX_STOP_LENGTH)]
_StopList: Any = Annotated[list[_StopString], Field(max_length=MAX_STOP_STRINGS)]


def _parse_stop(value: object) -> list[str]:
    return validate(_StopList, as_list(value), ValueError)


Stop = Annotated[Sequence[str] | str, PlainValidator(_parse_stop, json_schema_input_type=str | list[str])]


def parse_loras(value: object) -> list[tuple[str, float]]:
    """Turn one LoRA or several, in any spelling, into absolute paths or hub names, with their scales."""
    if isinstance(value, list | tuple):
        is_one_pair = len(value) == 2 and isinstance(value[1], Real)
        loras = [value] if is_one_pair else list(value)
    else:
        loras = [value]
    return validate(_LoRAList, [_to_path_and_scale(lora) for lora in loras], ValueError)


def _to_path_and_scale(lora: object) -> tuple[object, ...]:
    if isinstance(lora, list | tuple):
        return tuple(lora)
    if isinstance(lora, str):
        match = _PATH_WITH_SCALE.fullmatch(lora)
        if match and not os.path.lexists(lora):  # A file's name may itself end in `:0.5`.
            return match["path"], float(match["scale"])
    return lora, DEFAULT_LORA_SCALE
