"""`omni-rt ui`: a tab in the browser for each thing that the model can do."""

from .process import serve

__all__ = ["serve"]
