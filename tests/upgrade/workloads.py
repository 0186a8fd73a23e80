"""The pods that run through an upgrade, and those that start during it."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from dra_driver.names import DRIVER
from tests.cluster.harness import claim_template, pod
from tests.cluster.node import SM_SHARING, TIME_SLICING, on_gpus, totals

# Each node's GPUs, by index. Annotated pods cannot be pinned, so the policy keeps each GPU to one mode.
SLICED, SLICED_TOO, SHARED, WHOLE, TIERED, SLOTTED, SICK = range(7)
GPUS = "h100=7"


def policy(slots):
    rules = [
        {"match": {"index": [SLICED, SLICED_TOO]}, "modes": ["time-slicing"]},
        {"match": {"index": SHARED}, "modes": ["sm-sharing"]},
        {"match": {"index": WHOLE}, "modes": ["whole"]},
        {"match": {"index": TIERED}, "tier": "batch", "timeSlice": "long", "modes": ["time-slicing"]},
        {"match": {"index": SLOTTED}, "modes": ["sm-sharing"], **({"replicas": slots} if slots else {})},
    ]
    return {"apiVersion": f"{DRIVER}/v1alpha1", "kind": "SharingPolicy", "rules": rules}


@dataclass(frozen=True)
class Kind:
    """Sizes are MiB on each GPU. With no GPUs named, it asks by annotation."""

    name: str
    gpus: tuple[int, ...]
    request: int | None = 4096
    limit: int = 4096
    device_class: str = TIME_SLICING

    @property
    def shares(self):
        return max(len(self.gpus), 1)

    def template(self):
        amounts = [f"{self.request}Mi"] * len(self.gpus) if self.request else []
        config = {"memoryLimit": f"{self.limit}Mi"} if self.request else {}
        return claim_template(
            self.name, *amounts, device_class=self.device_class, selector=on_gpus(*self.gpus), **config
        )

    def pod(self, name, node, **spec):
        """Each container first tries to pass its limit. It ends with the process that holds its memory."""
        probe = f"gpu-alloc {self.limit + 1}Mi && echo escaped"
        script = f"trap exit TERM; {probe}; gpu-alloc --hold 1Gi & wait $!"
        return pod(
            name,
            script,
            templates=[self.name] if self.gpus else [],
            annotations=None if self.gpus else {"gpu-memory": str(self.request)},
            labels={"kind": self.name},
            nodeSelector={"kubernetes.io/hostname": node},
            **spec,
        )

    def check_view(self, cluster, name):
        log = cluster.wait_for_log(name, "holding")
        assert "escaped" not in log, f"{name} allocated past its limit"
        seen = list(totals(log).values())
        assert seen == [self.limit] * self.shares, f"{name} sees {seen} MiB\n\n{cluster.describe()}"


KINDS = {
    kind.name: kind
    for kind in (
        Kind("sliced", (SLICED,)),
        Kind("shared", (SHARED,), device_class=SM_SHARING),
        Kind("annotated", ()),
        Kind("burst", (SLICED,), limit=8192),
        Kind("pair", (SLICED, SLICED_TOO)),
        Kind("tiered", (TIERED,), device_class=f"{TIME_SLICING}-batch"),
        Kind("slot", (SLOTTED,), request=None, limit=20000, device_class=SM_SHARING),
    )
}
_PASSING = ("sliced", "shared", "annotated")


def start(cluster, prefix, kinds, nodes):
    """Returns each new pod's Kind by its name, once all hold their memory."""
    started = {}
    for kind, node in itertools.product(kinds, nodes):
        started[name := f"{prefix}-{kind}-{node}"] = KINDS[kind]
        cluster.apply(KINDS[kind].pod(name, node))
    for name, kind in started.items():
        kind.check_view(cluster, name)
    return started


@contextlib.contextmanager
def pods_keep_starting(cluster, prefix, nodes):
    """One after another on each node. Gives the list of those that have seen their limit."""
    stop, started = threading.Event(), []

    def run(node):
        for number, kind in enumerate(itertools.cycle(_PASSING)):
            is_last = stop.is_set()
            (name,) = start(cluster, f"{prefix}-{number}", [kind], [node])
            started.append(name)
            cluster.delete("Pod", name, wait=False)
            if is_last:
                return

    with ThreadPoolExecutor(len(nodes)) as pool:
        running = [pool.submit(run, node) for node in nodes]
        try:
            yield started
        finally:
            stop.set()
        for each in running:
            each.result()
    cluster.delete("Pod", *started)
