"""Registering ops with torch.library, so that torch.compile and torch.export see each as one node."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ._launch import Function


def like_first(x: Tensor, *_: object, **__: object) -> Tensor:
    return x.new_empty(x.shape)


def twice_like_first(x: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
    return like_first(x), like_first(x)


def custom_op(
    fake: Callable[..., object] = lambda *_: None, mutates: Sequence[str] = (), **fixed: object
) -> Callable[[Function], Function]:
    """Register a function as `torch.ops.omni_kernels.<its name>`. `fake` makes empty results.

    Eager calls skip the dispatcher, and so cost what they would without it. The registered op must not
    return or overwrite an input, so it copies such a result, and overrides the `fixed` options.
    """

    def register(function: Function) -> Function:
        def registered(*arguments: object, **options: object) -> object:
            def own(result: Tensor) -> Tensor:
                is_input = any(result is argument for argument in arguments)
                return (
                    result.clone(memory_format=torch.contiguous_format) if is_input else result.contiguous()
                )

            return tree_map_only(Tensor, own, function(*arguments, **options | fixed))

        name = f"omni_kernels::{function.__name__.lstrip('_')}"
        schema = torch.library.infer_schema(function, mutates_args=mutates)
        op = torch.library.custom_op(name, registered, mutates_args=mutates, schema=schema)
        op.register_fake(fake)

        @wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            if torch.is_grad_enabled() and any(
                isinstance(x, Tensor) and x.requires_grad for x in (*arguments, *options.values())
            ):
                raise ValueError(f"{name} has no gradient; call it under torch.no_grad()")
            return (op if torch.compiler.is_compiling() else function)(*arguments, **options)

        return cast(Function, call)

    return register
