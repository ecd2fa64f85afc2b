"""`scaled_dot_product_attention` against torch's."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from omni_kernels import scaled_dot_product_attention
from omni_kernels.attention import drop_in
from omni_platforms import platform_of


def inputs(device="cpu", q=(2, 4, 19, 64), kv=None, dtype=torch.float16):
    torch.manual_seed(0)
    return [torch.randn(shape, device=device, dtype=dtype) for shape in (q, kv or q, kv or q)]


@pytest.fixture
def packed_calls(monkeypatch):
    spy = mock.Mock(wraps=drop_in.attention)
    monkeypatch.setattr(drop_in, "attention", spy)
    return spy.call_args_list


@pytest.mark.parametrize("tokens_first", [False, True])
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ({}, {"is_causal": True}),
        ({"q": (1, 2, 5, 64), "kv": (1, 2, 40, 64)}, {"scale": 0.3}),
        ({"kv": (2, 2, 7, 64)}, {"enable_gqa": True}),
    ],
)
def test_a_fast_backend_gives_what_torch_does(triton_device, packed_calls, shapes, options, tokens_first):
    q, k, v = inputs(triton_device, **shapes, dtype=torch.bfloat16)
    if tokens_first:
        q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
    got = scaled_dot_product_attention(query=q, key=k, value=v, **options)
    expected = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), **options)
    assert len(packed_calls) == 1
    torch.testing.assert_close(got.float(), expected, rtol=0.02, atol=0.02)
    assert (got.dtype, got.stride()[1:]) == (q.dtype, q.stride()[1:])


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ({}, {"attn_mask": torch.ones(19, 19).triu().bool()}),
        ({}, {"dropout_p": 0.5}),
        ({}, {"scale": 0.0}),
        ({}, {"scale": -1.0}),
        ({"kv": (2, 4, 30, 64)}, {"is_causal": True}),
        ({"kv": (1, 4, 19, 64)}, {}),
        ({"kv": (2, 1, 19, 64)}, {}),
        ({"q": (4, 19, 64)}, {}),
        ({"q": (2, 4, 1, 64), "kv": (2, 4, 19, 64)}, {}),
        ({"q": (2, 4, 0, 64)}, {}),
        ({"q": (2, 4, 19, 300)}, {}),
        ({"dtype": torch.float32}, {}),
        ({"dtype": torch.float64}, {}),
    ],
)
def test_the_rest_goes_to_torch(triton_device, packed_calls, shapes, options):
    options = {name: x.to(triton_device) if name == "attn_mask" else x for name, x in options.items()}
    got = scaled_dot_product_attention(*inputs(triton_device, **shapes), **options)
    expected = F.scaled_dot_product_attention(*inputs(triton_device, **shapes), **options)
    assert not packed_calls
    # On a GPU, torch itself gives NaN for a scale that is not positive.
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def test_gradients_autocast_other_devices_and_errors_are_torchs(triton_device):
    q, k, v = inputs(triton_device)
    with torch.autocast(triton_device.type, torch.bfloat16):
        assert scaled_dot_product_attention(q, k, v).dtype == torch.bfloat16
    assert scaled_dot_product_attention(q, k, v[..., :8]).shape == (2, 4, 19, 8)
    assert scaled_dot_product_attention(*inputs("meta")).shape == q.shape
    with pytest.raises(RuntimeError, match="must match the size"):
        scaled_dot_product_attention(q, k[:, :2], v[:, :2])
    scaled_dot_product_attention(q, k, v.requires_grad_()).sum().backward()
    assert v.grad.abs().sum() > 0


def test_it_can_take_the_place_of_torchs_function(monkeypatch):
    layer = torch.nn.MultiheadAttention(32, 2, dtype=torch.bfloat16).requires_grad_(False)
    x = torch.randn(5, 2, 32, dtype=torch.bfloat16)
    expected, _ = layer(x, x, x, need_weights=False)
    spy = mock.Mock(wraps=scaled_dot_product_attention)
    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    assert torch.equal(layer(x, x, x, need_weights=False)[0], expected)
    assert spy.call_count == 1


@pytest.mark.long
def test_it_compiles_whole_for_any_length(triton_device, packed_calls):
    torch.compiler.reset()
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (5, 9):
            q, k, v = inputs(triton_device, q=(2, 3, length, 64))
            assert torch.equal(compiled(q, k, v), scaled_dot_product_attention(q, k, v))
    assert len(packed_calls) == 4


@pytest.mark.gpu
def test_a_graph_replays_it():
    q, k, v = inputs("cuda", q=(2, 4, 300, 128), dtype=torch.bfloat16)
    scaled_dot_product_attention(q, k, v)
    replay, got = platform_of(q.device).graph_capture()(lambda: scaled_dot_product_attention(q, k, v))
    v.mul_(2)
    replay()
    assert torch.equal(got, scaled_dot_product_attention(q, k, v))
