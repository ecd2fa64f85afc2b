"""Strict loading: check every name and shape first, then copy each rank's slices straight to its device."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn
from torch import nn

from omni_kernels.quantize import is_fp8
from omni_kernels.quantize import reference as quantize

from ..context import Context
from ..errors import CheckpointError
from .source import Checkpoint, Index, Shape, Tensors

READERS = 8  # page faults, not the bus, limit a single thread
QUANTISED_AT_ONCE = 2**22  # elements, by each reader


class Piece(NamedTuple):
    """One stored tensor's part in a parameter: `parameter[target] = stored[source]`."""

    stored_shape: Shape
    source: Index = (...,)
    target: Index = (...,)


class Pieced(nn.Module):
    """A layer whose parameters are not plain copies of stored tensors."""

    def pieces(self, parameter: str) -> list[Piece]:
        raise NotImplementedError


def renaming(table: Mapping[str, str]) -> Callable[[str], list[str]]:
    """Stored names from a table of prefixes. `#` stands for a number, and `{a,b}` lists a layer's pieces."""

    def stored_names(path: str) -> list[str]:
        for ours, stored in table.items():
            if found := re.match(re.escape(ours).replace(r"\#", r"(\d+)") + r"(?=\.|$)", path):
                for number in found.groups():
                    stored = stored.replace("#", number, 1)
                start, _, pieces = stored.removesuffix("}").partition("{")
                return [start + piece + path[found.end() :] for piece in pieces.split(",")]
        raise KeyError(path)

    return stored_names


@dataclass(frozen=True)
class Component:
    """A module built on the meta device, and how its parameters are called in the checkpoint's `place`."""

    place: str  # a folder, a safetensors file, or an index of shards
    module: nn.Module
    stored_names: Callable[[str], Sequence[str]]  # one name for each of a parameter's pieces
    unused: tuple[str, ...] = ()  # prefixes of stored tensors that are skipped on purpose
    canonical: Callable[[str], str] = str  # for checkpoints that spell a name in more than one way

    def pieces(self) -> Iterator[tuple[str, str, Piece]]:
        """Each parameter's name, with each stored name and piece that fills it."""
        for path, parameter in self.module.named_parameters():
            owner, _, leaf = path.rpartition(".")
            layer = self.module.get_submodule(owner)
            pieces = layer.pieces(leaf) if isinstance(layer, Pieced) else [Piece(tuple(parameter.shape))]
            for stored, piece in zip(self.stored_names(path), pieces, strict=True):
                yield path, stored, piece

    def stored_shapes(self) -> dict[str, Shape]:
        return {stored: piece.stored_shape for _, stored, piece in self.pieces()}


def open_checked(checkpoint: Checkpoint, component: Component) -> Tensors:
    wanted = component.stored_shapes()
    tensors = checkpoint.tensors(component.place, wanted)
    found = {component.canonical(name): shape for name, shape in tensors.shapes.items()}
    faults = [f"{name} is missing" for name in wanted if name not in found]
    for name, shape in found.items():
        if name not in wanted and not name.startswith(component.unused):
            faults.append(f"{name} is not expected")
        elif shape != wanted.get(name, shape):
            faults.append(f"{name} has shape {list(shape)}, expected {list(wanted[name])}")
    if faults:
        more = f"; and {len(faults) - 4} more" if len(faults) > 4 else ""
        raise CheckpointError(f"{checkpoint.where(component.place)}: {'; '.join(faults[:4])}{more}")
    return tensors


def _choose_types(module: nn.Module, context: Context) -> None:
    for parameter in module.parameters():
        if parameter.is_floating_point() and not is_fp8(parameter):
            parameter.data = parameter.data.to(context.dtype)


def _allocate(module: nn.Module, context: Context) -> None:
    # Module.to_empty would also wipe the buffers that no checkpoint fills.
    for layer in module.modules():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if is_fp8(parameter):
                layer.weight_scales = torch.empty(len(parameter), device=context.device, dtype=torch.float32)
            if parameter.is_meta:  # or else it has a place on the host
                for_maps = parameter.ndim == 4 and parameter.stride(1) == 1
                layout = context.platform.map_format if for_maps else torch.contiguous_format
                empty = torch.empty_like(parameter, device=context.device, memory_format=layout)
                setattr(layer, name, nn.Parameter(empty, requires_grad=False))


def _fill(
    module: nn.Module, path: str, tensors: Tensors, name: str, piece: Piece, device: torch.device
) -> int:
    target, source = module.get_parameter(path)[piece.target], tensors.read(name, piece.source, device)
    if not is_fp8(target):
        return target.copy_(source).nbytes

    scales = module.get_buffer(f"{path}_scales")[piece.target]
    # What was stored as FP8 keeps its scales, so that it is not rounded twice.
    stored = tensors.fp8_scales(name, piece.source) if target.dtype == torch.float8_e4m3fn else None
    for start in range(0, len(target), count := max(QUANTISED_AT_ONCE // target.shape[1], 1)):
        rows = slice(start, start + count)
        wide = source[rows].to(device).float()
        if stored is None:
            target[rows], scales[rows] = quantize(wide)
        else:
            scales[rows] = stored[rows]
            target[rows] = (wide / scales[rows, None]).where(wide != 0, wide).to(target.dtype)  # 0 / 0
    return target.nbytes


def weights_size(components: Sequence[Component], context: Context) -> int:
    """In bytes. It gives the parameters, which are still on the meta device, the types they will have."""
    for component in components:
        _choose_types(component.module, context)
    return sum(parameter.nbytes for component in components for parameter in component.module.parameters())


def load(checkpoint: Checkpoint, components: Sequence[Component], context: Context) -> None:
    size = weights_size(components, context)
    opened = [open_checked(checkpoint, component) for component in components]
    checkpoint.mark_complete()
    for component in components:  # all before any copying, or weights would pin the blocks of its temporaries
        _allocate(component.module, context)

    console = Console(stderr=True)
    hidden = context.groups.everyone.rank > 0 or not (console.is_terminal or console.is_jupyter)
    columns = ("loading", BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task("", total=size)
        for component, tensors in zip(components, opened, strict=True):
            spelling = {component.canonical(name): name for name in tensors.shapes}
            fills = [
                (component.module, path, tensors, spelling[stored], piece, context.device)
                for path, stored, piece in component.pieces()
            ]
            with ThreadPoolExecutor(READERS) as readers:
                for filled in readers.map(lambda arguments: _fill(*arguments), fills):
                    bar.advance(task, filled)
    context.platform.synchronize()
    context.platform.release_memory()
