"""Writing results to disk, with the prompt and seed inside each file."""

import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from itertools import count, islice
from pathlib import Path

from PIL import ExifTags, Image, PngImagePlugin

from omni_models.errors import RequestError

from ..paths import user_path
from ..results import Result

LONGEST_JPEG_DESCRIPTION = 65_000  # its EXIF is one segment
FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


def check_output(output: Path | None, pictures: int, inputs: Sequence[object] = ()) -> None:
    """Refuse now what `save` could not write later, or could only by destroying one of the `inputs`."""
    if output is not None and output.is_dir():
        raise RequestError(f"cannot write {output}: it is a folder; name a file in it")
    if output is not None and output.suffix.lower() not in FORMATS:
        raise RequestError(f"cannot write {output}: its name must end in {', '.join(FORMATS)}")
    for path in [next(_unused_paths())] if output is None else _numbered(output, pictures):
        _check_writable(path)
        if path.exists() and any(
            isinstance(given, str) and path.samefile(user_path(given)) for given in inputs
        ):
            raise RequestError(
                f"cannot write {path}: it is also an input, and would be lost; choose another name"
            )


def _numbered(output: Path, pictures: int) -> list[Path]:
    if pictures == 1:
        return [output]
    return [output.with_stem(f"{output.stem}-{n}") for n in range(1, pictures + 1)]


def _unused_paths() -> Iterator[Path]:
    return (path for n in count(1) if not os.path.lexists(path := Path(f"omni-rt-{n}.png")))


def _claimed_paths() -> Iterator[Path]:
    """Unused names, each created as it is given out, so that two runs never take the same one."""
    for path in _unused_paths():
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            continue
        yield path


def _check_writable(path: Path) -> None:
    try:
        if path.exists():
            path.open("ab").close()
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise RequestError(f"cannot write {path}: {error.strerror}") from None


def save(result: Result, weights: dict[str, str], output: Path | None) -> list[Path]:
    """Write to `output`, numbered if there are several pictures, or else to unused names."""
    pictures = len(result.images)
    paths = list(islice(_claimed_paths(), pictures)) if output is None else _numbered(output, pictures)
    for index, (image, path) in enumerate(zip(result.images, paths, strict=True)):
        # Each file gets the options that make that one picture again, apart from its sources.
        settings = {**weights, **result.request, "seed": result.seed + index, "num_images_per_prompt": 1}
        settings = {name: value for name, value in settings.items() if name not in ("image", "mask_image")}
        target = path.resolve()
        partial = target.with_name(f".omni-rt-{os.getpid()}.part")  # a failed write spares the old file
        try:
            _write(image, partial, FORMATS[path.suffix.lower()], settings)
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    return paths


def _write(image: Image.Image, path: Path, kind: str, settings: dict[str, object]) -> None:
    if kind == "PNG":
        chunks = PngImagePlugin.PngInfo()
        chunks.add_text("prompt", str(settings["prompt"]))
        chunks.add_text("seed", str(settings["seed"]))
        chunks.add_text("omni_rt", json.dumps(settings))
        image.save(path, kind, pnginfo=chunks)
    else:
        if kind == "JPEG" and len(json.dumps(settings)) > LONGEST_JPEG_DESCRIPTION:
            warnings.warn("the prompt is too long for a JPEG's metadata, and is left out of it", stacklevel=2)
            settings = {name: value for name, value in settings.items() if not name.endswith("prompt")}
        exif = Image.Exif()
        exif[ExifTags.Base.ImageDescription] = json.dumps(settings)
        image.save(path, kind, quality=95, exif=exif)
