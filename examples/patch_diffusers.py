"""Speed up a stock diffusers Qwen-Image pipeline. Pass a hub id or a folder; the default is `demo`."""

import sys
from importlib.resources import files

import torch
from diffusers import QwenImagePipeline

import omni_kernels

model = sys.argv[1] if len(sys.argv) > 1 else str(files("omni_models") / "demo")
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
pipeline = QwenImagePipeline.from_pretrained(model, dtype=dtype).to(device)
size = {} if len(sys.argv) > 1 else {"height": 256, "width": 256, "num_inference_steps": 16}

omni_kernels.patch_diffusers(pipeline)
pipeline("a red circle on a blue background", negative_prompt=" ", **size).images[0].save("patched.png")
omni_kernels.unpatch_diffusers(pipeline)
