"""Which replica leads."""

from controller.cluster.leader import LEASE_SECONDS, Leader
from tests.controller.fake_api import FakeApi, catch_up


class Replicas:
    def __init__(self):
        self.now, api = 0.0, FakeApi()
        self.all = [Leader(api, "gpufrac", {}, lambda: self.now) for _ in range(2)]

    def second(self, *ticking):
        """Who leads a second later, if only those replicas run."""
        self.now += 1
        for at in ticking:
            catch_up(self.all[at].watcher)
            self.all[at].tick()
        return [at for at, each in enumerate(self.all) if each.leading()]


def test_a_frozen_leader_stops_before_its_successor_starts_and_does_not_come_back():
    replicas = Replicas()
    assert [replicas.second(0, 1) for _ in range(30)] == [[0]] * 30
    frozen = [replicas.second(1) for _ in range(LEASE_SECONDS)]
    assert frozen == [[0]] * 6 + [[]] * 3 + [[1]]
    replicas.all[0].tick()  # With the Lease as it last saw it.
    assert [replicas.second(0, 1) for _ in range(30)] == [[1]] * 30


def test_a_leader_that_resigns_is_followed_at_once():
    replicas = Replicas()
    replicas.second(0, 1)
    assert replicas.all[0].resign()
    assert replicas.second(0, 1) == [1]
    catch_up(replicas.all[0].watcher)
    assert replicas.all[0].has_successor()
    assert not replicas.all[0].resign()
