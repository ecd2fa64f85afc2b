"""The same routes on Ray Serve, which routes between replicas and replaces those that die."""

from typing import Any

from fastapi import FastAPI
from ray import serve

from omni_models.errors import EngineError, RequestError

from .app import build_app
from .service import Service
from .settings import Settings

MOST_ONGOING_REQUESTS = 16
DRAIN_SECONDS = 600


@serve.ingress()
class Replica:
    def __init__(self, options: dict[str, Any]) -> None:
        self._service = Service(Settings.read(options))
        print(f"ready after {self._service.start()}")

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_app(self._service)

    def check_health(self) -> None:
        if not self._service.healthy:
            raise EngineError("the engine has stopped")

    def __del__(self) -> None:
        self._service.close()


def application(options: dict[str, Any]) -> Any:
    """An application builder. Its arguments are `model` and the options of `omni-rt serve`."""
    if options.keys() & {"host", "port"}:
        raise RequestError("host and port have no effect here: set them in Ray Serve's http_options")
    limits = {"max_ongoing_requests": MOST_ONGOING_REQUESTS, "graceful_shutdown_timeout_s": DRAIN_SECONDS}
    return serve.deployment(Replica, **limits).bind(options)
