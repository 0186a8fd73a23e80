"""Plays the scheduler and the kubelet: allocates claims by hand, and calls the sandbox's plugin."""

import uuid

import grpc

from dra_driver.names import DRIVER
from kubelet_plugin.rpc import dra_pb2
from sandbox.settings import NODE_NAME

_SERVICE = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"


def config(source="FromClass", requests=(), driver=DRIVER, **fields):
    parameters = {"apiVersion": f"{DRIVER}/v1alpha1", "kind": "FractionConfig", **fields}
    return {
        "source": source,
        "requests": list(requests),
        "opaque": {"driver": driver, "parameters": parameters},
    }


def result(gpu, memory, request="gpu"):
    """A share of a PublishedGpu, in a pool that the guard does not know and so lets be over-booked."""
    return {
        "request": request,
        "driver": DRIVER,
        "pool": f"by-hand/{gpu.name}",
        "device": gpu.name,
        "shareID": str(uuid.uuid4()),
        "consumedCapacity": {"memory": memory, "shares": "1"},
    }


def allocate(api, namespace, name, *results, mode="time-slicing", configs=()):
    """Stores a claim with this allocation, even one that no scheduler would make. Returns it for a call."""
    requests = [
        {"name": request, "exactly": {"deviceClassName": "by-hand"}}
        for request in dict.fromkeys(each["request"] for each in results)
    ]
    claim = api.create(
        {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaim",
            "metadata": {"name": name},
            "spec": {"devices": {"requests": requests}},
        },
        namespace,
    )
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [NODE_NAME]}]}
    claim["status"] = {
        "allocation": {
            "devices": {"results": list(results), "config": [config(computeMode=mode), *configs]},
            "nodeSelector": {"nodeSelectorTerms": [on_node]},
        }
    }
    api.request("PUT", f"/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims/{name}/status", claim)
    return dra_pb2.Claim(namespace=namespace, name=name, uid=claim["metadata"]["uid"])


class Kubelet:
    """Each call returns the plugin's answers in the order of its claims."""

    def __init__(self, sandbox):
        self._sandbox = sandbox

    def prepare(self, *claims, timeout=45):
        request = dra_pb2.NodePrepareResourcesRequest(claims=claims)
        return self._call("NodePrepareResources", request, dra_pb2.NodePrepareResourcesResponse, timeout)

    def unprepare(self, *claims, timeout=45):
        request = dra_pb2.NodeUnprepareResourcesRequest(claims=claims)
        return self._call("NodeUnprepareResources", request, dra_pb2.NodeUnprepareResourcesResponse, timeout)

    def _call(self, method, request, response, timeout):
        sockets = self._sandbox.path(f"/var/lib/kubelet/plugins/{DRIVER}").glob("dra-*.sock")
        newest = max(sockets, key=lambda path: path.stat().st_mtime)
        with grpc.insecure_channel(f"unix:{newest}") as channel:
            call = channel.unary_unary(
                f"{_SERVICE}/{method}", type(request).SerializeToString, response.FromString
            )
            answers = call(request, timeout=timeout).claims
        assert set(answers) == {claim.uid for claim in request.claims}
        return [answers[claim.uid] for claim in request.claims]
