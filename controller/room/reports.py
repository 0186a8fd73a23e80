"""Tells of each hold and eviction, in events, metrics and spans. No event names another namespace's pod."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from prometheus_client import Counter, Gauge, Histogram

from dra_driver.cluster.holds import Booking, Hold, Reason, Victim
from dra_driver.cluster.pods import Pod
from dra_driver.cluster.snapshot import Snapshot
from dra_driver.durations import format_duration
from dra_driver.event_reasons import EventReason
from dra_driver.kube import Kube
from dra_driver.pod_actions import tell_pod
from dra_driver.room.idle_pods import timeout_of
from dra_driver.room.outlook import claims_of
from dra_driver.sizes import format_size
from dra_driver.tracing import claim_span, current_traceparent

log = logging.getLogger(__name__)

HOLDS = Gauge("gpufrac_holds", "The holds in force, in the leader.")
PLANNING = Histogram(
    "gpufrac_room_planning_seconds", "The time to plan for one waiting pod.", buckets=(0.01, 0.1, 0.3, 1, 3)
)
_EVICTIONS = Counter(
    "gpufrac_room_evictions", "Pods that this replica evicted to make room.", ["reason", "namespace"]
)
_FAILURES = Counter("gpufrac_holds_abandoned", "Holds that were given up before their pods had the room.")

_EVENT_OF = {
    Reason.IDLE: EventReason.IDLE_RECLAIMED,
    Reason.PRIORITY: EventReason.PREEMPTED,
    Reason.RECLAIM: EventReason.RECLAIMED,
    Reason.DEFRAGMENT: EventReason.MOVED,
}
_DRY_RUN = EventReason.PREEMPTION_DRY_RUN


class Reports:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube

    def held(self, hold: Hold) -> None:
        if not (waiter := hold.waiter):
            return
        message = f"Room is held for it on node {waiter.node}"
        if hold.victims:
            message += f", where {_pods(hold)} be evicted (reason: {hold.reason})."
        elif hold.reason is Reason.WAITING:
            message += ". No pod may be evicted for it, so it waits there ahead of pods of lower priority."
        else:
            message += ", and no pod has to be evicted."
        self.tell(waiter, "Normal", EventReason.ROOM_HELD, message)

    def would_hold(self, hold: Hold, snapshot: Snapshot) -> None:
        assert hold.waiter
        planned = f"room would be held for it on node {hold.waiter.node}, where {_pods(hold)} be evicted"
        self.tell(hold.waiter, "Normal", _DRY_RUN, f"With preemption on, {planned} (reason: {hold.reason}).")
        for victim in hold.victims:
            message = f"With preemption on, it would be evicted {_why(victim, hold, snapshot)}."
            self.tell(victim, "Normal", _DRY_RUN, message)

    def abandoned(self, hold: Hold, why: str, detail: object = "") -> None:
        """`detail` may name anyone, so it goes only to the log."""
        _FAILURES.inc()
        log.warning("gave up %s, because %s. %s", hold.name, why, detail)
        if hold.waiter:
            self.tell(
                hold.waiter,
                "Warning",
                EventReason.HOLD_ABANDONED,
                f"Its room is no longer held, because {why}.",
            )

    @contextmanager
    def evicting(self, victim: Victim, hold: Hold, snapshot: Snapshot) -> Iterator[None]:
        """Around the call that evicts. Each of the two pods' traces gets a span, and they are linked."""
        attributes = {"gpufrac.reason": str(victim.reason), "gpufrac.hold": hold.name}
        with ExitStack() as spans:
            for name, subject in (("make-room", hold.waiter), ("evict", victim)):
                pod, link = subject and snapshot.pods.get(subject.uid), current_traceparent()
                for claim in (claims_of(pod, snapshot) or {}).values() if pod else ():
                    assert pod
                    about = attributes | {"k8s.namespace.name": pod.namespace, "k8s.pod.name": pod.name}
                    spans.enter_context(claim_span(name, claim.uid, about, [link]))
            yield
        _EVICTIONS.labels(victim.reason, victim.namespace).inc()
        self.tell(victim, "Warning", _EVENT_OF[victim.reason], f"Evicted {_why(victim, hold, snapshot)}.")

    def tell(self, pod: Booking | Victim | Pod, kind: str, reason: str, message: str, key: str = "") -> None:
        """An event with a `key` is written only if the pod has none with that key."""
        tell_pod(self._kube, (pod.namespace, pod.name, pod.uid), kind, reason, message, key)


def _pods(hold: Hold) -> str:
    return "1 pod is to" if len(hold.victims) == 1 else f"{len(hold.victims)} pods are to"


def _why(victim: Victim, hold: Hold, snapshot: Snapshot) -> str:
    waiter = hold.waiter
    named = waiter and waiter.namespace == victim.namespace
    other = f"pod {waiter.name}" if waiter and named else "a pod of another namespace"
    if victim.reason is Reason.DEFRAGMENT:
        node = next(each.node for each in hold.bookings if each.replaces == victim.uid)
        gain = f"{other} fits" if waiter else "its GPU is left free"
        return f"so that {gain}. Room is held for its replacement on node {node}"
    if victim.reason is Reason.RECLAIM:
        guarantee = format_size(snapshot.teams.guarantees[victim.namespace].memory)
        return (
            f"because namespace {victim.namespace} holds more GPU memory than its guarantee of {guarantee}, "
            "and another namespace needs its own guaranteed memory"
        )
    if victim.reason is Reason.IDLE:
        timeout = format_duration(timeout_of(snapshot.pods[victim.uid], snapshot) or 0)
        return (
            f"because it has been idle for longer than its timeout of {timeout}, and {other} needs the room"
        )
    assert waiter
    return f"to make room for {other}, whose priority is {waiter.priority}"
