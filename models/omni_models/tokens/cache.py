"""Keys and values of past tokens."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..context import Context
from ..layers.joint_attention import Heads
from ..layers.packing import round_up

SLOT_BUCKET = 2048  # growing moves the cache, and its graphs must then be recorded again


class Cache:
    """`slots` is `[layers, slots, 2, key heads, dim]`. A sequence lies in one range of slots."""

    def __init__(self, layers: int, heads: Heads, context: Context) -> None:
        self.slots = heads.new_cache(layers, 0, context=context)

    def reserve(self, count: int) -> None:
        old = self.slots
        if count > old.shape[1]:
            self.slots = old.new_empty(len(old), round_up(count, SLOT_BUCKET), *old.shape[2:])
            self.slots[:, : old.shape[1]] = old


class CacheLender:
    """Lends the same cache again when it can: recorded graphs know it by its address."""

    def __init__(self, layers: int, heads: Heads, context: Context) -> None:
        self._design = layers, heads, context
        self._spare: Cache | None = None

    @contextmanager
    def lend(self) -> Iterator[Cache]:
        cache, self._spare = self._spare or Cache(*self._design), None
        try:
            yield cache
        finally:
            self._spare = cache
