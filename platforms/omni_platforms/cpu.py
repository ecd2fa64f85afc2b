"""Any processor that torch runs on."""

import os
import platform
import re
import resource
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch

from .base import Platform


class Cpu(Platform):
    name = "cpu"
    device_type = "cpu"
    default_dtype = torch.float32
    collective_backend = "gloo"

    def __init__(self, index: int = 0) -> None:
        self.device = torch.device("cpu")

    @classmethod
    def why_absent(cls) -> str | None:
        return None

    @classmethod
    def device_indices(cls, ranks: int) -> list[int]:
        return [0] * ranks

    def describe(self) -> str:
        return f"{platform.machine()}, {torch.get_num_threads()} threads"

    def why_no_triton(self) -> str | None:
        if os.environ.get("TRITON_INTERPRET") != "1":
            return "on a CPU, Triton runs only in its slow interpreter (TRITON_INTERPRET=1)"
        return None if find_spec("triton") else "triton is not installed"

    def total_memory(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def free_memory(self) -> int:
        """Linux says how much it could free; elsewhere, all there is."""
        info = Path("/proc/meminfo")
        found = re.search(r"MemAvailable: +(\d+) kB", info.read_text()) if info.exists() else None
        return min(1024 * int(found[1]), self.total_memory()) if found else self.total_memory()

    def peak_memory(self) -> int:
        """The process's high-water mark, which cannot be reset."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def attention_preference(self) -> tuple[str, ...]:
        return ("triton", "sdpa")

    def rank_environment(self, rank: int, devices: Sequence[torch.device]) -> dict[str, str]:
        return {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // len(devices)))}
