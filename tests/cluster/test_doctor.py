"""`gpufrac doctor` in the sandbox: a healthy cluster passes, and each fault that is caused is found."""

import json
from contextlib import ExitStack

from dra_driver import assets
from sandbox.settings import NODE_NAME


def doctor(cluster, *arguments):
    done = cluster.run("gpufrac", "doctor", "-o", "json", *arguments, check=False)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == report["failed"]
    return report["findings"]


def having(status, findings):
    return {finding["check"] for finding in findings if finding["status"] == status}


def scheduler(name, image, *arguments):
    labels = {"app": name}
    container = {"name": name, "image": image, "args": list(arguments)}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container], "schedulerName": "none"}}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }


def test_a_healthy_cluster_and_node_pass_and_nothing_is_made(cluster):
    findings = doctor(cluster, "-n", cluster.namespace)
    assert having("pass", findings) >= {"gates", "classes", "webhooks", "controller", "gpus", "allocators"}
    assert not having("fail", findings), findings
    assert cluster.items("ResourceClaimTemplate") == []

    findings = doctor(cluster, "--node")
    assert having("pass", findings) == {
        "driver",
        "gpus",
        "limits",
        "toolkit",
        "mps",
        "hook",
        "cdi",
        "bypass",
    }, findings
    assert having("skip", findings) == {"cgroups"}


def test_each_fault_is_found(cluster):
    def offer_through_a_device_plugin(amount):
        resources = {"nvidia.com/gpu": amount}
        patch = json.dumps({"status": {"capacity": resources, "allocatable": resources}})
        cluster.run(
            "kubectl", "patch", "node", NODE_NAME, "--subresource=status", "--type=merge", "-p", patch
        )

    uuid = cluster.api.items("ResourceSlice")[0]["spec"]["devices"][0]["attributes"]["uuid"]
    rival = {
        "driver": "gpu.nvidia.com",
        "nodeName": NODE_NAME,
        "pool": {"name": NODE_NAME, "generation": 1, "resourceSliceCount": 1},
        "devices": [{"name": "gpu-0", "attributes": {"uuid": uuid}}],
    }
    with ExitStack() as undo:
        undo.callback(cluster.api.delete, "ResourceSlice", "rival")
        undo.callback(cluster.apply, assets.folder("deviceclasses") / "whole-device.yaml")
        undo.callback(offer_through_a_device_plugin, None)
        cluster.apply(
            {
                "apiVersion": "resource.k8s.io/v1",
                "kind": "ResourceSlice",
                "metadata": {"name": "rival"},
                "spec": rival,
            },
            scheduler("kai", "registry.invalid/kai-scheduler/scheduler:v0.18.1"),
            scheduler(
                "volcano",
                "registry.invalid/vc-scheduler:v1.15.1",
                "--feature-gates=DRAConsumableCapacity=true",
            ),
        )
        cluster.api.delete("DeviceClass", "whole-device")
        offer_through_a_device_plugin("8")
        cluster.stop("controller")
        findings = doctor(cluster)
    failures = [finding for finding in findings if finding["status"] == "fail"]
    assert [each["check"] for each in failures] == [
        "kai",
        "classes",
        "controller",
        "allocators",
        "allocators",
    ]
    assert "does not answer" in failures[2]["message"]
    assert having("pass", findings) >= {"volcano", "gates"}


def test_what_a_user_may_not_read_is_not_passed(cluster, tmp_path):
    token = cluster.kubectl("create", "token", "default").stdout.strip()
    config = json.loads(cluster.run("kubectl", "config", "view", "--flatten", "-o", "json").stdout)
    config["users"][0]["user"] = {"token": token}
    (tmp_path / "config").write_text(json.dumps(config))
    findings = doctor(cluster, f"--kubeconfig={tmp_path / 'config'}")
    assert {finding["status"] for finding in findings if finding["check"] != "version"} == {"skip"}
    assert having("skip", findings) >= {
        "gates",
        "classes",
        "webhooks",
        "controller",
        "gpus",
        "kai",
        "allocators",
    }
