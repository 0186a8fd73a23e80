"""Runs the command line in the sandbox, and makes the users and nodes that its tests need."""

import contextlib
import json

from tests.cli.insight_samples import node
from tests.cluster.harness import pod


def gpufrac(cluster, *args, **options):
    return cluster.run("gpufrac", *args, **options)


def ask(cluster, *args):
    return json.loads(gpufrac(cluster, *args, "-n", cluster.namespace, "-o", "json").stdout)


def on_gpus(*indices):
    return f'device.attributes["fractions.dra.internal"].index in {list(indices)}'


def deployment(name, replicas, template):
    labels = {"app": name}
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod(name, templates=[template])["spec"]},
    }
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


def tenant_options(cluster, role="view"):
    """The options of a user who has one of Kubernetes' own roles in the test's namespace, and no other."""
    binding = {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "RoleBinding",
        "metadata": {"name": role},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
        "subjects": [{"kind": "ServiceAccount", "name": role, "namespace": cluster.namespace}],
    }
    cluster.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": role}}, binding)
    config = json.loads(cluster.kubectl("config", "view", "--raw", "-o", "json").stdout)
    token = cluster.kubectl("create", "token", role).stdout.strip()
    config["users"] = [{"name": "tenant", "user": {"token": token}}]
    context = config["contexts"][0]["context"] | {"user": "tenant", "namespace": cluster.namespace}
    config["contexts"].append({"name": "tenant", "context": context})
    path = f"/run/{cluster.namespace}-{role}.kubeconfig"
    cluster.path(path).write_text(json.dumps(config))
    return ["--kubeconfig", path, "--context", "tenant"]


@contextlib.contextmanager
def nodes_without_kubelets(cluster, *slices):
    """The scheduler places pods on them, which never start."""
    names = {each["spec"]["nodeName"] for each in slices}
    try:
        for name in names:
            cluster.api.create(node(name))
            cluster.api.patch("Node", name, {"spec": {"taints": None}})  # A new node is tainted as not ready.
        for each in slices:
            cluster.api.create(each)
        yield
    finally:
        for each in cluster.items("Pod"):
            if each["spec"].get("nodeName") != "node-a":
                cluster.api.delete("Pod", each["metadata"]["name"], cluster.namespace, grace=0)
        for each in slices:
            cluster.api.delete("ResourceSlice", each["metadata"]["name"])
        for name in names:
            cluster.api.delete("Node", name)
