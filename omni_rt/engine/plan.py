"""Everything that can be settled, or refused, before any weights load."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from omni_kernels.attention import BACKENDS, NAMES, choose_backend
from omni_models.errors import RequestError
from omni_models.families.base import ModelFamily
from omni_models.families.registry import open_model
from omni_models.memory.advice import advise, require_memory
from omni_models.request.validation import refuse_unknown
from omni_models.runtime.parallel import ParallelConfig
from omni_platforms import PLATFORMS, choose_devices, platform_of

from .launch import PARALLEL_SIZES, StartupBarrier, is_torchrun_rank, launched_ranks
from .options import DEFAULT_MAX_QUEUED_REQUESTS, check_engine_options, dummy_controlnet, weight_files
from .user_warnings import warn_caller

DEFAULT_MAX_NUM_SEQS = 8
GIB = 2**30
MAX_CPU_FALLBACK_BYTES = 2 * GIB  # In float32, each published model has over 50 GiB of weights.


@dataclass(frozen=True)
class Plan:
    """An engine's configuration, resolved: which model runs, on which devices, split in which way."""

    model: ModelFamily  # Its configs have been read, and its weights have not.
    parallel: ParallelConfig
    devices: list[torch.device]  # one for each of the engine's ranks on this machine, replica by replica
    dtype: torch.dtype
    options: dict[str, Any]  # the engine options that the user set, checked, as plain JSON values
    replica: int = 0  # which of the data-parallel replicas a runner is to load

    @classmethod
    def make(cls, model: object, options: Mapping[str, Any]) -> "Plan":
        """Check the user's model name and engine options, and resolve them."""
        try:
            return cls._make(model, options)
        except Exception as error:
            if is_torchrun_rank(options):
                StartupBarrier().report_failure(error)  # Otherwise the other ranks would wait for this one.
            raise

    @classmethod
    def _make(cls, model: object, unchecked_options: Mapping[str, Any]) -> "Plan":
        family, options = open_checked_model(model, unchecked_options)

        sizes = {axis: options.get(option, 1) for option, axis in PARALLEL_SIZES.items()}
        parallel = ParallelConfig(**sizes)
        family.check_parallel(parallel)

        try:
            num_ranks = options.get("data_parallel_size", 1) * parallel.world_size
            devices = _local_devices(options.get("device"), num_ranks)
        except ValueError as error:
            raise RequestError(str(error)) from None
        platform = platform_of(devices[0])
        if options.get("device") is None and platform.name == "cpu":
            _check_cpu_fallback(family)
        if warning := platform.setup_warning():
            warnings.warn(warning, stacklevel=1)
        quantization = options.get("quantization")
        if quantization is not None and quantization not in family.effective_quantizations:
            warn_caller(f"quantization={quantization!r} changes nothing: the file is quantized already")

        dtype = getattr(torch, options["dtype"]) if "dtype" in options else platform.default_dtype
        return cls(model=family, parallel=parallel, devices=devices, dtype=dtype, options=options)

    def to_dict(self) -> dict[str, Any]:
        """The whole plan as plain data, from which a worker process rebuilds it with `from_dict`."""
        checkpoint = self.model.checkpoint
        # Workers must open the very folder that was opened here. The user's name for it could mean another
        # by then: a link may be retargeted, and a branch on the hub may move. Dummy weights have no folder.
        model_name = checkpoint.name if checkpoint.folder is None else str(checkpoint.folder.resolve())
        # The folder already is the revision, and `open_model` refuses a revision for a folder.
        options = {name: value for name, value in self.options.items() if name != "revision"}
        options |= {component: str(file.path) for component, file in checkpoint.overrides.items()}
        return {
            "model": model_name,
            "parallel": self.parallel._asdict(),
            "devices": [str(device) for device in self.devices],
            "dtype": str(self.dtype).removeprefix("torch."),
            "options": options,
            "replica": self.replica,
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Plan":
        with warnings.catch_warnings(action="ignore"):  # The process that made the plan has shown them.
            family = _open_model(data["model"], data["options"])
        device_names = data["devices"]
        return cls(
            model=family,
            parallel=ParallelConfig(**data["parallel"]),
            devices=choose_devices(",".join(device_names), len(device_names)),
            dtype=getattr(torch, data["dtype"]),
            options=data["options"],
            replica=data["replica"],
        )

    def local_rank(self, rank: int) -> int:
        """Where a rank of this replica stands in `devices`."""
        return self.replica * self.parallel.world_size + rank

    @property
    def data_parallel_size(self) -> int:
        return self.options.get("data_parallel_size", 1)

    @property
    def quantization(self) -> str | None:
        return self.options.get("quantization")

    @property
    def smaller_quantization(self) -> str | None:
        """The mode to advise when memory is short, if any would help."""
        if self.quantization == "int4":
            return None
        mode = "fp8" if self.quantization is None else "int4"
        return mode if mode in self.model.effective_quantizations else None

    @property
    def memory_limit_bytes(self) -> int | None:
        limit_gib = self.options.get("memory_limit_gib")
        return None if limit_gib is None else int(limit_gib * GIB)

    @property
    def max_num_seqs(self) -> int:
        if is_torchrun_rank(self.options):
            # Each rank has a scheduler, and they take the same steps only if they run one request at a time.
            return 1
        return self.options.get("max_num_seqs", DEFAULT_MAX_NUM_SEQS)

    @property
    def max_queued_requests(self) -> int:
        return self.options.get("max_queued_requests", DEFAULT_MAX_QUEUED_REQUESTS)

    def check_weights(self) -> None:
        """Before several ranks load: check that this machine could hold them, then download and check."""
        host = platform_of(torch.device("cpu"))
        if not platform_of(self.devices[0]).has_own_memory:  # Otherwise weights can wait in files.
            bytes_per_rank = self.model.weight_bytes_per_rank(self.parallel, self.dtype, self.quantization)
            needed_bytes = bytes_per_rank * len(self.devices)
            advice = advise(self.smaller_quantization, "use a machine with more memory")
            require_memory(self.model.name, needed_bytes, host.total_memory(), "this machine", advice)
        self.model.check_weights()

    def choose_attention(self, device: torch.device) -> str:
        """Pick the attention backend. This runs kernels, so only the process that owns `device` calls it."""
        requested = self.options.get("attention_backend")
        if self.parallel.ring > 1:
            return self._ring_backend(requested, device)
        try:
            return choose_backend(requested, device, self.dtype, self.model.head_dim)
        except ValueError as error:
            raise RequestError(str(error)) from None

    def _ring_backend(self, requested: str | None, device: torch.device) -> str:
        """Ring attention needs the log-sum-exp, which only our own kernel and its reference return."""
        problem = BACKENDS["triton"].why_unusable(platform_of(device), self.dtype, self.model.head_dim)
        backend = "triton" if problem is None else "sdpa"
        if requested not in (None, backend):
            raise RequestError(
                f"with ring_degree, attention_backend must be {backend!r} on {device}, not {requested!r}"
            )
        return backend


def open_checked_model(
    model: object, unchecked_options: Mapping[str, Any]
) -> tuple[ModelFamily, dict[str, Any]]:
    """The part of planning that needs no device. Returns the model, and the checked options."""
    name = _model_name(model)
    options = _check_options(unchecked_options)
    return _open_model(name, options), options


def _model_name(model: object) -> str:
    if isinstance(model, str):
        return model
    if isinstance(model, os.PathLike):
        # Once it is absolute, Path("demo") cannot be taken for the built-in model or for a hub id.
        return os.path.abspath(model)  # noqa: PTH100 (it also removes `..`)
    raise RequestError(f"model must be a hub id, a folder or 'demo', not {model!r}")


def _check_options(unchecked_options: Mapping[str, Any]) -> dict[str, Any]:
    options = check_engine_options(unchecked_options)
    if "attention_backend" in options:
        refuse_unknown([options["attention_backend"]], NAMES, "attention_backend")
    if options.get("data_parallel_size", 1) > 1 and launched_ranks() > 1:
        raise RequestError("data_parallel_size starts its own workers, so run it without torchrun")
    sets_queue_limits = options.get("max_num_seqs", 1) > 1 or "max_queued_requests" in options
    if sets_queue_limits and is_torchrun_rank(options):
        raise RequestError(
            "under torchrun requests run in turn: leave out max_num_seqs and max_queued_requests"
        )
    return options


def _open_model(name: str, options: Mapping[str, Any]) -> ModelFamily:
    """Turn checked options into a model. The parent and its workers both call this, so they agree."""
    return open_model(
        name,
        revision=options.get("revision"),
        dummy=options.get("load_format") == "dummy",
        files=weight_files(options),
        dummy_controlnet=dummy_controlnet(options),
    )


def _local_devices(requested: str | None, world_size: int) -> list[torch.device]:
    """The devices of the engine's ranks on this machine, by local rank."""
    num_processes = launched_ranks()
    if num_processes == 1:
        return choose_devices(requested, world_size)
    if world_size == num_processes:
        return choose_devices(requested, int(os.environ["LOCAL_WORLD_SIZE"]))
    if world_size != 1:
        raise ValueError(f"torchrun started {num_processes} ranks, but the parallel sizes make {world_size}")

    # Each of torchrun's processes has a whole engine: on the device that it names, or else its local rank's.
    names_an_index = requested is not None and ":" in requested
    if names_an_index:
        return choose_devices(requested)
    devices = choose_devices(requested, int(os.environ["LOCAL_WORLD_SIZE"]))
    return [devices[int(os.environ["LOCAL_RANK"])]]


def _check_cpu_fallback(model: ModelFamily) -> None:
    """A model of real size seems to hang on a CPU, so it runs there only if the user asks for that."""
    if model.weight_bytes_per_rank(ParallelConfig(), torch.float32) <= MAX_CPU_FALLBACK_BYTES:
        return
    reasons = ""
    for platform in PLATFORMS:
        if reason := platform.why_absent():
            reasons += f"\n  {platform.name}: {reason}"
    raise RequestError(
        f"{model.checkpoint.name} needs a GPU or an NPU, and none can be used:{reasons}\n"
        "To run it on the CPU all the same, very slowly, set device='cpu' (--device cpu)\n"
        "To see what it needs on a card of 24 GiB, run omni-rt info MODEL --memory-limit-gib 24"
    )
