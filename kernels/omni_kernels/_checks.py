"""Refusing arguments that would send a kernel out of bounds, or that it would misread."""

from collections.abc import Collection

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float32, torch.float16)
INDICES = (torch.int64, torch.int32)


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
    if x.shape != shape:
        if x.ndim != len(shape) or any(
            want not in (None, got) for want, got in zip(shape, x.shape, strict=True)
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(f"{name} has shape {list(x.shape)}, expected [{wanted}]")
        if 0 in x.shape[1:]:
            raise ValueError(f"{name} has shape {list(x.shape)}; only its first size may be 0")
    if x.device != beside.device:
        raise ValueError(f"{name} is on {x.device}, expected {beside.device}")
    if x.dtype not in dtypes:
        raise ValueError(f"{name} is {x.dtype}, expected {' or '.join(map(str, dtypes))}")
