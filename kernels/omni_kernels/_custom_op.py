"""Registration with torch.library, so that torch.compile and torch.export see each op as one node."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor

from ._launch import Function
from ._leading_dims import FlattenRows, unflatten_outputs

# Ops are defined on a `Library`, as in vLLM. `torch.library.custom_op` wraps each call in layers of Python
# that cost the host more than the kernel's launch.
_LIBRARY = torch.library.Library("omni_kernels", "FRAGMENT")


def fake_no_output(*args: object, **kwargs: object) -> None:
    return None


def fake_like_input(x: Tensor, *args: object, **kwargs: object) -> Tensor:
    return x.new_empty(x.shape)


def fake_residual_and_output(x: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


def custom_op(
    fake_impl: Callable[..., object] = fake_no_output,
    *,
    mutates_args: Sequence[str] = (),
    forced_kwargs: Mapping[str, object] | None = None,
    flatten_rows: FlattenRows | None = None,
) -> Callable[[Function], Function]:
    """Register a function as `torch.ops.omni_kernels.<its name>`, without any leading underscore.

    Only compiled code calls the registered op. Eager calls skip the dispatcher and its overhead.

    `fake_impl` returns empty outputs of the right shapes, for tracing. `forced_kwargs` override the
    caller's in the registered op, to turn off an option that would overwrite an input.
    With `flatten_rows`, the first argument `x` may have any leading dimensions; the function sees only 2D.
    """

    def register(function: Function) -> Function:
        def op_impl(*args: object, **kwargs: object) -> object:
            kwargs.update(forced_kwargs or {})
            return _as_new_tensors(function(*args, **kwargs), args)

        name = function.__name__.lstrip("_")
        schema = torch.library.infer_schema(function, mutates_args=mutates_args, op_name=name)
        _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(name, op_impl, "CompositeExplicitAutograd")
        op = getattr(torch.ops.omni_kernels, name).default
        torch.library.register_fake(op, fake_impl, lib=_LIBRARY)
        parameter_names = tuple(inspect.signature(function).parameters)

        @wraps(function)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled() and _any_requires_grad(*args, *kwargs.values()):
                raise ValueError(f"omni_kernels::{name} has no gradient; call it under torch.no_grad()")
            if flatten_rows is not None:
                x = args[0] if args else kwargs["x"]
                if x.ndim != 2:
                    arguments = flatten_rows(_by_name(parameter_names, args, kwargs))
                    return unflatten_outputs(dispatch(**arguments), x.shape[:-1])
            if torch.compiler.is_compiling():
                return op(*args, **kwargs)
            return function(*args, **kwargs)

        return cast(Function, dispatch)

    return register


def _as_new_tensors(outputs: Any, args: Sequence[object]) -> Any:
    """A registered op must not return one of its inputs, and its `fake_impl` promises dense strides."""
    if outputs is None:
        return None
    if not isinstance(outputs, Tensor):
        return type(outputs)(_as_new_tensors(output, args) for output in outputs)
    if id(outputs) in map(id, args):
        return outputs.clone(memory_format=torch.contiguous_format)
    return outputs.contiguous()


def _by_name(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    if len(args) > len(names):
        raise TypeError(f"expected at most {len(names)} arguments, got {len(args)}")
    return dict(**{names[index]: value for index, value in enumerate(args)}, **kwargs)


def _any_requires_grad(*values: object) -> bool:
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)
