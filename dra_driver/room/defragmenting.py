"""The moves that `gpufrac defrag` proposes: for pods that wait, or else to leave whole GPUs free."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from dra_driver.claim_specs import MOST_DEVICES
from dra_driver.cluster.holds import Hold
from dra_driver.cluster.node_filters import Volumes
from dra_driver.cluster.pods import Pod
from dra_driver.cluster.snapshot import Gpu
from dra_driver.room.bookings import without
from dra_driver.room.grounds import for_move
from dra_driver.room.moves import Rehousing
from dra_driver.room.outlook import Outlook
from dra_driver.room.planner import Planner, disruptions_in, limits_on, make_hold
from dra_driver.room.victims import Effort, ExhaustedError, Kind, Search, candidates_on

_STEPS_A_GPU = 12_000


def defragment(outlook: Outlook, volumes_of: Callable[[Pod], Volumes]) -> list[Hold]:
    """Each plan counts on those before it, and `outlook` is left as it would be after them all."""
    return list(_for_waiting_pods(outlook, volumes_of)) or list(_to_free_gpus(outlook))


def _for_waiting_pods(outlook: Outlook, volumes_of: Callable[[Pod], Volumes]) -> Iterator[Hold]:
    hopeless = set()
    for pod in outlook.waiting():
        if (like := outlook.likeness(pod)) not in hopeless:
            if hold := Planner(outlook, pod, volumes_of(pod)).cheapest(losses=False, moves=True):
                outlook.honour(hold)
                if hold.victims:
                    yield hold
            else:
                hopeless.add(like)


def _to_free_gpus(outlook: Outlook) -> Iterator[Hold]:
    """The emptiest first. Their pods go only to GPUs in use, and none is moved twice."""
    gpus = [gpu for node in outlook.nodes.values() for gpu in node.gpus if gpu.shares and gpu.free]
    rehousing = None
    for gpu in sorted(gpus, key=lambda gpu: (gpu.allocated, len(gpu.shares), gpu.pool)):
        rehousing = rehousing or Rehousing(outlook, lambda gpu: bool(gpu.shares))
        if hold := _empty(outlook, gpu, rehousing):
            outlook.honour(hold)
            rehousing = None
            yield hold


def empty_again(outlook: Outlook, hold: Hold) -> Hold | None:
    """What is still possible of a plan to empty a GPU, with the same GPUs and no other victims."""
    gpu = next((gpu for gpu in outlook.snapshot.gpus if gpu.pool == hold.empties), None)
    again = gpu and _empty(
        outlook, gpu, Rehousing(outlook, lambda gpu: bool(gpu.shares) and gpu.pool in hold.pools)
    )
    return (
        again
        if again and {each.uid for each in again.victims} <= {each.uid for each in hold.victims}
        else None
    )


def _empty(outlook: Outlook, gpu: Gpu, rehousing: Rehousing) -> Hold | None:
    node, effort = outlook.nodes[gpu.node], Effort(_STEPS_A_GPU)
    tenants = next(len(each.shares) for each in node.gpus if each.pool == gpu.pool)
    grounds = for_move(outlook, None, rehousing.movable)
    candidates = candidates_on(node, grounds, disruptions_in(outlook))
    with suppress(ExhaustedError):
        search = Search(limits_on(outlook, candidates, None), effort)
        if tenants and (victims := search.cheapest(candidates, {(Kind.SHARES, gpu.pool): tenants})):
            pods = [pod for each in victims for pod in each.pods]
            if moves := rehousing.book(pods, without(node, {pod.uid for pod in pods}), {gpu.pool}, effort):
                hold = make_hold(outlook, pods[0].uid, node, victims, moves, [gpu.pool])
                return (
                    hold.model_copy(update={"empties": gpu.pool}) if len(hold.pools) <= MOST_DEVICES else None
                )
    return None
