"""Triton's interpreter, less two things that take half of its time and change no result."""

from dataclasses import replace

from triton.runtime import interpreter


def drop_idle_work():
    # It works out whether each integer sum overflows, but never looks at the answer.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It patches `triton.language` anew at every call of a device function. Once a launch is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_unpatched(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_unpatched
