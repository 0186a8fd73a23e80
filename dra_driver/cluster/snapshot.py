"""The cluster's GPUs and who holds them, at one moment, as far as the user may see."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from dra_driver.cluster.disruption_budgets import DisruptionBudget
from dra_driver.cluster.holds import Hold
from dra_driver.cluster.pods import Pod, read_amounts
from dra_driver.cluster.teams import Teams
from dra_driver.cordons import read_cordons
from dra_driver.devices import (
    GPU_INDEX,
    GPU_UUID,
    PENDING_CHANGE,
    POLICY_PROBLEM,
    PublishedGpu,
    Withheld,
    devices_of,
    read_slice,
    read_withheld,
)
from dra_driver.idleness import Idleness, last_confirmations, read_idleness
from dra_driver.kube import Json
from dra_driver.mig import is_instance
from dra_driver.names import DRIVER, IDLE, NO_GPU, Mode, gpu_of_pool
from dra_driver.shares import allocation_of, node_of, read_grants
from dra_driver.sizes import parse_quantity
from dra_driver.top_ups import read_top_up


@dataclass(frozen=True, slots=True)
class Share:
    namespace: str
    claim: str
    request: str
    pods: tuple[str, ...]
    node: str
    pool: str
    # None if its config is bad, so that it will never run.
    mode: Mode | None
    # None for a slot whose size only the slice tells. Zero for a bad amount, which will never run either.
    memory: int | None
    # The node reports these once it has prepared the claim.
    uuid: str | None = None
    limit: int | None = None
    enforcement: str | None = None
    compute_percent: int | None = None
    pod_group: str | None = None
    device: str = ""
    # Empty unless pods, and only pods, keep its claim allocated.
    pod_uids: tuple[str, ...] = ()
    # Its GPU's, as the node reports it.
    index: int | None = None
    # What its node last said, which may be out of date: ask `idle_since`.
    idleness: Idleness | None = None
    # As its node reports them, if it has resized it. Only `memory` says what is booked.
    resized_from: int | None = None
    resized_to: int | None = None
    # Of a top-up: the name of the claim whose share it adds to. `assemble` makes one share of the two.
    tops_up: str = ""

    def idle_since(self, now: float) -> float | None:
        """None if it is in use, or nobody can tell. Ask a GPU's shares, which `assemble` has confirmed."""
        return self.idleness.since if self.idleness and self.idleness.holds_at(now) else None

    @property
    def holder(self) -> str:
        return ",".join(self.pods) or (
            f"podgroup/{self.pod_group}" if self.pod_group else f"claim/{self.claim}"
        )


@dataclass(frozen=True, slots=True)
class ClaimSummary:
    uid: str
    # Its `spec.devices`, as JSON text that like claims share.
    devices: str
    shares: tuple[Share, ...] = ()
    is_allocated: bool = False
    # The node to which its allocation ties it, if that is one node.
    node: str | None = None
    is_deleted: bool = False


@dataclass(frozen=True, slots=True)
class Taint:
    key: str
    value: str
    effect: str

    def __str__(self) -> str:
        return f"{self.key}={self.value}:{self.effect}" if self.value else f"{self.key}:{self.effect}"

    def tolerated_by(self, tolerations: Iterable[Mapping[str, str]]) -> bool:
        return any(
            each.get("key", "") in ("", self.key)
            and each.get("effect", "") in ("", self.effect)
            and (each.get("operator") == "Exists" or each.get("value", "") == self.value)
            for each in tolerations
        )


def blocking_taints(taints: Iterable[Json]) -> tuple[Taint, ...]:
    return tuple(
        Taint(each["key"], each.get("value", ""), each["effect"])
        for each in taints
        if each["effect"] in ("NoSchedule", "NoExecute")
    )


@dataclass(frozen=True, slots=True)
class Gpu:
    node: str
    pool: str
    # None if it is withdrawn, or its slice cannot be seen.
    published: PublishedGpu | None = None
    # As selectors see it. A GPU's slots differ only in name.
    device: Json = field(default_factory=dict)
    withdrawn: bool = False
    shares: tuple[Share, ...] = ()
    # Why it is withdrawn, or lacks the modes that need MPS, if its plugin says.
    withheld: Withheld | None = None
    # Its one device, or its slots.
    device_names: tuple[str, ...] = ()
    # These two may be known of a GPU that is not published, from its empty slice or from a claim.
    index: int | None = None
    uuid: str | None = None
    # The settings of the policy that it takes once it is idle.
    pending_change: str = ""
    # What is wrong with its node's policy file.
    policy_problem: str = ""
    # Why it cannot be told whether it is tainted.
    doubt: str = ""

    def holding(self, shares: Iterable[Share]) -> "Gpu":
        """As it would be with these shares, once its slice showed their mode."""
        shares = tuple(shares)
        mode = next((share.mode for share in shares if share.mode), None)
        if not self.published or mode is self.published.mode:
            return replace(self, shares=shares)
        attributes = self.device["attributes"] | {"computeMode": {"string": str(mode or IDLE)}}
        device = self.device | {"attributes": attributes}
        return replace(self, shares=shares, published=replace(self.published, mode=mode), device=device)

    @property
    def name(self) -> str:
        return gpu_of_pool(self.pool)

    @property
    def short_title(self) -> str:
        if is_instance(self.name):
            return f"MIG instance {self.name}"
        return f"GPU {self.name if self.index is None else self.index}"

    @property
    def title(self) -> str:
        return f"{self.short_title} of {self.node}"

    @property
    def argument(self) -> str:
        """As `gpufrac cordon` takes it."""
        return self.name if self.index is None or is_instance(self.name) else str(self.index)

    @property
    def taints(self) -> tuple[Taint, ...]:
        return blocking_taints(self.device.get("taints", ()))

    @property
    def mode(self) -> Mode | None:
        """A claim shows it a moment before the slice does."""
        shown = self.published.mode if self.published else None
        return next((share.mode for share in self.shares if share.mode), shown)

    @property
    def allocated(self) -> int:
        return sum(share.memory or 0 for share in self.shares)

    @property
    def free(self) -> int:
        return max(0, self.published.memory - self.allocated) if self.published else 0

    @property
    def free_devices(self) -> list[str]:
        taken = {share.device for share in self.shares}
        return [name for name in self.device_names if name not in taken]

    @property
    def largest_fit(self) -> int:
        """The largest fraction that it would take now, in a mode that it can run."""
        gpu = self.published
        if not gpu or gpu.closed or self.taints or len(self.shares) >= gpu.max_shares:
            return 0
        modes = gpu.offers & {self.mode} if self.mode else gpu.offers
        return self.free if modes - {Mode.WHOLE} else 0


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    # None where the Node cannot be seen.
    ready: bool | None = None
    cordoned: bool = False
    gpus: tuple[Gpu, ...] = ()
    # Why its plugin has found no GPU at all.
    withheld: Withheld | None = None
    # CPU, RAM and the like, in thousandths.
    allocatable: Mapping[str, int] = field(default_factory=dict)
    pods: tuple[Pod, ...] = ()
    # The reason for each of its GPUs' cordons, by name. Only a GPU's slice shows that one is in force.
    cordons: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Snapshot:
    nodes: tuple[Node, ...]
    sees_slices: bool = True
    sees_nodes: bool = True
    sees_all_claims: bool = True
    # For people: what could not be read.
    unseen: tuple[str, ...] = ()
    teams: Teams = field(default_factory=Teams)
    holds: tuple[Hold, ...] = ()
    # The rest, and each node's pods, are read only for making room.
    # Those that have not ended, by UID.
    pods: Mapping[str, Pod] = field(default_factory=dict)
    # By "namespace/name".
    claims: Mapping[str, ClaimSummary] = field(default_factory=dict)
    classes: Mapping[str, Json] = field(default_factory=dict)
    disruption_budgets: Sequence[DisruptionBudget] = ()
    # Of nodes without GPUs too.
    node_labels: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    namespace_labels: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    @property
    def gpus(self) -> list[Gpu]:
        return [gpu for node in self.nodes for gpu in node.gpus]

    @property
    def held_pools(self) -> set[str]:
        return {pool for hold in self.holds for pool in hold.pools}


def read_node(node: Json) -> Node:
    spec, conditions = node.get("spec", {}), node.get("status", {}).get("conditions", ())
    return Node(
        name=node["metadata"]["name"],
        labels=node["metadata"].get("labels", {}),
        taints=blocking_taints(spec.get("taints", ())),
        ready=any(each["type"] == "Ready" and each["status"] == "True" for each in conditions),
        cordoned=bool(spec.get("unschedulable")),
        allocatable=read_amounts(node.get("status", {}).get("allocatable")),
        cordons=read_cordons(node),
    )


def read_gpu(resource_slice: Json) -> Gpu:
    spec, notes = resource_slice["spec"], resource_slice.get("metadata", {}).get("annotations", {})
    node, pool = sys.intern(spec.get("nodeName", "")), sys.intern(spec["pool"]["name"])
    try:
        published, devices = read_slice(resource_slice), devices_of(resource_slice)
        index = int(notes[GPU_INDEX]) if GPU_INDEX in notes else None
    except (KeyError, ValueError, TypeError):  # Another version's slice must not hide the rest.
        return Gpu(node, pool)
    return Gpu(
        node,
        pool,
        published=published,
        device=_compact(devices[0]) if published else {},
        withdrawn=not published,
        withheld=read_withheld(resource_slice),
        device_names=tuple(each["name"] for each in devices),
        index=published.index if published else index,
        uuid=published.uuid if published else notes.get(GPU_UUID),
        pending_change=notes.get(PENDING_CHANGE, ""),
        policy_problem=notes.get(POLICY_PROBLEM, ""),
    )


def _compact(device: Json) -> Json:
    """Thousands of GPUs have most of their attributes, and their capacities, in common."""
    attributes = {name: _shared(json.dumps(value)) for name, value in device["attributes"].items()}
    return device | {"attributes": attributes, "capacity": _shared(json.dumps(device["capacity"]))}


@lru_cache(1024)
def _shared(text: str) -> object:
    return json.loads(text)


def summarise_claim(claim: Json) -> ClaimSummary:
    allocation = allocation_of(claim)
    return ClaimSummary(
        uid=claim["metadata"]["uid"],
        devices=sys.intern(json.dumps(claim.get("spec", {}).get("devices") or {})),
        shares=tuple(read_shares(claim)),
        is_allocated=bool(allocation),
        node=node_of(allocation),
        is_deleted="deletionTimestamp" in claim["metadata"],
    )


def read_shares(claim: Json) -> Iterator[Share]:
    """What an allocated claim holds, with who holds it and what the node reports of it."""
    status = claim.get("status", {})
    # A claim of a PodGroup is reserved for the group, and names none of its pods.
    pods = tuple(each["name"] for each in status.get("reservedFor", ()) if each["resource"] == "pods")
    group = next(
        (each["name"] for each in status.get("reservedFor", ()) if each["resource"] == "podgroups"), None
    )
    uids = tuple(each.get("uid", "") for each in status.get("reservedFor", ()))
    reports = {
        (each["pool"], each["device"], each.get("shareID")): each.get("data", {})
        for each in status.get("devices", ())
        if each["driver"] == DRIVER
    }
    top_up = read_top_up(claim)
    topped = {size.pool: size.request for size in top_up.sizes} if top_up else {}
    for grant in read_grants(allocation_of(claim)):
        report = reports.get((grant.pool, grant.device, grant.share_id), {})
        memory = None if grant.amount is None else grant.memory or 0
        if memory is None and report.get("memoryRequest"):
            memory = parse_quantity(report["memoryRequest"])
        yield Share(
            namespace=sys.intern(claim["metadata"]["namespace"]),
            claim=claim["metadata"]["name"],
            request=topped.get(grant.pool, grant.top_request),
            pods=pods,
            node=grant.node,
            pool=grant.pool,
            mode=grant.mode,
            memory=memory,
            uuid=report.get("uuid"),
            limit=parse_quantity(report["memoryLimit"]) if "memoryLimit" in report else None,
            enforcement=report.get("memoryEnforcement"),
            compute_percent=report.get("computePercent"),
            pod_group=group,
            device=grant.device,
            pod_uids=uids if len(uids) == len(pods) else (),
            idleness=read_idleness(report),
            index=report.get("index"),
            resized_from=memory if "resizedFrom" in report else None,
            resized_to=parse_quantity(report["memoryRequest"]) if "resizedFrom" in report else None,
            tops_up=top_up.claim if top_up else "",
        )


def assemble(nodes: Iterable[Node], gpus: Iterable[Gpu], shares: Iterable[Share]) -> tuple[Node, ...]:
    """The nodes that have GPUs, by name. A GPU that is known only from a claim counts too."""
    by_pool = {gpu.pool: gpu for gpu in gpus}
    held: dict[str, list[Share]] = defaultdict(list)
    for share in with_confirmations(with_top_ups(shares)):
        if share.pool not in by_pool:
            by_pool[share.pool] = Gpu(share.node, share.pool, index=share.index, uuid=share.uuid)
        published = by_pool[share.pool].published
        if published and share.memory is None:
            share = replace(share, memory=published.slot_memory)
        held[share.pool].append(share)

    by_node: dict[str, list[Gpu]] = defaultdict(list)
    for gpu in sorted(by_pool.values(), key=_order):
        tenants = sorted(held[gpu.pool], key=lambda share: (share.namespace, share.pods, share.claim))
        by_node[gpu.node].append(replace(gpu, shares=tuple(tenants)))
    known = {node.name: node for node in nodes}
    return tuple(
        replace(
            known.get(name, Node(name)),
            gpus=tuple(gpu for gpu in each if gpu.name != NO_GPU),
            withheld=next((gpu.withheld for gpu in each if gpu.name == NO_GPU), None),
        )
        for name, each in by_node.items()
    )


def with_top_ups(shares: Iterable[Share]) -> Iterator[Share]:
    """Adds each top-up to its share. Of the two that there are in the middle of a resize, the larger."""
    shares = list(shares)
    by_size = sorted((share for share in shares if share.tops_up), key=lambda share: share.memory or 0)
    top_ups = {(each.namespace, each.tops_up, each.request, each.pool): each for each in by_size}
    for share in shares:
        if top_ups and (
            top_up := top_ups.pop((share.namespace, share.claim, share.request, share.pool), None)
        ):
            share = replace(share, memory=(share.memory or 0) + (top_up.memory or 0))
        if not share.tops_up:
            yield share
    yield from top_ups.values()  # Their pods have just ended.


def with_confirmations(shares: Iterable[Share]) -> Iterator[Share]:
    """Gives each idle share the latest confirmation that its plugin has left on any of them."""
    shares = list(shares)
    latest = last_confirmations(share.idleness for share in shares if share.idleness)
    for share in shares:
        if (idleness := share.idleness) and idleness.confirmed_at != latest[idleness.plugin_run]:
            share = replace(share, idleness=replace(idleness, confirmed_at=latest[idleness.plugin_run]))
        yield share


def with_their_pods(nodes: Iterable[Node], pods: Iterable[Pod]) -> tuple[Node, ...]:
    bound: dict[str, list[Pod]] = defaultdict(list)
    for pod in pods:
        bound[pod.node].append(pod)
    return tuple(replace(node, pods=tuple(bound[node.name])) for node in nodes)


def _order(gpu: Gpu) -> tuple[str, bool, int, str]:
    return gpu.node, gpu.index is None, gpu.index or 0, gpu.pool
