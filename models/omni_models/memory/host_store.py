"""`HostStore`: where layers wait while they are off the device."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from math import inf

import torch
from torch import Tensor

from omni_platforms import Platform

from .file_store import FileStore
from .host_plan import HostPlan, pinnable_bytes, plan_host
from .offload_group import Layer
from .origins import Origins
from .placement import Placement
from .weight_cache import ROOT_VARIABLE, free_disk_bytes

NUM_THREADS = 8  # pinning pages and checking the cache are both slow on one

Wait = Callable[[], None]  # makes the device's further work wait for a copy


class HostStore:
    """Holds each layer's bytes as they run (sharded, fused, quantized), so an upload only copies.

    They are in pinned memory, from which the device copies while it computes, or else in files.
    """

    def __init__(
        self, platform: Platform, origins: Origins, model_name: str, max_pinned_bytes: float = inf
    ) -> None:
        """`max_pinned_bytes` is this rank's share of the host. It never pins more than is free."""
        self.plan = HostPlan(pinned=[], in_files=[])
        self._platform = platform
        self._origins = origins
        self._max_pinned_bytes = max_pinned_bytes
        self._copy = platform.copier()
        self._pinned: dict[Layer, Tensor] = {}
        self._files = FileStore(platform, origins, model_name)
        self._in_files: set[Layer] = set()

    def holds(self, layer: Layer) -> bool:
        return layer in self._pinned or layer in self._in_files

    def _plan_for(self, placement: Placement) -> HostPlan:
        # Other programs may have taken some of the memory since the start.
        present_limit = sum(layer.nbytes for layer in self._pinned) + pinnable_bytes()
        return plan_host(placement, self._origins, min(self._max_pinned_bytes, present_limit))

    def why_no_room(self, placement: Placement) -> str | None:
        in_files = self._plan_for(placement).in_files
        needed_bytes = sum(self._files.bytes_to_write(layer) for layer in in_files)
        if needed_bytes == 0:
            return None
        folder = self._files.cache_folder
        free_bytes = free_disk_bytes(folder)
        if needed_bytes <= free_bytes:
            return None
        return (
            f"{needed_bytes / 2**30:.1f} GiB of the weights fit neither the device nor the host's memory, "
            f"and {folder} ({ROOT_VARIABLE}) has {free_bytes / 2**30:.1f} GiB free"
        )

    def take(self, placement: Placement) -> None:
        """Hold every layer that is not to be resident. Afterwards no held layer has memory on the device."""
        for layer, buffer in self._pinned.items():
            layer.point_at(buffer)
        for layer in self._in_files:
            layer.point_at_nothing()

        plan = self._plan_for(placement)
        leaving_device = [layer for layer in plan.pinned if not self.holds(layer)]
        with ThreadPoolExecutor(NUM_THREADS) as pool:
            list(pool.map(self._move_to_files, plan.in_files))  # first, as it may free pinned memory
            list(pool.map(self._pin, leaving_device))
        self.plan = plan

    def pin_from_files(self) -> None:
        """Finish the plan of `take`. It counts on the memory of the layers that are given back in between."""
        with ThreadPoolExecutor(NUM_THREADS) as pool:
            list(pool.map(self._pin, [layer for layer in self.plan.pinned if layer in self._in_files]))

    def _move_to_files(self, layer: Layer) -> None:
        # Unpinning on a new thread would otherwise start a context on device 0.
        with self._platform.activated():
            self._files.add(layer)
            layer.point_at_nothing()
            self._in_files.add(layer)
            self._pinned.pop(layer, None)

    def _pin(self, layer: Layer) -> None:
        with self._platform.activated():
            buffer = self._platform.pinned(layer.nbytes)
        if layer in self._in_files:
            self._files.read(layer, buffer)
        layer.point_at(buffer, copy=True)
        self._pinned[layer] = buffer
        self._in_files.discard(layer)

    def needs_filling(self, layer: Layer) -> bool:
        """At the first load: whether some of a layer that waits in files is in none yet."""
        return not self._files.has(layer)

    @contextmanager
    def filling(self, layer: Layer) -> Iterator[None]:
        """Lend such a layer memory, in which to fill it. Afterwards it is written to the cache."""
        layer.point_at(torch.empty(layer.nbytes, dtype=torch.uint8))
        yield
        self._move_to_files(layer)

    def upload(self, layer: Layer, target: Tensor) -> Wait:
        """Start copying a layer to `target` on the device, after the work that is already queued."""
        if layer in self._pinned:
            return self._copy(target, self._pinned[layer])
        self._files.upload(layer, target)
        return lambda: None  # those copies are in the compute's own queue

    def give_back(self, layer: Layer, target: Tensor) -> None:
        """Make a layer resident in `target`."""
        if layer in self._pinned:
            target.copy_(self._pinned[layer])
        else:
            self._files.upload(layer, target)
        layer.point_at(target)
        self._pinned.pop(layer, None)
        self._in_files.discard(layer)

    def describe(self) -> str:
        files = self.plan.describe_files(self._files.cache_folder)
        return files and f"The host's memory is short, so it {files}"
