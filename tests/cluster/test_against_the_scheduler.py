"""`explain` and `status` predict what the real scheduler then does, in random clusters.

GPUFRAC_TEST_SEEDS=N tries N clusters.
"""

import json
import os
import random
from dataclasses import replace
from urllib.parse import urlencode

import pytest

from dra_driver.devices import CLOSED_DEVICES, Withheld, write_closed_devices
from dra_driver.names import CLASS_OF_MODE, DRIVER, Mode
from dra_driver.sizes import GIB, MIB
from gpufrac.explain.fetch import read_pod
from gpufrac.explain.story import explain
from gpufrac.output.status import status_json
from sandbox.api import ApiError
from tests.cli.insight_samples import gpu_slice
from tests.cluster.asking import nodes_without_kubelets
from tests.cluster.harness import claim_template, pod

PODS = 14
GPU = f'device.attributes["{DRIVER}"]'
REPAIR = {"key": "example.com/repair", "effect": "NoSchedule"}


class Reader:
    """What the command line uses of `Kube`, over the sandbox's network."""

    def __init__(self, api):
        self._api = api

    def get(self, path, **query):
        return json.loads(self._api.request("GET", f"{path}?{urlencode(query)}"))

    def items(self, path, **query):
        return self.get(path, **query)["items"]

    def find(self, path):
        try:
            return self.get(path)
        except ApiError as error:
            if error.status != 404:
                raise
        return None


def random_gpu(draw, node, index):
    # No plugin is there to publish a GPU's mode, so each offers only one.
    mode = draw.choices(list(Mode), (6, 2, 1))[0]
    slots = draw.choice((0, 0, 0, 2)) if mode is not Mode.WHOLE else 0
    made = gpu_slice(
        node,
        index,
        f"{draw.choice((24, 48, 80)) // (slots or 1)}Gi",
        shares=draw.choice((2, 48)),
        slots=slots,
        offers=[mode],
        fault="xid-79" if draw.random() < 0.1 else None,
        productName=draw.choice(("H100", "L40S")),
    )
    if draw.random() < 0.15:
        closed = {CLOSED_DEVICES: write_closed_devices(made["spec"].pop("devices"))}
        made["metadata"]["annotations"] = closed | Withheld("cordoned", "it is cordoned").annotations
    return made


def random_rule(draw, name, slices):
    pool = draw.choice(slices)["spec"]["pool"]["name"]
    selectors = [{"cel": {"expression": f'{GPU}.productName == "L40S"'}}]
    narrowed = draw.choice(
        ({}, {"selectors": selectors}, {"deviceClassName": CLASS_OF_MODE[Mode.TIME_SLICING]})
    )
    spec = {"deviceSelector": {"pool": pool, **narrowed}, "taint": REPAIR}
    return {
        "apiVersion": "resource.k8s.io/v1alpha3",
        "kind": "DeviceTaintRule",
        "metadata": {"name": name},
        "spec": spec,
    }


def random_pod(draw, name, fits):
    """`fits` are those that `status` shows, since mistakes hide at the edges."""
    mode = draw.choices(list(Mode), (6, 2, 1))[0]
    edges = [fit + more for fit in fits if fit for more in (0, MIB)]
    sizes = [draw.choice([4 * GIB, 10 * GIB, 20 * GIB, *edges[:4]]) for _ in range(draw.choice((1, 1, 1, 2)))]
    selector = draw.choice((None, None, None, f'{GPU}.productName == "H100"', f"{GPU}.index > 0"))
    amounts = () if mode is Mode.WHOLE else (f"{size // MIB}Mi" for size in sizes)
    template = claim_template(name, *amounts, device_class=CLASS_OF_MODE[mode], selector=selector)
    if is_tolerant := draw.random() < 0.2:
        for request in template["spec"]["spec"]["devices"]["requests"]:
            request["exactly"]["tolerations"] = [REPAIR | {"operator": "Exists"}]
    elsewhere = {"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["node-a"]}
    required = {"nodeSelectorTerms": [{"matchExpressions": [elsewhere]}]}
    manifest = pod(
        name,
        templates=[name],
        affinity={"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}},
        tolerations=[REPAIR | {"operator": "Exists"}] if draw.random() < 0.7 else [],
        schedulingGates=[{"name": "test"}],
    )
    is_plain = mode is not Mode.WHOLE and len(sizes) == 1 and not selector and not is_tolerant
    return template, manifest, (mode, sizes[0]) if is_plain and manifest["spec"]["tolerations"] else None


def verdict_of_the_scheduler(cluster, name):
    def decided():
        conditions = cluster.get("Pod", name)["status"].get("conditions", ())
        return next((c for c in conditions if c["status"] == "True" or c["reason"] == "Unschedulable"), None)

    cluster.api.patch("Pod", name, {"spec": {"schedulingGates": None}}, cluster.namespace)
    return cluster.wait_for(decided, "the scheduler")["status"] == "True"


def compare(cluster, draw, names):
    """Whether each pod was placed."""
    reader, gpus, placed = Reader(cluster.api), [], []
    for name in names:
        fits = [gpu["largestFitBytes"] for gpu in gpus]
        template, manifest, plain = random_pod(draw, name, draw.sample(fits, len(fits)))
        cluster.apply(template, manifest)
        cluster.wait_for(
            lambda n=name: cluster.get("Pod", n)["status"].get("resourceClaimStatuses"), "a claim"
        )
        facts = read_pod(reader, cluster.namespace, name)
        ungated = facts.pod | {"spec": facts.pod["spec"] | {"schedulingGates": []}}
        finding = explain(replace(facts, pod=ungated)).findings[0]
        nodes = status_json(facts.snapshot, None)["nodes"]
        gpus = [gpu for node in nodes if node["name"] != "node-a" for gpu in node["gpus"]]

        placed.append(verdict_of_the_scheduler(cluster, name))
        assert finding.reason != "Undecided"
        assert (finding.reason == "GpusAvailable") == placed[-1], (finding, template, nodes)
        if plain:
            mode, size = plain
            offers = {gpu.uuid: gpu.published.offers for gpu in facts.snapshot.gpus if gpu.published}
            # One request takes one slot.
            shown = (
                min(gpu["largestFitBytes"], gpu["capacityBytes"] // (gpu["slots"] or 1))
                for gpu in gpus
                if mode in offers[gpu["uuid"]]
            )
            assert (size <= max(shown, default=0)) == placed[-1], (plain, nodes)
        if not placed[-1]:
            cluster.api.delete("Pod", name, cluster.namespace)
    return placed


@pytest.mark.parametrize("seed", range(int(os.environ.get("GPUFRAC_TEST_SEEDS", "2"))))
def test_the_verdicts_agree(cluster, seed):
    draw, nodes = random.Random(seed), [f"{cluster.namespace}-{letter}" for letter in "xyz"]
    slices = [random_gpu(draw, node, index) for node in nodes for index in range(draw.randint(1, 3))]
    rules = [random_rule(draw, f"{cluster.namespace}-{n}", slices) for n in range(2)]
    try:
        for rule in rules:
            cluster.api.create(rule)
        with nodes_without_kubelets(cluster, *slices):
            cluster.api.patch("Node", draw.choice(nodes), {"spec": {"taints": [REPAIR]}})
            placed = compare(cluster, draw, [f"pod-{n}" for n in range(PODS)])
    finally:
        for rule in rules:
            cluster.api.delete("DeviceTaintRule", rule["metadata"]["name"])
    print(f"{sum(placed)} of {PODS} were placed")
    assert seed > 1 or set(placed) == {True, False}, "CI's own clusters must bring about both verdicts"
