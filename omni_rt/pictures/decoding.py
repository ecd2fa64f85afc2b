"""From a path, bytes or a PIL image to pixels. A file is checked whole before any of it is decoded."""

import io
import os
import re
import stat
import zlib
from collections.abc import Callable
from typing import Any

from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from ..paths import user_path

MOST_INPUT_PIXELS = 120_000_000  # a "108-megapixel" phone writes up to 12032x9024

TOO_LARGE = f"it is past the limit of {MOST_INPUT_PIXELS // 10**6} megapixels"
_TRUNCATED = "the file is truncated"
_READERS: dict[str, Callable[[io.BytesIO], ImageFile.ImageFile]] = {
    "PNG": PngImagePlugin.PngImageFile,
    "JPEG": JpegImagePlugin.JpegImageFile,  # reads the first picture of an MPO too
    "WebP": WebPImagePlugin.WebPImageFile,
}
_SIGNATURES = {
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "JPEG": rb"\xff\xd8\xff",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM....\0\0\0\0",
    "TIFF": rb"II\*\0|MM\0\*",
    "AVIF": rb"....ftypavi[fs]",
    "HEIC": rb"....ftyp(hei|hev|mif1|msf1)",
    "JPEG XL": rb"\xff\x0a|....JXL ",
    "PDF": rb"%PDF",
    "SVG": rb".*<svg",
}
_PNG_HEADER_CHUNK = re.compile(  # the two texts may hold the orientation
    rb"IHDR|PLTE|tRNS|iCCP|eXIf|(?:tEXt|zTXt|iTXt)(?:Raw profile type exif|XML:com\.adobe\.xmp)\0"
)
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # all but those that stand inside a scan
# Pillow scales these PNGs' pixels to 8 bits, but not the colour that they name as transparent.
_KEY_TO_EIGHT_BITS: dict[object, Callable[[Any], object]] = {
    "L;2": lambda grey: grey % 4 * 85,
    "L;4": lambda grey: grey % 16 * 17,
    "RGB;16B": lambda colour: tuple(level >> 8 for level in colour),
}


def load(source: object) -> Image.Image:
    if isinstance(source, str | os.PathLike):
        return _decode(_read_file(os.fsdecode(source)))
    if isinstance(source, bytes | bytearray | memoryview):
        return _decode(bytes(source))
    if not isinstance(source, Image.Image):
        raise TypeError(f"it must be a path, bytes or a PIL image, not {type(source).__name__}")
    _check_size(source)
    if isinstance(source, ImageFile.ImageFile) and source.tile:  # opened, but not yet decoded
        if source.fp is None:
            raise ValueError("it was closed before its pixels were loaded")
        if source.format in ("PNG", "JPEG", "MPO"):
            position = source.fp.tell()
            source.fp.seek(0)
            data = source.fp.read()
            source.fp.seek(position)
            check = _decode if ImageFile.LOAD_TRUNCATED_IMAGES else _open  # `load` would then hide damage
            check(data)
    source.load()
    return source


def count_pixels(data: bytes) -> int:
    """From the header alone. 0 for a file that `load` will refuse."""
    try:
        header, _ = _open(data)
    except Exception:  # Pillow raises a dozen kinds on damaged files
        return 0
    return header.width * header.height


def _read_file(location: str) -> bytes:
    if re.match(r"data:|[a-z][a-z0-9+.-]+:/", location, re.IGNORECASE):
        raise ValueError("URLs are not fetched; give a file's path, or its bytes")
    path = user_path(location)
    if not stat.S_ISREG(path.stat().st_mode):  # opening a FIFO would wait for ever
        raise ValueError("it is a folder" if path.is_dir() else "it is not a regular file")
    with path.open("rb") as file:
        _format(file.peek())  # before a whole film is read into memory
        return file.read()


def _format(data: bytes) -> str:
    kind = next((kind for kind, start in _SIGNATURES.items() if re.match(start, data[:256], re.DOTALL)), None)
    if kind not in _READERS:
        raise ValueError(f"it is {kind or 'not a known kind of picture'}; use PNG, JPEG or WebP")
    return kind


def _check_size(image: Image.Image) -> None:
    if not 0 < image.width * image.height <= MOST_INPUT_PIXELS:
        cause = TOO_LARGE if all(image.size) else "it is empty"
        raise ValueError(f"at {image.width}x{image.height}, {cause}")


def _open(data: bytes) -> tuple[ImageFile.ImageFile, bytes]:
    """A whole file's header and its coded pixels. Not by `Image.open`, which has a pixel limit of its own."""
    kind = _format(data)
    header, pixels = _split_png(data) if kind == "PNG" else (data, data)
    if kind == "JPEG":
        _check_jpeg_ends(data)
    if kind == "WebP" and len(data) < 8 + int.from_bytes(data[4:8], "little"):
        raise ValueError(_TRUNCATED)
    try:
        return _READERS[kind](io.BytesIO(header)), pixels
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"the file is damaged ({error})") from None


def _split_png(data: bytes) -> tuple[bytes, bytes]:
    """A PNG of only the chunks that say how to show the pixels, and the coded pixels."""
    header: dict[bytes, bytes] = {}  # the last of each kind, so that repeats are never inflated
    pixels, start = bytearray(), 8
    while (end := start + 12 + int.from_bytes(data[start : start + 4])) <= len(data):
        chunk, kind, start = data[start:end], data[start + 4 : start + 8], end
        intact = zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if kind == b"IEND":
            kept = b"".join(own for own in header.values() if _is_readable(own))
            return data[:8] + kept + b"\0\0\0\0IDAT", bytes(pixels)  # Pillow reads a header up to IDAT
        if not kind.isalpha() or (not intact and kind in (b"IHDR", b"PLTE", b"tRNS", b"IDAT")):
            raise ValueError("the file is damaged")
        if kind == b"IDAT":
            pixels += chunk[8:-4]
        elif intact and (wanted := _PNG_HEADER_CHUNK.match(chunk, 4)):
            header[wanted[0]] = chunk
    raise ValueError(_TRUNCATED)


def _is_readable(chunk: bytes) -> bool:
    """Pillow would refuse the whole picture for a compressed text that inflates past its limit."""
    if chunk[4:8] not in (b"zTXt", b"iTXt"):
        return True
    try:
        PngImagePlugin.PngStream(io.BytesIO(chunk[8:])).call(chunk[4:8], 0, len(chunk) - 12)
    except (SyntaxError, ValueError):
        return False
    return True


def _check_jpeg_ends(data: bytes) -> None:
    """Step over whole segments, as a thumbnail has an end marker too. Anything may follow the real one."""
    position = 2
    while marker := _JPEG_MARKER.search(data, position):
        if marker[0] == b"\xff\xd9":
            return
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
    raise ValueError(_TRUNCATED)


def _decode(data: bytes) -> Image.Image:
    header, pixels = _open(data)
    _check_size(header)
    try:
        if header.format == "WEBP":
            return header.copy()
        # `load` would hide the decoder's errors once any library has set LOAD_TRUNCATED_IMAGES.
        codec, _, _, layout = header.tile[0]
        settings = (layout, header.info.get("interlace", 0)) if header.format == "PNG" else layout
        image = Image.frombytes(header.mode, header.size, pixels, codec, settings)
    except (OSError, EOFError, IndexError, ValueError) as error:
        raise ValueError(f"the file is damaged ({error})") from None
    if header.palette:
        image.putpalette(header.palette)
    image.info = header.info
    if "transparency" in image.info and layout in _KEY_TO_EIGHT_BITS:
        image.info["transparency"] = _KEY_TO_EIGHT_BITS[layout](image.info["transparency"])
    return image
