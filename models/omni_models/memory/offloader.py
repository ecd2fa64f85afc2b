"""Carrying out a `Placement`: bringing layers from the host to the device, ahead of the compute.

Each offloaded layer has a fixed slot in one shared buffer, so its weights' addresses never change and CUDA
graphs can hold them. Slots overlap. A hook before each module's `forward` makes sure that the bytes in the
slot are that layer's. It fetches the whole layer, so a weight's values can be trusted only from the first
`forward` in its layer until another layer of its group, or of another stage, runs. At other times, only its
shape and dtype can.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from omni_kernels._launch import cdiv
from omni_platforms import Platform

from .host_store import HostStore, Wait
from .offload_group import Layer, OffloadGroup
from .placement import NUM_STREAMING_SLOTS, Placement

# torch's allocator gets memory in multiples of this, and has a separate pool for tensors of up to half of it.
SEGMENT_BYTES = 2**21


class WeightOffloader:
    """To apply a placement, call `vacate` and then `occupy`. In between, the weights can be written."""

    def __init__(self, groups: Sequence[OffloadGroup], platform: Platform, store: HostStore) -> None:
        self._groups = groups
        self._platform = platform
        self._store = store
        self._layers = [layer for group in groups for layer in group.layers]
        self._swapped_layers: dict[str, list[Layer]] = {}  # by the group's name
        self._slots: dict[Layer, slice] = {}  # each offloaded layer's bytes in the shared buffer
        self._prefetches: dict[Layer, list[Layer]] = {}  # the layers to fetch when each one starts
        self._shared_buffer = torch.empty(0)
        # The layers now in the shared buffer, each with how to wait for it if it is still on its way.
        self._uploaded: dict[Layer, Wait | None] = {}
        self._has_hooks = False

    def vacate(self, placement: Placement) -> None:
        """Free the shared buffer, and move to the host every layer that will not be resident."""
        # Nothing may still be using the shared buffer: neither the compute, nor an upload that is on its way.
        self._platform.synchronize()
        for layer in list(self._uploaded):
            self._wait_for(layer)
        self._platform.synchronize()
        self._uploaded = {}
        self._shared_buffer = torch.empty(0)

        self._slots = {}
        offsets = Counter[str]()  # by stage: groups of one stage lie side by side in the shared buffer
        for group in self._groups:
            self._assign_slots(group, placement, offsets[group.stage])
            offsets[group.stage] += placement.shared_bytes_of(group)

        self._store.take(placement)
        self._platform.release_memory()

        # At the first load the resident layers are still on the meta device. Each gets one block, as the
        # allocator would round up each matrix by itself.
        for layer in self._layers:
            if not layer.has_values and not self._store.holds(layer):
                layer.point_at(self._device_buffer(layer.nbytes))

    def occupy(self, placement: Placement) -> None:
        """Allocate the shared buffer, and bring back the layers that have become resident."""
        self._shared_buffer = self._device_buffer(placement.shared_bytes)
        for layer in self._layers:
            if layer not in self._slots and self._store.holds(layer):
                self._store.give_back(layer, self._device_buffer(layer.nbytes))
        self._store.pin_from_files()
        for layer, slot in self._slots.items():
            layer.point_at(self._shared_buffer[slot])
        if placement.shared_bytes and not self._has_hooks:
            self._add_hooks()

    def swap_in(self, group_name: str) -> None:
        """Upload the group's swapped layers now. Replaying a graph runs no hooks that would."""
        for layer in self._swapped_layers.get(group_name, []):
            self._start_upload(layer)
            self._wait_for(layer)

    def _device_buffer(self, nbytes: int) -> Tensor:
        """The buffer fills its segment. A tensor in the spare end would keep it all once the layer left."""
        is_small = nbytes <= SEGMENT_BYTES // 2
        padded_bytes = nbytes if is_small else cdiv(nbytes, SEGMENT_BYTES) * SEGMENT_BYTES
        return torch.empty(padded_bytes, dtype=torch.uint8, device=self._platform.device)[:nbytes]

    def _assign_slots(self, group: OffloadGroup, placement: Placement, offset: int) -> None:
        streamed = placement.streamed_layers(group)
        swapped = placement.swapped_layers(group)
        self._swapped_layers[group.name] = swapped

        slot_numbers = {layer: index for index, layer in enumerate(swapped)}
        for index, layer in enumerate(streamed):
            slot_numbers[layer] = len(swapped) + index % NUM_STREAMING_SLOTS
        for layer, slot_number in slot_numbers.items():
            start = offset + slot_number * group.layer_bytes
            self._slots[layer] = slice(start, start + layer.nbytes)

        # In a repeated group, the last layers prefetch for the next pass.
        upcoming = streamed * 2 if group.repeated else list(streamed)
        for layer in group.layers:
            if layer in streamed:
                upcoming.pop(0)
            self._prefetches[layer] = self._fitting_beside(layer, upcoming)

    def _fitting_beside(self, layer: Layer, upcoming: Sequence[Layer]) -> list[Layer]:
        """The first of `upcoming`, for as long as they find a free slot while `layer` runs."""
        fitting: list[Layer] = []
        for candidate in upcoming:
            if any(self._overlap(candidate, other) for other in [layer, *fitting]):
                break
            fitting.append(candidate)
        return fitting

    def _overlap(self, first: Layer, second: Layer) -> bool:
        if first not in self._slots or second not in self._slots:
            return False
        first_slot = self._slots[first]
        second_slot = self._slots[second]
        return first_slot.start < second_slot.stop and second_slot.start < first_slot.stop

    def _add_hooks(self) -> None:
        for layer in self._layers:
            for module in {weight.module for weight in layer.weights}:
                module.register_forward_pre_hook(partial(self._before_forward, layer))
        self._has_hooks = True

    def _before_forward(self, layer: Layer, *_hook_arguments: object) -> None:
        if layer in self._slots:
            self._start_upload(layer)
            self._wait_for(layer)
        for upcoming in self._prefetches[layer]:
            self._start_upload(upcoming)

    def _start_upload(self, layer: Layer) -> None:
        if layer in self._uploaded:
            return
        for evicted in [other for other in self._uploaded if self._overlap(other, layer)]:
            self._wait_for(evicted)  # A prefetch that was never used could land after a copy from a file.
            del self._uploaded[evicted]
        self._uploaded[layer] = self._store.upload(layer, self._shared_buffer[self._slots[layer]])

    def _wait_for(self, layer: Layer) -> None:
        wait = self._uploaded[layer]
        if wait is not None:
            wait()
            self._uploaded[layer] = None
