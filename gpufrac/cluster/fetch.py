"""All that `status`, `top`, `explain` and `defrag` ask of the API server, as far as it is allowed."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from dra_driver.cluster.disruption_budgets import DISRUPTION_BUDGETS, read_disruption_budget
from dra_driver.cluster.holds import read_hold
from dra_driver.cluster.pods import LIVE_PODS
from dra_driver.cluster.pods import read_pod as summarise_pod  # The released read_pod is explain's.
from dra_driver.cluster.snapshot import (
    Gpu,
    Share,
    Snapshot,
    assemble,
    read_gpu,
    read_node,
    read_shares,
    summarise_claim,
    with_their_pods,
    with_top_ups,
)
from dra_driver.cluster.taint_rules import read_taint_rule, taint_rules_path, tainted
from dra_driver.cluster.teams import Demands, Teams, assemble_teams
from dra_driver.errors import GpufracError
from dra_driver.kube import (
    CLAIMS,
    CLASSES,
    NAMESPACES,
    NODES,
    PODS,
    SLICES,
    ApiError,
    Json,
    Kube,
    tolerating,
)
from dra_driver.names import DEFAULT_NAMESPACE, DRIVER
from dra_driver.use_reports import UseReport, read_use_reports
from dra_driver.wording import some
from gpufrac.cluster.usage import NodeMetrics, Use, combine, read_metrics
from gpufrac.kubectl import PLUGIN_LABELS

T = TypeVar("T")


FORBIDDEN, NOT_FOUND = 403, 404
_SCRAPE_SECONDS = 5
_SCRAPES_AT_ONCE = 32


def listed(kube: Kube, path: str, read: Callable[[Json], T], **query: str) -> list[T] | None:
    """None if it is forbidden. Each page is reduced as it comes, which bounds memory."""
    try:
        return [read(item) for item in kube.items(path, **query)]
    except ApiError as error:
        if error.status == FORBIDDEN:
            return None
        if error.status == NOT_FOUND and CLAIMS.api_version in path:
            raise GpufracError(
                f"this cluster has no {CLAIMS.api_version}: it needs Kubernetes 1.34"
            ) from error
        raise


def _shares(
    kube: Kube, namespace: str | None, note: Callable[[Json], None] = lambda claim: None
) -> list[Share] | None:
    def read(claim: Json) -> list[Share]:
        note(claim)
        return list(read_shares(claim))

    claims = listed(kube, CLAIMS.path(namespace), read)
    return None if claims is None else [share for shares in claims for share in shares]


def _widest_shares(
    kube: Kube, namespace: str, note: Callable[[Json], None] = lambda claim: None
) -> tuple[list[Share], str | None]:
    """Everyone's, or else those of `namespace`; and what is then unseen."""
    if (shares := _shares(kube, None, note)) is not None:
        return shares, None
    if (shares := _shares(kube, namespace, note)) is not None:
        return shares, f"ResourceClaims outside namespace {namespace}"
    return [], "ResourceClaims"


def read_snapshot(
    kube: Kube, namespace: str, *, node: str | None = None, with_pods: bool = False
) -> Snapshot:
    """`namespace` is where to look if the whole cluster is forbidden. With `node`, only that one's slices.

    `with_pods` adds what it takes to make room, if all of that can be seen.
    """
    demands, holds, claims = Demands(), [], {}

    def note(claim: Json) -> None:
        demands.note(claim)
        if (
            (found := read_hold(claim))
            and found.is_booked
            and found.hold
            and found.hold.deadline > time.time()
        ):
            holds.append(found.hold)
        if with_pods:
            claims["{namespace}/{name}".format_map(claim["metadata"])] = summarise_claim(claim)

    selector = f"spec.driver={DRIVER}" + (f",spec.nodeName={node}" if node else "")
    with ThreadPoolExecutor() as pool:
        listing_gpus = pool.submit(listed, kube, SLICES.path(), read_gpu, fieldSelector=selector)
        listing_nodes = None if node else pool.submit(listed, kube, NODES.path(), read_node)
        shares, unseen_claims = ([], None) if node else _widest_shares(kube, namespace, note)
        gpus, nodes = listing_gpus.result(), listing_nodes.result() if listing_nodes else []
    unseen = ["ResourceSlices" if gpus is None else None, "Nodes" if nodes is None else None, unseen_claims]
    if gpus and not node:
        gpus, sees_rules = _with_taint_rules(kube, gpus)
        unseen.append(None if sees_rules else "DeviceTaintRules")
    snapshot = Snapshot(
        nodes=assemble(nodes or (), gpus or (), shares),
        sees_slices=gpus is not None,
        sees_nodes=nodes is not None,
        sees_all_claims=unseen_claims is None,
        unseen=forbidden(filter(None, unseen)),
        teams=Teams()
        if node or unseen_claims == "ResourceClaims"
        else _teams(kube, namespace, gpus, demands, everywhere=not unseen_claims),
        holds=tuple(holds),
        claims=claims,
        node_labels={each.name: each.labels for each in nodes or ()},
    )
    return _with_pods(kube, snapshot) if with_pods and not snapshot.unseen else snapshot


def _with_taint_rules(kube: Kube, gpus: list[Gpu]) -> tuple[list[Gpu], bool]:
    """And whether the rules could be seen."""
    path = taint_rules_path(kube.find)
    found = listed(kube, path, read_taint_rule) if path else []
    rules = list(filter(None, found or ()))
    classes = listed(kube, CLASSES.path(), lambda each: (each["metadata"]["name"], each)) if rules else []
    by_name = dict(classes or ())
    return [tainted(gpu, rules, by_name) for gpu in gpus], found is not None


def _with_pods(kube: Kube, snapshot: Snapshot) -> Snapshot:
    pods = listed(kube, PODS.path(), summarise_pod, fieldSelector=LIVE_PODS)
    budgets = listed(kube, DISRUPTION_BUDGETS.path(), read_disruption_budget)
    namespaces, classes = listed(kube, NAMESPACES.path(), dict), listed(kube, CLASSES.path(), dict)
    if pods is None or budgets is None or namespaces is None or classes is None:
        kinds = {
            "Pods": pods,
            "PodDisruptionBudgets": budgets,
            "Namespaces": namespaces,
            "DeviceClasses": classes,
        }
        return replace(snapshot, unseen=forbidden(kind for kind, found in kinds.items() if found is None))
    return replace(
        snapshot,
        nodes=with_their_pods(snapshot.nodes, pods),
        pods={pod.uid: pod for pod in pods},
        classes={each["metadata"]["name"]: each for each in classes},
        disruption_budgets=budgets,
        namespace_labels={
            each["metadata"]["name"]: each["metadata"].get("labels", {}) for each in namespaces
        },
    )


def _teams(
    kube: Kube, namespace: str, gpus: list[Gpu] | None, demands: Demands, *, everywhere: bool
) -> Teams:
    namespaces = listed(kube, NAMESPACES.path(), dict) if everywhere else None
    if namespaces is None:
        with tolerating(FORBIDDEN, NOT_FOUND):
            namespaces = [kube.get(NAMESPACES.path(name=namespace))]
    published = (gpu.published for gpu in gpus or () if gpu.published)
    classes = listed(kube, CLASSES.path(), dict) or ()
    return assemble_teams(namespaces, classes, published, demands, sees_gpus=gpus is not None)


def forbidden(kinds: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{kind} (forbidden)" for kind in kinds)


def read_usage(
    kube: Kube,
    namespace: str,
    *,
    everywhere: bool,
    port: int,
    wanted: Callable[[Share], bool] = lambda share: True,
) -> tuple[list[Use], tuple[str, ...]]:
    """The rows of `top`, and what could not be seen."""
    reports: dict[tuple[str, str, str], list[UseReport]] = defaultdict(list)

    def note(claim: Json) -> None:
        for pool, report in read_use_reports(claim):
            reports[claim["metadata"]["namespace"], claim["metadata"]["name"], pool].append(report)

    if everywhere:
        shares, hidden = _widest_shares(kube, namespace, note)
    else:
        own = _shares(kube, namespace, note)
        if own is None:
            raise GpufracError(
                f"listing ResourceClaims in namespace {namespace!r} is forbidden: try another -n"
            )
        shares, hidden = own, None
    shares = [share for share in with_top_ups(shares) if wanted(share)]
    nodes = sorted({share.node for share in shares if share.pods})
    plugins = _plugin_pods(kube) if nodes else {}

    def scrape(node: str) -> NodeMetrics | str:
        pods = [PODS.path(space, f"{name}:{port}", "proxy/metrics") for space, name in plugins.get(node, ())]
        return _scrape(kube, node, pods or [NODES.path(None, f"{node}:{port}", "proxy/metrics")])

    with ThreadPoolExecutor(_SCRAPES_AT_ONCE) as pool:
        answers = dict(zip(nodes, pool.map(scrape, nodes), strict=True))
    uses = combine(shares, {n: each for n, each in answers.items() if isinstance(each, NodeMetrics)}, reports)
    unreported = {use.node for use in uses if not use.reported_at}
    failures: dict[str, list[str]] = defaultdict(list)
    for node, answer in answers.items():
        # A tenant is not meant to reach the plugins. But one that is down has stopped reporting too.
        if isinstance(answer, str) and (node in unreported or not answer.startswith("forbidden")):
            failures[answer].append(node)
    unseen = (
        *forbidden([hidden] if hidden else []),
        *(f"the metrics of {some(names)} ({why})" for why, names in failures.items()),
    )
    return uses, unseen


def _plugin_pods(kube: Kube) -> dict[str, list[tuple[str, str]]]:
    """Namespace and name by node. There are two during an upgrade."""
    query = {"labelSelector": PLUGIN_LABELS, "fieldSelector": "status.phase=Running"}
    pods = listed(kube, PODS.path(), dict, **query)
    if pods is None:
        pods = listed(kube, PODS.path(DEFAULT_NAMESPACE), dict, **query)
    found: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for pod in pods or ():
        found[pod["spec"]["nodeName"]].append((pod["metadata"]["namespace"], pod["metadata"]["name"]))
    return found


def _scrape(kube: Kube, node: str, paths: list[str]) -> NodeMetrics | str:
    """The first answer that tells of GPUs, or why there is none."""
    why = "its plugin reports no GPU"
    for path in paths:
        try:
            metrics = read_metrics(node, kube.read(path, timeout=_SCRAPE_SECONDS).decode(errors="replace"))
        except ApiError as error:
            needs = "pods/proxy" if "/pods/" in path else "pods/proxy or nodes/proxy"
            why = (
                f"forbidden: it needs {needs}" if error.status == FORBIDDEN else "its plugin does not answer"
            )
        except (KeyError, ValueError):
            why = "its answer is not understood"
        else:
            if metrics.gpus:
                return metrics
    return why
