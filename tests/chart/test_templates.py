"""What the chart renders, and that its values, its documentation and the commands agree."""

import json
import re
from importlib import import_module, metadata
from pathlib import Path

import click
import pytest
import yaml

from controller.translation.live import match_conditions
from controller.translation.live.label_selectors import parse_selector
from dra_driver import assets
from dra_driver.policy import load_policy
from sandbox import chart

REPOSITORY = Path(__file__).parents[2]
WORKLOADS = {
    "plugin": "DaemonSet/gpufrac-plugin",
    "mps": "DaemonSet/gpufrac-mps",
    "controller": "Deployment/gpufrac-controller",
}
EVERYTHING = {
    "openshift": True,
    "priorityQuota": True,
    "nodes": {"drainOnDriverUpgrade": True, "hookDir": "/opt/gpufrac-hook"},
    "plugin": {
        "allowUnenforced": True,
        "mig": True,
        "cgroupBackend": "misc",
        "applicationXids": [13],
        "waitForFabric": False,
    },
    "controller": {
        "gpuMemory": ["80Gi,pool=a"],
        "translateHami": True,
        "hamiResources": {"count": "nvidia.com/vgpu"},
        "translateWholeGpus": True,
        "translateMig": True,
        "plainClaims": True,
        "steerOtherPods": True,
        "preemption": "dry-run",
        "defragment": True,
        "preemptSchedulers": ["mine"],
        "preemptKueue": True,
        "hostNetwork": True,
        "clientCa": "PEM",
        "clientNames": ["kube-apiserver"],
    },
    "certManager": {"enabled": True},
    "tracing": {"endpoint": "http://collector:4318"},
    "monitoring": dict.fromkeys(("podMonitor", "alerts", "usage", "compatibility", "dashboard"), True)
    | {"labels": {"release": "stack"}},
}
# Options that have no value, because the chart depends on their defaults or they mean nothing in a pod.
FIXED = {
    "plugin": {
        "--dev-root",
        "--kubeconfig",
        "--node-name",
        "--state-dir",
        "--status-address",
        "--status-port",
    },
    "mps": {"--check", "--dev-root", "--log-level", "--state-dir"},
    "controller": {
        "--bind-address",
        "--drain-seconds",
        "--kubeconfig",
        "--pod-name",
        "--pod-uid",
        "--service",
    },
}


def pod(objects, component):
    return objects[WORKLOADS[component]]["spec"]["template"]["spec"]


def container(objects, component):
    return pod(objects, component)["containers"][0]


def host_mounts(objects, component):
    """The host's path for each path in the container."""
    paths = {
        each["name"]: each["hostPath"]["path"]
        for each in pod(objects, component)["volumes"]
        if "hostPath" in each
    }
    mounts = container(objects, component)["volumeMounts"]
    return {each["mountPath"]: paths[each["name"]] for each in mounts if each["name"] in paths}


def command(component):
    return import_module(f"gpufrac.commands.{component}").command


def parsed(component, arguments):
    """As the command reads them, but for its checks that files exist."""
    context = click.Context(command(component))
    given, left_over, _ = command(component).make_parser(context).parse_args(list(arguments))
    assert left_over == []
    return given


def leaves(schema, values, path=""):
    for key, value in values.items():
        if "properties" in (part := schema["properties"][key]):
            yield from leaves(part, value, f"{path}{key}.")
        else:
            yield f"{path}{key}", value


def test_the_chart_passes_lint_and_has_the_packages_version(helm):
    values = json.dumps(EVERYTHING | {"image": {"repository": "a"}})
    helm("lint", "--strict", "--kube-version=1.34.3", "--values=-", chart.folder(), stdin=values)
    about = yaml.safe_load((chart.folder() / "Chart.yaml").read_text())
    assert about["version"] == about["appVersion"] == metadata.version("gpufrac")


def test_the_shared_files_are_installed_as_they_are_but_in_the_releases_namespace(render):
    objects = render()
    paths = [path for name in ("manifests", "deviceclasses") for path in assets.folder(name).glob("*.yaml")]
    texts = [path.read_text().replace("namespace: gpufrac", "namespace: elsewhere") for path in paths]
    for source in (
        each for text in texts for each in yaml.safe_load_all(text) if each["kind"] != "Namespace"
    ):
        rendered = objects[f"{source['kind']}/{source['metadata']['name']}"]
        if source["kind"] == "Service":
            selector, (port,) = rendered["spec"].pop("selector"), rendered["spec"]["ports"]
            numbers = {
                each["name"]: each["containerPort"] for each in container(objects, "controller")["ports"]
            }
            port["targetPort"] = numbers[port["targetPort"]]
            assert selector == objects[WORKLOADS["controller"]]["spec"]["template"]["metadata"]["labels"]
        source["metadata"]["labels"] = rendered["metadata"]["labels"] | source["metadata"].get("labels", {})
        assert rendered == source


def test_rendering_repeats_exactly_and_leaves_the_certificates_to_the_controller(render):
    objects = render(namespace="123")
    assert objects == render(namespace="123")
    assert {each["metadata"].get("namespace") for each in objects.values()} == {None, "123"}
    assert "data" not in objects["Secret/gpufrac-controller-tls"]
    assert "webhooks" not in objects["MutatingWebhookConfiguration/fractions-gpufrac"]


@pytest.mark.parametrize("component", WORKLOADS)
def test_every_option_has_a_value(render, component):
    name, *arguments = container(render(EVERYTHING), component)["args"]
    assert name == component
    given = {argument.partition("=")[0] for argument in arguments}
    parsed(component, arguments)
    unset = {
        each.opts[0] for each in command(component).params if not given & {*each.opts, *each.secondary_opts}
    }
    assert unset == FIXED[component], "give each new option a value in charts/gpufrac"


@pytest.mark.parametrize("component", ["plugin", "controller"])
def test_the_default_values_are_the_commands_own(render, component):
    arguments = container(render(namespace="gpufrac"), component)["args"][1:]
    required = ["--node-name=a"] if component == "plugin" else []
    paths = re.compile(r"--[\w-]+=/(?!var/)")
    ours = [argument for argument in arguments if not paths.match(argument)]
    read = command(component).make_context
    assert read(component, required + ours).params == read(component, required).params


def test_users_text_stays_text(render):
    text = 'a: "b" $(NODE_NAME) {{ c }}\n- d'
    objects = render({"controller": {"extraArgs": [text], "tolerate": []}, "policy": text})
    arguments = container(objects, "controller")["args"]
    assert arguments[-1] == text.replace("$", "$$")
    assert parsed("controller", arguments[1:-1])["tolerate"] == [""]
    assert objects["ConfigMap/gpufrac-policy"]["data"]["policy.yaml"] == text


@pytest.mark.parametrize("example", [None, "tiers.yaml", "device-plugin.yaml"])
def test_an_inline_policy_is_read_like_its_file_and_restarts_nothing(render, tmp_path, example):
    source = assets.folder("examples") / "policies" / (example or "")
    objects = render({"policy": yaml.safe_load(source.read_text())} if example else {})
    (tmp_path / "policy.yaml").write_text(objects["ConfigMap/gpufrac-policy"]["data"]["policy.yaml"])
    expected = len(load_policy(source).rules) if example else 0
    assert len(load_policy(tmp_path / "policy.yaml").rules) == expected
    plain = render()
    assert all(objects[name] == plain[name] for name in WORKLOADS.values())


@pytest.mark.parametrize(
    ("values", "root", "toolkit", "label"),
    [
        ({}, "/run/nvidia/driver", "/usr/local/nvidia/toolkit", "nvidia.com/gpu.deploy.client"),
        ({"platform": "host"}, "/", "/usr/bin", "nvidia.com/gpu.present"),
        (
            {"platform": "gke"},
            "/home/kubernetes/bin/nvidia",
            "/home/kubernetes/bin/nvidia/toolkit",
            "cloud.google.com/gke-gpu",
        ),
        ({"nodes": {"driverRoot": "/", "selector": {"pool": "a"}}}, "/", "/usr/local/nvidia/toolkit", "pool"),
    ],
)
def test_platforms(render, values, root, toolkit, label):
    objects = render(values)
    plugin = parsed("plugin", container(objects, "plugin")["args"][1:])
    assert (plugin["host_driver_root"], plugin["nvidia_cdi_hook"]) == (root, f"{toolkit}/nvidia-cdi-hook")
    assert plugin["nvidia_ctk"].startswith(f"/host{toolkit}/nvidia-ctk")
    for component in ("plugin", "mps"):
        assert f"--driver-root=/host{root.rstrip('/')}" in container(objects, component)["args"]
        assert list(pod(objects, component)["nodeSelector"]) == [label]
    assert ("ResourceQuota/gpufrac-critical-pods" in objects) == (values.get("platform") == "gke")


def test_a_pinned_mps_daemonset_is_the_same_after_an_upgrade(render):
    def mps(tag, **values):
        image = {"repository": "a", "tag": tag}
        return render({"image": image, "mps": {"imageTag": "1"}, **values})[WORKLOADS["mps"]]["spec"]

    assert mps("1") == mps("2", logLevel="debug", tracing=EVERYTHING["tracing"])


def test_the_node_pods_see_the_hosts_device_files_and_cgroups(render):
    objects = render()
    for component in ("plugin", "mps"):
        (option,) = (each for each in command(component).params if each.name == "dev_root")
        assert {"name": option.envvar, "value": "/host"} in container(objects, component)["env"]
        assert {"/host": "/", "/sys/fs/cgroup": "/sys/fs/cgroup"}.items() <= host_mounts(
            objects, component
        ).items()


def test_application_xids_are_passed_as_one_list(render):
    arguments = container(render({"plugin": {"applicationXids": [13, 31]}}), "plugin")["args"]
    (given,) = (each for each in arguments if each.startswith("--application-xids"))
    assert command("plugin").make_context("plugin", ["--node-name=a", given]).params["application_xids"] == {
        13,
        31,
    }


def test_values_that_an_earlier_chart_lacked_may_be_absent(render):
    """As after `helm upgrade --reuse-values`. A null removes the default."""
    absent = {
        "nodes": {"hookDir": None},
        "plugin": {"applicationXids": None, "waitForFabric": None},
        "controller": dict.fromkeys(["hostNetwork", "dnsPolicy", "port", "statusPort"]),
    }
    assert render(absent | dict.fromkeys(["openshift", "priorityQuota"])) == render()


EVERY_FORM = " a=b, c == d,e!=f,g in (h, i),j notin(k),example.com/l,! m,n=,in in (notin),no=not "


@pytest.mark.parametrize(
    ("controller", "selector"),
    [
        ({}, ""),
        ({"translateNamespaces": EVERY_FORM}, EVERY_FORM),
        ({"translateNamespaces": "a=b", "extraArgs": ["--translate-namespaces=c=d"]}, "c=d"),
        ({"extraArgs": ["--translate-namespaces", "!e", "--plain-claims"]}, "!e"),
    ],
)
def test_the_policy_refuses_just_the_pods_that_the_controller_would_translate(render, controller, selector):
    policy = render({"controller": controller})["ValidatingAdmissionPolicy/gpufrac-untranslated"]["spec"]
    assert policy["matchConstraints"]["namespaceSelector"] == parse_selector(selector)
    (validation,) = policy["validations"]
    assert validation["expression"].endswith(f".exists(key, {match_conditions._FRACTION})")


@pytest.mark.parametrize(
    ("preemption", "arguments", "roles"),
    [
        ("on", [], {"making"}),
        (True, [], {"making"}),
        (None, [], {"making"}),  # An earlier release's values, with --reuse-values.
        ("dry-run", ["--preemption=dry-run"], set()),
        ("off", ["--preemption=off"], set()),
        (False, ["--preemption=off"], set()),
    ],
)
def test_only_a_controller_that_preempts_may_evict_pods(render, preemption, arguments, roles):
    objects = render({"controller": {"preemption": preemption}})
    assert [each for each in container(objects, "controller")["args"] if "preempt" in each] == arguments
    assert {name.rpartition("-")[2] for name in objects if "/gpufrac-room-" in name} == roles
    assert "ClusterRole/gpufrac-cluster-view" in objects
    evicting = {name for name, each in objects.items() if "pods/eviction" in json.dumps(each)}
    assert evicting == ({"ClusterRole/gpufrac-room-making"} if "making" in roles else set())
    assert pod(objects, "mps")["automountServiceAccountToken"] is False


def test_cert_manager_issues_what_the_controller_mounts(render):
    objects = render(EVERYTHING)
    certificate = objects["Certificate/gpufrac-controller"]["spec"]
    assert certificate["dnsNames"] == ["gpufrac-controller.elsewhere.svc"]
    assert f"Issuer/{certificate['issuerRef']['name']}" in objects
    assert {"name": "tls", "secret": {"secretName": certificate["secretName"]}} in pod(objects, "controller")[
        "volumes"
    ]
    for kind in ("Validating", "Mutating"):
        annotations = objects[f"{kind}WebhookConfiguration/fractions-gpufrac"]["metadata"]["annotations"]
        assert annotations == {"cert-manager.io/inject-ca-from": "elsewhere/gpufrac-controller"}
    own = render({"certManager": {"enabled": True, "issuerRef": {"kind": "ClusterIssuer", "name": "mine"}}})
    assert [name for name in own if name.startswith(("Issuer/", "Certificate/"))] == [
        "Certificate/gpufrac-controller"
    ]


def test_monitoring_comes_from_its_folder(render):
    objects, folder = render(EVERYTHING), chart.folder() / "monitoring"
    for name in ("alerts", "usage", "compatibility"):
        rule = objects[f"PrometheusRule/gpufrac-{name}"]
        assert rule["spec"] == yaml.safe_load((folder / f"{name}.yaml").read_text())
        assert rule["metadata"]["labels"]["release"] == "stack"
    assert (
        objects["ConfigMap/gpufrac-dashboard"]["data"]["gpufrac.json"]
        == (folder / "dashboard.json").read_text()
    )
    (endpoint,) = objects["PodMonitor/gpufrac-metrics"]["spec"]["podMetricsEndpoints"]
    for component in ("plugin", "controller"):
        assert endpoint["port"] in [port["name"] for port in container(objects, component)["ports"]]
        exported = {"name": "OTEL_EXPORTER_OTLP_ENDPOINT", "value": "http://collector:4318"}
        assert exported in container(objects, component)["env"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": {}}, "Set image.repository"),
        ({"platform": "eks"}, "'gpu-operator', 'host', 'gke'"),
        ({"plugin": {"timeslicedBurst": True}}, "timeslicedBurst"),
        ({"plugin": {"maxSurge": 0}}, "maxSurge"),
        ({"nodes": {"driverRoot": "run/nvidia"}}, "driverRoot"),
        ({"nodes": {"hookDir": "/opt/gpufrac/"}}, "would hide /opt/gpufrac/bin"),
        ({"nodes": {"hookDir": "/usr/local/bin"}}, "would hide /usr/local/bin"),
        ({"controller": {"port": 9411}}, "must differ"),
        ({"controller": {"translateNamespaces": "team > 1"}}, "not a label selector"),
    ],
)
def test_a_bad_value_is_named(render, values, message):
    with pytest.raises(ValueError, match=message):
        render(values)


@pytest.mark.parametrize(("resize", "may"), [(True, True), (None, True), (False, False)])
def test_only_a_controller_that_resizes_may_create_claims_everywhere(render, resize, may):
    assert ("ClusterRole/gpufrac-resizing" in render({"controller": {"resize": resize}})) is may


def test_a_network_policy_closes_only_the_admission_port(render):
    peers = [{"ipBlock": {"cidr": "10.0.0.0/28"}}]
    assert "NetworkPolicy/gpufrac-controller" not in render()
    objects = render({"controller": {"admitFrom": peers}})
    policy = objects["NetworkPolicy/gpufrac-controller"]["spec"]
    assert policy["podSelector"] == objects[WORKLOADS["controller"]]["spec"]["selector"]
    ports = [{"port": each["name"]} for each in container(objects, "controller")["ports"]]
    assert policy["ingress"] == [{"ports": ports[:1], "from": peers}, {"ports": ports[1:]}]
