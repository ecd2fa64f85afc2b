"""Writing a random LoRA for a checkpoint's denoiser, as each trainer would."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

RANK, ALPHA = 4, 2.0
SPELLINGS = {
    "diffusers": ("transformer.{}", "lora_A.weight", "lora_B.weight"),
    "diffusers' trainers": ("transformer.{}", "lora.down.weight", "lora.up.weight"),
    "peft": ("base_model.model.{}", "lora_A.weight", "lora_B.weight"),
    "kohya": ("lora_unet_{}", "lora_down.weight", "lora_up.weight"),
    "lycoris": ("lycoris_{}", "lora_down.weight", "lora_up.weight"),
    "comfyui": ("diffusion_model.{}", "lora_A.weight", "lora_B.weight"),
    "whole model": ("model.diffusion_model.{}", "lora_down.weight", "lora_up.weight"),
    "diffsynth": ("{}", "lora_A.default.weight", "lora_B.default.weight"),
    "lightning": ("{}", "lora_down.weight", "lora_up.weight"),
}
WITHOUT_ALPHA = ("diffsynth", "diffusers' trainers")
IN_FOLDERS = {"peft": "adapter_model.safetensors", "diffusers' trainers": "pytorch_lora_weights.safetensors"}


def denoiser_weights(folder):
    return {
        name: x
        for file in (folder / "transformer").glob("*.safetensors")
        for name, x in load_file(file).items()
    }


def random_lora(folder, seed=0, pattern=""):
    """`down` and `up` for every linear layer whose name has the pattern. They change it by `up @ down`."""
    torch.manual_seed(seed)
    return {
        name.removesuffix(".weight"): (
            torch.randn(RANK, x.shape[1]) / x.shape[1] ** 0.5,
            torch.randn(len(x), RANK) / 10,
        )
        for name, x in sorted(denoiser_weights(folder).items())
        if x.ndim == 2 and re.search(pattern, name)
    }


def write_lora(path, lora, spelling="diffsynth"):
    (form, down_key, up_key), tensors, header = SPELLINGS[spelling], {}, None
    for module, (down, up) in lora.items():
        name = form.format(module.replace(".", "_") if form.endswith("_{}") else module)
        tensors |= {
            f"{name}.{down_key}": down,
            f"{name}.{up_key}": up * (1 if spelling in WITHOUT_ALPHA else RANK / ALPHA),
        }
        if spelling in ("kohya", "lycoris", "comfyui", "whole model", "lightning"):
            tensors[f"{name}.alpha"] = torch.tensor(ALPHA)
    if spelling == "diffusers":
        header = {
            "lora_adapter_metadata": json.dumps({"transformer.lora_alpha": ALPHA, "transformer.r": RANK})
        }
    if spelling in IN_FOLDERS:
        path.mkdir()
    if spelling == "peft":
        (path / "adapter_config.json").write_text(json.dumps({"lora_alpha": ALPHA, "r": RANK}))
    save_file(tensors, path / IN_FOLDERS.get(spelling, ""), header)
    return path


def overflowing_lora(path, folder):
    """Its values are finite, but the denoiser's output with it is not."""
    lora = random_lora(folder, pattern="^proj_out")
    return write_lora(path, {name: (down * 1e30, up * 1e30) for name, (down, up) in lora.items()})
