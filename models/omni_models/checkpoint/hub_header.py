"""Copies of files on the hub that hold only their headers, for sizing or refusing them before a download."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from omni_models.errors import CheckpointError
from omni_models.request.hub_name import HubFile, as_hub_file

from .comfy_quant import MARKER_SUFFIX
from .hub import TIMEOUT
from .hub_file import explaining_errors
from .open_file import GGUF_MAGIC, is_gguf
from .stored_matrix import HEADER_LENGTH_BYTES

GGUF_HEADER_BYTES = 2**24  # GGUF does not say how long its header is. This holds a vocabulary.
MAX_SAFETENSORS_HEADER_BYTES = 10**8  # safetensors refuses a longer one


class HeaderCopies:
    """Each copy is a sparse file of the true size, so it opens as the file would. Its weights are zeros."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.download_bytes: dict[Path, int] = {}  # what the true file would cost, by its copy

    def stand_ins_for(self, files: Mapping[str, str]) -> dict[str, str]:
        """Return `files`, which are by component, with a copy's path in place of each name on the hub."""
        return {component: self._stand_in_for(name, component) for component, name in files.items()}

    def _stand_in_for(self, name: str, component: str) -> str:
        hub_file = as_hub_file(name)
        if hub_file is None:
            return name
        try:
            with explaining_errors(repr(name), hub_file):
                path = self._copy(hub_file)
                if component == "text_encoder" and is_gguf(path):
                    for mmproj in _mmproj_files_beside(hub_file):
                        self._copy(mmproj)
                return str(path)
        except CheckpointError:
            if _is_cached(hub_file):
                return name
            raise

    def _copy(self, hub_file: HubFile) -> Path:
        url = hf_hub_url(*hub_file)
        size = get_hf_file_metadata(url).size or 0
        path = self._folder / hub_file.repo_id / hub_file.filename
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.truncate(size)
            head = _fetch_header(url, size)
            file.write(head)
            for span in _marker_spans(head):
                file.seek(span.start)
                file.write(_fetch(url, span))
        self.download_bytes[path] = 0 if _is_cached(hub_file) else size
        return path


@contextmanager
def header_copies() -> Iterator[HeaderCopies]:
    """The copies last as long as the block. A `CheckpointError` about one names the file on the hub."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # Windows cannot delete a mapped file.
        try:
            yield HeaderCopies(Path(folder))
        except CheckpointError as error:
            raise CheckpointError(str(error).replace(folder + os.sep, "")) from None


def needs_download(name: str) -> bool:
    hub_file = as_hub_file(name)
    return hub_file is not None and not _is_cached(hub_file)


def _is_cached(hub_file: HubFile) -> bool:
    return isinstance(try_to_load_from_cache(*hub_file), str)


def _mmproj_files_beside(encoder: HubFile) -> Iterator[HubFile]:
    folder = PurePosixPath(encoder.filename).parent
    for file in map(PurePosixPath, HfApi().list_repo_files(encoder.repo_id)):
        if file.parent == folder and "mmproj" in file.name.lower():
            yield HubFile(encoder.repo_id, str(file))


def _fetch(url: str, span: range) -> bytes:
    if not span:
        return b""
    headers = build_hf_headers() | {"Range": f"bytes={span.start}-{span.stop - 1}"}
    response = get_session().get(url, headers=headers, timeout=TIMEOUT)
    hf_raise_for_status(response)
    return response.content


def _fetch_header(url: str, file_bytes: int) -> bytes:
    start = _fetch(url, range(min(HEADER_LENGTH_BYTES, file_bytes)))
    stated_bytes = int.from_bytes(start, "little")
    if start.startswith(GGUF_MAGIC):
        header_bytes = GGUF_HEADER_BYTES
    elif stated_bytes <= MAX_SAFETENSORS_HEADER_BYTES:
        header_bytes = HEADER_LENGTH_BYTES + stated_bytes
    else:  # It is in neither format, and opening it will say so.
        return start
    return _fetch(url, range(min(header_bytes, file_bytes)))


def _marker_spans(head: bytes) -> list[range]:
    """Where a safetensors file has its layers' descriptions. They lie side by side, so spans are joined."""
    data_start = HEADER_LENGTH_BYTES + int.from_bytes(head[:HEADER_LENGTH_BYTES], "little")
    try:
        header = json.loads(head[HEADER_LENGTH_BYTES:data_start])
    except ValueError:  # It is GGUF, or else opening it will say what is wrong.
        return []
    offsets = [entry["data_offsets"] for name, entry in header.items() if name.endswith(MARKER_SUFFIX)]
    spans: list[range] = []
    for start, stop in sorted(offsets):
        span = range(data_start + start, data_start + stop)
        if spans and spans[-1].stop == span.start:
            span = range(spans.pop().start, span.stop)
        spans.append(span)
    return spans
