import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from omni_kernels import linear_gelu, modulated_norm, qk_norm_rope, rms_norm
from omni_kernels.modulated_norm import reference as modulated_norm_reference
from omni_kernels.qk_norm_rope import reference as qk_norm_rope_reference
from omni_kernels.rms_norm import reference as rms_norm_reference
from tensor_strategies import assert_rounding_apart, makers

WIDTHS = st.sampled_from([8, 17, 96, 128, 1000, 3072])


@given(make=makers(), rows=st.integers(0, 5), width=WIDTHS, gated=st.booleans())
def test_modulated_norm(triton_device, make, rows, width, gated):
    x, update = (make(triton_device, rows, width, wild=True) for _ in range(2))
    shift, scale, gate = (make(triton_device, width) for _ in range(3))
    pending = {"update": update, "gate": gate} if gated else {}
    before = x.clone()

    residual, normed = modulated_norm(x, shift, scale, **pending)

    assert_rounding_apart(residual, modulated_norm_reference(x, shift, scale, **pending)[0])
    assert_rounding_apart(normed, modulated_norm_reference(residual, shift, scale)[1])
    assert torch.equal(x, before)


def test_modulated_norm_keeps_a_small_spread_around_a_large_mean(triton_device):
    x = 4096 + torch.tensor([[-1.0, 1.0] * 32], device=triton_device)
    zeros = x.new_zeros(64)
    torch.testing.assert_close(modulated_norm(x, zeros, zeros)[1], x - 4096)


@given(
    make=makers(),
    rows=st.integers(0, 70),
    width=WIDTHS,
    silu=st.booleans(),
    eps=st.sampled_from([1e-6, 1e-24]),
)
def test_rms_norm(triton_device, make, rows, width, silu, eps):
    x, weight = make(triton_device, rows, width, wild=True), make(triton_device, width)
    assert_rounding_apart(
        rms_norm(x, weight, eps=eps, silu=silu), rms_norm_reference(x, weight, eps=eps, silu=silu)
    )


@given(
    make=makers(),
    places=st.lists(st.integers(0, 8), unique=True, max_size=5),
    heads=st.sampled_from([1, 3, 12, 24]),
    dim=st.sampled_from([16, 72, 128]),
)
def test_qk_norm_rope(triton_device, make, places, heads, dim):
    qkv = make(triton_device, len(places), 3, heads, dim, wild=True)
    weights = make(triton_device, dim), make(triton_device, dim)
    angles = 100 * make(triton_device, len(places), dim // 2).float()
    rotation = torch.stack([angles.cos(), angles.sin()], dim=-1)
    rows = torch.tensor(places, dtype=torch.int64, device=triton_device)
    got, expected = (qkv.new_full((9, 3, heads, dim), 7) for _ in range(2))

    qk_norm_rope(qkv, *weights, rotation, out=got, rows=rows)

    qk_norm_rope_reference(qkv, *weights, rotation, out=expected, rows=rows)
    assert_rounding_apart(got, expected)
    assert torch.equal(got[rows, 2], qkv[:, 2])


@given(
    make=makers(),
    rows=st.integers(0, 40),
    inputs=st.sampled_from([1, 24, 64]),
    outputs=st.sampled_from([1, 64]),
)
def test_linear_gelu(triton_device, make, rows, inputs, outputs):
    x, weight = make(triton_device, rows, inputs, wild=True), make(triton_device, outputs, inputs)
    bias = make(triton_device, outputs)
    exact = F.gelu(F.linear(x.double(), weight.double(), bias.double()), approximate="tanh")
    # A sum's rounding error scales with its terms, not with its value.
    terms = F.linear(x.double().abs(), weight.double().abs(), bias.double().abs())
    assert (
        (linear_gelu(x, weight, bias) - exact).abs() <= max(2 * torch.finfo(x.dtype).eps, 2e-5) * terms
    ).all()


def test_linear_gelu_is_the_tanh_form(triton_device):
    x = torch.linspace(-3, -2, 64 * 64, device=triton_device).view(64, 64).bfloat16()
    got = linear_gelu(x, torch.eye(64).to(x), x.new_zeros(64))
    tanh, erf = (F.gelu(x.double(), approximate=form) for form in ("tanh", "none"))
    assert (got - tanh).abs().mean() < (got - erf).abs().mean() / 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda z: modulated_norm(z(2, 8), z(7), z(8)), r"shift has shape \[7\], expected \[8\]"),
        (lambda z: modulated_norm(z(2, 8), z(8), z(8), update=z(2, 8)), "go together"),
        (lambda z: rms_norm(z(1, 2, 8), z(8)), "x has shape"),
        (lambda z: rms_norm(z(2, 8), z(8, device="meta")), "weight is on meta"),
        (
            lambda z: qk_norm_rope(z(2, 3, 1, 4), z(4), z(4), z(1, 2, 2), out=z(2, 3, 1, 4), rows=z(2)),
            "rotation",
        ),
    ],
)
def test_wrong_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros)
