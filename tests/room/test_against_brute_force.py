"""The planner on random small clusters, against trying every set of pods by rules that are written afresh."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass

from dra_driver.cluster.holds import Reason
from dra_driver.cluster.node_filters import Volumes
from dra_driver.room.defragmenting import defragment
from tests.room.worlds import World

SEEDS = range(480)
MODES = ("time-slicing", "time-slicing", "time-slicing", "sm-sharing")
TEAMS = ("a", "b", "c")


@dataclass
class Tenant:
    """A claim, and the pods that use it."""

    names: list
    node: str
    # The GPU's index and the size.
    shares: list
    mode: str
    namespace: str
    priority: int
    cpu: int
    age: int
    app: str
    is_idle: bool = False

    @property
    def memory(self):
        return sum(size for _, size in self.shares)


class Case:
    def __init__(self, seed, owner="", fullness=9):
        self.random = pick = random.Random(seed)
        kinds = [{}, {}, {}, {"shares": 2}, {"slots": 4}]
        self.gpus = {f"n{at}": pick.choices(kinds, k=pick.randint(1, 3)) for at in range(pick.randint(1, 3))}
        self.guarantees = {name: pick.choice([0, 40, 80, 160]) for name in TEAMS if pick.random() < 0.5}
        self.allowed = {name: pick.randint(0, 2) for name in TEAMS}
        self.tenants, self.owner = [], owner
        ages = iter(pick.sample(range(1000), 100))
        for node in self.gpus:
            for number in range(fullness):
                tenant = self.draw(f"{node}-{number}", next(ages), priority=pick.choice([0, 0, 1, 2, 5]))
                if not owner and pick.random() < 0.1:
                    tenant.names.append(f"{node}-{number}-twin")
                if found := self.fits(tenant, node, self.tenants):
                    tenant.node, tenant.shares = node, pick.choice(found)
                    self.tenants.append(tenant)

    def draw(self, name, age, priority, sizes=(10, 10, 20, 20, 30, 40)):
        pick = self.random
        mode = "whole" if pick.random() < 0.1 else pick.choice(MODES)
        shares = [
            (None, None if mode == "whole" else pick.choice(sizes)) for _ in range(pick.choice([1, 1, 1, 2]))
        ]
        app = pick.choice(["protected", "free", "free"])
        return Tenant(
            [name], "", shares, mode, pick.choice(TEAMS), priority, pick.choice([0, 1, 1, 3]), age, app
        )

    def fits(self, pod, node, tenants):
        """Each way to place `pod` on distinct GPUs of `node`."""
        here = [each for each in tenants if each.node == node]
        if sum(each.cpu * len(each.names) for each in (pod, *here)) > 8:
            return []
        ways = []
        for indices in itertools.permutations(range(len(self.gpus[node])), len(pod.shares)):
            way = [
                (at, self.takes(node, at, pod.mode, size, here))
                for at, (_, size) in zip(indices, pod.shares, strict=True)
            ]
            ways += [way] if all(size for _, size in way) else []
        return ways

    def takes(self, node, index, mode, size, tenants):
        kind = self.gpus[node][index]
        held = [(each.mode, amount) for each in tenants for at, amount in each.shares if at == index]
        device = 80 // kind.get("slots", 1)
        amount = device if "slots" in kind or size is None else size
        has_room = (size or 0) <= device and sum(n for _, n in held) + amount <= 80
        return has_room and len(held) < kind.get("shares", 48) and {m for m, _ in held} <= {mode} and amount

    def world(self, *waiters):
        world = World(**self.gpus)
        for name in TEAMS:
            world.team(name, f"{self.guarantees[name]}Gi" if name in self.guarantees else None, idle="1s")
            world.protect("protected", self.allowed[name], name)
        for each in (*self.tenants, *waiters):
            fields = {key: getattr(each, key) for key in ("namespace", "priority", "cpu", "age", "app")}
            if each.node:
                world.running(
                    each.names[0], each.node, *each.shares, mode=each.mode, owner=self.owner, **fields
                )
            else:
                world.waiting(each.names[0], *(size for _, size in each.shares), mode=each.mode, **fields)
            if each.is_idle:
                world.idle(each.names[0], 60)
            for twin in each.names[1:]:
                world.sharing(twin, each.names[0], **fields)
        return world

    def held(self, namespace, tenants=None):
        return sum(
            each.memory
            for each in (self.tenants if tenants is None else tenants)
            if each.namespace == namespace
        )

    def cost(self, waiter, node, victims):
        """None if the rules forbid it, or the waiter would not then fit."""
        staying = [each for each in self.tenants if each not in victims]
        disrupted = Counter(v.namespace for v in victims for _ in v.names if v.app == "protected")
        if any(count > self.allowed[name] for name, count in disrupted.items()):
            return None
        busy = [each for each in victims if not each.is_idle]
        others = {each.namespace for each in busy} - {waiter.namespace}
        if any(self.held(name, staying) < self.guarantees.get(name, 0) for name in others):
            return None
        costs = []
        for way in self.fits(waiter, node, staying):
            wanted = self.held(waiter.namespace) + sum(size for _, size in way)
            is_owed = wanted <= self.guarantees.get(waiter.namespace, -1)
            losers = [v for v in busy if not (is_owed and v.namespace in others & self.guarantees.keys())]
            if all(each.priority < waiter.priority for each in losers):
                ages = sorted((each.age for each in victims), reverse=True)
                highest = max((each.priority for each in victims), default=-1)
                costs.append(
                    (bool(losers), bool(busy), highest, sum(len(each.names) for each in victims), ages)
                )
        return min(costs, default=None)

    def least_cost(self, waiter):
        on = {node: [each for each in self.tenants if each.node == node] for node in self.gpus}
        costs = (
            self.cost(waiter, node, victims)
            for node, here in on.items()
            for count in range(len(here) + 1)
            for victims in itertools.combinations(here, count)
        )
        return min(filter(None, costs), default=None)

    def victims_of(self, hold):
        names = {each.name for each in hold.victims}
        victims = [each for each in self.tenants if each.names[0] in names]
        assert names == {name for each in victims for name in each.names}
        return victims

    def settle(self, pod, booking):
        """Puts `pod` where it is booked, which has to be a place that it fits."""
        way = [(int(each.pool[-1]), each.memory >> 30) for each in booking.places]
        assert way in self.fits(pod, booking.node, self.tenants)
        pod.node, pod.shares = booking.node, way
        self.tenants.append(pod)

    def evict(self, victims):
        for each in victims:
            self.tenants.remove(each)
            each.node = ""


def test_the_plan_is_the_cheapest_that_the_rules_allow():
    seen = Counter()
    for seed in SEEDS:
        case = Case(seed)
        waiter = case.draw("waiter", 0, case.random.choice([0, 1, 3, 9, 9]), sizes=(20, 40, 60, 70))
        if seed % 2:
            case.guarantees = {name: case.random.choice([0, 0, 30]) for name in TEAMS}
            case.guarantees[waiter.namespace] = case.held(waiter.namespace) + case.random.choice(
                [40, 80, 160]
            )
        for each in case.tenants if seed % 3 == 0 else ():
            each.is_idle = each.age > 0 and case.random.random() < 0.4
        hold = case.world(waiter).planner("waiter").cheapest()
        found = hold and case.cost(waiter, hold.waiter.node, case.victims_of(hold))
        assert (seed, found) == (seed, case.least_cost(waiter))
        seen[hold and hold.reason] += 1
        if hold:
            seen["several"] += len(hold.victims) > 2
            case.evict(case.victims_of(hold))
            case.settle(waiter, hold.waiter)
    assert all(
        seen[each] >= 10
        for each in (None, Reason.FREED, Reason.IDLE, Reason.RECLAIM, Reason.PRIORITY, "several")
    ), seen


def test_victims_that_come_back_never_start_a_loop_of_evictions():
    evictions = 0
    for seed in SEEDS[:60]:
        case = Case(seed)
        case.guarantees = {name: case.random.choice([0, 40, 80]) for name in TEAMS}
        waiting = [case.draw(f"new-{at}", at, case.random.choice([0, 1, 9])) for at in range(4)]
        for _ in range(40):
            for pod in waiting:
                pod.names = pod.names[:1]
            world = case.world(*waiting)
            plans = ((pod, world.planner(pod.names[0]).cheapest()) for pod in waiting)
            pod, hold = next(((pod, hold) for pod, hold in plans if hold), (None, None))
            if not hold:
                break
            victims = case.victims_of(hold)
            case.evict(victims)
            case.settle(pod, hold.waiter)
            waiting = [*(each for each in waiting if each is not pod), *victims]
            evictions += len(victims)
        else:
            raise AssertionError(f"seed {seed} never comes to rest")
    assert evictions > 50


def test_plans_made_one_after_another_never_promise_the_same_room_twice():
    served = 0
    for seed in SEEDS[:100]:
        case = Case(seed)
        waiters = [case.draw(f"new-{at}", at, 9) for at in range(4)]
        world, plans = case.world(*waiters), []
        for pod in waiters:
            if hold := world.planner(pod.names[0]).cheapest():
                world.holds.append(hold)
                plans.append((pod, hold))
        victims = [each for _, hold in plans for each in case.victims_of(hold)]
        disrupted = Counter(v.namespace for v in victims for _ in v.names if v.app == "protected")
        assert all(count <= case.allowed[name] for name, count in disrupted.items())
        case.evict(victims)
        for pod, hold in plans:
            case.settle(pod, hold.waiter)
        served += len(plans) > 1
    assert served > 30


def test_after_the_moves_of_defrag_every_pod_has_room_and_something_is_gained():
    seen = Counter()
    for seed in SEEDS:
        case = Case(seed, owner="ReplicaSet", fullness=4)
        waiters = [case.draw("waiter", 0, 9, sizes=(60, 70))] if seed % 2 else []
        outlook = case.world(*waiters).outlook()
        for hold in defragment(outlook, lambda pod: Volumes()):
            movers = {each.names[0]: each for each in case.victims_of(hold)}
            in_use = {(each.node, at) for each in case.tenants for at, _ in each.shares}
            case.evict(movers.values())
            for booking in hold.bookings:
                case.settle(movers.pop(booking.name) if booking.replaces else waiters[0], booking)
            assert not movers
            if not waiters:
                assert {(each.node, at) for each in case.tenants for at, _ in each.shares} < in_use
            seen[bool(hold.waiter)] += 1
    assert min(seen[True], seen[False]) >= 10, seen
