"""Messages between the engine and its workers: JSON, then raw pixels for each picture. Nothing is pickled."""

import json
from multiprocessing.connection import Connection
from typing import Any

from PIL import Image

Message = dict[str, Any]


def send(connection: Connection, kind: str, **content: object) -> None:
    """`content` is plain data, with PIL images anywhere in it."""
    pictures = []

    def stand_in(picture: Image.Image) -> Message:
        pictures.append(picture)
        return {"picture mode": picture.mode, "size": picture.size}

    connection.send_bytes(json.dumps({"kind": kind, **content}, default=stand_in).encode())
    for picture in pictures:
        connection.send_bytes(picture.tobytes())


def receive(connection: Connection) -> Message:
    def restore(part: Message) -> object:
        if "picture mode" not in part:
            return part
        return Image.frombytes(part["picture mode"], part["size"], connection.recv_bytes())

    return json.loads(connection.recv_bytes(), object_hook=restore)
