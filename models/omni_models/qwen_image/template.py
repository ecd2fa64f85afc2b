"""The chat template around every prompt, and a small tokenizer that splits it as the real one does."""

import json
from collections.abc import Iterable

from tokenizers import pre_tokenizers, trainers
from transformers import Qwen2Tokenizer

# The model was trained with exactly this text, so it is part of the checkpoint format.
OPENING = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, "
    "spatial relationships of the objects and background:<|im_end|>\n<|im_start|>user\n"
)
CLOSING = "<|im_end|>\n<|im_start|>assistant\n"
OPENING_TOKENS = 34  # the encoder reads these, the denoiser does not
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def byte_tokenizer(words: Iterable[str] = ()) -> Qwen2Tokenizer:
    """Spell text in bytes, but give one token each to `words` and to the template's words."""
    template = OPENING + CLOSING
    for token in SPECIAL_TOKENS:
        template = template.replace(token, "")
    learner = Qwen2Tokenizer().backend_tokenizer
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    learner.train_from_iterator([template, *words], trainer)
    learned = json.loads(learner.to_str())["model"]
    return Qwen2Tokenizer(
        vocab={token: index for index, token in enumerate([*learned["vocab"], *SPECIAL_TOKENS])},
        merges=[tuple(pair) for pair in learned["merges"]],
        extra_special_tokens=SPECIAL_TOKENS[1:],
    )
