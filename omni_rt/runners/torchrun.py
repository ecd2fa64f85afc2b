"""One rank of a program that torchrun starts once for each device, perhaps on several machines.

Every copy of the program submits the same requests in the same order, and every copy gets the results.
"""

import json
import os
import threading
import time
import zlib
from collections.abc import Callable, Generator
from dataclasses import asdict, replace
from datetime import timedelta

import torch
import torch.distributed as dist

from omni_models.errors import RequestError
from omni_models.model import Request
from omni_platforms import platform_of
from omni_platforms.collectives import HOST_BACKEND, HOST_LOOPBACK, DistributedGroup

from ..plan import Plan, launched_ranks
from ..results import Progress, Result
from . import Broken
from .local import LocalRunner

BEAT_SECONDS = 0.5
SILENCE_SECONDS = 7.0


class Heartbeat:
    """Each rank counts up in torchrun's store. A device collective never notices that a peer is gone."""

    def __init__(self, name: str, rank: int, ranks: int) -> None:
        self._keys, self._rank = [f"omni_rt/{name}/{peer}" for peer in range(ranks)], rank
        self._address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._stop = threading.Event()

    def start(self, give_up: Callable[[str], None]) -> None:
        store = dist.TCPStore(*self._address, timeout=timedelta(seconds=SILENCE_SECONDS))
        self._thread = threading.Thread(target=self._beat, args=(store, give_up), daemon=True)
        self._thread.start()

    def _beat(self, store: dist.Store, give_up: Callable[[str], None]) -> None:
        heard: dict[int, tuple[int, float]] = {}
        while not self._stop.wait(BEAT_SECONDS):
            for peer, key in enumerate(self._keys):
                try:
                    count = store.add(key, int(peer == self._rank))
                except RuntimeError:
                    return give_up("torchrun's store no longer answers")
                if peer not in heard or count != heard[peer][0]:
                    heard[peer] = count, time.monotonic()
                elif time.monotonic() - heard[peer][1] > SILENCE_SECONDS:
                    return give_up(f"rank {peer} has been silent for {SILENCE_SECONDS:.0f} s")
        return None

    def stop(self) -> None:
        self._stop.set()
        self._thread.join(SILENCE_SECONDS)


def _join_job(plan: Plan, local_rank: int) -> None:
    if len(plan.devices) == launched_ranks():  # one machine: nothing needs to listen beyond it
        platform = platform_of(plan.devices[local_rank])
        for name, value in {**HOST_LOOPBACK, **platform.rank_environment(local_rank, plan.devices)}.items():
            os.environ.setdefault(name, value)
    if not dist.is_initialized():
        # Kept for later engines: torchrun's store cannot serve a second start.
        dist.init_process_group(HOST_BACKEND)


class TorchrunRunner(LocalRunner):
    def __init__(self, plan: Plan) -> None:
        local_rank = int(os.environ["LOCAL_RANK"])
        _join_job(plan, local_rank)
        self._hosts = DistributedGroup([list(range(plan.layout.ranks))], HOST_BACKEND)
        super().__init__(plan, plan.devices[local_rank])
        name = self._share(time.time_ns())[0][0]  # also waits until every rank has loaded
        self._heartbeat = Heartbeat(str(name), self._hosts.rank, self._hosts.size)

    def _share(self, *numbers: int) -> list[list[int]]:
        try:
            return self._hosts.gather(torch.tensor(numbers)).tolist()
        except RuntimeError as error:
            raise Broken(f"another rank is gone ({error})") from None

    def run(self, request: Request) -> Generator[Progress, None, Result]:
        unseeded = json.dumps(asdict(replace(request, seed=0)), sort_keys=True).encode()
        digests, seeds = zip(*self._share(zlib.crc32(unseeded), request.seed), strict=True)
        if len(set(digests)) > 1:
            raise RequestError("under torchrun every rank must submit the same requests in the same order")
        return (yield from super().run(replace(request, seed=seeds[0])))

    def any_rank(self, flag: bool) -> bool:
        return any(shared for (shared,) in self._share(int(flag)))

    def on_silence(self, give_up: Callable[[str], None]) -> None:
        self._heartbeat.start(give_up)

    def close(self) -> None:
        self._heartbeat.stop()
        super().close()
        self._hosts.close()
