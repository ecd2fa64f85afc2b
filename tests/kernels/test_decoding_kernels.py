import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from omni_kernels import decode_attention, fused_linear, residual_norm, sample, swiglu
from omni_kernels.decode_attention import reference as decode_attention_reference
from omni_kernels.residual_norm import reference as residual_norm_reference
from omni_kernels.sample import reference as sample_reference
from omni_kernels.swiglu import reference as swiglu_reference
from tensor_strategies import Maker, assert_rounding_apart, makers

FOLDS = st.sampled_from([(), ("update",), ("update", "update_weight")])
PLAIN = Maker(0, torch.bfloat16, "dense", "none")


def pending(make, device, rows, width, names):
    made = {"update": make(device, rows, width, wild=True), "update_weight": make(device, width)}
    return {name: made[name] for name in names}


@given(make=makers(), rows=st.integers(0, 5), width=st.sampled_from([8, 17, 576, 4096]), names=FOLDS)
def test_residual_norm(triton_device, make, rows, width, names):
    x, weight = make(triton_device, rows, width, wild=True), make(triton_device, width)
    folded = pending(make, triton_device, rows, width, names)
    residual, normed = residual_norm(x, weight, **folded)
    assert_rounding_apart(residual, residual_norm_reference(x, weight, **folded)[0])
    assert_rounding_apart(normed, residual_norm_reference(residual, weight)[1])


@given(make=makers(), rows=st.integers(0, 5), width=st.sampled_from([1, 72, 2049]))
def test_swiglu(triton_device, make, rows, width):
    x = make(triton_device, rows, 2 * width, wild=True)
    assert_rounding_apart(swiglu(x), swiglu_reference(x))


@given(
    make=makers(),
    rows=st.sampled_from([0, 1, 1, 2, 3, 16, 17]),
    shape=st.sampled_from([(2, 8), (70, 17), (130, 576), (64, 1160)]),
    names=st.none() | FOLDS,
    biased=st.booleans(),
    gated=st.booleans(),
)
@example(PLAIN, 1, (130, 1160), ("update", "update_weight"), True, True)
@example(PLAIN, 16, (130, 1160), ("update", "update_weight"), True, False)
def test_fused_linear(triton_device, make, rows, shape, names, biased, gated):
    x, weight = make(triton_device, rows, shape[1], wild=True), make(triton_device, *shape) / 32
    bias = make(triton_device, shape[0]) if biased else weight.new_zeros(shape[0])
    norm = None if names is None else make(triton_device, shape[1])
    folded = pending(make, triton_device, rows, shape[1], names or ())

    residual, got = fused_linear(x, weight, bias if biased else None, norm=norm, **folded, gated=gated)

    normed = x.double()
    if norm is not None:
        assert_rounding_apart(residual, residual_norm_reference(x, norm, **folded)[0])
        normed = residual_norm_reference(residual.float(), norm)[1].double()
    exact = F.linear(normed, weight.double(), bias.double())
    # The inputs are rounded once and so is the result; a sum's error scales with its terms.
    slack = max(2 * torch.finfo(x.dtype).eps, 1e-5) * F.linear(
        normed.abs(), weight.double().abs(), bias.double().abs()
    )
    if gated:
        (gate, up), (gate_slack, up_slack) = exact.chunk(2, 1), slack.chunk(2, 1)
        exact, slack = F.silu(gate) * up, 1.1 * gate_slack * (up.abs() + up_slack) + gate.abs() * up_slack
    assert got.dtype == x.dtype and ((got - exact).abs() <= slack).all()


@settings(max_examples=20)
@given(
    make=makers(),
    lengths=st.lists(st.sampled_from([0, 1, 63, 64, 65, 200, 2100]), min_size=1, max_size=2),
    heads=st.sampled_from([(1, 1), (14, 2), (16, 1)]),
    dim=st.sampled_from([8, 72, 128]),
)
@example(PLAIN, [2100, 65], (32, 2), 128)
def test_decode_attention(triton_device, make, lengths, heads, dim):
    q = make(triton_device, len(lengths), heads[0], dim)
    cache = q.new_full((2 * 2200, 2, heads[1], dim), torch.nan)
    first = 5 + 2200 * torch.arange(len(lengths), device=triton_device)
    for start, length in zip(first.tolist(), lengths, strict=True):
        for part in range(2):
            cache[start : start + length, part] = make(triton_device, length, heads[1], dim, wild=part == 1)
    last = first + torch.tensor(lengths, device=triton_device) - 1

    got = decode_attention(q, cache, first, last)

    exact = decode_attention_reference(q.float(), cache, first, last)
    cache[:, 1].abs_()
    magnitude = decode_attention_reference(q.float(), cache, first, last)
    assert ((got - exact).abs() <= max(2 * torch.finfo(q.dtype).eps, 1e-5) * magnitude).all()


def exact_distribution(logits, temperature, top_k, top_p, penalty, seen):
    scores, ids = logits.cpu().double()[None], seen.cpu().nonzero().T
    steps = [RepetitionPenaltyLogitsProcessor(penalty), TemperatureLogitsWarper(temperature)]
    for step in (*steps, TopKLogitsWarper(top_k or len(logits)), TopPLogitsWarper(top_p)):
        scores = step(ids, scores)
    return scores.softmax(1)[0]


def draw(function, logits, choices, draws, seen):
    rows = len(draws)
    settings = torch.tensor([choices] * rows, dtype=torch.float32, device=logits.device)
    return function(logits.expand(rows, -1), settings, draws.to(logits.device), seen.expand(rows, -1)).cpu()


@settings(max_examples=15)
@given(
    seed=st.integers(0, 1000),
    tokens=st.sampled_from([1, 50, 16384, 20001]),
    choices=st.tuples(
        st.sampled_from([0.1, 0.9, 5.0]),
        st.sampled_from([0, 1, 7, 30000]),
        st.sampled_from([0.01, 0.75, 1.0]),
        st.sampled_from([0.5, 1.0, 1.5]),
    ),
)
@example(0, 20001, (0.9, 500, 0.75, 1.5))
def test_a_draw_lands_where_the_exact_distribution_puts_it(triton_device, seed, tokens, choices):
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(tokens, generator=generator).to(triton_device)
    seen = torch.rand(tokens, generator=generator).to(triton_device) < 0.3
    draws = torch.cat([torch.rand(2, generator=generator), torch.tensor([0, 1 - 2**-24])])
    chances = exact_distribution(logits, *choices, seen)
    for function in (sample, sample_reference):
        drawn = draw(function, logits, choices, draws, seen)
        ends = chances.cumsum(0)[drawn]
        assert ((chances[drawn] > 0) & (ends - chances[drawn] - 1e-5 <= draws) & (draws <= ends + 1e-5)).all()


def test_evenly_spread_draws_give_the_exact_distribution(triton_device):
    logits, seen = (
        torch.linspace(-2, 2, 12, device=triton_device).roll(5),
        torch.arange(12, device=triton_device) < 4,
    )
    count, choices = 5000 if logits.is_cuda else 50, (0.9, 8, 0.9, 1.5)
    drawn = draw(sample, logits, choices, (torch.arange(count) + 0.5) / count, seen)
    chances = exact_distribution(logits, *choices, seen)
    assert 3 < chances.count_nonzero() < 8
    assert (drawn.bincount(minlength=12) - count * chances).abs().max() <= 1


@pytest.mark.parametrize("function", [sample, sample_reference])
@pytest.mark.parametrize(
    ("logits", "temperature", "expected"),
    [
        ([1, 3, 3, 2], 0, 1),
        ([1, 3, 2, 0], 1e-44, 1),
        ([-torch.inf, -torch.inf, -1e30, -torch.inf], 1, 2),
        ([1, torch.nan, 0, 0], 0, -1),
        ([1, torch.inf, 0, 0], 1, -1),
        ([-torch.inf] * 4, 1, -1),
    ],
)
def test_greedy_and_non_finite_logits(triton_device, function, logits, temperature, expected):
    logits = torch.tensor(logits, dtype=torch.bfloat16, device=triton_device)
    unseen = torch.zeros_like(logits, dtype=torch.bool)
    assert draw(function, logits, (temperature, 0, 0.9, 1), torch.tensor([0.99]), unseen).item() == expected


@pytest.mark.gpu
def test_a_row_gets_the_same_bits_in_any_batch():
    x, update, weight, norm = (
        PLAIN("cuda", *shape) for shape in [(16, 4096), (16, 4096), (27392, 4096), (4096,)]
    )

    def run(rows):
        return fused_linear(x[rows], weight, norm=norm, update=update[rows], update_weight=norm, gated=True)

    for size in (1, 2, 4, 8):
        parts = [run(slice(start, start + size)) for start in range(0, 16, size)]
        for apart, together in zip(zip(*parts, strict=True), run(slice(None)), strict=True):
            assert torch.equal(torch.cat(apart), together)
