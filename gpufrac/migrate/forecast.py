"""The GPUs that a cluster will offer once all its nodes have moved."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from controller.translation.claims.fleet import Fleet, GpuNode
from controller.translation.requests.gpu_names import is_gpu_name, is_other_vendors
from dra_driver.devices import GpuKind
from dra_driver.kube import Json
from dra_driver.mig import profile_of_resource
from dra_driver.policy import GpuFacts, Policy
from dra_driver.sizes import MIB

# GPU Feature Discovery's label has the whole memory, of which the driver keeps about this much.
_RESERVED = 512 * MIB
_STEP = 100 * MIB
_MOST_GPUS = 64


def forecast(published: Fleet, nodes: Sequence[Json], policy: Policy) -> Fleet | None:
    """None if some GPU node tells too little: a pod would be called blocked that only that node can hold."""
    moved = {node.name for node in published.nodes}
    expected = list(published.nodes)
    for node in nodes:
        name, labels = node["metadata"]["name"], node["metadata"].get("labels") or {}
        resources = (node.get("status") or {}).get("allocatable") or {}
        has_gpus = "nvidia.com/gpu.count" in labels or any(
            is_gpu_name(each) and not is_other_vendors(each) and amount != "0"
            for each, amount in resources.items()
        )
        if has_gpus and name not in moved:
            if (gpus := _gpus_of(labels, policy)) is None:
                return None
            # The node does not say how large they are, and nothing asks for an instance by its size.
            gpus.update(
                {
                    GpuKind(MIB, offers=frozenset(), slots=1, profile=profile): int(amount)
                    for each, amount in resources.items()
                    if (profile := profile_of_resource(each)) and amount.isdecimal()
                }
            )
            expected.append(GpuNode(name, labels, gpus))
    return replace(published, nodes=expected, reservations=published.reservations or policy.reservations)


def _gpus_of(labels: Mapping[str, str], policy: Policy) -> Counter[GpuKind] | None:
    count, memory, product = (
        labels.get(f"nvidia.com/gpu.{each}", "") for each in ("count", "memory", "product")
    )
    if not (count.isdecimal() and memory.isdecimal()) or any(rule.match.uuids for rule in policy.rules):
        return None
    product = product.removesuffix("-SHARED") or "GPU"
    facts = [GpuFacts(index, f"GPU-{index}", product) for index in range(min(int(count), _MOST_GPUS))]
    return Counter(
        GpuKind(
            memory=offered,
            product=product,
            tier=sharing.tier,
            offers=sharing.modes,
            slots=sharing.replicas,
            resource_name=sharing.resource_name,
            reserved=sharing.reserved,
        )
        for sharing in policy.resolve(facts, labels).values()
        if (offered := (int(memory) * MIB - _RESERVED - sharing.headroom) // _STEP * _STEP) > 0
        if not sharing.exclude
    )
