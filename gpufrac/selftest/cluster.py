"""`selftest` on a cluster: finds an image and a GPU for each mode, and runs that mode's pods there."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from dra_driver.cluster.snapshot import read_gpu, read_node
from dra_driver.devices import GpuKind, PublishedGpu
from dra_driver.errors import GpufracError
from dra_driver.kube import CLASSES, NODES, PODS, SLICES, ApiError, Json, Kube, tolerating
from dra_driver.names import DRIVER, Mode
from dra_driver.policy.classes import read_reservations, reservation_of
from dra_driver.reservations import Reservations
from dra_driver.sizes import format_size
from gpufrac.doctor.cluster_facts import grants_by_claim
from gpufrac.doctor.findings import Finding, Report, failed, skipped
from gpufrac.kubectl import PLUGIN_LABELS
from gpufrac.selftest.choosing import is_named
from gpufrac.selftest.cluster_trials import SHARE, Plan, plan_mode, run_plan
from gpufrac.selftest.cluster_verdicts import judge
from gpufrac.selftest.pods import LeftBehindError, Placement, Pods, Site
from gpufrac.selftest.verdicts import require_a_test

# The sandbox's, spelt out because gpufrac's image has no `sandbox` package.
WORKLOAD_IMAGE = "gpufrac.invalid/workload:1"


def run_cluster_selftest(
    kube: Kube,
    namespace: str,
    image: str | None,
    wanted: str | None,
    timeout: float,
    stop: threading.Event,
    progress: Callable[[str], None],
) -> Report:
    nodes = {node["metadata"]["name"]: node for node in kube.items(NODES.path()) if read_node(node).ready}
    slices = kube.items(SLICES.path(), fieldSelector=f"spec.driver={DRIVER}")
    published = [gpu.published for gpu in map(read_gpu, slices) if gpu.published and not gpu.published.mig]
    gpus = sorted((gpu for gpu in published if gpu.node in nodes), key=_place)
    if not gpus:
        raise GpufracError("no ready node publishes a GPU for fractions: `gpufrac doctor` says why")
    if not (gpus := [gpu for gpu in gpus if is_named(wanted, gpu.uuid, gpu.index, gpu.node)]):
        raise GpufracError(
            f"--gpu {wanted!r:.60} matches no GPU of a ready node: `gpufrac status` lists them"
        )
    site = Site(namespace, image or choose_image(_plugin_pods(kube), nodes.values()), timeout)
    reservations = _reservations(kube, published)

    taken, plans, findings = _taken(kube, gpus), list[Plan](), list[Finding]()
    for mode in (Mode.TIME_SLICING, Mode.SM_SHARING):
        # The controller sends a namespace's claims to its reserved tier, and keeps all others off it.
        home = reservations.home_of(namespace, mode)
        reachable = [gpu for gpu in gpus if (gpu.tier == home if home else not gpu.reserved)]
        if plan := plan_mode(mode, reachable, taken, avoid=plans[0].gpu if plans else None):
            plans.append(plan)
        else:
            message = (
                f"Not tried: no healthy GPU that namespace {namespace} may use offers {mode} now "
                f"with a share of {format_size(SHARE)} to spare."
            )
            findings.append(skipped(f"pods/{mode}", message, "`gpufrac status` shows what is free."))

    def try_mode(plan: Plan) -> list[Finding]:
        place = Placement(plan.mode, plan.gpu.uuid, nodes[plan.gpu.node]["spec"].get("taints", []))
        found: list[Finding] = []
        try:
            with Pods(kube, site, place, stop) as pods:
                found += _try_plan(plan, pods)
        except LeftBehindError as error:
            if stop.is_set():
                raise
            found.append(failed("cleanup", f"Pods may be left: {error.cause}.", f"Run {error.command}."))
        return found

    where = ", ".join(f"{plan.mode} on {plan.gpu.pool}" for plan in plans)
    progress(where)
    # On one GPU, the modes take turns.
    with ThreadPoolExecutor(len({plan.gpu for plan in plans}) or 1) as pool:
        findings += [finding for found in pool.map(try_mode, plans) for finding in found]
    findings += require_a_test(
        findings, ["limit"], "Free a GPU that enforces limits, or choose another --gpu."
    )
    subject = {
        "namespace": namespace,
        "image": site.image,
        "gpus": {plan.mode: plan.gpu.pool for plan in plans},
    }
    title = f"Pods in namespace {namespace}" + (f": {where}" if where else "")
    return Report("ClusterSelftest", title, tuple(findings), subject)


def _try_plan(plan: Plan, pods: Pods) -> list[Finding]:
    try:
        return list(judge(plan, run_plan(plan, pods)))
    except GpufracError as error:
        fix = "Run `gpufrac doctor`; or try another --image, --namespace, --gpu or --timeout."
        return [failed(f"pods/{plan.mode}", f"The trial broke off: {error}", fix)]


def choose_image(plugin_pods: Iterable[Json], nodes: Iterable[Json]) -> str:
    """The plugin's is on every GPU node already, so it needs no registry and no pull secret."""
    for pod in plugin_pods:
        if pod["status"].get("phase") == "Running":
            return str(pod["spec"]["containers"][0]["image"])
    images = (image for node in nodes for image in node["status"].get("images") or [])
    if any(WORKLOAD_IMAGE in (image.get("names") or []) for image in images):
        return WORKLOAD_IMAGE
    raise GpufracError(
        "no running plugin pod was found to take the image from: pass --image with gpufrac's image, or "
        "another that has a shell and gpu-alloc"
    )


def _plugin_pods(kube: Kube) -> list[Json]:
    return _unless_forbidden(kube, PODS.path(), labelSelector=PLUGIN_LABELS)


def _reservations(kube: Kube, gpus: Iterable[PublishedGpu]) -> Reservations:
    classes = _unless_forbidden(kube, CLASSES.path())
    notes = map(reservation_of, classes)
    return Reservations(read_reservations(notes), frozenset(map(GpuKind.of, gpus)))


def _unless_forbidden(kube: Kube, path: str, **query: str) -> list[Json]:
    with tolerating(403):
        return list(kube.items(path, **query))
    return []


def _taken(kube: Kube, gpus: Sequence[PublishedGpu]) -> Mapping[str, Sequence[int]]:
    by_pool = {gpu.pool: gpu for gpu in gpus}
    try:
        grants = [grant for each in grants_by_claim(kube).values() for grant in each]
    except ApiError as error:
        if error.status != 403:
            raise
        # Without seeing every claim, only an idle GPU is known to have room.
        return {gpu.pool: [gpu.memory] for gpu in gpus if gpu.mode}
    taken = defaultdict(list)
    for grant in grants:
        if (gpu := by_pool.get(grant.pool)) and not grant.admin_access:
            taken[gpu.pool].append(gpu.slot_memory if grant.amount is None else grant.memory or 0)
    return taken


def _place(gpu: PublishedGpu) -> tuple[str, int]:
    return gpu.node, gpu.index
