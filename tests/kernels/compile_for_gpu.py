"""Compile every kernel as the named GPU would launch it, and print a line of JSON about each.

After the GPU's name, `real` compiles at the published models' shapes in place of the samples'.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from omni_kernels.gated_residual_linear import residual_tiles
from omni_kernels.quantize import is_fp8
from omni_kernels.samples import NUM_ROWS, samples
from omni_platforms.cuda import Cuda
from posing import GPUS, posing_as_gpu

OPS_TILED_BY_DTYPE = ("attention", "decode_attention", "fused_linear", "int4_linear", "quantize_int8")
MATRIX_INSTRUCTION = re.compile(r"mma\.sync(?=\.aligned\.m)|wgmma|tcgen05\.mma|v_mfma|v_wmma")
NARROW_LOAD = re.compile(r"ld\.global\.b16|(?:global|buffer)_load_(?:ushort|short)")
SPILL_COUNT = re.compile(r"vgpr_spill_count: +(\d+)")

original_run = JITFunction.run


class OnGpu(torch.Tensor):
    """Launchers take this CPU tensor for a GPU's, and so skip their workarounds for the interpreter."""

    is_cpu = False


def as_on_gpu(x, fp8_dtype):
    """No kernel runs, so FP8 values need only have the GPU's type."""
    if is_fp8(x):
        x = x.view(fp8_dtype)
    return x.as_subclass(OnGpu)


def compile_only(kernel, *args, warmup, **kwargs):
    compiled = original_run(kernel, *args, warmup=True, **kwargs)
    assembly = compiled.asm.get("ptx") or compiled.asm["amdgcn"]
    metadata = compiled.metadata
    module_name = kernel.fn.__module__.rpartition(".")[2]
    record = {
        "kernel": f"{module_name}.{kernel.fn.__name__}",
        "fp32_dot": kwargs.get("FP32_DOT", False),
        "rotates": kwargs.get("GROUP_SIZE", 1) > 1 and module_name != "int4_linear",
        "shared": metadata.shared,
        "threads": metadata.num_warps * metadata.target.warp_size,
        "matrix": sorted(set(MATRIX_INSTRUCTION.findall(assembly))),
        "narrow_loads": len(NARROW_LOAD.findall(assembly)),
        "spills": sum(map(int, SPILL_COUNT.findall(assembly))),
    }
    print(json.dumps(record))


def with_more_rows(product):
    def repeat(x):
        return torch.cat([x] * 64) if len(x) == NUM_ROWS else x

    options = {"activation": "swiglu"} if product.op == "int8_linear" else {}
    return product.map(repeat)._replace(options=options)


def samples_to_compile(real):
    if real:
        from real_shapes import real_samples

        return real_samples()
    # In float32, one sample of each op is enough, and one more for each type of 8-bit weights.
    float32_samples = {
        (sample.op, "FP8" in sample.form, "INT8" in sample.form): sample
        for sample in samples(torch.float32)
        if sample.op in OPS_TILED_BY_DTYPE
    }
    bfloat16_samples = list(samples(torch.bfloat16))
    # Large batches take other tiles than the samples' few rows do.
    large_products = [
        with_more_rows(sample)
        for sample in bfloat16_samples
        if sample.op == "gated_residual_linear" or (sample.op == "int8_linear" and not sample.form)
    ]
    return [*bfloat16_samples, *large_products, *float32_samples.values()]


def runs_vendor_library(sample, platform):
    x = sample.arguments[0]
    if sample.op == "dequantize_fp8":
        return False
    if is_fp8(x) and sample.op == "gated_residual_linear":
        return residual_tiles(sample.arguments[2].view(platform.fp8_dtype), len(x)) is None
    if is_fp8(x):
        tiles = platform.fp8_gemm_tiles(len(x), len(sample.arguments[2])) or platform.fp8_tiles()
        return not platform.has_fp8 or tiles is None
    return sample.op == "linear_gelu"


def main(gpu, real):
    JITFunction.run = compile_only
    to_compile = samples_to_compile(real)
    with posing_as_gpu(gpu) as platform:
        backend = "cuda" if gpu.platform_class is Cuda else "hip"
        target = GPUTarget(backend, gpu.architecture, platform.warp_size)
        driver.set_active(
            SimpleNamespace(
                get_current_device=lambda: 0,
                get_current_stream=lambda device: 0,
                get_current_target=lambda: target,
            )
        )
        for sample in to_compile:
            if runs_vendor_library(sample, platform):
                continue
            sample = sample.map(lambda x: as_on_gpu(x, platform.fp8_dtype))
            options = {"backend": "triton"} if sample.op == "attention" else {}
            sample.function(*sample.arguments, **sample.options, **options)


if __name__ == "__main__":
    main(GPUS[sys.argv[1]], real=sys.argv[2:] == ["real"])
