"""Everything that can be settled, and refused, before any weights load."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from omni_kernels.attention import NAMES, choose_backend
from omni_models.checkpoint.loading import require_room
from omni_models.context import Layout
from omni_models.errors import RequestError
from omni_models.model import Model
from omni_models.registry import open_model
from omni_models.validation import refuse_unknown
from omni_platforms import choose_devices, platform_of

from .launch import PARALLEL_SIZES, RollCall, joins_launched_ranks, launched_ranks
from .options import check_engine_options


def _devices(wanted: str | None, ranks: int) -> list[torch.device]:
    """Those of the ranks on this machine."""
    if launched_ranks() == 1:
        return choose_devices(wanted, ranks)
    if ranks not in (1, launched_ranks()):
        raise ValueError(f"torchrun started {launched_ranks()} ranks, but the parallel sizes make {ranks}")
    if ranks == 1 and wanted is not None and ":" in wanted:
        return choose_devices(wanted)
    local = choose_devices(wanted, int(os.environ["LOCAL_WORLD_SIZE"]))
    return local if ranks > 1 else [local[int(os.environ["LOCAL_RANK"])]]


@dataclass(frozen=True)
class Plan:
    model: Model
    layout: Layout
    devices: list[torch.device]
    dtype: torch.dtype
    attention_backend: str | None
    max_queued_requests: int = 256

    @classmethod
    def make(cls, model: object, given: Mapping[str, Any]) -> "Plan":
        try:
            return cls._make(model, given)
        except Exception as error:
            if joins_launched_ranks(given):
                RollCall().report_failure(error)  # or the other ranks would wait for this one
            raise

    @classmethod
    def _make(cls, model: object, given: Mapping[str, Any]) -> "Plan":
        if not isinstance(model, str | os.PathLike):
            raise RequestError(f"model must be a hub id, a folder or 'demo', not {model!r}")
        options = check_engine_options(given)
        if (backend := options.get("attention_backend")) is not None:
            refuse_unknown([backend], NAMES, "attention_backend")
        layout = Layout(*(options.get(size, 1) for size in PARALLEL_SIZES))
        name = model if isinstance(model, str) else os.path.abspath(model)  # noqa: PTH100 (never "demo")
        opened = open_model(name, options.get("revision"), options.get("load_format") == "dummy")
        opened.check_layout(layout)
        try:
            devices = _devices(options.get("device"), layout.ranks)
        except ValueError as error:
            raise RequestError(str(error)) from None
        dtype = (
            getattr(torch, options["dtype"]) if "dtype" in options else platform_of(devices[0]).default_dtype
        )
        return cls(
            opened,
            layout,
            devices,
            dtype,
            backend,
            options.get("max_queued_requests", cls.max_queued_requests),
        )

    def check_weights(self) -> None:
        """Before several ranks load: see that each device could hold its ranks, then download and check."""
        size = self.model.parameters_a_rank(self.layout) * self.dtype.itemsize
        for device, ranks in Counter(self.devices).items():
            require_room(self.model.checkpoint, size * ranks, device, platform_of(device).total_memory())
        self.model.check_weights()

    def choose_attention(self, device: torch.device) -> str:
        """Tries the backends on the device, so it is left to the process that will use it."""
        try:
            return choose_backend(self.attention_backend, device, self.dtype, self.model.head_dim)
        except ValueError as error:
            raise RequestError(str(error)) from None
