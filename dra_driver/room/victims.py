"""The cheapest set of pods on one node whose going makes up for what a waiting pod is short of.

Cheapest means, in this order: the cheaper reason, the lowest highest priority, the fewest pods, the youngest.
"""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from dra_driver.cluster.holds import Reason
from dra_driver.cluster.pods import Pod
from dra_driver.cluster.snapshot import Node, Share
from dra_driver.room.grounds import Grounds, Rank, reason_of


class Kind(Enum):
    # What a pod frees: of a GPU, by its pool, and of the node, by the resource's name.
    MEMORY = auto()
    SHARES = auto()
    RESOURCE = auto()
    # What its eviction uses up: by a disruption budget's "namespace/name", and by its namespace.
    DISRUPTIONS = auto()
    BORROWED = auto()
    # In place of BORROWED for an idle pod, which no guarantee protects.
    IDLE = auto()

    __hash__ = object.__hash__  # Enum's own is written in Python, and these are the keys of every sum.


Key = tuple[Kind, str]
Amounts = Mapping[Key, int]
# Lower is younger.
Age = tuple[float, str]

# After this many tries for one set, any set will do from which no pod can be spared.
_MOST_TRIES = 300


class Cost(NamedTuple):
    rank: Rank
    pods: int
    # Oldest first.
    ages: tuple[Age, ...]


NOTHING = Cost((-1, 0), 0, ())


class ExhaustedError(Exception):
    """A search has had its share of time."""


@dataclass
class Effort:
    """Bounds a search by steps, not by the clock, so that a snapshot always gives the same plan."""

    steps: int

    def spend(self, steps: int = 1) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise ExhaustedError


@dataclass(frozen=True, eq=False)
class Candidate:
    """A pod, or pods that have a claim in common, which is freed only when they have all gone."""

    pods: tuple[Pod, ...]
    rank: Rank
    age: Age
    frees: Amounts
    uses: Amounts


Victims = tuple[Candidate, ...]


def age_of(pod: Pod) -> Age:
    return -pod.since, pod.uid


def cost_of(victims: Victims) -> Cost:
    if not victims:
        return NOTHING
    worst = max(each.rank[0] for each in victims), max(each.rank[1] for each in victims)
    return Cost(worst, _size(victims), tuple(sorted((each.age for each in victims), reverse=True)))


def candidates_on(
    node: Node, grounds: Grounds, uses: Callable[[Pod], Amounts | None], spared: Container[str] = ()
) -> list[Candidate]:
    """Youngest first. `uses` gives the disruptions that a pod's eviction takes, or None if it is refused."""
    pods, found = {pod.uid: pod for pod in node.pods}, []
    for uids, shares in _groups(share for gpu in node.gpus for share in gpu.shares if share.pod_uids):
        group = tuple(pods[uid] for uid in sorted(uids) if uid in pods and uid not in spared)
        ranks = [ranked for pod in group if (ranked := grounds(pod))]
        used = [each for pod in group if ranks and (each := uses(pod)) is not None]
        if len(ranks) == len(used) == len(uids):
            frees: dict[Key, int] = defaultdict(int)
            for share in shares:
                frees[Kind.MEMORY, share.pool] += share.memory or 0
                frees[Kind.SHARES, share.pool] += 1
            for name, amount in (each for pod in group for each in pod.spec.requests.items()):
                frees[Kind.RESOURCE, name] += amount
            worst = max(each[0] for each in ranks), max(each[1] for each in ranks)
            kind = Kind.IDLE if reason_of(worst) is Reason.IDLE else Kind.BORROWED
            borrowed = {(kind, group[0].namespace): sum(share.memory or 0 for share in shares)}
            found.append(
                Candidate(group, worst, max(map(age_of, group)), dict(frees), _sum([borrowed, *used]))
            )
    return sorted(found, key=lambda each: each.age)


def _groups(shares: Iterable[Share]) -> Iterator[tuple[set[str], list[Share]]]:
    groups: dict[str, tuple[set[str], list[Share]]] = {}
    for share in shares:
        joined = {id(group): group for uid in share.pod_uids if (group := groups.get(uid))}.values()
        merged = set(share.pod_uids).union(*(uids for uids, _ in joined))
        groups |= dict.fromkeys(merged, (merged, [share, *(each for _, held in joined for each in held)]))
    return iter({id(group): group for group in groups.values()}.values())


@dataclass(frozen=True)
class Search:
    # How much the victims may use together. There is no limit on what is not listed.
    limits: Amounts
    effort: Effort
    # Only a set that costs less than this is wanted.
    below: Cost | None = None
    # Whatever refuses a set must refuse every set that contains it.
    accept: Callable[[Victims], bool] = lambda victims: True

    def _allows(self, victims: Victims) -> bool:
        """Once its idle pods have gone, a namespace may have nothing borrowed left for its others to lose."""
        for namespace in {name for each in victims for kind, name in each.uses if kind is Kind.IDLE}:
            used, key = _sum(each.uses for each in victims), (Kind.BORROWED, namespace)
            if key in used and used[key] + used[Kind.IDLE, namespace] > self.limits.get(key, math.inf):
                return False
        return self.accept(victims)

    def cheapest(self, candidates: Sequence[Candidate], short: Amounts) -> Victims | None:
        """`candidates` are youngest first, and every amount in `short` is above zero."""
        self.effort.spend()
        found = self._at_lowest_rank(_helpful(candidates, short, self.limits), short) if short else ()
        return None if found is None or (self.below and cost_of(found) >= self.below) else found

    def _at_lowest_rank(self, candidates: Sequence[Candidate], short: Amounts) -> Victims | None:
        for reason in sorted({each.rank[0] for each in candidates}):
            for priority in sorted({each.rank[1] for each in candidates if each.rank[0] <= reason}):
                if self.below and (reason, priority) > self.below.rank:
                    return None
                allowed = [each for each in candidates if each.rank[0] <= reason and each.rank[1] <= priority]
                most = self.below.pods if self.below and self.below.rank == (reason, priority) else math.inf
                if found := self._fewest(allowed, short, most):
                    return found
        return None

    def _fewest(self, allowed: Sequence[Candidate], short: Amounts, most_pods: float) -> Victims | None:
        total = {key: sum(each.frees.get(key, 0) for each in allowed) for key in short}
        if any(total[key] < amount for key, amount in short.items()):
            return None
        needed = tuple(c for c in allowed if any(total[k] - c.frees.get(k, 0) < n for k, n in short.items()))
        rest, left = _remaining(short, needed), _left(self.limits, needed)
        if min(left.values(), default=0) < 0 or (needed and not self._allows(needed)):
            return None
        if not rest:
            return needed
        optional = _helpful([each for each in allowed if each not in needed], rest, left)
        if not _within_reach(optional, rest, left):
            return None
        tries = Effort(_MOST_TRIES)
        try:
            for pods in range(_least_pods(optional, rest), _size(optional) + 1):
                if _size(needed) + pods > most_pods:
                    break
                if found := self._pick(optional, rest, left, pods, needed, tries):
                    return found
        except ExhaustedError:
            self.effort.spend()
            return self._by_sparing(allowed, short)
        return None

    def _pick(
        self,
        among: Sequence[Candidate],
        short: Amounts,
        left: Amounts,
        pods: int,
        chosen: Victims,
        tries: Effort,
    ) -> Victims | None:
        """At most `pods` more. The oldest is chosen first, and as young as can be."""
        if not short:
            return chosen
        among = _helpful(among, short, left)
        first = bisect.bisect_left(
            range(len(among)), True, key=lambda n: _least_pods(among[: n + 1], short) <= pods
        )
        for at in range(first, len(among)):
            tries.spend()
            self.effort.spend(1 + len(among) // 8)
            pick = (among[at],)
            if _size(pick) <= pods and self._allows(chosen + pick):
                rest, still = _remaining(short, pick), _left(left, pick)
                if found := self._pick(among[:at], rest, still, pods - _size(pick), chosen + pick, tries):
                    return found
        return None

    def _by_sparing(self, allowed: Sequence[Candidate], short: Amounts) -> Victims | None:
        victims = tuple(allowed)
        for spared in reversed(allowed):
            if not _remaining(short, others := tuple(each for each in victims if each is not spared)):
                victims = others
        within = min(_left(self.limits, victims).values(), default=0) >= 0
        return victims if within and self._allows(victims) else None


def _size(candidates: Iterable[Candidate]) -> int:
    return sum(len(each.pods) for each in candidates)


def _sum(amounts: Iterable[Amounts]) -> Amounts:
    total: Counter[Key] = Counter()
    for each in amounts:
        total.update(each)
    return total


def _helpful(candidates: Iterable[Candidate], short: Amounts, left: Amounts) -> list[Candidate]:
    return [
        each
        for each in candidates
        if not each.frees.keys().isdisjoint(short)
        and all(n <= left.get(key, n) for key, n in each.uses.items())
    ]


def _remaining(short: Amounts, victims: Victims) -> Amounts:
    after = ((key, amount - sum(each.frees.get(key, 0) for each in victims)) for key, amount in short.items())
    return {key: amount for key, amount in after if amount > 0}


def _left(limits: Amounts, victims: Victims) -> Amounts:
    return {key: limit - sum(each.uses.get(key, 0) for each in victims) for key, limit in limits.items()}


def _least_pods(candidates: Sequence[Candidate], short: Amounts) -> int:
    """No set of fewer pods makes up for `short`. More than there are, if none does."""
    counts: dict[str, int] = defaultdict(int)
    for key, amount in short.items():
        count = least_count((each.frees.get(key, 0) for each in candidates), amount)
        if count is None:
            return 1 << 30
        counts[key[1]] = max(counts[key[1]], count)
    # A pod on one GPU does nothing for another, so their counts add up.
    pools = {name for kind, name in short if kind is not Kind.RESOURCE}
    if len(pools) < 2:
        return max(counts.values())
    widest = max(sum((Kind.SHARES, pool) in each.frees for pool in pools) for each in candidates)
    return max(*counts.values(), math.ceil(sum(counts[pool] for pool in pools) / widest))


def least_count(amounts: Iterable[int], wanted: int) -> int | None:
    """How many of `amounts` it takes to reach `wanted`, or None if they all fall short."""
    count = 0
    for amount in sorted(amounts, reverse=True):
        if wanted <= 0:
            break
        wanted, count = wanted - amount, count + 1
    return count if wanted <= 0 else None


def _within_reach(candidates: Sequence[Candidate], short: Amounts, left: Amounts) -> bool:
    """False if the limits would allow too little even if pods could be divided. That saves trying sets."""
    by_limit: dict[Key | None, list[Candidate]] = defaultdict(list)
    for each in candidates:
        limited = (key for key, amount in each.uses.items() if amount and key in left)
        by_limit[min(limited, key=lambda key: left[key] / each.uses[key], default=None)].append(each)

    def most(key: Key, limit: Key | None, group: Sequence[Candidate]) -> int:
        total = sum(each.frees.get(key, 0) for each in group)
        if limit is None:
            return total
        return min(total, max(each.frees.get(key, 0) * left[limit] // each.uses[limit] for each in group))

    return all(sum(most(key, *each) for each in by_limit.items()) >= amount for key, amount in short.items())
