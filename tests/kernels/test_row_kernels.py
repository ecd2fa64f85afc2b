import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from omni_kernels import (
    HeadNorm,
    bias_add,
    copy_rows,
    group_norm,
    linear_gelu,
    modulated_norm,
    qk_norm_rope,
    rms_norm,
)
from omni_kernels.modulated_norm import reference as modulated_norm_reference
from omni_kernels.qk_norm_rope import reference as qk_norm_rope_reference
from omni_kernels.rms_norm import reference as rms_norm_reference
from tensor_strategies import assert_within_one_ulp, tensor_factories

WIDTHS = st.sampled_from([8, 17, 96, 128, 1000, 3072])


@given(
    make=tensor_factories(), rows=st.integers(0, 5), width=WIDTHS, gated=st.booleans(), indexed=st.booleans()
)
def test_modulated_norm(triton_device, make, rows, width, gated, indexed):
    x, update = (make(triton_device, rows, width, extreme=True) for _ in range(2))
    modulation_shape = (3, width) if indexed else (width,)
    shift, scale, gate = (make(triton_device, *modulation_shape) for _ in range(3))
    residual_args = {"update": update, "gate": gate} if gated else {}
    choices = torch.arange(rows, device=triton_device) * 2 % 3 if indexed else None
    before = x.clone()

    residual, normed = modulated_norm(x, shift, scale, **residual_args, choices=choices)

    expected_residual, _ = modulated_norm_reference(x, shift, scale, **residual_args, choices=choices)
    _, expected_normed = modulated_norm_reference(residual, shift, scale, choices=choices)
    assert_within_one_ulp(residual, expected_residual)
    assert_within_one_ulp(normed, expected_normed)
    assert torch.equal(x, before)


def test_modulated_norm_gathers_its_update(triton_device):
    x = torch.randn(3, 24, device=triton_device)
    shift, scale, gate = x
    update = torch.randn(5, 24, device=triton_device)
    rows = torch.tensor([4, 0, 4], device=triton_device)
    got = modulated_norm(x, shift, scale, update, gate, update_rows=rows)
    expected = modulated_norm(x, shift, scale, update[rows], gate)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_modulated_norm_keeps_a_small_spread_around_a_large_mean(triton_device):
    x = 4096 + torch.tensor([[-1.0, 1.0] * 32], device=triton_device)
    zeros = x.new_zeros(64)
    torch.testing.assert_close(modulated_norm(x, zeros, zeros)[1], x - 4096)


@given(
    make=tensor_factories(),
    rows=st.integers(0, 70),
    width=WIDTHS,
    silu=st.booleans(),
    eps=st.sampled_from([1e-6, 1e-24]),
)
def test_rms_norm(triton_device, make, rows, width, silu, eps):
    x = make(triton_device, rows, width, extreme=True)
    weight = make(triton_device, width)
    got = rms_norm(x, weight, eps=eps, silu=silu)
    assert_within_one_ulp(got, rms_norm_reference(x, weight, eps=eps, silu=silu))


@given(
    make=tensor_factories(),
    rows=st.sampled_from([2, 33, 700]),
    shape=st.sampled_from([(1, 8), (4, 12), (32, 128)]),
    silu=st.booleans(),
    overwrite=st.booleans(),
)
def test_group_norm(triton_device, make, rows, shape, silu, overwrite):
    groups, width = shape
    x = make(triton_device, rows, width, extreme=True)
    weight, bias = make(triton_device, 2, width)
    exact = F.group_norm(x.double().T[None], groups, weight.double(), bias.double(), eps=1e-6)[0].T
    before = x.clone()
    got = group_norm(x, weight, bias, groups=groups, silu=silu, overwrite=overwrite)
    assert_within_one_ulp(got, (F.silu(exact) if silu else exact).to(x.dtype))
    assert overwrite or torch.equal(x, before)


def test_group_norm_keeps_a_small_spread_around_a_large_mean(triton_device):
    drift = torch.linspace(-2, 2, 1100, device=triton_device)  # This makes the chunks' means differ.
    x = 4096 + drift[:, None] + torch.tensor([-1.0, 1.0] * 64, device=triton_device)
    exact = F.group_norm(x.double().T[None], 32, eps=1e-6)[0].T.float()
    got = group_norm(x, x.new_ones(128), x.new_zeros(128))
    mean_rounding = 4096 * torch.finfo().eps
    torch.testing.assert_close(got, exact, rtol=0, atol=mean_rounding)


@given(
    make=tensor_factories(),
    indices=st.lists(st.integers(0, 8), unique=True, max_size=5),
    heads=st.sampled_from([(1, 1), (3, 3), (24, 24), (28, 4)]),
    head_dim=st.sampled_from([16, 72, 128]),
    pairing=st.sampled_from([None, 2, 4]),
    kind=st.sampled_from([None, "rms", "layer"]),
    weighted=st.booleans(),
)
def test_qk_norm_rope(triton_device, make, indices, heads, head_dim, pairing, kind, weighted):
    num_heads, num_kv_heads = heads
    qkv = make(triton_device, len(indices), num_heads + 2 * num_kv_heads, head_dim, extreme=True)
    q, k, v = qkv.split([num_heads, num_kv_heads, num_kv_heads], 1)
    weights = [make(triton_device, head_dim), make(triton_device, head_dim)] if weighted else []
    norm = None if kind is None else HeadNorm(kind, *weights)
    pair_distance = 1 if pairing is None else head_dim // pairing
    rope_angles = 100 * make(triton_device, len(indices), head_dim // 2).float()
    cos_sin = torch.stack([rope_angles.cos(), rope_angles.sin()], dim=-1)
    q_indices = torch.tensor(indices, dtype=torch.int64, device=triton_device)
    kv_indices = q_indices + 3

    def run(function):
        # Rows that no index names must keep the fill value.
        q_out = q.new_full((9, num_heads, head_dim), 7)
        kv_out = q.new_full((12, 2, num_kv_heads, head_dim), 7)
        function(
            q,
            k,
            v,
            cos_sin,
            q_to=(q_out, q_indices),
            kv_to=(kv_out, kv_indices),
            norm=norm,
            pair_distance=pair_distance,
        )
        return q_out, kv_out

    got_q, got_kv = run(qk_norm_rope)

    expected_q, expected_kv = run(qk_norm_rope_reference)
    assert_within_one_ulp(got_q, expected_q)
    assert_within_one_ulp(got_kv, expected_kv)
    assert torch.equal(got_kv[kv_indices, 1], v)


@given(
    make=tensor_factories(),
    rows=st.integers(0, 40),
    in_features=st.sampled_from([1, 24, 64]),
    out_features=st.sampled_from([1, 64]),
)
def test_linear_gelu(triton_device, make, rows, in_features, out_features):
    x = make(triton_device, rows, in_features, extreme=True)
    weight = make(triton_device, out_features, in_features)
    bias = make(triton_device, out_features)
    exact = F.gelu(F.linear(x.double(), weight.double(), bias.double()), approximate="tanh")
    # A sum's rounding error scales with its terms, not with its value.
    magnitude = F.linear(x.double().abs(), weight.double().abs(), bias.double().abs())
    rtol = max(2 * torch.finfo(x.dtype).eps, 2e-5)
    assert ((linear_gelu(x, weight, bias) - exact).abs() <= rtol * magnitude).all()


@given(make=tensor_factories(), indices=st.lists(st.integers(0, 8), unique=True), width=WIDTHS)
def test_copy_rows(triton_device, make, indices, width):
    source = make(triton_device, 5, width, extreme=True)
    rows = torch.tensor(indices, dtype=torch.int64, device=triton_device)
    got, expected = source.new_zeros(2, 9, width)
    copy_rows(source, rows % 5, got, rows)
    expected[rows] = source[rows % 5]
    assert torch.equal(got, expected)


@given(
    make=tensor_factories(),
    height=st.integers(0, 3),
    width=st.sampled_from([1, 5, 30]),
    channels=st.sampled_from([3, 16, 144]),
    has_bias=st.booleans(),
    has_residual=st.booleans(),
    in_place=st.booleans(),
)
def test_bias_add(triton_device, make, height, width, channels, has_bias, has_residual, in_place):
    x = make(triton_device, height, width, channels, extreme=True)
    bias = make(triton_device, channels) if has_bias else None
    residual = make(triton_device, channels, height, width).permute(1, 2, 0) if has_residual else None
    expected = sum(term.double() for term in (x, bias, residual) if term is not None).to(x.dtype)
    upsampled = x.new_zeros(2 * height, 2 * width, channels)
    out = x if in_place else upsampled[1::2, 1::2]

    bias_add(x, bias, residual, out)

    assert_within_one_ulp(out, expected)
    assert not upsampled[::2].any()
    assert not upsampled[:, ::2].any()


def test_linear_gelu_is_the_tanh_form(triton_device):
    x = torch.linspace(-3, -2, 64 * 64, device=triton_device).view(64, 64).bfloat16()
    got = linear_gelu(x, torch.eye(64).to(x), x.new_zeros(64))
    tanh = F.gelu(x.double(), approximate="tanh")
    erf = F.gelu(x.double())
    assert (got - tanh).abs().mean() < (got - erf).abs().mean() / 4
