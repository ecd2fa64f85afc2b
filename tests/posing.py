"""Letting another vendor's platform make its choices for CPU tensors."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

import omni_platforms
from omni_platforms.cuda import Cuda
from omni_platforms.rocm import Rocm


class Gpu(NamedTuple):
    kind: type
    architecture: int | str
    shared_kib: int  # that one program may use
    matrix_instruction: str


GPUS = {
    "sm_80": Gpu(Cuda, 80, 163, "mma.sync"),
    "sm_89": Gpu(Cuda, 89, 99, "mma.sync"),
    "sm_90": Gpu(Cuda, 90, 227, "wgmma"),
    "sm_100": Gpu(Cuda, 100, 227, "tcgen05.mma"),
    "gfx942": Gpu(Rocm, "gfx942", 64, "v_mfma"),
    "gfx950": Gpu(Rocm, "gfx950", 160, "v_mfma"),
    "gfx1100": Gpu(Rocm, "gfx1100", 64, "v_wmma"),
    "gfx1201": Gpu(Rocm, "gfx1201", 64, "v_wmma"),
}


@contextmanager
def posing_as(kind, **members):
    on_cpu = {
        "device_type": "cpu",
        "default_dtype": torch.float32,
        "__init__": lambda self, index: setattr(self, "device", torch.device("cpu")),
        "why_absent": staticmethod(lambda: None),
    }
    omni_platforms.platform_of.cache_clear()
    try:
        with mock.patch.object(
            omni_platforms, "PLATFORMS", (type(kind.__name__, (kind,), on_cpu | members),)
        ):
            yield omni_platforms.platform_of(torch.device("cpu"))
    finally:
        omni_platforms.platform_of.cache_clear()


def posing_as_gpu(gpu):
    properties = SimpleNamespace(name="A card", total_memory=2**36, multi_processor_count=132)
    if gpu.kind is Cuda:
        properties.major, properties.minor = divmod(gpu.architecture, 10)
    else:  # AMD's report a capability too, and it looks like Hopper's
        properties.major, properties.gcnArchName = 9, f"{gpu.architecture}:sramecc+:xnack-"
    return posing_as(gpu.kind, _properties=properties, activated=nullcontext)
