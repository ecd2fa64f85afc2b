"""One rank, in this process."""

import gc
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from PIL.Image import Image

from omni_models.context import Context, Groups
from omni_models.errors import CheckpointError, EngineError, RequestError, SharedError
from omni_models.memory.budget import Budget, find_room
from omni_models.request import Output, Request, Step
from omni_platforms import platform_of
from omni_platforms.collectives import DistributedGroup, choose_collective_backend

from ..plan import Plan
from ..results import Progress, Result
from . import Broken, Runner
from .clock import StageClock


class LocalRunner(Runner):
    """With several ranks, torch.distributed must be up, and every rank must take the same steps."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._platform, self._groups = platform_of(device), Groups()
        self._plan, self._budget, self._running = plan, Budget(), 0
        with self._on_device():
            self.attention_backend = backend = plan.choose_attention(device)
            if plan.layout.ranks > 1:
                join = partial(DistributedGroup, backend=choose_collective_backend(self._platform))
                self._groups = Groups.connect(plan.layout, join)
            quantization = plan.options.get("quantization")
            context = Context(self._platform, plan.dtype, backend, self._groups, quantization, self._budget)
            room = find_room(self._platform, plan.memory_limit, sharers=plan.devices.count(device))
            # A failure leaves the groups open: closing may wait for peers that have not yet heard of it.
            with torch.inference_mode(False):
                self._pipeline = plan.model.load(context, room, self._check_peers)
        self.placement, self.spare_memory = self._budget.describe(), self._budget.spare

    def _check_peers(self) -> None:
        if self.any_rank(False):
            raise SharedError("another rank failed while loading")

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        platform, limit = self._platform, self._plan.memory_limit
        try:
            with (
                platform.activated(),
                nullcontext() if limit is None else platform.limited(limit),
                torch.inference_mode(),
            ):
                yield
        except (RequestError, CheckpointError, EngineError):
            raise
        except torch.OutOfMemoryError as error:
            self._budget.drop_caches()
            raise EngineError(
                f"{platform.device} ran out of memory; ask for a smaller picture or fewer sources, use "
                "quantization='fp8', or set memory_limit_gib to what other programs leave free"
            ) from error
        except Exception as error:
            raise EngineError(f"{type(error).__name__}: {error}") from error

    def run(self, request: Request) -> Generator[Progress, None, Result]:
        if not self._running:
            self._platform.reset_peak_memory()
        self._running += 1
        try:
            return (yield from self._run(request))
        except EngineError as error:
            if self._groups.everyone.size > 1 and not isinstance(error, SharedError):
                raise Broken(f"rank {self._groups.everyone.rank} failed: {error}") from error
            raise
        finally:
            self._running -= 1

    def _steps(self, request: Request) -> Generator[Step, None, Output]:
        try:
            need = self._plan.model.workspace(request, self._plan.dtype)
        except RequestError:  # a file has changed since it was checked, which the pipeline will report
            need = self._plan.model.workspace(replace(request, lora=()), self._plan.dtype)
        self._budget.prepare(need)
        return (yield from self._pipeline.run(request))

    def _run(self, request: Request) -> Generator[Progress, None, Result]:
        clock = StageClock()
        with closing(self._steps(request)) as steps:
            while True:
                with self._on_device():
                    start = self._platform.fence()
                    try:
                        step = next(steps)
                    except StopIteration as finished:
                        output = finished.value
                        clock.catch_up()
                        break
                    clock.add(step.stage, start, self._platform.fence(), in_company=self._running > 1)
                preview = None if step.preview is None else partial(self._draw, step.preview)
                yield Progress(step.stage, step.step, step.total, step.text, preview)
        peak = self._platform.peak_memory() / 2**20
        return Result(
            output.images,
            request.seed,
            request.options(),
            output.usage,
            dict(clock.durations),
            peak,
            output.text,
            output.finish_reason,
            output.skipped_steps,
        )

    def _draw(self, preview: Callable[[], Image]) -> Image:
        with self._on_device():
            return preview()

    def close(self) -> None:
        del self._pipeline, self._budget
        gc.collect()  # recorded graphs must be gone before the groups whose collectives they hold
        self._groups.close()
        self._platform.release_memory()
