"""The engine: one loaded model, and the requests that wait for it."""

import logging
import os
import sys
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Self, Unpack

from omni_models.errors import RequestError

from .fork import claim_process, is_forked_child, refuse_forked_child
from .job import Job
from .options import EngineOptions, RequestOptions, check_request
from .policy import Limits, cost_of
from .results import Progress, Result
from .scheduler import Scheduler

if TYPE_CHECKING:
    from omni_models.request import Request

    from .plan import Plan

log = logging.getLogger("omni_rt")


def _warn_caller(note: str) -> None:
    """Point the warning at the user's line, however deep in this package we are."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(note, stacklevel=level)


class Engine:
    """Loads `model` (a hub id, a folder or "demo") and runs requests, several at a time where that pays.

    Safe to share between threads. Use it as a context manager, or call `close()`.
    """

    def __init__(self, model: str | os.PathLike[str] = "demo", **options: Unpack[EngineOptions]) -> None:
        claim_process()
        from .plan import Plan  # torch takes seconds to import, so `import omni_rt` leaves it for now

        self._start(Plan.make(model, options))

    @classmethod
    def _from_plan(cls, plan: "Plan") -> Self:
        claim_process()
        engine = cls.__new__(cls)
        engine._start(plan)
        return engine

    def _start(self, plan: "Plan") -> None:
        from .runners.start import start_runner

        runner = start_runner(plan)
        self._model, self._dtype = plan.model, plan.dtype
        self._max_workspace = runner.max_workspace
        self._scheduler = Scheduler(runner, Limits(plan.most_running, plan.most_queued, runner.spare_memory))
        self._close = weakref.finalize(self, self._scheduler.close)  # also runs at exit
        self.attention_backend: str = runner.attention_backend
        devices = ", ".join(map(str, plan.devices))
        log.info("%s on %s, with %s attention", plan.model.checkpoint.name, devices, self.attention_backend)
        if runner.placement:
            _warn_caller(f"to fit in memory, some weights wait on the host. {runner.placement}")

    def submit(
        self,
        prompt: str,
        *,
        on_progress: Callable[[Progress], object] | None = None,
        **options: Unpack[RequestOptions],
    ) -> Job:
        """Check a request and queue it. `on_progress` runs on the engine's thread, so keep it short."""
        refuse_forked_child()
        if on_progress is not None and (not callable(on_progress) or iscoroutinefunction(on_progress)):
            raise RequestError(f"on_progress must be a function, and not an async one; got {on_progress!r}")
        request, notes = self._model.resolve(check_request(prompt, options))
        for note in notes:
            _warn_caller(note)
        return Job(self._queue(request, on_progress), self)

    def _queue(
        self, request: "Request", on_progress: Callable[[Progress], object] | None = None
    ) -> Future[Result]:
        workspace = self._model.workspace(request, self._dtype)
        if self._max_workspace is not None and workspace.minimum > self._max_workspace:
            raise RequestError(
                f"this request needs {workspace.minimum / 2**30:.2f} GiB of the device's memory beside the "
                f"weights, and at most {max(self._max_workspace, 0) / 2**30:.2f} GiB is free or within "
                "memory_limit_gib; ask for a smaller picture, fewer sources or no guidance"
            )
        cost = cost_of(request, self._model.most_tokens(request))
        return self._scheduler.submit(request, on_progress, cost, workspace.total)

    def generate(
        self,
        prompt: str,
        *,
        on_progress: Callable[[Progress], object] | None = None,
        **options: Unpack[RequestOptions],
    ) -> Result:
        """Submit a request and wait for it. Ctrl-C cancels it and leaves the engine usable."""
        self._scheduler.refuse_to_wait_for_itself()
        job = self.submit(prompt, on_progress=on_progress, **options)
        try:
            return job.result()
        finally:
            job.cancel()

    @property
    def closed(self) -> bool:
        """True after `close()`, after a failure that the engine cannot recover from, or in a forked child."""
        return self._scheduler.stopped or is_forked_child()

    def close(self) -> None:
        """Cancel unfinished requests, stop any workers and free the weights."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
