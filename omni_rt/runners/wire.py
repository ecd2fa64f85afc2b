"""Messages between the engine and its workers: JSON, then raw RGB for each picture. Nothing is pickled."""

import json
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from PIL import Image

Message = dict[str, Any]


def send(connection: Connection, kind: str, images: Sequence[Image.Image] = (), **content: object) -> None:
    sizes = [image.size for image in images]
    connection.send_bytes(json.dumps({"kind": kind, "images": sizes, **content}).encode())
    for image in images:
        connection.send_bytes(image.tobytes())


def receive(connection: Connection) -> Message:
    message = json.loads(connection.recv_bytes())
    message["images"] = [Image.frombytes("RGB", size, connection.recv_bytes()) for size in message["images"]]
    return message
