"""Evicts the pods of one cordoned GPU, and waits until nothing holds it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from dra_driver.cluster.pods import read_pod
from dra_driver.cluster.snapshot import Gpu, Share, read_shares, with_top_ups
from dra_driver.errors import GpufracError
from dra_driver.kube import CLAIMS, PODS, ApiError, Json, Kube
from dra_driver.pod_actions import evict
from dra_driver.wording import counted, some

_POLL_SECONDS = 0.5
# As kubectl waits before it asks a disruption budget again.
_RETRY_SECONDS = 5.0
_BUDGET_FORBIDS, _GONE = 429, (404, 409)


@dataclass
class Drain:
    kube: Kube
    gpu: Gpu
    say: Callable[[str], None]
    # Whether to evict a pod that nothing would create again.
    force: bool = False
    _said: set[str] = field(default_factory=set)
    _tried_at: dict[str, float] = field(default_factory=dict)

    def rehearse(self) -> None:
        pods = self._pods(self._shares())
        self._check_owners(pods)
        for pod in pods:
            self._evict(pod, dry_run=True)
        self.say(f"{self.gpu.title} drained (dry run)")

    def run(self, timeout: float | None) -> None:
        began = time.monotonic()
        # All claims are listed again at the end, for one that was allocated just as the GPU closed.
        while shares := self._shares():
            pods = self._pods(shares)
            first = {pod["metadata"]["uid"] for pod in pods}
            while shares:
                self._check_newcomers([pod for pod in pods if pod["metadata"]["uid"] not in first])
                self._check_owners(pods)
                for pod in pods:
                    self._evict(pod, dry_run=False)
                holders = sorted({f"{share.namespace}/{share.holder}" for share in shares})
                count = len(list(with_top_ups(shares)))
                self._say_once(f"waiting for {counted(count, 'share')} to end: {some(holders)}")
                if timeout and time.monotonic() - began > timeout:
                    raise GpufracError(
                        f"{self.gpu.title} is still held after {timeout:g} s, by {', '.join(holders)}. "
                        "It stays cordoned: run drain again to go on"
                    )
                time.sleep(_POLL_SECONDS)
                shares = self._still_held(shares)
                pods = self._pods(shares)
        self.say(f"{self.gpu.title} drained")

    def _shares(self) -> list[Share]:
        return [share for claim in self.kube.items(CLAIMS.path()) for share in self._on_gpu(claim)]

    def _still_held(self, shares: list[Share]) -> list[Share]:
        claims = (
            self.kube.find(path) for path in sorted({CLAIMS.path(s.namespace, s.claim) for s in shares})
        )
        return [share for claim in claims if claim for share in self._on_gpu(claim)]

    def _on_gpu(self, claim: Json) -> list[Share]:
        return [share for share in read_shares(claim) if share.pool == self.gpu.pool]

    def _pods(self, shares: list[Share]) -> list[Json]:
        """Those that use `shares`, and are not ending yet."""
        paths = {PODS.path(share.namespace, name) for share in shares for name in share.pods}
        claims = {(share.namespace, share.claim) for share in shares}
        for namespace in {share.namespace for share in shares if share.pod_group}:
            paths.update(  # A PodGroup's claim names none of its pods.
                PODS.path(namespace, pod["metadata"]["name"])
                for pod in self.kube.items(
                    PODS.path(namespace), fieldSelector=f"spec.nodeName={self.gpu.node}"
                )
            )
        return [
            pod
            for pod in filter(None, map(self.kube.find, sorted(paths)))
            # A StatefulSet's next pod has the same name, and another claim.
            if not (read := read_pod(pod)).ends_by
            and pod["status"].get("phase") not in ("Succeeded", "Failed")
            and any((read.namespace, each.claim) in claims for each in read.claims)
        ]

    def _check_owners(self, pods: list[Json]) -> None:
        bare = [_title(pod) for pod in pods if not read_pod(pod).has_controller]
        if bare and not self.force:
            raise GpufracError(
                f"nothing would create these pods again, since no controller owns them: {', '.join(bare)}. "
                "Add --force to evict them anyway"
            )

    def _check_newcomers(self, pods: list[Json]) -> None:
        """A pod that names a claim gets the GPU that the claim has, cordoned or not."""
        if joined := [
            _title(pod) for pod in pods if any(each.is_standalone for each in read_pod(pod).claims)
        ]:
            raise GpufracError(
                f"{some(joined)} joined a ResourceClaim that is still allocated on {self.gpu.title}, as each "
                "replacement would. Scale that workload to zero, run drain again, and scale it back"
            )

    def _evict(self, pod: Json, *, dry_run: bool) -> None:
        metadata, now = pod["metadata"], time.monotonic()
        if now - self._tried_at.get(metadata["uid"], -_RETRY_SECONDS) < _RETRY_SECONDS:
            return
        self._tried_at[metadata["uid"]] = now
        try:
            evict(self.kube, metadata["namespace"], metadata["name"], metadata["uid"], dry_run=dry_run)
        except ApiError as error:
            if error.status == _BUDGET_FORBIDS:
                self._say_once(f"pod {_title(pod)} has to wait: {error}")
            elif error.status not in _GONE:
                raise GpufracError(f"cannot evict pod {_title(pod)}: {error}") from error
        else:
            self.say(f"evicting pod {_title(pod)}{' (dry run)' if dry_run else ''}")

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self.say(line)


def _title(pod: Json) -> str:
    return "{namespace}/{name}".format_map(pod["metadata"])
