"""What to tell a user who is short of memory."""

from omni_models.errors import EngineError


def advise(smaller_quantization: str | None, *remedies: str) -> str:
    """Join the `remedies` into the end of a sentence, with the smaller format if there is one."""
    if smaller_quantization is not None:
        remedies = (*remedies, f"use quantization={smaller_quantization!r}")
    return ", or ".join(remedies)


def require_memory(model_name: str, weight_bytes: int, free_bytes: int, where: object, advice: str) -> None:
    if weight_bytes > free_bytes:
        raise EngineError(
            f"{model_name} needs {weight_bytes / 2**30:.4g} GiB on {where} for its weights, and at "
            f"most {max(free_bytes, 0) / 2**30:.4g} GiB is free or within memory_limit_gib; {advice}"
        )
