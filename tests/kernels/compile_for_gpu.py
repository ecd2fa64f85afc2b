"""Compile every kernel as a GPU of the given capability would launch it. Prints each one's shared memory."""

import json
import re
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

import omni_kernels
from omni_platforms.cpu import Cpu
from omni_platforms.cuda import Cuda


class OnGpu(torch.Tensor):
    is_cpu = False


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype).as_subclass(OnGpu)


def compile_only(kernel, *arguments, warmup, launch=JITFunction.run, **options):
    compiled = launch(kernel, *arguments, warmup=True, **options)
    print(
        json.dumps(
            [
                kernel.fn.__module__,
                compiled.metadata.shared,
                bool(re.search(r"mma\.(sync|mma_async)", compiled.asm["ptx"])),
            ]
        )
    )


capability = int(sys.argv[1])
JITFunction.run = compile_only
driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
)
gpu = Cuda(0)
gpu._properties = SimpleNamespace(major=capability // 10)
Cpu.why_no_triton = gpu.why_no_triton
Cpu.attention_tiles, Cpu.matvec_tiles = gpu.attention_tiles, gpu.matvec_tiles

rows, row, qkv, index = zeros(16, 4096), zeros(4096), zeros(16, 3, 32, 128).unbind(1), torch.arange(16)
omni_kernels.modulated_norm(rows, rows[:2], rows[:2], update=rows, gate=rows[:2], choices=index)
omni_kernels.rms_norm(rows, row, silu=True)
omni_kernels.residual_norm(rows, row, update=rows, update_weight=row)
omni_kernels.group_norm(rows[:, :512], row[:512], row[:512], silu=True)
omni_kernels.copy_rows(rows, index, rows, index)
omni_kernels.swiglu(rows)
rotation = zeros(16, 64, 2, dtype=torch.float32)
targets = {"q_to": (zeros(16, 32, 128), index), "kv_to": (zeros(16, 2, 32, 128), index)}
for kind, weight, distance in [("rms", row[:128], 1), ("layer", None, 64)]:
    norm = omni_kernels.HeadNorm(kind, weight, weight)
    omni_kernels.qk_norm_rope(*qkv, rotation, **targets, norm=norm, pair_distance=distance)
for causal in (False, True):
    omni_kernels.attention(*qkv, omni_kernels.Sequences.of([16], "cpu"), causal=causal, backend="triton")
for x in (rows[:1], rows):
    omni_kernels.fused_linear(
        x, zeros(4608, 4096), zeros(4608), norm=row, update=x, update_weight=row, gated=True
    )
omni_kernels.decode_attention(qkv[0], zeros(16, 2, 2, 128), index, index)
omni_kernels.sample(zeros(16, 16384), torch.zeros(16, 4), torch.zeros(16), zeros(16, 16384, dtype=torch.bool))
