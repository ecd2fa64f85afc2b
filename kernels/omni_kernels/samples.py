"""A call of every op in each form that the models use, for checking a device or a compiler."""

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from omni_platforms import platform_of

from .attention import Sequences
from .qk_norm_rope import HeadNorm
from .quantize import ACTIVATIONS, is_fp8

HEAD_DIM = 128
ROWS = 19


class Sample(NamedTuple):
    op: str
    form: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def _file(self) -> Any:
        return import_module(f"{__package__}.{self.op.removesuffix('_fp8')}")

    @property
    def function(self) -> Callable[..., Any]:
        return getattr(self._file, self.op)

    @property
    def reference(self) -> Callable[..., Any]:
        return self._file.fp8_reference if self.op.endswith("_fp8") else self._file.reference

    @property
    def gives_fp8(self) -> bool:
        return self.op == "quantize" or self.op.endswith("_fp8")

    def map(self, change: Callable[[Tensor], Tensor]) -> "Sample":
        return tree_map_only(Tensor, change, self)

    def to(self, device: torch.device) -> "Sample":
        """FP8 tensors take that device's type."""
        fp8 = platform_of(device).fp8_dtype
        return self.map(lambda x: (x.float().to(fp8) if is_fp8(x) else x).to(device))

    def results(self, function: Callable[..., Any]) -> list[Tensor]:
        """What `function` returns, or if it works in place, its arguments. It gets copies of them."""
        *_, arguments, options = self.map(torch.clone)
        returned = function(*arguments, **options)
        if self.gives_fp8:  # types differ in range, so only the product can be compared
            returned = *returned[:-2], returned[-2].float() * returned[-1][:, None]
        leaves = tree_leaves((arguments, options) if returned is None else returned)
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def samples(dtype: torch.dtype, heads: int = 32) -> Iterator[Sample]:
    """On the CPU, and the same each time. With 32 `heads`, a multiple of 4, the widths are GLM-Image's."""
    generator, width = torch.Generator().manual_seed(0), heads * HEAD_DIM

    def new(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    x, update, weight, places = new(ROWS, width), new(ROWS, width), new(width), torch.arange(ROWS).roll(3)
    shift, scale, gate = new(3, 2, width)
    yield Sample("modulated_norm", "plain", (x, shift[0], scale[0]), {})
    yield Sample(
        "modulated_norm", "gated, two sets, gathered", (x, shift, scale, update, gate, places % 2, places), {}
    )
    yield Sample("rms_norm", "SiLU", (new(300, 96), new(96)), {"silu": True})
    yield Sample("group_norm", "SiLU", (new(300, 512), *new(2, 512)), {"silu": True, "overwrite": True})
    yield Sample("residual_norm", "normed update", (x, weight, update, new(width)), {})
    yield Sample("swiglu", "", (x,), {})
    yield Sample("copy_rows", "", (x, places, new(2 * ROWS, width), places + 5), {})

    matrix, bias = new(width + 512, width) / width**0.5, new(width + 512)
    yield Sample("linear_gelu", "", (x, matrix, bias), {})
    yield Sample("fused_linear", "1 row, plain", (x[:1], matrix[:width]), {})
    for rows in (1, 16):
        folded = (x[:rows], matrix, bias, weight, update[:rows], new(width))
        yield Sample("fused_linear", f"{rows} row(s), all folded in", folded, {"gated": True})

    yield Sample("modulated_norm_fp8", "gated", (x, shift[0], scale[0], update, gate[0]), {})
    yield Sample("residual_norm_fp8", "", (x, weight, update), {})
    yield Sample("quantize", "gathered, GELU", (x, places), {"activation": "gelu"})
    yield Sample("quantize", "SwiGLU", (x,), {"activation": "swiglu"})
    fp8 = platform_of(x.device).fp8_dtype  # these values are held exactly by either of the types
    values, scales = (16 * matrix * width**0.5).to(fp8), new(len(matrix)).float().exp() / width
    for rows in (1, 16):
        quantised = x[:rows], values, bias, weight, None, None, scales
        yield Sample("fused_linear", f"{rows} row(s), FP8 weights", quantised, {})
    if dtype == torch.bfloat16:
        for activation in ACTIVATIONS:
            operands = values[:ROWS], 16 * scales[:ROWS], values, scales, bias
            yield Sample("fp8_linear", activation or "", operands, {"activation": activation})

    kv_heads, turns = heads // 4, 10 * new(ROWS, HEAD_DIM // 2).float()
    rotated = (
        new(ROWS, heads, HEAD_DIM),
        *new(2, ROWS, kv_heads, HEAD_DIM),
        torch.stack([turns.cos(), turns.sin()], -1),
    )
    targets = {
        "q_to": (new(ROWS, heads, HEAD_DIM), places),
        "kv_to": (new(ROWS + 5, 2, kv_heads, HEAD_DIM), places + 5),
    }
    for form, norm, distance in [
        ("RMS, neighbours", HeadNorm("rms", *new(2, HEAD_DIM)), 1),
        ("layer, halves", HeadNorm("layer"), HEAD_DIM // 2),
        ("no norm, quarters", None, HEAD_DIM // 4),
    ]:
        yield Sample("qk_norm_rope", form, rotated, {**targets, "norm": norm, "pair_distance": distance})

    queries, keys = Sequences.of([150, 0, 7], "cpu"), Sequences.of([290, 0, 7], "cpu")
    packed = (new(queries.rows, heads, HEAD_DIM), *new(2, keys.rows, kv_heads, HEAD_DIM), queries, keys)
    for causal in (False, True):
        yield Sample("attention", "causal" if causal else "full", packed, {"causal": causal})
    cached = (new(2, heads, HEAD_DIM), new(300, 2, kv_heads, HEAD_DIM), *torch.tensor([[0, 200], [199, 230]]))
    yield Sample("decode_attention", "", cached, {})
    settings, draws = torch.tensor([[0, 0, 1, 1], [0.9, 5, 0.75, 1.5]]), torch.tensor([0.5, 0.6])
    yield Sample("sample", "", (3 * new(2, 4 * width), settings, draws, new(2, 4 * width) > 1), {})
