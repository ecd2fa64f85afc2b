"""`Checkpoint`: a model's JSON configs and weights, wherever they are kept."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from omni_models.errors import CheckpointError, MissingWeightsError
from omni_models.request.validation import validate

from .tensors import Shape, TensorSource, WeightFile

T = TypeVar("T")


class Checkpoint(ABC):
    """A `component` is named by its folder ("transformer"), its safetensors file, or its index of shards."""

    name: str
    folder: Path | None  # None if the checkpoint has no files
    overrides: Mapping[str, WeightFile] = {}  # components whose weights come from a file of the user's

    @abstractmethod
    def has(self, path: str) -> bool: ...

    @abstractmethod
    def read_json(self, path: str) -> dict[str, Any]: ...

    @abstractmethod
    def tensors(self, component: str, expected_shapes: Mapping[str, Shape]) -> TensorSource:
        """Open a component's weights, downloading them if need be.

        Only a dummy checkpoint uses `expected_shapes`, to make its tensors up.
        """

    def stored_shapes(self, component: str) -> dict[str, Shape]:
        """Read the shapes from the files' headers, without downloading any weights."""
        return self.tensors(component, {}).shapes

    def download_bytes(self, component: str) -> int:
        """The size of the component's weight files that are not yet on this machine."""
        return 0

    def mark_complete(self) -> None:  # noqa: B027 (only a download has something to do)
        """Called once every weight that the model needs is present and checked."""

    def first_of(self, weight_files: Sequence[str]) -> str:
        for path in weight_files:
            if self.has(path):
                return path
        raise MissingWeightsError(f"{self.name} lacks weights: it has no {' or '.join(weight_files)}")

    def where(self, component: str) -> str:
        """How error messages name the component's files."""
        return f"{self.name}: {component}"

    def config(self, path: str, config_class: type[T]) -> T:
        """Read a JSON file into a dataclass, ignoring keys that the dataclass lacks."""
        return validate(config_class, self.read_json(path), CheckpointError, f"{self.name}: {path}: ")

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Wrap a library's reading of our files, since it may raise any kind of error for a damaged one."""
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(f"{self.name}: cannot read {what}: {error}") from None
