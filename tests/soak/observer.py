"""Watches a soak from outside the product: the driver's state, the API's claims, and containers' probes."""

import re
from collections import defaultdict

from tests.soak.workloads import CAPACITY

MIB = 1 << 20


def pod_of(process):
    return re.search(r"pod([0-9a-f-]{36})", process["cgroup"])[1]


def in_driver(state, kinds):
    """What is wrong in one look at the driver. `kinds` gives the Kind of each pod, by UID."""
    limits = {(limit["cgroup"], limit["gpu"]): limit for limit in state["limits"]}
    tenants = defaultdict(dict)
    for process in state["processes"]:
        if (kind := kinds.get(pod_of(process))) is None:
            continue
        for gpu in process["memory"]:
            tenants[gpu][process["cgroup"]] = (kind.mode, kind.request)
            limit = limits.get((process["cgroup"], gpu))
            found = limit and (limit["soft"] // MIB, limit["hard"] // MIB)
            if kind.mode != "whole" and found not in (
                (kind.request, kind.limit),
                (kind.request, kind.request),
            ):
                yield f"a {kind.name} container ran on {gpu} with the limits {found}"
    for gpu, containers in tenants.items():
        yield from _sharing(f"in the driver, {gpu}", containers.values())


def in_claims(claims):
    tenants = defaultdict(list)
    for claim in claims:
        devices = claim["status"].get("allocation", {}).get("devices", {})
        for result in devices.get("results", []):
            mode = devices["config"][0]["opaque"]["parameters"]["computeMode"]
            amount, unit = re.fullmatch(r"(\d+)([MG])i", result["consumedCapacity"]["memory"]).groups()
            tenants[result["pool"]].append((mode, int(amount) * (1024 if unit == "G" else 1)))
    for gpu, shares in tenants.items():
        yield from _sharing(f"in the API, {gpu}", shares)


def in_probes(lines):
    """gpu-alloc exits 0 only if it got more than the container's limit."""
    for name, mode, status in map(str.split, lines):
        if status == "0" and mode != "whole":
            yield f"a container of {name} allocated past its limit as it started"


def _sharing(where, shares):
    if len(modes := sorted({mode for mode, _ in shares})) > 1:
        yield f"{where} mixed {' and '.join(modes)}"
    if (total := sum(request for _, request in shares)) > CAPACITY:
        yield f"{where} was booked to {total}Mi"
