"""Writing results to disk, with the prompt and seed inside each file."""

import json
import os
import tempfile
from itertools import count
from pathlib import Path

from PIL import ExifTags, Image, PngImagePlugin

from omni_models.errors import RequestError

from .results import Result

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


def choose_paths(output: Path | None, pictures: int) -> list[Path]:
    """Writable paths: `output`, numbered if there are several pictures, or else unused names."""
    if output is None:
        unused = (path for n in count(1) if not (path := Path(f"omni-rt-{n}.png")).exists())
        paths = [next(unused) for _ in range(pictures)]
    elif output.is_dir():
        raise RequestError(f"cannot write {output}: it is a folder; name a file in it")
    elif output.suffix.lower() not in FORMATS:
        raise RequestError(f"cannot write {output}: its name must end in {', '.join(FORMATS)}")
    elif pictures == 1:
        paths = [output]
    else:
        paths = [output.with_stem(f"{output.stem}-{n}") for n in range(1, pictures + 1)]
    for path in paths:
        _check_writable(path)
    return paths


def _check_writable(path: Path) -> None:
    try:
        if path.exists():
            path.open("ab").close()
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise RequestError(f"cannot write {path}: {error.strerror}") from None


def save(result: Result, model: str, paths: list[Path]) -> None:
    for index, (image, path) in enumerate(zip(result.images, paths, strict=True)):
        # Each file gets the options that make that one picture again.
        settings = {"model": model, **result.request, "seed": result.seed + index, "num_images_per_prompt": 1}
        target = path.resolve()
        partial = target.with_name(f".omni-rt-{os.getpid()}.part")  # a failed write spares the old file
        try:
            _write(image, partial, FORMATS[path.suffix.lower()], settings)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def _write(image: Image.Image, path: Path, kind: str, settings: dict[str, object]) -> None:
    if kind == "PNG":
        chunks = PngImagePlugin.PngInfo()
        chunks.add_text("prompt", str(settings["prompt"]))
        chunks.add_text("seed", str(settings["seed"]))
        chunks.add_text("omni_rt", json.dumps(settings))
        image.save(path, kind, pnginfo=chunks)
    else:
        exif = Image.Exif()
        exif[ExifTags.Base.ImageDescription] = json.dumps(settings)
        image.save(path, kind, quality=95, exif=exif)
