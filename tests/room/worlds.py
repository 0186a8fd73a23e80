"""Small clusters as the API server stores them, for the tests of making room."""

import json
from datetime import UTC, datetime

from dra_driver.charges import BUDGET_ANNOTATION, GUARANTEE_ANNOTATION
from dra_driver.cluster.disruption_budgets import read_disruption_budget
from dra_driver.cluster.idle_timeouts import IDLE_TIMEOUT_ANNOTATION
from dra_driver.cluster.node_filters import Volumes
from dra_driver.cluster.pods import read_pod
from dra_driver.cluster.snapshot import (
    Snapshot,
    assemble,
    read_gpu,
    read_node,
    summarise_claim,
    with_their_pods,
)
from dra_driver.cluster.teams import Demands, assemble_teams
from dra_driver.names import CLASS_OF_MODE, DRIVER
from dra_driver.room.outlook import Outlook
from dra_driver.room.planner import Planner
from dra_driver.room.settings import RoomSettings
from tests.cli.insight_samples import CLASSES, gpu_slice, node
from tests.controller.fake_api import config

NOW = 1_800_000_000
NO_ROOM = (
    "0/1 nodes are available: 1 cannot allocate all claims. still not schedulable, preemption: 0/1 nodes"
)


def timestamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class World:
    """Memory is in Gi, and a GPU has 80. A node has 8 CPUs. A pod's UID is its name."""

    def __init__(self, **gpus):
        """For each node a number of GPUs, or a list with `gpu_slice`'s arguments for each."""
        self.nodes = {name: node(name) for name in gpus}
        self.slices = {
            (name, index): gpu_slice(name, index, **{"memory": f"{80 // each.get('slots', 1)}Gi"} | each)
            for name, given in gpus.items()
            for index, each in enumerate([{}] * given if isinstance(given, int) else given)
        }
        self.pods, self.claims, self.namespaces, self.budgets, self.holds = {}, {}, {}, [], []

    def team(self, name, guarantee=None, budget=None, idle=None):
        given = {GUARANTEE_ANNOTATION: guarantee, BUDGET_ANNOTATION: budget, IDLE_TIMEOUT_ANNOTATION: idle}
        annotations = {key: value for key, value in given.items() if value is not None}
        self.namespaces[name] = {
            "metadata": {"name": name, "labels": {"team": name}, "annotations": annotations}
        }

    def protect(self, app, allowed, namespace="team"):
        metadata = {"namespace": namespace, "name": f"{app}-{len(self.budgets)}"}
        spec = {"selector": {"matchLabels": {"app": app}}}
        self.budgets.append({"metadata": metadata, "spec": spec, "status": {"disruptionsAllowed": allowed}})

    def waiting(self, name, *sizes, mode="time-slicing", apart=True, says=NO_ROOM, **fields):
        """With a request for each size, or for all of a GPU where it is None."""
        pod = self._pod(name, **fields)
        pod["status"]["conditions"] = [{"type": "PodScheduled", "reason": "Unschedulable", "message": says}]
        requests = [
            {"name": f"r{at}", "exactly": {"deviceClassName": CLASS_OF_MODE[mode]} | _capacity(size)}
            for at, size in enumerate(sizes)
        ]
        constraints = [{"distinctAttribute": f"{DRIVER}/uuid"}] if apart and len(sizes) > 1 else []
        metadata = {"namespace": pod["metadata"]["namespace"], "name": f"{name}-gpu", "uid": f"{name}-gpu"}
        spec = {"devices": {"requests": requests, "constraints": constraints}}
        self.claims[name] = {"metadata": metadata, "spec": spec, "status": {}}
        return pod

    def running(self, name, on, *shares, mode="time-slicing", **fields):
        """Each share is a GPU's index and a size."""
        self.waiting(name, *(size for _, size in shares), mode=mode, **fields)
        return self.place(name, on, *shares, mode=mode)

    def place(self, name, on, *shares, mode="time-slicing"):
        results = []
        for at, (index, size) in enumerate(shares):
            result = {"request": f"r{at}", "driver": DRIVER, "pool": f"{on}/gpu-{index}"}
            devices = self.slices[on, index]["spec"]["devices"]
            if "slots" in devices[0]["attributes"]:
                taken = {
                    each["device"] for each in (*results, *self.results()) if each["pool"] == result["pool"]
                }
                result["device"] = next(each["name"] for each in devices if each["name"] not in taken)
            else:
                result |= {"device": f"gpu-{index}", "consumedCapacity": {"memory": f"{size or 80}Gi"}}
            for device in devices:
                device["attributes"]["computeMode"] = {"string": mode}
            results.append(result)
        allocated = {"results": results, "config": [{"source": "FromClass", **config(computeMode=mode)}]}
        self.claims[name]["status"] = {"allocation": {"devices": allocated}, "reservedFor": []}
        return self._start(self.pods[name], on, name)

    def sharing(self, name, other, **fields):
        """A running pod that uses the claim of `other`, which both then name."""
        pod, entry = self._pod(name, **fields), {"name": "gpu", "resourceClaimName": f"{other}-gpu"}
        pod["spec"]["resourceClaims"] = self.pods[other]["spec"]["resourceClaims"] = [entry]
        return self._start(pod, self.pods[other]["spec"]["nodeName"], other)

    def without_gpu(self, name, on, **fields):
        pod = self._pod(name, **fields)
        pod["spec"] |= {"nodeName": on, "resourceClaims": []}
        return pod

    def idle(self, name, seconds, confirmed=0, only=None, now=NOW):
        """As its plugin reports it. `only` is how many of its shares are idle."""
        said = {
            "since": timestamp(now - seconds),
            "confirmedAt": timestamp(now - confirmed),
            "pluginRun": name,
        }
        status = self.claims[name]["status"]
        results = status["allocation"]["devices"]["results"][:only]
        status["devices"] = [each | {"data": {"idle": said}} for each in results]

    def delete(self, name, ends_in=30):
        self.pods[name]["metadata"]["deletionTimestamp"] = timestamp(NOW + ends_in)

    def results(self):
        allocations = (each["status"].get("allocation") for each in self.claims.values())
        return [result for each in allocations if each for result in each["devices"]["results"]]

    def snapshot(self):
        claims = {
            "{namespace}/{name}".format_map(c["metadata"]): summarise_claim(c) for c in self.claims.values()
        }
        pods = [read_pod(json.loads(json.dumps(each))) for each in self.pods.values()]
        shares = [share for claim in claims.values() for share in claim.shares]
        nodes = assemble(map(read_node, self.nodes.values()), map(read_gpu, self.slices.values()), shares)
        return Snapshot(
            with_their_pods(nodes, pods),
            teams=assemble_teams(self.namespaces.values(), CLASSES.values(), (), Demands()),
            holds=tuple(self.holds),
            pods={pod.uid: pod for pod in pods},
            claims=claims,
            classes=CLASSES,
            disruption_budgets=[read_disruption_budget(each) for each in self.budgets],
            node_labels={name: each["metadata"]["labels"] for name, each in self.nodes.items()},
            namespace_labels={name: each["metadata"]["labels"] for name, each in self.namespaces.items()},
        )

    def outlook(self, **settings):
        return Outlook(self.snapshot(), RoomSettings(**settings), NOW)

    def planner(self, name, volumes=None, **settings):
        outlook = self.outlook(**settings)
        return Planner(outlook, outlook.snapshot.pods[name], volumes or Volumes())

    def victims(self, name, volumes=None, moves=False, **settings):
        """The names of the pods that would go for `name`, or None if there is no plan."""
        hold = self.planner(name, volumes, **settings).cheapest(moves=moves)
        return hold and {each.name for each in hold.victims}

    def _pod(
        self, name, *, namespace="team", priority=0, cpu=0, age=100, app="", owner="", marks=None, **spec
    ):
        metadata = {
            "namespace": namespace,
            "name": name,
            "uid": name,
            "creationTimestamp": timestamp(NOW - age),
            "labels": {"app": app or name},
            "annotations": marks or {},
        }
        if owner:
            metadata["ownerReferences"] = [
                {"kind": owner, "uid": f"owner-of-{app or name}", "controller": True}
            ]
        base = {
            "priority": priority,
            "containers": [{"name": "main", "resources": {"requests": {"cpu": str(cpu)}}}],
            "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "any"}],
        }
        made = [{"name": "gpu", "resourceClaimName": f"{name}-gpu"}]
        status = {"phase": "Pending", "resourceClaimStatuses": made}
        self.pods[name] = {"metadata": metadata, "spec": base | spec, "status": status}
        return self.pods[name]

    def _start(self, pod, on, claim):
        name = pod["metadata"]["name"]
        pod["spec"]["nodeName"] = on
        pod["status"] |= {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        self.claims[claim]["status"]["reservedFor"].append({"resource": "pods", "name": name, "uid": name})
        return pod


def _capacity(size):
    return {"capacity": {"requests": {"memory": f"{size}Gi"}}} if size else {}
