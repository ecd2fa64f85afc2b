"""CUDA graphs: one launch a step, in place of a thousand."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_flatten, tree_unflatten

from omni_kernels.attention import BACKENDS
from omni_platforms import GraphCapture

from .context import RuntimeContext

MAX_GRAPHS = 8


class CapturedGraph(NamedTuple):
    static_inputs: list[Any]
    replay: Callable[[], None]
    static_output: Tensor


class CUDAGraphRunner:
    """Calls `function`. The first call with new shapes is eager and captures a graph; later ones replay it.

    Tensors in the positional arguments are copied into the graph, and its result is copied out, so no call
    leaves state behind for another. Keyword arguments are tensors too large for that, such as a KV cache:
    the graph reads and writes them in place. Any other argument is baked into the graph, and so is part of
    its key.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        context: RuntimeContext,
        offload_groups: Sequence[str] = (),
        capturable: bool | None = None,
        holds_a_step: bool = False,
    ) -> None:
        """
        `offload_groups` names the weights that `function` reads. While any is streamed, calls are eager.
        `capturable` defaults to whether the attention backend can be captured.
        A graph that `holds_a_step` of denoising is large, so a crowded device keeps only one, or none.
        """
        self._function = function
        self._offload_groups = offload_groups
        self._holds_a_step = holds_a_step
        self._platform = context.platform
        self._budget = context.budget

        groups = context.groups
        if capturable is None:
            capturable = BACKENDS[context.attention_backend].CAPTURABLE
        self._capturable = capturable and groups.world.capturable
        self._is_only_rank = groups.world.size == 1
        self._may_hold_collectives = groups.has_collectives_in_forward

        self._graphs: OrderedDict[object, CapturedGraph] = OrderedDict()
        self._capture: GraphCapture | None = None  # None while calls must be eager
        self._drop_graphs()
        self._budget.register_cache(self._drop_graphs)
        self._all_runners = context.graph_runners
        self._all_runners.add(self)

    def __call__(self, *args: object, **in_place: Tensor | None) -> Tensor:
        weights_on_device = self._budget.swap_in(self._offload_groups)
        has_room = self._budget.captures_steps or not self._holds_a_step
        if not weights_on_device or not has_room or self._capture is None:
            return self._function(*args, **in_place)

        leaves, structure = tree_flatten(args)
        key = (structure, *map(_key_of_input, leaves), *self._keys_of_in_place(in_place))
        if key in self._graphs:
            return self._replay(key, leaves)

        if self._holds_a_step and self._budget.is_crowded and self._graphs:
            self._drop_all_graphs()
        static_inputs = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        call = partial(self._function, *tree_unflatten(static_inputs, structure), **in_place)
        # The eager call compiles whatever is new, and keeps the device busy while the host captures.
        output = call()
        self._add_graph(key, static_inputs, call)
        return output

    def _replay(self, key: object, leaves: list[Any]) -> Tensor:
        graph = self._graphs[key]
        self._graphs.move_to_end(key)
        for static_input, leaf in zip(graph.static_inputs, leaves, strict=True):
            if isinstance(static_input, Tensor):
                static_input.copy_(leaf)
        graph.replay()
        return graph.static_output.clone()

    def _add_graph(self, key: object, static_inputs: list[Any], call: Callable[[], Tensor]) -> None:
        assert self._capture is not None
        self._budget.before_capture()
        try:
            replay, static_output = self._capture(call)
        except BaseException as error:
            self._drop_all_graphs()  # a failed capture can leave the graphs' shared pool unusable
            if not (isinstance(error, torch.OutOfMemoryError) and self._is_only_rank):
                raise
            # The graph would only have saved time, so this request goes on eagerly.
            self._capture = None
            self._budget.after_failed_capture()
            return
        self._graphs[key] = CapturedGraph(static_inputs, replay, static_output)
        if len(self._graphs) > MAX_GRAPHS:
            self._graphs.popitem(last=False)

    def _drop_graphs(self) -> None:
        self._graphs.clear()
        self._capture = self._platform.graph_capture() if self._capturable else None

    def _drop_all_graphs(self) -> None:
        """No pool may be freed alone, as other runners' graphs may use a cuBLAS workspace that lies in it.

        torch 2.14 frees that workspace with any graph of its stream (pytorch issue 193402).
        """
        for runner in self._all_runners:
            if runner is self or runner._graphs:
                runner._drop_graphs()

    def _keys_of_in_place(self, in_place: dict[str, Tensor | None]) -> list[object]:
        keys: list[object] = []
        for name, x in in_place.items():
            if x is None:
                continue
            # A new tensor may reuse an old address on some ranks only, yet all must capture or all replay.
            storage = StorageWeakRef(x.untyped_storage()) if self._may_hold_collectives else None
            keys.append((name, x.data_ptr(), storage, x.shape, x.stride()))
        return keys


def _key_of_input(leaf: object) -> object:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    if isinstance(leaf, float):
        raise TypeError(
            f"pass {leaf} as a tensor: each value of a Python float would need a graph of its own"
        )
    return leaf
