"""What to tell a user who is short of memory."""


def advise(quantization: str | None, *remedies: str) -> str:
    """The `remedies` as the end of a sentence, and FP8 too unless it is already on."""
    if quantization is None:
        remedies = (*remedies, "use quantization='fp8'")
    return ", or ".join(remedies)
