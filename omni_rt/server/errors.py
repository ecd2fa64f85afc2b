"""From any exception to a status and an error in OpenAI's shape."""

import logging
import re
from http import HTTPStatus

from starlette.exceptions import HTTPException

from omni_models.errors import EngineError, RequestError

from ..scheduler import QueueFull
from .fields import Fields
from .replies import Json
from .run import Cancelled
from .service import Service, Unavailable

log = logging.getLogger("omni_rt")


def error_body(status: int, message: str, field: str | None = None) -> Json:
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    return {"error": {"message": message, "type": kind, "param": field, "code": status}}


def explain(error: Exception, fields: Fields, service: Service) -> Json:
    settings = service.settings
    match error:
        case HTTPException():
            return error_body(error.status_code, error.detail)
        case RequestError():
            # Clients know neither folder, and a word in the model's name could pass for a field.
            message = str(error).replace(f"{settings.lora_dir}/", "")
            model = rf"(?<!\S){re.escape(service.model.checkpoint.name)}(?=[ ,])"
            message = re.sub(model, "this server", message)
            return error_body(400, *fields.blame(message))
        case QueueFull():
            return error_body(429, str(error))
        case Unavailable() | Cancelled():
            return error_body(503, str(error))
        case EngineError():
            log.error("a request failed: %s", error)
            return error_body(500 if service.healthy else 503, str(error))
    log.error("a request failed", exc_info=error)
    return error_body(500, "the request failed; the server's log says why")
