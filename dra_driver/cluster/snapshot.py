"""The cluster's GPUs and who holds them, at one moment, as far as the user may see.

Claims are read without pydantic, because there may be 10,000 of them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from dra_driver.cluster.teams import Teams
from dra_driver.devices import PublishedGpu, Withheld, read_slice, read_withheld
from dra_driver.kube import Json
from dra_driver.names import DRIVER, MEMORY, NO_GPU, Mode, gpu_of_pool
from dra_driver.sizes import parse_quantity

_MODES = {mode.value: mode for mode in Mode}


@dataclass(frozen=True, slots=True)
class Share:
    namespace: str
    claim: str
    request: str
    pods: tuple[str, ...]
    node: str
    pool: str
    mode: Mode
    # None for a slot whose size only the slice tells.
    memory: int | None
    # The node reports these once it has prepared the claim.
    uuid: str | None = None
    limit: int | None = None
    enforcement: str | None = None
    compute_percent: int | None = None
    pod_group: str | None = None

    @property
    def holder(self) -> str:
        return ",".join(self.pods) or (
            f"podgroup/{self.pod_group}" if self.pod_group else f"claim/{self.claim}"
        )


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

    @property
    def name(self) -> str:
        return gpu_of_pool(self.pool)

    @property
    def title(self) -> str:
        return f"GPU {self.published.index if self.published else self.name} of {self.node}"

    @property
    def mode(self) -> Mode | None:
        """A claim shows it a moment before the slice does."""
        if self.shares:
            return self.shares[0].mode
        return self.published.mode if self.published else None

    @property
    def allocated(self) -> int:
        return sum(share.memory or 0 for share in self.shares)

    @property
    def free(self) -> int:
        return max(0, self.published.memory - self.allocated) if self.published else 0

    @property
    def largest_fit(self) -> int:
        """The largest fraction that it would take now, in a mode that it can run."""
        gpu = self.published
        if not gpu or len(self.shares) >= gpu.max_shares or blocking_taints(self.device.get("taints", ())):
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


@dataclass(frozen=True)
class Snapshot:
    nodes: tuple[Node, ...]
    sees_slices: bool = True
    sees_nodes: bool = True
    sees_all_claims: bool = True
    # For people: what could not be read.
    unseen: tuple[str, ...] = ()
    teams: Teams = field(default_factory=Teams)

    @property
    def gpus(self) -> list[Gpu]:
        return [gpu for node in self.nodes for gpu in node.gpus]


def read_node(node: Json) -> Node:
    spec, conditions = node.get("spec", {}), node.get("status", {}).get("conditions", ())
    return Node(
        name=node["metadata"]["name"],
        labels=node["metadata"].get("labels", {}),
        taints=blocking_taints(spec.get("taints", ())),
        ready=any(each["type"] == "Ready" and each["status"] == "True" for each in conditions),
        cordoned=bool(spec.get("unschedulable")),
    )


def read_gpu(resource_slice: Json) -> Gpu:
    spec = resource_slice["spec"]
    gpu = Gpu(spec.get("nodeName", ""), spec["pool"]["name"])
    try:
        published = read_slice(resource_slice)
    except (KeyError, ValueError, TypeError):  # Another version's slice must not hide the rest.
        return gpu
    device = spec["devices"][0] if published else {}
    return Gpu(gpu.node, gpu.pool, published, device, not published, withheld=read_withheld(resource_slice))


def read_shares(claim: Json) -> Iterator[Share]:
    """Admin access holds nothing, so it is left out."""
    status = claim.get("status", {})
    allocation = status.get("allocation", {})
    devices = allocation.get("devices", {})
    # A claim of a PodGroup is reserved for the group, and names none of its pods.
    pods = tuple(each["name"] for each in status.get("reservedFor", ()) if each["resource"] == "pods")
    group = next(
        (each["name"] for each in status.get("reservedFor", ()) if each["resource"] == "podgroups"), None
    )
    reports = {
        (each["pool"], each["device"], each.get("shareID")): each.get("data", {})
        for each in status.get("devices", ())
        if each["driver"] == DRIVER
    }
    for result in devices.get("results", ()):
        if result["driver"] != DRIVER or result.get("adminAccess"):
            continue
        report = reports.get((result["pool"], result["device"], result.get("shareID")), {})
        memory = result.get("consumedCapacity", {}).get(MEMORY) or report.get("memoryRequest")
        yield Share(
            namespace=claim["metadata"]["namespace"],
            claim=claim["metadata"]["name"],
            request=result["request"].partition("/")[0],
            pods=pods,
            node=_node_of(allocation) or result["pool"].partition("/")[0],
            pool=result["pool"],
            mode=_mode_of(devices.get("config", ()), result["request"]),
            memory=parse_quantity(memory) if memory else None,
            uuid=report.get("uuid"),
            limit=parse_quantity(report["memoryLimit"]) if "memoryLimit" in report else None,
            enforcement=report.get("memoryEnforcement"),
            compute_percent=report.get("computePercent"),
            pod_group=group,
        )


def _node_of(allocation: Json) -> str | None:
    for term in allocation.get("nodeSelector", {}).get("nodeSelectorTerms", ()):
        for requirement in term.get("matchFields", ()):
            return str(requirement["values"][0])
    return None


def _mode_of(config: Iterable[Json], request: str) -> Mode:
    """The class's entries come first, and a claim may not contradict them."""
    for entry in config:
        opaque, requests = entry.get("opaque", {}), entry.get("requests")
        covers = not requests or request in requests or request.partition("/")[0] in requests
        if covers and opaque.get("driver") == DRIVER:
            written = str(opaque["parameters"].get("computeMode")).strip().lower()
            if written in _MODES:
                return _MODES[written]
    return Mode.TIME_SLICING


def assemble(nodes: Iterable[Node], gpus: Iterable[Gpu], shares: Iterable[Share]) -> tuple[Node, ...]:
    """The nodes that have GPUs, by name. A GPU that is known only from a claim counts too."""
    by_pool = {gpu.pool: gpu for gpu in gpus}
    held: dict[str, list[Share]] = defaultdict(list)
    for share in shares:
        if share.pool not in by_pool:
            by_pool[share.pool] = Gpu(share.node, share.pool)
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


def _order(gpu: Gpu) -> tuple[str, bool, int, str]:
    return gpu.node, gpu.published is None, gpu.published.index if gpu.published else 0, gpu.pool
