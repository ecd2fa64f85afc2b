"""Schedule, run, record: one thread that steps through the queued requests, first come first served."""

import threading
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from omni_models.errors import EngineError

from .results import Progress, Result
from .runners import Broken, Runner

if TYPE_CHECKING:
    from omni_models.request import Request


class QueueFull(EngineError):
    """The request was refused, and may be submitted again later."""


class Load(NamedTuple):
    running: int
    waiting: int


class _Entry(NamedTuple):
    request: "Request"
    on_progress: Callable[[Progress], object] | None
    future: Future[Result]  # never marked as running, so that it can be cancelled at any time


def _preview_too_late() -> NoReturn:
    raise EngineError("preview() works only inside the on_progress call that was given this Progress")


def _fail(future: Future[Result], error: BaseException) -> None:
    with suppress(InvalidStateError):  # already cancelled or failed
        future.set_exception(error)


class Scheduler:
    def __init__(self, runner: Runner, most_queued: int) -> None:
        self._runner, self._most_queued = runner, most_queued
        self._queue: deque[_Entry] = deque()  # the first is the one running
        self._changed = threading.Condition()
        self._refusal: str | None = None
        self._may_be_stuck = False
        self._thread = threading.Thread(target=self._serve, name="omni_rt engine", daemon=True)
        self._thread.start()
        runner.on_silence(self._give_up, is_busy=lambda: bool(self._queue))

    @property
    def stopped(self) -> bool:
        return self._refusal is not None

    def load(self) -> Load:
        with self._changed:
            live = [not entry.future.done() for entry in self._queue]
        return Load(sum(live[:1]), sum(live[1:]))

    def _is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def refuse_to_wait_for_itself(self) -> None:
        if self._is_current_thread():
            raise EngineError("on_progress cannot wait for its own engine; submit() there, and wait outside")

    def submit(self, request: "Request", on_progress: Callable[[Progress], object] | None) -> Future[Result]:
        entry = _Entry(request, on_progress, Future())
        with self._changed:
            if self._refusal is not None:
                raise EngineError(self._refusal)
            if self.load().waiting >= self._most_queued:
                raise QueueFull(f"{self._most_queued} requests are waiting, which is max_queued_requests")
            self._queue.append(entry)
            self._changed.notify()
        return entry.future

    def close(self) -> None:
        for entry in self._stop("the engine is closed"):
            entry.future.cancel()
        self._runner.interrupt()
        while self._thread.is_alive() and not (self._is_current_thread() or self._may_be_stuck):
            self._thread.join(0.1)

    def _stop(self, refusal: str) -> list[_Entry]:
        with self._changed:
            self._refusal = self._refusal or refusal
            self._changed.notify()
            return list(self._queue)

    def _break(self, cause: str) -> None:
        refusal = f"the engine has stopped: {cause}"
        for entry in self._stop(refusal):
            _fail(entry.future, EngineError(refusal))

    def _give_up(self, cause: str) -> None:
        self._may_be_stuck = bool(self._queue)  # in a collective that will never finish
        self._break(cause)

    def _serve(self) -> None:
        with closing(self._runner):
            while self._wait_for_work():
                self._run(self._queue[0])
                with self._changed:
                    self._queue.popleft()

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self.stopped)
            return not self.stopped

    def _run(self, entry: _Entry) -> None:
        try:
            with closing(self._runner.run(entry.request)) as steps:
                while not self._runner.any_rank(entry.future.done()):
                    self._report(entry, next(steps))
            _fail(entry.future, EngineError("the request was cancelled, or failed, on another rank"))
        except StopIteration as finished:
            with suppress(InvalidStateError):
                entry.future.set_result(finished.value)
        except Broken as error:
            self._break(str(error))
        except Exception as error:
            for link in filter(None, (error, error.__cause__)):
                traceback.clear_frames(link.__traceback__)  # or the error would keep their tensors alive
            _fail(entry.future, error)

    def _report(self, entry: _Entry, progress: Progress) -> None:
        try:
            if entry.on_progress is not None:
                entry.on_progress(progress)
        except BaseException as error:  # even sys.exit(): it ends this request, not the engine's thread
            _fail(entry.future, error)
        if progress._preview is not None:
            progress._preview = _preview_too_late
