"""Annotated pods on eight H100s, from `kubectl apply` to the memory that each container sees."""

import base64
import json
import re
import ssl
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from controller.serving.certificates import issue
from controller.serving.review import Verdict, read_review, write_verdict
from dra_driver import assets
from sandbox.api import ApiError
from sandbox.settings import NODE_ADDRESS
from tests.cluster.harness import claim_template, container, pod
from tests.controller.translation.samples import RECORD, long
from tests.controller.translation.test_command import items

EXAMPLES = assets.folder("examples") / "kai"


def totals(log):
    """The MiB that gpu-alloc saw, by GPU."""
    return {uuid: int(total) for uuid, total in re.findall(r"^(GPU-\S+) total=(\d+)", log, re.MULTILINE)}


def shares(cluster, name):
    """(GPU, memory) for each share that a pod holds."""
    claims = cluster.get("Pod", name)["status"]["resourceClaimStatuses"]
    allocations = (
        cluster.get("ResourceClaim", each["resourceClaimName"])["status"]["allocation"] for each in claims
    )
    results = (result for allocation in allocations for result in allocation["devices"]["results"])
    return [(result["device"], result["consumedCapacity"]["memory"]) for result in results]


def test_the_announcements_pods_run_as_written(cluster):
    files = {"inference-server": "--server-side", "development-job": "--server-side=false"}
    server, job = (
        cluster.kubectl("apply", mode, "-f", EXAMPLES / f"{name}.yaml") for name, mode in files.items()
    )
    (warning,) = server.stderr.splitlines()
    assert ("two shares of 40Gi do not fit" in warning, job.stderr) == (True, "")
    cluster.wait_for_phase("inference-server", "development-job")

    seen = []
    for name, gpus, request, limit in (
        ("inference-server", 4, "40Gi", 61440),
        ("development-job", 2, "40000Mi", 64000),
    ):
        cluster.wait_for(
            lambda name=name, gpus=gpus: len(totals(cluster.logs(name))) == gpus, f"{name}'s GPUs"
        )
        assert list(totals(cluster.logs(name)).values()) == [limit] * gpus
        assert [memory for _, memory in shares(cluster, name)] == [request] * gpus
        seen += totals(cluster.logs(name))
    assert len(set(seen)) == 6
    # It holds 16Gi: 40Gi more is a burst, and 50Gi more is above its limit.
    assert cluster.exec("development-job", ["gpu-alloc", "40Gi"], check=False).returncode == 0
    assert cluster.exec("development-job", ["gpu-alloc", "50Gi"], check=False).returncode == 2

    for name, mode in files.items():
        assert cluster.kubectl("diff", mode, "-f", EXAMPLES / f"{name}.yaml").stdout == ""
        cluster.kubectl("apply", mode, "-f", EXAMPLES / f"{name}.yaml")
        assert "gpu-fraction-num-devices" not in cluster.get("Pod", name)["metadata"]["annotations"]


def test_each_container_gets_its_own_fraction_on_a_tainted_node(cluster):
    annotations = {
        long("setup", "memory.request"): "4Gi",
        long("sidecar", "memory.request"): "1Gi",
        long("app", "memory.request"): "4Gi",
        long("ranker", "memory.request"): "2Gi",
        long("ranker", "compute.mode"): "sm-sharing",
    }
    hold = ["gpu-alloc", "--hold"]
    manifest = pod(
        "",
        annotations=annotations,
        templates=["own"],
        initContainers=[
            container("sidecar", hold, restartPolicy="Always"),
            container("setup", ["gpu-alloc"]),
        ],
        containers=[
            container("app", hold),
            container("ranker", hold),
            container("native", hold, claims=["own"]),
        ],
    )
    manifest["metadata"]["generateName"] = "several-"
    (node,) = (each["metadata"]["name"] for each in cluster.api.items("Node"))
    cluster.api.patch("Node", node, {"spec": {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]}})
    try:
        _, made = cluster.apply(claim_template("own", "3Gi"), manifest)
        name = made["metadata"]["name"]
        cluster.wait_for_phase(name)
    finally:
        cluster.api.patch("Node", node, {"spec": {"taints": None}})

    expected = {"sidecar": 1024, "setup": 4096, "app": 4096, "ranker": 2048, "native": 3072}
    for each, size in expected.items():
        assert list(totals(cluster.wait_for_log(name, "total=", each)).values()) == [size]
    assert len(made["spec"]["resourceClaims"]) == 4

    # As when a backup is restored.
    again = made | {"metadata": {"name": "copy", "annotations": made["metadata"]["annotations"]}}
    copied = json.loads(
        cluster.kubectl("create", "--dry-run=server", "-ojson", "-f-", input=json.dumps(again)).stdout
    )
    assert copied["spec"] == made["spec"]


def test_mistakes_and_slips_show_at_apply_and_dry_runs_make_nothing(cluster):
    def deployment(on_template, **metadata):
        template = pod("web", annotations=on_template, labels={"app": "web"})
        spec = {
            "selector": {"matchLabels": {"app": "web"}},
            "template": {"metadata": template["metadata"], "spec": template["spec"]},
        }
        return {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": "web", **metadata},
            "spec": spec,
        }

    with pytest.raises(
        ApiError, match=r"spec\.template: annotation gpu-fraction: '35%' must be .* like 0\.25"
    ):
        cluster.apply(deployment({"gpu-fraction": "35%"}))

    by_class = "deviceclass.resource.kubernetes.io/fraction-time-slicing"
    manifests = [
        deployment({}, annotations={"gpu-fraction": "0.5"}),
        pod("label", annotations={"nvidia.com/gpu.memory": "4096"}),
        pod("mode", annotations={long("main", "compute.mode"): "sm-sharing"}),
        pod("sized", annotations={"gpu-memory": "4096"}),
        pod("class", containers=[container(resources={"limits": {by_class: 1}})]),
    ]
    done = cluster.kubectl(
        "create", "--dry-run=server", "-oyaml", "-f-", input="\n".join(map(json.dumps, manifests))
    )
    misplaced, label, mode, whole = done.stderr.splitlines()
    assert "move it to spec.template.metadata.annotations" in misplaced
    assert "is a node label" in label
    assert "has no effect" in mode
    assert f"{by_class} books all of a GPU's memory" in whole
    assert "resourceClaimTemplateName: fraction-" in done.stdout
    assert cluster.items("ResourceClaimTemplate") == []


def test_a_users_template_under_our_name_is_not_trusted(cluster):
    manifest = pod("victim", annotations={"gpu-memory": "4096"})
    (packed, _), (genuine, _) = (
        items(json.dumps(manifest), f"--placement={each}") for each in ("pack", "none")
    )
    name = genuine["metadata"]["name"]
    # Where only the packed template's name is taken, a pod falls back on the plain one.
    cluster.apply(claim_template(packed["metadata"]["name"], "70Gi"), claim_template(name, "70Gi"))
    with pytest.raises(ApiError, match=f"{name} .* was not made by gpufrac"):
        cluster.apply(manifest)

    cluster.delete("ResourceClaimTemplate", name)
    _, made = cluster.apply(genuine, manifest)
    assert RECORD in made["metadata"]["annotations"]
    cluster.wait_for_phase("victim")
    assert [memory for _, memory in shares(cluster, "victim")] == ["4Gi"]


class Injector(BaseHTTPRequestHandler):
    """Another product's webhook: it puts a container first, and asks for a fraction for it."""

    def do_POST(self):
        review = read_review(self.rfile.read(int(self.headers["Content-Length"])))
        annotations = review.object["metadata"]["annotations"] | {
            long("proxy", "memory.request"): "1Gi",
            "gpu-fraction-container-name": "main",
        }
        patch = [
            {"op": "add", "path": "/spec/containers/0", "value": container("proxy")},
            {"op": "add", "path": "/metadata/annotations", "value": annotations},
        ]
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(write_verdict(review, Verdict(patch=patch)))

    def log_message(self, *args):
        pass


@pytest.fixture
def injector(cluster, tmp_path):
    identity = issue(f"injector.{cluster.namespace}.svc", datetime.now(UTC))
    (tmp_path / "tls.pem").write_bytes(identity.certificate + identity.key)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "tls.pem")
    with ThreadingHTTPServer((NODE_ADDRESS, 0), Injector, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = tls.wrap_socket(cluster.sandbox.new_socket(), server_side=True)
        server.socket.bind((NODE_ADDRESS, 0))
        server.socket.listen()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        webhook = {
            "name": "injector.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "rules": [
                {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}
            ],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": cluster.namespace}},
            "clientConfig": {
                "service": {"namespace": cluster.namespace, "name": "injector"},
                "caBundle": base64.b64encode(identity.ca).decode(),
            },
        }
        metadata = {"name": "injector", "labels": {"kubernetes.io/service-name": "injector"}}
        cluster.apply(
            {
                "apiVersion": "v1",
                "kind": "Service",
                "metadata": metadata,
                "spec": {"ports": [{"name": "https", "port": 443}]},
            },
            {
                "apiVersion": "discovery.k8s.io/v1",
                "kind": "EndpointSlice",
                "metadata": metadata,
                "addressType": "IPv4",
                "ports": [{"name": "https", "port": server.socket.getsockname()[1]}],
                "endpoints": [{"addresses": [NODE_ADDRESS]}],
            },
            {
                "apiVersion": "admissionregistration.k8s.io/v1",
                "kind": "MutatingWebhookConfiguration",
                "metadata": metadata,
                "webhooks": [webhook],
            },
        )
        yield
        cluster.api.delete("MutatingWebhookConfiguration", "injector")
        server.shutdown()


@pytest.mark.usefixtures("injector")
def test_what_a_later_webhook_adds_is_translated_and_the_rest_only_once(cluster):
    def injected():
        path = f"/api/v1/namespaces/{cluster.namespace}/pods?dryRun=All"
        made = json.loads(
            cluster.api.request("POST", path, pod("meshed", annotations={"gpu-fraction": "0.5"}))
        )
        return len(made["spec"]["containers"]) == 2 and made

    made = cluster.wait_for(injected, "the other webhook to be called")
    assert [each["resources"]["claims"] for each in made["spec"]["containers"]] == [
        [{"name": "fraction-proxy"}],
        [{"name": "fraction-main"}],
    ]
    assert len(made["spec"]["resourceClaims"]) == 2
    assert made["metadata"]["annotations"].keys() == {RECORD}
