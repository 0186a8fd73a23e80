"""Decides, from what was read of a cluster, what stands in gpufrac's way there."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from controller.serving.registration import CONFIGURATION
from dra_driver.cluster.snapshot import Gpu, read_gpu
from dra_driver.devices import PublishedGpu
from dra_driver.kube import Json
from dra_driver.names import DRIVER, NO_GPU, Enforcement
from dra_driver.sizes import parse_quantity
from dra_driver.versions import OLDEST_VERSION, parse_version
from dra_driver.wording import counted, some
from gpufrac.doctor import versions
from gpufrac.doctor.cluster_facts import LISTS_GATE, TAINTS_GATE, Answer, ClusterFacts, Node
from gpufrac.doctor.findings import Finding, Status, Unreadable, failed, noted, passed, skipped, warned
from gpufrac.doctor.quotas import check_quotas
from gpufrac.doctor.schedulers import GATE, KAI, KUBE_SCHEDULER, VOLCANO, check_scheduler
from gpufrac.doctor.stranding import check_stranding

_REINSTALL = "Run `helm upgrade --install` for gpufrac again."
_ON_THE_NODE = "Run `gpufrac doctor --node` there."
_WITHOUT_GATE = {
    GATE: "each GPU is published as equal slots and requests are rounded up to them",
    LISTS_GATE: "a portion cannot be placed where GPUs differ in size",
    TAINTS_GATE: "an unhealthy GPU is withdrawn instead of tainted",
}
# Device plugins that hand out whole GPUs or parts of them.
_GPU_RESOURCES = ("nvidia.com/gpu", "volcano.sh/vgpu-number", "volcano.sh/gpu-number")
_MIG_RESOURCES = "nvidia.com/mig-"


def check_cluster(facts: ClusterFacts) -> Iterator[Finding]:
    yield from versions.check_version(facts.version)
    if parse_version(facts.version) < OLDEST_VERSION:
        yield skipped("cluster", "Every other check needs the DRA API.")
        return
    yield from _gates(facts.gates)
    yield from _schedulers(facts)
    yield from _classes(facts.classes, facts.shipped_classes)
    yield from _registration(facts.validating, facts.mutating)
    yield _controller(facts.bad_claim)
    yield from check_quotas(facts.quotas)
    if isinstance(facts.slices, Unreadable):
        yield from (facts.slices.skips(check) for check in ("gpus", "kubelets", "allocators"))
        return
    ours = [read_gpu(each) for each in facts.slices if each["spec"]["driver"] == DRIVER]
    gpus = [gpu.published for gpu in ours if gpu.published]
    if strange := [gpu.pool for gpu in ours if not (gpu.published or gpu.withdrawn)]:
        message = f"This release cannot read the ResourceSlice of {some(strange)}."
        for check in ("gpus",) if gpus else ("gpus", "kubelets", "allocators"):
            yield skipped(check, message, "Run the release of gpufrac that the nodes run.")
        if not gpus:
            return
    yield from _gpus(gpus, withdrawn=[gpu.pool for gpu in ours if gpu.withdrawn and not gpu.withheld])
    yield from _policies(ours)
    yield from _withheld(ours, nodes_with_gpus={gpu.node for gpu in gpus})
    if isinstance(facts.nodes, Unreadable):
        yield from (facts.nodes.skips(check) for check in ("kubelets", "allocators"))
        return
    names = {gpu.node for gpu in gpus}
    nodes = [node for node in facts.nodes if node.name in names]
    yield versions.check_kubelets({node.name: node.kubelet_version for node in nodes})
    yield from _allocators(gpus, nodes, facts.slices)
    yield from check_stranding(
        [gpu for gpu in gpus if not gpu.mig], {node.name: node.allocatable for node in nodes}, facts.pods
    )


def _gates(gates: Mapping[str, bool] | Unreadable) -> Iterator[Finding]:
    if isinstance(gates, Unreadable):
        fix = "Pass -n with a namespace in which you may create ResourceClaimTemplates."
        yield skipped("gates", f"A dry run was refused: {gates.reason}", fix)
        return
    if on := [gate for gate, is_on in gates.items() if is_on]:
        yield passed("gates", f"The API server has {', '.join(on)} on.")
    for gate in (gate for gate, is_on in gates.items() if not is_on):
        yield Finding(
            "gates",
            Status.NOTE if gate == TAINTS_GATE else Status.WARN,
            f"{gate} is off, so {_WITHOUT_GATE[gate]}.",
            f"Start the control plane and the kubelets with --feature-gates={gate}=true.",
        )


def _schedulers(facts: ClusterFacts) -> Iterator[Finding]:
    if not isinstance(facts.gates, Unreadable) and not facts.gates[GATE]:
        yield skipped("scheduler", f"No scheduler needs {GATE} while the API server lacks it.")
        return
    found = [] if isinstance(facts.schedulers, Unreadable) else facts.schedulers
    yield from map(check_scheduler, found)
    allocated = _check_allocations(facts)
    if allocated.status is Status.FAIL or not any(each.product is KUBE_SCHEDULER for each in found):
        yield allocated
    for product, name in ((KAI, "KAI Scheduler"), (VOLCANO, "Volcano")):
        if isinstance(facts.schedulers, Unreadable):
            yield facts.schedulers.skips(product.check)
        elif not any(each.product is product for each in found):
            yield noted(product.check, f"No Deployment runs {name}'s image.")


def _check_allocations(facts: ClusterFacts) -> Finding:
    """A managed cluster hides its scheduler's flags, but what that allocates shows them."""
    recorded: list[str] = []
    unrecorded: list[str] = []
    if not isinstance(facts.allocations, Unreadable) and not isinstance(facts.slices, Unreadable):
        shareable = {
            (each["spec"]["pool"]["name"], device["name"])
            for each in facts.slices
            for device in each["spec"].get("devices") or []
            if device.get("allowMultipleAllocations")
        }
        for claim, grants in facts.allocations.items():
            for grant in grants:
                if (grant.pool, grant.device) in shareable and not grant.admin_access:
                    (unrecorded if grant.amount is None else recorded).append(claim)
    if unrecorded:
        return failed(
            "scheduler",
            f"A scheduler without {GATE} allocated {some(unrecorded)}, recording no amount of memory.",
            f"{KUBE_SCHEDULER.how_to_enable} Then delete those claims' pods.",
        )
    if recorded:
        return passed("scheduler", "Every allocated share records its amount of memory.")
    return skipped(
        "scheduler",
        f"Neither kube-scheduler's flags nor an allocated share shows whether it has {GATE} on.",
        "Run `gpufrac selftest`, which allocates a share.",
    )


def _classes(classes: Mapping[str, Json] | Unreadable, shipped: Mapping[str, Json]) -> Iterator[Finding]:
    if isinstance(classes, Unreadable):
        yield classes.skips("classes")
        return
    if missing := sorted(shipped.keys() - classes.keys()):
        yield failed("classes", f"There is no DeviceClass {some(missing)}.", _REINSTALL)
    edited = [
        name
        for name in sorted(shipped.keys() & classes.keys())
        if any(classes[name].get(key) != shipped[name][key] for key in ("selectors", "config"))
    ]
    if edited:
        message = f"The selectors or config of {some(edited)} differ from this release's."
        yield warned("classes", message, f"If that was not intended: {_REINSTALL}")
    if not missing and not edited:
        yield passed("classes", f"{some(shipped)} are as this release ships them.")
    if misnamed := [name for name, spec in classes.items() if "gpu" in name.lower() and DRIVER in str(spec)]:
        message = (
            f"KAI Scheduler would count each share of {some(misnamed)} as a whole GPU, because the name "
            'contains "gpu".'
        )
        yield warned("classes", message, "If you use KAI, rename the class.")


def _registration(
    validating: Mapping[str, Sequence[str]] | Unreadable, mutating: Mapping[str, Sequence[str]] | Unreadable
) -> Iterator[Finding]:
    problems = []
    for kind, found, webhook in (
        ("Validating", validating, "guard"),
        ("Mutating", mutating, "translate-pods"),
    ):
        title = f"{kind}WebhookConfiguration {CONFIGURATION}"
        if isinstance(found, Unreadable):
            problems.append(found.skips("webhooks"))
        elif CONFIGURATION not in found:
            problems.append(failed("webhooks", f"{title} is missing.", _REINSTALL))
        elif f"{webhook}.{DRIVER}" not in found[CONFIGURATION]:
            fix = "The controller fills it in: see that its pods run, and read their logs."
            problems.append(failed("webhooks", f"{title} lacks the webhook {webhook}.", fix))
    if not isinstance(mutating, Unreadable) and (
        earlier := [
            name
            for name, webhooks in mutating.items()
            if name < CONFIGURATION
            and any(word in each for each in (name, *webhooks) for word in ("kueue", "kai-admission"))
        ]
    ):
        message = f"{some(earlier)} sorts before {CONFIGURATION}, so it sees pods before they are translated."
        problems.append(warned("webhooks", message, "Install it under a name that sorts later."))
    yield from problems or [passed("webhooks", "The mode guard and translation are registered.")]


def _controller(answer: Answer) -> Finding:
    fix = "See that the controller's pods are ready, and that the API server can reach their port 9443."
    if f'{DRIVER}" denied the request' in answer.message:
        return passed("controller", "The controller answers: it refused a bad claim in a dry run.")
    if "failed calling webhook" in answer.message and DRIVER in answer.message:
        message = (
            f"The controller does not answer, so no fraction can be created or allocated: {answer.message}"
        )
        return failed("controller", message, fix)
    if answer.status == 201:
        return failed("controller", "A bad claim passed a dry run: nothing validates claims.", fix)
    return skipped("controller", f"A dry run failed before it reached the controller: {answer.message}")


def _gpus(gpus: Sequence[PublishedGpu], withdrawn: Sequence[str]) -> Iterator[Finding]:
    if not gpus:
        fix = f"See that the plugin's pods run on the GPU nodes. {_ON_THE_NODE}"
        yield failed("gpus", "No node publishes a GPU.", fix)
    if enforcing := [gpu for gpu in gpus if gpu.enforcement is Enforcement.CGROUP]:
        hosts = {gpu.node for gpu in enforcing}
        where = f"{counted(len(enforcing), 'GPU')} on {counted(len(hosts), 'node')}"
        yield passed("gpus", f"{where} can limit each container's memory.")
    if instances := [gpu for gpu in gpus if gpu.mig]:
        where = f"{counted(len(instances), 'MIG instance')} on {some(gpu.node for gpu in instances)}"
        yield passed("gpus", f"The hardware sets the size of {where}.")
    for enforcement, meaning in (
        (Enforcement.MPS, "limit memory only under sm-sharing, for each process that cooperates"),
        (Enforcement.NONE, "do not limit time-sliced memory at all"),
    ):
        if nodes := [gpu.node for gpu in gpus if gpu.enforcement is enforcement and not gpu.mig]:
            yield warned("gpus", f"GPUs on {some(nodes)} {meaning}.", _ON_THE_NODE)
    if sick := [*withdrawn, *(f"{gpu.pool} ({gpu.fault})" for gpu in gpus if gpu.fault)]:
        fix = "Read the node's events, and reset a GPU that has faulted."
        yield warned("gpus", f"No new share can go to {some(sick)}.", fix)


def _policies(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    if invalid := [gpu for gpu in gpus if gpu.policy_problem]:
        message = (
            f"The node policy is invalid on {some(gpu.node for gpu in invalid)}, so the last good one stays "
            f"in force: {invalid[0].policy_problem}"
        )
        yield Finding(
            "gpus", Status.FAIL, message, "Correct the file, and try it with `gpufrac policy check`."
        )
    if pending := [gpu for gpu in gpus if gpu.pending_change]:
        message = (
            f"A change of the node policy ({some(gpu.pending_change for gpu in pending)}) is pending on "
            f"{some(gpu.title for gpu in pending)}. Until a GPU takes it, no pod is evicted for room there."
        )
        fix = "Wait until each is idle, or empty it with `gpufrac drain NODE GPU` and then uncordon it."
        yield Finding("gpus", Status.WARN, message, fix)


def _withheld(gpus: Sequence[Gpu], nodes_with_gpus: set[str]) -> Iterator[Finding]:
    """One finding for each reason, in the words of the first node that gives it."""
    notes = [(gpu, gpu.withheld) for gpu in gpus if gpu.withheld]
    for reason in dict.fromkeys(why.reason for _, why in notes):
        alike = [(gpu, why) for gpu, why in notes if why.reason == reason]
        names = some(f"any GPU of {gpu.node}" if gpu.name == NO_GPU else gpu.pool for gpu, _ in alike)
        why = alike[0][1]
        message = why.sentence(names)
        if not why.is_fault:
            yield noted("gpus", message)
        else:
            idles_a_node = any(gpu.node not in nodes_with_gpus for gpu, _ in alike)
            yield Finding("gpus", Status.FAIL if idles_a_node else Status.WARN, message, _ON_THE_NODE)


def _allocators(
    gpus: Sequence[PublishedGpu], nodes: Sequence[Node], slices: Sequence[Json]
) -> Iterator[Finding]:
    if not gpus:
        yield skipped("allocators", "No node publishes a GPU.")
        return
    findings = [*_device_plugins(gpus, nodes), *_other_drivers(gpus, slices)]
    message = "No device plugin or other DRA driver offers the same GPUs."
    yield from findings or [passed("allocators", message)]


def _device_plugins(gpus: Sequence[PublishedGpu], nodes: Sequence[Node]) -> Iterator[Finding]:
    ours = Counter(gpu.node for gpu in gpus if not gpu.mig)
    with_mig = {gpu.node for gpu in gpus if gpu.mig}
    clashing, divided = [], []
    for node in nodes:
        offered = {
            name: amount
            for name, text in node.allocatable.items()
            if name.startswith(_GPU_RESOURCES) or (name.startswith(_MIG_RESOURCES) and node.name in with_mig)
            if (amount := parse_quantity(text))
        }
        total = node.labels.get("nvidia.com/gpu.count", "")
        if any(name.startswith(_MIG_RESOURCES) for name in offered):
            clashing.append(f"{node.name} ({max(offered)})")
        elif offered and total.isdecimal() and ours[node.name] + sum(offered.values()) <= int(total):
            divided.append(node.name)
        elif offered:
            clashing.append(f"{node.name} ({min(offered)})")
    if clashing:
        yield failed(
            "allocators",
            f"A device plugin offers GPUs on {some(clashing)} too, so one GPU can be given out twice.",
            "Stop it on those nodes. Under the GPU Operator, label each "
            "nvidia.com/gpu.deploy.device-plugin=false.",
        )
    if divided:
        yield warned(
            "allocators",
            f"A device plugin offers some GPUs on {some(divided)}, and the node does not say which.",
            "See that gpufrac's policy excludes exactly those.",
        )


def _other_drivers(gpus: Sequence[PublishedGpu], slices: Sequence[Json]) -> Iterator[Finding]:
    node_of = {gpu.uuid.lower(): gpu.node for gpu in gpus}
    clashes = [
        (each["spec"]["driver"], node)
        for each in slices
        if each["spec"]["driver"] != DRIVER
        for device in each["spec"].get("devices") or []
        for attribute in device.get("attributes", {}).values()
        if (node := node_of.get(attribute.get("string", "").lower()))
    ]
    if clashes:
        drivers, nodes = zip(*clashes, strict=True)
        yield failed(
            "allocators",
            f"The DRA driver {some(drivers)} offers the same GPUs on {some(nodes)}, "
            "so one can be given out twice.",
            "Keep its GPU plugin off those nodes, or exclude those GPUs in gpufrac's policy.",
        )
