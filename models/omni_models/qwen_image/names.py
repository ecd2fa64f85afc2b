"""What each parameter is called in a Qwen-Image checkpoint."""

import re

from ..checkpoint.loading import Component
from .autoencoder import Decoder
from .denoiser import Denoiser
from .prompt_encoder import PromptEncoder

DENOISER = {
    "time_in": "time_text_embed.timestep_embedder.linear_1",
    "time_out": "time_text_embed.timestep_embedder.linear_2",
    "text_norm": "txt_norm",
    "text_in": "txt_in",
    "image_in": "img_in",
    "output_modulation": "norm_out.linear",
    "image_out": "proj_out",
}
BLOCK = {
    "image.modulation": ["img_mod.1"],
    "image.qkv": ["attn.to_q", "attn.to_k", "attn.to_v"],
    "image.q_norm": ["attn.norm_q"],
    "image.k_norm": ["attn.norm_k"],
    "image.out": ["attn.to_out.0"],
    "image.up": ["img_mlp.net.0.proj"],
    "image.down": ["img_mlp.net.2"],
    "text.modulation": ["txt_mod.1"],
    "text.qkv": ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
    "text.q_norm": ["attn.norm_added_q"],
    "text.k_norm": ["attn.norm_added_k"],
    "text.out": ["attn.to_add_out"],
    "text.up": ["txt_mlp.net.0.proj"],
    "text.down": ["txt_mlp.net.2"],
}
DECODER = {
    r"latents_in": "post_quant_conv",
    r"(conv_in|norm_out|conv_out)": r"decoder.\1",
    r"middle\.0": "decoder.mid_block.resnets.0",
    r"middle\.1": "decoder.mid_block.attentions.0",
    r"middle\.2": "decoder.mid_block.resnets.1",
    r"levels\.(\d+)\.resnets": r"decoder.up_blocks.\1.resnets",
    r"levels\.(\d+)\.upsample": r"decoder.up_blocks.\1.upsamplers.0.resample.1",
}


def denoiser_component(denoiser: Denoiser) -> Component:
    def stored_names(path: str) -> list[str]:
        layer, _, leaf = path.rpartition(".")
        if layer in DENOISER:
            return [f"{DENOISER[layer]}.{leaf}"]
        _, block, inner = layer.split(".", 2)
        return [f"transformer_blocks.{block}.{stored}.{leaf}" for stored in BLOCK[inner]]

    return Component("transformer", denoiser, stored_names)


def decoder_component(decoder: Decoder) -> Component:
    def stored_names(path: str) -> list[str]:
        return [
            re.sub(ours, stored, path, count=1) for ours, stored in DECODER.items() if re.match(ours, path)
        ]

    video_only = [
        f"decoder.up_blocks.{level}.upsamplers.0.time_conv." for level in range(len(decoder.levels))
    ]
    return Component("vae", decoder, stored_names, unused=("encoder.", "quant_conv.", *video_only))


def encoder_component(encoder: PromptEncoder, layers: int) -> Component:
    def stored_names(path: str) -> list[str]:
        return [re.sub(r"(?<=layers\.)\d+", lambda own: str(encoder.own_layers[int(own[0])]), path)]

    def canonical(name: str) -> str:
        """The published files have the first spelling; a state dict from transformers has the second."""
        return name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")

    others = [f"model.layers.{layer}." for layer in range(layers) if layer not in encoder.own_layers]
    unused = ("lm_head.", "visual.", "model.embed_tokens.weight", "model.norm.weight", *others)
    return Component("text_encoder", encoder, stored_names, unused, canonical)
