"""A small, fast runtime for unified image models.

>>> omni_rt.generate("a red circle on a blue background").images[0].save("out.png")  # doctest: +SKIP
"""

from omni_models.errors import CheckpointError, EngineError, RequestError

from .engine import Engine
from .job import Job
from .results import Progress, Result
from .shortcut import close, generate

__all__ = [
    "CheckpointError",
    "Engine",
    "EngineError",
    "Job",
    "Progress",
    "RequestError",
    "Result",
    "close",
    "generate",
]
