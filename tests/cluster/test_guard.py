"""A GPU never runs two modes, and is never left locked to one."""

import contextlib
import itertools
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from controller.serving.registration import CONFIGURATION
from dra_driver.approvals import ANNOTATION, lease_name, read_ledger
from dra_driver.claim_specs import options_of
from dra_driver.devices import read_slice
from dra_driver.names import CLASS_OF_MODE, DRIVER, Mode, gpu_of_pool
from sandbox.api import ApiError
from sandbox.settings import CONTROLLER_PORT, NAMESPACE, NODE_NAME
from tests.cluster.harness import claim_template, container, pod

TIME, SM = Mode.TIME_SLICING, Mode.SM_SHARING
LEASE = lease_name(NODE_NAME)
CLAIMS = "/apis/resource.k8s.io/v1/namespaces/{}/resourceclaims"
MODE_OF_CLASS = {name: mode for mode, name in CLASS_OF_MODE.items()}


def templates(memory, **options):
    """One for each mode, named after it."""
    return [claim_template(mode, memory, device_class=CLASS_OF_MODE[mode], **options) for mode in (TIME, SM)]


def published(cluster):
    return [read_slice(each) for each in cluster.api.items("ResourceSlice", fields=f"spec.driver={DRIVER}")]


def ledger_modes(cluster):
    leases = cluster.api.items("Lease", NAMESPACE, fields=f"metadata.name={LEASE}")
    return read_ledger(next(iter(leases), None)).modes()


def wait_until_idle(cluster):
    cluster.wait_for(
        lambda: not ledger_modes(cluster) and not any(gpu.mode for gpu in published(cluster)),
        "an empty ledger and idle GPUs",
    )


@pytest.fixture(autouse=True)
def _idle_at_first(cluster):
    wait_until_idle(cluster)


def shares_of(claim):
    """(GPU, mode) for each result."""
    [request] = claim["spec"]["devices"]["requests"]
    results = claim["status"].get("allocation", {}).get("devices", {}).get("results", [])
    return [
        (gpu_of_pool(each["pool"]), MODE_OF_CLASS[options_of(request)[0]["deviceClassName"]])
        for each in results
    ]


@contextlib.contextmanager
def never_mixed(cluster):
    """Afterwards replays every change to the namespace's claims, and checks the GPUs after each."""
    path = CLAIMS.format(cluster.namespace)
    listed = json.loads(cluster.api.request("GET", path))
    yield
    query = f"watch=true&timeoutSeconds=1&resourceVersion={listed['metadata']['resourceVersion']}"
    claims = {claim["metadata"]["uid"]: claim for claim in listed["items"]}
    seen = set()
    for event in map(json.loads, cluster.api.request("GET", f"{path}?{query}").splitlines()):
        assert event["type"] != "ERROR", event
        claims[event["object"]["metadata"]["uid"]] = event["object"]
        if event["type"] == "DELETED":
            del claims[event["object"]["metadata"]["uid"]]
        shares = {share for claim in claims.values() for share in shares_of(claim)}
        assert len(shares) == len(dict(shares)), f"a GPU was mixed: {sorted(shares)}"
        seen |= {mode for _, mode in shares}
    assert seen == {TIME, SM}


def guard_refusals(cluster):
    pages = (
        cluster.http_get(f"http://{address}:{CONTROLLER_PORT}/metrics").text
        for address in cluster.sandbox.settings.controllers.values()
    )
    lines = itertools.chain.from_iterable(page.splitlines() for page in pages)
    return sum(float(line.split()[1]) for line in lines if line.startswith("gpufrac_guard_refusals_total"))


def allocate_by_hand(cluster, name, mode, gpu, query=""):
    """Does what the scheduler does, whatever the GPU's computeMode says."""
    spec = claim_template(name, "1Gi", device_class=CLASS_OF_MODE[mode])["spec"]["spec"]
    [claim] = cluster.apply(
        {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaim",
            "metadata": {"name": name},
            "spec": spec,
        }
    )
    [config] = cluster.api.get("DeviceClass", CLASS_OF_MODE[mode])["spec"]["config"]
    result = {"request": "gpu-0", "driver": DRIVER, "pool": gpu.pool, "device": gpu.name}
    result |= {"shareID": claim["metadata"]["uid"], "consumedCapacity": {"memory": "1Gi", "shares": "1"}}
    node = {"key": "metadata.name", "operator": "In", "values": [gpu.node]}
    allocation = {
        "devices": {"results": [result], "config": [{"source": "FromClass", **config}]},
        "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [node]}]},
    }
    cluster.api.patch(
        "ResourceClaim", f"{name}/status{query}", {"status": {"allocation": allocation}}, cluster.namespace
    )


def release(cluster, name):
    cluster.api.patch("ResourceClaim", f"{name}/status", {"status": {"allocation": None}}, cluster.namespace)


def test_in_bursts_of_both_modes_every_pod_that_fits_runs_and_no_gpu_is_mixed(cluster):
    # Three to a GPU, so the eight are exactly enough unless one mode wins more than four of them.
    cluster.apply(*templates("25000Mi"))
    refusals = guard_refusals(cluster)

    def settled():
        """Each GPU shows its mode, every allocated pod runs, and the rest have no room in theirs."""
        phases, claims = cluster.phases(), cluster.items("ResourceClaim")
        taken = Counter(share for claim in claims for share in shares_of(claim))
        waiting = [name for name, phase in phases.items() if phase != "Running"]
        room = {
            mode
            for gpu in published(cluster)
            for mode in (TIME, SM)
            if gpu.mode in (None, mode) and taken[gpu.name, mode] < 3
        }
        return (
            {(gpu.name, gpu.mode) for gpu in published(cluster) if gpu.mode} == taken.keys()
            and len(waiting) == 24 - taken.total()
            and not any(name.startswith(mode) for name in waiting for mode in room)
        )

    def outran_the_attribute():
        told = [line for line in cluster.events() if "FailedScheduling" in line and "already runs" in line]
        return told and guard_refusals(cluster) > refusals

    for turn in range(5):
        if turn and outran_the_attribute():
            break
        modes = [(TIME, SM)[(n + turn) % 2] for n in range(24)]
        with never_mixed(cluster):
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(cluster.apply, (pod(f"{m}-{n}", templates=[m]) for n, m in enumerate(modes))))
            cluster.wait_for(settled, "every pod that fits to run", timeout=180)
            cluster.clear()
    wait_until_idle(cluster)
    assert not [line for line in cluster.events() if "FailedPrepare" in line]
    assert outran_the_attribute(), "the guard never had to refuse an allocation"


def test_one_pod_runs_both_modes_and_a_stuck_pod_holds_up_no_other(cluster):
    # The kubelet waits for volumes before it prepares claims.
    missing = {"name": "missing", "configMap": {"name": "missing"}}
    stuck = pod("stuck", templates=[TIME], volumes=[missing])
    stuck["spec"]["containers"][0]["volumeMounts"] = [{"name": "missing", "mountPath": "/missing"}]
    cluster.apply(*templates("10Gi"), stuck)
    cluster.wait_for_event("stuck", "FailedMount")
    cluster.wait_for(lambda: [gpu for gpu in published(cluster) if gpu.mode is TIME], "the stuck pod's mode")
    cluster.apply(pod("other", templates=[SM]))
    cluster.wait_for_phase("other")
    prepared = cluster.path("/var/lib/kubelet/dra_manager_state").read_text()
    assert (f"other-{SM}" in prepared, f"stuck-{TIME}" in prepared) == (True, False)
    cluster.clear()
    wait_until_idle(cluster)

    containers = [container(mode, "gpu-alloc --hold 1Gi", claims=[mode]) for mode in (TIME, SM)]
    with never_mixed(cluster):
        cluster.apply(pod("both", templates=[TIME, SM], containers=containers))
        assert len({cluster.wait_for_log("both", "total=", mode).split()[0] for mode in (TIME, SM)}) == 2


def test_the_guard_holds_with_a_replica_down_across_a_restart_and_without_its_lease(cluster):
    first, second = published(cluster)[:2]

    def refusal(name, mode, gpu, query=""):
        """Asks until the guard answers: the API server learns of a changed endpoint a moment late."""

        def answer():
            try:
                allocate_by_hand(cluster, name, mode, gpu, query)
            except ApiError as error:
                if "failed calling webhook" in str(error):
                    raise
                return [str(error)]
            return [""]

        return cluster.wait_for(answer, "the guard to answer")[0]

    def assert_refused(gpu, query=""):
        assert f"{gpu.name} already runs time-slicing" in refusal("intruder", SM, gpu, query)

    allocate_by_hand(cluster, "holder", TIME, first)
    allocate_by_hand(cluster, "intruder", SM, second, "?dryRun=All")
    assert_refused(first, "?dryRun=All")
    assert ledger_modes(cluster) == {first.name: TIME}

    cluster.stop("controller-0")
    assert not refusal("second", TIME, second)
    assert_refused(first)
    cluster.stop("controller")
    cluster.api.delete("Lease", LEASE, NAMESPACE)
    release(cluster, "second")
    cluster.start("controller")
    assert not refusal("intruder", SM, second, "?dryRun=All")
    assert_refused(first)

    cluster.api.patch("Lease", LEASE, {"metadata": {"annotations": {ANNOTATION: "{"}}}, NAMESPACE)
    assert_refused(first)
    cluster.wait_for(
        lambda: (
            first.name in cluster.api.get("Lease", LEASE, NAMESPACE)["metadata"]["annotations"][ANNOTATION]
        ),
        "the ledger to be rebuilt",
    )
    assert ledger_modes(cluster) == {first.name: TIME}

    release(cluster, "holder")
    allocate_by_hand(cluster, "intruder", SM, first)
    release(cluster, "intruder")
    wait_until_idle(cluster)


def test_a_refusal_has_the_scheduler_retry_pods_that_found_no_room(cluster):
    gpu = published(cluster)[0]
    allocate_by_hand(cluster, "holder", TIME, gpu)
    cluster.wait_for(lambda: any(each.mode for each in published(cluster)), "the holder's mode")
    cluster.apply(claim_template("huge", "1Ti"), pod("waiting", templates=["huge"]))
    cluster.wait_for_event("waiting", "cannot allocate all claims")

    def reason():  # The scheduler folds a repeated failure into its last event, whatever the new text.
        return str(cluster.get("Pod", "waiting")["status"].get("conditions"))

    # A cordon cannot help the pod, so it shows in its status only if something else has it retried.
    cluster.api.patch("Node", NODE_NAME, {"spec": {"unschedulable": True}})
    try:
        with pytest.raises(ApiError, match="already runs"):
            allocate_by_hand(cluster, "intruder", SM, gpu)
        cluster.wait_for(lambda: "were unschedulable" in reason(), "the pod to be retried", timeout=45)
    finally:
        cluster.api.patch("Node", NODE_NAME, {"spec": {"unschedulable": None}})
        cluster.wait_for(lambda: not cluster.api.get("Node", NODE_NAME)["spec"].get("taints"), "no taint")


def test_without_the_guard_prepare_refuses_the_mix(cluster):
    cluster.apply(*templates("10Gi"), pod("holder", templates=[TIME]))
    cluster.wait_for_phase("holder")
    [gpu] = cluster.wait_for(lambda: [gpu for gpu in published(cluster) if gpu.mode], "the holder's mode")

    kind = "ValidatingWebhookConfiguration"
    cluster.api.delete(kind, CONFIGURATION)
    try:
        cluster.wait_for(lambda: allocate_by_hand(cluster, "mix", SM, gpu) or True, "the guard to be gone")
        intruder = pod("intruder", templates=["mix"])
        intruder["spec"]["resourceClaims"] = [{"name": "mix", "resourceClaimName": "mix"}]
        cluster.apply(intruder)
        assert "FailedPrepareDynamicResources" in cluster.wait_for_event("intruder", "already runs")
        assert cluster.phases() == {"holder": "Running", "intruder": "Pending"}
        assert not cluster.api.items(kind, fields=f"metadata.name={CONFIGURATION}")
    finally:
        cluster.apply(
            {
                "apiVersion": "admissionregistration.k8s.io/v1",
                "kind": kind,
                "metadata": {"name": CONFIGURATION},
            }
        )
        cluster.wait_for(lambda: cluster.api.get(kind, CONFIGURATION).get("webhooks"), "the guard's return")
        cluster.start("controller")
    cluster.clear()
    wait_until_idle(cluster)


def test_with_the_controller_down_only_its_own_business_stops(cluster):
    gpu = published(cluster)[0]
    cluster.apply(*templates("10Gi"), pod("leaving", templates=[TIME]))
    cluster.wait_for_phase("leaving")
    allocate_by_hand(cluster, "waiting", TIME, gpu, "?dryRun=All")
    cluster.stop("controller")

    with pytest.raises(ApiError, match=f'failed calling webhook "claims.{DRIVER}"'):
        cluster.apply(claim_template("ours", "1Gi"))
    with pytest.raises(ApiError, match=f'failed calling webhook "guard.{DRIVER}"'):
        allocate_by_hand(cluster, "waiting", TIME, gpu)

    nic = claim_template("nic", device_class="nic.example.com")
    cluster.apply(nic, nic | {"kind": "ResourceClaim", "spec": nic["spec"]["spec"]}, pod("plain"))
    cluster.apply(nic | {"kind": "ResourceClaim", "metadata": {"name": "empty"}, "spec": {}})
    result = {"request": "gpu-0", "driver": "nic.example.com", "pool": "pool", "device": "nic-0"}
    status = {"status": {"allocation": {"devices": {"results": [result]}}}}
    cluster.api.patch("ResourceClaim", "nic/status", status, cluster.namespace)
    nothing = {"status": {"allocation": {"devices": {}}}}
    cluster.api.patch("ResourceClaim", "empty/status", nothing, cluster.namespace)
    [held] = cluster.get("Pod", "leaving")["status"]["resourceClaimStatuses"]
    cluster.kubectl("label", "resourceclaim", held["resourceClaimName"], "edited=yes")
    cluster.wait_for_phase("plain")

    # Its release, its finalizer's removal and its deletion.
    cluster.delete("Pod", "leaving")
    cluster.wait_for(lambda: not cluster.items("ResourceClaim", labels="edited=yes"), "the claim to go")
    cluster.start("controller")
    wait_until_idle(cluster)


def test_another_drivers_deeply_nested_claim_breaks_no_watch(cluster):
    opaque = {"driver": "other.example.com", "parameters": {"deep": "NESTED"}}
    request = {"name": "other", "exactly": {"deviceClassName": "other"}}
    spec = {"devices": {"requests": [request], "config": [{"opaque": opaque}]}}
    claim = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": "deep"}}
    text = json.dumps(claim | {"spec": spec}).replace('"NESTED"', "[" * 4000 + "]" * 4000)
    path = CLAIMS.format(cluster.namespace)
    cluster.run("sh", "-c", 'printf %s "$1" | kubectl create --raw "$2" -f -', "-", text, path)
    try:
        cluster.restart("controller")
        cluster.apply(*templates("1Gi"), pod("after", templates=[TIME]))
        cluster.wait_for(lambda: ledger_modes(cluster), "an approval")
        cluster.run("gpufrac", "status")
    finally:
        cluster.run("kubectl", "delete", "--raw", f"{path}/deep")
