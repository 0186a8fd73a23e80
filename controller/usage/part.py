"""Usage as a part of the controller."""

from controller.component import Chore, Part, Shared
from controller.usage.sources import Tenant, read_bookings, read_labels, read_tenant
from controller.usage.tally import Tally
from dra_driver.cluster.pods import LIVE_PODS
from dra_driver.devices import read_slice
from dra_driver.kube import CLAIMS, NAMESPACES, PODS, SLICES, Json
from dra_driver.names import DRIVER
from dra_driver.watching import Watcher

_TICK_SECONDS = 2.0
# A watch is renewed every few minutes, and takes a second to prove that it works.
_STALE_SECONDS = 3.0


def usage(shared: Shared) -> Part:
    kube, tally = shared.kube, Tally()
    claims = Watcher(kube, CLAIMS.path(), read_bookings, tally.claim_changed)
    gpus = Watcher(kube, SLICES.path(), read_slice, tally.gpu_changed, fieldSelector=f"spec.driver={DRIVER}")
    namespaces = Watcher(kube, NAMESPACES.path(), read_labels, tally.namespace_changed)
    pods = Watcher(kube, PODS.path(), _with_uid, tally.pod_changed, fieldSelector=LIVE_PODS)
    unstarted = [pods]

    def tick() -> None:
        if unstarted:  # Listing every pod is slow, and admission need not wait for it.
            unstarted.pop().start()
        age = claims.age()
        tally.tick(age if age > _STALE_SECONDS else 0)

    return Part(
        watchers=[claims, gpus, namespaces], chores=[Chore(tick, _TICK_SECONDS)], metrics=[tally.text]
    )


def _with_uid(pod: Json) -> tuple[str, Tenant] | None:
    tenant = read_tenant(pod)
    return (pod["metadata"]["uid"], tenant) if tenant else None
