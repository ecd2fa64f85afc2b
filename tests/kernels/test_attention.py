"""One contract for every backend. Those that cannot run here are checked through stand-ins."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from flash_stand_ins import LIBRARIES, install
from npu_stand_ins import posing_as_ascend
from omni_kernels import Sequences, attention, attention_backends
from omni_kernels.attention import BACKENDS, choose_backend, reference
from omni_platforms.cpu import Cpu
from posing import GPUS, posing_as_gpu
from tensor_strategies import Maker, makers

LENGTHS = st.sampled_from([0, 1, 2, 31, 32, 33, 64, 65, 129, 260])


@pytest.fixture(params=[*BACKENDS, "triton, as on Hopper"])
def backend(request, triton_device, monkeypatch):
    name, _, as_on_hopper = request.param.partition(",")
    if as_on_hopper and triton_device.type != "cpu":
        pytest.skip("a GPU takes its own way of loading tiles")
    monkeypatch.setattr(Cpu, "has_tensor_descriptors", bool(as_on_hopper))
    why = attention_backends(triton_device, torch.bfloat16, 128).get(name, "it is another platform's")
    if why is None:
        yield name
    elif triton_device.type != "cpu":
        pytest.skip(why)
    elif name == "native":
        with posing_as_ascend():
            yield name
    else:
        install(LIBRARIES[name], monkeypatch)
        with posing_as_gpu(GPUS["gfx942" if name == "aiter" else "sm_90"]):
            yield name


@given(
    make=makers(),
    lengths=st.lists(st.tuples(LENGTHS, LENGTHS), min_size=1, max_size=3),  # more keys: a cached prefix
    heads=st.sampled_from([(1, 1), (2, 2), (4, 2), (7, 1)]),
    dim=st.sampled_from([16, 32, 64, 72, 80, 96, 128]),
    causal=st.booleans(),
    outlier=st.sampled_from([1, 30]),
)
@example(Maker(0, torch.bfloat16, "padded", "none"), [(260, 260), (129, 129), (0, 0)], (2, 2), 128, False, 1)
@example(Maker(0, torch.bfloat16, "dense", "none"), [(129, 260), (260, 33)], (2, 2), 128, True, 1)
def test_backend_matches_reference(triton_device, backend, make, lengths, heads, dim, causal, outlier):
    if backend in LIBRARIES:
        make.dtype = torch.bfloat16
    queries, keys = (Sequences.of(side, triton_device) for side in zip(*lengths, strict=True))
    q, k = make(triton_device, queries.rows, heads[0], dim), make(triton_device, keys.rows, heads[1], dim)
    k[..., 3] *= outlier
    v = make(triton_device, *k.shape, wild=True)

    got = attention(q, k, v, queries, keys, causal=causal, backend=backend)

    exact = reference(q.float(), k.float(), v.float(), queries, keys, causal=causal)
    # The weights and the result are each rounded once, relative to the weighted sum of |v|.
    # In float32 the logits' own rounding counts too, and grows with them.
    magnitude = reference(q.float(), k.float(), v.float().abs(), queries, keys, causal=causal)
    assert got.dtype == q.dtype
    assert ((got - exact).abs() <= max(2 * torch.finfo(q.dtype).eps, 1e-5 * outlier) * magnitude).all()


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


def test_triton_stays_inside_its_tensors_whatever_the_offsets(triton_device):
    x = Maker(0, torch.bfloat16, "dense", "none")(triton_device, 50, 1, 64)
    right = Sequences.of([50], triton_device)
    wrong = Sequences(right.offsets.new_tensor([-7, 5000]), 5000, 50)
    assert torch.equal(*(attention(x, x, x, each, backend="triton") for each in (wrong, right)))


def test_a_named_backend_runs_or_raises():
    x, rows = torch.zeros(1, 1, 16), Sequences.of([1], "cpu")
    with pytest.raises(ValueError, match="'flash-attn' cannot run on cpu"):
        attention(x, x, x, rows, backend="flash-attn")
    with pytest.raises(ValueError, match="unknown attention backend 'flash'"):
        attention(x, x, x, rows, backend="flash")


def test_a_backends_name_does_not_select_a_longer_one(monkeypatch):
    monkeypatch.setitem(BACKENDS, "sdpa-ring", BACKENDS["sdpa"])
    monkeypatch.setattr(Cpu, "attention_preference", lambda self: ("sdpa-ring", "sdpa"))
    assert choose_backend("sdpa", torch.device("cpu"), torch.float32, 16) == "sdpa"
