"""Predicting a model's memory from its configs alone, by the rules that the budget will apply to it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from omni_models.checkpoint.base import Checkpoint
from omni_models.checkpoint.component import Component
from omni_models.checkpoint.stored_matrix import StoredMatrix
from omni_models.checkpoint.tensors import Index, Shape, TensorInfo, TensorSource
from omni_models.memory.host_plan import HostPlan, plan_host
from omni_models.memory.offload_group import OffloadGroup
from omni_models.memory.origins import find_origins
from omni_models.memory.placement import Placement
from omni_models.memory.split import prior_weight_bytes, split_memory, unstreamed_bytes
from omni_models.memory.workspace import Workspace

from .loader import scratch_bytes, weight_bytes


class Footprint(NamedTuple):
    """One rank's memory while it runs one request."""

    weight_bytes: int  # wherever they are
    placement: Placement
    prior_placement: Placement  # while GLM-Image samples its tokens
    host: HostPlan
    peak_pinned_bytes: int  # under either placement
    device_bytes: int  # the weights there, and the request's workspace
    min_device_bytes: int  # to run at all
    unstreamed_device_bytes: int  # to stream nothing at every step


class _AsPublished(TensorSource):
    """Stands for a folder's files, which may not be here yet. The published ones are in bfloat16."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.infos = {name: TensorInfo(shape, "BF16") for name, shape in shapes.items()}
        self.matrices = {
            name: StoredMatrix(Path(), 0, shape, torch.bfloat16)
            for name, shape in shapes.items()
            if len(shape) == 2
        }

    def read_float(self, name: str, index: Index, device: torch.device) -> Tensor:
        raise NotImplementedError("a prediction reads no weights")


def _source_without_download(checkpoint: Checkpoint, component: Component) -> TensorSource:
    shapes = component.stored_shapes()
    if checkpoint.folder is None or component.name in checkpoint.overrides:
        return checkpoint.tensors(component.name, shapes)
    return _AsPublished(shapes)


def predict_footprint(
    checkpoint: Checkpoint,
    components: Sequence[Component],
    groups: Sequence[OffloadGroup],
    workspace: Workspace,
    free_bytes: int,
    max_pinned_bytes: float,
) -> Footprint:
    """The components' formats must have been chosen."""
    workspace = workspace._replace(step=workspace.step + scratch_bytes(components))
    sizes = Placement.weight_sizes(groups)
    fixed_bytes = weight_bytes(components) - sizes.resident
    split = split_memory(free_bytes - fixed_bytes, sizes, workspace)
    placement = Placement(groups, split.weight_bytes)
    prior_placement = Placement(groups, prior_weight_bytes(free_bytes - fixed_bytes, sizes, workspace))
    planned_workspace = workspace._replace(feature_maps=split.feature_map_bytes)
    has_graph = split.captures_steps and not placement.streams_steps
    # A prior that runs before the denoiser gets its room may use all of it.
    uses_all = has_graph or workspace.deferrable > 0
    workspace_bytes = planned_workspace.total if uses_all else planned_workspace.eager_total
    sources = [_source_without_download(checkpoint, component) for component in components]
    origins = find_origins(groups, components, sources)
    host = plan_host(placement, origins, max_pinned_bytes)
    prior_host = plan_host(prior_placement, origins, max_pinned_bytes)
    return Footprint(
        weight_bytes=weight_bytes(components),
        placement=placement,
        prior_placement=prior_placement,
        host=host,
        peak_pinned_bytes=max(host.pinned_bytes, prior_host.pinned_bytes),
        device_bytes=min(fixed_bytes + placement.device_bytes + workspace_bytes, free_bytes),
        min_device_bytes=fixed_bytes + sizes.minimum + workspace.minimum,
        unstreamed_device_bytes=fixed_bytes + unstreamed_bytes(sizes, workspace),
    )
