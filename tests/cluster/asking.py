"""Runs the command line in the sandbox, and makes the users and nodes that its tests need."""

import contextlib
import json

from tests.cli.insight_samples import node


def gpufrac(cluster, *args, **options):
    return cluster.run("gpufrac", *args, **options)


def ask(cluster, *args):
    return json.loads(gpufrac(cluster, *args, "-n", cluster.namespace, "-o", "json").stdout)


def on_gpus(*indices):
    return f'device.attributes["fractions.dra.internal"].index in {list(indices)}'


def tenant_options(cluster):
    """The options of a user who may read the test's namespace and nothing else."""
    rbac = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": "reader"}}
    kinds = ["pods", "events", "resourceclaims", "resourceclaimtemplates"]
    rule = {"apiGroups": ["", "resource.k8s.io"], "resources": kinds, "verbs": ["get", "list"]}
    binding = {
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "reader"},
        "subjects": [{"kind": "ServiceAccount", "name": "default", "namespace": cluster.namespace}],
    }
    cluster.apply({**rbac, "kind": "Role", "rules": [rule]}, {**rbac, "kind": "RoleBinding", **binding})
    config = json.loads(cluster.kubectl("config", "view", "--raw", "-o", "json").stdout)
    token = cluster.kubectl("create", "token", "default").stdout.strip()
    config["users"] = [{"name": "tenant", "user": {"token": token}}]
    context = config["contexts"][0]["context"] | {"user": "tenant", "namespace": cluster.namespace}
    config["contexts"].append({"name": "tenant", "context": context})
    path = f"/run/{cluster.namespace}.kubeconfig"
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
