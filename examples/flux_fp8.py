"""Speed up diffusers' FLUX.1 transformer, with random weights. A GPU needs 32 GB; a CPU runs a tiny one."""

import torch
import torch.nn.functional as F
from diffusers import FluxTransformer2DModel
from torch.utils.benchmark import Timer

import omni_kernels

has_gpu = torch.cuda.is_available()
sizes = {} if has_gpu else {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1}
patches, tokens = (4096, 512) if has_gpu else (64, 32)  # 4096 patches make a picture of 1024x1024.
shapes = [(1, patches, 64), (1, tokens, 4096), (1, 768), (1,), (patches, 3), (tokens, 3)]

torch.set_grad_enabled(False)
torch.set_default_dtype(torch.bfloat16)
with torch.device("cuda" if has_gpu else "cpu"):
    model = FluxTransformer2DModel(**sizes)
    inputs = [torch.rand(shape) for shape in shapes]  # latents, text, pooled text, timestep and positions


def report(label: str) -> None:
    seconds = Timer("model(*inputs)", globals=globals()).timeit(5).mean
    print(f"{label}: {1e3 * seconds:.0f} ms a step")


report("bfloat16")

# These two lines work on any model.
omni_kernels.quantize_module(model, "fp8", skip=["*embed*", "norm_out", "proj_out"])
F.scaled_dot_product_attention = omni_kernels.scaled_dot_product_attention  # type: ignore[assignment]
report("fp8")

omni_kernels.patch_diffusers(model)  # This fuses each block's norms, and quantizes shared rows once.
report("fp8, patched")
