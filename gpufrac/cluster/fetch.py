"""All that `status`, `top` and `explain` ask of the API server. They do without what is forbidden."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from dra_driver.cluster.snapshot import Gpu, Share, Snapshot, assemble, read_gpu, read_node, read_shares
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
)
from dra_driver.names import DEFAULT_NAMESPACE, DRIVER
from gpufrac.cluster.usage import NodeMetrics, Use, combine, read_metrics
from gpufrac.kubectl import PLUGIN_LABELS
from gpufrac.output.wording import some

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


def _shares(kube: Kube, namespace: str | None, demands: Demands | None) -> list[Share] | None:
    def read(claim: Json) -> list[Share]:
        if demands:
            demands.note(claim)
        return list(read_shares(claim))

    claims = listed(kube, CLAIMS.path(namespace), read)
    return None if claims is None else [share for shares in claims for share in shares]


def _widest_shares(
    kube: Kube, namespace: str, demands: Demands | None = None
) -> tuple[list[Share], str | None]:
    """Everyone's, or else those of `namespace`; and what is then unseen."""
    if (shares := _shares(kube, None, demands)) is not None:
        return shares, None
    if (shares := _shares(kube, namespace, demands)) is not None:
        return shares, f"ResourceClaims outside namespace {namespace}"
    return [], "ResourceClaims"


def read_snapshot(kube: Kube, namespace: str, *, node: str | None = None) -> Snapshot:
    """`namespace` is where to look if the whole cluster is forbidden. With `node`, only that one's slices."""
    selector = f"spec.driver={DRIVER}" + (f",spec.nodeName={node}" if node else "")
    with ThreadPoolExecutor() as pool:
        listing_gpus = pool.submit(listed, kube, SLICES.path(), read_gpu, fieldSelector=selector)
        listing_nodes = None if node else pool.submit(listed, kube, NODES.path(), read_node)
        demands = Demands()
        shares, unseen_claims = ([], None) if node else _widest_shares(kube, namespace, demands)
        gpus, nodes = listing_gpus.result(), listing_nodes.result() if listing_nodes else []
    unseen = ["ResourceSlices" if gpus is None else None, "Nodes" if nodes is None else None, unseen_claims]
    return Snapshot(
        nodes=assemble(nodes or (), gpus or (), shares),
        sees_slices=gpus is not None,
        sees_nodes=nodes is not None,
        sees_all_claims=unseen_claims is None,
        unseen=forbidden(filter(None, unseen)),
        teams=Teams()
        if node or unseen_claims == "ResourceClaims"
        else _teams(kube, namespace, gpus, demands, everywhere=not unseen_claims),
    )


def _teams(
    kube: Kube, namespace: str, gpus: list[Gpu] | None, demands: Demands, *, everywhere: bool
) -> Teams:
    namespaces = listed(kube, NAMESPACES.path(), dict) if everywhere else None
    if namespaces is None:
        try:
            namespaces = [kube.get(NAMESPACES.path(name=namespace))]
        except ApiError as error:
            if error.status not in (FORBIDDEN, NOT_FOUND):
                raise
    published = (gpu.published for gpu in gpus or () if gpu.published)
    classes = listed(kube, CLASSES.path(), dict) or ()
    return assemble_teams(namespaces, classes, published, demands, sees_gpus=gpus is not None)


def forbidden(kinds: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{kind} (forbidden)" for kind in kinds)


def read_usage(
    kube: Kube, namespace: str, *, everywhere: bool, port: int
) -> tuple[list[Use], tuple[str, ...]]:
    """The rows of `top`, and what could not be seen."""
    if everywhere:
        shares, hidden = _widest_shares(kube, namespace)
    else:
        own = _shares(kube, namespace, None)
        if own is None:
            raise GpufracError(
                f"listing ResourceClaims in namespace {namespace!r} is forbidden: try another -n"
            )
        shares, hidden = own, None
    nodes = sorted({share.node for share in shares if share.pods})
    plugins = _plugin_pods(kube) if nodes else {}

    def scrape(node: str) -> NodeMetrics | str:
        pods = [PODS.path(space, f"{name}:{port}", "proxy/metrics") for space, name in plugins.get(node, ())]
        return _scrape(kube, node, pods or [NODES.path(None, f"{node}:{port}", "proxy/metrics")])

    with ThreadPoolExecutor(_SCRAPES_AT_ONCE) as pool:
        answers = dict(zip(nodes, pool.map(scrape, nodes), strict=True))
    failures: dict[str, list[str]] = defaultdict(list)
    for node, answer in answers.items():
        if isinstance(answer, str):
            failures[answer].append(node)
    unseen = (
        *forbidden([hidden] if hidden else []),
        *(f"the metrics of {some(names)} ({why})" for why, names in failures.items()),
    )
    return combine(shares, {n: each for n, each in answers.items() if isinstance(each, NodeMetrics)}), unseen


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
                f"forbidden: it takes {needs}" if error.status == FORBIDDEN else "its plugin does not answer"
            )
        except (KeyError, ValueError):
            why = "its answer is not understood"
        else:
            if metrics.gpus:
                return metrics
    return why
