"""torch_npu on a CPU. The schemas come from its wheel; the layouts, limits and formulas from its manual."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
import yaml

import vendor_wheels
from omni_platforms.ascend import Ascend
from posing import posing_as

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
CALLS = Counter()


def alike(*tensors):
    assert tensors[0].dtype in FLOATS and len({x.dtype for x in tensors}) == 1
    assert all(x.numel() for x in tensors)
    return [x.double() for x in tensors]


def npu_fusion_attention(query, key, value, head_num, input_layout, **given):
    q, k, v = alike(query, key, value)
    assert input_layout == "BSND", "the only layout that this stand-in knows"
    assert given.keys() <= {"atten_mask", "scale", "sparse_mode"}
    (batch, q_length, heads, dim), k_length = q.shape, k.shape[1]
    assert k.shape == v.shape and (len(k), k.shape[3]) == (batch, dim) and dim <= 768
    assert head_num == heads <= 256 and heads % k.shape[2] == 0 and max(q_length, k_length) <= 2**20
    hidden, mode = given.get("atten_mask"), given.get("sparse_mode", 0)
    if hidden is not None:  # with no mask, the mode is ignored
        assert hidden.dtype in (torch.bool, torch.uint8) and mode in (0, 1, 2, 3)
        if mode >= 2:
            assert torch.equal(hidden.bool(), torch.ones(2048, 2048, dtype=torch.bool).triu(1))
            hidden = torch.ones(q_length, k_length).triu(1 if mode == 2 else 1 + k_length - q_length)
        assert hidden.shape[-2:] == (q_length, k_length) and not hidden.all(-1).any()
    shown = None if hidden is None else ~hidden.bool()
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, shown, scale=given.get("scale", 1.0), enable_gqa=True)
    return out.transpose(1, 2).to(query.dtype), *(torch.empty(0) for _ in range(3)), 0, 0, 0


def npu_rms_norm(self, gamma, epsilon=1e-6):
    x, weight = alike(self, gamma)
    assert 2 <= x.ndim <= 8 and weight.shape == x.shape[-1:]
    inverse = (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * inverse * weight).to(self.dtype), inverse.float()


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    alike(x1, x2)
    assert x1.shape == x2.shape
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def npu_rotary_mul(self, r1, r2, rotary_mode="half"):
    x, cos, sin = alike(self, r1, r2)
    batch, length, heads, dim = x.shape
    assert cos.shape == sin.shape == (1, length, 1, dim) and dim % 2 == 0 and dim < 896
    assert max(cos.abs().max(), sin.abs().max()) <= 1 and max(batch, heads) < 1000
    if rotary_mode == "half":
        partners = torch.cat([-x[..., dim // 2 :], x[..., : dim // 2]], -1)
    else:
        assert rotary_mode == "interleave" and batch * heads < 1000
        partners = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return (x * cos + partners * sin).to(self.dtype)


def npu_swiglu(self, dim=-1):
    assert 1 <= self.ndim <= 8 and self.shape[dim] % 2 == 0
    first, second = alike(self)[0].chunk(2, dim)
    return (F.silu(first) * second).to(self.dtype)


def npu_gelu(self, approximate="none"):
    return F.gelu(alike(self)[0], approximate=approximate).to(self.dtype)


OPS = [npu_fusion_attention, npu_rms_norm, npu_add_rms_norm, npu_rotary_mul, npu_swiglu, npu_gelu]


@cache
def register():
    """torch then refuses a call that the real schema would refuse. They last as long as the result does."""
    path = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
    entries = yaml.load(vendor_wheels.read("torch_npu", path), yaml.CSafeLoader)["custom"]
    schemas = {entry["func"].partition("(")[0]: entry["func"] for entry in entries}
    library = torch.library.Library("npu", "DEF")
    for op in OPS:
        library.define(schemas[op.__name__])
        library.impl(op.__name__, _by_name(op), "CPU")
    return library


def _by_name(op):
    declared = getattr(torch.ops.npu, op.__name__).default._schema.arguments

    def call(*arguments, **options):
        CALLS[op.__name__] += 1
        given = {
            argument.name: value
            for argument, value in zip(declared, arguments, strict=False)
            if isinstance(value, torch.Tensor)
            or not argument.has_default_value()
            or value != argument.default_value
        }
        return op(**given, **options)

    return call


@cache
def device_module():
    """`torch_npu.npu`, as far as its calls bind against the real signatures."""
    event = SimpleNamespace(synchronize=lambda: None, wait=lambda: None, elapsed_time=lambda end_event: 1.0)
    stream = SimpleNamespace(record_event=lambda event=event: event, wait_stream=lambda other: None)
    answers = {
        "__init__": {
            "is_available": True,
            "device_count": 1,
            "get_device_properties": SimpleNamespace(name="Ascend910B", total_memory=2**36),
            "mem_get_info": (2**36, 2**36),
        },
        "memory": {
            "max_memory_reserved": 2**20,
            "reset_peak_memory_stats": None,
            "empty_cache": None,
            "memory_reserved": 0,
            "set_per_process_memory_fraction": None,
        },
        "utils": {"current_stream": stream, "stream": nullcontext()},
    }

    def answering(file, name, answer):
        signature = vendor_wheels.signature("torch_npu", f"torch_npu/npu/{file}.py", name)
        return lambda *arguments: (signature.bind(*arguments), answer)[1]

    calls = {
        name: answering(file, name, answer) for file in answers for name, answer in answers[file].items()
    }
    return SimpleNamespace(
        **calls, device=nullcontext, Stream=lambda device: stream, Event=lambda enable_timing: event
    )


def _without_channels_last(function):
    def checked(*arguments, **options):
        on_meta = torch.device(options.get("device") or torch.get_default_device()).type == "meta"
        assert on_meta or options.get("memory_format") != torch.channels_last
        return function(*arguments, **options)

    return checked


@contextmanager
def posing_as_ascend():
    """Gives CPU tensors to the Ascend platform. Yields the count of calls to each of its ops."""
    register()
    CALLS.clear()
    with (
        posing_as(Ascend, _module=staticmethod(device_module)),
        mock.patch("torch.empty", _without_channels_last(torch.empty)),
        mock.patch("torch.Tensor.contiguous", _without_channels_last(torch.Tensor.contiguous)),
    ):
        yield CALLS
