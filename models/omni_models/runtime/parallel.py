"""How the ranks divide the work, and the process groups that this makes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import torch

from omni_platforms import Platform
from omni_platforms.collectives import ProcessGroup

# The warm-up's messages are as large as a step's, since the size decides which buffers NCCL sets up.
WARM_UP_ELEMENTS = 2**22


class ParallelConfig(NamedTuple):
    """How many ranks each axis has. Ranks are neighbours along the first, which communicates the most."""

    tp: int = 1  # tensor parallelism splits the weights
    ulysses: int = 1  # Ulysses splits the tokens, and inside attention the heads
    ring: int = 1  # ring attention splits the tokens, and passes their keys round
    cfg: int = 1  # CFG parallelism splits the guidance branches

    @property
    def world_size(self) -> int:
        return prod(self)

    @property
    def num_head_shards(self) -> int:
        """How many ranks share out the attention heads."""
        return self.tp * self.ulysses

    def partition(self, axis: str) -> list[list[int]]:
        """Divide the ranks into groups whose members differ only along `axis`."""
        position = self._fields.index(axis)
        size = self[position]
        stride = prod(self[:position])
        first_ranks = [rank for rank in range(self.world_size) if rank // stride % size == 0]
        return [[first + index * stride for index in range(size)] for first in first_ranks]


@dataclass(frozen=True)
class ProcessGroups:
    """This rank's group along each axis of `ParallelConfig`, and the group of all ranks."""

    tp: ProcessGroup = field(default_factory=ProcessGroup)
    ulysses: ProcessGroup = field(default_factory=ProcessGroup)
    ring: ProcessGroup = field(default_factory=ProcessGroup)
    cfg: ProcessGroup = field(default_factory=ProcessGroup)
    world: ProcessGroup = field(default_factory=ProcessGroup)

    @classmethod
    def connect(
        cls, parallel: ParallelConfig, new_group: Callable[[list[list[int]]], ProcessGroup]
    ) -> "ProcessGroups":
        """`new_group` turns a partition of the ranks into this rank's group."""
        world = new_group([list(range(parallel.world_size))])
        groups = {}
        for axis, size in parallel._asdict().items():
            if size > 1:
                groups[axis] = world if size == parallel.world_size else new_group(parallel.partition(axis))
        return cls(**groups, world=world)

    @property
    def has_collectives_in_forward(self) -> bool:
        """Whether ranks meet inside a model's forward pass. CFG ranks meet only after it."""
        return self.world.size > self.cfg.size

    def warm_up(self, platform: Platform) -> int:
        """Use each collective once. Returns the bytes that their buffers took outside torch's allocator."""
        if self.world.size == 1:
            return 0
        free_before = platform.free_memory()
        message = torch.zeros(WARM_UP_ELEMENTS, device=platform.device)
        self.tp.all_reduce(message)
        self.ulysses.all_to_all(message.expand(self.ulysses.size, -1))
        self.ring.send_to_next(message)()
        for group in self._distinct_groups():
            group.all_gather(message)
        self.world.broadcast(message, 0)
        del message
        platform.synchronize()
        return max(free_before - platform.free_memory(), 0) if platform.has_own_memory else 0

    def _distinct_groups(self) -> list[ProcessGroup]:
        return list(dict.fromkeys(vars(self).values()))

    def close(self) -> None:
        for group in self._distinct_groups():
            group.close()
