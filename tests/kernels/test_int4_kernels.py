"""INT4: the format, and the kernels that multiply it."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from marks import examples_divided_by
from omni_kernels import int4_linear
from omni_kernels.int4 import pack, unpack
from omni_kernels.int4_linear import reference
from omni_platforms.cuda import MIN_WIDE_FEATURES
from omni_rt.cli.selftest import relative_error
from tensor_strategies import TensorFactory, tensor_factories

few_examples = examples_divided_by(6)
widths = st.sampled_from([1, 37, 64, 136, 576])


def test_a_group_is_stored_as_the_docs_say():
    codes = [(5 * index + index // 16) % 16 for index in range(64)]
    weight, scales = pack(0.25 * torch.tensor([codes]) - 1)
    assert scales.tolist() == [[[0.25, -1]]]
    words = [sum(codes[16 * nibble + word] << 4 * nibble for nibble in range(4)) for word in range(16)]
    assert weight.view(torch.uint16).flatten().tolist() == words


@few_examples
@given(make=tensor_factories(), width=widths, shift=st.sampled_from([0, 10]))
@example(make=TensorFactory(extremes="zero"), width=64, shift=0)
@example(make=TensorFactory(), width=136, shift=10)
def test_each_weight_is_within_half_a_step_of_its_own_group(make, width, shift):
    weight = (make("cpu", 5, width, extreme=True) + shift).bfloat16()
    errors = (unpack(*pack(weight), width) - weight).abs()
    for group, error in zip(weight.float().split(64, 1), errors.split(64, 1), strict=True):
        step = (group.amax(1) - group.amin(1)) / 15
        assert (error.amax(1) <= 0.505 * step).all()  # The scale is rounded to bfloat16.


@few_examples
@given(
    make=tensor_factories([torch.float32, torch.bfloat16, torch.float16]),
    num_rows=st.sampled_from([1, 5, 16, 17]),
    width=widths,
    has_bias=st.booleans(),
    activation=st.sampled_from([None, "gelu", "swiglu"]),
)
@example(make=TensorFactory(dtype=torch.float32), num_rows=16, width=576, has_bias=True, activation="swiglu")
@example(make=TensorFactory(dtype=torch.float32), num_rows=17, width=136, has_bias=True, activation="gelu")
@example(make=TensorFactory(layout="misaligned"), num_rows=1, width=37, has_bias=False, activation=None)
def test_int4_linear(triton_device, make, num_rows, width, has_bias, activation):
    x = make(triton_device, num_rows, width)
    weight = pack(make(triton_device, 70, width) / width**0.5)
    bias = make(triton_device, 70) if has_bias else None
    got = int4_linear(x, *weight, bias, activation=activation)
    expected = reference(x.float(), *weight, bias.float() if has_bias else None, activation=activation)
    assert got.dtype == x.dtype
    assert got.shape == expected.shape
    # The weight, the product and the activation may each be rounded.
    assert relative_error(got, expected) < max(2 * torch.finfo(x.dtype).eps, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_decoded_row_has_the_same_bits_in_any_batch(triton_device, dtype):
    torch.manual_seed(0)
    x = torch.randn(16, 576, device=triton_device).to(dtype)
    weight = pack(torch.randn(32, 576, device=triton_device))
    whole = int4_linear(x, *weight, activation="swiglu")
    for rows in (slice(0, 1), slice(11, 12), slice(5, 14)):
        assert torch.equal(int4_linear(x[rows], *weight, activation="swiglu"), whole[rows])


@pytest.mark.gpu
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_a_wide_layer_decodes_rightly_and_alike_in_any_batch(activation):
    """It has a tile of its own."""
    torch.manual_seed(0)
    x = torch.randn(16, 1160, device="cuda").bfloat16()
    weight = pack(torch.randn(MIN_WIDE_FEATURES + 6, 1160, device="cuda") / 1160**0.5)
    whole = int4_linear(x, *weight, activation=activation)
    expected = reference(x.float(), *weight, activation=activation)
    assert relative_error(whole, expected) < 2 * torch.finfo(x.dtype).eps
    for num_rows in (1, 2, 4, 8):
        assert torch.equal(int4_linear(x[-num_rows:], *weight, activation=activation), whole[-num_rows:])


@pytest.mark.parametrize("num_rows", [16, 64])
def test_both_kernels_read_every_weight_exactly(triton_device, num_rows):
    """On a GPU this checks the inline PTX. bfloat16 holds these weights exactly."""
    torch.manual_seed(0)
    weight = (torch.randint(16, (32, 64), device=triton_device) - 8) / 4
    weight[:, :2] = torch.tensor([-2, 1.75])
    identity = torch.eye(64, dtype=torch.bfloat16, device=triton_device)
    got = torch.cat([int4_linear(rows, *pack(weight)) for rows in identity.split(num_rows)])
    assert torch.equal(got.float(), weight.T)


@pytest.mark.parametrize(("num_rows", "out_features"), [(0, 4), (3, 0)])
def test_an_empty_product(triton_device, num_rows, out_features):
    weight = pack(torch.ones(out_features, 64, device=triton_device))
    x = torch.ones(num_rows, 64, device=triton_device)
    assert int4_linear(x, *weight).shape == (num_rows, out_features)
