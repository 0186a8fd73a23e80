"""What a plan on a node would cost at the least, going by its GPUs' memory and modes alone.

That is quick to work out, so the planner looks at the most promising nodes first, and stops at the first
that cannot beat the plan that it has.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from dra_driver.cluster.pods import Pod
from dra_driver.cluster.snapshot import Gpu
from dra_driver.names import Mode
from dra_driver.room.grounds import Grounds, Rank
from dra_driver.room.victims import NOTHING, Age, Cost, age_of, least_count

# A mode, and an amount of memory or None for all of a device.
Want = tuple[Mode | None, int | None]


def least_cost(
    gpus: Sequence[Gpu], wants: Collection[Want], count: int, grounds: Grounds, pods: Mapping[str, Pod]
) -> Cost | None:
    """For `count` of `gpus` to take one of `wants` each. None if they cannot."""
    found = [each for gpu in gpus if (each := _on_one(gpu, wants, grounds, pods))]
    if len(found) < count:
        return None
    if not (victims := sum(sorted(each[1] for each in found)[:count])):
        return NOTHING
    if count > 1:  # One pod may be in the way on several of them.
        widths = Counter(uid for gpu in gpus for uid in {u for s in gpu.shares for u in s.pod_uids})
        victims = math.ceil(victims / min(count, max(widths.values())))
    youngest = min(each[2] for each in found if each[2])
    return Cost(sorted(each[0] for each in found)[count - 1], victims, (youngest,))


def _on_one(
    gpu: Gpu, wants: Iterable[Want], grounds: Grounds, pods: Mapping[str, Pod]
) -> tuple[Rank, int, Age | None] | None:
    """The lowest rank, the fewest pods and the youngest pod with which it could take one of `wants`."""
    published = gpu.published
    assert published
    # Each tenant that may go: its rank, memory and shares.
    tenants: dict[str, tuple[Rank, int, int]] = {}
    used, mode = 0, None
    for share in gpu.shares:
        used, mode = used + (share.memory or 0), mode or share.mode
        if share.pod_uids and (pod := pods.get(share.pod_uids[0])) and (rank := grounds(pod)):
            _, memory, shares = tenants.get(pod.uid, (rank, 0, 0))
            tenants[pod.uid] = rank, memory + (share.memory or 0), shares + 1
    outcomes = []
    for wanted_mode, amount in wants:
        short_of_memory = 0 if published.slots else used + (amount or published.memory) - published.memory
        short_of_shares = len(gpu.shares) - (published.max_shares - 1 if mode in (None, wanted_mode) else 0)
        if short_of_memory <= 0 and short_of_shares <= 0:
            return NOTHING.rank, 0, None
        if tenants and (outcome := _to_free(sorted(tenants.values()), short_of_memory, short_of_shares)):
            outcomes.append(outcome)
    if not outcomes:
        return None
    return min(outcomes)[0], min(each[1] for each in outcomes), min(age_of(pods[uid]) for uid in tenants)


def _to_free(tenants: Sequence[tuple[Rank, int, int]], memory: int, shares: int) -> tuple[Rank, int] | None:
    """`tenants` are cheapest first."""
    freed_memory = freed_shares = 0
    for rank, its_memory, its_shares in tenants:
        freed_memory, freed_shares = freed_memory + its_memory, freed_shares + its_shares
        if freed_memory >= memory and freed_shares >= shares:
            for_memory = least_count([each[1] for each in tenants], memory) if memory > 0 else 0
            for_shares = least_count([each[2] for each in tenants], shares) if shares > 0 else 0
            return rank, max(for_memory or 0, for_shares or 0)
    return None
