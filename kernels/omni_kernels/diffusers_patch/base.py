"""What the replacements for diffusers' `forward` methods share.

Up to 1024², the host's time decides the speed, and calling a module or reading one of its attributes costs
as much as a kernel launch. So they read `_modules` and `_parameters` directly, and call a linear layer only
if a hook, a wrapper or an adapter has changed it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omni_kernels._hooks import has_hooks
from omni_kernels.qk_norm_rope import HeadNorm, qk_norm_rope


@dataclass
class MetadataCache:
    """Every block of a forward pass is given the same objects, so the first block's metadata serves all."""

    args: tuple[Any, ...] | None = None
    metadata: Any = None


def _is_same(new: object, old: object) -> bool:
    return new is old or (type(new) is int and new == old)


class FusedForward(ABC):
    """The replacement for one module's `forward`."""

    forward: Callable[..., Any]  # It takes the arguments of the module's own.
    build_metadata: ClassVar[Callable[..., Any]]  # It makes what the kernels need, once a forward pass.

    def __init__(self, module: Any, cache: MetadataCache) -> None:
        self.module = module
        self.cache = cache

    @abstractmethod
    def check(self) -> None:
        """Refuse a module with changes that this replacement would bypass."""

    def check_call(self, attention_kwargs: dict[str, Any] | None = None) -> None:
        self.check()
        if attention_kwargs or torch.is_grad_enabled():
            raise ValueError("a patched model takes no attention_kwargs but scale, and needs torch.no_grad()")

    def metadata(self, *args: Any) -> Any:
        """Return `build_metadata(*args)`."""
        build_metadata = type(self).build_metadata
        if torch.compiler.is_compiling():
            return build_metadata(*args)
        cache = self.cache
        if cache.args is None or not all(map(_is_same, args, cache.args)):
            cache.metadata = build_metadata(*args)
            cache.args = args
        return cache.metadata


def check_nothing_is_bypassed(attn: Any, stock_processor: str, *uncalled: nn.Module) -> None:
    if type(attn.processor).__name__ != stock_processor or attn.processor._parallel_config is not None:
        raise ValueError("the patch would bypass this model's own attention processor or context parallelism")
    if has_hooks(*uncalled):
        raise ValueError(
            "the patch would bypass a hook on a block's attention or norms: a cache, or offloading?"
        )


def plain_weight_and_bias(layer: Any) -> tuple[Tensor, Tensor] | None:
    """Return None if the linear layer has an adapter or a hook, or is quantised."""
    parameters = layer._parameters
    is_stock = type(layer) is nn.Linear and type(parameters.get("weight")) is nn.Parameter
    if not is_stock or has_hooks(layer):
        return None
    return parameters["weight"], parameters["bias"]


def linear(layer: Any, x: Tensor) -> Tensor:
    weight_and_bias = plain_weight_and_bias(layer)
    if weight_and_bias is None:
        return layer(x)
    return F.linear(x, *weight_and_bias)


def offsets(sequence_ends: Tensor, num_rows: int) -> Tensor:
    """Return `[0, *sequence_ends, num_rows]`. The added last sequence holds any rows that are left over."""
    starts = F.pad(sequence_ends, (1, 0))
    return F.pad(starts, (0, 1), value=num_rows).int()


class QkvModules(NamedTuple):
    """The names that diffusers gives to the children of an attention that serve one stream."""

    projections: tuple[str, str, str]
    q_norm: str
    k_norm: str


IMAGE_QKV = QkvModules(("to_q", "to_k", "to_v"), q_norm="norm_q", k_norm="norm_k")
TEXT_QKV = QkvModules(
    ("add_q_proj", "add_k_proj", "add_v_proj"), q_norm="norm_added_q", k_norm="norm_added_k"
)


def write_qkv(
    attn: Any,
    names: QkvModules,
    x: Tensor,
    cos_sin: Tensor,
    *,
    q_to: tuple[Tensor, Tensor],
    kv_to: tuple[Tensor, Tensor],
) -> None:
    """Project one stream's rows, and write them as `qk_norm_rope` does."""
    modules = attn._modules
    _, num_heads, head_dim = q_to[0].shape
    q, k, v = (linear(modules[name], x).view(-1, num_heads, head_dim) for name in names.projections)
    q_norm = modules[names.q_norm]
    k_norm = modules[names.k_norm]
    norm = HeadNorm("rms", q_norm.weight, k_norm.weight, q_norm.eps)
    qk_norm_rope(q, k, v, cos_sin, q_to=q_to, kv_to=kv_to, norm=norm)


def saturated(x: Tensor) -> Tensor:
    """As in diffusers, an overflow of float16 saturates and a NaN stays."""
    return x.nan_to_num(nan=torch.nan) if x.dtype == torch.float16 else x
