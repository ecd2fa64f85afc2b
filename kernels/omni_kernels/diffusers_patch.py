"""Running the blocks of a stock diffusers Qwen-Image on these kernels. The weights stay where they are."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import Sequences, attention
from .linear_gelu import linear_gelu
from .modulated_norm import modulated_norm
from .qk_norm_rope import HeadNorm, qk_norm_rope

STOCK_BLOCK, STOCK_PROCESSOR = "QwenImageTransformerBlock", "QwenDoubleStreamAttnProcessor2_0"


class Rows(NamedTuple):
    """For each row of the text or of the image, over the whole batch."""

    places: Tensor  # as a query
    key_places: Tensor
    rotation: Tensor
    choices: Tensor  # its set of modulation


class Layout(NamedTuple):
    streams: list[Rows]  # text, then image
    queries: Sequences
    keys: Sequences


def _lay_out(
    batch: int, mask: Tensor | None, turns: tuple[Tensor, Tensor], is_source: Tensor | None
) -> Layout:
    """Masked text goes to a last sequence of keys, which has no queries. Nothing waits for the device."""
    device, lengths = turns[0].device, [len(turns[1]), len(turns[0])]
    length, rows = sum(lengths), batch * sum(lengths)
    places = torch.arange(rows, device=device).view(batch, length)
    seen = torch.ones_like(places) if mask is None else F.pad(mask.long(), (0, lengths[1]), value=1)
    running = seen.flatten().cumsum(0).view_as(places)
    key_places = torch.where(seen > 0, running - 1, running[-1, -1] + places - running)
    choices = places // length
    if is_source is not None:
        choices = choices + batch * F.pad(is_source, (lengths[0], 0))
    rotation = torch.cat([torch.view_as_real(each) for each in turns[::-1]]).expand(batch, -1, -1, -1)
    parts = zip(*(x.split(lengths, 1) for x in (places, key_places, rotation, choices)), strict=True)
    queries, keys = (
        F.pad(F.pad(ends[:, -1], (1, 0)), (0, 1), value=rows).int() for ends in (places + 1, running)
    )
    return Layout(
        [Rows(*(x.flatten(0, 1).contiguous() for x in part)) for part in parts],
        Sequences(queries, length, rows),
        Sequences(keys, max(length, batch * lengths[0]), rows),
    )


class LastLayout:
    """All the blocks of a pass are handed the same objects, so the first one's layout serves the rest."""

    def __init__(self) -> None:
        self._given: tuple[Any, ...] = (None,) * 4

    def __call__(self, *given: Any) -> Layout:
        if torch.compiler.is_compiling():
            return _lay_out(*given)
        if any(new is not old for new, old in zip(given, self._given, strict=True)):
            self._layout, self._given = _lay_out(*given), given
        return self._layout


def _is_wrapped(module: nn.Module) -> bool:
    """A wrapper that was removed leaves the module's own method behind."""
    return "forward" in vars(module) and getattr(module.forward, "__func__", None) is not type(module).forward


def _must_be_called(*modules: nn.Module) -> bool:
    return any(_is_wrapped(each) or each._forward_hooks or each._forward_pre_hooks for each in modules)


def _mlp(mlp: Any, x: Tensor) -> Tensor:
    activation, dropout, down = mlp.net
    up = activation.proj
    adapted = type(up) is not nn.Linear or type(up.weight) is not nn.Parameter  # or quantised
    if adapted or _must_be_called(mlp, activation, up, dropout):
        return mlp(x)
    return down(linear_gelu(x, up.weight, up.bias))


class FusedForward:
    """Stands in for one block's `forward`."""

    def __init__(self, block: Any, layout_of: LastLayout) -> None:
        self.block, self.layout_of = block, layout_of

    def __call__(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_mask: Tensor | None,
        temb: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor],
        joint_attention_kwargs: dict[str, Any] | None = None,
        modulate_index: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        block, attn, (batch, _, width) = self.block, self.block.attn, hidden_states.shape
        _refuse_what_it_would_bypass(block)
        if joint_attention_kwargs or torch.is_grad_enabled():
            raise ValueError("a patched model takes no attention_kwargs but scale, and needs torch.no_grad()")
        layout = self.layout_of(batch, encoder_hidden_states_mask, image_rotary_emb, modulate_index)
        inputs, eps = (encoder_hidden_states, hidden_states), block.img_norm1.eps
        temb = temb.unflatten(0, (1 + block.zero_cond_t, -1)).expand(-1, batch, -1).flatten(0, 1)
        modulations = [block.txt_mod(temb[:batch]).chunk(6, 1), block.img_mod(temb).chunk(6, 1)]
        q = hidden_states.new_empty(layout.queries.rows, attn.heads, width // attn.heads)
        kv = q.new_empty(len(q), 2, *q.shape[1:])

        projections = [
            (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj, attn.norm_added_q, attn.norm_added_k),
            (attn.to_q, attn.to_k, attn.to_v, attn.norm_q, attn.norm_k),
        ]
        for x, rows, (shift, scale, *_), (*linears, q_norm, k_norm) in zip(
            inputs, layout.streams, modulations, projections, strict=True
        ):
            _, normed = modulated_norm(x.flatten(0, 1), shift, scale, choices=rows.choices, eps=eps)
            own_q, own_k, own_v = (linear(normed).unflatten(1, q.shape[1:]) for linear in linears)
            norm = HeadNorm("rms", q_norm.weight, k_norm.weight, q_norm.eps)
            qk_norm_rope(
                own_q,
                own_k,
                own_v,
                rows.rotation,
                q_to=(q, rows.places),
                kv_to=(kv, rows.key_places),
                norm=norm,
            )
        joint = attention(q, kv[:, 0], kv[:, 1], layout.queries, layout.keys).view(batch, -1, width)

        results, attended = [], joint.split([x.shape[1] for x in inputs], 1)
        layers = [(attn.to_add_out, block.txt_mlp), (attn.to_out[0], block.img_mlp)]
        for x, own, rows, (*_, gate, shift, scale, mlp_gate), (out, mlp) in zip(
            inputs, attended, layout.streams, modulations, layers, strict=True
        ):
            update = out(own.flatten(0, 1))
            summed, normed = modulated_norm(
                x.flatten(0, 1), shift, scale, update, gate, rows.choices, eps=eps
            )
            by_row = mlp_gate if len(mlp_gate) == 1 else mlp_gate[rows.choices]
            x = summed.addcmul(by_row, _mlp(mlp, normed)).view(x.shape)
            results.append(x.nan_to_num(torch.nan) if x.dtype == torch.float16 else x)  # overflows saturate
        return results[0], results[1]


def _refuse_what_it_would_bypass(block: Any) -> None:
    processor = block.attn.processor
    if type(processor).__name__ != STOCK_PROCESSOR or processor._parallel_config is not None:
        raise ValueError("the patch would bypass this model's own attention processor or context parallelism")
    attn = block.attn
    head_norms = attn.norm_q, attn.norm_k, attn.norm_added_q, attn.norm_added_k
    if _must_be_called(attn, *head_norms, block.img_norm1, block.img_norm2, block.txt_norm1, block.txt_norm2):
        raise ValueError(
            "the patch would bypass a hook on a block's attention or norms: a cache, or offloading?"
        )


def _blocks(pipeline: Any) -> list[Any]:
    blocks = list(getattr(getattr(pipeline, "transformer", pipeline), "transformer_blocks", []))
    if not blocks or any(type(block).__name__ != STOCK_BLOCK for block in blocks):
        raise ValueError(f"expected a Qwen-Image pipeline or its transformer, not {type(pipeline).__name__}")
    if any(_is_wrapped(block) and not isinstance(block.forward, FusedForward) for block in blocks):
        raise ValueError(
            "the blocks have been wrapped by offloading or a cache: patch before that, unpatch after"
        )
    return blocks


def patch_diffusers(pipeline: Any) -> None:
    """Speed up a diffusers Qwen-Image pipeline or transformer in place, for inference. Editors work too."""
    blocks, layout_of = _blocks(pipeline), LastLayout()
    for block in blocks:
        _refuse_what_it_would_bypass(block)
    for block in blocks:
        block.forward = FusedForward(block, layout_of)


def unpatch_diffusers(pipeline: Any) -> None:
    """Undo `patch_diffusers`."""
    for block in _blocks(pipeline):
        vars(block).pop("forward", None)
