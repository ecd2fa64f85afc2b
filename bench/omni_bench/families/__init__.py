"""What the benchmark must know of each model family: our parts, and the peer's, on the same inputs."""

from omni_models.model import Model
from omni_models.qwen_image.model import QwenImage

from .base import Family


def family_of(model: Model) -> Family:
    from .glm_image import GlmFamily
    from .qwen_image import QwenFamily

    return QwenFamily(model) if isinstance(model, QwenImage) else GlmFamily(model)
