import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from omni_kernels import (
    HeadNorm,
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
from tensor_strategies import assert_rounding_apart, makers

WIDTHS = st.sampled_from([8, 17, 96, 128, 1000, 3072])


@given(
    make=makers(), rows=st.integers(0, 5), width=WIDTHS, gated=st.booleans(), sets=st.sampled_from([(), (3,)])
)
def test_modulated_norm(triton_device, make, rows, width, gated, sets):
    x, update = (make(triton_device, rows, width, wild=True) for _ in range(2))
    shift, scale, gate = (make(triton_device, *sets, width) for _ in range(3))
    pending = {"update": update, "gate": gate} if gated else {}
    choices, before = torch.arange(rows, device=triton_device) * 2 % 3 if sets else None, x.clone()

    residual, normed = modulated_norm(x, shift, scale, **pending, choices=choices)

    assert_rounding_apart(residual, modulated_norm_reference(x, shift, scale, **pending, choices=choices)[0])
    assert_rounding_apart(normed, modulated_norm_reference(residual, shift, scale, choices=choices)[1])
    assert torch.equal(x, before)


def test_modulated_norm_gathers_its_update(triton_device):
    x, update = torch.randn(3, 24, device=triton_device), torch.randn(5, 24, device=triton_device)
    rows = torch.tensor([4, 0, 4], device=triton_device)
    got = modulated_norm(x, x[0], x[1], update, x[2], update_rows=rows)
    torch.testing.assert_close(got, modulated_norm(x, x[0], x[1], update[rows], x[2]), rtol=0, atol=0)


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
    rows=st.sampled_from([2, 33, 700]),
    shape=st.sampled_from([(1, 8), (4, 12), (32, 128)]),
    silu=st.booleans(),
    overwrite=st.booleans(),
)
def test_group_norm(triton_device, make, rows, shape, silu, overwrite):
    groups, width = shape
    x, weight, bias = make(triton_device, rows, width, wild=True), *make(triton_device, 2, width)
    exact = F.group_norm(x.double().T[None], groups, weight.double(), bias.double(), eps=1e-6)[0].T
    before = x.clone()
    got = group_norm(x, weight, bias, groups=groups, silu=silu, overwrite=overwrite)
    assert_rounding_apart(got, (F.silu(exact) if silu else exact).to(x.dtype))
    assert overwrite or torch.equal(x, before)


def test_group_norm_keeps_a_small_spread_around_a_large_mean(triton_device):
    drift = torch.linspace(-2, 2, 1100, device=triton_device)  # so that the chunks' means differ
    x = 4096 + drift[:, None] + torch.tensor([-1.0, 1.0] * 64, device=triton_device)
    exact = F.group_norm(x.double().T[None], 32, eps=1e-6)[0].T.float()
    got = group_norm(x, x.new_ones(128), x.new_zeros(128))
    torch.testing.assert_close(got, exact, rtol=0, atol=4096 * torch.finfo().eps)  # the mean's own rounding


@given(
    make=makers(),
    places=st.lists(st.integers(0, 8), unique=True, max_size=5),
    heads=st.sampled_from([(1, 1), (3, 3), (24, 24), (28, 4)]),
    dim=st.sampled_from([16, 72, 128]),
    pairing=st.sampled_from([None, 2, 4]),
    kind=st.sampled_from([None, "rms", "layer"]),
    weighted=st.booleans(),
)
def test_qk_norm_rope(triton_device, make, places, heads, dim, pairing, kind, weighted):
    qkv = make(triton_device, len(places), heads[0] + 2 * heads[1], dim, wild=True).split(
        [*heads, heads[1]], 1
    )
    weights = [make(triton_device, dim) for _ in range(2 * weighted)]
    options = {"norm": kind and HeadNorm(kind, *weights), "pair_distance": dim // pairing if pairing else 1}
    angles = 100 * make(triton_device, len(places), dim // 2).float()
    rotation = torch.stack([angles.cos(), angles.sin()], dim=-1)
    rows = torch.tensor(places, dtype=torch.int64, device=triton_device)
    got, expected = (
        [qkv[0].new_full(s, 7) for s in [(9, heads[0], dim), (12, 2, heads[1], dim)]] for _ in range(2)
    )

    for function, (q, kv) in ((qk_norm_rope, got), (qk_norm_rope_reference, expected)):
        function(*qkv, rotation, q_to=(q, rows), kv_to=(kv, rows + 3), **options)

    for pair in zip(got, expected, strict=True):
        assert_rounding_apart(*pair)
    assert torch.equal(got[1][rows + 3, 1], qkv[2])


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


@given(make=makers(), places=st.lists(st.integers(0, 8), unique=True), width=WIDTHS)
def test_copy_rows(triton_device, make, places, width):
    source, rows = (
        make(triton_device, 5, width, wild=True),
        torch.tensor(places, dtype=torch.int64).to(triton_device),
    )
    got, expected = source.new_zeros(2, 9, width)
    copy_rows(source, rows % 5, got, rows)
    expected[rows] = source[rows % 5]
    assert torch.equal(got, expected)


def test_linear_gelu_is_the_tanh_form(triton_device):
    x = torch.linspace(-3, -2, 64 * 64, device=triton_device).view(64, 64).bfloat16()
    got = linear_gelu(x, torch.eye(64).to(x), x.new_zeros(64))
    tanh, erf = (F.gelu(x.double(), approximate=form) for form in ("tanh", "none"))
    assert (got - tanh).abs().mean() < (got - erf).abs().mean() / 4
