"""The mode guard, with replicas whose watches lag, against an API server in memory."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from controller.component import LastingRefusal
from controller.guard.ledgers import Ledgers
from controller.guard.requeue import Nudger
from controller.guard.rules import read_claim
from controller.guard.webhook import first_refusal, review_allocation
from controller.serving.review import Review, Verdict
from dra_driver.approvals import ANNOTATION, lease_name, read_ledger
from dra_driver.kube import LEASES, ApiError
from dra_driver.leases import COMMIT_SECONDS, NewerLedgerError
from tests.controller.fake_api import FakeApi, allocation, catch_up, claim_path

TIME, SM, WHOLE = "time-slicing", "sm-sharing", "whole"


def lease_path(node="node-a"):
    return LEASES.path("gpufrac", lease_name(node))


class World:
    def __init__(self):
        self.api = FakeApi()
        self.nudger = Nudger(self.api)
        self.now = 1000.0
        self.nodes = {"node-a", "node-b"}
        self.replicas = [self.new_replica(), self.new_replica()]

    def new_replica(self):
        ledgers = Ledgers(
            self.api, "gpufrac", self.nodes.__contains__, lambda: self.now, lambda pool: 80 << 30
        )
        catch_up(ledgers.claims, ledgers.leases)
        return ledgers

    def claim(self, name):
        return self.api.find(claim_path(name)) or self.api.put(claim_path(name), {"status": {}})

    def review(self, old, status, replica=0, dry_run=False):
        review = Review(uid="1", object=old | {"status": status}, old_object=old, dry_run=dry_run)
        return first_refusal(
            [partial(review_allocation, self.replicas[replica])], self.nudger, review
        ).refusal

    def ask(self, name, *shares, replica=0, dry_run=False, **options):
        return self.review(self.claim(name), allocation(*shares, **options), replica, dry_run)

    def commit(self, name, *shares, **options):
        self.api.put(claim_path(name), {"status": allocation(*shares, **options)})

    def allocate(self, name, *shares, replica=0, **options):
        assert self.ask(name, *shares, replica=replica, **options) is None
        self.commit(name, *shares, **options)

    def release(self, name):
        self.api.put(claim_path(name), {"status": {}})

    def settle(self):
        for ledgers in self.replicas * 2:
            catch_up(ledgers.claims, ledgers.leases)
            self.now += 1
            ledgers.tidy()

    def modes(self, node="node-a"):
        return read_ledger(self.api.find(lease_path(node))).modes()


@pytest.fixture
def world():
    return World()


def test_an_approval_binds_every_replica_before_it_commits(world):
    assert world.ask("first", ("gpu-0", TIME)) is None
    for mode in (SM, WHOLE):
        assert "node-a/gpu-0 already runs time-slicing" in world.ask("other", ("gpu-0", mode), replica=1)
    assert world.ask("like", ("gpu-0", TIME), replica=1) is None
    assert world.ask("beside", ("gpu-1", SM), replica=1) is None
    assert world.ask("elsewhere", ("gpu-0", SM), node="node-b") is None
    assert world.modes() == {"gpu-0": TIME, "gpu-1": SM}


def test_memory_that_is_booked_is_refused_until_it_is_released(world):
    def status(memory):
        built = allocation(("gpu-0", TIME))
        built["allocation"]["devices"]["results"][0]["consumedCapacity"] = {"memory": memory}
        return built

    assert world.review(world.claim("committed"), status("40Gi")) is None
    world.api.put(claim_path("committed"), {"status": status("40Gi")})
    for _ in range(2):  # A repeat does not count twice.
        assert world.review(world.claim("in-flight"), status("30Gi")) is None
    assert "gpu-0 has 10Gi free, so it cannot take 11Gi" in world.review(
        world.claim("late"), status("11Gi"), 1
    )
    assert world.review(world.claim("exact"), status("10Gi"), 1) is None
    world.release("committed")
    assert world.review(world.claim("late"), status("40Gi"), 1) is None


def test_a_slot_that_another_claim_has_is_refused_until_it_is_released(world):
    world.allocate("first", ("gpu-0", TIME), device="gpu-0-slot-1")
    world.settle()
    assert "has given gpu-0-slot-1 to another" in world.ask("late", ("gpu-0", TIME), device="gpu-0-slot-1")
    assert world.ask("beside", ("gpu-0", TIME), device="gpu-0-slot-2") is None
    world.release("first")
    assert world.ask("late", ("gpu-0", TIME), device="gpu-0-slot-1") is None


def test_a_refused_claim_holds_none_of_its_gpus(world):
    world.allocate("first", ("gpu-1", TIME))
    assert world.ask("pair", ("gpu-0", SM), ("gpu-1", SM))
    assert world.modes() == {"gpu-1": TIME}


@pytest.mark.parametrize("end", ["released", "deleted", "replaced"])
def test_another_mode_may_follow_before_the_watch_has_seen_the_end(world, end):
    world.allocate("first", ("gpu-0", WHOLE))
    world.settle()
    if end == "released":
        world.release("first")
    else:
        world.api.put(claim_path("first"), None)
    if end == "replaced":
        world.claim("first")
    assert world.ask("next", ("gpu-0", SM)) is None
    assert world.modes() == {"gpu-0": SM}


def test_an_approval_that_never_commits_expires_and_a_repeat_renews_it(world):
    for _ in range(2):
        assert world.ask("lost", ("gpu-0", TIME)) is None
        world.now += COMMIT_SECONDS - 10
        world.settle()
        assert world.modes() == {"gpu-0": TIME}
    world.now += 10
    world.settle()
    assert world.modes() == {}


def test_an_approval_from_a_clock_far_ahead_does_not_lock_the_gpu(world):
    world.ask("lost", ("gpu-0", TIME))
    world.now -= 3600
    assert world.ask("next", ("gpu-0", SM)) is None


def test_a_claim_approved_twice_holds_both_choices_until_one_commits(world):
    world.ask("claim", ("gpu-0", TIME))
    world.ask("claim", ("gpu-1", TIME), replica=1)
    assert world.modes() == {"gpu-0": TIME, "gpu-1": TIME}
    world.commit("claim", ("gpu-0", TIME))
    world.settle()
    assert world.modes() == {"gpu-0": TIME}


@pytest.mark.parametrize("tidied", [True, False])
def test_a_retry_does_not_renew_the_gpus_of_earlier_attempts(world, tidied):
    held = []
    for gpu in range(4):
        assert world.ask("refused-elsewhere", (f"gpu-{gpu}", WHOLE), replica=gpu % 2) is None
        held.append(sorted(world.modes()))
        world.now += 46 if tidied else 50
        if tidied:
            world.settle()
    assert held == [["gpu-0"], ["gpu-0", "gpu-1"], ["gpu-1", "gpu-2"], ["gpu-2", "gpu-3"]]
    assert world.ask("next", ("gpu-2", SM)) is None
    assert world.ask("other", ("gpu-3", SM))


def test_the_larger_of_two_attempts_on_one_gpu_is_held_for_its_own_time(world):
    def ask(name, memory):
        return world.ask(name, ("gpu-0", TIME), consumedCapacity={"memory": memory})

    assert ask("retried", "60Gi") is None
    world.now += 50
    assert ask("retried", "20Gi") is None
    assert "has 20Gi free" in ask("next", "60Gi")
    world.now += 10
    assert ask("next", "60Gi") is None


def test_an_old_attempt_that_committed_unseen_outlasts_a_late_request(world):
    original = world.claim("claim")
    world.allocate("claim", ("gpu-0", TIME))
    world.now += COMMIT_SECONDS
    world.review(original, allocation(("gpu-1", TIME)))
    assert world.ask("other", ("gpu-0", SM))


def test_a_claim_allocated_again_survives_a_lagging_watch_and_a_late_request(world):
    original = world.claim("claim")
    world.allocate("claim", ("gpu-0", TIME))
    world.settle()
    world.release("claim")
    assert world.ask("claim", ("gpu-0", SM), replica=1) is None
    world.review(original, allocation(("gpu-1", TIME)))
    world.settle()
    assert world.modes() == {"gpu-0": SM}


@pytest.mark.parametrize("damage", [None, "{", '{"claims": 7}', ""])
def test_a_lost_or_damaged_lease_is_rebuilt(world, damage):
    world.allocate("first", ("gpu-0", TIME))
    world.settle()
    lease = world.api.find(lease_path())
    lease["metadata"]["annotations"][ANNOTATION] = damage
    world.api.put(lease_path(), None if damage is None else lease)
    assert world.ask("other", ("gpu-0", SM))
    world.settle()
    assert world.modes() == {"gpu-0": TIME}


def test_a_refusal_records_an_unguarded_holder_so_that_the_plugin_publishes_its_mode(world):
    world.commit("unguarded", ("gpu-0", TIME))
    world.replicas[0] = world.new_replica()
    assert world.ask("other", ("gpu-0", SM))
    assert world.modes() == {"gpu-0": TIME}


def test_refusals_nudge_the_scheduler_once_a_tick_later(world):
    patched = []
    world.api.patch = lambda path, patch: patched.append(path)

    def ticks():
        return [world.nudger.tick() or len(patched) for _ in range(3)]

    world.allocate("first", ("gpu-0", TIME))
    assert world.ask("other", ("gpu-0", SM), dry_run=True)
    assert ticks() == [0, 0, 0]
    assert world.ask("other", ("gpu-0", SM))
    assert world.ask("third", ("gpu-0", SM))
    assert ticks() == [0, 1, 1]


def test_a_refusal_by_another_check_nudges_the_scheduler_too(world):
    patched = []
    world.api.patch = lambda path, patch: patched.append(path)
    verdict = first_refusal([lambda _: Verdict("over budget")], world.nudger, Review(uid="1", object={}))
    world.nudger.tick()
    world.nudger.tick()
    assert (verdict.refusal, len(patched)) == ("over budget", 1)


def test_refusals_that_will_come_again_share_one_nudge_a_minute(world):
    now, nudged_at = 0, []
    world.api.patch = lambda path, patch: nudged_at.append(now)
    nudger = Nudger(world.api, lambda: now)
    for now in range(200):
        if now < 70:
            first_refusal([lambda _: LastingRefusal("over budget")], nudger, Review(uid="1", object={}))
        nudger.tick()
    assert nudged_at == [1, 61, 121]


def test_a_newer_format_is_not_overwritten(world):
    annotations = {ANNOTATION: '{"format": 2, "claims": []}'}
    world.api.put(lease_path(), {"metadata": {"annotations": annotations}})
    with pytest.raises(NewerLedgerError, match="upgrade"):
        world.ask("claim", ("gpu-0", TIME))
    assert not world.api.writes


def test_a_dry_run_decides_and_writes_nothing(world):
    assert world.ask("first", ("gpu-0", TIME), dry_run=True) is None
    assert not world.api.writes
    world.allocate("first", ("gpu-0", TIME))
    assert world.ask("other", ("gpu-0", SM), replica=1, dry_run=True)
    assert len(world.api.writes) == 1


def test_results_that_give_a_gpu_no_mode_pass_unrecorded(world):
    world.allocate("first", ("gpu-0", TIME))
    assert world.ask("monitor", ("gpu-0", SM), adminAccess=True) is None
    assert world.ask("unreadable", ("gpu-0", "turbo")) is None
    assert world.ask("foreign", ("gpu-0", SM), driver="nic.example.com") is None
    assert len(world.api.writes) == 1


def test_a_claim_may_not_mix_within_itself(world):
    assert "distinctAttribute" in world.ask("claim", ("gpu-0", TIME), ("gpu-0", SM))
    assert world.ask("claim", ("gpu-0", TIME), ("gpu-1", SM)) is None


def test_the_longest_node_name_has_its_own_lease(world):
    world.allocate("claim", ("gpu-0", TIME), node="n" * 253)
    assert world.modes("n" * 253) == {"gpu-0": TIME}


def test_the_lease_of_a_node_that_is_gone_goes_after_its_claims(world):
    world.allocate("claim", ("gpu-0", TIME))
    world.allocate("other", ("gpu-0", TIME), node="node-b")
    world.release("other")
    world.nodes.remove("node-a")
    world.settle()
    assert world.modes() == {"gpu-0": TIME}
    world.release("claim")
    world.settle()
    assert world.api.find(lease_path()) is None
    assert world.api.find(lease_path("node-b"))
    world.nodes.clear()
    world.replicas[0].sweep()
    world.settle()
    assert world.api.find(lease_path("node-b")) is None


def test_approvals_that_arrive_during_a_write_share_the_next(world):
    writing, proceed = threading.Event(), threading.Event()
    world.api.before_write = lambda: (writing.set(), proceed.wait(30))
    with ThreadPoolExecutor(11) as pool:
        first = pool.submit(world.ask, "first", ("gpu-1", TIME))
        writing.wait()
        rest = [pool.submit(world.ask, f"c{n}", ("gpu-0", (TIME, SM)[n % 2])) for n in range(10)]
        while world.replicas[0]._nodes["node-a"].batcher.waiting < 10:
            proceed.wait(0.001)
        proceed.set()
    assert first.result() is None
    assert [n for n, each in enumerate(rest) if each.result() is None] in ([0, 2, 4, 6, 8], [1, 3, 5, 7, 9])
    assert len(world.api.writes) == 2


def test_nothing_is_approved_while_the_lease_cannot_be_written_and_tidying_resumes(world):
    def fail():
        raise ApiError(0, "away")

    world.allocate("first", ("gpu-0", TIME))
    world.release("first")
    world.api.before_write = fail
    with pytest.raises(ApiError):
        world.ask("claim", ("gpu-1", TIME))
    with pytest.raises(ApiError):
        world.settle()
    world.api.before_write = lambda: None
    del world.replicas[1]
    world.settle()
    assert world.modes() == {}


def test_the_decision_is_a_span_of_the_claim(world, finished_spans):
    world.ask("first", ("gpu-0", TIME))
    world.ask("other", ("gpu-0", SM))
    keys = ("k8s.resourceclaim.uid", "gpufrac.gpu.name", "gpufrac.compute_mode", "gpufrac.outcome")
    assert [[span.attributes[key] for key in keys] for span in finished_spans()] == [
        [world.claim("first")["metadata"]["uid"], "gpu-0", TIME, "approved"],
        [world.claim("other")["metadata"]["uid"], "gpu-0", SM, "refused"],
    ]


NAMES = st.sampled_from("abc")
REPLICAS = st.sampled_from([0, 1])
SHARES = st.dictionaries(st.sampled_from(["gpu-0", "gpu-1"]), st.sampled_from([TIME, SM]), min_size=1)


class Interleavings(RuleBasedStateMachine):
    """Requests are reviewed late, commit late or never, and race with releases, restarts and tidying."""

    def __init__(self):
        super().__init__()
        self.world = World()
        self.unallocated = []
        self.approved = []

    def allocated(self):
        return [read_claim(claim) for name in "abc" if (claim := self.world.claim(name))["status"]]

    @rule(name=NAMES, shares=SHARES, replica=REPLICAS, late=st.integers(0, 3), commit=st.booleans())
    def ask(self, name, shares, replica, late, commit):
        if not (claim := self.world.claim(name))["status"]:
            self.unallocated.append(claim)
        old = self.unallocated[-min(late + 1, len(self.unallocated))]
        status = allocation(*shares.items())
        if self.world.review(old, status, replica) is None:
            self.approved.append((old, status, self.world.now))
            if commit:
                self.commit(-1)

    @rule(which=st.integers(0, 9))
    def commit(self, which):
        if self.approved:
            old, status, asked = self.approved.pop(which % len(self.approved))
            name = old["metadata"]["name"]
            if self.world.claim(name) == old and self.world.now - asked < COMMIT_SECONDS:
                self.world.api.put(claim_path(name), {"status": status})

    @rule(name=NAMES, delete=st.booleans())
    def release(self, name, delete):
        self.world.claim(name)
        self.world.api.put(claim_path(name), None if delete else {"status": {}})

    @rule(replica=REPLICAS, watch=st.sampled_from(["claims", "leases"]), seconds=st.sampled_from([1, 35]))
    def watch_and_tidy(self, replica, watch, seconds):
        catch_up(getattr(self.world.replicas[replica], watch))
        self.world.now += seconds
        self.world.replicas[replica].tidy()

    @rule(replica=REPLICAS)
    def restart(self, replica):
        self.world.replicas[replica] = self.world.new_replica()

    @invariant()
    def the_ledger_shows_every_allocation_so_none_mixes(self):
        modes = self.world.modes()
        for claim in self.allocated():
            assert claim.gpus.items() <= modes.items()

    def teardown(self):
        self.world.now += COMMIT_SECONDS
        self.world.settle()
        assert self.world.modes() == {
            gpu: mode for each in self.allocated() for gpu, mode in each.gpus.items()
        }
        writes = len(self.world.api.writes)
        self.world.settle()
        assert len(self.world.api.writes) == writes


TestInterleavings = Interleavings.TestCase
TestInterleavings.settings = settings(max_examples=100, stateful_step_count=30)
