"""From an HTTP body, JSON or a multipart form, to plain data."""

import asyncio
import re
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import HTTPException, Request
from pydantic_core import from_json
from starlette.formparsers import MultiPartException, MultiPartParser

from omni_models.errors import RequestError

MOST_BODY_BYTES = 32 * 2**20
MOST_JSON_VALUES = 100_000  # parsed, `[],` takes twenty times its bytes
PATIENCE_SECONDS = 20
TEXT_FIELDS = ("prompt", "negative_prompt", "model", "name", "size", "user")
PYTHON_WORDS = {"True": True, "False": False, "None": None}


async def read_body(request: Request) -> dict[str, Any]:
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return await _read_form(request)
    body = b"".join([chunk async for chunk in _limited(request)])
    try:
        fields = _parse_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise HTTPException(400, f"the body is neither JSON nor a multipart form: {error}") from None
    if not isinstance(fields, dict):
        raise HTTPException(400, "the body must be a JSON object")
    return fields


async def _limited(request: Request) -> AsyncGenerator[bytes, None]:
    too_large = HTTPException(413, f"the body is past the limit of {MOST_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    received, chunks = 0, request.stream()
    while True:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):  # or a stalled upload would hold up a shutdown
                chunk = await anext(chunks)
        except StopAsyncIteration:
            return
        except TimeoutError:
            raise HTTPException(408, f"no more of the body came for {PATIENCE_SECONDS} s") from None
        if (received := received + len(chunk)) > MOST_BODY_BYTES:
            raise too_large
        yield chunk


def _parse_json(text: bytes) -> Any:
    if text.count(b",") > MOST_JSON_VALUES:
        raise HTTPException(413, f"the body is past the limit of {MOST_JSON_VALUES:,} commas")
    return from_json(text)


async def _read_form(request: Request) -> dict[str, Any]:
    try:
        form = await MultiPartParser(
            request.headers, _limited(request), max_part_size=MOST_BODY_BYTES
        ).parse()
    except (MultiPartException, ValueError) as error:
        raise HTTPException(400, f"the multipart form is damaged: {error}") from None
    fields: dict[str, Any] = {}
    try:
        for key in form:
            path = re.findall(r"[^][]+", key)[:4] or [key]  # lora[name], cfg_interval[]
            values = [
                _typed(path[-1], part) if isinstance(part, str) else await part.read()
                for part in form.getlist(key)
            ]
            if "[][" in key:  # a list of objects, whose order the form does not keep
                raise RequestError(f"{path[0]} is a list of objects; in a form, send it as one JSON string")
            _place(fields, path, values if key.endswith("[]") or len(values) > 1 else values[0])
    finally:
        await form.close()
    return fields


def _typed(name: str, text: str) -> object:
    """A form has only text. What does not parse stays text, for the field's own check to judge."""
    if name in TEXT_FIELDS:
        return text
    try:
        return PYTHON_WORDS[text] if text in PYTHON_WORDS else _parse_json(text.encode())
    except ValueError:
        return text or None


def _place(fields: Any, path: list[str], value: object) -> None:
    for name in path[:-1]:
        fields = fields.setdefault(name, {}) if isinstance(fields, dict) else None
    if not isinstance(fields, dict) or path[-1] in fields:
        raise RequestError(f"{path[0]} is given in two forms")
    fields[path[-1]] = value
