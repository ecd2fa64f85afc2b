import os
import signal
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

HAS_GPU = torch.cuda.is_available()

# Triton chooses between compiler and interpreter when a kernel is defined. Define ours for the interpreter
# here; the CPU then runs them only under the `triton_device` fixture.
with mock.patch.dict(os.environ, {} if HAS_GPU else {"TRITON_INTERPRET": "1"}):
    import omni_kernels  # noqa: F401

    if not HAS_GPU and find_spec("triton"):
        import interpreting

        interpreting.drop_idle_work()
        interpreting.support_descriptor_add()

# A shell's background job ignores Ctrl-C, and so would the programs that we send it to.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

PHASES = [Phase.explicit, Phase.generate]
if not os.environ.get("NO_SHRINKING"):
    PHASES.append(Phase.shrink)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=PHASES,
    max_examples=int(os.environ.get("KERNEL_EXAMPLES", 25 if HAS_GPU else 60)),
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif "triton_device" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)  # runs anywhere, and `make test-gpu` wants it too


@pytest.fixture(scope="session", autouse=True)
def _private_weight_cache(tmp_path_factory):
    with mock.patch.dict(os.environ, OMNI_RT_CACHE_ROOT=str(tmp_path_factory.mktemp("cache"))):
        yield


@pytest.fixture
def triton_device(monkeypatch):
    """Where Triton kernels run: the GPU, or else the CPU through the interpreter."""
    if HAS_GPU:
        return torch.device("cuda", 0)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return torch.device("cpu")


@pytest.fixture
def fp8_device(triton_device, monkeypatch):
    """`triton_device`, made to take the FP8 paths even if it is a CPU."""
    from triton.runtime import interpreter

    from omni_platforms import MatmulConfig, platform_of
    from omni_platforms.cpu import Cpu

    monkeypatch.setattr(type(platform_of(triton_device)), "has_fp8", True)
    monkeypatch.setattr(
        Cpu, "fp8_tiles", lambda self: MatmulConfig(16, 128, num_warps=4, num_stages=1, persistent=True)
    )
    monkeypatch.setattr(Cpu, "num_sms", 3)
    convert = interpreter._convert_float

    def as_hardware_does(x, source, target, rounding):
        """When it rounds to FP8, the interpreter drops a carry into the exponent."""
        if not (source.is_fp32() and target.is_fp8()):
            return convert(x, source, target, rounding)
        return torch.tensor(x).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", as_hardware_does)
    return triton_device


@pytest.fixture
def batches(monkeypatch):
    """The batch size of each decode step so far."""
    from internals import record_calls
    from omni_models.llm.model import LanguageModel

    return record_calls(monkeypatch, LanguageModel, "forward", lambda call: len(call.token_ids))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random Qwen-Image, written by diffusers."""
    from tiny_checkpoint import write_tiny_checkpoint

    return write_tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def engine(tiny):
    import omni_rt

    with omni_rt.Engine(tiny, device="cpu") as engine:
        yield engine


@pytest.fixture(scope="session")
def tiny_editors(tmp_path_factory):
    """The folders of tiny Qwen-Image editors, by release."""
    from tiny_checkpoint import write_tiny_checkpoint

    def write(release, pipeline_class, zero_cond_t):
        folder = tmp_path_factory.mktemp(release)
        return write_tiny_checkpoint(folder, pipeline_class, zero_cond_t=zero_cond_t)

    return {
        "first": write("first", "QwenImageEditPipeline", zero_cond_t=False),
        "2509": write("2509", "QwenImageEditPlusPipeline", zero_cond_t=False),
        "2511": write("2511", "QwenImageEditPlusPipeline", zero_cond_t=True),
    }


@pytest.fixture(scope="session")
def tiny_glm(tmp_path_factory):
    from tiny_glm import write_tiny_glm

    return write_tiny_glm(tmp_path_factory.mktemp("glm"))


@pytest.fixture(scope="session")
def glm_engine(tiny_glm):
    import omni_rt

    with omni_rt.Engine(tiny_glm, device="cpu") as engine:
        yield engine


@pytest.fixture(scope="session")
def tiny_qwen21(tmp_path_factory):
    from tiny_qwen21 import write_tiny_qwen21

    return write_tiny_qwen21(tmp_path_factory.mktemp("qwen21"))


@pytest.fixture(scope="session")
def qwen21_engine(tiny_qwen21):
    import omni_rt

    with omni_rt.Engine(tiny_qwen21, device="cpu") as engine:
        yield engine


class FamilyCase(NamedTuple):
    """A tiny checkpoint, and a request that uses most of it."""

    checkpoint: Path
    request: dict


@pytest.fixture(scope="session")
def families(tiny, tiny_qwen21, tiny_glm):
    from bagel_cases import CHECKPOINT
    from pictures import scene
    from tiny_checkpoint import SMALL
    from tiny_glm import EDIT
    from tiny_qwen21 import GUIDED_EDIT

    thinking = {"extra_args": {"think": True}, "max_tokens": 4}
    return {
        "qwen": FamilyCase(tiny, SMALL | {"prompt": "a red circle"}),
        "qwen21": FamilyCase(tiny_qwen21, GUIDED_EDIT),
        "glm": FamilyCase(tiny_glm, EDIT | {"image": scene(64, 96)}),
        "bagel": FamilyCase(CHECKPOINT, SMALL | thinking | {"prompt": "a cat", "num_inference_steps": 4}),
    }


@pytest.fixture(params=["qwen", "qwen21", "glm", "bagel"])
def family(request, families):
    return families[request.param]
