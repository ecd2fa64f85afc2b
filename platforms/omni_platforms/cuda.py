"""NVIDIA GPUs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .base import FlashLibrary, MatmulConfig, TileConfig
from .gpu import FLASH_ATTN_2, MAX_SMALL_INT8_ROWS, Gpu

# These are major compute capabilities.
AMPERE = 8
HOPPER = 9
DATACENTRE_BLACKWELL = (10, 11)

ADA_CAPABILITY = (8, 9)
# cuBLAS refuses some FP8 matmuls with row-wise scales and few rows, such as 32 x 12288 x 3072.
MAX_SMALL_FP8_ROWS = 256
# These are the 8-bit matmul's tiles. The medium one fits the 99 KiB of shared memory of a consumer card.
SMALL_TILE = MatmulConfig(block_m=64, block_n=64, num_warps=4, num_stages=5)
MEDIUM_TILE = MatmulConfig(block_m=128, block_n=128, num_warps=8, num_stages=3)
HOPPER_TILE = MatmulConfig(block_m=128, block_n=256, num_warps=8, num_stages=4, persistent=True)
# Triton waits for each INT8 dot before it starts the next. A second program on the SM fills those gaps.
HOPPER_INT8_TILE = MatmulConfig(
    block_m=128, block_n=128, num_warps=4, num_stages=3, persistent=True, programs_per_sm=2
)
SMALL_WIDE_TILE = MatmulConfig(block_m=64, block_n=128, num_warps=4, num_stages=4)
MIN_WIDE_FEATURES = 8192  # With fewer, wide tiles would leave SMs idle.
SMALL_DEEP_TILE = MatmulConfig(block_m=64, block_n=64, block_k=256, num_warps=4, num_stages=5)
MAX_DEEP_TILE_ROWS = 128  # An SM holds one deep tile, so more rows would take a second wave.
# SDPA's backend flags are process-wide, so two engines could otherwise restore them out of order.
_SDPA_FLAGS_LOCK = threading.RLock()


def _find_fa3_function(module: ModuleType) -> Callable[..., Any]:
    """The first call of a torch.library custom op imports torch._dynamo, which takes seconds.

    fa3-fwd's `flash_attn_varlen_func` only passes its arguments to such an op, so we call the op's body.
    """
    if getattr(module, "__name__", None) == "fa3_fwd_interface":
        with suppress(AttributeError):
            return module._flash_attn_forward._init_fn
    return module.flash_attn_varlen_func


class Cuda(Gpu):
    name = "cuda"
    visibility_variables = ("CUDA_VISIBLE_DEVICES",)
    has_ptx = True
    has_fast_tanh = True
    flash_libraries = {
        "flash-attn-2": FLASH_ATTN_2,
        "flash-attn-3": FlashLibrary(
            "fa3-fwd",
            ("flash_attn_3.flash_attn_interface", "flash_attn_interface", "fa3_fwd_interface"),
            _find_fa3_function,
        ),
        "flash-attn-4": FlashLibrary("flash-attn-4", ("flash_attn.cute",)),
        "vllm": FlashLibrary("vllm", ("vllm.vllm_flash_attn",)),
    }

    @classmethod
    def why_absent(cls) -> str | None:
        if torch.version.cuda is None:
            return f"this build of torch ({torch.__version__}) has no CUDA"
        return cls._why_unavailable("NVIDIA", f"CUDA {torch.version.cuda}")

    @property
    def _capability(self) -> tuple[int, int]:
        return self._properties.major, self._properties.minor

    def _model_names(self) -> list[str]:
        return [self._properties.name, f"sm_{self._properties.major}{self._properties.minor}"]

    @property
    def default_dtype(self) -> torch.dtype:
        # Older cards have no bfloat16 units, and float16 overflows in these models.
        return torch.bfloat16 if self._properties.major >= AMPERE else torch.float32

    def why_no_triton(self) -> str | None:
        if self._properties.major < AMPERE:
            return "Triton needs compute capability 8.0 or later"
        return super().why_no_triton()

    @property
    def has_fp8(self) -> bool:
        return self._capability >= ADA_CAPABILITY

    @property
    def supports_pdl(self) -> bool:
        return self._properties.major >= HOPPER

    @property
    def has_tensor_descriptors(self) -> bool:
        return self._properties.major >= HOPPER

    def attention_tiles(self, head_dim: int, dtype: torch.dtype) -> TileConfig:
        if dtype == torch.float32 or head_dim > 128:
            return TileConfig(block_m=32, block_n=64 // dtype.itemsize, num_warps=4, num_stages=1)
        if self._properties.major == HOPPER:
            return TileConfig(block_m=128, block_n=128, num_warps=8, num_stages=3)
        return TileConfig(block_m=128, block_n=32, num_warps=8, num_stages=2)

    def matvec_tiles(self, dtype: torch.dtype) -> TileConfig:
        block_n = 1024 // max(dtype.itemsize, 2)  # FP8 is upcast to 2 bytes before the dot.
        num_stages = 4 if dtype.itemsize == 1 else 3
        return TileConfig(block_m=16, block_n=block_n, num_warps=4, num_stages=num_stages)

    def int4_matvec_tiles(self, dtype: torch.dtype, out_features: int) -> TileConfig:
        if dtype == torch.float32:
            return super().int4_matvec_tiles(dtype, out_features)
        if out_features >= MIN_WIDE_FEATURES:  # Taller tiles read `x` less often.
            return TileConfig(block_m=32, block_n=256, num_warps=4, num_stages=4)
        return TileConfig(block_m=16, block_n=512, num_warps=8, num_stages=4)

    def fp8_tiles(self) -> MatmulConfig | None:
        return HOPPER_TILE if self._properties.major == HOPPER else None

    def fp8_gemm_tiles(self, rows: int, out_features: int) -> MatmulConfig | None:
        if rows <= MAX_SMALL_FP8_ROWS:
            return self._small_tile(rows, out_features)
        # Before torch 2.12, Ada's row-wise `_scaled_mm` ignores the current stream (pytorch issue 177651).
        if self._capability == ADA_CAPABILITY and torch.__version__ < "2.12":
            return MEDIUM_TILE
        return None

    def int8_tiles(self, rows: int, out_features: int) -> MatmulConfig:
        if rows <= MAX_SMALL_INT8_ROWS:
            return self._small_tile(rows, out_features)
        return HOPPER_INT8_TILE if self._properties.major == HOPPER else MEDIUM_TILE

    def _small_tile(self, rows: int, out_features: int) -> MatmulConfig:
        """With few rows, a matmul waits for its weights, so the tile should keep many bytes in flight."""
        if self._properties.major != HOPPER:
            return SMALL_TILE
        if out_features >= MIN_WIDE_FEATURES:
            return SMALL_WIDE_TILE
        return SMALL_DEEP_TILE if rows <= MAX_DEEP_TILE_ROWS else SMALL_TILE

    def attention_preference(self) -> tuple[str, ...]:
        if self._properties.major < AMPERE:
            return ("triton", "sdpa")
        if self._properties.major == HOPPER:  # FlashAttention 2 does not use Hopper's WGMMA instructions.
            return ("flash-attn-3", "flash-attn-4", "vllm", "triton", "flash-attn-2", "sdpa")
        if self._properties.major in DATACENTRE_BLACKWELL:
            return ("flash-attn-4", "vllm", "triton", "flash-attn-2", "sdpa")
        return ("flash-attn-2", "vllm", "flash-attn-4", "triton", "sdpa")

    def flash_options(self, backend: str) -> dict[str, Any]:
        if backend == "flash-attn-3":
            return {"pack_gqa": False}  # Packing grouped heads pays only for few queries; an image has many.
        if backend != "vllm":
            return {}
        if self._properties.major == HOPPER:
            return {"fa_version": 3}
        if self._properties.major in DATACENTRE_BLACKWELL:
            return {"fa_version": 4}
        return {"fa_version": 2}

    @contextmanager
    def varying_shapes(self) -> Iterator[None]:
        # cuDNN, the default on Hopper, plans each new sequence length for about 40 ms.
        backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        with _SDPA_FLAGS_LOCK, sdpa_kernel(backends):
            yield
