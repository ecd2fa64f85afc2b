"""Guidance parallelism: each rank runs its share of the branches, and one exchange joins the results."""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

from omni_platforms.collectives import Group

T = TypeVar("T")


def own_branches(branches: Sequence[T], group: Group) -> Sequence[T]:
    """This rank's branches. When they do not divide among the ranks, every rank runs them all."""
    each, left_over = divmod(len(branches), group.size)
    return branches if left_over else branches[group.rank * each : (group.rank + 1) * each]


def join_branches(own: Tensor, branches: int, group: Group) -> Tensor:
    return own if len(own) == branches else group.gather(own).flatten(0, 1)
