"""Pods written for the device plugin or for HAMi, with the device plugin's own file as the policy."""

import json
import re
from collections import Counter

import pytest
import yaml

from controller.cluster.device_classes import GENERATED_LABEL
from controller.translation.operators import OPERATOR_KINDS
from dra_driver import assets
from dra_driver.charges import BUDGET_ANNOTATION
from dra_driver.names import Mode
from dra_driver.policy import resource_class_name
from sandbox.api import ApiError
from tests.cluster.harness import claim_template, container, pod
from tests.cluster.node import published, seen_by, totals
from tests.cluster.test_translation_workloads import definition
from tests.controller.test_moving_in import WARNED, assert_says, text_of

EXAMPLES = assets.folder("examples")
LIGHT, HEAVY, SHARED = "nvidia.com/gpu-light", "nvidia.com/gpu-heavy", "nvidia.com/gpu.shared"
HOLD = ["gpu-alloc", "--info", "--hold"]
MPS = """\
  mps:
    renameByDefault: true
    resources:
    - {name: nvidia.com/gpu, devices: ["7"], replicas: 4}
"""
PAIR = """\
version: v1
sharing:
  timeSlicing:
    resources: [{name: nvidia.com/gpu, rename: example.com/slot, devices: [2, 3], replicas: 4}]
"""
TIER = """\
apiVersion: fractions.dra.internal/v1alpha1
kind: SharingPolicy
rules: [{match: {index: 6}, tier: fast}, {match: {index: 5}, replicas: 2}]
"""


def asking(name, resource, count=1):
    return pod(name, containers=[container(command=HOLD, resources={"limits": {resource: count}})])


def classes(cluster):
    return {each["metadata"]["name"] for each in cluster.api.items("DeviceClass", labels=GENERATED_LABEL)}


def slots(cluster):
    gpus = published(cluster)
    return len(gpus) == 8 and {index: gpu.slots for index, gpu in gpus.items() if gpu.slots}


def refusal(cluster, manifest):
    try:
        cluster.api.request("POST", f"/api/v1/namespaces/{cluster.namespace}/pods?dryRun=All", manifest)
    except ApiError as error:
        return str(error)
    return ""


def warnings_for(cluster, *manifests):
    text = "\n".join(map(json.dumps, manifests))
    return cluster.kubectl("create", "--dry-run=server", "-f-", input=text).stderr.splitlines()


def objects_in(name):
    for each in yaml.safe_load_all(text_of(name)):
        each["metadata"].pop("namespace", None)
        yield each | {"apiVersion": f"{each['apiVersion'].rpartition('/')[0]}/v1".lstrip("/")}


def check_that_apply_warns_as_translate_does(cluster):
    custom = [kind for kind in OPERATOR_KINDS if kind.kind in ("InferenceService", "Workflow", "TrainJob")]
    cluster.apply(*map(definition, custom), claim_template("own", "4Gi"))
    found = warnings_for(cluster, *(each for name in WARNED for each in objects_in(name)))
    expected = [pattern for patterns in WARNED.values() for pattern in patterns]
    assert [pattern for pattern in expected if not re.search(pattern, "\n".join(found))] == []
    assert len(found) == len(expected)

    namespace = {"name": "a", "annotations": {BUDGET_ANNOTATION.replace("budget", "budgt"): "80Gi"}}
    privileged = {"securityContext": {"privileged": True}}
    found = warnings_for(
        cluster,
        *objects_in("names-outside-templates"),
        pod("typo", annotations={"gup-fraction": "0.5"}),
        pod("by-hand", templates=["own"], containers=[container("mine", claims=["own"], **privileged)]),
        pod("no-gpu", containers=[container(**privileged)]),
        {"apiVersion": "v1", "kind": "Namespace", "metadata": namespace},
    )
    refusals = ("will be refused.*'6Gi'", "will be refused.*use-gputype")
    assert_says(found, *refusals, "Did you mean gpu-fraction", "mine: .*privileged", BUDGET_ANNOTATION)
    for kind in custom:
        cluster.api.delete("CustomResourceDefinition", f"{kind.plural}.{kind.group}")


@pytest.fixture
def write_policy(cluster, tmp_path):
    path = tmp_path / "policy.yaml"

    def write(text):
        tmp_path.joinpath("new").write_text(text)
        tmp_path.joinpath("new").replace(path)

    before, args = published(cluster), cluster.sandbox.settings.args
    write((EXAMPLES / "policies/device-plugin.yaml").read_text())
    policy = f"--policy={path}"
    cluster.sandbox.reconfigure(
        args={"plugin": [policy], "controller": [policy, "--translate-hami", "--translate-whole-gpus"]}
    )
    yield write
    cluster.clear()
    cluster.sandbox.reconfigure(args=args)
    cluster.wait_for(lambda: published(cluster) == before and not classes(cluster), "the policy to be undone")


def test_pods_run_unchanged_and_the_classes_follow_the_file(cluster, write_policy):
    cluster.wait_for(lambda: slots(cluster) == {0: 2, 1: 8}, "two GPUs in slots")
    gpus = published(cluster)
    assert classes(cluster) == {resource_class_name(LIGHT), resource_class_name(HEAVY)}

    check_that_apply_warns_as_translate_does(cluster)

    written = EXAMPLES / "migration/device-plugin-pods.yaml"
    assert cluster.kubectl("apply", "-f", written).stderr == ""
    cluster.apply(asking("light-2", LIGHT), pod("free", HOLD, annotations={"gpu-memory": "1234"}))
    cluster.wait_for(lambda: list(cluster.phases().values()) == ["Running"] * 11, "eleven pods")
    [(free, memory)] = seen_by(cluster, "free").items()
    assert memory == 1234
    assert Counter(each for name in cluster.phases() for each in seen_by(cluster, name).items()) == {
        (gpus[0].uuid, 40000): 2,
        (gpus[1].uuid, 10000): 8,
        (free, 1234): 1,
    }
    assert free not in (gpus[0].uuid, gpus[1].uuid)
    assert cluster.kubectl("diff", "-f", written).stdout == ""

    cluster.apply(asking("light-3", LIGHT), asking("heavy-9", HEAVY))
    for name in ("light-3", "heavy-9"):
        cluster.wait_for_event(name, "cannot allocate all claims")
    cluster.delete("Pod", "light", "free")
    assert seen_by(cluster, "light-3") == {gpus[0].uuid: 40000}
    assert cluster.phases()["heavy-9"] == "Pending"

    containers = [container(), container(name="other", resources={"limits": {SHARED: 1}})]
    cluster.apply(pod("earlier", annotations={"gpu-memory": "1000"}, containers=containers))
    write_policy((EXAMPLES / "policies/device-plugin.yaml").read_text() + MPS)
    cluster.wait_for(lambda: slots(cluster) == {0: 2, 1: 8, 7: 4}, "a third GPU in slots")
    cluster.wait_for(
        lambda: "failRequestsGreaterThanOne" in refusal(cluster, asking("two", SHARED, 2)), "the new name"
    )
    # A pod from before the name was served keeps it, and can still be changed.
    cluster.kubectl("label", "pod", "earlier", "team=vision")
    assert cluster.get("Pod", "earlier")["spec"]["containers"][1]["resources"]["limits"] == {SHARED: "1"}
    cluster.delete("Pod", "earlier")
    cluster.apply(
        asking("mps", SHARED), EXAMPLES / "migration/hami-pod.yaml", EXAMPLES / "migration/whole-gpu-job.yaml"
    )
    assert seen_by(cluster, "mps") == {gpus[7].uuid: 20000}
    assert re.search(r"sms=3[23] mps=on", cluster.logs("mps"))
    assert list(seen_by(cluster, "hami", "sized").values()) == [3000, 3000]
    assert list(seen_by(cluster, "hami", "capped").values()) == [20000]
    assert "sms=66 mps=on" in cluster.logs("hami", "capped")
    [whole] = cluster.wait_for(
        lambda: cluster.items("Pod", "job-name=whole", "status.phase=Succeeded"), "the Job"
    )
    assert [total > 80000 for total in totals(cluster.logs(whole["metadata"]["name"])).values()] == [True] * 2

    write_policy(TIER)
    tiers = {f"{name}-fast" for name in ("fraction-time-slicing", "fraction-sm-sharing", "whole-device")}
    cluster.wait_for(lambda: classes(cluster) == tiers, "the tier's classes, and no others")
    cluster.apply(claim_template("fast", "1Gi", device_class="fraction-time-slicing-fast"))
    cluster.delete("Pod", "hami", wait=False)
    cluster.apply(pod("fast", HOLD, templates=["fast"]))
    assert seen_by(cluster, "fast") == {gpus[6].uuid: 1024}
    assert published(cluster)[1].mode is Mode.TIME_SLICING

    # The policy now has slots that the standard classes select.
    cluster.apply(pod("small", HOLD, annotations={"gpu-memory": "2Gi"}))
    assert list(seen_by(cluster, "small").values()) == [2048]
    [entry] = cluster.get("Pod", "small")["status"]["resourceClaimStatuses"]
    assert ".slots)" in str(cluster.get("ResourceClaim", entry["resourceClaimName"])["spec"])

    cluster.clear()
    write_policy(PAIR)
    cluster.wait_for(lambda: slots(cluster) == {2: 4, 3: 4}, "two GPUs that serve one name")
    # Whichever GPU has the first, the second finds room on both, and the last only on one.
    for name, count, sizes in (("first", 3, [60000]), ("second", 2, [20000] * 2), ("last", 2, [40000])):
        cluster.apply(asking(name, "example.com/slot", count))
        assert list(seen_by(cluster, name).values()) == sizes
