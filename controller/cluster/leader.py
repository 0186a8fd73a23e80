"""Elects the one replica that acts on the cluster. Admission needs no leader.

As in client-go, no replica trusts another's clock: a Lease is free once it has not changed for its duration.
"""

import logging
import math
import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime

from prometheus_client import Gauge

from dra_driver.kube import LEASES, Json, Kube, tolerating
from dra_driver.leases import trimmed
from dra_driver.names import LEADER_LEASE
from dra_driver.watching import Watcher

log = logging.getLogger(__name__)

LEASE_SECONDS = 10
RENEW_SECONDS = 2.0
# A leader that cannot renew stops acting well before another replica may begin.
_TRUSTED_SECONDS = 7.0

_LEADING = Gauge("gpufrac_controller_leader", "1 in the replica that evicts pods and holds room.")


class Leader:
    """Safe to use from any thread. Call `tick` every RENEW_SECONDS, and when `wake` is set."""

    def __init__(
        self,
        kube: Kube,
        namespace: str,
        annotations: Mapping[str, str],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`annotations` go on the Lease, where the command line reads how the leader is set up."""
        self.watcher = Watcher(kube, LEASES.path(namespace), _ours, self._changed)
        self.wake = threading.Event()
        self._kube = kube
        self._namespace = namespace
        self._annotations = annotations
        self._clock = clock
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._lock = threading.Lock()
        self._changed_at = clock()
        self._renewed_at = -math.inf
        self._resigned = False
        _LEADING.set_function(self.leading)

    def leading(self) -> bool:
        return self._clock() - self._renewed_at < _TRUSTED_SECONDS

    def has_successor(self) -> bool:
        return _holder(self._watched()) not in ("", self._identity)

    def tick(self) -> None:
        """Takes the Lease if it is free, or renews it. Raises ApiError."""
        with self._lock:
            lease, now = self._watched(), self._clock()
            if self.has_successor() and now - self._changed_at < LEASE_SECONDS:
                self._renewed_at = -math.inf
            elif not self._resigned and self._write(lease, self._identity):
                if not self.leading():
                    log.info("this replica is the leader")
                self._renewed_at = now

    def resign(self) -> bool:
        """For good, so that no replica has to wait for the Lease to run out. Whether this one had it.

        Raises ApiError.
        """
        with self._lock:
            self._resigned, self._renewed_at = True, -math.inf
            lease = self._kube.find(LEASES.path(self._namespace, LEADER_LEASE))
            return _holder(lease) == self._identity and self._write(lease, "")

    def _write(self, lease: Json | None, holder: str) -> bool:
        """False if `lease` was out of date."""
        labels = {"app.kubernetes.io/name": "gpufrac", "app.kubernetes.io/component": "leader"}
        metadata = {"name": LEADER_LEASE, "labels": labels, "annotations": dict(self._annotations)}
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": now}
        with tolerating(404, 409):
            if lease:
                path = LEASES.path(self._namespace, LEADER_LEASE)
                self._kube.replace(path, {"metadata": lease["metadata"] | metadata, "spec": spec})
            else:
                self._kube.create(LEASES.path(self._namespace), {"metadata": metadata, "spec": spec})
            return True
        return False

    def _watched(self) -> Json | None:
        return self.watcher.get(f"{self._namespace}/{LEADER_LEASE}")

    def _changed(self, key: str, old: Json | None, new: Json | None) -> None:
        self._changed_at = self._clock()
        if not _holder(new):
            self.wake.set()


def _ours(lease: Json) -> Json | None:
    return trimmed(lease) if lease["metadata"]["name"] == LEADER_LEASE else None


def _holder(lease: Json | None) -> str:
    return str(((lease or {}).get("spec") or {}).get("holderIdentity") or "")
