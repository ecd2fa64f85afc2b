"""Timing under sustained load: a GPU runs faster in a burst than its power limit lets it go on."""

import gc
import time
from collections.abc import Callable, Sequence

from omni_platforms import Platform


def free(platform: Platform) -> None:
    """Two real-size denoisers do not fit on one card."""
    gc.collect()
    platform.release_memory()


def seconds_per_call(work: Callable[[], object], platform: Platform, duration: float) -> float:
    """Warm up, then run for about `duration` and time the second half."""

    def timed(calls: int) -> float:
        platform.synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            work()
        platform.synchronize()
        return (time.perf_counter() - started) / calls

    work()
    calls = max(1, round(duration / 2 / timed(2)))
    timed(calls)
    return timed(calls)


def seconds_per_kernel(calls: Sequence[Callable[[], object]], platform: Platform, duration: float) -> float:
    """Replays the calls from a graph where it can, as the model does, so the host's time does not count.

    Give each call its own tensors, so that none finds them in the cache.
    """

    def run_all() -> list[object]:
        return [call() for call in calls]

    platform.release_memory()  # earlier graphs' pools, which a recording cannot reclaim
    work: Callable[[], object] = run_all
    if (record := platform.recorder()) is not None:
        run_all()
        work, _outputs = record(run_all)
    return seconds_per_call(work, platform, duration) / len(calls)
