"""The Qwen-Image family: its defaults and limits, and how a checkpoint becomes a pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from transformers import Qwen2_5_VLConfig

from ..checkpoint.loading import Component
from ..checkpoint.source import Checkpoint
from ..context import Context, Layout
from ..errors import RequestError
from ..latents import Autoencoder, Size
from ..model import Model
from ..request import Request
from ..schedule import FlowShift, Schedule
from ..validation import check_extra_args
from . import names
from .autoencoder import QwenAutoencoderConfig
from .config import DenoiserConfig
from .denoiser import Denoiser
from .pipeline import QwenImagePipeline
from .prompt_encoder import PromptEncoder
from .template import VARIANTS
from .tokenizer import SOURCE_PIXELS, PromptTokenizer, scaled_to


@dataclass(frozen=True)
class ExtraArgs:
    flow_shift: FlowShift | None = None


def _read_encoder_config(checkpoint: Checkpoint) -> Qwen2_5_VLConfig:
    stored = checkpoint.read_json("text_encoder/config.json")
    if "text_config" in stored:  # the rest repeats it in an older spelling, which transformers warns about
        stored = {part: stored.get(part) for part in ("text_config", "vision_config")}
    with checkpoint.reading("text_encoder/config.json"):
        return Qwen2_5_VLConfig.from_dict(stored)


class QwenImage(Model):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.variant = VARIANTS[checkpoint.read_json("model_index.json")["_class_name"]]
        self.denoiser_config = checkpoint.config("transformer/config.json", DenoiserConfig)
        self.autoencoder_config = checkpoint.config("vae/config.json", QwenAutoencoderConfig)
        self.schedule = checkpoint.config("scheduler/scheduler_config.json", Schedule)
        self.encoder_config = _read_encoder_config(checkpoint)
        self.tokenize = PromptTokenizer(checkpoint, self.variant)
        self.side_multiple = self.autoencoder_config.patch_pixels
        self.head_dim, self.source_counts = (
            self.denoiser_config.attention_head_dim,
            self.variant.source_counts,
        )
        self.defaults = {
            "height": 1024,
            "width": 1024,
            "num_inference_steps": self.variant.steps,
            "guidance_scale": 4.0,
        }

    def fits(self, layout: Layout) -> bool:
        heads = self.denoiser_config.num_attention_heads
        return layout.guidance <= 2 and heads % (layout.tensor * layout.ulysses) == 0

    def size_of_edit(self, sources: Sequence[Size]) -> Size:
        return scaled_to(sources[-1], SOURCE_PIXELS)

    def finish(self, request: Request) -> Request:
        request = replace(request, extra_args=check_extra_args(ExtraArgs, request.extra_args))
        self.tokenize.check(request.prompt, "prompt")
        negative = " " if request.negative_prompt is None else request.negative_prompt
        if request.guidance_scale > 1:
            self.tokenize.check(negative, "negative_prompt")
            return replace(request, negative_prompt=negative)
        if negative.strip():
            raise RequestError("negative_prompt has no effect unless guidance_scale is above 1")
        return replace(request, negative_prompt=None, guidance_scale=1.0)

    def build(self, context: Context) -> tuple[QwenImagePipeline, list[Component]]:
        with torch.device("meta"):
            encoder = PromptEncoder(self.encoder_config, self.variant.edits, context)
            denoiser = Denoiser(self.denoiser_config, context)
            autoencoder = Autoencoder(self.autoencoder_config, self.variant.edits, context)
        return QwenImagePipeline(self.tokenize, encoder, denoiser, autoencoder, self.schedule, context), [
            names.encoder_component(encoder, self.encoder_config.text_config.num_hidden_layers),
            names.denoiser_component(denoiser),
            names.autoencoder_component(autoencoder, self.autoencoder_config.design),
        ]
