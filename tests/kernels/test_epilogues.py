"""The 8-bit matmul's epilogues that take over a neighbouring kernel's work."""

from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from exact_products import PATHS, activated, exact_operands, tiles_for
from marks import examples_divided_by
from omni_kernels import fp8_linear_quantize, gated_residual_linear, quantize, quantize_int8
from omni_kernels.fp8_linear_quantize import coarse_scales
from omni_kernels.gated_residual_linear import residual_tiles
from omni_platforms import platform_of
from omni_rt.cli.selftest import relative_error
from posing import GPUS, posing_as_gpu
from tensor_strategies import TensorFactory, tensor_factories

few_examples = examples_divided_by(6)
BFLOAT16_EPS = torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("number_format", ["fp8", "int8"])
@pytest.mark.parametrize("path", PATHS)
@few_examples
@given(
    make=tensor_factories([torch.bfloat16]),
    row_tiles=st.sampled_from([0, 0.1, 1, 2.3]),
    out_features=st.sampled_from([16, 272]),
    num_sets=st.sampled_from(["no gate", None, 1, 5]),
    has_bias=st.booleans(),
)
@example(make=TensorFactory(), row_tiles=4.3, out_features=272, num_sets=5, has_bias=True)
@example(make=TensorFactory(), row_tiles=1.5, out_features=272, num_sets="no gate", has_bias=False)
@example(make=TensorFactory(), row_tiles=1.5, out_features=272, num_sets=None, has_bias=True)
def test_gated_residual_linear(
    fp8_device, monkeypatch, path, number_format, make, row_tiles, out_features, num_sets, has_bias
):
    dtype = torch.int8 if number_format == "int8" else platform_of(fp8_device).fp8_dtype
    tiles = tiles_for(fp8_device, path, dtype)
    monkeypatch.setattr(
        import_module("omni_kernels.gated_residual_linear"), "residual_tiles", lambda *_: tiles
    )
    rows = round(row_tiles * tiles.block_m)
    operands, linear = exact_operands(fp8_device, dtype, make, (rows, out_features, 144), has_bias)
    residual = make(fp8_device, rows, out_features)
    gate = gate_of_row = make(fp8_device, out_features)
    choices = None
    if num_sets == "no gate":
        gate = None
        gate_of_row = 1
    elif num_sets is not None:
        gate = make(fp8_device, num_sets, out_features)
        choices = torch.randint(num_sets, [rows], generator=torch.Generator().manual_seed(0)).to(fp8_device)
        gate_of_row = gate[choices]
    update = gate_of_row * linear
    exact = residual + update

    gated_residual_linear(*operands, residual, gate, choices)

    assert ((residual - exact).abs() <= BFLOAT16_EPS * (update.abs() + exact.abs()) + 1e-5).all()


def test_a_choice_out_of_range_is_clamped(fp8_device):
    x, weight = torch.randn(2, 32, 16, device=fp8_device)
    operands = (*quantize_int8(x), *quantize_int8(weight), None)
    gate = torch.randn(2, 32, device=fp8_device).bfloat16()
    wild = torch.tensor([-(2**40), 2**40], device=fp8_device).repeat(16)
    got, expected = gate.new_zeros(2, 32, 32)
    gated_residual_linear(*operands, got, gate, wild)
    gated_residual_linear(*operands, expected, gate, wild.clamp(0, 1))
    assert expected.any()
    assert torch.equal(got, expected)


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
@pytest.mark.parametrize("path", PATHS)
@few_examples
@given(
    make=tensor_factories([torch.bfloat16]),
    row_tiles=st.sampled_from([0.1, 1, 2.3]),
    out_features=st.sampled_from([32, 544]),
    first_gain=st.sampled_from([1, 20, 1000]),
    has_bias=st.booleans(),
)
@example(make=TensorFactory(), row_tiles=4.3, out_features=544, first_gain=20, has_bias=True)
@example(make=TensorFactory(), row_tiles=0.1, out_features=4640, first_gain=1000, has_bias=False)
def test_fp8_linear_quantize(
    fp8_device, monkeypatch, path, activation, make, row_tiles, out_features, first_gain, has_bias
):
    """With a gain, the first column's tile takes a larger scale than the others, which are rewritten."""
    platform = platform_of(fp8_device)
    tiles = tiles_for(fp8_device, path, platform.fp8_dtype)
    monkeypatch.setattr(type(platform), "fp8_tiles", lambda self: tiles)
    shape = (round(row_tiles * tiles.block_m), out_features, 144)
    operands, linear = exact_operands(fp8_device, platform.fp8_dtype, make, shape, has_bias, first_gain)
    exact, tanh_error = activated(linear, activation)

    values, scales = fp8_linear_quantize(*operands, activation=activation)

    error = tanh_error + 1e-5 * exact.abs()
    assert (scales >= 0.9999 * coarse_scales((exact.abs() - error).amax(1), values.dtype)).all()
    assert (scales <= 1.0001 * coarse_scales((exact.abs() + error).amax(1), values.dtype)).all()
    finfo = torch.finfo(values.dtype)
    expected = exact / scales[:, None]
    # A rewritten value is rounded a second time if it becomes subnormal.
    is_subnormal = expected.abs() < finfo.tiny
    rounding = (expected.abs() + is_subnormal * finfo.tiny) * finfo.eps / 2
    assert ((values.double() - expected).abs() <= rounding + tanh_error / scales[:, None]).all()


@pytest.mark.parametrize("absmax", [0.126, 0.5, 2, 8, 31, 33, 1e-9, 1e9])
def test_a_coarse_scale_is_about_as_precise_as_the_rows_own(absmax):
    torch.manual_seed(0)
    gate, up = torch.randn(2, 16, 18944)
    rows = F.silu(gate) * up
    rows *= absmax / rows.abs().amax(1, keepdim=True)
    own_values, own_scales = quantize(rows)
    scales = coarse_scales(rows.abs().amax(1), own_values.dtype)
    assert (scales >= own_scales).all()
    assert (scales < 256 * own_scales).all()

    values = (rows / scales[:, None]).to(own_values.dtype)
    own_error = relative_error(own_values.float() * own_scales[:, None], rows)
    assert relative_error(values.float() * scales[:, None], rows) < 1.03 * own_error


# The interpreter reads FP8's NaN as a number.
@pytest.mark.parametrize("bad", [pytest.param(torch.nan, marks=pytest.mark.gpu), torch.inf])
def test_an_overflow_is_not_hidden(fp8_device, bad):
    x = torch.ones(2, 32, device=fp8_device)
    x[1, 5] = bad
    values, scales = fp8_linear_quantize(*quantize(x), *quantize(torch.ones(16, 32, device=fp8_device)))
    assert (values.float() * scales[:, None]).isfinite().all(1).tolist() == [True, False]


@pytest.mark.parametrize(("num_rows", "is_fused"), [(96, True), (2048, False), (4096, True), (8192, True)])
def test_the_library_keeps_the_shapes_that_fill_our_waves_badly(num_rows, is_fused):
    with posing_as_gpu(GPUS["sm_90"]) as platform:
        weight = torch.empty(3072, 16, dtype=platform.fp8_dtype)
        assert (residual_tiles(weight, num_rows) is not None) == is_fused
