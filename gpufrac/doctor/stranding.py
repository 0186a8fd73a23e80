"""Whether pods without a GPU hold the CPU or RAM that idle GPUs would need."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from dra_driver.cluster.pods import LIVE_PODS, read_amounts, read_spec
from dra_driver.devices import PublishedGpu
from dra_driver.kube import PODS, Json, Kube
from dra_driver.sizes import GIB
from dra_driver.wording import counted, some
from gpufrac.doctor.findings import Finding, Status, Unreadable

# What a GPU is taken to need at least, and before any pod has shown what it needs. In thousandths.
_LEAST = {"cpu": 1000, "memory": 1000 * GIB}
_FIX = (
    "Keep such pods off with `kubectl taint nodes NAME nvidia.com/gpu=present:NoSchedule`, and then delete "
    "those that are there so that they are made again elsewhere. Annotated pods tolerate that taint. Pods "
    "with a claim of their own need the toleration."
)


@dataclass(frozen=True, slots=True)
class BoundPod:
    # With its namespace.
    name: str
    node: str
    requests: Mapping[str, int]
    has_claims: bool
    # A DaemonSet's or a static pod, which cannot run elsewhere.
    belongs_to_node: bool = False


def read_bound_pods(kube: Kube) -> list[BoundPod]:
    """Raises ApiError."""
    return [
        read_bound_pod(each) for each in kube.items(PODS.path(), fieldSelector=f"spec.nodeName!=,{LIVE_PODS}")
    ]


def read_bound_pod(pod: Json) -> BoundPod:
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status") or {}
    owners = {each["kind"] for each in metadata.get("ownerReferences", ())}
    return BoundPod(
        f"{metadata['namespace']}/{metadata['name']}",
        spec["nodeName"],
        read_spec(pod).requests,
        bool(spec.get("resourceClaims") or status.get("extendedResourceClaimStatus")),
        bool(owners & {"DaemonSet", "Node"}),
    )


def check_stranding(
    gpus: Sequence[PublishedGpu],
    allocatable: Mapping[str, Mapping[str, str]],
    pods: Sequence[BoundPod] | Unreadable,
) -> Iterator[Finding]:
    """`allocatable` is by node. Says nothing of a cluster whose GPU nodes have no such pods."""
    if isinstance(pods, Unreadable):
        yield pods.skips("stranding")
        return
    on_node: dict[str, list[BoundPod]] = defaultdict(list)
    for pod in pods:
        if pod.node in allocatable:
            on_node[pod.node].append(pod)
    here = [pod for each in on_node.values() for pod in each]
    if not any(map(_is_visitor, here)):
        return
    in_use = sum(gpu.mode is not None for gpu in gpus)
    taken = {resource: _total((pod for pod in here if pod.has_claims), resource) for resource in _LEAST}
    need = {resource: max(least, taken[resource] // (in_use or 1)) for resource, least in _LEAST.items()}

    def served(node: str, idle: int, holders: Collection[BoundPod]) -> int:
        has = read_amounts(allocatable[node])
        free = {name: has[name] - _total(holders, name) for name in need}
        return max(0, min(idle, *(free[name] // need[name] for name in need)))

    stranded = +Counter(
        {
            node: served(node, idle, [pod for pod in on_node[node] if not _is_visitor(pod)])
            - served(node, idle, on_node[node])
            for node, idle in Counter(gpu.node for gpu in gpus if gpu.mode is None).items()
            if node in allocatable
        }
    )
    if not stranded:
        yield Finding("stranding", Status.PASS, "Pods without a GPU leave CPU and RAM for every idle GPU.")
        return
    visitors = [pod for node in stranded for pod in on_node[node] if _is_visitor(pod)]
    largest = max(visitors, key=lambda pod: max(pod.requests.get(name, 0) / need[name] for name in need))
    message = (
        f"Pods without a GPU, such as {largest.name}, leave too little CPU or RAM for "
        f"{counted(stranded.total(), 'idle GPU')}, on {some(sorted(stranded))}. This assumes "
        f"{need['cpu'] / 1000:.3g} CPUs and {need['memory'] / 1000 / GIB:.0f}Gi for each GPU."
    )
    yield Finding("stranding", Status.WARN, message, _FIX, dict(stranded))


def _is_visitor(pod: BoundPod) -> bool:
    return not (pod.has_claims or pod.belongs_to_node)


def _total(pods: Iterable[BoundPod], resource: str) -> int:
    return sum(pod.requests.get(resource, 0) for pod in pods)
