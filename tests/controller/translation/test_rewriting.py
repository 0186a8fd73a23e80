"""What translation does to pods and workloads, the first time and every time after."""

import copy
import json

import pytest
import yaml

from controller.translation.claims.fleet import Fleet
from controller.translation.live.label_selectors import parse_selector
from controller.translation.model import TranslationError
from controller.translation.rewriting import parse_taints
from controller.translation.translator import Settings, translate
from controller.translation.workloads import KINDS, Claims, sites_of
from dra_driver import assets
from dra_driver.errors import GpufracError
from tests.controller.translation.samples import (
    L40S,
    MIXED,
    QUEUE,
    RECORD,
    admit,
    granted,
    job,
    long,
    of_kind,
    pod,
    pod_from,
    pod_template,
    workload,
)

QUARTER = {"gpu-fraction": "0.25"}
TOLERATION = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
RAY = next(kind for kind in KINDS if kind.kind == "RayCluster")


def claims_by_container(manifest):
    containers = [*manifest["spec"].get("initContainers", []), *manifest["spec"]["containers"]]
    return {each["name"]: [claim["name"] for claim in each["resources"]["claims"]] for each in containers}


def test_a_pod_keeps_its_own_claims_and_loses_kais_keys_to_the_record():
    own = {"name": "fraction-app", "resourceClaimName": "nic"}
    manifest = pod({**QUARTER, "mps": "true", "note": "kept"}, resourceClaims=[own])
    manifest["spec"]["containers"][0]["resources"] = {"claims": [{"name": "fraction-app"}]}
    translated = admit(manifest)
    spec, annotations = translated.manifest["spec"], translated.manifest["metadata"]["annotations"]
    name = translated.templates[0].name
    assert spec["resourceClaims"] == [own, {"name": "fraction-app-2", "resourceClaimTemplateName": name}]
    assert claims_by_container(translated.manifest) == {"app": ["fraction-app", "fraction-app-2"]}
    assert annotations.keys() == {"note", RECORD}
    assert json.loads(annotations[RECORD])["annotations"] == {**QUARTER, "mps": "true"}
    assert admit(translated.manifest) == translated


def test_a_record_from_the_first_release_is_still_read_and_any_other_is_refused():
    first = (
        '{"version":1,"firstContainer":"app","claims":[{"name":"fraction-app","template":'
        '"fraction-cb568f3fd872324ea32f","containers":["app"],"sizesMib":[80000]}],'
        '"annotations":{"gpu-fraction":"0.25"}}'
    )
    assert admit(pod(QUARTER)).manifest["metadata"]["annotations"] == {RECORD: first}
    assert granted(admit(pod({RECORD: first}), Fleet()))["app"]["requestMiB"] == 20000
    for text in (
        "",
        "[" * 100_000,
        first.replace('"version":1', '"version":2'),
        first.replace("80000", "-1"),
    ):
        with pytest.raises(TranslationError, match="remove it"):
            admit(pod({RECORD: text}))


def test_only_containers_that_never_run_together_share_a_claim():
    init = ["sidecar-1", "setup", "bigger", "sidecar-2"]
    sizes = {long(name, "memory.request"): "1Gi" for name in [*init, "a", "b"]}
    translated = admit(pod(sizes | {long("bigger", "memory.request"): "2Gi"}, "ab", init))
    assert claims_by_container(translated.manifest) == {
        **{name: [f"fraction-{name}"] for name in [*init, "a", "b"]},
        "setup": ["fraction-a"],
    }
    assert len(translated.templates) == 2

    sizes = {long(name, "memory.request"): "1Gi" for name in ["early", "sidecar", "late"]}
    spec = admit(pod(sizes, init=["early", "sidecar", "late"])).manifest["spec"]
    early, sidecar, late = (each["resources"]["claims"] for each in spec["initContainers"])
    assert sidecar != late
    assert early in (sidecar, late)


def test_reinvocation_follows_what_other_webhooks_added_but_not_to_another_container():
    manifest = admit(pod(QUARTER), MIXED).manifest
    manifest["spec"]["containers"].insert(0, {"name": "mesh-proxy"})
    manifest["spec"]["nodeSelector"] = {"pool": "l40s"}
    again = admit(manifest, MIXED)
    assert granted(again) == {"app": None}
    assert granted(again, 44000)["app"]["requestMiB"] == 11000
    assert len(again.manifest["spec"]["resourceClaims"]) == 1


def test_tolerations():
    def added(texts, *own):
        translated = translate(pod(QUARTER, tolerations=list(own)), MIXED, Settings(parse_taints(texts)))
        return translated.manifest["spec"]["tolerations"][len(own) :]

    assert added(["nvidia.com/gpu"], {"key": "nvidia.com/gpu", "value": "x"}) == [TOLERATION]
    assert added(["nvidia.com/gpu"], {"operator": "Exists"}) == []
    assert added([""]) == []
    assert added(["gpu:NoExecute"]) == [{"key": "gpu", "operator": "Exists", "effect": "NoExecute"}]
    with pytest.raises(GpufracError, match="is not a taint"):
        parse_taints(["a=b"])


@pytest.mark.parametrize("queued", [False, True])
def test_every_kind_is_checked_and_those_that_kueue_reads_get_claims(queued):
    for kind, path in ((each, at) for each in KINDS for at in each.paths):
        with pytest.raises(TranslationError, match=r"^spec\..*: annotation gpu-fraction: '2'"):
            admit(of_kind(kind, path, pod_template({"gpu-fraction": "2"})))
        manifest = of_kind(kind, path, pod_template(QUARTER))
        manifest["metadata"]["labels"] = QUEUE if queued else {}
        translated = admit(manifest)
        if kind.claims is Claims.ALWAYS or (queued and kind.claims is Claims.WHEN_QUEUED):
            (site,) = sites_of(translated.manifest)
            assert site.annotations.keys() == {"gpu-fraction", RECORD}
            assert site.template["spec"].keys() == {"containers", "resourceClaims"}
            assert len(translated.templates) == 1
        else:
            assert (translated.manifest, translated.templates) == (manifest, ())


def test_the_controller_may_list_every_kind_that_gets_claims():
    role, _ = yaml.safe_load_all((assets.folder("manifests") / "translation-rbac.yaml").read_text())
    allowed = {(rule["apiGroups"][0], name) for rule in role["rules"] for name in rule["resources"]}
    assert {(kind.group, kind.plural) for kind in KINDS if kind.claims is not Claims.NEVER} <= allowed


def test_a_workload_may_come_before_any_gpu_unless_kueue_must_charge_for_it():
    for manifest in (workload("Deployment", pod_template(QUARTER)), job(pod_template(QUARTER))):
        translated = admit(manifest, Fleet())
        assert translated.manifest == manifest
        assert "its pods will be refused for now" in translated.warnings[0]
    with pytest.raises(TranslationError, match="no GPU is known"):
        admit(job(pod_template(QUARTER), labels=QUEUE), Fleet())


def test_a_job_keeps_its_claims_however_it_is_applied_again_and_whatever_has_joined():
    written = job(pod_template(QUARTER))
    stored = admit(written).manifest
    no_record, no_container_claim = copy.deepcopy(stored), copy.deepcopy(stored)
    del no_record["spec"]["template"]["metadata"]["annotations"][RECORD]
    del no_container_claim["spec"]["template"]["spec"]["containers"][0]["resources"]
    for again in (written, stored, no_record, no_container_claim):
        assert admit(again, MIXED, old=stored).manifest == stored

    resumed = copy.deepcopy(stored)
    resumed["spec"]["template"]["spec"]["nodeSelector"] = {"pool": "l40s"}
    assert admit(resumed, MIXED, old=stored).manifest == resumed
    with pytest.raises(TranslationError, match="create it again"):
        admit(job(pod_template({"gpu-fraction": "0.5"})), old=stored)


def test_a_pod_that_is_applied_again_loses_kais_keys_again():
    written = pod(QUARTER, tolerations=[{"key": "spot", "operator": "Exists"}])
    stored = admit(written).manifest
    assert admit(written, MIXED, old=stored).manifest == stored
    with pytest.raises(TranslationError, match="create it again"):
        admit(pod({"gpu-fraction": "0.5"}), old=stored)


def test_a_job_from_before_the_install_is_left_alone_and_its_pods_are_translated():
    written = job(pod_template(QUARTER))
    assert admit(written, old=written).manifest == written
    assert granted(admit(pod_from(written["spec"]["template"])))["app"]["requestMiB"] == 20000


@pytest.mark.parametrize(("labels", "on_l40s"), [({}, 11000), (QUEUE, None)])
def test_a_jobs_pods_get_one_claim_and_use_new_sizes_unless_kueue_charged_for_one(labels, on_l40s):
    template = admit(job(pod_template(QUARTER), labels=labels)).manifest["spec"]["template"]
    made = admit(pod_from(template), MIXED)
    assert len(made.manifest["spec"]["resourceClaims"]) == 1
    assert made.manifest["metadata"]["annotations"].keys() == {RECORD}
    assert made.manifest["spec"]["tolerations"] == [TOLERATION]
    assert granted(made)["app"]["requestMiB"] == 20000
    assert (granted(made, 44000)["app"] or {}).get("requestMiB") == on_l40s


def test_a_mutable_workload_follows_its_annotations_and_selectors():
    def ray(annotations, **spec):
        return of_kind(RAY, RAY.paths[1], pod_template(annotations, **spec))

    stored = admit(ray(QUARTER)).manifest
    assert admit(ray(QUARTER), Fleet([L40S]), old=stored).manifest == stored
    for changed in (ray({"gpu-memory": "100"}), ray(QUARTER, nodeSelector={"pool": "l40s"})):
        assert admit(changed, MIXED, old=stored) == admit(changed, MIXED)

    reordered = ray(QUARTER)
    reordered["spec"]["workerGroupSpecs"].insert(0, {"groupName": "cpu", "template": pod_template({})})
    assert admit(reordered, MIXED, old=stored).manifest["spec"]["workerGroupSpecs"][1:] == [
        *stored["spec"]["workerGroupSpecs"]
    ]

    dropped = copy.deepcopy(stored)
    del sites_of(dropped)[0].annotations["gpu-fraction"]
    (site,) = sites_of(admit(dropped, old=stored).manifest)
    assert not site.annotations
    assert "claims" not in json.dumps(site.template).lower()


def test_namespace_selectors_are_read_as_kubectl_reads_them():
    assert parse_selector(" ") == {}
    assert parse_selector("example.com/a=1, b != 2,c in (x, y),d notin (z),e,!f,g==")["matchExpressions"] == [
        {"key": "example.com/a", "operator": "In", "values": ["1"]},
        {"key": "b", "operator": "NotIn", "values": ["2"]},
        {"key": "c", "operator": "In", "values": ["x", "y"]},
        {"key": "d", "operator": "NotIn", "values": ["z"]},
        {"key": "e", "operator": "Exists"},
        {"key": "f", "operator": "DoesNotExist"},
        {"key": "g", "operator": "In", "values": [""]},
    ]
    for text in ("a b", "a in x", "a=1,", "a in (x"):
        with pytest.raises(GpufracError, match="is not a label selector"):
            parse_selector(text)
