"""Several ranks on this machine, each a worker process that the engine starts and steps.

The caller's process is not a rank. It holds no device and no process group, so it cannot hang in a
collective, and stopping is just ending the workers.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection, Pipe, wait
from typing import cast

from PIL.Image import Image

from omni_models.errors import CheckpointError, EngineError, RequestError, SharedError
from omni_models.request import Request
from omni_platforms import platform_of
from omni_platforms.collectives import HOST_LOOPBACK

from ..plan import Plan
from ..results import Progress, Result
from . import Broken, Runner
from .wire import Message, receive, send

ERRORS = {kind.__name__: kind for kind in (RequestError, CheckpointError, EngineError, SharedError, Broken)}


class WorkerRunner(Runner):
    def __init__(self, plan: Plan) -> None:
        plan.check_weights()  # one download for all, and a bad checkpoint starts no process
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._ending, self._jobs = threading.Event(), count()
        self._rendezvous = tempfile.mkdtemp(prefix="omni_rt-")
        try:
            for rank in range(plan.layout.ranks):
                self._spawn(rank, plan)
            checkpoint = plan.model.checkpoint
            ready = self._ask(
                "load",
                model=str(checkpoint.folder or checkpoint.name),
                dummy=checkpoint.folder is None,
                layout=plan.layout,
                devices=list(map(str, plan.devices)),
                dtype=str(plan.dtype).removeprefix("torch."),
                options=plan.options,
            )
        except BaseException:
            self.close()
            raise
        self.attention_backend, self.placement = ready[0]["attention_backend"], ready[0]["placement"]
        self.spare_memory = ready[0]["spare_memory"]

    def _spawn(self, rank: int, plan: Plan) -> None:
        ours, theirs = Pipe()
        self._connections.append(ours)
        own = platform_of(plan.devices[rank]).rank_environment(rank, plan.devices)
        path = os.pathsep.join(entry for entry in sys.path if isinstance(entry, str))
        environment = {**os.environ, **HOST_LOOPBACK, **own, "PYTHONPATH": path}
        arguments = map(str, (rank, theirs.fileno(), os.getpid(), self._rendezvous))
        with theirs:
            # A fresh interpreter never re-runs the caller's script; a session of its own never sees Ctrl-C.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "omni_rt.runners.worker", *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._processes.append(process)

    def _ask(self, kind: str, ranks: int | None = None, **content: object) -> list[Message]:
        """Give a command to the first `ranks` workers (default: all) and collect their replies."""
        asked, replies = self._connections[:ranks], {}
        for connection in asked:
            with suppress(OSError):  # a dead worker shows below, as the end of its pipe
                send(connection, kind, **content)
        while waiting := [connection for connection in asked if connection not in replies]:
            connection = cast(Connection, wait(waiting)[0])
            try:
                reply = replies[connection] = receive(connection)
            except (EOFError, OSError):
                raise Broken(self._obituary(asked.index(connection))) from None
            # After any other error the remaining ranks may be waiting for this one, and never reply.
            if reply["kind"] == "error" and reply["error"] != SharedError.__name__:
                raise ERRORS[reply["error"]](self._first_death() or reply["message"])
        for reply in replies.values():
            if reply["kind"] == "error":
                raise SharedError(reply["message"])
        return [replies[connection] for connection in asked]

    def _obituary(self, rank: int) -> str:
        self._processes[rank].kill()  # changes nothing if it is already on its way out
        code = self._processes[rank].wait()
        return f"rank {rank} died " + (f"from signal {-code}" if code < 0 else f"with exit code {code}")

    def _first_death(self) -> str | None:
        """A dead rank is the cause of its peers' errors."""
        dead = (rank for rank, process in enumerate(self._processes) if process.poll() is not None)
        return next(map(self._obituary, dead), None)

    def run(self, request: Request) -> Generator[Progress, None, Result]:
        replies = self._ask("start", job=(job := next(self._jobs)), request=vars(request))
        while (first := replies[0])["kind"] == "progress":
            try:
                yield Progress(**first["progress"], _preview=self._preview if first["previewable"] else None)
            except GeneratorExit:
                self._ask("drop", job=job)
                raise
            replies = self._ask("step", job=job)
        peak = max(reply["result"]["peak_memory_mb"] for reply in replies)
        return Result(**first["result"] | {"request": request.options(), "peak_memory_mb": peak})

    def _preview(self) -> Image:
        return self._ask("preview", ranks=1)[0]["picture"]

    def on_silence(self, give_up: Callable[[str], None], is_busy: Callable[[], bool]) -> None:
        def watch() -> None:
            while not self._ending.wait(0.5):
                if not is_busy() and (death := self._first_death()) and not self._ending.is_set():
                    give_up(death)

        threading.Thread(target=watch, name="omni_rt workers", daemon=True).start()

    def interrupt(self) -> None:
        self._ending.set()
        for process in self._processes:
            process.kill()  # workers hold nothing worth saving, and a collective hears nothing else

    def close(self) -> None:
        self.interrupt()
        for process in self._processes:
            process.wait()
        for connection in self._connections:
            connection.close()
        shutil.rmtree(self._rendezvous, ignore_errors=True)
