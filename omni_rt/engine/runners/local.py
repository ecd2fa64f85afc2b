"""One rank, in this process. It loads the pipeline, steps it, times it, and retries if memory runs out."""

import gc
import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial

import torch
from PIL.Image import Image

from omni_models.errors import AllRanksError, CheckpointError, EngineError, RequestError
from omni_models.memory.advice import advise
from omni_models.memory.budget import Budget, available_bytes
from omni_models.memory.workspace import Workspace
from omni_models.request.options import Request
from omni_models.request.outputs import Output, Step
from omni_models.runtime.context import RuntimeContext
from omni_models.runtime.parallel import ProcessGroups
from omni_platforms import platform_of
from omni_platforms.collectives import DistributedProcessGroup, choose_collective_backend
from omni_rt.engine.errors import DeviceLostError, RanksOutOfSyncError
from omni_rt.engine.footprints import MemoryShare, advice_against_streaming, measure_share
from omni_rt.engine.plan import Plan
from omni_rt.engine.results import Progress, Result

from .base import Runner, RunnerInfo, StepGenerator
from .clock import StageClock

log = logging.getLogger("omni_rt")

MAX_OOM_RETRIES = 2
MIN_RETRY_MARGIN_BYTES = 2**31  # The last retry gets at least this much beyond the request's estimate.
MIB = 2**20


class LocalRunner(Runner):
    """With several ranks, torch.distributed must be initialised, and every rank must take the same steps."""

    def __init__(self, plan: Plan, device: torch.device, share: MemoryShare | None = None) -> None:
        """Without a `share`, it measures its own."""
        self._plan = plan
        self._device = device
        self._platform = platform_of(device)
        self._groups = ProcessGroups()  # These are the groups of a single rank, until `_load` connects.
        self._num_running = 0
        self._num_retrying = 0
        with self._on_device():
            attention_backend = plan.choose_attention(device)
            self._load(attention_backend, share)
        self.info = RunnerInfo(
            attention_backend=attention_backend,
            offload_summary=self._describe_offloading(),
            spare_bytes=self._budget.spare_bytes - self._budget.step_overhead,
            # A memory limit is not enforced on a CPU, so there no request is too large.
            max_workspace_bytes=self._budget.max_workspace if self._platform.has_own_memory else None,
        )

    def _load(self, attention_backend: str, share: MemoryShare | None) -> None:
        """A failure leaves the groups open, since closing them may wait for peers that do not know of it."""
        plan = self._plan
        if plan.parallel.world_size > 1:
            new_group = partial(DistributedProcessGroup, backend=choose_collective_backend(self._platform))
            self._groups = ProcessGroups.connect(plan.parallel, new_group)
        share = share or measure_share(plan, self._device)
        # Other programs may have taken some of the share since it was measured.
        self._free_bytes = min(share.device_bytes, available_bytes(self._platform, plan.memory_limit_bytes))
        self._budget = Budget(plan.memory_limit_bytes, plan.smaller_quantization, share.pinned_bytes)
        context = RuntimeContext(
            platform=self._platform,
            dtype=plan.dtype,
            attention_backend=attention_backend,
            groups=self._groups,
            quantization=plan.quantization,
            budget=self._budget,
            replica=plan.replica,
        )
        with torch.inference_mode(False):  # Weights must be ordinary tensors, which can be changed later.
            self._pipeline = plan.model.load(context, self._free_bytes, self._check_no_peer_failed)

    def _describe_offloading(self) -> str:
        summary = self._budget.describe()
        placement = self._budget.placement
        if placement is None or not placement.streams_steps:
            return summary
        advice = advice_against_streaming(self._plan, self._free_bytes)
        return f"{summary}. Some are copied at every step, which is slower; {advice}"

    def _check_no_peer_failed(self) -> None:
        """Under torchrun, a rank whose loading has failed answers this vote with True."""
        if self.any_rank(False):
            raise AllRanksError("another rank failed while loading")

    def close(self) -> None:
        del self._pipeline
        del self._budget
        gc.collect()  # Captured graphs must be gone before the groups whose collectives they hold.
        self._groups.close()
        self._platform.release_memory()

    def run(self, request: Request) -> StepGenerator:
        if self._num_running == 0:
            self._platform.reset_peak_memory()
        self._num_running += 1
        try:
            return (yield from self._run_with_retries(request))
        except (EngineError, CheckpointError) as error:
            # Unless every rank raised this error, the others have gone on and wait in a collective.
            world = self._groups.world
            if world.size > 1 and not isinstance(error, AllRanksError):
                raise RanksOutOfSyncError(f"rank {world.rank} failed: {error}") from error
            raise
        finally:
            self._num_running -= 1
            self._platform.after_request()

    def _run_with_retries(self, request: Request) -> StepGenerator:
        """Start the request again if it runs out of memory. Being seeded, it repeats its steps exactly."""
        num_reported = 0
        num_retries = 0
        while True:
            try:
                with closing(self._run_attempt(request, num_retries)) as attempt:
                    for _ in range(num_reported):
                        next(attempt)
                        yield None  # An earlier attempt has reported this step.
                    while True:
                        yield next(attempt)
                        num_reported += 1
            except StopIteration as finished:
                return finished.value
            except EngineError as error:
                if num_retries == MAX_OOM_RETRIES or not self._can_retry(error):
                    raise
            gc.collect()  # The error's traceback holds the attempt's tensors, on Python 3.12 in a cycle.
            log.warning("%s ran out of memory; making room, and starting the request again", self._device)
            num_retries += 1

    def _can_retry(self, error: EngineError) -> bool:
        is_out_of_memory = isinstance(error.__cause__, torch.OutOfMemoryError)
        # One rank of several cannot retry: the others are further on, and replay graphs that it would drop.
        return is_out_of_memory and self._groups.world.size == 1

    def _run_attempt(self, request: Request, num_retries: int) -> StepGenerator:
        """Step the pipeline on the device, and turn its steps and its output into what users see."""
        clock = StageClock()
        with closing(self._run_pipeline(request, num_retries)) as steps:
            while True:
                # The context ends before the yield, so that the user's callback runs outside it.
                with self._on_device():
                    start = self._platform.record_event()
                    try:
                        step = next(steps)
                    except StopIteration as finished:
                        output = finished.value
                        clock.flush()
                        break
                    end = self._platform.record_event()
                    clock.add_step(step.stage, start, end, with_other_requests=self._num_running > 1)
                yield self._to_progress(step) if step.is_reported else None
        return Result(
            images=output.images,
            seed=request.seed,
            request=request.options(),
            usage=output.usage,
            stage_durations=dict(clock.durations),
            peak_memory_mb=self._platform.peak_memory() / MIB,
            text=output.text,
            finish_reason=output.finish_reason,
            skipped_steps=output.skipped_steps,
        )

    def _run_pipeline(self, request: Request, num_retries: int) -> Generator[Step, None, Output]:
        """Make space for the request, then run it. As a generator, it does both inside the first step."""
        workspace = self._estimate_workspace(request)
        if num_retries == 0:
            # While another request is being retried, a new plan would take away the room made for it.
            if self._num_retrying == 0:
                self._budget.prepare(workspace)
            return (yield from self._pipeline.run(request))

        # The first retry gets the memory that a fresh engine would have: caches are dropped, and weights are
        # offloaded for what is still missing. If that fails too, the estimate itself was too low.
        missing_bytes = self._budget.reclaim()
        margin_bytes = 0 if num_retries == 1 else max(workspace.total, MIN_RETRY_MARGIN_BYTES)
        self._budget.prepare(
            workspace._replace(persistent=workspace.persistent + missing_bytes + margin_bytes)
        )
        self._num_retrying += 1
        try:
            return (yield from self._pipeline.run(request))
        finally:
            self._num_retrying -= 1

    def _estimate_workspace(self, request: Request) -> Workspace:
        model = self._plan.model
        try:
            return model.workspace(request, self._plan.dtype)
        except RequestError:  # A LoRA file has changed since it was checked. The pipeline will report that.
            return model.workspace(replace(request, lora=()), self._plan.dtype)

    def _to_progress(self, step: Step) -> Progress:
        preview = None if step.preview is None else partial(self._decode_preview, step.preview)
        return Progress(
            step.stage, step.step, step.total, step.text, _preview=preview, _ends_turn=step.ends_turn
        )

    def _decode_preview(self, decode: Callable[[], Image]) -> Image:
        """If the preview runs out of memory, drop the caches and try once more."""
        try:
            with self._on_device():
                return decode()
        except EngineError as error:
            if not self._can_retry(error):
                raise
        gc.collect()
        with self._on_device():
            self._budget.drop_caches()
            return decode()

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """Select the device, enforce the memory limit, and turn unexpected errors into `EngineError`s."""
        limit_bytes = self._plan.memory_limit_bytes
        try:
            memory_limit = nullcontext() if limit_bytes is None else self._platform.limited(limit_bytes)
            with self._platform.activated(), memory_limit, torch.inference_mode():
                yield
        except (RequestError, CheckpointError, EngineError):
            raise
        except torch.OutOfMemoryError as error:
            remedies = ["ask for a smaller picture or fewer sources", "close other programs on the device"]
            if limit_bytes is not None:
                remedies.append("raise memory_limit_gib")
            advice = advise(self._plan.smaller_quantization, *remedies)
            raise EngineError(f"{self._platform.device} ran out of memory; {advice}") from error
        except Exception as error:
            error_type = DeviceLostError if self._is_device_lost() else EngineError
            raise error_type(f"{type(error).__name__}: {error}") from error

    def _is_device_lost(self) -> bool:
        """After some faults, such as an illegal address, every later call fails. Others are reported once."""
        for _ in range(2):
            with suppress(RuntimeError):
                self._platform.synchronize()
                return False
        return True
