"""`make test-ray`: the documented config on a local Ray cluster, with a replica killed under load."""

import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from servers import DRAW, EDIT, Server, form, free_port, opened, wait_until

CONFIG = re.search(
    r"```yaml\n(.*?)```", (Path(__file__).parents[2] / "docs/serving.md").read_text(), re.DOTALL
)[1]
QUICK = {"num_inference_steps": 6}


@pytest.fixture(scope="module")
def cluster():
    reachable = [name for name, link in psutil.net_if_stats().items() if link.isup]
    assert reachable == ["lo"], (
        "a replica listens on every address, so `make test-ray` leaves it only loopback"
    )
    with TemporaryDirectory(prefix="ray") as folder:  # short, for the sockets in it
        home, server = Path(folder), Server(free_port())
        (home / "replicas.yaml").write_text(CONFIG.replace("8000", str(server.port)))
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud it is on
        local = {
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_ADDRESS": "local",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        line = [Path(sys.executable).with_name("serve"), "run", "replicas.yaml"]
        with subprocess.Popen(line, cwd=home, env=os.environ | local) as process:
            server.process = psutil.Process(process.pid)
            try:
                wait_until(lambda: len(answering(server)) == 2, 300)
                yield server
            finally:
                children = server.process.children(recursive=True)
                process.send_signal(signal.SIGINT)
                for survivor in psutil.wait_procs([server.process, *children], 60)[1]:
                    survivor.kill()


def answering(server):
    """When each replica that answers was started."""
    with suppress(OSError, ValueError):
        return {server.metric("process_start_time_seconds") for _ in range(30)} - {0}
    return set()


def replicas(server):
    children = server.process.children(recursive=True)
    return [child for child in children if "ServeReplica" in " ".join(child.cmdline())]


def is_red_on_blue(coded):
    (red, _, _), (_, _, blue) = map(opened(coded).getpixel, [(128, 128), (20, 20)])
    return red > 180 and blue > 180


def test_the_routes_are_the_same(cluster):
    assert cluster.call("/health").json == {"status": "healthy"}
    assert [model.id for model in cluster.openai.models.list()] == ["demo"]
    assert (
        cluster.call(EDIT, *form(("prompt", "a ring"), ("image", b"junk"))).json["error"]["param"] == "image"
    )
    *previews, last = cluster.openai.images.generate(
        prompt="a red circle on a blue background", stream=True, partial_images=2
    )
    assert len(previews) == 2 and is_red_on_blue(last.b64_json)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_work(cluster, stream):
    def busy():
        return any(cluster.unfinished() for _ in range(20))

    connection = cluster.begin(
        DRAW, {"prompt": "a ring", "num_inference_steps": 1000, "n": 10, "stream": stream}
    )
    wait_until(busy)
    connection.close()
    wait_until(lambda: not busy(), 15)


def test_killing_a_replica_under_load_loses_no_request_of_a_client_that_retries(cluster):
    def draw(seed):
        reply = cluster.openai.with_options(max_retries=2).images.with_raw_response.generate(
            prompt="a red circle on a blue background", extra_body=QUICK | {"seed": seed}
        )
        picture = reply.parse().data[0]
        assert picture.seed == seed and is_red_on_blue(picture.b64_json)
        return reply.retries_taken

    first = answering(cluster)
    with ThreadPoolExecutor(8) as clients:
        sent = [clients.submit(draw, seed) for seed in range(60)]
        sent[10].result()
        replicas(cluster)[0].kill()
        killed = time.monotonic()
        wait_until(lambda: len(now := answering(cluster)) == 2 and now != first, 180)
        seconds = time.monotonic() - killed
        retried = sum(bool(future.result()) for future in sent)
    print(
        f"\nall 60 requests were answered, {retried} on a retry; a new replica answered after {seconds:.0f} s"
    )
    assert retried
