from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch.torch_version import TorchVersion

import omni_kernels
from exact_products import check_product, whole_numbers
from marks import examples_divided_by
from omni_kernels import dequantize_fp8, fp8_linear, fused_linear, quantize
from omni_kernels.fp8_linear import reference
from omni_platforms import MatmulConfig, platform_of
from omni_rt.cli.selftest import relative_error
from posing import GPUS, posing_as_gpu
from tensor_strategies import TensorFactory, assert_within_one_ulp, tensor_factories

fewer_examples = examples_divided_by(2)


@pytest.fixture
def device(fp8_device):
    return fp8_device


def assert_nearest_fp8(values, scales, exact):
    """The scale fills the type's range, and each value is within half a step, apart from float32's noise."""
    finfo = torch.finfo(values.dtype)
    absmax = exact.abs().amax(1).clamp(min=1e-30)
    torch.testing.assert_close(scales, absmax / finfo.max, rtol=1e-4, atol=0)
    scaled = exact / scales[:, None]
    half_step = 2 ** scaled.abs().clamp(min=finfo.tiny).log2().floor() * finfo.eps / 2
    assert ((values.float() - scaled).abs() <= half_step + 1e-5 * finfo.max).all()


@fewer_examples
@given(
    make=tensor_factories(),
    num_rows=st.integers(1, 5),
    width=st.sampled_from([2, 38, 1024, 3080]),
    activation=st.sampled_from([None, "gelu", "swiglu"]),
    gathered=st.booleans(),
)
def test_quantize(device, make, num_rows, width, activation, gathered):
    x = make(device, num_rows, width, extreme=True)
    rows = torch.arange(2 * num_rows, device=device).roll(1) % num_rows if gathered else None
    exact = (x[rows] if gathered else x).float()
    if activation == "gelu":
        exact = F.gelu(exact.double(), approximate="tanh").float()
    elif activation == "swiglu":
        exact = F.silu(exact[:, : width // 2]) * exact[:, width // 2 :]
    assert_nearest_fp8(*quantize(x, rows, activation=activation), exact)


@fewer_examples
@given(
    make=tensor_factories(),
    num_rows=st.integers(1, 5),
    width=st.sampled_from([24, 1000]),
    op=st.sampled_from(["modulated_norm", "residual_norm"]),
)
def test_a_norm_quantizes_what_it_would_have_given(device, make, num_rows, width, op):
    x, update = (make(device, num_rows, width, extreme=True) for _ in range(2))
    weight, scale, gate = (make(device, width) for _ in range(3))
    if op == "modulated_norm":
        norm_args = {"shift": weight, "scale": scale}
        residual_args = {"update": update, "gate": gate}
    else:
        norm_args = {"weight": weight}
        residual_args = {"update": update}
    plain_op = getattr(omni_kernels, op)
    fp8_op = getattr(omni_kernels, f"{op}_fp8")

    residual, values, scales = fp8_op(x, **norm_args, **residual_args)

    expected_residual, _ = plain_op(x, **norm_args, **residual_args)
    assert torch.equal(residual, expected_residual)
    _, exact = plain_op(residual.float(), **norm_args)
    assert_nearest_fp8(values, scales, exact)


def test_decoding_reads_every_fp8_weight_exactly(triton_device):
    platform = platform_of(triton_device)
    every_value = torch.arange(256).byte().view(platform.fp8_dtype).float().nan_to_num(0)
    weight = every_value.view(16, 16).to(triton_device)
    scales = 2.0 ** (torch.arange(16, device=triton_device) % 8 - 4)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        x = torch.eye(16, dtype=dtype, device=triton_device)
        _, out = fused_linear(x, weight.to(platform.fp8_dtype), weight_scales=scales)
        assert torch.equal(out.float(), weight.T * scales)


@fewer_examples
@given(
    make=tensor_factories([torch.float32]),
    num_rows=st.sampled_from([1, 3, 16, 17]),
    width=st.sampled_from([40, 520]),
    gated=st.booleans(),
)
def test_fp8_weights_act_as_what_they_stand_for(device, make, num_rows, width, gated):
    x = make(device, num_rows, width)
    bias = make(device, 70)
    norm = make(device, width)
    weight, scales = quantize(make(device, 70, width))
    _, got = fused_linear(x, weight, bias, norm, weight_scales=scales, gated=gated)
    _, expected = fused_linear(x, weight.float() * scales[:, None], bias, norm, gated=gated)
    assert_within_one_ulp(got, expected)


@pytest.mark.parametrize(
    ("rows", "out_features", "in_features"), [(1, 16, 16), (37, 48, 3072), (5, 10, 24), (0, 16, 16)]
)
def test_the_product_survives_outlier_channels(triton_device, rows, out_features, in_features):
    torch.manual_seed(0)
    x = torch.randn(rows, in_features)
    weight = torch.randn(out_features, in_features) * torch.rand(out_features, 1)
    x[:, 3] *= 1e4
    bias = 1e3 * torch.randn(out_features).bfloat16().to(triton_device)
    x, scales = quantize(x.to(triton_device))
    weight, weight_scales = quantize(weight.to(triton_device))
    exact = F.linear(x.float() * scales[:, None], weight.float() * weight_scales[:, None], bias.float())
    got = fp8_linear(x, scales, weight, weight_scales, bias)
    assert got.shape == exact.shape
    assert not relative_error(got, exact) > torch.finfo(torch.bfloat16).eps  # With no rows, it is NaN.
    assert got.isfinite().all()


@fewer_examples
@given(
    make=tensor_factories([torch.bfloat16]),
    rows=st.sampled_from([1, 32, 65, 140]),
    out_features=st.sampled_from([16, 48, 272]),
    in_features=st.sampled_from([16, 144]),
    has_bias=st.booleans(),
)
# This example has two groups of row tiles.
@example(make=TensorFactory(), rows=600, out_features=80, in_features=16, has_bias=True)
def test_our_plain_product(device, monkeypatch, make, rows, out_features, in_features, has_bias):
    tiles = MatmulConfig(block_m=64, block_n=64, num_warps=4, num_stages=2)
    monkeypatch.setattr(type(platform_of(device)), "fp8_gemm_tiles", lambda *_: tiles)
    shape = (rows, out_features, in_features)
    check_product(fp8_linear, device, platform_of(device).fp8_dtype, make, shape, None, has_bias)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["dense", "misaligned", "every other"])
def test_the_library_takes_any_layout(device, layout):
    make = TensorFactory(layout=layout)
    check_product(fp8_linear, device, platform_of(device).fp8_dtype, make, (294, 272, 144), None, True)


@pytest.mark.parametrize(
    ("gpu", "version", "rows", "in_library"),
    [
        ("sm_90", "2.11.0", 32, False),
        ("sm_90", "2.11.0", 8192, True),
        ("sm_89", "2.11.0+cu130", 8192, False),
        ("sm_89", "2.12.0", 8192, True),
    ],
)
def test_the_library_gets_only_the_products_that_it_can_do(gpu, version, rows, in_library, monkeypatch):
    calls = []
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    monkeypatch.setattr(torch, "_scaled_mm", lambda *_, **__: calls.append("library"))
    monkeypatch.setattr(
        import_module("omni_kernels.fp8_linear"), "scaled_mm", lambda *_, **__: calls.append("ours")
    )
    operands = *quantize(torch.randn(rows, 16)), *quantize(torch.randn(16, 16))
    with posing_as_gpu(GPUS[gpu]):
        fp8_linear(*operands)
    assert calls == ["library" if in_library else "ours"]


@fewer_examples
@given(
    make=tensor_factories([torch.bfloat16]),
    rows=st.sampled_from([0, 1, 37, 140]),
    out_features=st.sampled_from([16, 48, 272]),
    in_features=st.sampled_from([16, 24, 144]),
    activation=st.sampled_from(["gelu", "swiglu"]),
    has_bias=st.booleans(),
)
# This example has two groups of row tiles.
@example(make=TensorFactory(), rows=300, out_features=2064, in_features=16, activation="gelu", has_bias=True)
def test_an_activation_in_the_products_epilogue(
    device, make, rows, out_features, in_features, activation, has_bias
):
    platform = platform_of(device)
    tiles = platform.fp8_tiles()
    if tiles is None:
        pytest.skip("this GPU leaves the activation to a kernel of its own")
    shape = (rows * tiles.block_m // 16, out_features, in_features)
    check_product(fp8_linear, device, platform.fp8_dtype, make, shape, activation, has_bias)


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_an_activation_after_the_librarys_product(device, activation, monkeypatch):
    monkeypatch.setattr(type(platform_of(device)), "fp8_tiles", lambda self: None)
    monkeypatch.setattr(type(platform_of(device)), "fp8_gemm_tiles", lambda *_: None)
    torch.manual_seed(0)
    operands = *quantize(torch.randn(37, 64, device=device)), *quantize(torch.randn(48, 64, device=device))
    got = fp8_linear(*operands, activation=activation)
    expected = reference(*operands, activation=activation)
    assert relative_error(got, expected) < torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_overflow_is_not_hidden(triton_device, bad):
    x = torch.ones(2, 32, device=triton_device)
    x[1, 5] = bad
    values, scales = quantize(x)
    assert (values.float() * scales[:, None]).isfinite().all(1).tolist() == [True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("fp8_dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_dequantize_fp8_reads_every_byte_exactly(triton_device, fp8_dtype, dtype):
    values = torch.arange(256, dtype=torch.uint8).view(fp8_dtype)[None]
    out = torch.empty(1, 256, dtype=dtype, device=triton_device)
    dequantize_fp8(values.to(triton_device), torch.full([1], 0.5, device=triton_device), out)
    torch.testing.assert_close(out.cpu().float(), values.float() / 2, rtol=0, atol=0, equal_nan=True)


@fewer_examples
@given(make=tensor_factories(), num_rows=st.integers(0, 3), width=st.sampled_from([1, 100, 2048, 4100]))
def test_dequantize_fp8(triton_device, make, num_rows, width):
    values = whole_numbers(make(triton_device, num_rows, width), platform_of(triton_device).fp8_dtype)
    scales = make(triton_device, num_rows, extreme=True).float()
    out = torch.empty(num_rows, width, dtype=make.dtype, device=triton_device)
    dequantize_fp8(values, scales, out)
    assert_within_one_ulp(out, (values.float() * scales[:, None]).to(make.dtype))
