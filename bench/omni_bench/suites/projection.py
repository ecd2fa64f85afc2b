"""The `projection` command: a step on several devices, from one rank's compute and its counted traffic."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from omni_bench.families.base import Family, num_patches, patch_grid
from omni_bench.measure.report import Row
from omni_bench.measure.timing import free_memory, seconds_per_call
from omni_bench.measure.workload import GuidedStep
from omni_models.diffusion.guidance import all_gather_branches
from omni_models.errors import RequestError
from omni_models.runtime.context import RuntimeContext
from omni_models.runtime.graph_runner import CUDAGraphRunner
from omni_models.runtime.parallel import ParallelConfig, ProcessGroups
from omni_platforms.collectives import ProcessGroup

from .setup import Setup

WORLD_SIZES = (1, 2, 4, 8)
SIGMA = 0.75  # Any sigma takes the same time.
TIMED_SECONDS = 1.2


@dataclass
class Traffic:
    num_collectives: int = 0
    bytes_sent: float = 0.0

    def reset(self) -> None:
        self.num_collectives = 0
        self.bytes_sent = 0.0


class CountingGroup(ProcessGroup):
    """Rank 0 of a group whose other ranks do not exist. It counts what ring algorithms would send."""

    def __init__(self, size: int, traffic: Traffic) -> None:
        super().__init__(0, size)
        self._traffic = traffic

    def _count(self, x: Tensor, copies_sent: float) -> None:
        self._traffic.num_collectives += 1
        self._traffic.bytes_sent += x.nbytes * copies_sent

    def all_reduce(self, x: Tensor) -> Tensor:
        self._count(x, copies_sent=2 * (self.size - 1) / self.size)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        self._count(x, copies_sent=self.size - 1)
        return torch.stack([x] * self.size)

    def all_to_all(self, x: Tensor) -> Tensor:
        self._count(x, copies_sent=(self.size - 1) / self.size)
        return x.contiguous()

    def send_to_next(self, x: Tensor) -> Callable[[], Tensor]:
        self._count(x, copies_sent=1)
        return lambda: x


class RankCost(NamedTuple):
    """What one step costs rank 0, and the size of its shard of the denoiser."""

    compute_seconds: float
    traffic: Traffic
    weight_bytes: int


@torch.inference_mode()
def _measure_rank(
    family: Family, parallel: ParallelConfig, step: GuidedStep, context: RuntimeContext
) -> RankCost:
    traffic = Traffic()
    groups = ProcessGroups.connect(parallel, lambda partition: CountingGroup(len(partition[0]), traffic))
    context = replace(context, groups=groups)
    denoiser = family.load_ours(family.denoiser_location, context)
    args = family.denoiser_args(denoiser, patch_grid(step.size), SIGMA)

    traffic.reset()
    local_velocities = denoiser(*args).unflatten(0, (-1, num_patches(step.size)))
    all_gather_branches(local_velocities, step.num_branches, groups.cfg)
    step_traffic = replace(traffic)  # This is a copy, since the timed calls go on counting.

    graph_runner = CUDAGraphRunner(denoiser, context)
    return RankCost(
        compute_seconds=seconds_per_call(lambda: graph_runner(*args), context.platform, TIMED_SECONDS),
        traffic=step_traffic,
        weight_bytes=sum(parameter.nbytes for parameter in denoiser.parameters()),
    )


def _project(parallel: ParallelConfig, cost: RankCost, link_gb_s: float, latency_us: float) -> Row:
    transfer_seconds = cost.traffic.bytes_sent / (link_gb_s * 1e9)
    latency_seconds = cost.traffic.num_collectives * latency_us * 1e-6
    return {
        "ranks": parallel.world_size,
        "tensor": parallel.tp,
        "ulysses": parallel.ulysses,
        "ring": parallel.ring,
        "guidance": parallel.cfg,
        "weights_GiB": cost.weight_bytes / 2**30,
        "compute_ms": 1e3 * cost.compute_seconds,
        "collectives": cost.traffic.num_collectives,
        "sent_MB": cost.traffic.bytes_sent / 1e6,
        "projected_ms": 1e3 * (cost.compute_seconds + transfer_seconds + latency_seconds),
    }


def run(setup: Setup, *, link_gb_s: float, latency_us: float) -> None:
    step = setup.steps[0]
    if step.num_input_images:
        raise RequestError("`projection` measures text-to-image steps, and this model only edits")
    rows = []
    with setup.context.platform.activated():
        for parallel in setup.family.model.parallel_configs(max_ranks=max(WORLD_SIZES)):
            if parallel.world_size in WORLD_SIZES:
                cost = _measure_rank(setup.family, parallel, step, setup.context)
                free_memory(setup.context.platform)
                rows.append(_project(parallel, cost, link_gb_s, latency_us))
    (single_rank,) = [row for row in rows if row["ranks"] == 1]
    for row in rows:
        row["projected_speedup"] = single_rank["projected_ms"] / row["projected_ms"]
        # Replicas exchange nothing, so each adds its whole speed.
        row["replicas"] = max(WORLD_SIZES) // row["ranks"]
        row["projected_throughput"] = row["replicas"] * row["projected_speedup"]
    assumptions = f"{link_gb_s:g} GB/s a rank, {latency_us:g} µs a collective, none of it overlapped"
    setup.report.add(f"PROJECTED {step.guidance} step at {step.label}, assuming {assumptions}", rows)
