"""What must hold of every GPU at every moment, as pure functions that yield each violation in words."""

import re
from collections import defaultdict

from tests.soak.workloads import CAPACITY

MIB = 1 << 20
_TAKEN_BACK = 810


def pod_of(process):
    return re.search(r"pod([0-9a-f-]{36})", process["cgroup"])[1]


def got_its_memory(process):
    """A burst can be taken back between two looks, and then only the error shows that there was one."""
    return sum(process["memory"].values()) > 1024 * MIB or process["error"] == _TAKEN_BACK


def right_sizes(life):
    """Each request and limit that its container may have now."""
    first = life.kind.request, life.kind.limit
    asked = [(each.state, (each.request, each.limit)) for each in life.resizes]
    present = next((size for state, size in reversed(asked) if state == "Done"), first)
    sizes = {present}
    for size in (size for state, size in asked if not state):
        # A resize goes by way of the larger of each figure, which a plugin's death can bring to light.
        sizes |= {size, tuple(map(max, size, present))}
    if life.deleted or life.ending:  # Its top-up goes with the pod's object, which may be before it ends.
        sizes.add(first)
    # After the MPS daemon's death, a container may be held to its request.
    return sizes | {(request, request) for request, _ in sizes}


def in_driver(state, lives, sizes):
    """`lives` and their right `sizes` are by the pod's UID."""
    limits = {(limit["cgroup"], limit["gpu"]): limit for limit in state["limits"]}
    tenants = defaultdict(dict)
    for process in state["processes"]:
        if (life := lives.get(uid := pod_of(process))) is None:
            continue
        for gpu in process["memory"]:
            limit = limits.get((process["cgroup"], gpu))
            found = limit and (limit["soft"] // MIB, limit["hard"] // MIB)
            if life.kind.is_fraction and found not in sizes[uid]:
                yield f"{life} ran on {gpu} with the limits {found}, not one of {sorted(sizes[uid])}"
            request = (found[0] if found else life.kind.request) if life.kind.is_fraction else CAPACITY
            tenants[process["mig_device"] or gpu][process["cgroup"]] = life.kind.mode, request
    for gpu, containers in tenants.items():
        yield from _sharing(f"in the driver, {gpu}", containers.values())


def in_claims(claims):
    """A top-up takes the place of the one before it, so only the larger of a pod's two counts."""
    tenants = defaultdict(dict)
    for claim in claims:
        for pool, amount in claim.shares.items():
            _, other = tenants[pool].get(key := (claim.pod, claim.role), ("", 0))
            tenants[pool][key] = claim.mode, max(amount, other)
    for pool, shares in tenants.items():
        yield from _sharing(f"in the API, {pool}", shares.values())


def in_probes(lines):
    """gpu-alloc exits 0 only if it got more than the container's limit."""
    for name, mode, status in map(str.split, lines):
        if status == "0" and mode != "whole":
            yield f"a container of {name} allocated past its limit as it started"


def past_cordon(lives, pool, closed):
    """`closed` is a moment by which every scheduler knows of the cordon, which still stands."""
    for life in lives:
        if life.created > closed and pool in life.devices:
            yield f"{life} was placed on {pool}, which was cordoned"


def _sharing(where, shares):
    if len(modes := sorted({mode for mode, _ in shares})) > 1:
        yield f"{where} mixed {' and '.join(modes)}"
    if (total := sum(request for _, request in shares)) > CAPACITY:
        yield f"{where} was booked to {total}Mi"
