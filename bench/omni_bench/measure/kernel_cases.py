"""A call of each kernel at any shape, with the bytes that it must move and the arithmetic that it must do."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from omni_kernels import HeadNorm, quantize, quantize_int8
from omni_kernels.dequantize_gguf import BLOCK_SIZES
from omni_kernels.int4 import pack
from omni_kernels.quantize import width_after
from omni_kernels.samples import gguf_sample
from omni_models.layers.heads import Heads
from omni_models.request.options import SamplingParams
from omni_models.runtime.context import RuntimeContext

from .workload import (
    DIT_MLP_RATIO,
    GuidedStep,
    LinearShape,
    decoder_layer_shapes,
    random_tensor,
    scaled_as_weight,
)

PROMPT_ROWS = 64
CACHED_TOKENS = 1024
DECODE_BATCH_SIZES = (1, 16)
QUANTIZED_ELEMENT = 0.5  # In `elements_moved`, an 8-bit value counts as half of a bfloat16 one.
INT4_ELEMENT = 4.5 / 16  # This includes its share of its group's scale and offset.

NumberFormat = Literal["fp8", "int8"]
NUMBER_FORMATS: tuple[NumberFormat, ...] = ("fp8", "int8")


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Case(NamedTuple):
    op: str
    shape: str  # This is the label in the report.
    elements_moved: float  # Reads and writes both count.
    flops: int  # Outside matrix products, this is a rough count.
    arguments: Callable[[], Arguments]  # Each call allocates new tensors.


def _label(*sizes: int, variant: str | None = None) -> str:
    shape = " x ".join(str(size) for size in sizes)
    return f"{shape}, {variant}" if variant else shape


def _residual_norm_elements(rows: int, hidden_size: int, output: NumberFormat | None) -> float:
    """Such a kernel reads the residual and an update, and writes their sum and its norm."""
    norm_output = QUANTIZED_ELEMENT if output else 1
    return (3 + norm_output) * rows * hidden_size


@dataclass(frozen=True)
class Cases:
    """Builds the cases of one model. Each method is named after its op in `omni_kernels`."""

    model: Any
    context: RuntimeContext

    def new(self, *shape: int) -> Tensor:
        return random_tensor(self.context, *shape)

    def _weight(self, shape: LinearShape) -> Tensor:
        return scaled_as_weight(self.new(*shape))

    def _row_indices(self, rows: int) -> Tensor:
        """The rows move as they do in joint attention, where the prompt's come first."""
        return torch.arange(rows, device=self.context.device).roll(PROMPT_ROWS)

    def modulated_norm(self, rows: int, hidden_size: int, output: NumberFormat | None = None) -> Case:
        def arguments() -> Arguments:
            x = self.new(rows, hidden_size)
            update = self.new(rows, hidden_size)
            shift, scale, gate = (self.new(hidden_size) for _ in range(3))
            return Arguments((x, shift, scale, update, gate), {})

        return Case(
            op=f"modulated_norm_{output}" if output else "modulated_norm",
            shape=_label(rows, hidden_size),
            elements_moved=_residual_norm_elements(rows, hidden_size, output),
            flops=10 * rows * hidden_size,
            arguments=arguments,
        )

    def residual_norm(self, rows: int, hidden_size: int, output: NumberFormat | None = None) -> Case:
        def arguments() -> Arguments:
            x = self.new(rows, hidden_size)
            weight = self.new(hidden_size)
            update = self.new(rows, hidden_size)
            return Arguments((x, weight, update), {})

        return Case(
            op=f"residual_norm_{output}" if output else "residual_norm",
            shape=_label(rows, hidden_size),
            elements_moved=_residual_norm_elements(rows, hidden_size, output),
            flops=5 * rows * hidden_size,
            arguments=arguments,
        )

    def rms_norm(self, rows: int, hidden_size: int, silu: bool) -> Case:
        def arguments() -> Arguments:
            x = self.new(rows, hidden_size)
            weight = self.new(hidden_size)
            return Arguments((x, weight), {"silu": silu})

        flops_per_element = 8 if silu else 4
        return Case(
            op="rms_norm",
            shape=_label(rows, hidden_size, variant="SiLU" if silu else None),
            elements_moved=2 * rows * hidden_size,
            flops=flops_per_element * rows * hidden_size,
            arguments=arguments,
        )

    def group_norm(self, pixels: int, channels: int) -> Case:
        def arguments() -> Arguments:
            x = self.new(pixels, channels)
            weight = self.new(channels)
            bias = self.new(channels)
            return Arguments((x, weight, bias), {"silu": True})

        return Case(
            op="group_norm",
            shape=_label(pixels, channels, variant="SiLU"),
            # The feature map is larger than the GPU's cache, so it must be read twice.
            elements_moved=3 * pixels * channels,
            flops=11 * pixels * channels,
            arguments=arguments,
        )

    def bias_add(self, size: tuple[int, int], channels: int) -> Case:
        width, height = size
        num_elements = height * width * channels

        def arguments() -> Arguments:
            x, residual, out = (self.new(height, width, channels) for _ in range(3))
            return Arguments((x, self.new(channels), residual, out), {})

        return Case(
            op="bias_add",
            shape=_label(height, width, channels),
            elements_moved=3 * num_elements,
            flops=2 * num_elements,
            arguments=arguments,
        )

    def swiglu(self, rows: int, intermediate_size: int) -> Case:
        def arguments() -> Arguments:
            gate_up = self.new(rows, 2 * intermediate_size)
            return Arguments((gate_up,), {})

        return Case(
            op="swiglu",
            shape=_label(rows, 2 * intermediate_size),
            elements_moved=3 * rows * intermediate_size,
            flops=5 * rows * intermediate_size,
            arguments=arguments,
        )

    def linear_gelu(self, rows: int, hidden_size: int) -> Case:
        intermediate_size = DIT_MLP_RATIO * hidden_size

        def arguments() -> Arguments:
            x = self.new(rows, hidden_size)
            weight = self._weight(LinearShape(intermediate_size, hidden_size))
            bias = self.new(intermediate_size)
            return Arguments((x, weight, bias), {})

        return Case(
            op="linear_gelu",
            shape=_label(rows, intermediate_size, hidden_size),
            elements_moved=(rows + intermediate_size) * hidden_size + rows * intermediate_size,
            flops=2 * rows * intermediate_size * hidden_size,
            arguments=arguments,
        )

    def quantize(self, rows: int, features: int, output: NumberFormat, gelu: bool = False) -> Case:
        activation = "gelu" if gelu else None

        def arguments() -> Arguments:
            x = self.new(rows, features)
            return Arguments((x,), {"activation": activation})

        flops_per_element = 9 if gelu else 3
        return Case(
            op="quantize" if output == "fp8" else "quantize_int8",
            shape=_label(rows, features, variant=activation),
            elements_moved=(1 + QUANTIZED_ELEMENT) * rows * features,
            flops=flops_per_element * rows * features,
            arguments=arguments,
        )

    def quantized_linear(
        self, rows: int, shape: LinearShape, operands: NumberFormat, activation: str | None
    ) -> Case:
        out_features, in_features = shape
        quantize_rows = quantize if operands == "fp8" else quantize_int8

        def arguments() -> Arguments:
            x, x_scales = quantize_rows(self.new(rows, in_features))
            weight, weight_scales = quantize_rows(self._weight(shape))
            bias = self.new(out_features).bfloat16()
            return Arguments((x, x_scales, weight, weight_scales, bias), {"activation": activation})

        elements_read = (rows + out_features) * in_features * QUANTIZED_ELEMENT
        elements_written = rows * width_after(activation, out_features)
        return Case(
            op=f"{operands}_linear",
            shape=_label(rows, out_features, in_features, variant=activation),
            elements_moved=elements_read + elements_written,
            flops=2 * rows * out_features * in_features,
            arguments=arguments,
        )

    def fp8_linear_quantize(self, rows: int, shape: LinearShape, activation: str) -> Case:
        linear = self.quantized_linear(rows, shape, "fp8", activation)
        elements_saved = (1 - QUANTIZED_ELEMENT) * rows * width_after(activation, shape.out_features)
        return linear._replace(
            op="fp8_linear_quantize", elements_moved=linear.elements_moved - elements_saved
        )

    def gated_residual_linear(self, rows: int, shape: LinearShape) -> Case:
        linear = self.quantized_linear(rows, shape, "fp8", activation=None)

        def arguments() -> Arguments:
            residual = self.new(rows, shape.out_features).bfloat16()
            gate = self.new(shape.out_features).bfloat16()
            return Arguments((*linear.arguments().args, residual, gate), {})

        return linear._replace(
            op="gated_residual_linear",
            elements_moved=linear.elements_moved + rows * shape.out_features,
            arguments=arguments,
        )

    def qk_norm_rope(self, step: GuidedStep, rms_norm: bool, rotate_half: bool) -> Case:
        """Without `rms_norm`, Q and K get a layer norm that has no weights."""
        rows = step.image_rows
        num_heads, num_kv_heads, head_dim = step.heads

        def arguments() -> Arguments:
            qkv = self.new(rows, num_heads + 2 * num_kv_heads, head_dim)
            q, k, v = qkv.split([num_heads, num_kv_heads, num_kv_heads], dim=1)
            cos_sin = self.new(rows, head_dim // 2, 2).float()
            norm = HeadNorm("rms", self.new(head_dim), self.new(head_dim)) if rms_norm else HeadNorm("layer")
            kwargs = {
                "q_to": (self.new(rows, num_heads, head_dim), self._row_indices(rows)),
                "kv_to": (self.new(rows, 2, num_kv_heads, head_dim), self._row_indices(rows)),
                "norm": norm,
                "pair_distance": head_dim // 2 if rotate_half else 1,
            }
            return Arguments((q, k, v, cos_sin), kwargs)

        qkv_features = (num_heads + 2 * num_kv_heads) * head_dim
        qk_features = (num_heads + num_kv_heads) * head_dim
        return Case(
            op="qk_norm_rope",
            shape=_label(rows, qkv_features),
            elements_moved=2 * rows * qkv_features,
            flops=7 * rows * qk_features,
            arguments=arguments,
        )

    def copy_rows(self, step: GuidedStep) -> Case:
        """Copies the cached keys and values of an input image that is as large as the output."""
        rows = step.q_lens[0]
        kv_features = 2 * step.heads.num_kv_heads * step.heads.head_dim

        def arguments() -> Arguments:
            source = self.new(rows, kv_features)
            target = self.new(rows, kv_features)
            return Arguments((source, self._row_indices(rows), target, self._row_indices(rows)), {})

        return Case(
            op="copy_rows",
            shape=_label(rows, kv_features),
            elements_moved=2 * rows * kv_features,
            flops=0,
            arguments=arguments,
        )

    def fused_linear(self, rows: int, shape: LinearShape, normed: bool = False, gated: bool = False) -> Case:
        out_features, in_features = shape

        def arguments() -> Arguments:
            kwargs: dict[str, Any] = {}
            if normed:
                kwargs["norm"] = self.new(in_features)
                kwargs["update"] = self.new(rows, in_features)
                kwargs["gated"] = gated
                if self.model.language_config.post_norms:
                    kwargs["update_weight"] = self.new(in_features)
            x = self.new(rows, in_features)
            return Arguments((x, self._weight(shape)), kwargs)

        variant = None
        if normed:
            variant = "normed, gated" if gated else "normed"
        return Case(
            op="fused_linear",
            shape=_label(rows, out_features, in_features, variant=variant),
            elements_moved=out_features * in_features,  # Beside the weights, a few rows are negligible.
            flops=2 * rows * out_features * in_features,
            arguments=arguments,
        )

    def int4_linear(self, rows: int, shape: LinearShape, activation: str | None = None) -> Case:
        out_features, in_features = shape

        def arguments() -> Arguments:
            x = self.new(rows, in_features)
            return Arguments((x, *pack(self._weight(shape))), {"activation": activation})

        return Case(
            op="int4_linear",
            shape=_label(rows, out_features, in_features, variant=activation),
            elements_moved=INT4_ELEMENT * out_features * in_features,
            flops=2 * rows * out_features * in_features,
            arguments=arguments,
        )

    def dequantize_fp8(self, shape: LinearShape) -> Case:
        num_weights = shape.out_features * shape.in_features
        return Case(
            op="dequantize_fp8",
            shape=_label(*shape),
            elements_moved=(QUANTIZED_ELEMENT + 1) * num_weights,
            flops=num_weights,
            arguments=lambda: Arguments((*quantize(self._weight(shape)), self.new(*shape)), {}),
        )

    def dequantize_gguf(self, shape: LinearShape, block_type: str) -> Case:
        out_features, in_features = shape

        def arguments() -> Arguments:
            sample = gguf_sample(block_type, self.new(*shape))
            blocks, out = sample.arguments
            return Arguments((blocks.to(out.device), out), sample.options)

        bytes_read = out_features * BLOCK_SIZES[block_type].bytes_of(in_features)
        return Case(
            op="dequantize_gguf",
            shape=_label(*shape, variant=block_type),
            elements_moved=QUANTIZED_ELEMENT * bytes_read + out_features * in_features,
            flops=2 * out_features * in_features,
            arguments=arguments,
        )

    def decode_attention(self, heads: Heads) -> Case:
        num_heads, num_kv_heads, head_dim = heads

        def arguments() -> Arguments:
            q = self.new(1, num_heads, head_dim)
            kv_cache = self.new(CACHED_TOKENS, 2, num_kv_heads, head_dim)
            first_slot, last_slot = torch.tensor([[0], [CACHED_TOKENS - 1]], device=self.context.device)
            return Arguments((q, kv_cache, first_slot, last_slot), {})

        return Case(
            op="decode_attention",
            shape=_label(1, num_heads, head_dim, variant=f"{CACHED_TOKENS} slots"),
            elements_moved=2 * CACHED_TOKENS * num_kv_heads * head_dim,
            flops=4 * CACHED_TOKENS * num_heads * head_dim,
            arguments=arguments,
        )

    def sample(self, vocab_size: int, gumbel: bool) -> Case:
        defaults = self.model.token_defaults({"output": "text"})
        params = SamplingParams(
            **{name: defaults[name] for name in SamplingParams._fields if name in defaults}
        )

        def arguments() -> Arguments:
            logits = 3 * self.new(1, vocab_size)
            settings = torch.tensor([params], dtype=torch.float32, device=self.context.device)
            uniform_draws = torch.rand(1, device=self.context.device)
            penalty_mask = self.new(1, vocab_size) > 2  # This marks about 2% of the tokens.
            return Arguments((logits, settings, uniform_draws, penalty_mask), {"gumbel": gumbel})

        return Case(
            op="sample",
            shape=_label(1, vocab_size, variant="top-p" if params.temperature else "greedy"),
            elements_moved=vocab_size,
            flops=0,
            arguments=arguments,
        )

    def decode_step(self, vocab_size: int, gumbel: bool = False) -> Iterator[Case]:
        """All the cases of the language model's decode step."""
        config = self.model.language_config
        shapes = decoder_layer_shapes(config)
        for rows in DECODE_BATCH_SIZES:
            yield self.fused_linear(rows, shapes.qkv, normed=True)
            yield self.fused_linear(rows, shapes.out)
            yield self.fused_linear(rows, shapes.up, normed=True, gated=True)
            yield self.fused_linear(rows, shapes.down)
            yield self.int4_linear(rows, shapes.up, activation="swiglu")
            yield self.int4_linear(rows, shapes.down)
        yield self.decode_attention(config.heads)
        yield self.sample(vocab_size, gumbel)
