"""The `flux` command: `omni_kernels` on a model that is not ours, beside eager bfloat16 and torchao.

It times one call of diffusers' FLUX.1 transformer, with random weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from diffusers import FluxTransformer2DModel
from torch import Tensor, nn

import omni_kernels
from omni_bench.measure.report import Report, Row
from omni_bench.measure.timing import free_memory, seconds_per_call
from omni_bench.peers import torchao
from omni_bench.peers.failures import COMPILE_LIMIT_SECONDS, OutOfTime, compile_limit, failure_note
from omni_kernels.attention import choose_backend
from omni_kernels.modules.formats import FORMATS
from omni_models.errors import RequestError
from omni_models.request.validation import refuse_unknown
from omni_models.runtime.context import RuntimeContext
from omni_platforms import choose_devices, platform_of
from omni_rt.cli.selftest import relative_error

DTYPE = torch.bfloat16
HEAD_DIM = 128


@dataclass(frozen=True)
class Size:
    label: str
    config: dict[str, int]
    patches_per_side: int
    text_len: int


REAL = Size("at 1024x1024", config={}, patches_per_side=64, text_len=512)
TINY = Size(
    "at a tiny size",
    config={"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1},
    patches_per_side=6,
    text_len=20,
)


def _blocks(model: Any) -> nn.Module:
    """Both libraries quantize these, and leave the embeddings and the output layer."""
    return nn.ModuleList([*model.transformer_blocks, *model.single_transformer_blocks])


class Comparison:
    def __init__(self, size: Size, context: RuntimeContext, duration: float) -> None:
        self.size = size
        self.context = context
        self.duration = duration
        self.rows: list[Row] = []
        self.inputs = self._random_inputs()
        self._exact: Tensor | None = None

    def _random_inputs(self) -> dict[str, Tensor]:
        torch.manual_seed(0)
        side = torch.arange(self.size.patches_per_side)
        inputs = {
            "hidden_states": torch.randn(1, len(side) ** 2, 64),
            "encoder_hidden_states": torch.randn(1, self.size.text_len, 4096),
            "pooled_projections": torch.randn(1, 768),
            "timestep": torch.tensor([0.75]),
            "img_ids": torch.cartesian_prod(side[:1], side, side),
            "txt_ids": torch.zeros(self.size.text_len, 3),
        }
        return {name: x.to(self.context.platform.device, DTYPE) for name, x in inputs.items()}

    def new_model(self) -> Any:
        """Each has the same weights. Drop the last one first, since a real one takes 22 GiB."""
        free_memory(self.context.platform)
        torch.manual_seed(0)
        with torch.device("meta"):
            model = FluxTransformer2DModel(**self.size.config)
        nn.Module.to(model, DTYPE).to_empty(device=self.context.platform.device)
        for module in model.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
        return model

    def measure(self, name: str, model: Any) -> None:
        """Add a row. The first is the one that the others are compared with."""
        output = model(**self.inputs).sample
        step_ms = 1e3 * seconds_per_call(lambda: model(**self.inputs), self.context.platform, self.duration)
        row: Row = {"transformer": name, "step_ms": step_ms}
        if self._exact is None:
            self._exact = output
        else:
            row |= {
                "vs_eager": self.rows[0]["step_ms"] / step_ms,
                "error": relative_error(output, self._exact),
            }
        self.rows.append(row)

    def measure_compiled(self, name: str, model: Any) -> None:
        name = f"{name}, compiled"
        torch.compiler.reset()
        model.compile_repeated_blocks(fullgraph=True, dynamic=False)
        try:
            with compile_limit(COMPILE_LIMIT_SECONDS):
                model(**self.inputs)
        except (OutOfTime, Exception) as error:
            self.add_note(name, failure_note(error))
        else:
            self.measure(name, model)

    def add_note(self, name: str, note: str) -> None:
        self.rows.append({"transformer": name, "note": note})


def _measure_bfloat16(comparison: Comparison, compiled: bool) -> None:
    model = comparison.new_model()
    comparison.measure("bfloat16", model)
    if compiled:
        comparison.measure_compiled("bfloat16", model)


def _measure_ours(comparison: Comparison, quantization: Any, compiled: bool) -> None:
    model = comparison.new_model()
    omni_kernels.quantize_module(_blocks(model), quantization)
    comparison.measure(quantization, model)
    with mock.patch.object(F, "scaled_dot_product_attention", omni_kernels.scaled_dot_product_attention):
        comparison.measure(f"{quantization}, our attention", model)
    omni_kernels.patch_diffusers(model)
    comparison.measure(f"{quantization}, patched", model)
    if compiled:
        comparison.measure_compiled(f"{quantization}, patched", model)


def _measure_torchao(comparison: Comparison, compiled: bool) -> None:
    name = "torchao fp8"
    if reason := torchao.why_unusable(comparison.context):
        comparison.add_note(name, reason)
        return
    model = comparison.new_model()
    try:
        with torchao.recording_input_shapes(_blocks(model)) as input_shapes:
            model(**comparison.inputs)
        num_refused = torchao.quantize(input_shapes)
        comparison.measure(name, model)
    except Exception as error:  # A torchao made for another torch can fail in any way.
        comparison.add_note(name, failure_note(error))
        return
    if num_refused:
        comparison.rows[-1]["note"] = f"{num_refused} of {len(input_shapes)} layers run only in bfloat16"
    if compiled:
        comparison.measure_compiled(name, model)


@torch.no_grad()
def run(json_path: Path, *, modes: Sequence[str], tiny: bool, compiled: bool, duration: float) -> None:
    refuse_unknown(modes, FORMATS, "mode")
    (device,) = choose_devices(None)
    if device.type == "cpu" and not tiny:
        raise RequestError("FLUX.1 at its real size needs a GPU; pass --tiny to try the command on a CPU")
    platform = platform_of(device)
    report = Report(json_path, platform)
    backend = choose_backend(None, device, DTYPE, HEAD_DIM)
    size = TINY if tiny else REAL
    comparison = Comparison(size, RuntimeContext(platform, DTYPE, backend), duration)

    title = f"A call of diffusers' FLUX.1 transformer {size.label}; our attention is {backend}"
    _measure_bfloat16(comparison, compiled)
    _measure_torchao(comparison, compiled)
    for mode in modes:
        _measure_ours(comparison, mode, compiled)
        report.add(title, comparison.rows)  # A later mode's failure then loses nothing.
