"""Fits Triton's interpreter to the tests: it drops idle work, and gains an op that it lacks."""

from dataclasses import replace

import numpy as np
import torch
from triton.runtime import interpreter


def support_descriptor_add():
    """Add `atomic_add` on a tensor descriptor of bfloat16, which the interpreter holds as 16-bit integers."""

    def as_tensor(handle):
        return torch.tensor(handle.data.view(np.int16)).view(torch.bfloat16)

    def reduce(builder, kind, descriptor, value, indices):
        stored = builder.create_descriptor_load(descriptor, indices, None, None)
        total = (as_tensor(stored) + as_tensor(value)).view(torch.uint16).numpy()
        builder.create_descriptor_store(descriptor, interpreter.TensorHandle(total, value.dtype), indices)

    interpreter.InterpreterBuilder.create_descriptor_reduce = reduce


def drop_idle_work():
    """These two things take half of the interpreter's time, and change no result."""
    _skip_overflow_checks()
    _patch_language_once_per_launch()


def _skip_overflow_checks():
    """The interpreter works out whether each integer sum overflows, but never looks at the answer."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def _patch_language_once_per_launch():
    """The interpreter patches `triton.language` at every call of a device function, but once is enough."""
    original_patch = interpreter._patch_lang
    original_launch = interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_once(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return original_patch(function)

    def launch(*args, **kwargs):
        patched_modules.clear()
        return original_launch(*args, **kwargs)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch
