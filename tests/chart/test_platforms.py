"""What the install page's values for each kind of cluster come to."""

from pathlib import Path

import pytest

from kubelet_plugin.settings import Settings
from tests.chart.documented import VALUES
from tests.chart.test_templates import WORKLOADS, container, host_mounts, parsed, pod


def plugin_settings(objects):
    given = parsed("plugin", container(objects, "plugin")["args"][1:])
    paths = {
        name: Path(given[name]) for name in ("kubelet_dir", "hook_dir") if isinstance(given.get(name), str)
    }
    return Settings(node_name="a", **paths)


def constraints(objects):
    """The accounts that may use each SecurityContextConstraints."""
    return {
        name: [each["name"] for each in binding["subjects"]]
        for key, binding in objects.items()
        if key.startswith("RoleBinding/")
        for rule in objects[f"Role/{binding['roleRef']['name']}"]["rules"]
        if rule["resources"] == ["securitycontextconstraints"]
        for name in rule["resourceNames"]
    }


@pytest.mark.parametrize(
    ("section", "root"),
    [
        ("GKE with Google's driver", "/home/kubernetes/bin/nvidia"),
        ("GKE with another driver", "/run/nvidia/driver"),
    ],
)
def test_on_gke_a_quota_covers_every_pod_whoever_installed_the_driver(render, section, root):
    objects = render(VALUES[section])
    (scope,) = objects["ResourceQuota/gpufrac-critical-pods"]["spec"]["scopeSelector"]["matchExpressions"]
    assert {pod(objects, component)["priorityClassName"] for component in WORKLOADS} == set(scope["values"])
    assert f"--host-driver-root={root}" in container(objects, "plugin")["args"]


def test_on_eks_the_controller_serves_on_the_nodes_ports_and_can_be_rolled_without_a_spare_node(render):
    objects = render(VALUES["EKS with an overlay network"])
    spec, own = pod(objects, "controller"), container(objects, "controller")
    assert (spec["hostNetwork"], spec["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")
    given, ports = (
        parsed("controller", own["args"][1:]),
        {p["name"]: p["containerPort"] for p in own["ports"]},
    )
    (served,) = objects["Service/gpufrac-controller"]["spec"]["ports"]
    assert ports[served["targetPort"]] == int(given["port"]) == 9543
    assert ports[own["readinessProbe"]["httpGet"]["port"]] == int(given["status_port"]) == 9511
    strategy = objects[WORKLOADS["controller"]]["spec"]["strategy"]
    assert strategy["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}


def test_on_openshift_only_the_node_pods_are_privileged_and_the_controller_takes_any_user(render):
    objects = render(VALUES["OpenShift"])
    assert objects == render(flags=["--api-versions=security.openshift.io/v1"])
    assert constraints(objects) == {"privileged": ["gpufrac-plugin", "gpufrac-mps"]}
    assert constraints(render()) == {}
    on_host = render(VALUES["OpenShift"] | VALUES["EKS with an overlay network"])
    assert constraints(on_host)["hostnetwork-v2"] == ["gpufrac-controller"]
    # restricted-v2 is the restricted Pod Security level, which a cluster test checks, and these on top.
    chosen = {
        *pod(objects, "controller").get("securityContext", {}),
        *container(objects, "controller")["securityContext"],
    }
    assert not chosen & {"runAsUser", "fsGroup", "seLinuxOptions"}


def test_under_selinux_the_node_pods_are_unconfined(render):
    objects = render(VALUES["SELinux hosts"])
    for component in ("plugin", "mps"):
        context = container(objects, component)["securityContext"]
        assert context["privileged"]
        assert "seLinuxOptions" not in context


@pytest.mark.parametrize(
    ("section", "hook"),
    [
        ("MicroK8s", "/var/snap/microk8s/common/var/lib/kubelet/plugins/fractions.dra.internal/gpufrac-hook"),
        ("Hosts that mount `/var` with `noexec`", "/opt/gpufrac-hook/gpufrac-hook"),
    ],
)
def test_the_plugins_sockets_and_hook_are_at_the_same_paths_on_the_host(render, section, hook):
    objects = render(VALUES[section])
    settings, mounts = plugin_settings(objects), host_mounts(objects, "plugin")
    assert str(settings.hook_program) == hook
    for folder in map(str, (settings.hook_program.parent, settings.plugin_dir, settings.registry_dir)):
        assert mounts[folder] == folder
