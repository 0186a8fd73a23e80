"""`gpufrac selftest` in the sandbox: it passes, it can fail, it disturbs nobody and it leaves nothing."""

import json
from contextlib import contextmanager

from sandbox.nvidia.control import Control
from sandbox.settings import DRIVER_ROOT, NODE_NAME
from tests.cluster.harness import claim_template, pod

MODES = ("time-slicing", "sm-sharing")


def selftest(cluster, *arguments):
    where = [] if "--node" in arguments else ["-n", cluster.namespace]
    done = cluster.run("gpufrac", "selftest", "-o", "json", *where, *arguments, check=False, timeout=400)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == report["failed"]
    return {finding["check"]: finding for finding in report["findings"]}


def having(status, findings):
    return {check for check, finding in findings.items() if finding["status"] == status}


def leftovers(cluster):
    kinds = ("Pod", "ResourceClaim", "ResourceClaimTemplate")
    return [each["metadata"]["name"] for kind in kinds for each in cluster.items(kind)]


@contextmanager
def tainted(cluster):
    def set_taints(taints):
        patch = json.dumps({"spec": {"taints": taints}})
        cluster.run("kubectl", "patch", "node", NODE_NAME, "--type=merge", "-p", patch)

    set_taints([{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}])
    try:
        yield
    finally:
        set_taints(None)


def test_it_passes_under_restricted_pod_security_on_a_tainted_node(cluster):
    cluster.run(
        "kubectl", "label", "namespace", cluster.namespace, "pod-security.kubernetes.io/enforce=restricted"
    )
    with tainted(cluster):
        findings = selftest(cluster)
    checks = ("limit", "view", "smi", "isolation", "burst", "reclaim")
    expected = {f"{check}/{mode}" for check in checks for mode in MODES} | {"mps/sm-sharing"}
    assert having("pass", findings) == set(findings) == expected, findings
    assert leftovers(cluster) == []


def test_it_fails_when_the_driver_does_not_enforce(cluster):
    control = Control(cluster.path(DRIVER_ROOT))
    control.enforce(False)
    try:
        findings = selftest(cluster)
    finally:
        control.enforce(True)
    checks = ("limit", "view", "smi", "isolation", "reclaim")
    assert having("fail", findings) == {f"{check}/{mode}" for check in checks for mode in MODES}, findings
    assert leftovers(cluster) == []


def test_beside_running_work_both_selftests_leave_out_what_could_disturb_it(cluster):
    first_gpu = 'device.attributes["fractions.dra.internal"].index == 0'
    cluster.apply(
        claim_template("share", "10Gi", selector=first_gpu, memoryLimit="20Gi"),
        pod("worker", "exec gpu-alloc --hold 15Gi", templates=["share"], restartPolicy="Never"),
    )
    cluster.wait_for_log("worker", "holding")
    control = Control(cluster.path(DRIVER_ROOT))
    before = control.state()["processes"]

    on_cluster = selftest(cluster, f"--gpu={NODE_NAME}/0")
    assert having("skip", on_cluster) == {"reclaim/time-slicing", "pods/sm-sharing"}, on_cluster
    assert not having("fail", on_cluster)

    # With no option, it takes the plugin's: the sandbox's kernel has no controller to detect.
    on_node = selftest(cluster, "--node", "--gpu=0")
    assert having("pass", on_node) == {"limit", "isolation", "view", "limit-calls"}, on_node
    assert having("skip", on_node) >= {"mps", "mps-loss", *(f"reclaim/{mode}" for mode in MODES)}
    assert control.state()["processes"] == before
    assert cluster.phases() == {"worker": "Running"}


def test_a_missing_image_is_named_and_ctrl_c_leaves_nothing(cluster):
    findings = selftest(cluster, "--image=NOT AN IMAGE")
    assert having("fail", findings) == set(findings) == {f"pods/{mode}" for mode in MODES}
    assert "InvalidImageName" in findings["pods/time-slicing"]["message"]
    assert leftovers(cluster) == []

    interrupt_once_a_pod_exists = """
        gpufrac selftest -n "$0" & selftest=$!
        until kubectl -n "$0" get pods -o name | grep -q selftest; do kill -0 $selftest || exit; done
        kill -INT $selftest
        wait $selftest
    """
    done = cluster.run("sh", "-c", interrupt_once_a_pod_exists, cluster.namespace, check=False)
    assert (done.returncode, done.stdout) == (130, ""), done.stderr
    assert leftovers(cluster) == []
