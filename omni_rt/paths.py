"""Paths as users type them."""

import os
from pathlib import Path


def user_path(typed: object) -> Path:
    """The shell leaves `~` alone inside quotes and after `=`."""
    return Path(os.path.expanduser(str(typed)))  # noqa: PTH111 (Path's can raise)
