"""The `kernels` command: each op at the models' shapes, beside its peers and the device's ceilings."""

import warnings
from functools import partial
from typing import NamedTuple

import torch

from omni_bench.families import family_of
from omni_bench.measure.ceilings import COPY_BYTES, attention_rates, copy_bandwidth, linear_rate
from omni_bench.measure.kernel_cases import Case, Cases
from omni_bench.measure.report import Row
from omni_bench.measure.timing import Call, capture_graph, time_interleaved
from omni_bench.measure.workload import GuidedStep
from omni_bench.peers.kernels import liger_call, torch_call, why_no_liger
from omni_kernels.samples import Sample
from omni_models.runtime.context import RuntimeContext
from omni_rt.engine.plan import Plan

from .setup import Setup, guided_steps

CEILINGS_TITLE = "Ceilings"
OPS_TITLE = "Ops (µs)"
ATTENTION_TITLE = "Attention over both branches (TFLOP/s)"
EIGHT_BIT_MATMULS = ("fp8_linear", "fp8_linear_quantize", "gated_residual_linear", "int8_linear")
MIN_INPUT_SETS = 2
MAX_INPUT_SETS = 32
# Attention and the ceilings run this many times longer than an op, so that the GPU reaches its power limit.
SUSTAINED_FACTOR = 5
FP8_SPEEDUP = 2  # Tensor cores multiply FP8 and INT8 twice as fast as bfloat16.


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops_per_second: float


def implementations(case: Case, context: RuntimeContext, compiled: bool) -> dict[str, list[Call]]:
    """Our op and its peers. Each gets several sets of inputs, so that no call finds its own in the cache."""
    bytes_moved = case.elements_moved * context.dtype.itemsize
    num_sets = int(2 * COPY_BYTES / bytes_moved)
    num_sets = min(max(num_sets, MIN_INPUT_SETS), MAX_INPUT_SETS)
    samples = [Sample(case.op, case.shape, *case.arguments()) for _ in range(num_sets)]
    calls: dict[str, list[Call]] = {
        "ours": [partial(sample.function, *sample.arguments, **sample.options) for sample in samples],
        "eager": [torch_call(sample, compiled=False) for sample in samples],
    }
    if compiled:
        torch.compiler.reset()  # Each shape is compiled anew, which is the peer's best case.
        calls["compiled"] = [torch_call(sample, compiled=True) for sample in samples]
    if why_no_liger(case.op, context.platform) is None:
        calls["liger"] = [liger_call(sample) for sample in samples]
    return calls


def _time_op(case: Case, context: RuntimeContext, ceilings: Ceilings, duration: float, compiled: bool) -> Row:
    platform = context.platform
    calls = implementations(case, context, compiled)
    platform.release_memory()
    graphs = {name: capture_graph(calls[name], platform) for name in calls}
    graph_seconds = time_interleaved(graphs, platform, duration)
    seconds = {name: graph_seconds[name] / len(calls[name]) for name in calls}

    bytes_moved = case.elements_moved * context.dtype.itemsize
    peak_flops = ceilings.flops_per_second
    if case.op in EIGHT_BIT_MATMULS:
        peak_flops *= FP8_SPEEDUP
    floor_seconds = max(bytes_moved / ceilings.bytes_per_second, case.flops / peak_flops)
    best_peer_seconds = min(seconds[name] for name in seconds if name != "ours")

    row: Row = {name: 1e6 * seconds[name] for name in seconds}
    if "liger" not in row:
        row["liger"] = why_no_liger(case.op, platform)
    row["vs_best"] = best_peer_seconds / seconds["ours"]
    row["percent_of_roof"] = 100 * floor_seconds / seconds["ours"]
    row["GB/s"] = bytes_moved / seconds["ours"] / 1e9
    row["TFLOP/s"] = case.flops / seconds["ours"] / 1e12
    return row


def _time_attention(step: GuidedStep, context: RuntimeContext, duration: float) -> Row:
    num_heads, num_kv_heads, head_dim = step.heads
    q_and_output_elements = 2 * sum(step.q_lens) * num_heads * head_dim
    kv_elements = 2 * sum(step.kv_lens) * num_kv_heads * head_dim
    bytes_moved = (q_and_output_elements + kv_elements) * context.dtype.itemsize
    rates = attention_rates(step, context, duration)
    return {
        "heads": f"{num_heads} ({num_kv_heads}) x {head_dim}",
        "keys": " + ".join(str(kv_len) for kv_len in step.kv_lens),
        "FLOP/byte": step.block_attention_flops / bytes_moved,
        **{backend: rate / 1e12 for backend, rate in rates.items()},
    }


@torch.no_grad()
def run(setup: Setup, other_models: list[str], duration: float, compiled: bool) -> None:
    # The ops call `platform_of`, whose cache is safe to compile through.
    warnings.filterwarnings("ignore", "Dynamo detected a call to a .functools.lru_cache")
    steps_by_family = {setup.family: setup.steps}
    for name in other_models:
        family = family_of(Plan.make(name, setup.plan.options).model)
        steps_by_family[family] = guided_steps(family, sizes=None, num_input_images=None)

    context = setup.context
    sustained_duration = SUSTAINED_FACTOR * duration
    with context.platform.activated():
        ceilings = Ceilings(
            bytes_per_second=copy_bandwidth(context, sustained_duration),
            flops_per_second=linear_rate(setup.steps[0], context, sustained_duration),
        )
        ceilings_row = {
            "copy_GB/s": ceilings.bytes_per_second / 1e9,
            "linear_TFLOP/s": ceilings.flops_per_second / 1e12,
        }
        setup.report.add(CEILINGS_TITLE, [ceilings_row])

        op_rows = []
        for family, steps in steps_by_family.items():
            for case in family.kernel_cases(Cases(family.model, context), steps):
                timing = _time_op(case, context, ceilings, duration, compiled)
                op_rows.append({"op": case.op, "model": family.name, "shape": case.shape, **timing})
        setup.report.add(OPS_TITLE, sorted(op_rows, key=lambda row: row["op"]))

        attention_rows = []
        for family, steps in steps_by_family.items():
            for step in steps:
                timing = _time_attention(step, context, sustained_duration)
                attention_rows.append({"model": family.name, "size": step.label, **timing})
        setup.report.add(ATTENTION_TITLE, attention_rows)
