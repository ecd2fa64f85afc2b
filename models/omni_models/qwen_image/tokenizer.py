"""From a prompt to the token ids that the encoder reads."""

import warnings

from transformers import Qwen2Tokenizer

from ..checkpoint.source import Checkpoint
from ..errors import CheckpointError, RequestError
from .template import CLOSING, OPENING, OPENING_TOKENS, byte_tokenizer

MOST_TOKENS = 512  # that the denoiser sees, the template's closing tokens among them


def _load(checkpoint: Checkpoint) -> Qwen2Tokenizer:
    if checkpoint.folder is None:
        return byte_tokenizer()
    # Without its files transformers would quietly build an empty vocabulary.
    two_files = checkpoint.has("tokenizer/vocab.json") and checkpoint.has("tokenizer/merges.txt")
    if not (two_files or checkpoint.has("tokenizer/tokenizer.json")):
        raise CheckpointError(f"{checkpoint.name} has no tokenizer/vocab.json and tokenizer/merges.txt")
    try:
        return Qwen2Tokenizer.from_pretrained(checkpoint.folder / "tokenizer")
    except Exception as error:  # tokenizers raises a bare Exception for a damaged file
        raise CheckpointError(f"{checkpoint.name}: cannot read its tokenizer: {error}") from None


class PromptTokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = _load(checkpoint)
        if (count := len(self._tokenizer.encode(OPENING))) != OPENING_TOKENS:
            warnings.warn(
                f"{checkpoint.name}: its tokenizer makes {count} tokens of the template's opening, and "
                f"Qwen-Image's makes {OPENING_TOKENS}; the first {OPENING_TOKENS} are dropped all the same",
                stacklevel=2,
            )

    def __call__(self, text: str, option: str = "prompt") -> list[int]:
        ids = self._tokenizer.encode(OPENING + text + CLOSING)
        if len(ids) - OPENING_TOKENS > MOST_TOKENS:
            closing = len(self._tokenizer.encode(CLOSING))
            length = len(ids) - OPENING_TOKENS - closing
            raise RequestError(f"{option} is {length} tokens long; the limit is {MOST_TOKENS - closing}")
        return ids
