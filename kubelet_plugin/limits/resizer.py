"""Gives each container the size of its newest top-up, and answers the controller in the claim's status.

The guard's ledger lists a top-up only once it is allocated, so a limit never rises before its memory is
booked. The controller releases memory only after the answer, and so never before the limit has fallen.
"""

import logging
from collections.abc import Callable, Mapping

from dra_driver.errors import GpufracError
from dra_driver.event_reasons import EventReason
from dra_driver.kube import CLAIMS, Kube
from dra_driver.top_ups import ANSWER_KEY, Answer, Cause, TopUp, read_answers, read_top_up
from dra_driver.tracing import claim_span
from kubelet_plugin.claims.sizes import ResizeRefusedError, at_first_size, resized, top_ups_of
from kubelet_plugin.claims.store import ClaimStore
from kubelet_plugin.events import Reporter
from kubelet_plugin.host import cgroups
from kubelet_plugin.limits.enforcer import Enforcer
from kubelet_plugin.publish.reconciler import SliceReconciler
from kubelet_plugin.records import Record, Resize

log = logging.getLogger(__name__)


class Resizer:
    """`turn` is for one thread."""

    def __init__(
        self,
        kube: Kube,
        inventory: SliceReconciler,
        bookings: ClaimStore,
        enforcer: Enforcer,
        reporter: Reporter,
        before_growth: Callable[[str], None],
    ) -> None:
        """`before_growth` gets each GPU on which a container may be about to take memory from a borrower."""
        self._kube = kube
        self._inventory = inventory
        self._bookings = bookings
        self._enforcer = enforcer
        self._reporter = reporter
        self._before_growth = before_growth
        # By a top-up's UID: what came of it, and whether the controller has been told.
        self._answers: dict[str, Answer] = {}
        self._told: set[str] = set()

    def turn(self) -> None:
        """Raises GpufracError, after it has done all that it can."""
        approvals = self._inventory.top_ups()
        self._answers = {uid: each for uid, each in self._answers.items() if uid in approvals}
        self._told &= approvals.keys()
        wanted = {each.top_up.claim_uid for each in approvals.values() if each.top_up}
        failure = None
        for record in self._bookings.records():
            try:
                if record.uid in wanted or any(share.resize for share in record.shares):
                    self._follow(record, top_ups_of(record, approvals))
            except GpufracError as error:  # One claim's trouble must not keep the others waiting.
                failure = GpufracError(f"cannot resize claim {record.title} yet: {error}")
        if failure:
            raise failure

    def _follow(self, record: Record, top_ups: list[tuple[str, str, TopUp]]) -> None:
        listed = {uid for uid, _, _ in top_ups}
        # A ledger can be lost, and a replica of an older release leaves top-ups out of it.
        unlisted = {s.resize for s in record.shares if s.resize and s.resize.top_up_uid not in listed}
        if not all(self._is_released(record, each) for each in unlisted):
            return
        newest = {top_up.container: (uid, name, top_up) for uid, name, top_up in top_ups}
        for uid, name, top_up in newest.values():
            in_force = self._in_force(record.uid, top_up)
            if uid not in self._answers and (refusal := self._earlier_refusal(record, uid, top_up)):
                self._answers[uid] = refusal
            if uid not in self._answers or not (in_force == uid or self._answers[uid].refused):
                self._answers[uid] = self._apply(record.uid, uid, name, top_up)
                self._told.discard(uid)
            if uid not in self._told:
                self._tell(record.uid, top_up, self._answers[uid])
                self._told.add(uid)
        if unlisted:
            self._take_back(record.uid, {each.top_up_uid for each in unlisted})

    def _apply(self, claim_uid: str, uid: str, name: str, top_up: TopUp) -> Answer:
        claim = self._bookings.get(claim_uid)
        attributes: Mapping[str, str | int] = {
            "k8s.namespace.name": claim.namespace if claim else "",
            "k8s.pod.uid": top_up.pod_uid,
            "k8s.container.name": top_up.container,
            "gpufrac.memory.request": top_up.sizes[0].memory,
            "gpufrac.memory.limit": top_up.sizes[0].limit,
        }

        def change(record: Record) -> Record:
            return resized(record, uid, name, top_up, self._inventory.offers)

        try:
            with claim_span("resize", claim_uid, attributes):
                for gpu in record.gpus if top_up.grows and (record := self._bookings.get(claim_uid)) else ():
                    self._before_growth(gpu)
                self._enforcer.resize(claim_uid, change, top_up.pod_uid)
        except ResizeRefusedError as error:
            # To refuse a size that the container has would release the memory under it.
            if (in_force := self._in_force(claim_uid, top_up)) == uid:
                raise
            log.info("not resizing container %s: %s", top_up.container, error)
            return Answer(in_force=in_force, refused=uid, cause=error.cause, message=str(error))
        log.info("resized container %s as top-up %s says", top_up.container, name)
        return Answer(in_force=uid)

    def _earlier_refusal(self, record: Record, uid: str, top_up: TopUp) -> Answer | None:
        """From before a restart. The controller may be releasing that top-up just now."""
        claim = self._kube.find(CLAIMS.path(record.namespace, record.name)) or {}
        answer = read_answers(claim).get(top_up.sizes[0].share_id)
        return answer if answer and answer.refused == uid else None

    def _in_force(self, claim_uid: str, top_up: TopUp) -> str:
        shares = record.shares if (record := self._bookings.get(claim_uid)) else ()
        return next((s.resize.top_up_uid for s in shares if s.resize and top_up.size_of(s.share_id)), "")

    def _tell(self, claim_uid: str, top_up: TopUp, answer: Answer) -> None:
        if record := self._bookings.get(claim_uid):
            data = {ANSWER_KEY: answer.model_dump(mode="json", by_alias=True, exclude_defaults=True)}
            indexes = (index for index, share in enumerate(record.shares) if top_up.size_of(share.share_id))
            self._reporter.describe_shares_now(record, dict.fromkeys(indexes, data))

    def _is_released(self, record: Record, resize: Resize) -> bool:
        claim = self._kube.find(CLAIMS.path(record.namespace, resize.top_up_name))
        return not (claim and claim["metadata"]["uid"] == resize.top_up_uid and read_top_up(claim))

    def _take_back(self, claim_uid: str, released: set[str]) -> None:
        """As a rule its pod has ended. Otherwise somebody has taken the top-up's finalizer off."""

        def change(record: Record) -> Record:
            return at_first_size(record, lambda resize: resize.top_up_uid in released)

        if (record := self._bookings.get(claim_uid)) is None or change(record) == record:
            return
        try:
            self._enforcer.resize(claim_uid, change, None)
        except ResizeRefusedError as error:
            if error.cause is not Cause.BELOW_USE:
                raise
            for index, holder in record.holders.items():
                if (resize := record.shares[index].resize) and resize.top_up_uid in released:
                    message = (
                        f"Container {holder.name} was stopped, since ResourceClaim {resize.top_up_name}, "
                        f"which booked its extra GPU memory, is gone and {error}"
                    )
                    self._reporter.warn_pod(holder.pod, EventReason.TOP_UP_LOST, message)
                    self._bookings.resize(change(record))
                    cgroups.kill(holder.cgroup)
        self._reporter.describe_shares(record)
