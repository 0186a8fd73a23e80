"""Has the controller's leader carry out one plan, and sees what came of it.

Only the hold is written here. The leader checks the plan again, evicts and allocates, and goes on with it if
this command is stopped.
"""

import time

from dra_driver.cluster.holds import Hold, Reason, read_hold
from dra_driver.cluster.pods import LIVE_PODS, read_pod
from dra_driver.errors import GpufracError
from dra_driver.kube import CLAIMS, PODS, Kube
from dra_driver.wording import some
from gpufrac.defrag.view import moves_of

_POLL_SECONDS = 0.2
# Long enough for a new leader to be elected.
_TAKE_UP_SECONDS = 30


def carry_out(kube: Kube, namespace: str, plan: Hold, planned_at: float) -> str | None:
    """What went wrong with it, if anything. `namespace` is the controller's. Raises GpufracError."""
    began = time.time()
    hold = plan.model_copy(update={"deadline": plan.deadline + began - planned_at})
    path, manifest = CLAIMS.path(namespace, hold.name), hold.manifest()
    if not (earlier := read_hold(kube.find(path) or {"metadata": {}})):
        kube.create(CLAIMS.path(namespace), manifest)
    elif earlier.hold and earlier.hold.reason is Reason.WAITING:
        kube.patch(path, {"metadata": manifest["metadata"] | {"resourceVersion": earlier.version}})
    else:
        return "the controller is already making room for that pod"
    taken_up = False
    while stored := read_hold(kube.find(path) or {"metadata": {}}):
        if stored.hold and stored.hold.reason is not Reason.DEFRAGMENT:
            break  # The leader has given it up, and made a plan of its own for the same pod.
        taken_up |= stored.is_booked
        if time.time() > (hold.deadline if taken_up else began) + _TAKE_UP_SECONDS:
            kube.delete(path)
            raise GpufracError("the controller is not acting on the plan: check it with `gpufrac doctor`")
        time.sleep(_POLL_SECONDS)
    return _shortfall(kube, hold)


def _shortfall(kube: Kube, hold: Hold) -> str | None:
    listed = (
        kube.items(PODS.path(name), fieldSelector=LIVE_PODS) for name in {b.namespace for b in hold.bookings}
    )
    pods = {pod.uid: pod for items in listed for pod in map(read_pod, items) if not pod.ends_by}
    if stayed := [pods[each.uid].title for each in hold.victims if each.uid in pods]:
        return f"{some(stayed)} stayed where it was, for a reason that the controller's log gives"
    owners, waiter = {each.owner for each in moves_of(hold)}, hold.waiter and hold.waiter.uid
    unplaced = [p.title for p in pods.values() if not p.node and (p.uid == waiter or p.replaced_by in owners)]
    return f"{some(unplaced)} has no node yet, and `gpufrac explain` says why" if unplaced else None
