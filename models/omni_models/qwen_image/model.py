"""The Qwen-Image family: its defaults and limits, and how a checkpoint becomes a pipeline."""

from dataclasses import dataclass, fields, replace
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLTextConfig

from ..checkpoint.loading import Component
from ..checkpoint.source import Checkpoint
from ..context import Context, Layout
from ..errors import CheckpointError, RequestError
from ..model import Defaults, Model, Request
from ..validation import refuse_unknown, validate
from . import names
from .autoencoder import Decoder
from .config import AutoencoderConfig, DenoiserConfig
from .denoiser import Denoiser
from .pipeline import QwenImagePipeline
from .prompt_encoder import PromptEncoder
from .schedule import Schedule
from .tokenizer import PromptTokenizer


@dataclass(frozen=True)
class ExtraArgs:
    flow_shift: Annotated[float, Field(strict=True, ge=0.01, le=100)] | None = None


def _read_encoder_config(checkpoint: Checkpoint) -> Qwen2_5_VLTextConfig:
    stored = checkpoint.read_json("text_encoder/config.json")
    if "text_config" in stored:  # the rest repeats it in an older spelling, which transformers warns about
        stored = {"text_config": stored["text_config"]}
    try:
        return Qwen2_5_VLConfig.from_dict(stored).text_config
    except Exception as error:  # transformers raises many kinds for a bad value
        raise CheckpointError(f"{checkpoint.name}: text_encoder/config.json: {error}") from None


class QwenImage(Model):
    defaults: ClassVar[Defaults] = {
        "height": 1024,
        "width": 1024,
        "num_inference_steps": 50,
        "guidance_scale": 4.0,
    }

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.denoiser_config = checkpoint.config("transformer/config.json", DenoiserConfig)
        self.decoder_config = checkpoint.config("vae/config.json", AutoencoderConfig)
        self.schedule = checkpoint.config("scheduler/scheduler_config.json", Schedule)
        self.encoder_config = _read_encoder_config(checkpoint)
        self.tokenize = PromptTokenizer(checkpoint)
        self.side_multiple = self.decoder_config.downscale * self.denoiser_config.patch_size
        self.head_dim = self.denoiser_config.attention_head_dim

    def fits(self, layout: Layout) -> bool:
        heads = self.denoiser_config.num_attention_heads
        return layout.guidance <= 2 and heads % (layout.tensor * layout.ulysses) == 0

    def finish(self, request: Request) -> Request:
        refuse_unknown(request.extra_args, (field.name for field in fields(ExtraArgs)), "extra_args key")
        extra = validate(ExtraArgs, request.extra_args, RequestError, "extra_args.")
        request = replace(request, extra_args={k: v for k, v in vars(extra).items() if v is not None})
        self.tokenize(request.prompt)
        negative = " " if request.negative_prompt is None else request.negative_prompt
        if request.guidance_scale > 1:
            self.tokenize(negative, "negative_prompt")
            return replace(request, negative_prompt=negative)
        if negative.strip():
            raise RequestError("negative_prompt has no effect unless guidance_scale is above 1")
        return replace(request, negative_prompt=None, guidance_scale=1.0)

    def build(self, context: Context) -> tuple[QwenImagePipeline, list[Component]]:
        with torch.device("meta"):
            encoder = PromptEncoder(self.encoder_config, context)
            denoiser = Denoiser(self.denoiser_config, context)
            decoder = Decoder(self.decoder_config)
        return QwenImagePipeline(self.tokenize, encoder, denoiser, decoder, self.schedule, context), [
            names.encoder_component(encoder, self.encoder_config.num_hidden_layers),
            names.denoiser_component(denoiser),
            names.decoder_component(decoder),
        ]
