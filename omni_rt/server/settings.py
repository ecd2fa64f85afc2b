"""A server's options, from flags, a config file or Ray Serve, checked and under one name each."""

import socket
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omni_models.errors import RequestError
from omni_models.validation import refuse_unknown, validate

from ..options import EngineOptions, RequestOptions, check_engine_options
from ..paths import user_path
from .fields import Fields
from .options import ServerOptions, VllmOmniOptions

VLLM_BACKENDS = {"FLASH_ATTN": "flash-attn", "TORCH_SDPA": "sdpa"}
USUAL_CACHE_THRESHOLD = 0.2


@dataclass(frozen=True)
class Settings:
    model: str
    name: str
    engine_options: dict[str, Any]
    defaults: dict[str, Any]  # request options
    host: str
    port: int | None
    api_key: str | None
    lora_dir: Path | None

    def listen(self, default_port: int) -> socket.socket:
        port = default_port if self.port is None else self.port
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server((self.host, port), family=family)
        except OSError as error:
            raise OSError(f"cannot listen: {error.strerror}; choose another --port or --host") from None

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Settings":
        kinds = (ServerOptions, VllmOmniOptions, EngineOptions)
        refuse_unknown(given, ["model", *(name for kind in kinds for name in kind.__annotations__)], "option")
        own = validate(ServerOptions, given, RequestError)
        theirs = validate(VllmOmniOptions, given, RequestError)
        lora_dir = user_path(folder).absolute() if (folder := own.get("lora_dir")) else None
        if lora_dir is not None and not lora_dir.is_dir():
            raise RequestError(f"lora_dir {lora_dir} is not a folder")
        engine = {name: value for name, value in given.items() if name in EngineOptions.__annotations__}
        defaults = _read_defaults(own.get("default_sampling_params") or {}, lora_dir)
        for name, value in _in_our_names(theirs).items():
            options = engine if name in EngineOptions.__annotations__ else defaults
            if options.setdefault(name, value) != value:
                raise RequestError(f"{name} is set twice: to {options[name]!r} and to {value!r}")
        model = str(given.get("model", "demo"))
        return cls(
            model,
            own.get("served_model_name") or model,
            check_engine_options(engine),
            defaults,
            own.get("host") or "127.0.0.1",
            own.get("port"),
            own.get("api_key"),
            lora_dir,
        )


def _read_defaults(given: dict[Any, Any], lora_dir: Path | None) -> dict[str, Any]:
    if given and all(str(key).isdigit() for key in given):  # vLLM-Omni's form, an object for each stage
        given = {"sampling_params_list": list(given.values())}
    fields = Fields(lora_dir)
    fields.read(given)
    settable = RequestOptions.__annotations__.keys() - {"image", "mask_image"}
    if others := fields.reply.keys() | fields.options.keys() - settable:
        raise RequestError(f"default_sampling_params cannot set {', '.join(sorted(others))}")
    for note in fields.notes:
        warnings.warn(f"default_sampling_params: {note}", stacklevel=2)
    return fields.options


def _in_our_names(theirs: Mapping[str, Any]) -> dict[str, Any]:
    backend = theirs.get("diffusion_attention_backend")
    quantization = theirs.get("diffusion_quantization_config") or {}
    refuse_unknown(quantization, ["method"], "diffusion_quantization_config key")
    ours = {
        "quantization": quantization.get("method"),
        "ulysses_degree": theirs.get("usp"),
        "attention_backend": VLLM_BACKENDS.get(backend or "", backend),
    }
    cache, config = theirs.get("cache_backend", "none"), theirs.get("cache_config", {})
    refuse_unknown([cache], ["none", "tea_cache"], "cache_backend")
    refuse_unknown(config, ["rel_l1_thresh"], "cache_config key")
    if cache == "tea_cache":
        ours["cache_threshold"] = config.get("rel_l1_thresh", USUAL_CACHE_THRESHOLD)
        warnings.warn(
            "steps are skipped by EasyCache's rule, not TeaCache's, at this threshold", stacklevel=2
        )
    elif config:
        raise RequestError("cache_config has no effect unless cache_backend is tea_cache")
    if "lora_path" in theirs:
        ours["lora"] = [(theirs["lora_path"], theirs.get("lora_scale", 1.0))]
    elif "lora_scale" in theirs:
        raise RequestError("lora_scale has no effect without lora_path")
    return {name: value for name, value in ours.items() if value is not None}
