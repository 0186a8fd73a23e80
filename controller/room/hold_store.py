"""Reads and writes holds. Each write returns once the watch shows it, so no step acts on a hold as it was."""

import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from dra_driver.claim_specs import MOST_DEVICES
from dra_driver.cluster.holds import REQUEST, Hold, HoldClaim, read_hold
from dra_driver.cluster.snapshot import Gpu
from dra_driver.kube import CLAIMS, ApiError, Json, Kube
from dra_driver.names import DRIVER, MEMORY
from dra_driver.pod_actions import timestamp
from dra_driver.repeating import poll
from dra_driver.shares import HOLD_MARK
from dra_driver.sizes import format_size
from dra_driver.watching import Watcher

_LAG_SECONDS = 5.0
_POLL_SECONDS = 0.002


class HoldStore:
    """Reading is safe from any thread. A write raises ApiError, as when another leader wrote first."""

    def __init__(
        self, kube: Kube, namespace: str, pod: tuple[str, str], on_change: Callable[[], None]
    ) -> None:
        """`pod` is this replica's name and UID. Holds go with it, so that an uninstall leaves none."""
        self.watcher = Watcher(kube, CLAIMS.path(), self._ours, lambda key, old, new: on_change())
        self._kube = kube
        self._namespace = namespace
        name, self._owner = pod
        self._owners = (
            [{"apiVersion": "v1", "kind": "Pod", "name": name, "uid": self._owner}] if all(pod) else []
        )

    def claims(self) -> list[HoldClaim]:
        return list(self.watcher.snapshot().values())

    def get(self, name: str) -> HoldClaim | None:
        return self.watcher.get(f"{self._namespace}/{name}")

    def in_force(self, now: float) -> tuple[Hold, ...]:
        return tuple(each.hold for each in self.claims() if each.hold and now < each.hold.deadline)

    def save(self, hold: Hold) -> None:
        manifest, stored = hold.manifest(), self.get(hold.name)
        manifest["metadata"]["ownerReferences"] = self._owners
        if stored is None:
            self.await_watch(self._kube.create(CLAIMS.path(self._namespace), manifest))
        elif (stored.hold, stored.owner) != (hold, self._owner if self._owners else ""):
            metadata = manifest["metadata"] | {"resourceVersion": stored.version}
            self.await_watch(
                self._kube.patch(CLAIMS.path(self._namespace, hold.name), {"metadata": metadata})
            )

    def book(self, name: str, gpus: Collection[Gpu], *, with_slots: bool) -> bool:
        """Shows the scheduler that `gpus` are taken. False if it saw that already.

        A slot is listed only while it is free. The scheduler keeps one flag for each, so it would take a
        slot with two holders for free as soon as either let go.
        """
        others = {device for each in self.claims() if each.name != name for device in each.devices}
        results = [_in_full(gpu) for gpu in gpus if gpu.published and not gpu.published.slots]
        results += [
            {"pool": gpu.pool, "device": slot}
            for gpu in gpus
            if with_slots and gpu.published and gpu.published.slots
            for slot in gpu.free_devices
            if (gpu.pool, slot) not in others
        ]
        del results[MOST_DEVICES:]  # The guard keeps pods off the rest.
        stored = self.get(name)
        if not stored or (stored.is_booked and stored.devices == {(r["pool"], r["device"]) for r in results}):
            return False
        self.unbook(name)
        devices = {"results": [each | {"request": REQUEST, "driver": DRIVER} for each in results]}
        self._allocate(
            name, {"devices": devices | {"config": [HOLD_MARK]}, "allocationTimestamp": timestamp()}
        )
        return True

    def unbook(self, name: str) -> None:
        if (stored := self.get(name)) and stored.is_booked:
            self._allocate(name, None)

    def drop(self, name: str) -> None:
        # The 1.34 scheduler tries its waiting pods again when a claim is deallocated, but not when it goes.
        with suppress(ApiError):
            self.unbook(name)
        self._kube.delete(CLAIMS.path(self._namespace, name))
        self._await(lambda: self.get(name) is None)

    def await_watch(self, claim: Mapping[str, Json]) -> None:
        """Returns when every watcher of claims has seen this version of `claim`."""
        self._await(lambda: int(self.watcher.version) >= int(claim["metadata"]["resourceVersion"]))

    def _allocate(self, name: str, allocation: Json | None) -> None:
        if stored := self.get(name):
            patch = {"metadata": {"resourceVersion": stored.version}, "status": {"allocation": allocation}}
            self.await_watch(self._kube.patch(CLAIMS.path(self._namespace, name, "status"), patch))

    def _await(self, condition: Callable[[], bool]) -> None:
        if not poll(condition, _LAG_SECONDS, _POLL_SECONDS):
            raise ApiError(0, f"the watch on claims is over {_LAG_SECONDS:g} s behind")

    def _ours(self, claim: Json) -> HoldClaim | None:
        return read_hold(claim) if claim["metadata"]["namespace"] == self._namespace else None


def _in_full(gpu: Gpu) -> Json:
    assert gpu.published
    return {
        "pool": gpu.pool,
        "device": gpu.device_names[0],
        "shareID": str(uuid.uuid4()),
        "consumedCapacity": {MEMORY: format_size(gpu.published.memory)},
    }
