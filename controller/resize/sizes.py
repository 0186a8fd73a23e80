"""The size that a container is to have, or why it cannot have it. Nothing here makes an API call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dra_driver.cluster.pods import read_pod
from dra_driver.cluster.snapshot import Share, read_shares
from dra_driver.devices import PublishedGpu
from dra_driver.errors import GpufracError
from dra_driver.kube import Json
from dra_driver.names import Burst, Enforcement, Mode
from dra_driver.resize_annotations import Ask
from dra_driver.shares import Grant, allocation_of, read_grants
from dra_driver.sizes import format_size
from dra_driver.top_ups import Cause, Size, TopUp
from dra_driver.wording import comparable, some

_START_ANEW = "Create the pod again with the size that it needs"


class RefusedError(GpufracError):
    def __init__(self, cause: Cause, message: str, *, may_pass: bool = False) -> None:
        """`may_pass` says that it may only be too early, for a pod that is starting."""
        super().__init__(comparable(message))
        self.cause, self.may_pass = cause, may_pass


@dataclass(frozen=True)
class Holding:
    """A container's shares, as allocated and as its node reports them."""

    pod_uid: str
    container: str
    claim: Json
    shares: Sequence[tuple[Grant, Share]]
    # Kueue or Volcano, if it has charged the pod's first size to a queue's quota.
    queue: str = ""


def find_holding(pod: Json, container: str, find_claim: Callable[[str], Json | None]) -> Holding:
    """Raises RefusedError."""
    containers = {
        each["name"]: each for each in (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"])
    }
    if container not in containers:
        raise RefusedError(
            Cause.INVALID, f"the pod has no container {container[:63]!r}, only {some(containers)}"
        )
    extended = (pod["status"].get("extendedResourceClaimStatus") or {}).get("requestMappings", ())
    uses = [
        *(
            (each["name"], each.get("request"))
            for each in containers[container].get("resources", {}).get("claims", ())
        ),
        *(("", each["requestName"]) for each in extended if each["containerName"] == container),
    ]
    found, summary = [], read_pod(pod)
    queue = (
        "Kueue" if summary.is_queued_by_kueue else "Volcano" if summary.spec.scheduler == "volcano" else ""
    )
    for entry in summary.claims:
        requests = {request for name, request in uses if name == entry.name}
        if requests and entry.claim and (claim := find_claim(entry.claim)):
            pairs = zip(read_grants(allocation_of(claim)), read_shares(claim), strict=True)
            if shares := [pair for pair in pairs if requests & {None, pair[1].request}]:
                found.append(Holding(pod["metadata"]["uid"], container, claim, shares, queue))
    if not found:
        raise RefusedError(
            Cause.NOT_RESIZABLE, f"container {container} has no share of a GPU", may_pass=bool(uses)
        )
    if len(found) > 1:
        raise RefusedError(
            Cause.NOT_RESIZABLE,
            f"container {container} has shares from {len(found)} claims, and a resize changes only "
            "one: put its requests in one claim",
        )
    return found[0]


def plan_top_up(
    holding: Holding, ask: Ask, in_force: TopUp | None, gpu_in: Callable[[str], PublishedGpu | None]
) -> TopUp | None:
    """None if the container has that size already. Raises RefusedError."""
    before, after = [], []
    for grant, share in holding.shares:
        gpu = _resizable_gpu(holding, grant, share, gpu_in(grant.pool))
        before.append((in_force and in_force.size_of(grant.share_id)) or _first_size(grant, share))
        after.append(_resized(before[-1], ask, grant, gpu))
    if after == before:
        return None
    if holding.queue and any(size.extra for size in after):
        why = (
            f"{holding.queue} has charged its first size to a queue, and would not count more. {_START_ANEW}"
        )
        raise RefusedError(Cause.FORBIDDEN, why)
    return TopUp(
        generation=in_force.generation + 1 if in_force else 1,
        pod_uid=holding.pod_uid,
        container=holding.container,
        claim=holding.claim["metadata"]["name"],
        claim_uid=holding.claim["metadata"]["uid"],
        mode=holding.shares[0][0].config().mode,
        sizes=tuple(after),
        grows=any(new.memory > old.memory for old, new in zip(before, after, strict=True)),
        asked=ask.written,
    )


def describe(sizes: Sequence[Size]) -> str:
    texts = (
        f"a request of {format_size(each.memory)} and a limit of {format_size(each.limit)}" for each in sizes
    )
    return some(texts) + (f", on {len(sizes)} GPUs" if len(sizes) > 1 else "")


def present_sizes(holding: Holding, in_force: TopUp | None) -> Sequence[Size]:
    return in_force.sizes if in_force else [_first_size(*each) for each in holding.shares]


def _first_size(grant: Grant, share: Share) -> Size:
    memory = grant.memory or 0
    return Size(
        share_id=grant.share_id or "",
        request=grant.top_request,
        device=grant.device,
        pool=grant.pool,
        first_memory=memory,
        memory=memory,
        limit=share.limit or memory,
    )


def _resizable_gpu(holding: Holding, grant: Grant, share: Share, gpu: PublishedGpu | None) -> PublishedGpu:
    if share.mode is Mode.WHOLE:
        why = f"it has a whole device, and only a fraction can be resized. {_START_ANEW}"
    elif not (grant.share_id and grant.memory):
        why = f"it has a slot, whose size the node's policy fixes. {_START_ANEW}"
    elif sum(other.pool == grant.pool for other, _ in holding.shares) > 1:
        why = f"it has several shares of {grant.pool}, which add up to one limit. {_START_ANEW}"
    elif share.pod_uids != (holding.pod_uid,):
        why = f"its ResourceClaim {share.claim} is not this pod's alone: give the pod a claim of its own"
    elif gpu is None:
        why = f"{grant.pool} is not published at present: `gpufrac status` says why"
    elif not share.limit:
        why = f"its node has not reported on ResourceClaim {share.claim}: see the pod's events, and try again"
        raise RefusedError(Cause.NOT_RESIZABLE, why, may_pass=True)
    elif share.enforcement != Enforcement.CGROUP:
        why = (
            f"the driver on {gpu.node} cannot change a running container's limit, which takes r615 or later "
            f"and cgroup v2. {_START_ANEW}"
        )
    elif not gpu.resizable:
        why = f"the plugin on {gpu.node} is too old to resize a share: ask an administrator to upgrade it"
    else:
        return gpu
    raise RefusedError(Cause.NOT_RESIZABLE, why)


def _resized(old: Size, ask: Ask, grant: Grant, gpu: PublishedGpu) -> Size:
    """A limit that is not asked for goes with the request, unless it is above it already."""
    memory = ask.request or old.memory
    limit = ask.limit or (max(old.limit, memory) if old.limit > old.memory else memory)
    config, where = grant.config(), f"GPU {gpu.index} of {gpu.node}"
    if memory < old.first_memory:
        raise RefusedError(
            Cause.BELOW_FIRST_SIZE,
            f"{format_size(memory)} is below the {format_size(old.first_memory)} that it started with, which "
            f"stays allocated for as long as the pod runs. {_START_ANEW}",
        )
    if limit < memory:
        raise RefusedError(
            Cause.INVALID,
            f"the limit of {format_size(limit)} is below its request of {format_size(memory)}: lower both",
        )
    if limit > gpu.memory:
        raise RefusedError(Cause.NO_ROOM, f"{where} has only {format_size(gpu.memory)} in all: ask for less")
    if (ceiling := config.from_class.limit_on(gpu.memory)) and limit > ceiling:
        raise RefusedError(
            Cause.FORBIDDEN, f"its DeviceClass allows a share {format_size(ceiling)} at most: ask for less"
        )
    if limit > memory and not gpu.burst.covers(config.mode):
        who = "no share" if gpu.burst is Burst.NONE else "only an sm-sharing share"
        raise RefusedError(
            Cause.FORBIDDEN,
            f"on {where}, {who} may have a limit above its request: raise the request instead",
        )
    if memory > old.memory and (gpu.closed or gpu.fault):
        raise RefusedError(Cause.NO_ROOM, f"{where} is {gpu.closed or 'unhealthy'}, so no share grows on it")
    return old.model_copy(update={"memory": memory, "limit": limit})
