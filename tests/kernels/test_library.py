"""What other projects rely on: custom ops, compiling, capture, refusals and very large tensors."""

from importlib import import_module
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import omni_kernels
from omni_kernels import (
    Sequences,
    attention,
    decode_attention,
    fp8_linear,
    fused_linear,
    modulated_norm,
    qk_norm_rope,
    quantize,
    quantize_int8,
)
from omni_kernels.samples import samples
from omni_platforms import platform_of
from omni_rt.cli.selftest import checks
from row_ops import ROW_OPS

SAMPLES = list(samples(torch.bfloat16, heads=4))
each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: f"{sample.op} {sample.form}")
SAMPLE_BY_OP = {sample.op: sample for sample in SAMPLES}
each_op = pytest.mark.parametrize("sample", SAMPLE_BY_OP.values(), ids=lambda sample: sample.op)
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class OpRecorder(TorchDispatchMode):
    """Records the calls that reach our registered ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.namespace == "omni_kernels":
            self.calls.append((op, arguments, options))
        return op(*arguments, **options)


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_every_public_op_has_a_sample():
    others = {"HeadNorm", "Sequences", "attention_backends", "patch_diffusers", "unpatch_diffusers"}
    others |= {"quantize_module", "scaled_dot_product_attention"}  # These are built on the ops.
    assert {sample.op for sample in SAMPLES} == set(omni_kernels.__all__) - others


@on_each_device
@each_sample
def test_it_is_one_custom_op_that_passes_opcheck_and_eager_calls_skip_it(sample, device):
    sample = sample.map(lambda x: x.to(device))
    with OpRecorder() as eager:
        sample.results(sample.function)
    with OpRecorder() as traced, mock.patch("torch.compiler.is_compiling", lambda: True):
        sample.results(sample.function)
    assert not eager.calls
    ((op, arguments, options),) = traced.calls
    allclose = torch.allclose

    def allclose_in_float64(a, b, **kwargs):
        return allclose(a.double(), b.double(), **kwargs)

    # opcheck looks for changed inputs with `allclose`, which FP8 lacks.
    with mock.patch("torch.allclose", allclose_in_float64):
        torch.library.opcheck(op, arguments, options)


@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)]
)
@each_op
def test_compiling_it_whole_changes_nothing(sample, device, backend):
    sample = sample.map(lambda x: x.to(device))
    function = sample.function
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *args, **kwargs: function(*args, **kwargs), fullgraph=True, backend=backend
    )
    assert_equal(sample.results(compiled), sample.results(function))


@pytest.mark.gpu
@each_op
def test_a_graph_replays_it(sample):
    sample = sample.map(lambda x: x.cuda())
    expected = sample.results(sample.function)
    capture = platform_of(torch.device("cuda", 0)).graph_capture()
    replay, got = capture(lambda: sample.results(sample.function))
    replay()
    assert_equal(got, expected)


@pytest.mark.parametrize(
    "corrupt",
    [lambda x: x[None], lambda x: x.to(torch.int16), lambda x: x.double(), lambda x: x.to("meta")],
    ids=["shape", "integer", "float64", "device"],
)
@each_sample
def test_each_wrong_tensor_is_refused(sample, corrupt):
    leaves, structure = tree_flatten(sample)
    for index, leaf in enumerate(leaves):
        if not isinstance(leaf, torch.Tensor):
            continue
        corrupted_leaves = leaves.copy()
        corrupted_leaves[index] = corrupt(leaf)
        corrupted = tree_unflatten(corrupted_leaves, structure)
        is_rows = sample.op in ROW_OPS and leaf is sample.arguments[0]
        if is_rows and corrupted.arguments[0].ndim > leaf.ndim:  # These take any leading dimensions.
            continue
        with pytest.raises(ValueError, match=r", expected |is not supported"):
            corrupted.results(corrupted.function)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda zeros: modulated_norm(zeros(2, 8), zeros(7), zeros(8)),
            r"shift has shape \[7\], expected \[8\]",
        ),
        (lambda zeros: modulated_norm(zeros(2, 8), zeros(8), zeros(8), update=zeros(2, 8)), "go together"),
        (lambda zeros: modulated_norm(zeros(2, 0), zeros(0), zeros(0)), "only its first size may be 0"),
        (lambda zeros: fused_linear(zeros(1, 8), zeros(4, 8), update=zeros(1, 8)), "an update needs a norm"),
        (lambda zeros: fused_linear(zeros(1, 8), zeros(4, 9)), r"weight has shape \[4, 9\]"),
        (
            lambda zeros: fused_linear(zeros(1, 8), zeros(4, 8).half()),
            "weight is torch.float16, expected torch.float32",
        ),
        (
            lambda zeros: decode_attention(zeros(1, 3, 8), zeros(5, 2, 2, 8), *zeros(2, 1).int()),
            "heads that divide",
        ),
        (
            lambda zeros: attention(*zeros(3, 5, 1, 8), Sequences.of([3, 3], "cpu")),
            r"expected \[6, any, any\]",
        ),
        (lambda zeros: fused_linear(zeros(1, 8), weight=zeros(4, 8, requires_grad=True)), "has no gradient"),
        (lambda zeros: quantize(zeros(1, 8), activation="relu"), "activation is 'relu'"),
        (
            lambda zeros: fp8_linear(*quantize(zeros(1, 8)), *quantize(zeros(3, 8)), activation="swiglu"),
            "is 3 wide",
        ),
        (lambda zeros: omni_kernels.bias_add(zeros(1, 2, 8), None, *2 * [zeros(1, 2, 8)]), "out is residual"),
        (lambda zeros: Sequences.of([7, -2], "cpu"), "cannot be -2 rows long"),
    ],
)
def test_wrong_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros)


@pytest.mark.gpu
def test_the_selftest_passes():
    outcomes = [check.run() for check in checks(platform_of(torch.device("cuda", 0)))]
    assert [line for passed, line in outcomes if not passed] == []


def _rope(x, randn):
    q = x.view(len(x), -1, 128)
    rows = torch.arange(len(x), device=x.device)
    out = torch.empty_like(q)
    kv = q.new_empty(len(x), 2, 1, 128)
    rotation = randn(64, 2).float().expand(len(x), -1, -1)
    qk_norm_rope(q, q[:, :1], q[:, 1:2], rotation, q_to=(out, rows), kv_to=(kv, rows))
    return out, kv


def _copy(x, randn):
    out = torch.empty_like(x)
    rows = torch.arange(len(x), device=x.device)
    omni_kernels.copy_rows(x, rows, out, rows)
    return out


def _bias_add(x, randn):
    out = torch.empty_like(x)
    feature_map = x.view(len(x), -1, 128)
    omni_kernels.bias_add(feature_map, randn(128), feature_map, out.view_as(feature_map))
    return out


def _attend(x, randn):
    q = x.view(len(x), -1, 128)
    return attention(q, q, q, Sequences.of([64] * (len(x) // 64), x.device), backend="triton")


def _decode(x, randn):
    first = torch.tensor([len(x) - 64], device=x.device)
    last = torch.tensor([len(x) - 1], device=x.device)
    return decode_attention(randn(1, 16, 128), x.view(len(x), 2, 16, 128), first, last)


def _sample(x, randn):
    settings = torch.tensor([0.0, 0, 1, 1], device=x.device).expand(len(x), -1)
    return omni_kernels.sample(x, settings, settings[:, 0], x > 1)


def _add_to_residual(x, randn):
    x = x.repeat(64, 1) if len(x) == 64 else x  # Few rows would take the other path, which rounds once less.
    residual = x.clone()
    operands = (*quantize(x), *quantize(randn(4096, 4096)), None)
    with mock.patch.object(import_module("omni_kernels.gated_residual_linear"), "MIN_BUSY_SHARE", 0):
        omni_kernels.gated_residual_linear(*operands, residual, randn(4096))
    return residual


def _gelu_to_fp8(x, randn):
    weight = randn(4096, 4096)
    weight[:256] *= 256  # The other tiles must then be rewritten.
    values, scales = omni_kernels.fp8_linear_quantize(*quantize(x), *quantize(weight), activation="gelu")
    return values.view(torch.uint8), scales


ROW_WISE_CALLS = {
    "gated_residual_linear": _add_to_residual,
    "fp8_linear_quantize": _gelu_to_fp8,
    "attention": _attend,
    "bias_add": _bias_add,
    "copy_rows": _copy,
    "decode_attention": _decode,
    "fused_linear": lambda x, randn: fused_linear(randn(1, 4096), x)[1][0],
    "fp8_linear": lambda x, randn: fp8_linear(*quantize(x), *quantize(randn(4096, 4096)), activation="gelu"),
    "int8_linear": lambda x, randn: omni_kernels.int8_linear(
        *quantize_int8(x), *quantize_int8(randn(4096, 4096))
    ),
    "quantize": lambda x, randn: quantize(x, activation="gelu")[0].view(torch.uint8),
    "modulated_norm": lambda x, randn: modulated_norm(x, randn(4096), randn(4096), x, randn(4096)),
    "qk_norm_rope": _rope,
    "residual_norm": lambda x, randn: omni_kernels.residual_norm(x, randn(4096), x),
    "rms_norm": lambda x, randn: omni_kernels.rms_norm(x, randn(4096)),
    "sample": _sample,
    "swiglu": lambda x, randn: omni_kernels.swiglu(x),
    "group_norm": lambda x, randn: omni_kernels.group_norm(x.view(-1, 512), randn(512), randn(512)).view_as(
        x
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("op", ROW_WISE_CALLS)
def test_rows_past_2_31_elements_give_what_they_give_alone(op):
    def randn(*shape):
        generator = torch.Generator("cuda").manual_seed(len(shape))
        return torch.randn(shape, generator=generator, device="cuda", dtype=torch.bfloat16)

    tail = randn(64, 4096)
    # A wrong offset would read the other rows. They are the tail's, reordered, to keep GroupNorm's mean.
    large = torch.cat([tail.roll(1, 0).repeat(2**13, 1), tail])
    assert large.numel() - tail.numel() == 2**31

    def last_rows_of_outputs(x):
        outputs = tree_leaves(ROW_WISE_CALLS[op](x, randn))
        return [output[-64:].clone() for output in outputs]

    got = last_rows_of_outputs(large)
    expected = last_rows_of_outputs(tail)
    del large
    torch.cuda.empty_cache()
    torch.testing.assert_close(got, expected)
