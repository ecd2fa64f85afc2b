"""A checkpoint with the weights of some components taken from other files."""

from collections.abc import Mapping
from typing import Any

from omni_models.errors import MissingWeightsError

from .base import Checkpoint
from .tensors import Shape, TensorSource, WeightFile


class OverlayCheckpoint(Checkpoint):
    """Configs still come from `base`. Its own weights for an overridden component are never downloaded."""

    def __init__(self, base: Checkpoint, overrides: Mapping[str, WeightFile]) -> None:
        self.name = base.name
        self.folder = base.folder
        self.overrides = overrides
        self._base = base

    def has(self, path: str) -> bool:
        return self._base.has(path)

    def read_json(self, path: str) -> dict[str, Any]:
        return self._base.read_json(path)

    def tensors(self, component: str, expected_shapes: Mapping[str, Shape]) -> TensorSource:
        if component in self.overrides:
            return self.overrides[component]
        try:
            return self._base.tensors(component, expected_shapes)
        except MissingWeightsError as error:
            flag = f"--{component.replace('_', '-')}"
            raise MissingWeightsError(f"{error}. Pass a single file as {component} ({flag})") from None

    def download_bytes(self, component: str) -> int:
        return 0 if component in self.overrides else self._base.download_bytes(component)

    def mark_complete(self) -> None:
        self._base.mark_complete()

    def where(self, component: str) -> str:
        if component in self.overrides:
            return " with ".join(map(str, self.overrides[component].paths))
        return self._base.where(component)
