"""The node's prepared claims: their files, and an index by GPU so that no lookup scans them all."""

import logging
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dra_driver.errors import GpufracError
from dra_driver.names import Mode
from kubelet_plugin.claims.plan import Conflict, find_conflict
from kubelet_plugin.devices.offers import Offer
from kubelet_plugin.host import cgroups, files
from kubelet_plugin.records import Container, PodRef, Record, Share

log = logging.getLogger(__name__)

_UID = re.compile(r"[0-9A-Za-z][0-9A-Za-z-]{0,63}")
_MOST_PODS = 256  # as in a claim's reservedFor


@dataclass(frozen=True)
class Holding:
    """A container, and every fraction that it last started on."""

    container: Container
    shares: tuple[Share, ...]
    claim_uids: tuple[str, ...]

    @cached_property
    def gpus(self) -> frozenset[str]:
        return frozenset(share.gpu for share in self.shares)

    @cached_property
    def may_borrow(self) -> bool:
        return not self.container.capped and any(share.limit > share.memory for share in self.shares)

    @cached_property
    def mps_share(self) -> Share | None:
        return next((share for share in self.shares if share.mps), None)

    def is_running(self) -> bool:
        return cgroups.is_populated(self.container.cgroup)

    def on(self, gpu: str) -> list[Share]:
        return [share for share in self.shares if share.gpu == gpu]

    def request_on(self, gpu: str) -> int:
        """Several shares of one GPU in one container add up."""
        return sum(share.memory for share in self.on(gpu))

    def limit_on(self, gpu: str, capacity: int) -> int:
        request = self.request_on(gpu)
        if self.container.capped:
            return request
        return max(request, min(sum(share.limit for share in self.on(gpu)), capacity))


def check_uid(uid: str) -> None:
    """A claim's UID becomes part of file names."""
    if not _UID.fullmatch(uid):
        raise GpufracError(f"{uid[:80]!r} is not a claim UID")


class ClaimStore:
    """The one place for the state of claims and containers.

    Each change is made under its lock, and is on disk before anyone can see it. `mode_changed` runs when a
    GPU turns busy or idle.
    """

    def __init__(self, directory: Path, mode_changed: Callable[[], None] = lambda: None) -> None:
        self._directory = directory
        self._mode_changed = mode_changed
        self._changed = threading.Condition()
        self._records: dict[str, Record] = {}
        self._by_gpu: dict[str, dict[str, Record]] = {}
        self._by_container: dict[str, dict[str, Record]] = {}
        self._holdings: dict[str, Holding] = {}
        for path in sorted(directory.glob("*.json")):
            if record := Record.load(path):
                self._index(record)

    def get(self, uid: str) -> Record | None:
        return self._records.get(uid)

    def records(self) -> list[Record]:
        with self._changed:
            return list(self._records.values())

    def records_on(self, gpu: str) -> list[Record]:
        with self._changed:
            return list(self._by_gpu.get(gpu, {}).values())

    def shares_on(self, gpu: str) -> list[Share]:
        """Those that take something from it, which admin access does not."""
        return [s for record in self.records_on(gpu) for s in record.shares if s.gpu == gpu and s.mode]

    def any_share_on(self, gpu: str) -> Share | None:
        """One stands for all, since a GPU's shares agree on mode and enforcement."""
        with self._changed:
            records = self._by_gpu.get(gpu, {}).values()
            return next((s for record in records for s in record.shares if s.gpu == gpu and s.mode), None)

    def mode_of(self, gpu: str) -> Mode | None:
        share = self.any_share_on(gpu)
        return share.mode if share else None

    def book(self, record: Record, offers: Mapping[str, Offer], wait: float = 0) -> Conflict | None:
        """Adds the record as soon as it fits. After `wait` seconds, returns what is still in its way."""

        def conflict() -> Conflict | None:
            return find_conflict(record, offers, {gpu: self.shares_on(gpu) for gpu in record.gpus})

        with self._changed:
            if not self._changed.wait_for(lambda: conflict() is None, wait):
                return conflict()
            was_idle = any(self.mode_of(gpu) is None for gpu in record.gpus)
            self._store(record)
        if was_idle:
            self._mode_changed()
        return None

    def resize(self, record: Record, offers: Mapping[str, Offer] | None = None) -> Conflict | None:
        """Takes the sizes of `record`, unless its claim is released. With `offers`, only if they fit."""
        with self._changed:
            if not ((old := self._records.get(record.uid)) and old.same_allocation(record)):
                return None
            others = {
                gpu: [
                    s for each in self.records_on(gpu) if each is not old for s in each.shares if s.gpu == gpu
                ]
                for gpu in record.gpus
            }
            if offers and (conflict := find_conflict(record, offers, others)):
                return conflict
            self._store(old.model_copy(update={"shares": record.shares}))
            self._changed.notify_all()
            return None

    def release(self, uid: str) -> None:
        with self._changed:
            files.remove(self._path(uid))
            record = self._unindex(uid)
            self._changed.notify_all()
        if record and any(self.mode_of(gpu) is None for gpu in record.gpus):
            self._mode_changed()

    def restore_file(self, uid: str) -> None:
        """Writes a record again, in case its file was lost."""
        with self._changed:
            self._records[uid].save(self._path(uid))

    def hold(self, uid: str, index: int, container: Container) -> None:
        """Gives a share to a container. One that is known keeps its state, but for a new MPS instance."""
        with self._changed:
            if (record := self._records.get(uid)) is None:
                return
            if container.id in self._holdings:
                if container.mps_instance:
                    self.amend(container.id, mps_instance=container.mps_instance)
                record, container = self._records[uid], self._holdings[container.id].container
            self._store(record.model_copy(update={"holders": record.holders | {index: container}}))

    def add_pod(self, uid: str, pod: PodRef) -> None:
        with self._changed:
            if (record := self._records.get(uid)) and pod not in record.pods:
                self._store(record.model_copy(update={"pods": (*record.pods, pod)[-_MOST_PODS:]}))

    def amend(self, container_id: str, **changes: object) -> None:
        """Changes fields of a container wherever it still holds a share."""
        with self._changed:
            for record in self._amended(container_id, changes):
                self._store(record)

    def note(self, container_id: str, **changes: object) -> None:
        """`amend` for what has been seen of a container, which is true even if it cannot be stored."""
        with self._changed:
            for record in self._amended(container_id, changes):
                self._index(record)
                try:
                    record.save(self._path(record.uid))
                except GpufracError as error:
                    log.warning("%s", error)

    def _amended(self, container_id: str, changes: Mapping[str, object]) -> Iterator[Record]:
        for record in list(self._by_container.get(container_id, {}).values()):
            holders = {
                index: holder.model_copy(update=changes) if holder.id == container_id else holder
                for index, holder in record.holders.items()
            }
            if holders != record.holders:
                yield record.model_copy(update={"holders": holders})

    def holding(self, container_id: str) -> Holding | None:
        with self._changed:
            return self._holdings.get(container_id)

    def holdings(self, gpu: str | None = None) -> list[Holding]:
        """Those on one GPU, or all. Their containers may have ended since."""
        with self._changed:
            return [each for each in self._holdings.values() if gpu is None or gpu in each.gpus]

    def _path(self, uid: str) -> str:
        return f"{self._directory}/{uid}.json"

    def _store(self, record: Record) -> None:
        record.save(self._path(record.uid))
        self._index(record)

    def _index(self, record: Record) -> None:
        if previous := self._records.get(record.uid):
            self._drop_from_indexes(previous)
        self._records[record.uid] = record
        for index, key in self._index_keys(record):
            index.setdefault(key, {})[record.uid] = record
        self._gather_holdings(record.container_ids | (previous.container_ids if previous else set()))

    def _unindex(self, uid: str) -> Record | None:
        if record := self._records.pop(uid, None):
            self._drop_from_indexes(record)
            self._gather_holdings(record.container_ids)
        return record

    def _drop_from_indexes(self, record: Record) -> None:
        for index, key in self._index_keys(record):
            del index[key][record.uid]
            if not index[key]:
                del index[key]

    def _gather_holdings(self, container_ids: set[str]) -> None:
        for container_id in container_ids:
            held = [
                (holder, record.shares[index], record.uid)
                for record in self._by_container.get(container_id, {}).values()
                for index, holder in record.holders.items()
                if holder.id == container_id
            ]
            if held:
                containers, shares, uids = zip(*held, strict=True)
                self._holdings[container_id] = Holding(containers[0], shares, tuple(dict.fromkeys(uids)))
            else:
                self._holdings.pop(container_id, None)

    def _index_keys(self, record: Record) -> list[tuple[dict[str, dict[str, Record]], str]]:
        containers = record.container_ids
        return [*((self._by_gpu, gpu) for gpu in record.gpus), *((self._by_container, c) for c in containers)]
