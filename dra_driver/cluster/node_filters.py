"""What, apart from GPUs, keeps a pod off a node.

This is no second scheduler. It repeats a few simple filters, and reads the scheduler's own message to learn
whether any other filter plays a part. If one does, it is unknown on which nodes the pod could run.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from dra_driver.cluster.node_selectors import Affinity, NodeConstraints
from dra_driver.cluster.pods import AffinityTerm, Pod
from dra_driver.cluster.snapshot import Node, Snapshot
from dra_driver.kube import Json, Resource

_VOLUME_CLAIMS = Resource("v1", "persistentvolumeclaims")
_VOLUMES = Resource("v1", "persistentvolumes")

# How the scheduler words the filters that are repeated here and in `fitting`.
_REPEATED = re.compile(
    r"cannot allocate all claims|timed out trying to allocate devices|resourceclaim not available"
    r"|Insufficient |Too many pods"
    r"|node\(s\) (were unschedulable|had untolerated taint|had volume node affinity conflict"
    r"|didn't (have free ports|match (Pod's node|PersistentVolume's node|pod|pod anti-) ?affinity"
    r"|satisfy (existing pods anti-affinity|plugin\(s\) \[((NodeAffinity|VolumeBinding) ?)+\])))"
)

_Domain = tuple[str, str | None]


def other_objection(pod: Pod) -> str | None:
    """The first of the scheduler's reasons for leaving `pod` waiting that is not checked here."""
    listed = pod.unschedulable.partition("nodes are available: ")[2].partition(". ")[0].rstrip(".")
    reasons = re.split(r"(?:^|, )\d+ ", listed)
    if reasons[0] or not listed:  # A reason without a count of nodes holds for them all.
        return reasons[0] or pod.unschedulable or "it has not tried the pod yet"
    return next((each for each in reasons[1:] if not _REPEATED.match(each)), None)


@dataclass(frozen=True)
class Volumes:
    """A pod's persistent volumes."""

    # Where each bound one can be reached.
    reach: tuple[NodeConstraints, ...] = ()
    # Whether there is more to them than that, which only the scheduler can judge.
    need_the_scheduler: bool = False
    missing: str | None = None


def read_volumes(pod: Pod, find: Callable[[str], Json | None]) -> Volumes:
    """`find` gives the object at an API path, if there is one."""
    reach, need_the_scheduler = [], False
    for name in pod.volumes:
        claim = find(_VOLUME_CLAIMS.path(pod.namespace, name))
        if not claim or "deletionTimestamp" in claim["metadata"]:
            return Volumes(missing=name)
        bound_to = claim["spec"].get("volumeName")
        need_the_scheduler |= not bound_to or "ReadWriteOncePod" in claim["spec"].get("accessModes", ())
        if bound_to:
            if not (volume := find(_VOLUMES.path(name=bound_to))):
                return Volumes(missing=name)
            required = volume["spec"].get("nodeAffinity", {}).get("required")
            terms = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
            reach.append(NodeConstraints.of("", {}, Affinity.model_validate(terms)))
    return Volumes(tuple(reach), need_the_scheduler)


def lacking(node: Node, requests: Mapping[str, int]) -> dict[str, int]:
    """By how much the node is short of CPU, RAM and the like, for one more pod."""
    wanted = {
        name: amount + sum(pod.spec.requests.get(name, 0) for pod in node.pods)
        for name, amount in requests.items()
    }
    return {
        name: short for name, total in wanted.items() if (short := total - node.allocatable.get(name, 0)) > 0
    }


class NodeFilter:
    """Judges nodes for one pod by what no eviction is counted on to change."""

    def __init__(self, pod: Pod, others: Sequence[Pod], snapshot: Snapshot, volumes: Volumes) -> None:
        """`others` are on nodes or about to be. Those that cannot matter to `pod` may be left out."""
        self._pod, self._snapshot, self._volumes = pod, snapshot, volumes
        others = [each for each in others if each.uid != pod.uid]
        self._barred = {
            self._domain(term, each.node)
            for each in others
            for holder, subject in ((pod, each), (each, pod))
            for term in holder.spec.anti_affinity
            if self._selects([term], holder, subject)
        }
        self._ports_taken = {each.node for each in others if each.spec.host_ports & pod.spec.host_ports}
        terms = pod.spec.affinity
        partners = [each for each in others if terms and self._selects(terms, pod, each)]
        # These draw the pod to its node, so they must not make room for it.
        self.partners = frozenset(each.uid for each in partners)
        # The first pod of a group that is drawn to itself may go anywhere.
        self._is_first = not partners and self._selects(terms, pod, pod)
        self._drawn_to = {
            self._domain(term, each.node) for each in partners if each.ends_by is None for term in terms
        }

    def admits(self, node: Node) -> bool:
        wanted = [self._domain(term, node.name) for term in self._pod.spec.affinity]
        return (
            bool(node.ready)
            and not node.cordoned
            and node.name not in self._ports_taken
            and all(each.fit(node.name, node.labels) for each in self._volumes.reach)
            and not (self._barred and any(label in self._barred for label in node.labels.items()))
            and all(each[1] is not None and (self._is_first or each in self._drawn_to) for each in wanted)
        )

    def _domain(self, term: AffinityTerm, node: str) -> _Domain:
        return term.topology_key, self._snapshot.node_labels.get(node, {}).get(term.topology_key)

    def _selects(self, terms: Iterable[AffinityTerm], holder: Pod, subject: Pod) -> bool:
        def has_namespace(term: AffinityTerm) -> bool:
            if term.namespace_selector is None:
                return subject.namespace in (term.namespaces or (holder.namespace,))
            labels = self._snapshot.namespace_labels.get(subject.namespace, {})
            return subject.namespace in term.namespaces or term.namespace_selector.matches(labels)

        return all(
            has_namespace(term) and term.label_selector and term.label_selector.matches(subject.labels)
            for term in terms
        )
