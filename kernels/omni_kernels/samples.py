"""Sample calls of every op, in each form that the models use, for checking a device or a compiler."""

from collections.abc import Callable, Iterator
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from omni_platforms import platform_of

from .attention import Sequences
from .dequantize_gguf import BLOCK_SIZES
from .int4 import pack
from .qk_norm_rope import HeadNorm
from .quantize import ACTIVATIONS, int8_reference, is_fp8

HEAD_DIM = 128
NUM_ROWS = 19


class Sample(NamedTuple):
    """One call of a public op."""

    op: str
    form: str  # This describes the variant, for reports.
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def _is_8_bit_variant(self) -> bool:
        """Such an op shares the module of the op whose result it writes in 8 bits."""
        return self.op.endswith(("_norm_fp8", "_norm_int8", "quantize_int8"))

    @property
    def _module(self) -> ModuleType:
        name = self.op.rpartition("_")[0] if self._is_8_bit_variant else self.op
        return import_module(f"{__package__}.{name}")

    @property
    def function(self) -> Callable[..., Any]:
        return getattr(self._module, self.op)

    @property
    def reference(self) -> Callable[..., Any]:
        if not self._is_8_bit_variant:
            return self._module.reference
        return self._module.fp8_reference if self.op.endswith("_fp8") else self._module.int8_reference

    @property
    def quantizes(self) -> bool:
        return self.op in ("quantize", "fp8_linear_quantize") or self._is_8_bit_variant

    def map(self, transform: Callable[[Tensor], Tensor]) -> "Sample":
        return tree_map_only(Tensor, transform, self)

    def to(self, device: torch.device) -> "Sample":
        """Move the tensors to `device`, converting FP8 ones to that device's FP8 type."""
        fp8_dtype = platform_of(device).fp8_dtype

        def move(x: Tensor) -> Tensor:
            if is_fp8(x):
                x = x.float().to(fp8_dtype)
            return x.to(device)

        return self.map(move)

    def results(self, function: Callable[..., Any]) -> list[Tensor]:
        """Call `function` on copies of the arguments. Return its outputs, or the copies if it has none."""
        copy = self.map(torch.clone)
        outputs = function(*copy.arguments, **copy.options)
        if outputs is None:
            outputs = (copy.arguments, copy.options)
        elif self.quantizes:  # FP8 types differ in range, so only dequantised values can be compared.
            *others, values, scales = outputs
            outputs = (*others, values.float() * scales[:, None])
        return [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)]


def samples(dtype: torch.dtype, heads: int = 32) -> Iterator[Sample]:
    """Yield the same samples each time, on the CPU.

    `heads` must be a multiple of 4. With 32, the sizes are GLM-Image's.
    """
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    hidden_size = heads * HEAD_DIM
    x = randn(NUM_ROWS, hidden_size)
    update = randn(NUM_ROWS, hidden_size)
    norm_weight = randn(hidden_size)
    indices = torch.arange(NUM_ROWS).roll(3)
    shift, scale, gate = randn(3, 2, hidden_size)

    # Norms and other ops on rows.
    yield Sample("modulated_norm", "plain", (x, shift[0], scale[0]), {})
    modulation_index = indices % 2
    arguments: tuple[Any, ...] = (x, shift, scale, update, gate, modulation_index, indices)
    yield Sample("modulated_norm", "gated, two sets, gathered", arguments, {})
    yield Sample("rms_norm", "SiLU", (randn(300, 96), randn(96)), {"silu": True})
    yield Sample("group_norm", "SiLU", (randn(300, 512), *randn(2, 512)), {"silu": True, "overwrite": True})
    yield Sample("residual_norm", "normed update", (x, norm_weight, update, randn(hidden_size)), {})
    yield Sample("swiglu", "", (x,), {})
    yield Sample("bias_add", "", (randn(3, 50, 96), randn(96), *randn(2, 3, 50, 96)), {})
    yield Sample("copy_rows", "", (x, indices, randn(2 * NUM_ROWS, hidden_size), indices + 5), {})

    # Linear layers.
    out_features = hidden_size + 512
    weight = randn(out_features, hidden_size) / hidden_size**0.5
    bias = randn(out_features)
    yield Sample("linear_gelu", "", (x, weight, bias), {})
    yield Sample("fused_linear", "1 row, plain", (x[:1], weight[:hidden_size]), {})
    for num_rows in (1, 16):
        update_weight = randn(hidden_size)
        arguments = (x[:num_rows], weight, bias, norm_weight, update[:num_rows], update_weight)
        yield Sample("fused_linear", f"{num_rows} row(s), all folded in", arguments, {"gated": True})

    # FP8.
    yield Sample("modulated_norm_fp8", "gated", (x, shift[0], scale[0], update, gate[0]), {})
    yield Sample("residual_norm_fp8", "", (x, norm_weight, update), {})
    yield Sample("quantize", "gathered, GELU", (x, indices), {"activation": "gelu"})
    yield Sample("quantize", "SwiGLU", (x,), {"activation": "swiglu"})
    # Both FP8 types hold these values exactly, so `Sample.to` changes none of them.
    fp8_weight = (16 * weight * hidden_size**0.5).to(platform_of(x.device).fp8_dtype)
    weight_scales = randn(out_features).float().exp() / hidden_size
    yield Sample("dequantize_fp8", "", (fp8_weight[:NUM_ROWS], weight_scales[:NUM_ROWS], update), {})
    for num_rows in (1, 16):
        arguments = (x[:num_rows], fp8_weight, bias, norm_weight, None, None, weight_scales)
        yield Sample("fused_linear", f"{num_rows} row(s), FP8 weights", arguments, {})
    if dtype == torch.bfloat16:
        # A row times itself would sum terms of one sign, of which Hopper's FP8 accumulator drops 5%.
        fp8_x = (16 * x).to(fp8_weight.dtype)
        x_scales = 128 * weight_scales[:NUM_ROWS]  # The product is then as large as the bias.
        arguments = (fp8_x, x_scales, fp8_weight, weight_scales, bias)
        for activation in ACTIVATIONS:
            yield Sample("fp8_linear", activation or "", arguments, {"activation": activation})
            yield Sample("fp8_linear_quantize", activation or "", arguments, {"activation": activation})
        gated: tuple[Tensor, ...] = (randn(NUM_ROWS, out_features), randn(2, out_features), modulation_index)
        yield Sample("gated_residual_linear", "FP8, two sets", (*arguments, *gated), {})

    # INT8.
    yield Sample("modulated_norm_int8", "gated", (x, shift[0], scale[0], update, gate[0]), {})
    yield Sample("residual_norm_int8", "", (x, norm_weight, update), {})
    yield Sample("quantize_int8", "gathered, GELU", (x, indices), {"activation": "gelu"})
    yield Sample("quantize_int8", "groups of 64", (x,), {"group_size": 64})
    int8_weight = (16 * weight * hidden_size**0.5).round().to(torch.int8)
    if dtype == torch.bfloat16:
        int8_x, x_scales = int8_reference(x)
        arguments = (int8_x[:1], x_scales[:1], int8_weight, weight_scales, bias)
        yield Sample("int8_linear", "1 row, swiglu", arguments, {"activation": "swiglu"})
        arguments = (int8_x, x_scales, int8_weight, weight_scales, bias)
        yield Sample("int8_linear", "", arguments, {})
        gated = (randn(NUM_ROWS, out_features), randn(out_features))
        yield Sample("gated_residual_linear", "INT8", (*arguments, *gated), {})
    else:
        yield Sample(
            "fused_linear", "1 row, INT8 weights", (x[:1], int8_weight), {"weight_scales": weight_scales}
        )

    # INT4.
    int4_weight = pack(weight)
    yield Sample("int4_linear", "", (x, *int4_weight), {})
    yield Sample("int4_linear", "1 row, swiglu", (x[:1], *int4_weight, bias), {"activation": "swiglu"})

    num_kv_heads = heads // 4
    yield from _rope_samples(randn, heads, num_kv_heads, indices)
    yield from _attention_samples(randn, heads, num_kv_heads)
    sampler = _sampler_sample(randn, vocab_size=4 * hidden_size)
    yield sampler
    yield sampler._replace(form="with Gumbel noise", options={"gumbel": True})
    for block_type in ("Q4_K", "Q6_K"):
        yield gguf_sample(block_type, randn(NUM_ROWS, 512), generator)


def gguf_sample(block_type: str, out: Tensor, generator: torch.Generator | None = None) -> Sample:
    num_rows, width = out.shape
    shape = (num_rows, BLOCK_SIZES[block_type].bytes_of(width))
    blocks = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
    blocks &= 0b10111111  # Without the top bit of its exponent, any float16 among them is finite.
    return Sample("dequantize_gguf", block_type, (blocks, out), {"block_type": block_type})


def _rope_samples(
    randn: Callable[..., Tensor], num_heads: int, num_kv_heads: int, indices: Tensor
) -> Iterator[Sample]:
    rope_angles = 10 * randn(NUM_ROWS, HEAD_DIM // 2).float()
    cos_sin = torch.stack([rope_angles.cos(), rope_angles.sin()], -1)
    q = randn(NUM_ROWS, num_heads, HEAD_DIM)
    k, v = randn(2, NUM_ROWS, num_kv_heads, HEAD_DIM)
    q_to = (randn(NUM_ROWS, num_heads, HEAD_DIM), indices)
    kv_to = (randn(NUM_ROWS + 5, 2, num_kv_heads, HEAD_DIM), indices + 5)
    q_weight, k_weight = randn(2, HEAD_DIM)
    for form, norm, pair_distance in [
        ("RMS, neighbours", HeadNorm("rms", q_weight, k_weight), 1),
        ("layer, halves", HeadNorm("layer"), HEAD_DIM // 2),
        ("no norm, quarters", None, HEAD_DIM // 4),
    ]:
        options = {"q_to": q_to, "kv_to": kv_to, "norm": norm, "pair_distance": pair_distance}
        yield Sample("qk_norm_rope", form, (q, k, v, cos_sin), options)


def _attention_samples(randn: Callable[..., Tensor], num_heads: int, num_kv_heads: int) -> Iterator[Sample]:
    queries = Sequences.of([150, 0, 7], "cpu")
    keys = Sequences.of([290, 0, 7], "cpu")
    q = randn(queries.rows, num_heads, HEAD_DIM)
    k, v = randn(2, keys.rows, num_kv_heads, HEAD_DIM)
    yield Sample("attention", "full", (q, k, v, queries, keys), {"causal": False})
    yield Sample("attention", "causal", (q, k, v, queries, keys), {"causal": True})
    yield Sample("attention_with_lse", "", (q, k, v, queries, keys), {})

    q = randn(2, num_heads, HEAD_DIM)
    cache = randn(300, 2, num_kv_heads, HEAD_DIM)
    first = torch.tensor([0, 200])
    last = torch.tensor([199, 230])
    yield Sample("decode_attention", "", (q, cache, first, last), {})


def _sampler_sample(randn: Callable[..., Tensor], vocab_size: int) -> Sample:
    logits = 3 * randn(2, vocab_size)
    penalty_mask = randn(2, vocab_size) > 1
    greedy = [0, 0, 1, 1, 0]  # These are temperature, top-k, top-p, the repetition penalty and min-p.
    filtered = [0.9, 5, 0.75, 1.5, 0.1]
    uniforms = torch.tensor([0.5, 0.6])
    return Sample("sample", "", (logits, torch.tensor([greedy, filtered]), uniforms, penalty_mask), {})
