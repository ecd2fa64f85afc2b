"""The peers with FlashAttention 3 and torchao, and the errors beside lossy times.

On a CPU both libraries are stand-ins. `FixedClock` explains the expected times.
"""

import json
import shutil
import signal
import sys
import time
from functools import partial
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import diffusers
import pytest
import torch
import torch.nn.functional as F

import chart
import draw
import flash_stand_ins
import results
from bagel_cases import CHECKPOINT
from omni_bench.families import family_of
from omni_bench.families.base import Family
from omni_bench.peers import torchao
from omni_bench.peers.kernels import AFTER_FP8_MATMUL, torch_call
from omni_bench.suites.model import beside_torchao
from omni_bench.suites.model.errors import SIGMA, error_columns
from omni_kernels import quantize
from omni_kernels.attention.flash import _load_varlen_func
from omni_kernels.samples import Sample
from omni_models.checkpoint.dummy import DummyCheckpoint
from omni_models.families.registry import PUBLISHED, open_model, read_model
from omni_models.runtime.context import RuntimeContext
from omni_platforms import platform_of
from omni_platforms.cuda import Cuda
from omni_rt.cli.selftest import QUANTIZED_TOLERANCE, relative_error
from posing import GPUS, posing_as_gpu

CPU = RuntimeContext(platform_of(torch.device("cpu")), torch.bfloat16, "sdpa")
ONE_REQUEST = ("--size", 32, "--repeats", 1, "--no-new-shapes", "--steps", 2)
WITH_PEERS = (*ONE_REQUEST, "--peer-steps", 1, "--dtype", "bfloat16")
REAL_MODELS = ["Qwen/Qwen-Image", "Qwen/Qwen-Image-2.1", "zai-org/GLM-Image"]


@pytest.fixture
def flash_attention(monkeypatch):
    """Gives the CPU a FlashAttention 3, as its last choice. Returns the library's module."""
    platform_class = type(CPU.platform)
    preference = (*CPU.platform.attention_preference(), "flash-attn-3")
    monkeypatch.setattr(platform_class, "attention_preference", lambda self: preference)
    monkeypatch.setattr(platform_class, "flash_libraries", Cuda.flash_libraries)
    library = flash_stand_ins.LIBRARIES["flash-attn-3"]
    flash_stand_ins.install(library, monkeypatch)
    module = sys.modules[library.module]
    module.num_calls = 0

    def flash_attn_func(q, k, v):
        assert q.dtype == k.dtype == v.dtype == torch.bfloat16
        module.num_calls += 1
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)

    module.flash_attn_func = flash_attn_func
    yield module
    _load_varlen_func.cache_clear()


@pytest.fixture
def fake_torchao(monkeypatch):
    """A torchao that rounds weights to FP8. Its layers refuse inputs of fewer than `min_rows` rows."""
    module = SimpleNamespace(min_rows=0, PerRow=object, Float8DynamicActivationFloat8WeightConfig=dict)

    def refuse_few_rows(layer, args):
        if args[0].numel() < module.min_rows * layer.in_features:
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")

    def quantize_(layer, config):
        layer.weight.copy_(layer.weight.to(torch.float8_e4m3fn))
        layer.register_forward_pre_hook(refuse_few_rows)

    module.quantize_ = quantize_
    monkeypatch.setitem(sys.modules, "torchao", SimpleNamespace(__spec__=ModuleSpec("torchao", None)))
    monkeypatch.setitem(sys.modules, "torchao.quantization", module)
    monkeypatch.setattr(type(CPU.platform), "has_fp8", True)
    return module


@pytest.fixture
def no_compiling(monkeypatch):
    monkeypatch.setattr(diffusers.ModelMixin, "compile_repeated_blocks", lambda *_, **__: None)


def tiny_family(folder):
    return family_of(open_model(str(folder)))


def time_fp8_peer(folder):
    family = tiny_family(folder)
    return beside_torchao.time_peer(family, family.step((32, 32), 0), 1, CPU)


def test_lossy_rows_get_their_errors_and_both_peers(
    bench, clock, flash_attention, fake_torchao, no_compiling
):
    flash_attention.flash_attn_func = clock.charging(flash_attention.flash_attn_func, seconds=0.5)
    modes = ("--mode", "fp8", "--mode", "fp8-all", "--mode", "bf16@1.5")
    *_, (step,), (fp8, fp8_all, exact) = bench("model", *WITH_PEERS, *modes)

    # Each of two branches calls attention in each of two blocks. Our step takes 2 s.
    assert (step["compiled_ms"], step["fa3_ms"], step["vs_fa3"]) == (1000, 1000 + 4 * 500, 1.5)
    for row in (fp8, fp8_all):
        assert (row["vs_compiled"], row["vs_fa3"]) == (0.5, 1.5)
        assert (row["torchao_ms"], row["vs_torchao"]) == (3000, 1.5)
        assert 0.005 < row["torchao_error"] < 0.2
        assert "torchao_note" not in row
    assert 0.005 < fp8["error"] < fp8_all["error"] < 0.2
    assert exact["vs_fa3"] == 1.5
    assert not {"error", "torchao_ms"} & exact.keys()


@pytest.mark.long
def test_a_row_says_which_peer_is_absent(bench, clock, no_compiling, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    *_, (step,), (fp8,) = bench("model", *WITH_PEERS, "--mode", "fp8@1.5")
    assert "'flash-attn-3' cannot run on cpu" in step["fa3_note"]
    assert fp8["torchao_note"] == "not installed"
    assert not {"fa3_ms", "vs_fa3", "torchao_ms", "vs_torchao"} & (step | fp8).keys()


@pytest.mark.long
def test_a_quantized_engines_requests_get_their_error(bench, clock):
    flags = (*ONE_REQUEST, "--peer-steps", 0, "--quantization", "fp8")
    _, (request,), *_ = bench("model", *flags, model=CHECKPOINT)
    assert 0.005 < request["error"] < 0.2


def test_a_denoiser_that_does_not_fit_gets_a_note_in_place_of_its_error(tiny, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Family, "load_ours", out_of_memory)
    family = tiny_family(tiny)
    columns = error_columns(family, family.step((32, 32), 0), ["fp8"], CPU)
    assert columns == {"fp8": {"error_note": "the whole denoiser does not fit"}}


def test_layers_that_refuse_fp8_stay_in_bfloat16_and_are_counted(tiny, fake_torchao, no_compiling):
    fake_torchao.min_rows = 2  # Only a block's two modulation layers get a single row.
    columns = time_fp8_peer(tiny)
    assert columns["torchao_note"] == "4 of 28 layers run only in bfloat16"
    assert columns["torchao_error"] > 0.005

    fake_torchao.min_rows = 1000
    assert time_fp8_peer(tiny) == {"torchao_note": "fails: RuntimeError: no layer runs in FP8"}


def test_glm_images_fp8_peer_is_repaired_too(tiny_glm, flash_attention, fake_torchao, no_compiling):
    family = tiny_family(tiny_glm)
    denoiser = family.load_peer_denoiser(CPU)
    latents = torch.zeros(1, 16, 4, 4)
    with family.runnable_peer_variants(CPU)[-1].patch(denoiser):
        assert denoiser.rope(latents)[0] is denoiser.rope(latents)[0]
    assert time_fp8_peer(tiny_glm).keys() == {"torchao_ms", "torchao_error"}
    assert flash_attention.num_calls > 0


def test_a_slow_compile_is_cut_off(tiny, fake_torchao, monkeypatch):
    def slow_compiler(*_):
        try:
            time.sleep(30)
        except Exception:
            pytest.fail("the compiler caught the interruption")

    monkeypatch.setattr(beside_torchao, "COMPILE_LIMIT_SECONDS", 0.1)
    monkeypatch.setattr(
        beside_torchao, "compile_anew", lambda denoiser: denoiser.register_forward_pre_hook(slow_compiler)
    )
    handler = signal.getsignal(signal.SIGALRM)
    assert time_fp8_peer(tiny) == {"torchao_note": "did not compile within 0.1 s"}
    assert signal.getsignal(signal.SIGALRM) == handler
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_the_figures_show_the_peers_and_errors_once_they_are_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FOLDER", shutil.copytree(results.FOLDER, tmp_path / "results"))
    tables = results.read_tables("qwen")
    tables[results.find_title("qwen", "A guided step")][0] |= {"fa3_ms": 999.0, "vs_fa3": 4.44}
    fp8, fp8_all, *_ = tables[results.find_title("qwen", "Other modes")]
    fp8.pop("torchao_ms", None)
    fp8["torchao_note"] = "not installed"
    fp8_all |= {"error": 0.123, "torchao_ms": 888.0, "torchao_error": 0.456, "vs_torchao": 5.55}
    (results.FOLDER / "qwen.json").write_text(json.dumps({"tables": tables}))

    expected_cells = {
        "steps": ["| 999 |", "| 4.44x |"],
        "modes": ["| 12.3% |", "| 888 ms, 45.6% error", "| 5.55x |", "| not installed |"],
        "adapters": ["| 12.3% |"],
        "headline": ["GiB (12.3% error) |"],
    }
    for table, cells in expected_cells.items():
        assert [cell for cell in cells if cell not in draw.markdown_table(table)] == []
    bars = chart._step_panel("qwen", "1024x1024").bars_ms
    assert bars["with FlashAttention 3"] == 999
    assert bars["diffusers, torchao FP8 (45.6% error)"] == 888
    assert bars["omni_rt, fp8-all (12.3% error)"] == fp8_all["step_ms"]


@torch.no_grad()
def assert_flash_attention_compiles_to_the_same_velocity(family, grid, context, has_masked_prefix=False):
    denoiser = family.load_peer_denoiser(context)
    expected = family.peer_velocity(denoiser, grid, SIGMA, context)
    graphs = []

    def keep_graph(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    denoiser.compile_repeated_blocks(fullgraph=True, dynamic=False, backend=keep_graph)
    with family.runnable_peer_variants(context)[-1].patch(denoiser):
        actual = family.peer_velocity(denoiser, grid, SIGMA, context)
    assert graphs
    for graph in graphs:
        assert "omni_bench.flash_attention" in graph.code
        # FlashAttention takes no mask, and Qwen-Image 2.1's prefix has one.
        assert ("scaled_dot_product_attention" in graph.code) == has_masked_prefix
    assert relative_error(actual, expected) < 0.01


@pytest.mark.long
@pytest.mark.parametrize("checkpoint", ["tiny", "tiny_glm"])
def test_flash_attention_stays_in_a_blocks_one_graph(checkpoint, flash_attention, request):
    family = tiny_family(request.getfixturevalue(checkpoint))
    assert_flash_attention_compiles_to_the_same_velocity(family, (4, 6), CPU)


def one_real_block(model):
    """The family with a denoiser of one block at its real width, and a context on the GPU."""
    configs = PUBLISHED[model]
    path = "transformer/config.json"
    checkpoint = DummyCheckpoint("block", configs | {path: configs[path] | {"num_layers": 1}})
    context = RuntimeContext(platform_of(torch.device("cuda", 0)), torch.bfloat16, "triton")
    return family_of(read_model(checkpoint)), context


@pytest.mark.gpu
@pytest.mark.parametrize("model", REAL_MODELS)
def test_the_real_flash_attention_in_a_real_block(model):
    family, context = one_real_block(model)
    if reason := family.why_no_flash_attention(context):
        pytest.skip(reason)
    assert_flash_attention_compiles_to_the_same_velocity(family, (16, 16), context, model.endswith("2.1"))


@pytest.mark.gpu
@pytest.mark.parametrize("model", REAL_MODELS)
def test_the_real_torchao_in_a_real_block(model, no_compiling):
    family, context = one_real_block(model)
    if reason := torchao.why_unusable(context):
        pytest.skip(f"torchao: {reason}")
    columns = beside_torchao.time_peer(family, family.step((256, 256), 0), 1, context)
    assert 0 < columns.get("torchao_error", 0) < 0.1, columns


@pytest.mark.gpu
def test_the_error_of_a_real_block():
    family, context = one_real_block("Qwen/Qwen-Image")
    columns = error_columns(family, family.step((256, 256), 0), ["fp8-all"], context)
    assert 0 < columns["fp8-all"]["error"] < 0.1


@pytest.mark.parametrize("op", AFTER_FP8_MATMUL)
def test_torchs_fp8_product_compiles_whole(op, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    operands = (*quantize(torch.randn(32, 64)), *quantize(torch.randn(64, 64)), torch.randn(64).bfloat16())
    if op == "gated_residual_linear":
        operands += (torch.randn(32, 64).bfloat16(), torch.randn(64).bfloat16())
    sample = Sample(op, "", operands, {} if op == "gated_residual_linear" else {"activation": "gelu"})

    def peer(*arguments, **options):
        return torch_call(Sample(op, "", arguments, options), compiled=True)()

    torch.compiler.reset()
    expected_results = sample.results(sample.reference)
    with posing_as_gpu(GPUS["sm_90"]):
        actual_results = sample.results(peer)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert relative_error(actual, expected) < QUANTIZED_TOLERANCE
