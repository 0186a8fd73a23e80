"""The image and the chart on a real kubelet: install, upgrade, rollback, a new NVIDIA driver and uninstall.

The tests share one release, and run in this order.
"""

import contextlib
import copy
import itertools
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from dra_driver.names import DRIVER
from sandbox import chart, image, nvidia
from sandbox.api import ApiError
from sandbox.nvidia.root import LIBRARY_DIRECTORY
from sandbox.settings import CONFIG, DRIVER_ROOT, NAMESPACE, NODE_NAME, default_cache
from tests.chart.documented import VALUES
from tests.cluster.harness import Cluster, claim_template, pod
from tests.cluster.node import (
    SM_SHARING,
    allocates,
    driver,
    limits,
    on_gpus,
    published,
    restarts,
    seen_by,
    slices,
)

GPUS = "h100=6"
HOLD = ["gpu-alloc", "--info", "--hold", "2Gi"]
TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
FRACTION = {"gpu-memory": "4096"}
CLIENT_LABEL = "nvidia.com/gpu.deploy.client"
POLICY = (
    f"{{apiVersion: {DRIVER}/v1alpha1, kind: SharingPolicy, rules: [{{match: {{index: 5}}, tier: batch}}]}}"
)


def render(cluster, values, *options, namespace=NAMESPACE):
    options = (f"--namespace={namespace}", "--kube-version=1.34.0", "--values=-", *options)
    return cluster.run(
        "helm", "template", chart.RELEASE, chart.folder(), *options, input=json.dumps(values)
    ).stdout


def admission(cluster, annotations):
    """What becomes of a new pod, which its gate keeps from running."""
    manifest = pod("", annotations=annotations, schedulingGates=[{"name": "example.com/held"}])
    manifest["metadata"]["generateName"] = "held-"
    try:
        stored = cluster.api.create(restricted(manifest), cluster.namespace)
    except ApiError as error:
        if "gpufrac has not translated this pod" in str(error):
            return "refused by the policy"
        return "refused by the webhook" if "failed calling webhook" in str(error) else str(error)
    cluster.api.delete("Pod", stored["metadata"]["name"], cluster.namespace)
    return "has a claim" if stored["spec"].get("resourceClaims") else "has no claim"


@contextlib.contextmanager
def pods_keep_coming(cluster):
    """Gives the list of what became of an annotated pod and of a plain one, again and again."""
    stop, outcomes = threading.Event(), []

    def once():
        outcomes.append((admission(cluster, FRACTION), admission(cluster, {"team": "web"})))

    def run():
        while not stop.wait(0.2):
            once()

    once()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run)
        try:
            yield outcomes
        finally:
            stop.set()
        running.result()
    once()


@pytest.fixture(scope="module")
def during_install():
    """Makes pods all through the install, with the policy applied ahead of it as the manual says."""
    install, seen = chart.install, []

    def watched(sandbox, archive, values, progress):
        with Cluster(sandbox) as cluster:
            policy = render(cluster, values, "--show-only=templates/untranslated.yaml")
            cluster.run("kubectl", "apply", "--server-side", "-f-", input=policy)
            cluster.wait_for(lambda: admission(cluster, FRACTION) == "refused by the policy", "the policy")
            with pods_keep_coming(cluster) as outcomes:
                install(sandbox, archive, values, progress)
            seen.extend(outcomes)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chart, "install", watched)
        yield seen


@pytest.fixture(scope="module")
def sandbox(start_sandbox, tmp_path_factory, during_install):
    policy = tmp_path_factory.mktemp("policy") / "policy.yaml"
    policy.write_text(POLICY)
    started = start_sandbox(
        from_chart=True, gpus=GPUS, controller_replicas=2, args={"plugin": [f"--policy={policy}"]}
    )
    started.api.patch("Node", NODE_NAME, {"spec": {"taints": [TAINT]}})
    return started


@pytest.fixture
def cluster(sandbox):
    with Cluster(sandbox) as fresh:
        restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
        fresh.api.patch("Namespace", fresh.namespace, {"metadata": {"labels": restricted}})
        yield fresh


def restricted(manifest, tolerating=True):
    spec = manifest["spec"]
    spec["securityContext"] = {
        "runAsNonRoot": True,
        "runAsUser": 1000,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    for container in spec["containers"]:
        container["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    if tolerating:
        spec["tolerations"] = [TAINT]
    return manifest


def start_both_modes(cluster):
    cluster.apply(
        claim_template("sliced", "4Gi", selector=on_gpus(0)),
        claim_template("shared", "4Gi", selector=on_gpus(1), device_class=SM_SHARING),
        *(restricted(pod(name, HOLD, templates=[name])) for name in ("sliced", "shared")),
    )
    for name in ("sliced", "shared"):
        assert list(seen_by(cluster, name).values()) == [4096]
    assert "mps=on" in cluster.logs("shared")


def helm(cluster, *arguments):
    return cluster.run("helm", f"--namespace={NAMESPACE}", *arguments, timeout=240)


def upgrade(cluster, *settings):
    changes = [f"--set={setting}" for setting in settings]
    helm(
        cluster,
        "upgrade",
        chart.RELEASE,
        chart.folder(),
        f"--values={CONFIG}/values.json",
        *changes,
        "--wait=legacy",
    )


def pods_of(cluster, component):
    found = cluster.api.items("Pod", NAMESPACE, labels=f"app.kubernetes.io/component={component}")
    return {each["metadata"]["name"]: each for each in found}


def is_ready(found):
    return any(status["ready"] for status in found["status"].get("containerStatuses", []))


def wait_for_replacement(cluster, component, old):
    def replaced():
        now = pods_of(cluster, component)
        return now and not now.keys() & old.keys() and all(map(is_ready, now.values()))

    cluster.wait_for(replaced, f"new {component} pods")


def test_throughout_the_install_an_annotated_pod_was_translated_or_refused(cluster, during_install):
    annotated, plain = map(set, zip(*during_install, strict=True))
    assert annotated - {"has a claim", "refused by the webhook"} == {"refused by the policy"}
    assert plain == {"has no claim"}
    cluster.wait_for(lambda: admission(cluster, FRACTION) == "has a claim", "translation")


def test_the_api_server_accepts_the_install_pages_values_for_each_kind_of_cluster(cluster):
    def objects(values):
        text = render(cluster, values | {"image": {"repository": "a"}}, namespace=cluster.namespace)
        return [each for each in yaml.safe_load_all(text) if each]

    def dry_run(manifest):
        path = cluster.api._path_of(manifest, cluster.namespace)
        cluster.api.request("POST", f"{path}?dryRun=All&fieldValidation=Strict", manifest)

    def may_be_privileged(account):
        asked = {"group": "security.openshift.io", "resource": "securitycontextconstraints", "verb": "use"}
        spec = {
            "user": f"system:serviceaccount:{cluster.namespace}:gpufrac-{account}",
            "resourceAttributes": asked | {"name": "privileged", "namespace": cluster.namespace},
        }
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "metadata": {}}
        return cluster.api.create(review | {"spec": spec})["status"]["allowed"]

    privileged = {"pod-security.kubernetes.io/enforce": "privileged"}
    cluster.api.patch("Namespace", cluster.namespace, {"metadata": {"labels": privileged}})
    usual = objects({})
    cluster.apply(*(each for each in usual if each["kind"] == "ServiceAccount"))
    changed = {
        name: [each for each in objects(values) if each not in usual] for name, values in VALUES.items()
    }
    assert all(changed.values())
    for each in itertools.chain(*changed.values()):
        dry_run(each)
        if template := each.get("spec", {}).get("template"):
            dry_run(
                {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "one"}, "spec": template["spec"]}
            )

    cluster.apply(*changed["OpenShift"])
    cluster.wait_for(lambda: may_be_privileged("plugin") and may_be_privileged("mps"), "the grant")
    assert not may_be_privileged("controller")


def test_a_pinned_mps_daemonset_of_an_earlier_chart_is_left_as_it_is(cluster):
    def rendered(tag):
        values = {
            "image": {"repository": "a"},
            "mps": {"imageTag": tag},
            "nodes": {"selector": {"no": "node"}},
        }
        options = ("--dry-run=server", "--take-ownership", "--show-only=templates/mps.yaml")
        _, daemonset = yaml.safe_load_all(render(cluster, values, *options, namespace=cluster.namespace))
        return daemonset

    earlier = rendered("1")
    spec = earlier["spec"]["template"]["spec"]
    (own,) = spec["containers"]
    for holder, field, name in (
        (spec, "volumes", "cgroups"),
        (own, "volumeMounts", "cgroups"),
        (own, "env", "GPUFRAC_DEV_ROOT"),
    ):
        holder[field].remove(next(each for each in holder[field] if each["name"] == name))
    cluster.apply(earlier)
    assert rendered("1") == earlier
    assert "GPUFRAC_DEV_ROOT" in json.dumps(rendered("2"))


def test_the_pods_enforce_translate_and_pass_the_selftest(cluster):
    start_both_modes(cluster)
    annotations = {"nvidia.com/container.main.gpu-memory.request": "8Gi"}
    cluster.apply(restricted(pod("annotated", HOLD, annotations=annotations), tolerating=False))
    assert list(seen_by(cluster, "annotated").values()) == [8192]
    assert not allocates(cluster, "sliced", "4Gi")
    with pytest.raises(ApiError, match="memoryLimit"):
        cluster.apply(claim_template("bad", "4Gi", memoryLimit="1Gi"))
    cluster.wait_for(
        lambda: all(claim["status"].get("devices") for claim in cluster.items("ResourceClaim")),
        "the plugin to report each share",
    )

    report = cluster.run("gpufrac", "selftest", f"--namespace={cluster.namespace}", "-o", "json", timeout=240)
    assert f"{image.REPOSITORY}:{image.TAG}" in report.stdout

    assert published(cluster)[5].tier == "batch"
    cluster.api.get("DeviceClass", "fraction-sm-sharing-batch")
    controller = cluster.api.get("Deployment", "gpufrac-controller", NAMESPACE)["spec"]["template"]["spec"]
    as_restricted = {
        "metadata": {"name": "controller"},
        "spec": controller | {"serviceAccountName": "default"},
    }
    cluster.api.request("POST", f"/api/v1/namespaces/{cluster.namespace}/pods?dryRun=All", as_restricted)

    (plugin,) = pods_of(cluster, "plugin")
    inside = ["kubectl", f"--namespace={NAMESPACE}", "exec", plugin, "--", "sh", "-ec"]
    contents = "gpufrac --help; command -v cc || python3 -c 'import sandbox' || echo lean"
    assert cluster.run(*inside, contents).stdout.endswith("\nlean\n")
    findings = cluster.run(*inside, "gpufrac doctor --node").stdout
    assert re.search(r"^PASS +driver ", findings, re.MULTILINE)
    for component in chart.COMPONENTS:
        for name, found in pods_of(cluster, component).items():
            assert found["status"]["containerStatuses"][0]["restartCount"] == 0
            log = cluster.api.request("GET", f"/api/v1/namespaces/{NAMESPACE}/pods/{name}/log")
            assert "forbidden" not in log.lower()


def test_a_plugin_may_change_only_what_is_its_own_nodes(cluster):
    def as_plugin(node, method, path, body=None):
        headers = {"Impersonate-User": f"system:serviceaccount:{NAMESPACE}:gpufrac-plugin"}
        if node:
            headers["Impersonate-Extra-authentication.kubernetes.io%2fnode-name"] = node
        if method == "PATCH":
            headers["Content-Type"] = "application/merge-patch+json"
        cluster.api.request(method, f"/apis/resource.k8s.io/v1/{path}?dryRun=All", body, headers)

    cluster.apply(claim_template("small", "4Gi"), restricted(pod("one", templates=["small"])))
    cluster.wait_for_phase("one")
    ours = slices(cluster)[0]
    fresh = {**copy.deepcopy(ours), "metadata": {"name": "another"}}
    (claim,) = cluster.items("ResourceClaim")
    status = f"namespaces/{cluster.namespace}/resourceclaims/{claim['metadata']['name']}/status"
    for change in (
        ("POST", "resourceslices", fresh),
        ("DELETE", f"resourceslices/{ours['metadata']['name']}"),
        ("PATCH", status, {"status": {"devices": None}}),
    ):
        as_plugin(NODE_NAME, *change)
        with pytest.raises(ApiError, match="the plugin on node-b may"):
            as_plugin("node-b", *change)
        with pytest.raises(ApiError, match="token of its own pod"):
            as_plugin(None, *change)
    fresh["spec"]["driver"] = "other.example.com"
    with pytest.raises(ApiError, match="only gpufrac ResourceSlices"):
        as_plugin(NODE_NAME, "POST", "resourceslices", fresh)
    with pytest.raises(ApiError, match="allocation or reservations"):
        as_plugin(NODE_NAME, "PATCH", status, {"status": {"reservedFor": None}})


@contextlib.contextmanager
def pods_keep_starting(cluster):
    """One after another, in each mode by turns. Gives the list of the totals that they saw."""
    stop, seen = threading.Event(), []

    def run():
        try:
            for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
                name, template = f"new-{number}", ("sliced", "shared")[number % 2]
                cluster.apply(restricted(pod(name, HOLD, templates=[template])))
                seen.extend(seen_by(cluster, name).values())
                cluster.delete("Pod", name, wait=False)
        except Exception as error:
            seen.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield seen
    finally:
        stop.set()
        thread.join()


def test_upgrade_and_rollback_disturb_no_pod(cluster):
    def steady_state():
        state = driver(cluster).state()
        return {
            "slices": {each["metadata"]["uid"] for each in slices(cluster)},
            "mps pods": set(pods_of(cluster, "mps")),
            "mps daemons": [daemon["pid"] for daemon in state["mps"]],
            "certificate": cluster.api.get("Secret", "gpufrac-controller-tls", NAMESPACE)["data"],
        }

    start_both_modes(cluster)
    before, held, processes = steady_state(), limits(cluster), driver(cluster).state()["processes"]
    cluster.run(
        "ctr", "-n=k8s.io", "images", "tag", *(f"{image.REPOSITORY}:{tag}" for tag in (image.TAG, "next"))
    )
    for tag, change in (
        ("next", lambda: upgrade(cluster, "image.tag=next")),
        (image.TAG, lambda: helm(cluster, "rollback", chart.RELEASE, "--wait=legacy")),
    ):
        old = {component: pods_of(cluster, component) for component in ("plugin", "controller")}
        with pods_keep_starting(cluster) as seen:
            change()
            for component, replaced in old.items():
                wait_for_replacement(cluster, component, replaced)
        assert set(seen) == {4096}
        ((name, plugin),) = pods_of(cluster, "plugin").items()
        assert plugin["spec"]["containers"][0]["image"].endswith(f":{tag}")
        log = cluster.api.request("GET", f"/api/v1/namespaces/{NAMESPACE}/pods/{name}/log")
        assert "waiting for the plugin that owns this node" in log
        assert steady_state() == before
        cluster.delete("Pod", *(name for name in cluster.phases() if name.startswith("new-")))

    assert [event for event in cluster.events() if "Failed" in event] == []
    assert (limits(cluster), driver(cluster).state()["processes"]) == (held, processes)
    for name in ("sliced", "shared"):
        assert restarts(cluster, name) == 0
        assert not allocates(cluster, name, "4Gi")


def install_driver(cluster, version):
    spec = nvidia.DriverSpec(nvidia.parse_gpus(GPUS), version)
    root = cluster.path(DRIVER_ROOT)
    (root / LIBRARY_DIRECTORY).mkdir(parents=True, exist_ok=True)
    # A real driver root has a C library of its own, which the image's loader cannot use.
    (root / LIBRARY_DIRECTORY / "libc.so.6").write_text("another distribution's")
    nvidia.install(root, spec, default_cache())
    cluster.start("driver")

    def followed():
        branches = {
            devices and devices[0]["attributes"]["driverVersion"]["version"].split(".")[0]
            for devices in (each["spec"].get("devices") for each in slices(cluster))
        }
        libraries = cluster.path(f"/run/cdi/{DRIVER}-driver.json").read_text()
        return branches == {str(version)} and spec.release.version in libraries

    cluster.wait_for(followed, f"the slices and the CDI spec to show driver {version}")


def test_a_driver_upgrade_drains_the_node_and_is_followed(cluster):
    def set_node(label, cordoned):
        changes = {"metadata": {"labels": {CLIENT_LABEL: label}}, "spec": {"unschedulable": cordoned}}
        cluster.api.patch("Node", NODE_NAME, changes)

    def statuses():
        found = [each for name in ("plugin", "mps") for each in pods_of(cluster, name).values()]
        return [each["status"].get("containerStatuses", [{}])[0] for each in found]

    def both(condition):
        return [bool(condition(status)) for status in statuses()] == [True, True]

    start_both_modes(cluster)

    # As the GPU Operator does it: cordon, pause the label, wait, and mount another root.
    set_node("paused-for-driver-upgrade", cordoned=True)
    cluster.wait_for(lambda: statuses() == [], "both DaemonSets to stop")
    cluster.wait_for(lambda: cluster.phases() == {}, "the workloads to be gone")
    assert list(cluster.path("/run/gpufrac/claims").iterdir()) == []
    cluster.stop("driver")
    cluster.run("mount", "-t", "tmpfs", "empty", DRIVER_ROOT)
    set_node("true", cordoned=False)
    cluster.wait_for(lambda: both(lambda status: "running" in status.get("state", {})), "both pods to start")
    assert both(lambda status: not status["ready"])
    cluster.run("mount", "-t", "tmpfs", "driver", DRIVER_ROOT)
    install_driver(cluster, 580)

    # As a package manager does it: in place, under the running pods.
    cluster.wait_for(lambda: both(lambda status: status["ready"]), "both pods to be ready")
    (cluster.path(DRIVER_ROOT) / LIBRARY_DIRECTORY / "libnvidia-ml.so.1").unlink()
    cluster.wait_for(lambda: both(lambda status: status["restartCount"]), "both to notice, and restart")
    cluster.stop("driver")
    install_driver(cluster, 615)
    start_both_modes(cluster)


def test_uninstall_leaves_nothing_that_blocks_a_pod(cluster):
    helm(cluster, "uninstall", chart.RELEASE, "--wait")
    kept = [each["metadata"]["name"] for each in cluster.api.items("DeviceClass")]
    assert {name.rpartition("-")[2] for name in kept} == {"batch"}
    cluster.kubectl("delete", "deviceclasses", "--selector=app.kubernetes.io/name=gpufrac")
    for kind in (
        "ValidatingWebhookConfiguration",
        "MutatingWebhookConfiguration",
        "ValidatingAdmissionPolicy",
        "DeviceClass",
    ):
        assert cluster.api.items(kind) == []
    assert cluster.api.items("Secret", NAMESPACE) == []
    annotated = restricted(pod("annotated", annotations={"gpu-fraction": "0.5"}))
    cluster.wait_for(lambda: cluster.apply(annotated), "the API server to forget the webhooks")
    cluster.wait_for_phase("annotated")
