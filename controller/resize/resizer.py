"""Takes a pod's resizes one step on: book the new size, wait for the node, and release what is left over.

All that matters is in the cluster, so a new leader goes on from wherever the last one stopped.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

from prometheus_client import Counter

from controller.resize.sizes import RefusedError, describe, find_holding, plan_top_up, present_sizes
from controller.resize.top_up_store import PodKey, TopUpClaim, TopUpStore
from dra_driver.approvals import CONFLICT_ENDING
from dra_driver.charges import BUDGET_ANNOTATION
from dra_driver.cluster.pods import LIVE_PODS
from dra_driver.devices import PublishedGpu
from dra_driver.errors import GpufracError
from dra_driver.event_reasons import EventReason
from dra_driver.kube import CLAIMS, PODS, ApiError, Json, Kube, tolerating
from dra_driver.pod_actions import tell_pod
from dra_driver.resize_annotations import (
    ANNOTATION,
    STATUS_ANNOTATION,
    WHOLE_POD,
    Ask,
    Outcome,
    State,
    read_asks,
    read_outcomes,
    write_outcomes,
)
from dra_driver.top_ups import Answer, Cause, Size, TopUp, read_answers
from dra_driver.watching import Watcher

log = logging.getLogger(__name__)

_RESIZES = Counter("gpufrac_resizes", "Resizes that were done or refused.", ["outcome"])

# For whatever no watch has told of.
_SWEEP_SECONDS = 60.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
# What may only be a matter of time is refused after this many failures in a row, which take about 4 s.
_PATIENT_TRIES = 4
_ENDED = ("Succeeded", "Failed")

FindClaim = Callable[[str], Json | None]


class Resizer:
    """`turn` is for one thread."""

    def __init__(
        self,
        kube: Kube,
        gpu_in: Callable[[str], PublishedGpu | None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._clock = clock
        self.wake = threading.Event()
        self.store = TopUpStore(kube, self._look_at)
        self.pods = Watcher(kube, PODS.path(), _annotated, self._pod_changed, fieldSelector=LIVE_PODS)
        self.answers = Watcher(kube, CLAIMS.path(), _answered, self._answer_changed)
        self._kube = kube
        self._gpu_in = gpu_in
        self._due: set[PodKey] = set()
        self._sweep_at = 0.0
        # For each pod whose last step failed: how often in a row, and when to try again.
        self._setbacks: dict[PodKey, tuple[int, float]] = {}

    def rest(self) -> None:
        """While another replica leads."""
        self._due.clear()
        self._setbacks.clear()
        self._sweep_at = 0.0

    def turn(self) -> None:
        """Raises GpufracError, after it has done all that it can."""
        if self._clock() >= self._sweep_at:
            self._sweep_at = self._clock() + _SWEEP_SECONDS
            self._due.update(each.pod for each in self.store.claims())
            self._due.update(map(_key, self.pods.snapshot()))
        failure = None
        for pod in self._due.copy():
            failures, not_before = self._setbacks.get(pod, (0, 0.0))
            if self._clock() < not_before:  # A step's own writes wake the next turn at once.
                continue
            self._due.discard(pod)
            try:
                self.advance(pod)
                self._setbacks.pop(pod, None)
            except GpufracError as error:  # One pod's trouble must not keep the others waiting.
                self._due.add(pod)
                pause = min(_FIRST_PAUSE * 2 ** min(failures, 10), _LONGEST_PAUSE)
                self._setbacks[pod] = failures + 1, self._clock() + pause
                if failures or not (isinstance(error, ApiError) and error.status == 409):
                    failure = GpufracError(f"cannot resize {'/'.join(pod)} yet: {error}")
        if failure:
            raise failure

    def advance(self, key: PodKey) -> None:
        """Raises GpufracError, and can then simply be called again."""
        pod = self._kube.find(PODS.path(*key)) if all(key) else None
        uid = pod["metadata"]["uid"] if pod and pod["status"].get("phase") not in _ENDED else None
        for claim in self.store.claims():
            if claim.pod == key and not (claim.top_up and claim.top_up.pod_uid == uid):
                self.store.release(claim)
        if pod and uid and pod["spec"].get("nodeName"):
            self._tell(pod, dict(self._outcomes(key, pod)))

    def _outcomes(self, key: PodKey, pod: Json) -> Iterator[tuple[str, Outcome]]:
        earlier, asks = read_outcomes(pod), {}
        try:
            asks = read_asks(pod)
        except GpufracError as error:
            yield WHOLE_POD, _refused({}, Cause.INVALID, str(error))
        find_claim = cache(lambda name: self._kube.find(CLAIMS.path(key[0], name)))
        booked = {c.top_up.container for c in self.store.claims() if c.pod == key and c.top_up}
        for container in sorted(asks.keys() | booked):
            settled, ask = self._settle(key, container, find_claim), asks.get(container)
            if ask is None:
                continue
            known = [each for each in (settled, earlier.get(container)) if each and each.asked == ask.written]
            # A size that was done lasts only as long as its top-up.
            final = (State.REFUSED, *([State.DONE] if container in booked else []))
            if known and known[0].state in final:
                yield container, known[0]
            elif settled and settled.state is State.IN_PROGRESS:
                yield container, _in_progress(ask.written)
            elif outcome := self._begin(key, pod, container, ask, find_claim):
                yield container, outcome

    def _top_ups(self, key: PodKey, container: str) -> list[tuple[TopUpClaim, TopUp]]:
        claims = (each for each in self.store.claims() if each.pod == key)
        return [(each, each.top_up) for each in claims if each.top_up and each.top_up.container == container]

    def _settle(self, key: PodKey, container: str, find_claim: FindClaim) -> Outcome | None:
        """Acts on the node's answer to the newest top-up. None if there is no top-up."""
        if not (top_ups := self._top_ups(key, container)):
            return None
        newest, top_up = top_ups[-1]
        answer = read_answers(find_claim(top_up.claim) or {}).get(top_up.sizes[0].share_id, Answer())
        if answer.refused == newest.uid != answer.in_force:
            self.store.release(newest)
            return _refused(top_up.asked, answer.cause, answer.message)
        if answer.in_force != newest.uid:
            return _in_progress(top_up.asked)
        for claim, _ in top_ups[:-1]:
            self.store.release(claim)
        return _done(top_up.asked, top_up.sizes)

    def _begin(
        self, key: PodKey, pod: Json, container: str, ask: Ask, find_claim: FindClaim
    ) -> Outcome | None:
        """None while a pod that is starting may yet become resizable."""
        old_claim, in_force = next(reversed(self._top_ups(key, container)), (None, None))
        try:
            holding = find_holding(pod, container, find_claim)
            if (top_up := plan_top_up(holding, ask, in_force, self._gpu_in)) is None:
                return _done(ask.written, present_sizes(holding, in_force))
            self._book(key, pod, top_up.model_copy(update={"replaces": old_claim.uid if old_claim else ""}))
        except RefusedError as error:
            is_early = error.may_pass and pod["status"].get("phase") == "Pending"
            return None if is_early else _refused(ask.written, error.cause, str(error))
        return _in_progress(ask.written)

    def _book(self, key: PodKey, pod: Json, top_up: TopUp) -> None:
        """Raises RefusedError, or ApiError if another try may fare better."""
        others = [each for each in self.store.claims() if each.top_up and each.uid != top_up.replaces]
        for other in (each.top_up for each in others if each.top_up):
            if any(other.size_of(size.share_id) for size in top_up.sizes):
                message = (
                    f"its share was resized for container {other.container}, which uses it too: name that one"
                )
                raise RefusedError(Cause.NOT_RESIZABLE, message)
        try:
            self.store.book(pod, top_up)
        except ApiError as error:
            is_patient = self._setbacks.get(key, (0,))[0] < _PATIENT_TRIES
            if "already exists" in str(error) and not is_patient:
                raise RefusedError(Cause.FORBIDDEN, f"{error}: delete that claim") from error
            if (refusal := _as_refusal(error)) is None:
                raise
            # Until its node has answered, another resize counts with both its old size and its new one.
            is_for_memory = refusal.cause in (Cause.NO_ROOM, Cause.OVER_BUDGET)
            if is_for_memory and is_patient and _is_in_flux(key[0], top_up, others):
                raise
            raise refusal from error

    def _tell(self, pod: Json, outcomes: Mapping[str, Outcome]) -> None:
        if (earlier := read_outcomes(pod)) == outcomes:
            return
        metadata = pod["metadata"]
        annotations = {STATUS_ANNOTATION: write_outcomes(outcomes)}
        # Through the status, so that the controller needs no right to change a pod's spec.
        patch = {"metadata": {"resourceVersion": metadata["resourceVersion"], "annotations": annotations}}
        with tolerating(404):
            self._kube.patch(PODS.path(metadata["namespace"], metadata["name"], "status"), patch)
        subject = metadata["namespace"], metadata["name"], metadata["uid"]
        for container, outcome in outcomes.items():
            if outcome != earlier.get(container) and outcome.state is not State.IN_PROGRESS:
                _RESIZES.labels(outcome.reason or outcome.state).inc()
                tell_pod(self._kube, subject, *_event(container, outcome))

    def _look_at(self, pod: PodKey) -> None:
        self._due.add(pod)
        self.wake.set()

    def _pod_changed(self, key: str, old: object, new: object) -> None:
        self._look_at(_key(key))

    def _answer_changed(self, key: str, *states: tuple[object, tuple[str, ...]] | None) -> None:
        for _, pods in filter(None, states):
            for name in pods:
                self._look_at((_key(key)[0], name))


def _key(text: str) -> PodKey:
    namespace, _, name = text.partition("/")
    return namespace, name


def _annotated(pod: Json) -> object:
    """What of a pod a change in which calls for another step."""
    annotations = pod["metadata"].get("annotations") or {}
    texts = annotations.get(ANNOTATION), annotations.get(STATUS_ANNOTATION)
    return (hash(texts), pod["metadata"]["uid"], pod["status"].get("phase")) if any(texts) else None


def _answered(claim: Json) -> tuple[object, tuple[str, ...]] | None:
    answers = read_answers(claim)
    return (
        (answers, tuple(each["name"] for each in claim["status"].get("reservedFor", ()))) if answers else None
    )


def _in_progress(asked: dict[str, str]) -> Outcome:
    message = "It waits for the plugin on its node to set the limit."
    return Outcome(asked=asked, state=State.IN_PROGRESS, message=message)


def _done(asked: dict[str, str], sizes: Sequence[Size]) -> Outcome:
    return Outcome(asked=asked, state=State.DONE, message=f"It has {describe(sizes)}.")


def _refused(asked: dict[str, str], cause: str, why: str) -> Outcome:
    return Outcome(asked=asked, state=State.REFUSED, reason=cause, message=f"Nothing changed: {why}.")


def _event(container: str, outcome: Outcome) -> tuple[str, str, str]:
    whose = "the pod" if container == WHOLE_POD else f"container {container[:63]}"
    if outcome.state is State.DONE:
        return "Normal", EventReason.RESIZED, f"Resized {whose}. {outcome.message}"
    return "Warning", EventReason.RESIZE_REFUSED, f"Cannot resize {whose}. {outcome.message}"


def _as_refusal(error: ApiError) -> RefusedError | None:
    text = str(error).rpartition("denied the request: ")[2]
    if error.status not in (400, 403, 422) or "try again" in text.removesuffix(
        "the scheduler will try again"
    ):
        return None
    if "cannot create resource" in text or "cannot patch resource" in text:
        return RefusedError(
            Cause.FORBIDDEN,
            "resizing is turned off in this cluster: an administrator turns it on with controller.resize, "
            "or by applying manifests/resize-rbac.yaml",
        )
    if text.endswith(CONFLICT_ENDING):
        return RefusedError(
            Cause.NO_ROOM, f"{text.partition(';')[0]}. Ask for less, or wait for a pod to end"
        )
    if " is held for " in text:
        return RefusedError(Cause.NO_ROOM, f"{text.partition(';')[0]}, which waits for room there")
    return RefusedError(Cause.OVER_BUDGET if BUDGET_ANNOTATION in text else Cause.FORBIDDEN, text)


def _is_in_flux(namespace: str, top_up: TopUp, others: Sequence[TopUpClaim]) -> bool:
    uids, pools = {each.uid for each in others}, {size.pool for size in top_up.sizes}
    return any(
        each.top_up
        and each.top_up.replaces in uids
        and (each.pod[0] == namespace or any(size.pool in pools for size in each.top_up.sizes))
        for each in others
    )
