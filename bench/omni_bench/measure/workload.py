"""What one guided denoising step computes, and the inputs that the benchmark makes up for it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from omni_models.layers.heads import Heads
from omni_models.llm.config import LanguageConfig
from omni_models.runtime.context import RuntimeContext
from omni_models.vae.latent_format import Size

# Prompts are digits, since every tokenizer makes one token of a digit. Qwen-Image's template adds 5 more.
PROMPT_DIGITS = 59
DIT_MLP_RATIO = 4


class LinearShape(NamedTuple):
    out_features: int
    in_features: int


class BlockShapes(NamedTuple):
    """The four weight matrices of a transformer block."""

    qkv: LinearShape
    out: LinearShape
    up: LinearShape  # It includes the gate, where the MLP has one.
    down: LinearShape

    @property
    def num_weights(self) -> int:
        return sum(shape.out_features * shape.in_features for shape in self)


def dit_block_shapes(hidden_size: int) -> BlockShapes:
    intermediate_size = DIT_MLP_RATIO * hidden_size
    return BlockShapes(
        qkv=LinearShape(3 * hidden_size, hidden_size),
        out=LinearShape(hidden_size, hidden_size),
        up=LinearShape(intermediate_size, hidden_size),
        down=LinearShape(hidden_size, intermediate_size),
    )


def decoder_layer_shapes(config: LanguageConfig) -> BlockShapes:
    num_heads, num_kv_heads, head_dim = config.heads
    return BlockShapes(
        qkv=LinearShape((num_heads + 2 * num_kv_heads) * head_dim, config.hidden_size),
        out=LinearShape(config.hidden_size, num_heads * head_dim),
        up=LinearShape(2 * config.intermediate_size, config.hidden_size),
        down=LinearShape(config.hidden_size, config.intermediate_size),
    )


@dataclass(frozen=True, kw_only=True)
class GuidedStep:
    """The shapes of one denoising step with all its guidance branches."""

    size: Size
    num_input_images: int
    num_layers: int
    heads: Heads
    block_shapes: BlockShapes
    image_rows: int  # The step's largest matrix products have this many rows.
    q_lens: list[int]  # These two lists have an entry for each branch.
    kv_lens: list[int]

    @property
    def label(self) -> str:
        width, height = self.size
        return f"{width}x{height}"

    @property
    def hidden_size(self) -> int:
        return self.block_shapes.qkv.in_features

    @property
    def num_branches(self) -> int:
        return len(self.q_lens)

    @property
    def guidance(self) -> str:
        """For titles. Qwen-Image 2.1 is unguided by default."""
        return "guided" if self.num_branches > 1 else "unguided"

    @property
    def guidance_with_article(self) -> str:
        return "a guided" if self.num_branches > 1 else "an unguided"

    def block_linear_flops(self, rows: int) -> int:
        return 2 * rows * self.block_shapes.num_weights

    @property
    def block_attention_flops(self) -> int:
        num_scores = sum(q_len * kv_len for q_len, kv_len in zip(self.q_lens, self.kv_lens, strict=True))
        return 4 * self.hidden_size * num_scores


def random_tensor(context: RuntimeContext, *shape: int) -> Tensor:
    return torch.randn(shape, device=context.device, dtype=context.dtype)


def scaled_as_weight(tensor: Tensor) -> Tensor:
    """Bring a standard normal tensor to the magnitude of trained weights."""
    return tensor / 50


def noise_images(size: Size, count: int) -> list[Image.Image]:
    width, height = size
    pixel_values = np.random.default_rng(0).integers(256, size=(count, height, width, 3), dtype=np.uint8)
    return [Image.fromarray(pixels) for pixels in pixel_values]


def digit_prompt(num_digits: int) -> str:
    return "7" * num_digits


def guided_request(step: GuidedStep, num_steps: int, prompt_digits: int = PROMPT_DIGITS) -> dict[str, Any]:
    """The options of `omni_rt.generate` for a request whose steps have this shape."""
    width, height = step.size
    request: dict[str, Any] = {
        "prompt": digit_prompt(prompt_digits),
        "width": width,
        "height": height,
        "seed": 0,
        "num_inference_steps": num_steps,
    }
    if step.num_input_images:
        request["image"] = noise_images(step.size, step.num_input_images)
    return request
