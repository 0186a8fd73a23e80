"""Translation over time, in a sandbox of its own: mixed GPUs, workloads, collection, and no controller."""

import copy
import json
from collections import Counter
from contextlib import contextmanager

import pytest

from controller.translation.workloads import KINDS, Claims, sites_of
from sandbox.api import ApiError
from tests.cluster.harness import pod
from tests.cluster.test_translation import shares, totals
from tests.controller.translation.samples import QUEUE, RECORD, of_kind

QUARTER = {"gpu-fraction": "0.25"}
CUSTOM_KINDS = [kind for kind in KINDS if "." in kind.group]
JOBSET = next(kind for kind in KINDS if kind.kind == "JobSet")


def definition(kind):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{kind.group}"},
        "spec": {
            "group": kind.group,
            "scope": "Namespaced",
            "names": {"kind": kind.kind, "plural": kind.plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def sandbox(start_sandbox):
    options = ["--template-grace-seconds=2", "--translate-namespaces=!legacy"]
    started = start_sandbox(crun=True, gpus="h100=1,l40s=1", args={"controller": options})
    started.api.apply(definition(JOBSET))
    return started


def template(annotations, command=None, **spec):
    made = pod("", command, annotations=annotations, labels={"app": "work"}, **spec)
    del made["metadata"]["name"], made["spec"]["resourceClaims"]
    return {"metadata": made["metadata"], "spec": made["spec"]}


def deployment(annotations, replicas, command=None):
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": {"app": "work"}},
        "template": template(annotations, command),
    }
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": spec}


def job(name, annotations, labels=None, **pod_spec):
    spec = {
        "suspend": True,
        "template": template(annotations, ["gpu-alloc"], restartPolicy="Never", **pod_spec),
    }
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": labels or {}},
        "spec": spec,
    }


def dry_run(cluster, manifest):
    (plural,) = [each.plural for each in KINDS if (each.group, each.kind) == group_and_kind(manifest)] or [
        "pods"
    ]
    root = "apis" if "/" in manifest["apiVersion"] else "api"
    path = f"/{root}/{manifest['apiVersion']}/namespaces/{cluster.namespace}/{plural}?dryRun=All"
    return json.loads(cluster.api.request("POST", path, manifest))


def group_and_kind(manifest):
    return manifest["apiVersion"].rpartition("/")[0], manifest["kind"]


def planned_sizes(holder):
    return json.loads(holder["metadata"]["annotations"][RECORD])["claims"][0]["sizesMib"]


def template_names(cluster):
    return {each["metadata"]["name"] for each in cluster.items("ResourceClaimTemplate")}


def template_of(pod_template):
    (claim,) = pod_template["spec"]["resourceClaims"]
    return claim["resourceClaimTemplateName"]


@contextmanager
def h200_joins(cluster):
    """A node with no kubelet and one GPU of 140000Mi, on which pods are placed and never run."""
    spec = copy.deepcopy(cluster.api.items("ResourceSlice")[0]["spec"])
    spec |= {"nodeName": "h200", "pool": spec["pool"] | {"name": "h200/gpu-h200"}}
    (device,) = spec["devices"]
    device["name"], device["attributes"]["computeMode"] = "gpu-h200", {"string": "idle"}
    memory = device["capacity"]["memory"]
    memory["value"] = memory["requestPolicy"]["default"] = "140000Mi"
    status = {"allocatable": {"pods": "10"}, "conditions": [{"type": "Ready", "status": "True"}]}
    metadata = {"name": "h200", "labels": {"pool": "h200"}}
    cluster.api.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status})
    try:
        cluster.apply(
            {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": metadata, "spec": spec}
        )
        probe = pod("probe", annotations=QUARTER, nodeSelector={"pool": "h200"})
        cluster.wait_for(lambda: planned_sizes(dry_run(cluster, probe)) == [140000], "the new size")
        yield
    finally:
        for each in cluster.items("Pod", fields="spec.nodeName=h200"):
            cluster.api.delete("Pod", each["metadata"]["name"], cluster.namespace, grace=0)
        cluster.api.delete("ResourceSlice", "h200")
        cluster.api.delete("Node", "h200")


def running(cluster):
    return [name for name, phase in cluster.phases().items() if phase == "Running"]


def test_quarters_fill_unequal_gpus_exactly_and_new_pods_use_a_size_that_joins(cluster):
    cluster.apply(deployment(QUARTER, 9, ["gpu-alloc", "--hold"]))
    cluster.wait_for(lambda: len(running(cluster)) == 8, "eight pods to run")
    l40s = min(
        int(each["spec"]["devices"][0]["capacity"]["memory"]["value"][:-2])
        for each in cluster.api.items("ResourceSlice")
    )
    seen = Counter(
        size for name in running(cluster) for size in totals(cluster.wait_for_log(name, "total=")).values()
    )
    assert seen == {20000: 4, l40s // 4: 4}
    assert len(template_names(cluster)) == 1
    (waiting,) = cluster.phases().keys() - running(cluster)
    cluster.wait_for_event(waiting, "FailedScheduling")

    with h200_joins(cluster):
        cluster.apply(pod("newcomer", annotations=QUARTER))
        cluster.wait_for(
            lambda: cluster.get("Pod", "newcomer")["spec"].get("nodeName") == "h200", "its placement"
        )
        assert shares(cluster, "newcomer") == [("gpu-h200", "35000Mi")]
        assert "nodeName" not in cluster.get("Pod", waiting)["spec"]


def test_one_pod_spans_unequal_gpus_and_so_does_its_offline_translation(cluster):
    asks = {"gpu-fraction": "0.25", "gpu-fraction.limit": "0.5", "gpu-fraction-num-devices": "2"}
    offline = cluster.run(
        "gpufrac",
        "translate",
        "--placement=pack",
        "-",
        input=json.dumps(pod("offline", ["gpu-alloc"], annotations=asks, restartPolicy="Never")),
    )
    online, _, _ = cluster.apply(
        pod("online", ["gpu-alloc"], annotations=asks, restartPolicy="Never"), offline.stdout
    )
    assert template_names(cluster) == {template_of(online)}
    cluster.wait_for_phase("online", "offline", phase="Succeeded")
    halves = [size // 2 for size in planned_sizes(online)]
    assert halves[0] < halves[1] == 40000
    for name in ("online", "offline"):
        assert sorted(totals(cluster.logs(name)).values()) == halves


def test_gitops_sees_no_drift_and_a_jobs_pods_get_one_claim(cluster):
    tolerations = [{"key": "spot", "operator": "Exists"}]
    jobset = of_kind(JOBSET, JOBSET.paths[0], template(QUARTER))
    files = {
        mode: "\n".join(
            json.dumps(each | {"metadata": {"name": name}})
            for each in (job("", QUARTER, tolerations=tolerations), jobset, deployment(QUARTER, 0))
        )
        for name, mode in (("client", "--server-side=false"), ("server", "--server-side"))
    }

    def stored():
        kinds = ("jobs.batch", "jobsets", "deployments")
        listed = json.loads(cluster.kubectl("get", ",".join(kinds), "-ojson").stdout)["items"]
        return [(each["kind"], each["metadata"]["generation"], each["spec"]) for each in listed]

    for mode, text in files.items():
        cluster.wait_for(
            lambda mode=mode, text=text: (
                cluster.kubectl("apply", mode, "-f-", input=text, check=False).returncode == 0
            ),
            "apply",
        )
    before = stored()
    for kind, _, spec in before:
        (site,) = sites_of({"spec": spec})
        assert site.annotations["gpu-fraction"] == "0.25"
        assert len(site.template["spec"].get("resourceClaims", [])) == (kind != "Deployment")

    with h200_joins(cluster):
        for mode, text in files.items():
            assert cluster.kubectl("diff", mode, "-f-", input=text).stdout == ""
            cluster.kubectl("apply", mode, "-f-", input=text)
        assert stored() == before

        with pytest.raises(ApiError, match=r"Kueue admits only one: .*nodeSelector"):
            cluster.apply(job("queued", QUARTER, QUEUE))
        (queued,) = cluster.apply(job("queued", QUARTER, QUEUE, nodeSelector={"pool": "h200"}))
        claim = cluster.get("ResourceClaimTemplate", template_of(queued["spec"]["template"]))["spec"]["spec"]
        assert claim["devices"]["requests"][0]["exactly"]["capacity"] == {"requests": {"memory": "35000Mi"}}

    cluster.kubectl("patch", "jobs.batch/client", "--patch", '{"spec": {"suspend": false}}')
    (made,) = cluster.wait_for(lambda: cluster.items("Pod"), "the Job's pod")
    cluster.wait_for_phase(made["metadata"]["name"], phase="Succeeded")
    assert len(made["spec"]["resourceClaims"]) == 1
    assert made["metadata"]["annotations"].keys() == {RECORD}
    (size,) = totals(cluster.logs(made["metadata"]["name"])).values()
    assert size * 4 in planned_sizes(made)


def test_templates_last_as_long_as_something_refers_to_them(cluster):
    suspended, jobset = cluster.apply(
        job("suspended", {"gpu-memory": "5000"}),
        of_kind(JOBSET, JOBSET.paths[0], template({"gpu-memory": "6000"})),
    )
    held = {template_of(site.template) for each in (suspended, jobset) for site in sites_of(each)}
    uids = {name: cluster.get("ResourceClaimTemplate", name)["metadata"]["uid"] for name in held}

    for size in range(1000, 1006):
        manifest = deployment({"gpu-memory": str(size), "gpu-memory.limit": "2Gi"}, 2)
        manifest["spec"]["strategy"] = {"rollingUpdate": {"maxSurge": 2}}
        cluster.apply(manifest)
        cluster.kubectl("rollout", "status", "deployment/web")
    cluster.wait_for(
        lambda: len(cluster.items("Pod")) == len(cluster.items("ResourceClaim")) == 2, "two of each"
    )
    pods = cluster.items("Pod")
    owners = {each["metadata"]["ownerReferences"][0]["uid"] for each in cluster.items("ResourceClaim")}
    assert owners == {each["metadata"]["uid"] for each in pods}
    cluster.wait_for(lambda: template_names(cluster) == held | {template_of(pods[0])}, "old templates to go")
    assert uids == {name: cluster.get("ResourceClaimTemplate", name)["metadata"]["uid"] for name in held}

    cluster.api.delete("ResourceClaimTemplate", namespace=cluster.namespace)
    cluster.wait_for(lambda: template_names(cluster) == held, "the waiting workloads' templates to return")
    cluster.api.patch("Deployment", "web", {"spec": {"replicas": 3}}, cluster.namespace)
    cluster.wait_for(lambda: len(running(cluster)) == 3, "a pod whose template was gone")

    cluster.api.delete("JobSet", namespace=cluster.namespace)
    cluster.clear()
    cluster.wait_for(lambda: not template_names(cluster), "every template to go")


def test_without_the_controller_only_its_own_business_stops(cluster):
    def label(value):
        cluster.api.patch("Namespace", cluster.namespace, {"metadata": {"labels": {"legacy": value}}})
        probe = pod("probe", annotations=QUARTER)
        cluster.wait_for(
            lambda: (RECORD in dry_run(cluster, probe)["metadata"]["annotations"]) != bool(value), "it"
        )

    label("yes")
    old_pod, old_job = cluster.apply(pod("old", annotations=QUARTER), job("old", QUARTER))
    assert old_pod["metadata"]["annotations"] == QUARTER
    label(None)
    changed = cluster.api.patch(
        "Job", "old", {"spec": {"template": {"spec": {"nodeSelector": {"a": "b"}}}}}, cluster.namespace
    )
    assert changed["spec"]["template"]["metadata"] == old_job["spec"]["template"]["metadata"]
    jobset = of_kind(JOBSET, JOBSET.paths[0], template(QUARTER))
    _, _, jobset = cluster.apply(deployment(QUARTER, 0), job("new", QUARTER), jobset)
    cluster.apply(pod("before", annotations=QUARTER))
    cluster.wait_for_phase("before")

    cluster.stop("controller")
    slip = {"nvidia.com/gpu.memory": "1"}
    cluster.apply(pod("plain"), pod("slip", annotations=slip), job("plain", {}), job("new", QUARTER))
    for kind, name in (("Pod", "old"), ("Pod", "before"), ("Deployment", "web"), ("Job", "new")):
        cluster.api.patch(kind, name, {"metadata": {"labels": {"edited": "yes"}}}, cluster.namespace)
    cluster.api.patch("Deployment", "web", {"spec": {"replicas": 1}}, cluster.namespace)
    jobset["spec"]["replicatedJobs"][0]["replicas"] = 2
    cluster.api.patch("JobSet", "train", {"spec": jobset["spec"]}, cluster.namespace)
    for refused in (
        pod("new", annotations=QUARTER),
        job("another", QUARTER),
        deployment({"gpu-memory": "1"}, 0),
    ):
        with pytest.raises(ApiError, match="failed calling webhook"):
            cluster.apply(refused)
    cluster.wait_for_phase("plain", "slip", "old", "before")
    assert cluster.phases().keys() == {"plain", "slip", "old", "before"}

    cluster.start("controller")
    cluster.wait_for(lambda: len(running(cluster)) == 5, "the Deployment's pod")
    assert cluster.get("Pod", "old")["metadata"]["annotations"] == QUARTER


def test_the_api_server_sends_us_every_kind_and_nothing_malformed_that_is_not_ours(cluster):
    cluster.apply(*map(definition, CUSTOM_KINDS))
    for kind in CUSTOM_KINDS:
        junk = [
            of_kind(kind, kind.paths[-1], each)
            for each in ({"metadata": {"annotations": None}}, {"metadata": 1})
        ]
        cluster.wait_for(
            lambda junk=junk: all(dry_run(cluster, each) for each in junk), f"{kind.kind} to be served"
        )
    for kind in KINDS:
        for path in kind.paths:
            with pytest.raises(ApiError, match="annotation gpu-fraction: '2'"):
                dry_run(cluster, of_kind(kind, path, template({"gpu-fraction": "2"})))
            if kind in CUSTOM_KINDS:
                (site,) = sites_of(dry_run(cluster, of_kind(kind, path, template(QUARTER))))
                assert ("resourceClaims" in site.template["spec"]) == (kind.claims is Claims.ALWAYS)
