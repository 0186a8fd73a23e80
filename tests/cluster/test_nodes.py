"""Three real nodes with one GPU each, of which the last has another model and an older driver."""

import sys

import pytest

from dra_driver.devices import read_slice
from sandbox.settings import NAMESPACE
from tests.cluster.harness import claim_template, container, pod
from tests.cluster.node import SM_SHARING, allocates, leftovers, restarts, seen_by

NODES = ["node-a", "node-b", "node-c"]
HOLD = ["gpu-alloc", "--hold", "1Gi"]


@pytest.fixture(scope="module")
def sandbox(start_sandbox):
    return start_sandbox(
        crun=True, nodes=3, gpus="h100=1", node_gpus={"node-c": "l40s=1"}, node_drivers={"node-c": 580}
    )


def on(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


def gpus(cluster):
    """By node."""
    return {each["spec"]["nodeName"]: read_slice(each) for each in cluster.api.items("ResourceSlice")}


def users_of_gpus(cluster):
    return {node.name: len(node.driver.state()["processes"]) for node in cluster.sandbox.nodes}


def priority_class(name, value):
    return {
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": {"name": name},
        "value": value,
    }


def test_a_preemption_a_drain_and_a_rolling_upgrade_cross_nodes(cluster):
    def replica():
        """The name and the node of the Deployment's one pod, once it is held to its share there."""

        def running():
            found = cluster.items("Pod", labels="app=server")
            return len(found) == 1 and found[0]["status"]["phase"] == "Running" and found[0]

        found = cluster.wait_for(running, "one replica to run")
        name, node = found["metadata"]["name"], found["spec"]["nodeName"]
        assert list(seen_by(cluster, name)) == [gpus(cluster)[node].uuid]
        assert not allocates(cluster, name, "4Gi")
        return name, node

    assert len({gpu.uuid for gpu in gpus(cluster).values()}) == 3
    cluster.apply(priority_class("nodes-middle", 10), priority_class("nodes-high", 1000))
    cluster.apply(claim_template("large", "60Gi"), claim_template("small", "4Gi", device_class=SM_SHARING))
    cluster.apply(
        pod("middle", HOLD, templates=["large"], priorityClassName="nodes-middle", **on("node-a")),
        pod("low", HOLD, templates=["large"], **on("node-b")),
    )
    cluster.wait_for_phase("middle", "low")

    # Only an H100 is large enough, and the cheaper victim is on node-b.
    cluster.apply(pod("high", HOLD, templates=["large"], priorityClassName="nodes-high"))
    cluster.wait_for_phase("high")
    assert seen_by(cluster, "high") == {gpus(cluster)["node-b"].uuid: 61440}
    assert cluster.phases() == {"middle": "Running", "high": "Running"}
    cluster.wait_for(lambda: not cluster.api.items("ResourceClaim", NAMESPACE), "the hold to go")

    # The plugins are replaced under their pods.
    for node in ("node-a", "node-b"):
        plugin, before = f"plugin@{node}", cluster.sandbox.pids()
        cluster.configure(plugin, env={"RELEASE": "next"})
        after = cluster.sandbox.pids()
        assert {name for name in after if after[name] != before[name]} == {plugin}
        assert "RELEASE=next" in cluster.path(f"/proc/{after[plugin]}/environ").read_text()
    for name in ("middle", "high"):
        assert not allocates(cluster, name, "60Gi")
        assert restarts(cluster, name) == 0

    # MPS is replaced on a drained node. The H100s run another mode, so the replica starts on node-c.
    template = pod("server", HOLD, templates=["small"])
    labels = {"app": "server"}
    cluster.apply(
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": "server"},
            "spec": {
                "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": template["spec"]},
            },
        }
    )
    assert replica()[1] == "node-c"
    cluster.delete("Pod", "high")
    for drained, refuge in (("node-c", "node-b"), ("node-b", "node-c")):
        cluster.kubectl("drain", drained)
        node = cluster.sandbox.node(drained)
        cluster.wait_for(lambda node=node: leftovers(node) == [], f"{drained} to be clean")
        assert replica()[1] == refuge
        for component in ("mps", "plugin"):
            cluster.configure(f"{component}@{drained}", env={"RELEASE": "next"})
        cluster.kubectl("uncordon", drained)
    assert users_of_gpus(cluster) == {"node-a": 1, "node-b": 0, "node-c": 1}


def test_a_node_reboots_alone_and_its_pods_are_reached_from_the_others(cluster):
    server = container(command="echo hello > /tmp/index.html; exec httpd -f -h /tmp")
    cluster.apply(pod("node-b", containers=[server], **on("node-b")))
    cluster.apply(*(pod(name, **on(name)) for name in ("node-a", "node-c")))
    cluster.wait_for_phase(*NODES)
    address = cluster.get("Pod", "node-b")["status"]["podIP"]
    for client in ("node-a", "node-c"):
        assert cluster.exec(client, f"wget -qO- http://{address}").stdout == "hello\n"

    nodes = cluster.sandbox.nodes
    for node in nodes:
        node.run(["sh", "-c", "hostname | tee /run/volatile > /var/lib/durable"], check=True)
    cluster.restart("node-b")
    assert [node.path("/run/volatile").exists() for node in nodes] == [True, False, True]
    assert [node.path("/var/lib/durable").read_text().strip() for node in nodes] == NODES
    cluster.wait_for(lambda: restarts(cluster, "node-b"), "the pod's return")
    assert restarts(cluster, "node-a") == restarts(cluster, "node-c") == 0

    script = "hostname; nvidia-smi --query-gpu=name,driver_version --format=csv,noheader"
    command = [sys.executable, "-m", "gpufrac", "sandbox", "exec", "--node=node-c", "--", "sh", "-c"]
    seen = cluster.run(*command, f"PATH=$PATH:/run/nvidia/driver/usr/bin; {script}").stdout
    assert seen == "node-c\nNVIDIA L40S, 580.95.05\n"


def test_a_client_is_cut_off_alone_and_a_frozen_component_is_silent(cluster):
    def reaches_api(node, user):
        kubectl = ["kubectl", f"--kubeconfig=/var/lib/sandbox/{user}.kubeconfig", "--request-timeout=1s"]
        return node.run([*kubectl, "get", "--raw=/version"]).returncode == 0

    sandbox = cluster.sandbox
    first, second, third = sandbox.nodes
    sandbox.disconnect("node-b")
    sandbox.disconnect("controller-0")
    assert not reaches_api(second, "kubelet@node-b")
    assert not reaches_api(first, "controller-0")
    cluster.wait_for(lambda: reaches_api(third, "plugin@node-c"), "another node's answer")
    sandbox.reconnect("node-b")
    cluster.wait_for(lambda: reaches_api(second, "plugin@node-b"), "the node's return")
    assert sandbox.disconnected() == ["controller-0"]

    sandbox.freeze("plugin@node-c")
    with pytest.raises(TimeoutError):
        sandbox.http_get(f"http://{third.address}:9410/healthz", timeout=0.5)
    sandbox.thaw("plugin@node-c")
    assert sandbox.http_get(f"http://{third.address}:9410/healthz").status == 200
