"""What arrives at an OTLP endpoint in the sandbox, from the real plugin and controllers."""

import json
from socket import SO_REUSEADDR, SOL_SOCKET

import grpc

from dra_driver.names import DRIVER
from dra_driver.sizes import GIB
from kubelet_plugin.rpc import dra_pb2
from sandbox.collector import ADDRESS, ENVIRONMENT, Collector
from tests.cluster.harness import PLUGIN_URL, claim_template, pod
from tests.cluster.node import driver, on_gpus, published, seen_by

ANNOTATIONS = {
    "nvidia.com/container.main.gpu-memory.request": "4Gi",
    "nvidia.com/container.main.gpu-memory.limit": "6Gi",
    "nvidia.com/container.main.gpu-compute.mode": "sm-sharing",
}
KUBELETS_SPAN = ("1f" * 16, "2e" * 8)


def claim_of(cluster, name):
    made = cluster.wait_for(
        lambda: cluster.get("Pod", name)["status"].get("resourceClaimStatuses"), "a claim"
    )
    return cluster.get("ResourceClaim", made[0]["resourceClaimName"])


def arrived(cluster, collector, uid, name):
    return cluster.wait_for(
        lambda: [span for span in collector.of_claim(uid) if span.name == name], f"a {name} span"
    )[0]


def prepare_as_a_tracing_kubelet(cluster, uid, name):
    """The sandbox's own kubelet sends no trace context. Returns the plugin's error."""
    [socket] = cluster.path(f"/var/lib/kubelet/plugins/{DRIVER}").glob("dra-*.sock")
    claim = dra_pb2.Claim(uid=uid, namespace=cluster.namespace, name=name)
    with grpc.insecure_channel(f"unix:{socket}") as channel:
        reply = channel.unary_unary(f"/{dra_pb2.DESCRIPTOR.package}.DRAPlugin/NodePrepareResources")(
            dra_pb2.NodePrepareResourcesRequest(claims=[claim]).SerializeToString(),
            metadata=[("traceparent", "00-{}-{}-01".format(*KUBELETS_SPAN))],
        )
    return dra_pb2.NodePrepareResourcesResponse.FromString(reply).claims[uid].error


def log_lines(cluster, uid):
    return [json.loads(line) for line in cluster.component_log("plugin").splitlines() if uid in line]


def test_a_claim_has_one_trace_with_its_errors_and_no_pod_waits_for_the_collector(cluster):
    # An export to a collector that hangs would outlast every wait in this test.
    tracing = ENVIRONMENT | {"OTEL_EXPORTER_OTLP_TIMEOUT": "100000"}
    cluster.sandbox.reconfigure(env={"plugin": tracing, "controller": tracing})
    collector = Collector()
    with collector.listening(cluster.sandbox.new_socket):
        check_a_whole_life(cluster, collector)
        check_errors(cluster, collector)

    with cluster.sandbox.new_socket() as silent:
        silent.setsockopt(SOL_SOCKET, SO_REUSEADDR, 1)
        silent.bind(ADDRESS)
        silent.listen()
        silent.settimeout(90)
        prepare_as_a_tracing_kubelet(cluster, "unanswered", "missing")
        with silent.accept()[0]:
            cluster.apply(pod("past-a-hung-one", "exec gpu-alloc --hold", annotations=ANNOTATIONS))
            assert list(seen_by(cluster, "past-a-hung-one").values()) == [6 * 1024]
    cluster.apply(pod("past-a-dead-one", "exec gpu-alloc --hold", annotations=ANNOTATIONS))
    assert list(seen_by(cluster, "past-a-dead-one").values()) == [6 * 1024]


def check_a_whole_life(cluster, collector):
    [stored] = cluster.apply(pod("server", "exec gpu-alloc --hold", annotations=ANNOTATIONS))
    [uuid] = seen_by(cluster, "server")
    [device] = cluster.wait_for(lambda: claim_of(cluster, "server")["status"].get("devices"), "its report")
    claim = claim_of(cluster, "server")
    [result] = claim["status"]["allocation"]["devices"]["results"]
    assert device.items() >= {key: result[key] for key in ("driver", "pool", "device", "shareID")}.items()
    assert [(each["type"], each["status"]) for each in device["conditions"]] == [("Ready", "True")]
    assert (
        device["data"].items()
        >= {
            "uuid": uuid,
            "computeMode": "sm-sharing",
            "memoryRequest": "4Gi",
            "memoryLimit": "6Gi",
            "memoryEnforcement": "cgroup",
        }.items()
    )

    cluster.delete("Pod", "server")
    uid = claim["metadata"]["uid"]
    unprepare, guard, prepare, limit = (
        arrived(cluster, collector, uid, name) for name in ("unprepare", "guard", "prepare", "limit")
    )
    trace = collector.of_claim(uid)
    assert [span for span in trace if not span.parent_id] == [guard, prepare, limit, unprepare]
    steps = [span.name for span in trace if span.parent_id == prepare.span_id]
    assert steps == ["fetch", "checks", "record", "mps", "cdi"]
    assert not any(span.error for span in trace)

    [translate] = cluster.wait_for(lambda: collector.linked_from([guard]), "the translation's span")
    assert collector.linked_from([prepare]) == [translate]
    assert (translate.name, translate.attributes["gpufrac.object.name"]) == ("translate", "server")

    of_claim = {"k8s.resourceclaim.uid": uid, "k8s.namespace.name": cluster.namespace}
    of_share = of_claim | {
        "k8s.pod.name": "server",
        "k8s.pod.uid": stored["metadata"]["uid"],
        "gpufrac.gpu.uuid": uuid,
        "gpufrac.compute_mode": "sm-sharing",
        "gpufrac.memory.request": 4 * GIB,
        "gpufrac.memory.limit": 6 * GIB,
    }
    assert guard.attributes.items() >= (of_claim | {"gpufrac.outcome": "approved"}).items()
    assert prepare.attributes.items() >= of_share.items()
    assert limit.attributes.items() >= (of_share | {"k8s.container.name": "main"}).items()
    assert unprepare.attributes.items() >= of_claim.items()
    assert guard.resource["service.name"] == "gpufrac-controller"
    assert limit.resource.items() >= {"service.name": "gpufrac-plugin", "k8s.node.name": "node-a"}.items()

    logged = {(line["trace_id"], line["span_id"]) for line in log_lines(cluster, uid)}
    assert logged >= {(span.trace_id, span.span_id) for span in (prepare, limit, unprepare)}


def check_errors(cluster, collector):
    error = prepare_as_a_tracing_kubelet(cluster, "no-such-claim", "missing")
    prepare = arrived(cluster, collector, "no-such-claim", "prepare")
    assert "cannot read claim" in error
    assert error in prepare.error
    assert error in arrived(cluster, collector, "no-such-claim", "fetch").error
    assert prepare.links == (KUBELETS_SPAN,)
    [line] = log_lines(cluster, "no-such-claim")
    assert (line["level"], line["trace_id"]) == ("error", prepare.trace_id)

    gpu = published(cluster)[7]
    driver(cluster).fail_limits(gpu.uuid)
    try:
        cluster.apply(
            claim_template("small", "4Gi", selector=on_gpus(gpu.index)),
            pod("refused", templates=["small"], restartPolicy="Never"),
        )
        limit = arrived(cluster, collector, claim_of(cluster, "refused")["metadata"]["uid"], "limit")
        cluster.wait_for_phase("refused", phase="Failed")
    finally:
        driver(cluster).fail_limits(gpu.uuid, 0)
    assert f"cannot limit it to 4Gi on {gpu.name}" in limit.error
    assert limit.attributes["error.type"] == "GpufracError"
    counted = cluster.http_get(f"{PLUGIN_URL}/metrics").text.splitlines()
    assert {"gpufrac_prepare_errors_total 1.0", "gpufrac_hook_errors_total 1.0"} <= set(counted)
