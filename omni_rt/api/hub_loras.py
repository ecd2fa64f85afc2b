"""Downloading the adapters that a request names as `owner/repo/file`.

Only Python and the command line come through here. The server and the playground never download one.
"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from omni_models.errors import CheckpointError, RequestError

if TYPE_CHECKING:
    from omni_models.families.base import ModelFamily


def download_loras(model: "ModelFamily", options: Mapping[str, Any]) -> dict[str, Any]:
    """Return checked `options` with a path in place of each adapter's name on the hub."""
    if "lora" not in options or not model.supports_lora:  # `model.resolve` will refuse it
        return dict(options)
    from omni_models.lora.files import resolve_lora  # It imports torch, which `import omni_rt` must not.

    try:
        loras = [(str(resolve_lora(name)), scale) for name, scale in options["lora"]]
    except CheckpointError as error:
        raise RequestError(f"lora: {error}") from None
    for path, _ in loras:
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists can raise)
            raise RequestError(f"lora: {path} is missing; name one on the hub as owner/repo/file")
    return {**options, "lora": loras}
