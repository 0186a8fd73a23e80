"""Finds new GPUs for pods that are to be moved."""

import bisect
import itertools
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property

from dra_driver.cluster.fitting import BrokenSelectorError, Fitter, UndecidedError
from dra_driver.cluster.holds import Booking
from dra_driver.cluster.node_filters import NodeFilter, Volumes, lacking
from dra_driver.cluster.pods import Pod
from dra_driver.cluster.snapshot import Gpu, Node, Share
from dra_driver.names import Mode
from dra_driver.room.bookings import booking_for, fitter_for, with_booking
from dra_driver.room.outlook import Outlook, claims_of, needs_from
from dra_driver.room.victims import Effort

# What it takes to try a pod on a node, in the steps of a search for victims.
_STEPS_A_TRY = 4
# The same for one set of pods.
_STEPS_A_SET = 12


class Rehousing:
    """A pod goes to the GPU that it fills best, which keeps the large gaps for large pods."""

    def __init__(self, outlook: Outlook, may_use: Callable[[Gpu], bool]) -> None:
        self._outlook, self._may_use = outlook, may_use
        gpus = (gpu for node in outlook.nodes.values() for gpu in node.gpus if gpu.published)
        self._gaps = sorted(
            (free, gpu.pool, gpu.node, gpu.mode) for gpu in gpus if (free := gpu.free) and may_use(gpu)
        )
        self._judges = cache(self._make_judges)
        self._largest_for = cache(lambda spec: self._largest_open_to(json.dumps(spec.for_fitter)))
        self._largest_open_to = cache(self._find_largest)

    @cached_property
    def movable(self) -> set[str]:
        """The UIDs of the pods that have somewhere to go, by memory, mode, and nodes' labels and taints."""
        pods, may_fit, stuck = self._outlook.snapshot.pods, set(), set[str]()
        largest = self._gaps[-1][0] if self._gaps else -1
        for share in (
            each for node in self._outlook.nodes.values() for gpu in node.gpus for each in gpu.shares
        ):
            if (share.memory or 0) > largest:  # As most are, in a full cluster.
                stuck.update(share.pod_uids)
                continue
            for pod in filter(None, map(pods.get, share.pod_uids)):
                for free, pool in self._largest_for(pod.spec)[share.mode]:
                    # A resized pod's replacement would come back at its first size.
                    if free >= (share.memory or 0) and pool != share.pool and not share.resized_from:
                        may_fit.add(pod.uid)
                        break
                else:
                    stuck.add(pod.uid)
        return may_fit - stuck

    def _find_largest(self, for_fitter: str) -> Mapping[Mode | None, list[tuple[int, str]]]:
        """The two largest gaps for each mode, since one may be on the pod's own GPU."""
        fitter, nodes = Fitter(json.loads(for_fitter), (), (), sees_nodes=True), self._outlook.nodes

        def open_gaps(wanted: Mode | None) -> Iterator[tuple[int, str]]:
            for free, pool, node, mode in reversed(self._gaps):
                if mode in (None, wanted) and fitter.is_open(nodes[node]):
                    yield free, pool

        return {mode: list(itertools.islice(open_gaps(mode), 2)) for mode in (None, *Mode)}

    def book(
        self, pods: Sequence[Pod], source: Node, avoid: Collection[str], effort: Effort
    ) -> tuple[Booking, ...] | None:
        """`source` is their node as it will be without them. None unless they all find room."""
        effort.spend(_STEPS_A_SET)
        nodes, bookings = {source.name: source}, []
        for pod in sorted(pods, key=lambda pod: (-self._memory(pod), pod.uid)):
            if (booking := next(self._offers(pod, nodes, avoid, effort), None)) is None:
                return None
            node = nodes.get(booking.node) or self._outlook.nodes[booking.node]
            nodes[node.name] = with_booking(node, booking, pod)
            bookings.append(booking)
        return tuple(bookings)

    def _offers(
        self, pod: Pod, changed: Mapping[str, Node], avoid: Collection[str], effort: Effort
    ) -> Iterator[Booking]:
        if not (judges := self._judges(pod.uid)):
            return
        fitter, node_filter = judges
        shares, tried = self._shares(pod), set()
        largest = max(shares, key=lambda share: share.memory or 0)
        for _, pool, name, mode in self._gaps[bisect.bisect_left(self._gaps, (largest.memory or 0,)) :]:
            # A pod's volumes are sure to be within reach of the node that it is on, and of no other.
            if mode not in (None, largest.mode) or pool in avoid or (pod.volumes and name != pod.node):
                continue
            node = changed.get(name) or self._outlook.nodes[name]
            if name in tried or not (fitter.is_open(node) and node_filter.admits(node)):
                continue
            effort.spend(_STEPS_A_TRY)
            if len(shares) > 1 or lacking(node, pod.spec.requests):
                tried.add(name)
            gpus = [
                gpu for gpu in node.gpus if gpu.pool == pool or (len(shares) > 1 and gpu.pool not in avoid)
            ]
            gpus = [gpu for gpu in gpus if self._may_use(gpu) and self._outlook.is_open_to(pod, gpu)]
            if not lacking(node, pod.spec.requests):
                yield from self._on(
                    replace(node, gpus=tuple(sorted(gpus, key=lambda gpu: gpu.free))), pod, fitter
                )

    def _on(self, node: Node, pod: Pod, fitter: Fitter) -> Iterator[Booking]:
        try:
            for placement in fitter.placements(node):
                booking = booking_for(pod, placement)
                # A request with several options must not come out smaller, or cost its namespace more.
                if sum(each.memory for each in booking.places) == self._memory(pod):
                    moved = {"uid": "", "claims": (), "replaces": pod.uid, "owner": pod.replaced_by}
                    yield booking.model_copy(update=moved)
        except (UndecidedError, BrokenSelectorError):
            return

    def _make_judges(self, uid: str) -> tuple[Fitter, NodeFilter] | None:
        snapshot = self._outlook.snapshot
        pod = snapshot.pods[uid]
        if not (needs := needs_from(claims_of(pod, snapshot) or {}, snapshot)):
            return None
        return fitter_for(pod, needs), self._outlook.node_filter(pod, Volumes())

    def _shares(self, pod: Pod) -> list[Share]:
        gpus = self._outlook.nodes[pod.node].gpus
        return [share for gpu in gpus for share in gpu.shares if pod.uid in share.pod_uids]

    def _memory(self, pod: Pod) -> int:
        return sum(share.memory or 0 for share in self._shares(pod))
