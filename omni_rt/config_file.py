"""`--config FILE`: options from YAML, as people save it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from omni_models.errors import RequestError
from omni_models.validation import refuse_unknown

from .options import Options
from .paths import user_path

SHORT_NAMES = {"tp": "tensor_parallel_size", "steps": "num_inference_steps"}


class RepeatedKey(yaml.YAMLError):
    """PyYAML would keep the last value and say nothing."""


class PlainLoader(yaml.SafeLoader):
    """Without YAML 1.1's guesses, by which `no` is false, `010` is 8, `1e1` is text and `2024-1-1` a date."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        names = [_python_name(key.value) for key, _ in node.value]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise RepeatedKey(f"sets {repeated[0]} more than once")
        return mapping


PlainLoader.yaml_implicit_resolvers = {}
for _kind, _pattern in {
    "null": "~|null|",
    "bool": "true|false",
    "int": r"[-+]?\d+",
    "float": r"[-+]?(\d+\.?|\.\d)\d*(e[-+]?\d+)?",
}.items():
    PlainLoader.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(f"(?i)({_pattern})$"), None)
PlainLoader.add_constructor("tag:yaml.org,2002:int", lambda loader, node: int(node.value))


def read_config(
    path: Path, known: Iterable[str] = ("model", "file", *Options.__annotations__)
) -> dict[str, Any]:
    """Those of the `known` options that it sets, under their Python names."""
    try:
        content = user_path(path).read_bytes()  # so that PyYAML finds the encoding and skips a BOM
        values = yaml.load(content, PlainLoader)
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}") from None
    except RepeatedKey as error:
        raise RequestError(f"{path} {error}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise RequestError(f"{path} is not valid YAML: {error}") from None
    if values is None:
        return {}
    if not isinstance(values, dict):
        raise RequestError(f"{path} must hold lines like 'tensor_parallel_size: 2'")
    values = _python_names(values)
    refuse_unknown(values, known, f"key in {path}:")
    return {name: value for name, value in values.items() if value is not None}


def _python_names(value: Any) -> Any:
    return {_python_name(k): _python_names(v) for k, v in value.items()} if isinstance(value, dict) else value


def _python_name(key: object) -> str:
    name = str(key).lstrip("-").replace("-", "_")
    return SHORT_NAMES.get(name, name)
