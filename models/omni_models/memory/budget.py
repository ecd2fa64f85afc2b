"""Sharing one device's memory between the weights, the running request, and caches.

Before each request, `Budget.prepare` gives the request its `Workspace` and the weights what is left. As
memory gets shorter, it takes these measures in order:

1. Weights move to the host, for as long as nothing that runs at every step has to be streamed.
2. The VAE works in smaller and smaller tiles.
3. Steps run without a CUDA graph, if its memory is enough to avoid streaming without tiles.
4. Weights are streamed at every step. `placement.py` explains the terms.

Caches (CUDA graphs, idle KV caches, prefixes, loaded LoRAs) use what is spare, and go when it is needed.

The budget plans for the latest request only. That is safe because the engine's policy lets requests run
together only if they fit in `spare_bytes`, where none of them needs any of these measures.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import inf
from weakref import WeakMethod

import torch

from omni_models.errors import EngineError
from omni_platforms import Platform
from omni_platforms.collectives import ProcessGroup

from .advice import advise
from .host_store import HostStore
from .offload_group import OffloadGroup
from .offloader import WeightOffloader
from .placement import Placement, WeightSizes
from .split import Split, must_defer, prior_weight_bytes, split_memory
from .workspace import Workspace

# Weights come back from the host only for a gain of this share of the memory: moving them takes seconds.
MIN_GAIN_TO_MOVE = 0.1


def available_bytes(platform: Platform, limit: int | None, ranks_on_device: int = 1) -> int:
    """The memory that one rank may still take. A limit counts all that the process has reserved."""
    free = platform.free_memory() // ranks_on_device
    return free if limit is None else min(free, limit - platform.reserved_memory())


class Budget:
    """Until `loading` has been entered, it sets no bounds and moves nothing."""

    # `loading` sets these.
    _groups: Sequence[OffloadGroup]
    _platform: Platform
    _world: ProcessGroup
    _store: HostStore
    _offloader: WeightOffloader
    _default_workspace: Workspace
    _total_bytes: int  # what the offloadable weights and the requests share
    _weight_sizes: WeightSizes

    def __init__(
        self, limit: int | None = None, smaller_quantization: str | None = None, max_pinned_bytes: float = inf
    ) -> None:
        """`limit` is the user's option. `smaller_quantization` is only what an error advises."""
        self.max_pinned_bytes = max_pinned_bytes  # this rank's share of the host's memory
        self.limit = limit
        self.smaller_quantization = smaller_quantization
        self.placement: Placement | None = None
        self.spare_bytes = 0  # beside all the weights; negative if they do not fit
        self.max_workspace = 0  # the largest `Workspace.minimum` that can run, with all weights offloaded
        self.step_overhead = 0  # added to every request's `Workspace.step`
        self.feature_map_bytes: float = inf  # past this, the VAE must tile
        self.captures_steps = True  # whether there is room for a graph of a denoising step at all
        self.is_crowded = False  # whether a denoising step's new graph must replace the older ones

        self._workspace = Workspace()  # of the latest request
        self._deferred_workspace: Workspace | None = None  # see `prepare`
        self._weight_bytes: int | None = None  # what `placement` was fitted to; None if applying it failed
        self._max_reserved_bytes: float = inf
        self._has_new_graphs = False
        self._capture_failed = False
        self._cache_droppers: list[WeakMethod[Callable[[], None]]] = []

    @contextmanager
    def loading(
        self,
        groups: Sequence[OffloadGroup],
        total_bytes: int,
        default_workspace: Workspace,
        platform: Platform,
        world: ProcessGroup,
        store: HostStore,
    ) -> Iterator[None]:
        """Place the weights for a request with default options. Fill the weights inside this block.

        `total_bytes` is what the offloadable weights and the requests share.
        """
        self._groups = groups
        self._platform = platform
        self._world = world
        self._store = store
        self._offloader = WeightOffloader(groups, platform, store)
        self._default_workspace = self._with_overhead(default_workspace)

        # Ranks must agree on what is streamed, as that decides what they capture. All take the worst case.
        local = torch.tensor([total_bytes, *Placement.weight_sizes(groups)], device=platform.device)
        by_rank = world.all_gather(local)
        self._total_bytes = int(by_rank[:, 0].min())
        self._weight_sizes = WeightSizes(*by_rank[:, 1:].amax(0).tolist())
        self.spare_bytes = self._total_bytes - self._weight_sizes.resident
        self.max_workspace = self._total_bytes - self._weight_sizes.minimum - self.step_overhead

        with self._moving_weights(self._split(self._default_workspace).weight_bytes) as placement:
            yield
        unused_bytes = self._total_bytes - placement.device_bytes
        self._max_reserved_bytes = min(platform.reserved_memory() + unused_bytes, self.limit or inf)

    # Making room for a request.

    def prepare(self, workspace: Workspace) -> None:
        """Make room for a request, or at first only for its prior: the language model before denoising."""
        workspace = self._with_overhead(workspace)
        self._deferred_workspace = None
        weight_bytes = self._split(workspace).weight_bytes
        if must_defer(weight_bytes, self._weight_sizes, workspace):
            # The host is checked now, so that a refusal comes before the prior's work.
            self._check_host_has_room(Placement(self._groups, weight_bytes))
            self._deferred_workspace = workspace
            workspace = workspace.for_prior
        self._make_room(workspace)

    def after_prior(self) -> None:
        """Make the room that `prepare` deferred, if any."""
        workspace = self._deferred_workspace
        if workspace is not None:
            self._deferred_workspace = None
            self._make_room(workspace)

    def reclaim(self) -> int:
        """After running out of memory, drop the caches. Returns how many planned bytes are still missing.

        Other requests or other programs hold those, or they are lost to fragmentation.
        """
        assert self.placement is not None
        self.drop_caches()
        planned_bytes = self._total_bytes - self.placement.device_bytes
        return max(planned_bytes - available_bytes(self._platform, self.limit), 0)

    def _with_overhead(self, workspace: Workspace) -> Workspace:
        return workspace._replace(step=workspace.step + self.step_overhead)

    def _split(self, workspace: Workspace) -> Split:
        return split_memory(self._total_bytes, self._weight_sizes, workspace)

    def _make_room(self, workspace: Workspace) -> None:
        split = self._split(workspace)
        must_tile = split.feature_map_bytes < workspace.feature_maps
        self.feature_map_bytes = split.feature_map_bytes if must_tile else inf
        self.captures_steps = split.captures_steps

        # A small request brings back no more weights than a default one has room for, since the next request
        # would only move them out again. The exception is bringing back enough to stop streaming.
        default_weight_bytes = self._split(self._default_workspace).weight_bytes
        weight_bytes = min(split.weight_bytes, max(default_weight_bytes, self._weight_sizes.unstreamed))
        if self._should_move_weights(weight_bytes):
            self._move_weights(weight_bytes)
        self._review_caches(workspace._replace(feature_maps=split.feature_map_bytes))

    def _should_move_weights(self, weight_bytes: int) -> bool:
        if self._weight_bytes is None:
            return True
        gain = weight_bytes - self._weight_bytes
        if gain < 0:  # the request needs the memory
            return True
        is_streaming = self._weight_bytes < self._weight_sizes.unstreamed
        return gain > (0 if is_streaming else MIN_GAIN_TO_MOVE * self._total_bytes)

    def _move_weights(self, weight_bytes: int) -> None:
        with self._moving_weights(weight_bytes):
            pass  # they are already filled

    @contextmanager
    def _moving_weights(self, weight_bytes: int) -> Iterator[Placement]:
        """Apply a new placement. Inside the block each weight is in its home, where it can be filled."""
        placement = Placement(self._groups, weight_bytes)
        self._check_host_has_room(placement)
        self._weight_bytes = None
        self.placement = placement
        self.drop_caches()  # graphs hold the weights' old addresses
        with torch.inference_mode(False):
            self._offloader.vacate(placement)
            yield placement
            self._offloader.occupy(placement)
        self._weight_bytes = weight_bytes

    def _check_host_has_room(self, placement: Placement) -> None:
        shortage = self._store.why_no_room(placement)
        if shortage is None:
            return
        remedies = ["free some of that disk or of the host's memory"]
        if self.placement is not None:
            remedies.append("ask for a smaller picture")
        if self.limit is not None:
            remedies.append("raise memory_limit_gib")
        raise EngineError(f"{shortage}; {advise(self.smaller_quantization, *remedies)}")

    # Caches.

    def register_cache(self, drop: Callable[[], None]) -> None:
        """`drop` is a method that frees something that can be made again."""
        self._cache_droppers.append(WeakMethod(drop))  # a context may outlive the models built on it

    @property
    def unused_bytes(self) -> int:
        """What neither the weights nor the latest request need. It is the same on every rank."""
        return max(self.spare_bytes - self._workspace.total, 0)

    def drop_caches(self) -> None:
        for reference in self._cache_droppers:
            drop = reference()
            if drop is not None:
                drop()
        if self.placement is not None:
            self._platform.release_memory()

    def before_caching(self, max_cache_bytes: int) -> None:
        """Call before adding to a cache. If it has no room for its full size, all caches are dropped."""
        if self.spare_bytes < self._workspace.total + max_cache_bytes:
            self.drop_caches()

    def before_capture(self) -> None:
        """Make room for a graph now: during a capture, the allocator cannot free the blocks it has cached."""
        self._has_new_graphs = True
        if self.placement is not None:
            self._release_unless_free(self._workspace.step)

    def after_failed_capture(self) -> None:
        """Have the next request start without the caches, so that it may find room for its graphs."""
        self._capture_failed = True

    def _review_caches(self, workspace: Workspace) -> None:
        """Drop the caches if they leave the request too little, as graphs of many shapes come to do."""
        previous = self._workspace
        self._workspace = workspace
        must_drop = self._capture_failed
        if self._has_new_graphs or workspace != previous:
            # What is reserved now includes the previous request's graph and its persistent tensors.
            graph_growth = max(workspace.step - previous.step, 0)
            persistent_growth = max(workspace.persistent - previous.persistent, 0)
            needed_bytes = workspace.transient + graph_growth + persistent_growth
            must_drop = must_drop or not self._has_room_for(needed_bytes)
            # To keep older graphs, there must be room for all of this request and a second graph:
            # it may capture one for its guided steps, and one for the others.
            self.is_crowded = not self._has_room_for(workspace.total + workspace.step)
        self._has_new_graphs = False
        self._capture_failed = False

        # Ranks must all capture or all replay, so they decide together.
        self.is_crowded = self._world.any(self.is_crowded, self._platform.device)
        if self._world.any(must_drop, self._platform.device):
            self.drop_caches()

    def _has_room_for(self, nbytes: int) -> bool:
        self._release_unless_free(nbytes)
        return self._unreserved_bytes() >= nbytes

    def _release_unless_free(self, nbytes: int) -> None:
        """Free the allocator's unused blocks, but only if needed, as that waits for the device."""
        if self._unreserved_bytes() < nbytes:
            self._platform.release_memory()

    def _unreserved_bytes(self) -> float:
        return self._max_reserved_bytes - self._platform.reserved_memory()

    # Where the weights are.

    def describe(self) -> str:
        """Say where the weights are after loading, for the user. It is empty if all of them are resident."""
        if self.placement is None:
            return ""
        weight_bytes = prior_weight_bytes(self._total_bytes, self._weight_sizes, self._default_workspace)
        prior_placement = Placement(self._groups, weight_bytes)
        groups = "; ".join(self.placement.describe_groups(prior_placement))
        return ". ".join(filter(None, [groups, self._store.describe()]))

    def swap_in(self, group_names: Sequence[str]) -> bool:
        """Bring these groups to the device as far as they fit. Returns whether none of them is streamed."""
        if self.placement is None:
            return True
        for name in group_names:
            self._offloader.swap_in(name)
        groups = [group for group in self._groups if group.name in group_names]
        return not any(self.placement.num_streamed(group) for group in groups)

    def is_resident(self, group_name: str) -> bool:
        if self.placement is None:
            return True
        groups = [group for group in self._groups if group.name == group_name]
        return all(self.placement.num_resident[group] == len(group.layers) for group in groups)
