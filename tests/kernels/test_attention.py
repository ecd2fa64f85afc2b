import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from omni_kernels import Sequences, attention, attention_backends
from omni_kernels.attention import BACKENDS, reference
from tensor_strategies import Maker, makers

LENGTHS = st.sampled_from([0, 1, 2, 31, 32, 33, 64, 65, 129, 260])


@pytest.fixture(params=BACKENDS)
def backend(request, triton_device):
    if why := attention_backends(triton_device, torch.bfloat16, 128)[request.param]:
        pytest.skip(why)
    return request.param


@given(
    make=makers(),
    lengths=st.lists(st.tuples(LENGTHS, LENGTHS), min_size=1, max_size=3),
    heads=st.sampled_from([(1, 1), (2, 2), (4, 2)]),
    dim=st.sampled_from([16, 72, 128]),
    causal=st.booleans(),
)
@example(Maker(0, torch.bfloat16, "padded", "none"), [(260, 260), (129, 129), (0, 0)], (2, 2), 128, False)
@example(Maker(0, torch.bfloat16, "dense", "none"), [(129, 260), (260, 33)], (2, 2), 128, True)
def test_backend_matches_reference(triton_device, backend, make, lengths, heads, dim, causal):
    if backend == "flash-attn":
        make.dtype = torch.bfloat16
    queries, keys = (Sequences.of(side, triton_device) for side in zip(*lengths, strict=True))
    q = make(triton_device, int(queries.offsets[-1]), heads[0], dim)
    k = make(triton_device, int(keys.offsets[-1]), heads[1], dim)
    v = make(triton_device, *k.shape, wild=True)

    got = attention(q, k, v, queries, keys, causal=causal, backend=backend)

    exact = reference(q.float(), k.float(), v.float(), queries, keys, causal=causal)
    # The weights and the result are each rounded once, relative to the weighted sum of |v|.
    magnitude = reference(q.float(), k.float(), v.float().abs(), queries, keys, causal=causal)
    assert got.dtype == q.dtype
    assert ((got - exact).abs() <= max(2 * torch.finfo(q.dtype).eps, 1e-5) * magnitude).all()


def test_logits_near_ten_thousand_pick_one_key(triton_device, backend):
    make = Maker(0, torch.bfloat16, "dense", "none")
    k, v = 30 * make(triton_device, 200, 2, 128), make(triton_device, 200, 2, 128)
    assert (k.float().square().sum(-1) / 128**0.5).mean() > 1e4
    got = attention(k.flip(0), k, v, Sequences.of([200], triton_device), backend=backend)
    torch.testing.assert_close(got, v.flip(0))


def test_triton_keeps_a_nan_inside_its_own_sequence(triton_device):
    x = Maker(0, torch.bfloat16, "dense", "none")(triton_device, 50, 1, 64)
    x[20:] = torch.nan
    got = attention(x, x, x, Sequences.of([20, 30], triton_device), backend="triton")
    assert got[:20].isfinite().all()


def test_a_named_backend_runs_or_raises():
    x, rows = torch.zeros(1, 1, 16), Sequences.of([1], "cpu")
    with pytest.raises(ValueError, match="'flash-attn' cannot run on cpu"):
        attention(x, x, x, rows, backend="flash-attn")
    with pytest.raises(ValueError, match="unknown attention backend 'flash'"):
        attention(x, x, x, rows, backend="flash")
