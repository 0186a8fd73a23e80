"""Follows the node policy's file, and keeps the cluster's DeviceClasses in step with it."""

import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from prometheus_client import Gauge

from controller.cluster.device_classes import RESOURCE_ANNOTATION, StoredClass, classes_for, resources_of
from dra_driver.errors import GpufracError
from dra_driver.kube import CLASSES, ApiError, Json, Kube
from dra_driver.policy import Policy, PolicyError, PolicyFile, Resource
from dra_driver.policy.classes import RESERVATION_ANNOTATION, read_overflowing, read_reservations
from dra_driver.watching import Watcher

log = logging.getLogger(__name__)

# A ConfigMap's change reaches the replicas up to a minute or two apart. Until then they must not fight.
PATIENCE_SECONDS = 180.0

_VALID = Gauge("gpufrac_controller_policy_valid", "0 while the controller's policy file is bad.")


class PolicyKeeper:
    """`resources` is safe to call from any thread, and several replicas may run `tick`."""

    def __init__(self, kube: Kube, path: Path | None, clock: Callable[[], float] = time.monotonic) -> None:
        self.watcher = Watcher(kube, CLASSES.path(), StoredClass.of)
        self._kube = kube
        self._clock = clock
        self._file = PolicyFile(path) if path else None
        # None until the file has been good: the guard must not go down for a typo.
        self._policy = None if path else Policy()
        self._wanted: dict[str, Json] = {}
        self._is_news = True
        self._wrong_since: dict[str, float] = {}
        _VALID.set(1)
        self._read()

    def resources(self) -> Mapping[str, Resource]:
        """The extended resources of the last good policy, even one from before this process started."""
        if self._policy is None:
            return resources_of(self.watcher.snapshot().values())
        return self._policy.resources

    def reservations(self) -> Mapping[str, frozenset[str]]:
        """The namespaces of each reserved tier, likewise."""
        if self._policy is None:
            return read_reservations(each.reservation for each in self.watcher.snapshot().values())
        return self._policy.reservations

    def overflowing(self) -> frozenset[str]:
        """The reserved tiers that overflow, likewise."""
        if self._policy is None:
            return read_overflowing(each.reservation for each in self.watcher.snapshot().values())
        return self._policy.overflowing

    def has_open_slots(self) -> bool:
        return self._policy is not None and self._policy.has_open_slots

    def tick(self) -> None:
        """Raises GpufracError, after it has done all that it can."""
        self._read()
        if self._policy is None:
            return
        stored, now = self.watcher.snapshot(), self._clock()
        wrong = {name for name in self._wanted.keys() | stored.keys() if self._is_wrong(name, stored)}
        # What this replica has just read is due at once. Any other difference may be another's newer file.
        self._wrong_since = {
            name: now - PATIENCE_SECONDS if self._is_news else self._wrong_since.get(name, now)
            for name in wrong
        }
        self._is_news = False
        problems = []
        for name, since in sorted(self._wrong_since.items()):
            if name in stored and not stored[name].generated:
                problems.append(f"{name} was not made by gpufrac, so it stays: delete it, or rename the tier")
            elif name not in stored or since <= now - PATIENCE_SECONDS:
                try:
                    self._mend(name, stored.get(name))
                except ApiError as error:
                    if error.status not in (404, 409):  # Those mean that another replica was first.
                        problems.append(f"{name}: {error}")
        if problems:
            raise GpufracError(f"the policy's DeviceClass {'; '.join(problems)}")

    def _read(self) -> None:
        try:
            policy = self._file.poll() if self._file else None
        except PolicyError as error:
            log.error("the last good policy stays in force: %s", error)
            _VALID.set(0)
            return
        if policy is not None:
            log.info("the policy in %s is in force", policy.source)
            _VALID.set(1)
            self._policy, self._wanted, self._is_news = policy, classes_for(policy), True

    def _is_wrong(self, name: str, stored: Mapping[str, StoredClass]) -> bool:
        if name not in self._wanted:
            return stored[name].generated
        return name not in stored or not stored[name].matches(self._wanted[name])

    def _mend(self, name: str, stored: StoredClass | None) -> None:
        path, wanted = CLASSES.path(name=name), self._wanted.get(name)
        if stored is None:
            self._kube.create(CLASSES.path(), self._wanted[name])
            log.info("made DeviceClass %s", name)
        elif wanted is None:
            self._kube.delete(path, {"preconditions": {"uid": stored.uid}})
            log.info("deleted DeviceClass %s", name)
        else:
            # The UID keeps this off a class of the same name that someone has made since.
            new = StoredClass.of(wanted)
            annotations = {RESOURCE_ANNOTATION: new.resource, RESERVATION_ANNOTATION: new.reservation}
            spec = dict.fromkeys(stored.spec) | wanted["spec"]
            self._kube.patch(
                path, {"metadata": {"uid": stored.uid, "annotations": annotations}, "spec": spec}
            )
            log.info("updated DeviceClass %s", name)
