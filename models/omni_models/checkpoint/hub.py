"""A checkpoint on the Hugging Face Hub: small files at once, weights when they are asked for."""

from pathlib import Path

from huggingface_hub import errors, snapshot_download

from ..errors import CheckpointError
from .source import FolderCheckpoint

SMALL_FILES = [
    "model_index.json",
    "card.json",
    "*/*config.json",
    "*/*.index.json",
    "tokenizer/*",
    "processor/*",
    "llm_config.json",
    "vit_config.json",
    "tokenizer.json",
]


class HubCheckpoint(FolderCheckpoint):
    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(name, _download(name, revision, SMALL_FILES))

    def fetch(self, paths: list[str]) -> None:
        if not all(map(self.has, paths)):
            # A snapshot's folder is named after its commit, so the weights match the configs already read.
            _download(self.name, self.folder.name, paths)


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except errors.HFValidationError:
        problem = "is not an existing folder, a hub id like 'Qwen/Qwen-Image', or 'demo'"
    except errors.GatedRepoError:
        problem = "is gated: accept its terms on its hub page, then run `hf auth login`"
    except errors.RepositoryNotFoundError:
        problem = "is not a folder here or a model on the hub (if it is private, run `hf auth login`)"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision!r}"
    except Exception as error:  # the hub's HTTP library, and so its errors, differ between releases
        problem = f"is not a folder here, and could not be downloaded: {error}"
    raise CheckpointError(f"{name!r} {problem}")
