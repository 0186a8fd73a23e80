"""Which containers count as evicted by a neighbour, on real bookings and a GPU of plain numbers."""

import errno
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from dra_driver.names import Burst
from dra_driver.sizes import GIB
from kubelet_plugin.claims.plan import plan_claim
from kubelet_plugin.claims.store import ClaimStore
from kubelet_plugin.host import cgroups, files
from kubelet_plugin.limits import reclaim
from kubelet_plugin.mps.service import MpsState
from kubelet_plugin.records import Container, PodRef
from tests.plugin.builders import claim_json, machine, offers, share

PID = 100


class World:
    """One GPU. The container `borrower` has 10Gi, may grow to 30Gi, and has one process."""

    def __init__(self, directory, monkeypatch):
        self.alive, self.listed, self.used = {PID}, {PID}, 0
        self.now, self.killed, self.reporter = 0, [], MagicMock()
        self.bookings = ClaimStore(directory)
        self.start("borrower", memoryLimit="30Gi")
        monkeypatch.setattr(reclaim, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(cgroups, "is_populated", lambda _: True)
        monkeypatch.setattr(cgroups, "processes", lambda cgroup: self.alive)
        monkeypatch.setattr(cgroups, "kill", lambda cgroup: self.killed.append(cgroup.name))

    def start(self, name, **config):
        offered = offers(node := machine(1), burst=Burst.ALL)
        self.bookings.book(
            plan_claim(claim_json(share("10Gi"), uid=name, **config), node, offered).record, offered
        )
        pod = PodRef(namespace="team", name=name, uid=name)
        self.bookings.hold(
            name, 0, Container(id=name, name=name, pod=pod, cgroup=Path(name), mps_instance="1")
        )

    def watch(self, restart=True):
        gpu = SimpleNamespace(
            read_limits=lambda _: SimpleNamespace(used=self.used),
            processes=lambda: dict.fromkeys(self.listed),
        )
        hardware, mps = MagicMock(device=lambda _: gpu), MagicMock(state=lambda **_: MpsState("1", {}))
        self.watcher = reclaim.ReclaimMonitor(
            hardware,
            self.bookings,
            mps,
            MagicMock(),
            self.reporter,
            restart=restart,
            on_borrowing=lambda taken: vars(self).update(taken=taken),
        )

    def passes(self, seconds, **changes):
        vars(self).update(changes)
        for _ in range(seconds):
            self.now += 1
            self.watcher.check()

    def told(self):
        return [(call.args[0].name, call.args[1]) for call in self.reporter.warn_pod.call_args_list]


@pytest.fixture
def world(tmp_path, monkeypatch):
    world = World(tmp_path, monkeypatch)
    world.watch()
    return world


@pytest.mark.parametrize("restart", [True, False])
def test_a_borrower_that_the_driver_no_longer_lists_is_told_once(world, restart):
    world.watch(restart)
    world.start("owner")
    world.passes(1, used=20 * GIB)
    world.passes(5, used=0, listed=set())
    assert (world.told(), world.killed) == ([("borrower", "MemoryReclaimed")], ["borrower"] * restart)


@pytest.mark.parametrize(
    ("used", "neighbour", "exits"),
    [(10, True, False), (20, False, False), (20, True, True)],
    ids=["it kept to its request", "nobody could have reclaimed", "it was exiting"],
)
def test_a_process_that_closes_its_own_context_is_left_alone(world, used, neighbour, exits):
    if neighbour:
        world.start("owner")
    world.passes(1, used=used * GIB)
    world.passes(1, used=0, listed=set())
    world.passes(5, alive=set() if exits else {PID})
    assert (world.told(), world.killed) == ([], [])


def test_a_borrower_that_has_given_the_memory_back_is_one_no_longer(world):
    world.start("owner")
    world.passes(1, used=20 * GIB)
    world.passes(1, used=GIB)
    world.passes(5, listed=set())
    assert world.killed == []


def test_an_eviction_sooner_than_the_next_check_is_seen_also_by_the_next_plugin(world, tmp_path):
    world.used = 20 * GIB
    world.start("owner")
    world.watcher.note_borrowers("gpu-0", besides="owner")
    world.bookings = ClaimStore(tmp_path)
    world.watch()
    world.passes(5, used=0, listed=set())
    assert world.killed == ["borrower"]


def test_a_borrower_is_noted_and_restarted_while_nothing_can_be_written(world, monkeypatch):
    world.start("owner")
    monkeypatch.setattr(files, "_write", MagicMock(side_effect=OSError(errno.ENOSPC, "No space left")))
    world.passes(1, used=20 * GIB)
    world.passes(5, used=0, listed=set())
    assert (world.told(), world.killed) == ([("borrower", "MemoryReclaimed")], ["borrower"])


def test_a_second_share_does_not_undo_what_was_noted_of_its_container_meanwhile(world):
    read_earlier = world.bookings.holding("borrower").container
    world.start("second")
    world.bookings.amend("borrower", borrowers=frozenset({PID}))
    world.bookings.hold("second", 0, read_earlier.model_copy(update={"mps_instance": "2"}))
    holders = {record.holders[0] for record in world.bookings.records()}
    assert [(each.borrowers, each.mps_instance) for each in holders] == [({PID}, "2")]


def test_what_is_booked_or_borrowed_is_known_for_as_long_as_somebody_borrows(world):
    world.passes(1, used=10 * GIB)
    assert world.taken == {}
    world.passes(1, used=13 * GIB)
    assert world.taken == {"gpu-0": 14 * GIB}
    world.start("owner")
    world.passes(1, used=20 * GIB)
    assert world.taken == {"gpu-0": 30 * GIB}
    world.passes(1, used=GIB)
    assert world.taken == {}

    world.passes(1, used=20 * GIB)
    world.bookings.release("borrower")
    world.bookings.release("owner")
    world.passes(1)
    assert world.taken == {}
