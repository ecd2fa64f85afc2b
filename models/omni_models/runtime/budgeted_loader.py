"""Loading a model that may not fit its device: refuse it early, or place each layer and then fill it."""

from collections.abc import Callable, Sequence

from omni_models.checkpoint.base import Checkpoint
from omni_models.checkpoint.component import Component, open_checked
from omni_models.memory.advice import advise, require_memory
from omni_models.memory.host_store import HostStore
from omni_models.memory.offload_group import OffloadGroup
from omni_models.memory.origins import find_origins
from omni_models.memory.placement import Placement
from omni_models.memory.workspace import Workspace

from .context import RuntimeContext
from .loader import fill_weights, scratch_bytes, weight_bytes


def load_within_budget(
    checkpoint: Checkpoint,
    components: Sequence[Component],
    context: RuntimeContext,
    *,
    groups: Sequence[OffloadGroup],
    default_workspace: Workspace,
    free_bytes: int,
    check_peers: Callable[[], None],
) -> None:
    """Load components whose formats have been chosen. Only the layers in `groups` may leave the device."""
    offloadable = Placement.weight_sizes(groups)
    fixed_bytes = weight_bytes(components) - offloadable.resident

    # This check comes before any download.
    min_device_bytes = fixed_bytes + offloadable.minimum
    advice = advise(context.budget.smaller_quantization, _device_remedy(min_device_bytes, context))
    require_memory(checkpoint.name, min_device_bytes, free_bytes, context.device, advice)

    origins = find_origins(groups, components, [open_checked(checkpoint, each) for each in components])
    store = HostStore(context.platform, origins, checkpoint.name, context.budget.max_pinned_bytes)
    check_peers()  # or the collectives below would wait for a rank that failed the checks above
    free_bytes -= context.groups.warm_up(context.platform)

    budget = context.budget
    budget.step_overhead = scratch_bytes(components)
    total_bytes = free_bytes - fixed_bytes
    with budget.loading(
        groups, total_bytes, default_workspace, context.platform, context.groups.world, store
    ):
        fill_weights(checkpoint, components, context, store)


def _device_remedy(min_device_bytes: int, context: RuntimeContext) -> str:
    if context.budget.limit is not None and context.budget.limit < min_device_bytes:
        return "raise memory_limit_gib"
    if context.platform.has_own_memory:
        return "use a larger device or several with tensor_parallel_size"
    return "use a machine with more memory"
