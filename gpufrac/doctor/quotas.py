"""Whether GPU quotas still bind. To KAI's queues and to a ResourceQuota, a pod with a claim uses no GPU."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from dra_driver.charges import BUDGET_ANNOTATION, Budget, read_budget
from dra_driver.kube import NAMESPACES, PODS, Json, Kube, Resource, tolerating
from dra_driver.wording import counted, some
from gpufrac.doctor.findings import Finding, Unreadable, failed, passed, warned

QUEUE_LABEL = "kai.scheduler/queue"

_QUOTAS = Resource("v1", "resourcequotas")
_QUEUES = Resource("scheduling.run.ai/v2", "queues")
_GPU_RESOURCE = "nvidia.com/gpu"
_FIX = f"Give each a budget, as in `kubectl annotate namespace NAME {BUDGET_ANNOTATION}=320Gi`."


@dataclass(frozen=True)
class QuotaFacts:
    budgets: Mapping[str, Budget] = field(default_factory=dict)
    # The namespaces with a ResourceQuota on GPUs.
    with_quota: Sequence[str] = ()
    # For each KAI queue with a GPU quota or limit, its own or an ancestor's: the namespaces of its pods.
    queues: Mapping[str, frozenset[str]] = field(default_factory=dict)


def read_quotas(kube: Kube) -> QuotaFacts:
    """Raises ApiError."""
    budgets = {each["metadata"]["name"]: read_budget(each) for each in kube.items(NAMESPACES.path())}
    with_quota = [
        each["metadata"]["namespace"]
        for each in kube.items(_QUOTAS.path())
        if any(
            name.removeprefix("requests.").removeprefix("limits.").startswith(_GPU_RESOURCE)
            for name in each["spec"].get("hard", ())
        )
    ]
    users: dict[str, set[str]] = {}
    with tolerating(404):  # That only means that KAI is not installed.
        users = {name: set() for name in bounded_queues(list(kube.items(_QUEUES.path())))}
    for pod in kube.items(PODS.path(), labelSelector=QUEUE_LABEL) if users else ():
        users.get(pod["metadata"]["labels"][QUEUE_LABEL], set()).add(pod["metadata"]["namespace"])
    return QuotaFacts(
        {name: budget for name, budget in budgets.items() if budget},
        with_quota,
        {name: frozenset(namespaces) for name, namespaces in users.items()},
    )


def bounded_queues(queues: Sequence[Json]) -> list[str]:
    """The leaves, which alone take pods. KAI writes -1 for no bound."""
    specs = {each["metadata"]["name"]: each.get("spec") or {} for each in queues}

    def bounded(name: str) -> bool:
        for _ in specs:  # No more steps than queues, should their parents form a ring.
            spec = specs.get(name, {})
            gpu = (spec.get("resources") or {}).get("gpu") or {}
            if gpu.get("quota", -1) > 0 or gpu.get("limit", -1) >= 0:
                return True
            if not (name := spec.get("parentQueue", "")):
                break
        return False

    return sorted(filter(bounded, specs.keys() - {spec.get("parentQueue") for spec in specs.values()}))


def check_quotas(facts: QuotaFacts | Unreadable) -> Iterator[Finding]:
    """Says nothing of a cluster that has neither quotas nor budgets."""
    if isinstance(facts, Unreadable):
        yield facts.skips("budgets")
        return
    findings = list(_problems(facts))
    if facts.budgets and not findings:
        message = f"GPU memory is budgeted in {counted(len(facts.budgets), 'namespace')}."
        findings.append(passed("budgets", message))
    yield from findings


def _problems(facts: QuotaFacts) -> Iterator[Finding]:
    if broken := [name for name, budget in facts.budgets.items() if budget.problem]:
        message = f"The budget of {some(broken)} is not a size, so every new claim there is refused."
        yield failed("budgets", message, f"Write {BUDGET_ANNOTATION} like 320Gi.")
    if unbound := sorted(set(facts.with_quota) - facts.budgets.keys()):
        message = f"A ResourceQuota on {_GPU_RESOURCE} does not count gpufrac's claims, in {some(unbound)}."
        yield warned("budgets", message, _FIX)
    # Nothing says where an idle queue's pods will come from, so any budget is taken to be the answer.
    queues = {
        name: namespaces - facts.budgets.keys()
        for name, namespaces in facts.queues.items()
        if namespaces - facts.budgets.keys() or not (namespaces or facts.budgets)
    }
    if queues:
        where = some(sorted(set().union(*queues.values()))) or "the namespaces that use it"
        message = f"The GPU quota of KAI's queue {some(queues)} does not count gpufrac's claims, in {where}."
        yield warned("budgets", message, _FIX)
