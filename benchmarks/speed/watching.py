"""What the plugin costs a node while it watches 50 containers for their limits, their use and idleness."""

import time
from collections.abc import Iterator

from benchmarks.fleet import in_parallel, wait_until
from benchmarks.speed.figures import Figure
from benchmarks.speed.footprint import api_writes
from benchmarks.speed.stage import NAMESPACE, Stage, pod
from dra_driver.cluster.snapshot import read_shares
from dra_driver.kube import CLAIMS, PODS
from sandbox.settings import NODE_ADDRESS, PLUGIN_PORT

_CONTAINERS = 50
_SCRAPES, _SCRAPE_SECONDS = 4, 30


def measure(stage: Stage) -> Iterator[Figure]:
    def create(number: int) -> None:
        body = pod(stage.name("pod"), claims=True)
        body["spec"]["containers"][0]["command"] = [
            "gpu-alloc",
            "--idle" if number % 2 else "--hold",
            "100Mi",
        ]
        stage.kube.create(PODS.path(NAMESPACE), body)

    def reported_idle() -> int:
        claims = stage.kube.items(CLAIMS.path(NAMESPACE))
        return sum(bool(share.idleness) for claim in claims for share in read_shares(claim))

    in_parallel(create, range(_CONTAINERS))
    wait_until(lambda: reported_idle() == _CONTAINERS // 2, "half of the shares to be idle", timeout=600)
    written, before, began = api_writes(stage), stage.cpu_seconds("plugin"), time.monotonic()
    for _ in range(_SCRAPES):
        stage.sandbox.http_get(f"http://{NODE_ADDRESS}:{PLUGIN_PORT}/metrics")
        time.sleep(_SCRAPE_SECONDS)
    used, seconds = stage.cpu_seconds("plugin") - before, time.monotonic() - began
    how = f"half of them idle, scraped every {_SCRAPE_SECONDS} s, over {seconds:.0f} s"
    title = f"Plugin CPU, of one core, watching {_CONTAINERS} containers"
    yield Figure("watching_cpu", title, used / seconds * 100, "%", 1.5, how)
    peak = f"{stage.resident_mib('plugin', peak=True):.1f} MiB at its peak"
    yield Figure("watching_memory", "Its memory then", stage.resident_mib("plugin"), "MiB", 80, peak)
    writes = (api_writes(stage) - written) / seconds * 60
    yield Figure("watching_writes", "API writes a minute", writes, "", None, "one confirms the idle shares")
    names = [each["metadata"]["name"] for each in stage.kube.items(PODS.path(NAMESPACE))]
    in_parallel(lambda name: stage.kube.delete(PODS.path(NAMESPACE, name)), names)
    wait_until(lambda: not stage.kube.get(CLAIMS.path(NAMESPACE))["items"], "the claims to go")
