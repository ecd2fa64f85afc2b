"""Compile every kernel as an H100 would launch it, with no GPU. Prints each one's shared memory."""

import json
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
    print(json.dumps([kernel.fn.__module__, compiled.metadata.shared, "wgmma" in compiled.asm["ptx"]]))


JITFunction.run = compile_only
driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
)
hopper = Cuda(0)
hopper._properties = SimpleNamespace(major=9)
Cpu.why_no_triton, Cpu.attention_tiles = hopper.why_no_triton, hopper.attention_tiles

rows, row, qkv = zeros(16, 3072), zeros(3072), zeros(16, 3, 24, 128)
omni_kernels.modulated_norm(rows, row, row, update=rows, gate=row)
omni_kernels.rms_norm(rows, row, silu=True)
rotation = zeros(16, 64, 2, dtype=torch.float32)
omni_kernels.qk_norm_rope(qkv, row[:128], row[:128], rotation, out=qkv, rows=torch.arange(16))
for causal in (False, True):
    omni_kernels.attention(
        *qkv.unbind(1), omni_kernels.Sequences.of([16], "cpu"), causal=causal, backend="triton"
    )
