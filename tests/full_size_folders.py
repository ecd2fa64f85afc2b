"""GLM-Image, Bagel and Qwen-Image 2.1 at their real sizes, as folders of `load_format="dummy"`'s weights.

`python tests/full_size_folders.py glm` (or `bagel`, or `qwen21`) writes one into $FULL_SIZE_DIR.
It has only the tensors that the engine reads.
"""

import json
import re
import shutil
import sys
from math import prod

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from transformers import ByT5Tokenizer

from full_size_checkpoint import folder_of
from full_size_files import stored_shapes
from omni_bench.families import qwen_image_21
from omni_models.checkpoint.dummy import random_tensor
from omni_models.checkpoint.stored_matrix import DTYPES, HEADER_LENGTH_BYTES
from omni_models.families.bagel.names import VAE_FILE
from omni_models.families.glm_image.processor import byte_processor
from omni_models.families.registry import PUBLISHED, open_model
from omni_platforms import choose_devices

MAX_SHARD_BYTES = 5 * 10**9
IMAGE_SETTINGS = "processor/preprocessor_config.json"


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2))


def write_weights(path, shapes, device, dtype="BF16", spell=str):
    """It holds one tensor at a time, where safetensors' own writer wants them all."""
    header = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, shape in shapes.items():
        end = start + prod(shape) * DTYPES[dtype].itemsize
        header[spell(name)] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        start = end
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)  # aligns the tensors

    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(HEADER_LENGTH_BYTES, "little"))
        file.write(encoded)
        for name, shape in shapes.items():
            tensor = random_tensor(name, shape, device).to("cpu", DTYPES[dtype])
            file.write(tensor.flatten().view(torch.uint8).numpy())


def write_component(model, component, folder, device, spell=str):
    """In shards if it is large, under the file names that diffusers and transformers give them."""
    stem = "model" if component.endswith("encoder") else "diffusion_pytorch_model"
    shapes = stored_shapes(model, component)
    split = split_state_dict_into_shards_factory(
        shapes,
        get_storage_size=lambda shape: prod(shape) * torch.bfloat16.itemsize,
        filename_pattern=stem + "{suffix}.safetensors",
        max_shard_size=MAX_SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        write_weights(folder / component / file, {name: shapes[name] for name in names}, device, spell=spell)
    if split.is_sharded:
        weight_map = {spell(name): file for name, file in split.tensor_to_filename.items()}
        index = {"metadata": split.metadata, "weight_map": weight_map}
        write_json(folder / component / f"{stem}.safetensors.index.json", index)


def write_glm(model, folder, device):
    num_codes = model.prior_config.vq_config.num_embeddings
    processor = byte_processor(num_codes, model.checkpoint.read_json(IMAGE_SETTINGS))
    processor.save_pretrained(folder / "processor")
    ByT5Tokenizer().save_pretrained(folder / "tokenizer")
    for component in ("vision_language_encoder", "text_encoder", "transformer", "vae"):
        write_component(model, component, folder, device)


def write_bagel(model, folder, device):
    model.tokenizer._tokenizer.save(str(folder / "tokenizer.json"))
    for file, dtype in [(model.stored.transformer_file, "BF16"), (VAE_FILE, "F32")]:
        write_weights(folder / file, stored_shapes(model, file), device, dtype)


def qwen3_vl_name(name):
    """How transformers spells a name of the text encoder's."""
    return "model." + re.sub(r"^model\.", "language_model.", name)


def write_qwen21(model, folder, device):
    processor = qwen_image_21.byte_processor(**model.checkpoint.read_json(IMAGE_SETTINGS))
    processor.save_pretrained(folder / "processor")
    write_component(model, "text_encoder", folder, device, spell=qwen3_vl_name)
    for component in ("transformer", "vae"):
        write_component(model, component, folder, device)


MODELS = {
    "glm": ("zai-org/GLM-Image", write_glm),
    "bagel": ("ByteDance-Seed/BAGEL-7B-MoT", write_bagel),
    "qwen21": ("Qwen/Qwen-Image-2.1", write_qwen21),
}


def folder_for(hub_id):
    return folder_of(hub_id.partition("/")[2])


def write_folder(name, device):
    """The folder has its name only while it is complete, since make looks for nothing else."""
    hub_id, write_family = MODELS[name]
    folder = folder_for(hub_id)
    unfinished = folder.with_name(f"{folder.name}.unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(unfinished))

    for path, config in PUBLISHED[hub_id].items():
        write_json(unfinished / path, config)
    write_family(open_model(hub_id, dummy=True), unfinished, device)
    return unfinished.rename(folder)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [name] if name in MODELS:
            write_folder(name, choose_devices(None)[0])
        case _:
            sys.exit(__doc__)
