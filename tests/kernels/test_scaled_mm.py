"""Our 8-bit matmul: both of its paths, in both types. A Hopper card runs the other cards' path too."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from exact_products import PATHS, check_product, tiles_for
from marks import examples_divided_by, long_except
from omni_kernels import int8_linear
from omni_kernels._scaled_mm import PERSISTENT_GROUP_M, POINTER_GROUP_M, scaled_mm
from omni_kernels.quantize import ACTIVATIONS
from omni_platforms import platform_of
from omni_platforms.cpu import Cpu
from tensor_strategies import TensorFactory, tensor_factories

few_examples = examples_divided_by(6)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("number_format", long_except(["int8"], ["fp8", "int8"]))
@pytest.mark.parametrize("path", PATHS)
def test_each_path(triton_device, monkeypatch, path, number_format, activation):
    monkeypatch.setattr(Cpu, "num_sms", 3)
    dtype = torch.int8 if number_format == "int8" else platform_of(triton_device).fp8_dtype
    config = tiles_for(triton_device, path, dtype)
    # There are two groups of row tiles, and no size is a whole number of tiles.
    group_m = PERSISTENT_GROUP_M if config.persistent else POINTER_GROUP_M
    shape = (group_m * config.block_m + 5, config.block_n + 16, config.block_k + 16)

    def product(*operands, activation):
        return scaled_mm(*operands, activation, config)

    check_product(product, triton_device, dtype, TensorFactory(layout="padded"), shape, activation, True)


@pytest.mark.parametrize("rows", [[0, 1, 9, 16], [17, 65, 260]], ids=["decoding", "tiles"])
@few_examples
@given(
    data=st.data(),
    make=tensor_factories([torch.bfloat16]),
    out_features=st.sampled_from([10, 16, 48, 144]),
    in_features=st.sampled_from([16, 144, 528]),
    activation=st.sampled_from(list(ACTIVATIONS)),
    has_bias=st.booleans(),
)
def test_int8_linear(triton_device, rows, data, make, out_features, in_features, activation, has_bias):
    shape = (data.draw(st.sampled_from(rows)), out_features, in_features)
    check_product(int8_linear, triton_device, torch.int8, make, shape, activation, has_bias)
