"""One GPU's per-cgroup memory limits. The two kernel backends differ in whom they charge."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from sandbox.nvidia.kernel.cgroups import Addresses, Cgroup, Hierarchy
from sandbox.nvidia.kernel.codes import Nvml, Refused

UNLIMITED = (1 << 64) - 1


@dataclass(eq=False)
class Limit:
    cgroup: Cgroup
    soft: int
    hard: int

    @property
    def is_cleared(self) -> bool:
        return (self.soft, self.hard) == (0, UNLIMITED)


class Limits(ABC):
    """Entries outlive their cgroups, so that a test can see what was left behind."""

    def __init__(self) -> None:
        self.entries: dict[int, Limit] = {}
        self._charges: Counter[Hashable] = Counter()

    def set(self, cgroup: Cgroup, soft: int, hard: int) -> None:
        inode = cgroup.lineage[0]
        if (soft, hard) == (0, UNLIMITED):
            self.entries.pop(inode, None)
        else:
            limit = self.entries.setdefault(inode, Limit(cgroup, soft, hard))
            limit.soft, limit.hard = soft, hard

    def above(self, cgroup: Cgroup) -> list[Limit]:
        """The limits on a cgroup and its ancestors, nearest first."""
        return [self.entries[inode] for inode in cgroup.lineage if inode in self.entries]

    def charge(self, accounts: Iterable[Hashable], size: int) -> None:
        for account in accounts:
            self._charges[account] += size
            if not self._charges[account]:
                del self._charges[account]

    @abstractmethod
    def get(self, cgroup: Cgroup) -> tuple[int, int, int]:
        """The soft limit, hard limit and use that NVML reports."""

    @abstractmethod
    def accounts(self, cgroup: Cgroup) -> tuple[Hashable, ...]:
        """What an allocation made now is charged to, until it is freed."""

    @abstractmethod
    def used(self, limit: Limit) -> int: ...

    @abstractmethod
    def binding(self, cgroup: Cgroup) -> list[Limit]:
        """The limits that an allocation must fit."""

    @abstractmethod
    def shown(self, cgroup: Cgroup) -> Limit | None:
        """The limit that a process sees as the size of its GPU."""


class MiscLimits(Limits):
    """Only the nearest limit is charged, so memory taken before it was set is never counted.

    As in the module's memacct.c, an entry belongs to a cgroup's address, and nothing but the GPU's removal
    deletes it: it is still found when cleared, and it binds the next cgroup at that address.
    """

    def __init__(self, addresses: Addresses | None = None) -> None:
        super().__init__()
        self._addresses = addresses or Addresses(Hierarchy())

    def set(self, cgroup: Cgroup, soft: int, hard: int) -> None:
        limit = self.entries.setdefault(self._addresses.of_limited(cgroup), Limit(cgroup, soft, hard))
        if hard < self.used(limit):
            raise Refused(Nvml.INVALID_ARGUMENT)
        limit.cgroup, limit.soft, limit.hard = cgroup, soft, hard

    def above(self, cgroup: Cgroup) -> list[Limit]:
        return [self.entries[address] for address in self._addresses.of(cgroup) if address in self.entries]

    def get(self, cgroup: Cgroup) -> tuple[int, int, int]:
        limit = self.shown(cgroup)
        if limit is None:
            raise Refused(Nvml.NOT_SUPPORTED)
        return limit.soft, limit.hard, self.used(limit)

    def accounts(self, cgroup: Cgroup) -> tuple[Hashable, ...]:
        return tuple(self.binding(cgroup))

    def used(self, limit: Limit) -> int:
        return self._charges[limit]

    def binding(self, cgroup: Cgroup) -> list[Limit]:
        return self.above(cgroup)[:1]

    def shown(self, cgroup: Cgroup) -> Limit | None:
        return next(iter(self.above(cgroup)), None)


class DmemLimits(Limits):
    """Every ancestor is charged and binds. A soft limit adds to theirs, even after its cgroup is gone."""

    def get(self, cgroup: Cgroup) -> tuple[int, int, int]:
        inode = cgroup.lineage[0]
        soft = sum(limit.soft for limit in self.entries.values() if inode in limit.cgroup.lineage)
        own = self.entries.get(inode)
        return min(soft, UNLIMITED), own.hard if own else UNLIMITED, self._charges[inode]

    def accounts(self, cgroup: Cgroup) -> tuple[Hashable, ...]:
        return cgroup.lineage

    def used(self, limit: Limit) -> int:
        return self._charges[limit.cgroup.lineage[0]]

    def binding(self, cgroup: Cgroup) -> list[Limit]:
        return self.above(cgroup)

    def shown(self, cgroup: Cgroup) -> Limit | None:
        return self.entries.get(cgroup.lineage[0]) if cgroup.lineage else None
