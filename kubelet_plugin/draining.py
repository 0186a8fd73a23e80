"""The chart's preStop hook, which empties a node of our workloads before the NVIDIA driver is unloaded.

The GPU Operator evicts only pods with NVIDIA's resources. It then stops our DaemonSets through a node label,
and waits for their pods to go. Workloads cannot end without the plugin, so they have to go in that wait.
"""

import logging
import os
import time
from pathlib import Path

from dra_driver.kube import NODES, ApiError, Json, Kube
from dra_driver.logs import configure_logs
from dra_driver.pod_actions import evict
from kubelet_plugin.records import PodRef, Record
from kubelet_plugin.settings import STATE_DIR

log = logging.getLogger(__name__)

_PAUSED = "paused-for-driver-upgrade"
_PAUSE_SECONDS = 2


def is_losing_driver(node: Json) -> bool:
    """The operator pauses its labels whenever the driver's pod restarts, but cordons only for an upgrade."""
    labels = node["metadata"].get("labels") or {}
    return bool(node["spec"].get("unschedulable")) and any(_PAUSED in value for value in labels.values())


def drain(kube: Kube, node: str, claims: Path) -> None:
    """Returns when no claim is prepared, or no upgrade is under way. The pod's grace period bounds it."""
    while records := [record for path in claims.glob("*.json") if (record := Record.load(path))]:
        if not is_losing_driver(kube.get(NODES.path(name=node))):
            return
        for pod in {pod for record in records for pod in record.known_pods if pod.name}:
            _evict(kube, pod)
        time.sleep(_PAUSE_SECONDS)


def _evict(kube: Kube, pod: PodRef) -> None:
    try:
        evict(kube, pod.namespace, pod.name, pod.uid)
    except ApiError as error:  # A disruption budget may allow it on the next pass.
        log.warning("cannot evict %s/%s: %s", pod.namespace, pod.name, error)


if __name__ == "__main__":
    configure_logs("info")
    drain(Kube.connect(None), os.environ["NODE_NAME"], STATE_DIR / "claims")
