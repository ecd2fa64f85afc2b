"""Qwen-Image's diffusion transformer: an image stream and a text stream that meet only in attention."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..context import Context
from ..layers.embeddings import angles, timestep_features
from ..layers.joint_attention import JointAttention
from ..layers.linear import ColumnLinear, RowLinear, join_columns
from ..layers.norm import Residual, RMSNorm
from ..layers.packing import Packing, pack
from .config import DenoiserConfig

IMAGE, TEXT = 0, 1
TIME_FEATURES = 256
TEXT_BUCKET = 32
STEPS_MODULATED_AT_ONCE = 64


class Conditioning(NamedTuple):
    """What stays the same over a request's steps."""

    text: Tensor
    packing: Packing


class Modulation(NamedTuple):
    """All that one step needs to know about its noise level."""

    blocks: Tensor  # [layers, 2 streams, 6, width]: shift, scale and gate, for attention and for the MLP
    output: Tensor  # [2, width]: scale, then shift


class Stream(nn.Module):
    """One stream's half of a block."""

    def __init__(self, index: int, config: DenoiserConfig, context: Context) -> None:
        super().__init__()
        self.index = index
        width, group = config.width, context.groups.tensor
        self.modulation = ColumnLinear(width, 6 * width, group=group)
        self.qkv = ColumnLinear(width, width, width, width, group=group)
        self.q_norm = RMSNorm(config.attention_head_dim)
        self.k_norm = RMSNorm(config.attention_head_dim)
        self.out = RowLinear(width, width, group=group)
        self.up = ColumnLinear(width, 4 * width, group=group, gelu=True)
        self.down = RowLinear(4 * width, width, group=group)

    def before_attention(self, residual: Residual, modulation: Tensor, joint: JointAttention) -> Tensor:
        shift, scale = modulation[:2]
        x, normed = residual.norm(shift, scale)
        joint.write(self.index, self.qkv(normed), self.q_norm.weight, self.k_norm.weight)
        return x

    def after_attention(self, x: Tensor, modulation: Tensor, joint: JointAttention) -> Residual:
        attention_gate, shift, scale, mlp_gate = modulation[2:]
        x, normed = Residual(x, self.out(joint.read(self.index)), attention_gate).norm(shift, scale)
        return Residual(x, self.down(self.up(normed)), mlp_gate)


class Block(nn.Module):
    def __init__(self, config: DenoiserConfig, context: Context) -> None:
        super().__init__()
        self.config, self.context = config, context
        self.image = Stream(IMAGE, config, context)
        self.text = Stream(TEXT, config, context)

    def forward(
        self, image: Residual, text: Residual, modulation: Tensor, packing: Packing
    ) -> tuple[Residual, Residual]:
        config = self.config
        joint = JointAttention(packing, config.num_attention_heads, config.attention_head_dim, self.context)
        image_rows = self.image.before_attention(image, modulation[IMAGE], joint)
        text_rows = self.text.before_attention(text, modulation[TEXT], joint)
        joint.attend()
        return (
            self.image.after_attention(image_rows, modulation[IMAGE], joint),
            self.text.after_attention(text_rows, modulation[TEXT], joint),
        )


class Denoiser(nn.Module):
    def __init__(self, config: DenoiserConfig, context: Context) -> None:
        super().__init__()
        self.config, self.context = config, context
        width = config.width
        self.time_in = nn.Linear(TIME_FEATURES, width)
        self.time_out = nn.Linear(width, width)
        self.text_norm = RMSNorm(config.joint_attention_dim)
        self.text_in = nn.Linear(config.joint_attention_dim, width)
        self.image_in = nn.Linear(config.in_channels, width)
        self.blocks = nn.ModuleList(Block(config, context) for _ in range(config.num_layers))
        self.output_modulation = nn.Linear(width, 2 * width)
        self.image_out = nn.Linear(width, config.in_channels)

    def condition(self, prompts: Sequence[Tensor], rows: int, columns: int) -> Conditioning:
        """Prepare a branch for each encoded prompt, over a grid of `rows` by `columns` patches."""
        # Positions are (frame, row, column). The grid is centred; text runs on along the diagonal.
        grid = torch.cartesian_prod(torch.tensor([0]), _centred(rows), _centred(columns))
        diagonals = [max(rows, columns) // 2 + torch.arange(len(prompt)) for prompt in prompts]
        image_angles = [self._angles(grid)] * len(prompts)
        text_angles = [self._angles(diagonal[:, None].expand(-1, 3)) for diagonal in diagonals]
        packing = pack([image_angles, text_angles], [1, TEXT_BUCKET], self.context)
        text = packing.streams[TEXT].own(torch.cat(list(prompts)), self.context.groups.ulysses)
        return Conditioning(self.text_in(self.text_norm(text)), packing)

    def _angles(self, positions: Tensor) -> Tensor:
        return torch.cat(list(map(angles, positions.T, self.config.axes_dims_rope)), dim=-1)

    def modulations(self, sigmas: Sequence[float]) -> Iterator[Modulation]:
        """One for each noise level. Many are made at once, so steps never read this third of the weights."""
        layers = [stream.modulation for stream in self.modules() if isinstance(stream, Stream)]
        levels = torch.tensor(sigmas, dtype=torch.float32, device=self.context.device)
        for chunk in levels.split(STEPS_MODULATED_AT_ONCE):
            features = timestep_features(1000 * chunk, TIME_FEATURES).to(self.context.dtype)
            time = F.silu(self.time_out(F.silu(self.time_in(features))))
            blocks = join_columns(
                torch.stack([layer(time) for layer in layers], 1), self.context.groups.tensor
            )
            blocks = blocks.reshape(len(chunk), len(self.blocks), 2, 6, -1)
            yield from map(Modulation, blocks, self.output_modulation(time).unflatten(1, (2, -1)))

    def forward(self, latents: Tensor, conditioning: Conditioning, modulation: Modulation) -> Tensor:
        """From `[patches, channels]`, the velocity under each prompt: `[branches, patches, channels]`."""
        packing, ulysses = conditioning.packing, self.context.groups.ulysses
        patches = latents.to(self.context.dtype).repeat(packing.branches, 1)
        image = Residual(self.image_in(packing.streams[IMAGE].own(patches, ulysses)))
        text = Residual(conditioning.text)
        for block, block_modulation in zip(self.blocks, modulation.blocks, strict=True):
            image, text = block(image, text, block_modulation, packing)
        scale, shift = modulation.output
        _, normed = image.norm(shift, scale)
        velocity = ulysses.gather(self.image_out(normed)).flatten(0, 1)
        return velocity[: len(patches)].unflatten(0, (packing.branches, -1))


def _centred(count: int) -> Tensor:
    return torch.arange(count) - (count + 1) // 2
