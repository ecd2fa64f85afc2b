"""AMD GPUs. None of this has run on one, and the launch settings are chosen to fit, not tuned."""

import torch

from .base import FlashLibrary, MatmulConfig, TileConfig
from .gpu import FLASH_ATTN_2, MAX_SMALL_INT8_ROWS, Gpu

MI300 = "gfx942"
MI350 = "gfx950"


class Rocm(Gpu):
    name = "rocm"
    visibility_variables = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
    has_own_memory = True  # Even an APU's firmware may set memory aside that the host never sees.
    min_dot_rows = 16
    logits_per_thread = 8  # With 32, the sampler spills registers.
    flash_libraries = {"aiter": FlashLibrary("amd-aiter", ("aiter",)), "flash-attn-2": FLASH_ATTN_2}

    @classmethod
    def why_absent(cls) -> str | None:
        if torch.version.hip is None:
            return f"this build of torch ({torch.__version__}) has no ROCm"
        return cls._why_unavailable("AMD", f"ROCm {torch.version.hip}")

    @property
    def _architecture(self) -> str:
        # The full name also lists features, as in "gfx942:sramecc+:xnack-".
        return self._properties.gcnArchName.partition(":")[0]

    def _model_names(self) -> list[str]:
        return [self._properties.name, self._architecture]

    @property
    def fp8_dtype(self) -> torch.dtype:
        # The wrong type would compile too, but would silently run at the speed of float16.
        return torch.float8_e4m3fnuz if self._architecture.startswith("gfx94") else torch.float8_e4m3fn

    @property
    def has_fp8(self) -> bool:
        return self._architecture.startswith(("gfx94", "gfx95", "gfx12"))

    @property
    def warp_size(self) -> int:
        return 64 if self._architecture.startswith("gfx9") else 32

    def attention_tiles(self, head_dim: int, dtype: torch.dtype) -> TileConfig:
        if dtype == torch.float32 or head_dim > 128:
            return TileConfig(block_m=32, block_n=32, num_warps=4, num_stages=1)
        if self.warp_size == 32:  # On a Radeon, a tile of 64 queries spills registers.
            return TileConfig(block_m=32, block_n=32, num_warps=8, num_stages=1)
        # MI350 has 160 KiB of LDS, and the others 64. With larger tiles, registers spill.
        num_stages = 2 if self._architecture == MI350 else 1
        return TileConfig(block_m=64, block_n=32, num_warps=4, num_stages=num_stages)

    def matvec_tiles(self, dtype: torch.dtype) -> TileConfig:
        block_n = 512 // max(dtype.itemsize, 2)  # FP8 is upcast to 2 bytes before the dot.
        return TileConfig(block_m=16, block_n=block_n, num_warps=4, num_stages=2)

    def int8_tiles(self, rows: int, out_features: int) -> MatmulConfig:
        if rows <= MAX_SMALL_INT8_ROWS:
            return super().int8_tiles(rows, out_features)
        return MatmulConfig(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=2)

    def attention_preference(self) -> tuple[str, ...]:
        if self._architecture in (MI300, MI350):
            return ("aiter", "flash-attn-2", "triton", "sdpa")
        return ("flash-attn-2", "triton", "sdpa")
