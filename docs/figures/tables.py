"""The tables of measured figures in the docs. Each is a function that yields its rows.

A function's name is the NAME in its page's `<!-- table: NAME -->`, and `make bench-NAME` measures it again.
"""

import re
from collections.abc import Callable, Iterator
from itertools import groupby

from results import (
    BAGEL,
    FAMILY_RUNS,
    GLM,
    MODEL_NAMES,
    QWEN,
    Row,
    device_label,
    find_runs,
    find_title,
    median_requests,
    mode_row,
    percent_label,
    read_rows,
    size_label,
)

Cells = dict[str, str]  # This is one row, as the text under each heading.
Table = Callable[[], Iterator[Cells]]
TABLES: dict[str, Table] = {}
DIFFUSERS_RUNS = ("qwen", "qwen-edit", "glm", "glm-edit")
BAGEL_RUNS = ("bagel", "bagel-512", "bagel-edit")
SMALL_CARD_RUNS = {
    "small-gguf": f"{QWEN}, Q4_K_M with a GGUF encoder",
    "small-convrot": f"{QWEN}, a rotated INT8 file",
    "small-int4": QWEN,
    "small-host-gguf": f"{QWEN}, Q4_K_M with a GGUF encoder",
    "small-host-int4": QWEN,
    "small-glm": GLM,
    "small-bagel": BAGEL,
}
START_RUNS = {"start-dummy": "Dummy", "start-folder": "A folder in the page cache"}
NUM_BEST_LAYOUTS = 3

# A row of a profile goes to the first category whose pattern is found in its kernel's name.
KERNEL_CATEGORIES = {
    "Matmuls": "nvjet|_linear_kernel",
    "Attention": "flash|_decode_",
    "Norms": "(modulated|residual)_norm",
    "QK norm and RoPE": "qk_norm",
    "Activations and quantizing": "_quantize|_swiglu|_rescale",
    "Other kernels": "^(?!between kernels)",
    "Idle": "between kernels",
}


def table(function: Table) -> Table:
    TABLES[function.__name__] = function
    return function


def number(value: float | None, decimals: int = 0, unit: str = "") -> str:
    return "" if value is None else f"{value:,.{decimals}f}{unit}"


def number_range(values: list[float], decimals: int, unit: str) -> str:
    low = number(min(values), decimals)
    high = number(max(values), decimals)
    return f"{low}{unit}" if low == high else f"{low} to {high}{unit}"


def _model_and_size(run: str, size: str) -> Cells:
    return {"Model": MODEL_NAMES[run], "Size": size_label(size)}


def _mode_label(quantization: str | None) -> str:
    return f"`{quantization}`" if quantization else "bfloat16"


def _error_cell(row: Row) -> str:
    return row.get("error_note") or percent_label(row.get("error"))


def _time_and_memory(request: Row) -> str:
    cell = f"{request['request_s']:.1f} s, in {request['peak_GiB']:.0f} GiB"
    if "error" in request:
        cell += f" ({percent_label(request['error'])} error)"
    return cell


@table
def headline() -> Iterator[Cells]:
    for run, name in FAMILY_RUNS.items():
        yield {
            "1024², 50 steps, guided": name,
            "bfloat16": _time_and_memory(median_requests(run)["1024x1024"]),
            "`fp8-all`": _time_and_memory(mode_row(run, "fp8-all")),
            "`fp8` within 22 GiB": _time_and_memory(mode_row(run, "fp8", memory_limit_gib=22)),
        }


@table
def whole_requests() -> Iterator[Cells]:
    for run in (*DIFFUSERS_RUNS, *BAGEL_RUNS):
        for size, row in median_requests(run).items():
            yield _model_and_size(run, size) | {
                "Steps": number(row["steps"]),
                "Request, s": f"**{row['request_s']:.2f}**",
                "Encode, ms": number(1e3 * row["encode_s"]),
                "Prior, s": number(row.get("prior_s"), 2),
                "Denoise, s": number(row["denoise_s"], 2),
                "Decode, ms": number(1e3 * row["decode_s"]),
                "Peak, GiB": number(row["peak_GiB"], 1),
            }


@table
def new_shapes() -> Iterator[Cells]:
    rows = read_rows("qwen", "What a new shape")
    for what in ("new prompt length", "new size"):
        added_seconds = {row["size"]: row["added_s"] for row in rows if row["what"] == what}
        cells = {"Seconds added by a": what}
        for size in median_requests("qwen"):
            # Noise can make the repeat a little slower than the first request.
            cells[size_label(size)] = number(added_seconds.get(size), 2).replace("-0.00", "0.00")
        yield cells


@table
def steps() -> Iterator[Cells]:
    for run in DIFFUSERS_RUNS:
        for row in read_rows(run, "A guided step"):
            yield _model_and_size(run, row["size"]) | {
                "Roofline, ms": number(row["floor_ms"]),
                "Ours": f"**{row['ours_ms']:.1f}**",
                "diffusers": number(row.get("eager_ms")),
                "Patched": number(row.get("patched_ms")),
                "Compiled": number(row.get("compiled_ms")),
                "Cached RoPE": number(row.get("repaired_ms")),
                "With FlashAttention 3": number(row.get("fa3_ms")),
                "Against compiled": number(row.get("vs_compiled"), 2, "x"),
                "Against cached RoPE": number(row.get("vs_repaired"), 2, "x"),
                "Against FlashAttention 3": number(row.get("vs_fa3"), 2, "x"),
                "diffusers' decode, ms": number(row["their_decode_ms"]),
            }


@table
def bagel_passes() -> Iterator[Cells]:
    for run in BAGEL_RUNS:
        for row in read_rows(run, "Pictures against"):
            yield _model_and_size(run, row["size"]) | {
                "Roofline, s": number(row["denoise_floor_s"], 2),
                "Ours, s": f"**{row['denoise_s']:.2f}**",
                "A pass, ms": number(row["ours_ms_a_pass"], 1),
                "In plain torch, ms": number(row.get("plain_ms_a_pass")),
            }


def _token_cells(name: str, row: Row, peer_column: str, peer_name: str) -> Cells:
    return {
        "A token of": name,
        "Roofline, ms": number(row["floor_ms"], 2),
        "Ours": f"**{row['ours_ms']:.2f}**",
        "Share of copy bandwidth": number(100 * row["floor_ms"] / row["ours_ms"], 0, "%"),
        "Baseline": f"{row[peer_column]:.1f} ({peer_name})",
    }


@table
def tokens() -> Iterator[Cells]:
    (prior,) = read_rows("glm", "A token")
    yield _token_cells("GLM-Image's prior", prior, peer_column="transformers_ms", peer_name="transformers")
    (text,) = read_rows("bagel", "A token")
    yield _token_cells("Bagel's text, greedy", text, peer_column="plain_ms", peer_name="plain torch")


def _torchao_cell(row: Row) -> str:
    """The FP8 peer's time and error, and any note on why it has none or is only partly FP8."""
    parts = []
    if "torchao_ms" in row:
        parts.append(f"{row['torchao_ms']:.0f} ms, {percent_label(row['torchao_error'])} error")
    if "torchao_note" in row:
        parts.append(row["torchao_note"])
    return "; ".join(parts)


@table
def modes() -> Iterator[Cells]:
    for run, name in FAMILY_RUNS.items():
        shown = set()  # A model's modes share one run of torchao, which is shown once.
        for row in read_rows(run, "Other modes"):
            torchao = "" if _torchao_cell(row) in shown else _torchao_cell(row)
            shown.add(torchao)
            # Only some of Bagel's steps are guided, so their mean would not compare with the others'.
            step_ms = None if run in BAGEL_RUNS else row["step_ms"]
            yield {
                "Model": name,
                "Mode": _mode_label(row["quantization"]),
                "Limit, GiB": number(row["memory_limit_gib"]),
                "Request, s": number(row["request_s"], 2),
                "Peak, GiB": number(row["peak_GiB"], 1),
                "Step, ms": number(step_ms, 1),
                "Error": _error_cell(row),
                "Against compiled": number(row.get("vs_compiled"), 2, "x"),
                "Against FlashAttention 3": number(row.get("vs_fa3"), 2, "x"),
                "torchao": torchao,
                "Against torchao": number(row.get("vs_torchao"), 2, "x"),
                "Prior's token, ms": number(row.get("token_ms"), 2),
                "Peak at 2560x1440, GiB": number(row.get("large_GiB"), 1),
            }


@table
def qwen21() -> Iterator[Cells]:
    requests = median_requests("qwen21")
    bfloat16_rows = [
        requests[step["size"]] | step | {"step_ms": step["ours_ms"]}
        for step in read_rows("qwen21", "An unguided step")
    ]
    for row in bfloat16_rows + read_rows("qwen21", "Other modes"):
        yield {
            "Size": size_label(row["size"]),
            "Mode": _mode_label(row.get("quantization")),
            "Request, s": f"**{row['request_s']:.2f}**",
            "Peak, GiB": number(row["peak_GiB"], 1),
            "Error": _error_cell(row),
            "Step, ms": f"**{row['step_ms']:.1f}**",
            "Roofline": number(row.get("floor_ms")),
            "diffusers": number(row.get("eager_ms")),
            "Compiled": number(row.get("compiled_ms")),
            "With FlashAttention 3": number(row.get("fa3_ms")),
            "torchao": _torchao_cell(row),
            "Decode, ms": number(1e3 * row["decode_s"]),
            "diffusers' decode": number(row.get("their_decode_ms")),
        }


@table
def controlnet() -> Iterator[Cells]:
    for row in read_rows("controlnet", "The mean step"):
        yield {
            "Steps": row["steps"].capitalize().replace("Cfg_interval", "`cfg_interval`"),
            "Mean step, ms": number(row["step_ms"], 1),
            "Against guided": number(row["vs_guided"], 2, "x"),
        }


def _against_baseline(row: Row, column: str) -> str:
    if "baseline" not in row:  # The row is saved before its baseline runs.
        return ""
    baseline = "bfloat16" if row["baseline"] == "bf16" else f"`{row['baseline']}`"
    return f"{row[column] / row[f'baseline_{column}']:.2f}x {baseline}"


def _gguf_peer_cell(row: Row) -> str:
    forms = {"diffusers_ms": "eager", "compiled_ms": "compiled", "fa3_ms": "compiled with FlashAttention 3"}
    parts = [f"{row[column]:,.0f} ms {form}" for column, form in forms.items() if column in row]
    if "diffusers_note" in row:
        parts.append(row["diffusers_note"])
    return "; ".join(parts)


@table
def small_cards() -> Iterator[Cells]:
    for run in SMALL_CARD_RUNS:
        (row,) = read_rows(run, "On a small card")
        name = SMALL_CARD_RUNS[run]
        host_limit = f"{row['host_limit_GiB']:.0f} ({row['host_limit_by']})" if "host_limit_by" in row else ""
        yield {
            "Model": f"{name}, `{row['quantization']}`" if row["quantization"] else name,
            "On": device_label(run),
            "Limit, GiB": number(row["memory_limit_gib"]),
            "Peak, GiB": number(row["peak_GiB"], 1),
            "Host's limit, GiB": host_limit,
            "Host's peak, GiB": number(row["host_GiB"], 1),
            "Steps": number(row["steps"]),
            "Request, s": number(row["request_s"], 2),
            "Request against": _against_baseline(row, "request_s"),
            "Step, ms": "" if name == BAGEL else number(row["step_ms"], 1),
            "Step against": "" if name == BAGEL else _against_baseline(row, "step_ms"),
            "Error": _error_cell(row),
            "Prior's token, ms": number(row.get("token_ms"), 2),
            "diffusers' step": _gguf_peer_cell(row),
        }


@table
def flux() -> Iterator[Cells]:
    for row in read_rows("flux", "A call of diffusers' FLUX.1"):
        yield {
            "FLUX.1": re.sub(r"^(fp8|int8|int4)", r'`"\1"`', row["transformer"]),
            "A call, ms": number(row.get("step_ms")),
            "Speed-up": number(row.get("vs_eager"), 2, "x"),
            "Error": percent_label(row.get("error")),
            "Note": row.get("note", ""),
        }


@table
def batching() -> Iterator[Cells]:
    for row in read_rows("batching", "8 unguided"):
        yield {
            "Sent": row["sent"].capitalize(),
            "Mode": _mode_label(row["quantization"]),
            "On": device_label("batching"),
            "All eight, s": number(row["seconds"], 2),
            "Speed-up": number(row["speedup"], 2, "x"),
            "The mode's error": _error_cell(row),
        }


@table
def streamed() -> Iterator[Cells]:
    for size, row in median_requests("qwen-10").items():
        yield _model_and_size("qwen-10", size) | {
            "Step, ms": number(1e3 * row["denoise_s"] / row["steps"]),
            "Peak, GiB": number(row["peak_GiB"], 1),
        }


@table
def adapters() -> Iterator[Cells]:
    for quantization in ("fp8", "fp8-all"):
        row = mode_row("qwen", quantization)
        yield {
            "Mode": f"`{quantization}`",
            "The mode's error": percent_label(row.get("error")),
            "4 steps with a LoRA, s": number(row["lora_request_s"], 2),
            "The first, which loads it, s": number(row["lora_first_s"], 1),
            "A skipped step, ms": number(row["skipped_step_ms"], 1),
        }


def _perplexity_cells() -> dict[str, str]:
    exact, *quantized = read_rows("perplexity", "Perplexity")
    cells = {}
    for row in quantized:
        growth = row["perplexity"] / exact["perplexity"] - 1
        cells[row["quantization"]] = f"{exact['perplexity']:.2f} to {row['perplexity']:.2f} ({growth:+.1%})"
    return cells


@table
def quality() -> Iterator[Cells]:
    by_mode = {row["mode"]: row for row in read_rows("quality", "Against")}
    perplexities = _perplexity_cells()
    for name in ("fp8", "fp8-all", "int8", "int4", "cache 0.2"):
        row = by_mode[name]
        yield {
            "Mode": f"`{name.replace('cache ', 'cache_threshold=')}`",
            "On": device_label("quality"),
            "Steps skipped": number(row["skipped_steps"] or None),
            "Denoise, s": number(row["denoise_s"], 3),
            "PSNR, dB": number(row["PSNR_dB"], 1),
            "Worst image": number(row["worst_PSNR_dB"], 1),
            "SSIM": number(row["SSIM"], 3),
            "SmolLM2's perplexity, on a CPU": perplexities.get(name, ""),
        }


def _microseconds(value: float | str | None) -> str:
    """A peer that could not run has no time, or has the reason in its place."""
    if not isinstance(value, float):
        return ""
    return number(value, decimals=1 if value < 100 else 0)


@table
def ops() -> Iterator[Cells]:
    for op, group in groupby(read_rows("kernels", "Ops"), key=lambda row: row["op"]):
        rows = list(group)
        first_shape = rows[0]
        yield {
            "Op": f"`{op}`",
            "Shape": first_shape["shape"],
            "Ours, µs": _microseconds(first_shape["ours"]),
            "Eager": _microseconds(first_shape["eager"]),
            "Compiled": _microseconds(first_shape.get("compiled")),
            "Liger": _microseconds(first_shape["liger"]),
            "Shapes": number(len(rows)),
            "Against the best": number_range([row["vs_best"] for row in rows], 2, "x"),
            "Share of roofline": number_range([row["percent_of_roof"] for row in rows], 0, "%"),
        }


@table
def attention() -> Iterator[Cells]:
    # The rows name a model by its class, such as GlmImage for GLM-Image.
    names_by_class = {name.replace("-", "").lower(): name for name in FAMILY_RUNS.values()}
    for row in read_rows("kernels", "Attention"):
        name = names_by_class[row["model"].lower()]
        yield {
            "TFLOP/s": f"{name}, {size_label(row['size'])}",
            "Keys": row["keys"],
            "`flash-attn-3`": number(row["flash-attn-3"]),
            "`triton`": number(row["triton"]),
            "`sdpa`": number(row["sdpa"]),
            "cuDNN": number(row["dense cudnn_attention"]),
        }


@table
def serving() -> Iterator[Cells]:
    runs = [run for family in FAMILY_RUNS for run in find_runs(f"serve-{family}*")]
    for run in runs:
        model = find_title(run, "Serving").split("/")[-1]  # The title ends with the hub id.
        if run.endswith("one-step"):
            model += ", one step"
        for load, stages in zip(read_rows(run, "Serving"), read_rows(run, "Mean stage"), strict=True):
            # With several clients, the time outside the stages includes the wait in the queue.
            overhead_ms = stages["outside stages, median ms"] if load["concurrency"] == 1 else None
            yield {
                "Model": model,
                "Clients": number(load["concurrency"]),
                "Images a second": number(load["pictures/s"], 3),
                "Median latency, s": number(load["p50 s"], 2),
                "Prompt encoding, ms": number(1e3 * stages["encode s"]),
                "Prior, s": number(stages.get("prior s"), 2),
                "HTTP and encoding, ms": number(overhead_ms),
            }


@table
def rounding() -> Iterator[Cells]:
    for run in ("qwen", "qwen-edit", "qwen21", "glm", "bagel"):
        rows = read_rows(f"parity-{run}", "Relative")
        for component in ("denoiser", "prior"):
            component_rows = [row for row in rows if row["of"].startswith(component)]
            if not component_rows:
                continue
            worst = max(component_rows, key=lambda row: row["ratio"])
            yield {
                "Model": MODEL_NAMES[run],
                "Of": component,
                "Ours": number(worst["ours"], 4),
                "Baseline in bfloat16": number(worst["theirs"], 4),
            }


@table
def loading() -> Iterator[Cells]:
    for row in read_rows("load", "Loading"):
        yield {
            "Transformer, GiB": number(row["GiB"]),
            "Ours, s": number(row["ours_s"], 1),
            "diffusers with `device_map`, s": number(row["diffusers_s"], 1),
        }


@table
def starting() -> Iterator[Cells]:
    for run in START_RUNS:
        *_, row = read_rows(run, "From the command")  # The first start may compile kernels.
        yield {
            "Qwen-Image's weights": START_RUNS[run],
            "On": device_label(run),
            "Steps": number(row["steps"]),
            "To the saved image, s": number(row["picture_s"], 1),
            "torch and the device alone, s": number(row["torch_s"], 1),
        }


@table
def projection() -> Iterator[Cells]:
    """For each number of cards, the best layouts, and then tensor parallelism alone and the ring alone."""
    rows = sorted(read_rows("projection", "PROJECTED"), key=lambda row: (row["ranks"], row["projected_ms"]))
    for _, fastest_first in groupby(rows, key=lambda row: row["ranks"]):
        for index, row in enumerate(fastest_first):
            is_tensor_or_ring_alone = row["ranks"] in (row["tensor"], row["ring"])
            if index >= NUM_BEST_LAYOUTS and not is_tensor_or_ring_alone:
                continue
            yield {
                "Cards": number(row["ranks"]),
                "Guidance": number(row["guidance"]),
                "Ulysses": number(row["ulysses"]),
                "Ring": number(row["ring"]),
                "Tensor": number(row["tensor"]),
                "Transformer, GiB a rank": number(row["weights_GiB"], 1),
                "Compute, ms": number(row["compute_ms"]),
                "Sent, MB": number(row["sent_MB"]),
                "Projected, ms": number(row["projected_ms"]),
                "Speed-up": number(row["projected_speedup"], 2, "x"),
                "Throughput of 8 cards": number(row["projected_throughput"], 2, "x"),
            }


def _percent_by_category(profile_rows: list[Row]) -> dict[str, float]:
    percents = dict.fromkeys(KERNEL_CATEGORIES, 0.0)
    for row in profile_rows:
        for category, pattern in KERNEL_CATEGORIES.items():
            if re.search(pattern, row["kernel"]):
                percents[category] += row["percent"]
                break
    return percents


@table
def profiles() -> Iterator[Cells]:
    for run in find_runs("profile-*"):
        family, _, quantization = run.removeprefix("profile-").partition("-")
        model = FAMILY_RUNS[family]
        if quantization:
            model += f", `{quantization}`"
        stages = ["prior", "denoise"] if family == "glm" else ["denoise"]
        for stage in stages:
            cells = {"Percent of": f"{model}, {stage}", "On": device_label(run)}
            for category, percent in _percent_by_category(read_rows(run, stage)).items():
                cells[category] = number(percent or None, 1)
            yield cells
