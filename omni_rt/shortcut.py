"""`omni_rt.generate()`: one call from prompt to picture, keeping the last engine for the next."""

import os
import threading
from collections.abc import Callable
from typing import Unpack

from .engine import Engine
from .options import Options, check_engine_options, check_request, split_options
from .results import Progress, Result

_lock = threading.RLock()
_kept: tuple[object, Engine] | None = None


def generate(
    prompt: str,
    *,
    model: str | os.PathLike[str] = "demo",
    on_progress: Callable[[Progress], object] | None = None,
    **options: Unpack[Options],
) -> Result:
    """Make pictures, taking the options of both `Engine` and `Engine.generate`.

    A second call with the same model and engine options loads nothing. `close()` frees the engine.
    """
    global _kept
    engine_options, request_options = split_options(options)
    key = (model, check_engine_options(engine_options))
    request = check_request(prompt, request_options)
    if kept := _kept:
        kept[1]._scheduler.refuse_to_wait_for_itself()
    with _lock:  # held to the end, or a call for another model would close this one's engine under it
        if _kept is None or _kept[0] != key or _kept[1].closed:
            from .plan import Plan

            plan = Plan.make(model, engine_options)
            plan.model.resolve(request)  # refuse a bad request before minutes of loading
            close()
            _kept = key, Engine._from_plan(plan)
        return _kept[1].generate(on_progress=on_progress, **request)


def close() -> None:
    """Free the engine that `generate()` keeps."""
    global _kept
    kept, _kept = _kept, None
    if kept is not None:
        kept[1].close()
