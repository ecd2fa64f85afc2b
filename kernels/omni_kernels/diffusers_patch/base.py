"""What the replacements for diffusers' `forward` methods share.

Up to 1024², the host's time decides the speed, and calling a module or reading one of its attributes costs
as much as a kernel launch. So they read `_modules` and `_parameters` directly.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import nn

from omni_kernels._hooks import has_hooks


@dataclass
class MetadataCache:
    """Every block of a forward pass is given the same objects, so the first block's metadata serves all."""

    args: tuple[Any, ...] | None = None
    metadata: Any = None
    readers: set["FusedForward"] = field(default_factory=set)  # in this forward pass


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
        # A block's second read starts a new pass, whose tensors may be the old ones filled anew.
        if cache.args is None or self in cache.readers or not all(map(_is_same, args, cache.args)):
            cache.metadata = build_metadata(*args)
            cache.args = args
            cache.readers.clear()
        cache.readers.add(self)
        return cache.metadata


def is_patched(module: nn.Module) -> bool:
    """Whether the module's `forward` is a replacement, with no wrapper around it."""
    return isinstance(getattr(module.forward, "__self__", None), FusedForward)


def check_norms(norms: Sequence[nn.Module], stock_class: str) -> None:
    """Another library's norm of the same kind, such as `FusedRMSNorm`, passes."""
    for norm in norms:
        if not type(norm).__name__.endswith(stock_class):
            raise ValueError(f"the patch would bypass a {type(norm).__name__} in place of a {stock_class}")


def check_nothing_is_bypassed(attn: Any, stock_processor: str, *uncalled: nn.Module) -> None:
    if type(attn.processor).__name__ != stock_processor or attn.processor._parallel_config is not None:
        raise ValueError("the patch would bypass this model's own attention processor or context parallelism")
    out_layers = attn._modules.get("to_out")  # FLUX's single-stream blocks have none.
    dropouts = () if out_layers is None else (out_layers._modules["1"],)
    if has_hooks(*uncalled, *dropouts):
        raise ValueError(
            "the patch would bypass a hook on a block's attention or norms: a cache, or offloading?"
        )
