"""Budgets: what a claim is charged, the ledger under lagging replicas, and whom the waker picks."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controller.budget import accounts as accounts_module
from controller.budget.accounts import Accounts
from controller.budget.ledgers import ANNOTATION, Ledgers
from controller.budget.requeue import Waker
from controller.budget.rules import MOST_ENTRIES, Allocation, Creation, Draft, Entry, Ledger, View, read_claim
from controller.cluster.device_classes import classes_for
from controller.cluster.gpus import Inventory
from dra_driver.charges import BUDGET_ANNOTATION, Tariff, our_classes, read_budget, read_demand
from dra_driver.devices import PublishedGpu
from dra_driver.errors import GpufracError
from dra_driver.kube import CLAIM_TEMPLATES, LEASES
from dra_driver.names import DRIVER, Burst, Enforcement, Mode
from dra_driver.policy import parse_policy
from dra_driver.reservations import Reservations, steer
from dra_driver.sizes import GIB, MIB
from gpufrac.doctor.cluster_facts import shipped_classes
from tests.controller.fake_api import FakeApi, allocation, catch_up, claim_path
from tests.controller.translation import samples, test_slots

SLICED, WHOLE = "fraction-time-slicing", "whole-device"
H100 = PublishedGpu(
    "a", "a/h100", "GPU-1", 0, "H100", "default", None, frozenset(Mode), Enforcement.CGROUP, Burst.ALL,
    80 * GIB, 48, None, False, None, None,
)  # fmt: skip
GPUS = [
    H100,
    replace(H100, pool="a/l40s", product="L40S", tier="small", memory=40 * GIB),
    replace(H100, pool="b/slots", node="b", tier="cut", slots=4, offers=frozenset({Mode.TIME_SLICING})),
    replace(H100, pool="c/h200", node="c", tier="kept", memory=100 * GIB, reserved=True),
]
POLICY = """{apiVersion: fractions.dra.internal/v1alpha1, kind: SharingPolicy, rules: [
    {match: {index: 0}, tier: small}, {match: {index: 1}, tier: cut},
    {match: {index: 2}, tier: kept, reservedFor: production}]}"""
CLASSES = our_classes(
    shipped_classes()
    | {name: each["spec"] for name, each in classes_for(parse_policy(POLICY, name="policy")).items()}
    | {"anything": {}, "nic": {"selectors": [{"cel": {"expression": "device.driver == 'dra.net'"}}]}}
)
TARIFF = Tariff(GPUS, CLASSES)
LEASE = LEASES.path("gpufrac", "team-budget")


def ask(memory=None, device_class=SLICED, **fields):
    return {"deviceClassName": device_class, **fields} | (
        {"capacity": {"requests": {"memory": memory}}} if memory else {}
    )


def spec(*requests):
    return {
        "devices": {
            "requests": [
                {"firstAvailable" if isinstance(each, list) else "exactly": each} for each in requests
            ]
        }
    }


@pytest.mark.parametrize(
    ("requests", "gib"),
    [
        ([ask("10Gi"), ask("5Gi", count=2)], 20),
        ([[ask("10Gi"), ask("20Gi"), ask("6Gi", count=3)]], 20),
        ([ask(device_class=WHOLE)], 80),
        ([ask(device_class=f"{WHOLE}-small")], 40),
        ([ask(device_class=f"{WHOLE}-kept")], 100),
        ([ask(device_class=WHOLE, selectors=[{"cel": {"expression": "gpu.productName == 'L40S'"}}])], 40),
        ([ask()], 80),
        ([ask("1Gi", f"{SLICED}-cut", count=2)], 40),
        ([ask(device_class=WHOLE, allocationMode="All")], 120),
        ([ask("500Gi")], 500),
        ([ask(device_class="anything")], 100),
        ([ask("10Gi", "nic"), ask("10Gi", adminAccess=True)], 0),
    ],
)
def test_a_claim_that_waits_is_charged_the_most_that_it_could_get(requests, gib):
    assert TARIFF.charge(read_demand({"spec": spec(*requests)})) == gib * GIB


def slotted(*sizes):
    """A GPU for each (MiB, slots)."""
    return [
        replace(H100, pool=f"a/{n}", memory=mib // slots * slots * MIB, slots=slots)
        for n, (mib, slots) in enumerate(sizes)
    ]


def translated(annotations, sizes):
    return test_slots.devices(samples.admit(samples.pod(annotations), test_slots.gate_off(*sizes)))


@pytest.mark.parametrize(
    ("annotations", "sizes", "mib"),
    [
        ({"gpu-memory": "40960"}, [(80000, 8), (44400, 8)], 50000),
        ({"gpu-fraction": "0.5"}, [(80000, 2), (44400, 8)], 40000),
    ],
)
def test_on_mixed_slots_each_count_is_priced_on_the_gpus_that_it_selects(annotations, sizes, mib):
    demand = read_demand({"spec": {"devices": translated(annotations, sizes)}})
    assert Tariff(slotted(*sizes), CLASSES).charge(demand) == mib * MIB


@settings(max_examples=50, derandomize=True, deadline=None)
@given(test_slots.asks, test_slots.gpus)
def test_a_fraction_on_slots_is_charged_exactly_its_dearest_cover(asked, sizes):
    devices = translated({asked[0]: str(asked[1])}, sizes)
    covers = [
        count * (mib // slots)
        for mib, slots in sizes
        for count in test_slots.slots_taken(devices, mib, slots)
    ]
    assert (
        Tariff(slotted(*sizes), CLASSES).charge(read_demand({"spec": {"devices": devices}}))
        == max(covers) * MIB
    )


@pytest.mark.parametrize(
    ("expression", "gib"),
    [
        ('MEMORY.compareTo(quantity("30Gi")) >= 0 && MEMORY.compareTo(quantity("40Gi")) <= 0', 40),
        ("MEMORY.compareTo(quantity('40Gi'))<0", 20),
        ('MEMORY.compareTo(quantity("40Gi")) <= 1', 80),
        ('MEMORY.compareTo(quantity("lots")) < 0', 80),
        ("gpu.slots == 4", 20),
        ("gpu.slots > 4 || true", 80),
        ('!has(gpu.slots) && MEMORY.compareTo(quantity("40Gi")) < 0', 0),
    ],
)
def test_sizes_and_slots_in_a_selector_narrow_the_charge_if_they_can_be_read(expression, gib):
    selector = {"cel": {"expression": expression.replace("MEMORY", f'device.capacity["{DRIVER}"].memory')}}
    assert TARIFF.charge(read_demand({"spec": spec(ask(selectors=[selector]))})) == gib * GIB


@pytest.mark.parametrize(("namespace", "gib"), [("production", 100), ("lab", 80)])
def test_a_fenced_class_is_not_charged_for_the_tier_of_another_namespace(namespace, gib):
    fenced = steer(
        spec(ask(device_class="anything")), namespace, Reservations({"kept": ["production"]}), CLASSES
    )
    assert TARIFF.charge(read_demand({"spec": fenced})) == gib * GIB


def test_an_allocated_claim_is_charged_what_it_got():
    results = [
        {"driver": DRIVER, "pool": "a/l40s", "consumedCapacity": {"memory": "10Gi"}},
        {"driver": DRIVER, "pool": "b/slots"},
        {"driver": DRIVER, "pool": "a/h100", "adminAccess": True},
        {"driver": "dra.net", "pool": "a/nic", "consumedCapacity": {"memory": "1Gi"}},
    ]
    claim = {"spec": spec([ask("70Gi")]), "status": {"allocation": {"devices": {"results": results}}}}
    assert TARIFF.charge(read_demand(claim)) == 30 * GIB


def budget_of(text):
    return read_budget({"metadata": {"name": "team", "annotations": {BUDGET_ANNOTATION: text}}})


@pytest.mark.parametrize("text", ["320Gi", " 320 gi\r\n", "\ufeff320GiB", "327680Mi", "0.3125Ti"])
def test_a_budget_is_read_as_people_write_it(text):
    assert (budget_of(text).memory, budget_of(text).problem) == (320 * GIB, None)


@pytest.mark.parametrize(
    "text", ["", "lots", "320", "-1Gi", "320m", "9" * 100_000, "1e999999Gi"], ids=range(7)
)
def test_a_budget_that_cannot_be_read_is_zero_and_says_how_to_mend_it(text):
    assert budget_of(text).memory == 0
    assert f"namespace team {BUDGET_ANNOTATION}=320Gi" in budget_of(text).problem
    assert len(budget_of(text).problem) < 400
    assert budget_of("0").problem is None


class World:
    """Two replicas, whose watches move only when told to."""

    def __init__(self, budget):
        self.api, self.now, self.budget, self.count = FakeApi(), 1000.0, budget * GIB, 0
        inventory = Inventory(self.api)
        inventory.watcher.snapshot = lambda: {H100.pool: replace(H100, memory=2000 * GIB)}
        self.accounts = [Accounts(self.api, inventory, lambda: CLASSES) for _ in range(2)]
        self.ledgers = [Ledgers(self.api, "gpufrac", each, lambda: self.now) for each in self.accounts]
        for replica in range(2):
            self.catch_up(replica)

    def catch_up(self, replica):
        catch_up(self.accounts[replica].claims, self.ledgers[replica].leases)

    def propose(self, replica, gib, name=None):
        """The claim, if its creation is approved."""
        self.count += 1
        claim = {
            "metadata": {"name": name or f"c{self.count}", "uid": f"u{self.count}"},
            "spec": spec(ask(f"{gib}Gi")),
        }
        return (
            None if self.ledgers[replica].approve("team", Creation(read_claim(claim)), self.budget) else claim
        )

    def commit(self, claim):
        return self.api.put(claim_path(claim["metadata"]["name"]), claim)

    def claims(self):
        return self.api.items(claim_path(None))

    def entries(self):
        return json.loads(self.api.objects[LEASE]["metadata"]["annotations"][ANNOTATION])["entries"]


@pytest.fixture(autouse=True, scope="module")
def no_waiting_for_watches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(accounts_module, "_LAG_SECONDS", 0)
        yield


STEP = st.sampled_from(["propose"] * 3 + ["commit"] * 3 + ["delete", "catch up", "tidy", "time out"])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(STEP, st.integers(0, 1), st.integers(2, 6)), min_size=15, max_size=40))
def test_no_order_of_events_takes_a_namespace_over_or_loses_room_for_good(steps):
    world, approved = World(budget=10), []

    def used():
        return sum(TARIFF.charge(read_demand(claim)) for claim in world.claims())

    for step, replica, number in steps:
        if step == "propose":
            approved += filter(None, [world.propose(replica, number)])
        elif step == "commit" and approved:
            world.commit(approved.pop(number % len(approved)))
        elif step == "delete" and world.claims():
            world.api.put(claim_path(world.claims()[0]["metadata"]["name"]), None)
        elif step == "catch up":
            world.catch_up(replica)
        elif step == "tidy":
            world.ledgers[replica].tidy("team")
        elif step == "time out":
            world.now, approved = world.now + 60, []
        assert used() <= world.budget
    world.now += 60
    world.catch_up(0)
    assert world.propose(0, 11 - used() // GIB) is None
    assert used() == world.budget or world.propose(0, 10 - used() // GIB)


def test_a_replica_that_has_not_seen_a_settled_claim_still_counts_it():
    world = World(budget=10)
    world.commit(world.propose(0, 6))
    world.catch_up(0)
    world.ledgers[0].tidy("team")
    assert world.entries() == {}
    assert world.propose(1, 6) is None


def test_the_ledger_stays_small_however_many_claims_there_are():
    world = World(budget=3000)
    for number in range(2000):
        world.commit({"metadata": {"name": f"old{number}"}, "spec": spec(ask("1Gi"))})
    world.catch_up(0)
    world.ledgers[0].tidy("team")
    assert world.propose(0, 1001) is None
    assert world.propose(0, 1000)
    assert len(json.dumps(world.api.objects[LEASE])) < 1000

    longest = Entry(memory=1 << 50, time=1.7e9 + 1 / 3, uid="u" * 36, allocates=1 << 60)
    longest = longest.model_copy(update={"earlier": (longest.time, longest.memory)})
    full = Ledger(entries={f"{n:0253}": longest for n in range(MOST_ENTRIES)})
    assert len(full.model_dump_json()) < 256 * 1024
    claim = read_claim({"metadata": {"name": "c", "uid": "u"}, "spec": spec(ask("1Gi"))})
    with pytest.raises(GpufracError, match="try again"):
        Draft(full, View(), TARIFF, longest.time).admit(Creation(claim), 1 << 62)


def test_retries_of_a_claim_that_something_else_refuses_are_charged_once():
    world = World(budget=10)
    assert all(world.propose(attempt % 2, 6, name="same") for attempt in range(5))
    assert world.propose(0, 4)
    assert world.propose(1, 1) is None


def test_a_retry_does_not_renew_what_an_earlier_attempt_asked():
    world, held = World(budget=10), []
    for gib in (8, 5, 2, 2, 2, 2):
        assert world.propose(0, gib, name="same")
        held.append(world.entries()["same"]["memory"] // GIB)
        world.now += 40
    assert held == [8, 8, 5, 2, 2, 2]


def test_simultaneous_allocations_cannot_pass_the_budget_together():
    world = World(budget=10)
    claims = [
        world.commit({"metadata": {"name": name}, "spec": spec(ask(device_class="odd"))}) for name in "ab"
    ]
    status = allocation(("gpu-0", "time-slicing"), consumedCapacity={"memory": "6Gi"})

    def refused(replica):
        request = Allocation(read_claim(claims[replica] | {"status": status}))
        return bool(world.ledgers[replica].approve("team", request, world.budget))

    assert [refused(0), refused(1), refused(0)] == [False, True, False]
    world.api.put(claim_path("a"), claims[0] | {"status": status})
    world.catch_up(0)
    world.ledgers[0].tidy("team")
    assert world.entries() == {}
    assert refused(1)


@pytest.mark.parametrize(("undone", "held"), [([0], True), ([1], True), ([1, 0], False)])
def test_undoing_one_attempt_to_allocate_keeps_the_room_of_another(undone, held):
    world = World(budget=10)
    claim = world.commit({"metadata": {"name": "a"}, "spec": spec(ask(device_class="odd"))})
    claim["status"] = allocation(("gpu-0", "time-slicing"), consumedCapacity={"memory": "6Gi"})
    attempts = [Allocation(read_claim(claim)) for _ in range(2)]
    for attempt in attempts:
        assert world.ledgers[0].approve("team", attempt, world.budget) is None
    for number in undone:
        world.ledgers[0].amend("team", lambda draft, refused=attempts[number]: draft.undo(refused))
    assert [each["memory"] for each in world.entries().values()] == ([6 * GIB] if held else [])


def test_a_claim_that_cannot_be_read_stops_its_own_namespace_until_it_goes():
    world = World(budget=10)
    world.commit(world.propose(0, 2))
    world.api.put(claim_path("odd"), {"spec": "of another shape"})
    world.catch_up(0)
    with pytest.raises(GpufracError, match="ResourceClaim odd cannot be read"):
        world.propose(0, 1)
    assert world.accounts[0].watched("others", 0) is not None
    world.api.put(claim_path("odd"), None)
    assert world.propose(0, 8)


def test_a_damaged_ledger_is_rebuilt_and_a_newer_one_is_left_alone():
    world = World(budget=10)
    world.commit(world.propose(0, 6))
    world.api.put(LEASE, {"metadata": {"annotations": {ANNOTATION: "{oops"}}})
    assert [bool(world.propose(1, gib)) for gib in (5, 4)] == [False, True]
    labels = world.api.find(LEASE)["metadata"]["labels"]
    world.api.put(LEASE, {"metadata": {"labels": labels, "annotations": {ANNOTATION: '{"format": 2}'}}})
    catch_up(world.ledgers[1].leases)
    with pytest.raises(GpufracError, match="newer gpufrac"):
        world.propose(1, 1)


def test_the_oldest_pods_that_fit_are_woken_and_an_idle_namespace_is_left_alone():
    def waiting(name, age, template):
        metadata = {"name": name, "uid": name, "creationTimestamp": f"2026-01-0{9 - age}T00:00:00Z"}
        return {
            "metadata": metadata,
            "spec": {"resourceClaims": [{"name": "c", "resourceClaimTemplateName": template}]},
        }

    pods = [
        waiting("new", 1, "4Gi"),
        waiting("huge", 4, "20Gi"),
        waiting("old", 3, "6Gi"),
        waiting("mid", 2, "6Gi"),
    ]
    templates = {
        CLAIM_TEMPLATES.path("team", size): {"spec": {"spec": spec(ask(size))}}
        for size in ("4Gi", "6Gi", "20Gi")
    }
    woken, lists = [], []
    kube = SimpleNamespace(
        items=lambda path, **query: lists.append(path) or pods,
        find=templates.get,
        patch=lambda path, body: woken.append(path.split("/")[-2]),
    )
    waker, draft = Waker(kube, lambda spec, namespace: spec, lambda: 0.0), Draft(Ledger(), View(), TARIFF, 0)

    waker.offer("team", 10 * GIB, draft, TARIFF)
    assert woken == ["old", "new"]
    waker.offer("team", 6 * GIB - MIB, draft, TARIFF)
    assert len(lists) == 1
    # Those two have had their turn, though something else keeps them from their claims.
    waker.offer("team", 6 * GIB, draft, TARIFF)
    assert woken == ["old", "new", "mid"]
