"""The examples of real workloads, with only their images and commands swapped, and the advice on servers."""

import re

import yaml

from dra_driver import assets
from sandbox.workload import IMAGE
from tests.cluster.harness import PLUGIN_URL, claim_template, container, pod
from tests.cluster.node import SM_SHARING, allocates, seen_by, totals

EXAMPLES = assets.folder("examples") / "workloads"
HOLD = ["gpu-alloc", "--info", "--hold"]


def documents(name):
    return list(yaml.safe_load_all((EXAMPLES / name).read_text()))


def swapped(name, command):
    """The stand-in answers no HTTP, so the probe goes too."""
    found = documents(name)
    for template in (each["spec"]["template"] for each in found if "template" in each["spec"]):
        template["spec"]["terminationGracePeriodSeconds"] = 1
        for each in template["spec"]["containers"]:
            each.pop("readinessProbe", None)
            each.update(image=IMAGE, imagePullPolicy="Never", command=command, args=[])
    return found


def pods_of(cluster, labels, count):
    def names():
        found = [each["metadata"]["name"] for each in cluster.items("Pod", labels=labels)]
        return found if len(found) == count else None

    return cluster.wait_for(names, f"{count} pods with {labels}")


def warnings_for(cluster, *manifests):
    done = cluster.kubectl("apply", "--dry-run=server", "-f", "-", input=yaml.safe_dump_all(manifests))
    return [line for line in done.stderr.splitlines() if line.startswith("Warning:")]


def test_the_workloads_get_what_their_comments_say(cluster):
    as_written = [
        each for name in ("vllm", "embeddings", "fine-tuning") for each in documents(f"{name}.yaml")
    ]
    assert warnings_for(cluster, *as_written) == []

    cluster.apply(*swapped("vllm.yaml", [*HOLD, "21Gi"]), *swapped("embeddings.yaml", HOLD))
    cluster.apply(*swapped("fine-tuning.yaml", ["gpu-alloc", "35Gi"]))
    # The pod that KubeSpawner makes has one container, named notebook, and the profile's annotations.
    [values] = documents("jupyterhub-values.yaml")
    for profile in values["singleuser"]["profileList"]:
        annotations = profile["kubespawner_override"]["extra_annotations"]
        cluster.apply(pod(profile["slug"], annotations=annotations, containers=[container("notebook", HOLD)]))

    for name in pods_of(cluster, "app=vllm", 2):
        assert list(seen_by(cluster, name).values()) == [24 * 1024]
        assert "mps=on" in cluster.logs(name)

    assert [list(seen_by(cluster, name).values()) for name in ("small", "large")] == [[16384], [40960]]
    assert not allocates(cluster, "small", "17Gi")

    [trainer] = pods_of(cluster, "job-name=fine-tuning", 1)
    cluster.wait_for_phase(trainer, phase="Succeeded")
    assert list(totals(cluster.logs(trainer)).values()) == [36 * 1024] * 4

    # No metrics adapter runs here. The real autoscaler brings it to minReplicas, and the plugin serves the
    # series that the adapter would pass on.
    [autoscaler] = cluster.items("HorizontalPodAutoscaler")
    metric = autoscaler["spec"]["metrics"][0]["pods"]["metric"]["name"]
    [rule] = documents("prometheus-adapter-values.yaml")[0]["rules"]["custom"]
    assert rule["seriesQuery"] == metric
    for name in pods_of(cluster, "app=embeddings", 2):
        assert list(seen_by(cluster, name).values()) == [4096]
        assert int(re.search(r"sms=(\d+) mps=on", cluster.logs(name))[1]) in (32, 33)
        series = re.compile(rf'^{metric}{{.*namespace="{cluster.namespace}".*pod="{name}"', re.MULTILINE)
        cluster.wait_for(
            lambda series=series: series.search(cluster.http_get(f"{PLUGIN_URL}/metrics").text), "its series"
        )


def test_kubectl_warns_of_a_server_that_misjudges_its_memory(cluster):
    leftover, bursting = (documents("vllm.yaml")[0] for _ in range(2))
    leftover["spec"]["template"]["spec"]["containers"][0]["args"][-1] = "--gpu-memory-utilization=0.22"
    bursting["metadata"]["name"] = "bursting"
    bursting["spec"]["template"]["metadata"]["annotations"]["nvidia.com/container.vllm.gpu-memory.limit"] = (
        "48Gi"
    )
    cluster.apply(claim_template("burst", "10Gi", device_class=SM_SHARING, memoryLimit="40Gi"))
    serve = "vllm serve some/model"
    half = f"{serve} --gpu-memory-utilization 0.5"

    warnings = warnings_for(
        cluster,
        leftover,
        bursting,
        pod("by-hand", serve, templates=["burst"]),
        pod("portion", half, annotations={"gpu-fraction": "0.5"}),
        pod("no-gpu", half),
        pod("unread", half, templates=["not-there-yet"]),
    )

    expected = [
        "0.22 is relative to its fraction and not to the whole GPU, "
        "so it uses only 5.2Gi and books 24Gi: set 0.9",
        "43.1Gi, above its guaranteed 24Gi, and a neighbour can evict it: remove the limit, or set 0.45",
        "0.9 (the default) sizes its cache from the burst limit, so it holds 36Gi, above its guaranteed 10Gi",
        "so it uses only 0.25 of a GPU and books 0.5 of a GPU",
    ]
    assert len(warnings) == len(expected), warnings
    for text, warning in zip(expected, warnings, strict=True):
        assert text in warning
