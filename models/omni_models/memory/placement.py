"""Deciding where each layer's weights live. There are three places, from fastest to slowest:

- *resident*: always on the device;
- *swapped*: on the host, and copied into a shared buffer once, when the layer's stage begins;
- *streamed*: on the host, and copied into the shared buffer every time that the layer runs.
"""

from collections import Counter
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from .offload_group import Layer, OffloadGroup

NUM_STREAMING_SLOTS = 2  # for each group: one layer runs while the next arrives


class WeightSizes(NamedTuple):
    """The device memory, in bytes, that the offloadable weights need at three levels of comfort."""

    minimum: int  # to run at all
    unstreamed: int  # to stream none of the groups that run at every step
    resident: int  # to move nothing


def _offload_order(layers: Sequence[Layer]) -> list[Layer]:
    """The order in which layers leave the device: each next one halves the longest run of those that stay.

    This spreads the streamed layers out, so that their copies overlap the other layers' compute. Since all
    placements share the order, going from one to another moves only the layers in which they differ.
    """
    order = list(layers[-1:])
    runs = [layers]  # each ends with a layer that is in `order`
    while len(order) < len(layers):
        longest = max(runs, key=len)
        middle = len(longest) // 2
        order.append(longest[middle - 1])
        runs.remove(longest)
        runs += [longest[:middle], longest[middle:]]
    return order


class Placement:
    """Fits `groups` into `max_bytes`, or else into the fewest that run. Earlier groups come first."""

    def __init__(self, groups: Sequence[OffloadGroup], max_bytes: float, allow_resident: bool = True) -> None:
        self.groups = groups
        # Every layer starts as streamed, and is promoted while there is room.
        self.num_resident = Counter[OffloadGroup]()
        self.num_swapped = Counter[OffloadGroup]()
        # Copying once a request, in place of once a step, gains the most, so it comes first.
        for group in groups:
            if group.repeated:
                self._promote_to_swapped(group, max_bytes)
        if allow_resident:
            for group in groups:
                self._promote_to_resident(group, max_bytes)

    @classmethod
    def weight_sizes(cls, groups: Sequence[OffloadGroup]) -> WeightSizes:
        resident = cls(groups, max_bytes=inf).device_bytes
        swapped = cls(groups, max_bytes=inf, allow_resident=False).device_bytes
        # A slot is as large as its group's largest layer, so uneven layers may take less room if resident.
        others = [group for group in groups if not group.repeated]
        repeated_resident = cls(others, max_bytes=0, allow_resident=False).device_bytes
        repeated_resident += sum(group.bytes_of(len(group.layers)) for group in groups if group.repeated)
        return WeightSizes(
            minimum=cls(groups, max_bytes=0).device_bytes,
            unstreamed=min(swapped, repeated_resident, resident),
            resident=resident,
        )

    def _promote_to_swapped(self, group: OffloadGroup, max_bytes: float) -> None:
        while self.num_streamed(group):
            if not self._try_change(group, max_bytes, resident=0, swapped=1):
                return

    def _promote_to_resident(self, group: OffloadGroup, max_bytes: float) -> None:
        # Uneven layers may fit all together, which needs no slots, although most of them would not.
        if self._try_change(group, max_bytes, resident=len(group.layers), swapped=-self.num_swapped[group]):
            return
        while self.num_resident[group] < len(group.layers):
            swapped = -1 if self.num_swapped[group] else 0  # the layer is a swapped one, while there are any
            if not self._try_change(group, max_bytes, resident=1, swapped=swapped):
                return

    def _try_change(self, group: OffloadGroup, max_bytes: float, resident: int, swapped: int) -> bool:
        """Add to the group's counts, if the result fits, or at least takes no more memory."""
        allowed_bytes = max(max_bytes, self.device_bytes)
        self.num_resident[group] += resident
        self.num_swapped[group] += swapped
        if self.device_bytes <= allowed_bytes:
            return True
        self.num_resident[group] -= resident
        self.num_swapped[group] -= swapped
        return False

    def num_streamed(self, group: OffloadGroup) -> int:
        return len(group.layers) - self.num_resident[group] - self.num_swapped[group]

    def streamed_layers(self, group: OffloadGroup) -> list[Layer]:
        streamed = _offload_order(group.layers)[: self.num_streamed(group)]
        return sorted(streamed, key=group.layers.index)

    def swapped_layers(self, group: OffloadGroup) -> list[Layer]:
        others = _offload_order(group.layers)[self.num_streamed(group) :]
        return sorted(others[: self.num_swapped[group]], key=group.layers.index)

    def offloaded_layers(self, group: OffloadGroup) -> list[Layer]:
        return self.swapped_layers(group) + self.streamed_layers(group)

    @property
    def streams_steps(self) -> bool:
        """Whether any weights are copied again at every step or token."""
        return any(group.repeated and self.num_streamed(group) for group in self.groups)

    def shared_bytes_of(self, group: OffloadGroup) -> int:
        num_slots = self.num_swapped[group] + min(self.num_streamed(group), NUM_STREAMING_SLOTS)
        return group.layer_bytes * num_slots

    @property
    def shared_bytes(self) -> int:
        """The size of the shared buffer. Stages take turns in it, so the largest stage decides."""
        by_stage = Counter[str]()
        for group in self.groups:
            by_stage[group.stage] += self.shared_bytes_of(group)
        return max(by_stage.values(), default=0)

    @property
    def device_bytes(self) -> int:
        return self.shared_bytes + sum(group.bytes_of(self.num_resident[group]) for group in self.groups)

    def describe_groups(self, prior_placement: "Placement") -> list[str]:
        """Say where each group is, unless all are resident. GLM-Image's prior is as in `prior_placement`."""
        if not self.shared_bytes:
            return []
        return [
            (prior_placement if group.stage == "prior" else self)._describe_group(group)
            for group in self.groups
            if group.layers
        ]

    def _describe_group(self, group: OffloadGroup) -> str:
        counts = {
            "on the device": self.num_resident[group],
            "swapped in for its stage": self.num_swapped[group],
            "streamed by layer": self.num_streamed(group),
        }
        parts = [
            f"{group.bytes_of(count) / 2**30:.1f} GiB {place}" for place, count in counts.items() if count
        ]
        return f"{group.name}: {', '.join(parts)}"
