"""How long a denoiser takes from files to device, for us and for diffusers."""

import json
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch
from diffusers import QwenImageTransformer2DModel
from safetensors.torch import save_file

from omni_models.checkpoint.source import Checkpoint, FolderCheckpoint
from omni_models.context import Context

from . import ours, parity, peer
from .report import Report

SHARDS = 9  # as published
GRID = (8, 8)


def _write_denoiser(checkpoint: Checkpoint, folder: Path, device: torch.device) -> int:
    """Under diffusers' own names, in bfloat16. Returns the bytes written."""
    skeleton = peer.empty_part(QwenImageTransformer2DModel, checkpoint, "transformer")
    skeleton.save_config(folder)
    tensors = checkpoint.tensors("transformer", peer.stored_shapes(skeleton))
    names = list(tensors.shapes)
    weight_map: dict[str, str] = {}
    for shard in range(SHARDS):
        file = f"diffusion_pytorch_model-{shard + 1:05}-of-{SHARDS:05}.safetensors"
        own = names[shard * len(names) // SHARDS : (shard + 1) * len(names) // SHARDS]
        save_file(
            {name: tensors.read(name, (...,), device).to("cpu", torch.bfloat16) for name in own},
            folder / file,
        )
        weight_map |= dict.fromkeys(own, file)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps(index))
    return sum(file.stat().st_size for file in folder.iterdir())


@torch.no_grad()
def run(checkpoint: Checkpoint, scratch: Path | None, context: Context, report: Report) -> None:
    latents, prompts = ours.random_inputs(ours.denoiser_config(checkpoint), GRID[0] * GRID[1], context)

    def timed(load: Callable, predict: Callable) -> tuple[float, torch.Tensor]:
        ours.free(context)
        started = time.perf_counter()
        denoiser = load()
        context.platform.synchronize()
        return time.perf_counter() - started, predict(denoiser, latents, prompts, GRID, 1.0)

    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name) / "transformer"
        size = _write_denoiser(checkpoint, folder, context.device)
        # With accelerate, diffusers too can load straight to the device.
        straight = {"device_map": str(context.device)} if find_spec("accelerate") else {}
        theirs, expected = timed(
            lambda: QwenImageTransformer2DModel.from_pretrained(folder, dtype=context.dtype, **straight).to(
                context.device
            ),
            peer.predict,
        )
        mine, got = timed(
            lambda: ours.load_denoiser(FolderCheckpoint(name, Path(name)), context), ours.predict
        )
    row = {"GiB": size / 2**30, "ours_s": mine, "diffusers_s": theirs}
    row["output_difference"] = parity.relative_error(got, expected)
    report.add("Loading the denoiser from files just written (so cached, where memory allows)", [row])
