"""A handle on a submitted request."""

from collections.abc import Generator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from .fork import refuse_forked_child
from .results import Result

if TYPE_CHECKING:
    from .engine import Engine


class Job:
    """Made by `Engine.submit`. Wait with `result()`, or `await` it."""

    def __init__(self, future: Future[Result], engine: "Engine") -> None:
        self._future = future
        self._engine = engine  # an engine closes when nothing refers to it

    def result(self, timeout: float | None = None) -> Result:
        """Raises the request's error, `concurrent.futures.CancelledError`, or `TimeoutError`."""
        refuse_forked_child()
        if timeout is None and not self.done():
            self._engine._scheduler.refuse_to_wait_for_itself()
        return self._future.result(timeout)

    def done(self) -> bool:
        refuse_forked_child()
        return self._future.done()

    def cancel(self) -> bool:
        """Stop the request, within a step if it is running. False if it had already finished."""
        refuse_forked_child()
        return self._future.cancel()

    def __await__(self) -> Generator[Any, None, Result]:
        import asyncio  # a sixth of the time that `import omni_rt` would take

        refuse_forked_child()
        # As a generator, this method keeps the job alive while it waits, and so the engine.
        return (yield from asyncio.wrap_future(self._future).__await__())
