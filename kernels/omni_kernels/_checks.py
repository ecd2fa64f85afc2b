"""Refusing arguments that would send a kernel out of bounds, or that it would misread."""

from collections.abc import Collection
from functools import lru_cache

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float32, torch.float16)
INDICES = (torch.int64, torch.int32)


@lru_cache(maxsize=1024)  # a model asks the same few questions in every layer
def _misfit(sizes: tuple[int, ...], shape: tuple[int | None, ...]) -> str | None:
    if len(sizes) != len(shape) or any(
        want not in (None, got) for want, got in zip(shape, sizes, strict=True)
    ):
        return f", expected [{', '.join('any' if size is None else str(size) for size in shape)}]"
    return "; only its first size may be 0" if 0 in sizes[1:] else None


def expect(
    name: str,
    x: Tensor | None,
    shape: tuple[int | None, ...],
    beside: Tensor,
    dtypes: Collection[torch.dtype] = FLOATS,
) -> None:
    """None in `shape` allows any size, though only the first may be 0."""
    if x is None:
        return
    if x.shape != shape and (fault := _misfit(x.shape, shape)):
        raise ValueError(f"{name} has shape {list(x.shape)}{fault}")
    if x.device != beside.device:
        raise ValueError(f"{name} is on {x.device}, expected {beside.device}")
    if x.dtype not in dtypes:
        raise ValueError(f"{name} is {x.dtype}, expected {' or '.join(map(str, dtypes))}")
