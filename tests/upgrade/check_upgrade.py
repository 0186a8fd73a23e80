"""From each release to the checkout and back, by Helm on two nodes, for `make test-upgrade`.

Both sides are real images, built from their own source, under their own charts. pytest does not find this
file by itself.
"""

import re

import pytest

from dra_driver.charges import BUDGET_ANNOTATION
from dra_driver.devices import read_slice
from sandbox import chart, image
from sandbox.client import Sandbox
from sandbox.settings import NAMESPACE, Settings, default_cache
from tests.cluster.harness import PROGRAMS, Cluster, claim_template, pod
from tests.cluster.node import leftovers, limits, on_gpus, restarts
from tests.cluster.teams import claim, wait_for_webhook
from tests.upgrade import releases, workloads
from tests.upgrade.observer import Observer
from tests.upgrade.workloads import KINDS, SICK, SLICED, SLOTTED, TIERED, WHOLE, policy

NODES = ["node-a", "node-b"]
SLOTS = 4
LONG_TIME_SLICE = 3

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module", params=releases.RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def source(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp(release)
    releases.unpack(release, folder)
    return folder


@pytest.fixture(scope="module")
def images(release, source):
    with (
        image.built(default_cache(), print, source, release) as old,
        image.built(default_cache(), print) as new,
    ):
        yield old, new


@pytest.fixture(params=["released_simulator", "present_simulator"])
def simulator(request):
    """A real driver may be like either."""
    return request.param


@pytest.fixture
def cluster(release, source, images, simulator, tmp_path):
    """It runs the release, and has the checkout's image at hand."""
    old, new = images
    with Sandbox(tmp_path / "state", print) as sandbox:
        sandbox.up(Settings(bare=True, nodes=len(NODES), gpus=workloads.GPUS, **PROGRAMS))
        if simulator == "released_simulator":
            releases.use_simulator_of(source, sandbox)
        chart.load_image(sandbox, new)
        chart.install(sandbox, old, releases.values(release, policy(SLOTS)), print, source / "charts/gpufrac")
        yield Cluster(sandbox)


def test_an_upgrade_and_a_rollback_disturb_no_pod_and_forget_nothing(cluster, release, source):
    with Observer(cluster) as observer:
        kinds = kinds_on_offer(cluster)
        residents = store_some_of_everything(cluster, kinds)
        # The GPU is in use, so only its stored shape keeps it in slots from here on.
        releases.upgrade(cluster, source / "charts/gpufrac", releases.values(release, policy(None)))

        def upgrade():
            releases.upgrade(cluster, chart.folder(), releases.values(image.TAG, policy(None)))

        change_under_pods(cluster, observer, "upgrade", upgrade, residents)

        # The rollback gets the new side's files, and on one node its MPS supervisor.
        leaving = [name for name in residents if name.endswith("node-b")]
        check_that_pods_leave_cleanly(cluster, leaving, ["node-b"])
        # Where a release takes MPS v3 for legacy MPS, its plugin cannot use the new supervisor's daemon.
        supervisors = [release, image.TAG if "burst" in kinds else release]
        if supervisors[1] != release:
            (supervisor,) = releases.pods_of(cluster, "mps", "node-b")
            cluster.api.delete("Pod", supervisor["metadata"]["name"], NAMESPACE)
            releases.wait_for_pods(cluster, image.TAG, "mps", node="node-b")
        residents = {name: kind for name, kind in residents.items() if name not in leaving}
        residents |= workloads.start(cluster, "new", [kind for kind in kinds if kind != "slot"], NODES)
        start_a_preemption(cluster)

        change_under_pods(
            cluster, observer, "rollback", lambda: releases.roll_back(cluster, release), residents
        )
        assert [releases.tag_of(*releases.pods_of(cluster, "mps", node)) for node in NODES] == supervisors
        cluster.wait_for(lambda: not holds(cluster), "the hold to go")
        cluster.delete("Pod", "urgent")
        cluster.exec("whole", "touch /tmp/end", check=False)
        check_that_pods_leave_cleanly(cluster, [*residents, "whole"], NODES)
        check_that_nothing_went_wrong(cluster, observer)
    print(f"{observer.looks} looks at each driver found every limit in place")


def store_some_of_everything(cluster, kinds):
    """Records, settings, faults, shapes and MPS namespaces on the nodes, and both kinds of ledger."""
    budget = {"metadata": {"annotations": {BUDGET_ANNOTATION: "1Ti"}}}
    cluster.api.patch("Namespace", cluster.namespace, budget)
    wait_for_webhook(cluster, claim("probe", "15Ti"), "budget")
    releases.tell_drivers(cluster.sandbox, "xid", SICK, 79)
    cluster.wait_for(lambda: all(gpus(cluster)[node, SICK].fault for node in NODES), "the faults to show")
    releases.tell_drivers(cluster.sandbox, "recover", SICK)  # Now only the plugin's file knows.
    cluster.apply(*(kind.template() for kind in KINDS.values() if kind.gpus))
    cluster.apply(claim_template("whole", device_class="whole-device", selector=on_gpus(WHOLE)))
    cluster.apply(
        whole_gpu_pod("whole", "until [ -e /tmp/end ]; do sleep 1; done", terminationGracePeriodSeconds=1800)
    )
    cluster.wait_for_phase("whole")
    return workloads.start(cluster, "old", kinds, NODES)


def kinds_on_offer(cluster):
    may_burst = all(gpu.burst == "all" for gpu in gpus(cluster).values() if gpu.index == SLICED)
    return [kind for kind in KINDS if may_burst or kind != "burst"]


def whole_gpu_pod(name, command, **spec):
    return pod(name, command, templates=["whole"], nodeSelector={"kubernetes.io/hostname": "node-a"}, **spec)


def start_a_preemption(cluster):
    """Its victim, which the old side allocated, is slow to end. So the rollback meets a hold."""
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    cluster.apply(kind | {"metadata": {"name": "urgent"}, "value": 1000})
    cluster.apply(whole_gpu_pod("urgent", None, priorityClassName="urgent"))
    cluster.wait_for(lambda: "deletionTimestamp" in cluster.get("Pod", "whole")["metadata"], "the eviction")
    assert holds(cluster)


def holds(cluster):
    return cluster.api.items("ResourceClaim", NAMESPACE)


def gpus(cluster):
    found = filter(None, map(read_slice, cluster.api.items("ResourceSlice")))
    return {(gpu.node, gpu.index): gpu for gpu in found}


def change_under_pods(cluster, observer, name, change, residents):
    before = steady_state(cluster, residents)
    print(f"Starting the {name}")
    with workloads.pods_keep_starting(cluster, name, NODES) as started:
        change()
    assert steady_state(cluster, residents) == before
    assert before["shapes and faults"]["node-a", SLOTTED][0] == SLOTS
    assert [before["shapes and faults"][node, SICK][1] for node in NODES] == ["xid-79", "xid-79"]
    assert [each[TIERED] for each in before["time slices"]] == [LONG_TIME_SLICE] * len(NODES)
    check_that_containers_start_again(cluster, residents)
    check_that_nothing_went_wrong(cluster, observer)
    print(f"Through the {name}, {len(residents)} pods kept their limits and {len(started)} more started")


def steady_state(cluster, residents):
    """What neither side may change. A Lease that was deleted and made again would have another UID."""

    def only_residents_are_left():
        return sum(len(limits(node)) for node in nodes) == sum(kind.shares for kind in residents.values())

    nodes = cluster.sandbox.nodes
    cluster.wait_for(only_residents_are_left, "a limit for each resident, and no other")
    states = [node.driver.state() for node in nodes]
    claims = (each for name in residents for each in cluster.get("Pod", name)["spec"]["resourceClaims"])
    templates = {each["resourceClaimTemplateName"] for each in claims}
    leases = [f"{cluster.namespace}-budget", *(f"{node}-modes" for node in NODES)]
    return {
        "limits": [limits(node) for node in nodes],
        "processes": [sorted(each["pid"] for each in state["processes"]) for state in states],
        "MPS daemons": [[each["pid"] for each in state["mps"]] for state in states],
        "time slices": [[gpu["time_slice"] for gpu in state["gpus"]] for state in states],
        "restarts": {name: restarts(cluster, name) for name in residents},
        "shapes and faults": {key: (gpu.slots, gpu.fault) for key, gpu in gpus(cluster).items()},
        "modes": {key: gpu.mode for key, gpu in gpus(cluster).items()},
        "leases": [cluster.api.get("Lease", name, NAMESPACE)["metadata"]["uid"] for name in leases],
        "templates": {
            name: cluster.get("ResourceClaimTemplate", name)["metadata"]["uid"] for name in templates
        },
        "certificate": cluster.api.get("Secret", "gpufrac-controller-tls", NAMESPACE)["data"],
    }


def check_that_containers_start_again(cluster, residents):
    """The other side's CDI spec and record have to serve this side's hook."""
    expected = {name: restarts(cluster, name) + 1 for name in residents}
    for node in cluster.sandbox.nodes:
        holders = [str(each["pid"]) for each in node.driver.state()["processes"]]
        node.run(["sh", "-c", 'kill "$@"', "-", *holders], check=True)
    for name, kind in residents.items():
        cluster.wait_for(lambda name=name: restarts(cluster, name) == expected[name], f"{name} to restart")
        kind.check_view(cluster, name)


def check_that_pods_leave_cleanly(cluster, pods, nodes):
    cluster.delete("Pod", *pods)
    for node in map(cluster.sandbox.node, nodes):
        cluster.wait_for(lambda node=node: leftovers(node) == [], f"{node.name} to be clean")
        assert node.driver.state()["gpus"][TIERED]["time_slice"] == 0
        cluster.wait_for(
            lambda node=node: (gpu := gpus(cluster).get((node.name, SLOTTED))) and not gpu.slots,
            "the idle GPU to take its new shape",
        )


def check_that_nothing_went_wrong(cluster, observer):
    complaints = observer.complaints()
    print(*complaints, sep="\n")
    # What cannot be read is rebuilt, which would hide it from every other check.
    assert [
        each
        for each in complaints
        if re.search(r'"level": "error"|Traceback|damaged|has format|without a record', each)
    ] == []
    assert observer.violations == set()
    assert [each for each in cluster.events() if re.search(" Failed(PrepareDynamicResources)?: ", each)] == []
    for node in NODES:
        metrics = cluster.api.request("GET", f"/api/v1/nodes/{node}/proxy/metrics")
        outcomes = re.findall(r'^dra_operations_duration_seconds_count.*is_error="(\w+)"', metrics, re.M)
        # The 1.34 kubelet has this label the wrong way round. With one value, all ended as the good ones did.
        assert len(set(outcomes)) == 1, f"A prepare or an unprepare failed on {node}\n\n{cluster.describe()}"
