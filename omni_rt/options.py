"""Every option, declared once for Python, the command line and config files. None means unset."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, with_config
from typing_extensions import TypedDict

from omni_models.errors import RequestError
from omni_models.validation import refuse_unknown, validate


def _plain_number(value: object) -> object:
    """Let numpy's numbers through the strict check."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


def _dtype_name(value: object) -> object:
    name = str(value).removeprefix("torch.")
    if name == "float16":
        raise ValueError("float16 overflows in these models; use bfloat16 or float32")
    return name


def _device_name(value: object) -> object:
    return str(value) if type(value).__module__ == "torch" else value


def _encodable(text: str) -> str:
    text.encode()  # a lone surrogate raises a ValueError that says where it is
    return text


Int = Annotated[int, BeforeValidator(_plain_number)]
Count = Annotated[Int, Field(ge=1)]
Text = Annotated[str, Field(max_length=32768), AfterValidator(_encodable)]


@with_config(ConfigDict(strict=True))
class EngineOptions(TypedDict, total=False):
    device: Annotated[
        Annotated[str, BeforeValidator(_device_name)] | None,
        Field(description="'cpu', 'cuda', 'cuda:1', or one a rank: 'cuda:2,cuda:3'. Default: the best."),
    ]
    dtype: Annotated[
        Annotated[Literal["bfloat16", "float32"], BeforeValidator(_dtype_name)] | None,
        Field(description="bfloat16 (the default on a GPU) or float32 (on a CPU)."),
    ]
    revision: Annotated[str | None, Field(description="Branch, tag or commit of a model on the hub.")]
    tensor_parallel_size: Annotated[Count | None, Field(description="Ranks that split the weights.")]
    cfg_parallel_size: Annotated[Count | None, Field(description="Ranks that split the guidance branches.")]
    ulysses_degree: Annotated[Count | None, Field(description="Ranks that split the tokens.")]
    attention_backend: Annotated[
        str | None, Field(description="flash-attn, triton or sdpa. Default: the best that can run.")
    ]
    load_format: Annotated[
        Literal["auto", "dummy"] | None,
        Field(description="'dummy' makes random weights at a known model's sizes, with no download."),
    ]


@with_config(ConfigDict(strict=True, allow_inf_nan=False))
class RequestOptions(TypedDict, total=False):
    negative_prompt: Annotated[Text | None, Field(description="What guidance steers away from.")]
    height: Annotated[Int | None, Field(description="In pixels.")]
    width: Annotated[Int | None, Field(description="In pixels.")]
    num_inference_steps: Annotated[Count | None, Field(le=1000, description="Denoising steps.")]
    num_images_per_prompt: Annotated[Count | None, Field(le=64, description="Picture i uses seed + i.")]
    guidance_scale: Annotated[
        Annotated[float, BeforeValidator(_plain_number)] | None,
        Field(ge=0, description="How strongly the prompt steers; 1 or less turns guidance off."),
    ]
    seed: Annotated[Int | None, Field(ge=0, lt=2**63, description="Drawn and reported when unset.")]
    extra_args: Annotated[
        dict[str, Any] | None, Field(description="The family's own settings, such as {flow_shift: 3}.")
    ]


class Options(EngineOptions, RequestOptions, total=False):
    pass


@with_config(ConfigDict(strict=True))
class _Prompted(TypedDict):
    prompt: Text


def _check(kind: type, options: Mapping[str, object]) -> dict[str, Any]:
    for name in options:
        if name in Options.__annotations__ and name not in kind.__annotations__:
            place = "Engine()" if name in EngineOptions.__annotations__ else "generate() or submit()"
            raise RequestError(f"{name} is an option of {place}")
    refuse_unknown(options, kind.__annotations__, "option")
    return validate(kind, {name: value for name, value in options.items() if value is not None}, RequestError)


def check_engine_options(options: Mapping[str, object]) -> dict[str, Any]:
    return _check(EngineOptions, options)


def check_request(prompt: object, options: Mapping[str, object]) -> dict[str, Any]:
    return {**validate(_Prompted, {"prompt": prompt}, RequestError), **_check(RequestOptions, options)}


def split_options(options: Mapping[str, object]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The engine's options, and the request's."""
    refuse_unknown(options, Options.__annotations__, "option")
    engine = {name: value for name, value in options.items() if name in EngineOptions.__annotations__}
    return engine, {name: value for name, value in options.items() if name not in engine}
