"""`--config FILE`: options from YAML, as people save it."""

from pathlib import Path
from typing import Any

import yaml

from omni_models.errors import RequestError
from omni_models.validation import refuse_unknown

from .options import Options

SHORT_NAMES = {"tp": "tensor_parallel_size"}


def read_config(path: Path) -> dict[str, Any]:
    """Options, and perhaps `model`, under their Python names."""
    try:
        content = path.read_bytes()  # given bytes, PyYAML finds the encoding and skips a BOM
        tree, values = yaml.compose(content, yaml.SafeLoader), yaml.safe_load(content)
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise RequestError(f"{path} is not valid YAML: {error}") from None
    if tree is None or values is None:
        return {}
    if not isinstance(values, dict):
        raise RequestError(f"{path} must hold lines like 'tensor_parallel_size: 2'")
    # The loaded mapping keeps only the last of a repeated key, so look for those in the tree.
    names = [_python_name(key.value) for key, _ in tree.value]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise RequestError(f"{path} sets {repeated[0]} more than once")
    refuse_unknown(names, ["model", *Options.__annotations__], f"key in {path}:")
    return _python_names(values)


def _python_names(value: Any) -> Any:
    return {_python_name(k): _python_names(v) for k, v in value.items()} if isinstance(value, dict) else value


def _python_name(key: object) -> str:
    name = str(key).lstrip("-").replace("-", "_")
    return SHORT_NAMES.get(name, name)
