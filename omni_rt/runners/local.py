"""One rank, in this process."""

import gc
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial

import torch
from PIL.Image import Image

from omni_models.context import Context, Groups
from omni_models.errors import CheckpointError, EngineError, NonFiniteError, RequestError
from omni_models.request import Request
from omni_platforms import platform_of
from omni_platforms.collectives import DistributedGroup, choose_collective_backend

from ..plan import Plan
from ..results import Progress, Result
from . import Broken, Runner


class LocalRunner(Runner):
    """With several ranks, torch.distributed must be up, and every rank must take the same steps."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._platform, self._groups = platform_of(device), Groups()
        with self._on_device():
            self.attention_backend = backend = plan.choose_attention(device)
            if plan.layout.ranks > 1:
                join = partial(DistributedGroup, backend=choose_collective_backend(self._platform))
                self._groups = Groups.connect(plan.layout, join)
            context = Context(self._platform, plan.dtype, backend, self._groups)
            try:
                with torch.inference_mode(False):
                    self._pipeline = plan.model.load(context)
            except BaseException:
                self._groups.close()
                raise

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        try:
            with self._platform.activated(), torch.inference_mode():
                yield
        except (RequestError, CheckpointError, EngineError):
            raise
        except torch.OutOfMemoryError as error:
            raise EngineError(
                f"{self._platform.device} ran out of memory; ask for a smaller picture, "
                "or split the model over more devices with tensor_parallel_size"
            ) from error
        except Exception as error:
            raise EngineError(f"{type(error).__name__}: {error}") from error

    def run(self, request: Request) -> Generator[Progress, None, Result]:
        try:
            return (yield from self._run(request))
        except EngineError as error:
            if self._groups.everyone.size > 1 and not isinstance(error, NonFiniteError):
                raise Broken(f"rank {self._groups.everyone.rank} failed: {error}") from error
            raise

    def _run(self, request: Request) -> Generator[Progress, None, Result]:
        durations: dict[str, float] = defaultdict(float)
        self._platform.reset_peak_memory()
        wait_for_previous = self._platform.fence()
        with closing(self._pipeline.run(request)) as steps:
            while True:
                started = time.perf_counter()
                with self._on_device():
                    try:
                        step = next(steps)
                    except StopIteration as finished:
                        output = finished.value
                        break
                    # The host stays a step ahead, so the device never idles, but catches up to time a stage.
                    wait = self._platform.fence()
                    (wait if step.step == step.total else wait_for_previous)()
                    wait_for_previous = wait
                durations[step.stage] += time.perf_counter() - started
                preview = None if step.preview is None else partial(self._draw, step.preview)
                yield Progress(step.stage, step.step, step.total, step.text, preview)
        peak = self._platform.peak_memory() / 2**20
        return Result(
            output.images,
            request.seed,
            request.options(),
            output.usage,
            dict(durations),
            peak,
            output.text,
            output.finish_reason,
        )

    def _draw(self, preview: Callable[[], Image]) -> Image:
        with self._on_device():
            return preview()

    def close(self) -> None:
        del self._pipeline
        gc.collect()  # recorded graphs must be gone before the groups whose collectives they hold
        self._groups.close()
        self._platform.release_memory()
