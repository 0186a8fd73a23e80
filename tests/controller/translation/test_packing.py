"""The preferences that pack or spread pods. tests/cluster/test_packing.py shows what the scheduler does."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controller.serving.review import Review
from controller.translation.claims.fleet import Fleet
from controller.translation.live.placement import Placer
from controller.translation.live.template_gc import _template_called
from controller.translation.model import TranslationError
from controller.translation.packing import LABEL, Packing, Placement, place_at_admission
from controller.translation.workloads import sites_of
from dra_driver.cel import selects
from tests.controller.translation.samples import (
    QUEUE,
    UNIFORM,
    admit,
    job,
    long,
    node,
    pod,
    pod_from,
    pod_template,
    workload,
)
from tests.controller.translation.test_command import H100, items, run

SIZE = {"gpu-memory": "4096"}
PACK, SPREAD = Packing(Placement.PACK), Packing(Placement.SPREAD)
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
MODE = 'device.attributes["fractions.dra.internal"].computeMode'
IN_USE, IDLE = f'{MODE} != "idle"', f'{MODE} == "idle"'


def placed(manifest, packing=PACK, fleet=UNIFORM, old=None):
    return place_at_admission(admit(manifest, fleet, old), packing, old)


def requests(translation):
    return [each for template in translation.templates for each in template.claim_spec["devices"]["requests"]]


def options(request):
    return [{**each, "name": ""} for each in request.get("firstAvailable") or [request["exactly"]]]


def narrowed(option, expression):
    return option | {"selectors": [*option.get("selectors", []), {"cel": {"expression": expression}}]}


def terms(translation, kind="podAffinity"):
    return translation.manifest["spec"].get("affinity", {}).get(kind, {}).get(PREFERRED, [])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    sizes=st.integers(1, 9),
    amount=st.sampled_from([SIZE, {"gpu-fraction": "0.25", "gpu-fraction.limit": "0.5"}]),
    devices=st.integers(1, 6),
    packing=st.sampled_from([PACK, SPREAD]),
)
def test_a_placed_pod_has_the_same_choices_in_order_and_is_placed_only_once(sizes, amount, devices, packing):
    fleet = Fleet([node(f"n{each}", *[10000 * (each + 1)] * 8) for each in range(sizes)])
    manifest = pod(amount | {"gpu-fraction-num-devices": str(devices)})
    plain, ordered = admit(manifest, fleet), placed(manifest, packing, fleet)

    states = [IN_USE, IDLE] if packing is PACK else [IDLE, IN_USE]
    for before, after in zip(requests(plain), requests(ordered), strict=True):
        if devices > 4 or len(options(before)) > 4:
            assert after == before
        else:
            assert options(after) == [narrowed(each, state) for state in states for each in options(before)]
            assert len({each["name"] for each in after["firstAvailable"]}) == len(options(after)) <= 8
    (was,), (template,) = plain.templates, ordered.templates
    assert template.claim_spec["devices"] | {"requests": []} == was.claim_spec["devices"] | {"requests": []}
    assert ordered.manifest["spec"]["resourceClaims"][0]["resourceClaimTemplateName"] == template.name
    kind = "podAffinity" if packing is PACK else "podAntiAffinity"
    assert ordered.manifest["spec"]["affinity"] == {kind: {PREFERRED: terms(ordered, kind)}}

    assert placed(ordered.manifest, packing, fleet) == ordered
    assert _template_called(template.name, sites_of(ordered.manifest)[0]) == template
    undone = placed(ordered.manifest, Packing(Placement.NONE), fleet)
    assert (undone.manifest["spec"], undone.templates) == (plain.manifest["spec"], plain.templates)


def test_a_pod_prefers_nodes_with_fractions_and_those_of_its_own_class_most():
    translation = placed(pod(SIZE | {long("app", "compute.mode"): "sm-sharing"}))
    assert translation.manifest["metadata"]["labels"] == {LABEL: "fraction-sm-sharing"}
    assert [each["podAffinityTerm"] for each in terms(translation)] == [
        {
            "labelSelector": {"matchExpressions": [{"key": LABEL, **wanted}]},
            "topologyKey": "kubernetes.io/hostname",
            "namespaceSelector": {},
        }
        for wanted in ({"operator": "Exists"}, {"operator": "In", "values": ["fraction-sm-sharing"]})
    ]


def with_metadata(manifest, field, values):
    manifest["metadata"][field] = manifest["metadata"].get(field, {}) | values
    return manifest


@pytest.mark.parametrize(
    "manifest",
    [
        with_metadata(pod(SIZE), "labels", QUEUE),
        with_metadata(pod(SIZE), "labels", {"kueue.x-k8s.io/managed": "true"}),
        with_metadata(pod(SIZE), "annotations", {"scheduling.volcano.sh/queue-name": "team"}),
        pod_from(admit(job(pod_template(SIZE), labels=QUEUE)).manifest["spec"]["template"]),
        pod(SIZE, schedulerName="volcano"),
        pod(SIZE, schedulerName="kai-scheduler"),
    ],
)
def test_claims_that_a_quota_may_read_stay_plain_and_the_node_is_still_preferred(manifest):
    translation = placed(manifest)
    assert translation.templates == admit(manifest).templates
    assert ["exactly" in each for each in requests(translation)] == [True]
    assert terms(translation)


def test_the_limit_on_gpus_is_for_the_whole_pod():
    annotations = {long(each, "memory.request"): "1Gi" for each in "abc"} | {"gpu-fraction-num-devices": "2"}
    assert all("exactly" in each for each in requests(placed(pod(annotations, "abc"))))


def test_a_workload_is_left_plain_and_its_pods_are_placed():
    manifest = job(pod_template(SIZE))
    assert placed(manifest) == admit(manifest)
    child = placed(pod_from(placed(manifest).manifest["spec"]["template"]))
    assert child.templates == placed(pod(SIZE)).templates != admit(manifest).templates


@pytest.mark.parametrize("now", list(Placement))
@pytest.mark.parametrize("then", list(Placement))
def test_applying_a_pod_again_changes_nothing_whatever_the_setting_is_now(then, now):
    stored = placed(pod(SIZE), Packing(then)).manifest
    applied = with_metadata(json.loads(json.dumps(stored)), "annotations", SIZE)
    assert placed(applied, Packing(now), old=stored).manifest == stored
    applied["spec"].pop("affinity", None)
    assert placed(applied, Packing(now), old=stored).manifest == stored


def test_a_pods_own_preferences_among_pods_win_and_its_other_affinities_stay():
    term = {"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": "web"}}}
    for spec in (
        {"affinity": {"podAntiAffinity": {PREFERRED: [{"weight": 100, "podAffinityTerm": term}]}}},
        {"topologySpreadConstraints": [{**term, "whenUnsatisfiable": "ScheduleAnyway"}]},
    ):
        translation = placed(pod(SIZE, **spec))
        assert translation.manifest["spec"].get("affinity") == spec.get("affinity")
        # Other pods' affinity for the label would draw it to them.
        assert "labels" not in translation.manifest["metadata"]
        assert "firstAvailable" in requests(translation)[0]

    required = {"requiredDuringSchedulingIgnoredDuringExecution": [term]}
    translation = placed(pod(SIZE, affinity={"podAffinity": required, "nodeAffinity": {PREFERRED: []}}))
    assert len(terms(translation)) == 2
    assert translation.manifest["spec"]["affinity"] == {
        "podAffinity": required | {PREFERRED: terms(translation)},
        "nodeAffinity": {PREFERRED: []},
    }


def test_a_cluster_that_refuses_subrequests_gets_plain_claims():
    def ensure(template):
        if "firstAvailable" in template.claim_spec["devices"]["requests"][0]:
            raise TranslationError("cannot make it")
        made.append(template)

    made, manifest = [], pod(SIZE)
    translation = Placer(None, PACK).place(admit(manifest), Review(uid="1", object=manifest), ensure)
    assert translation == placed(manifest, Packing(Placement.PACK, plain_claims=True))
    assert tuple(made) == translation.templates == admit(manifest).templates
    assert terms(translation)


def test_translate_prints_plain_claims_unless_it_is_told_to_pack():
    text = json.dumps(job(pod_template(SIZE)))
    template, plain = items(text, *H100)
    assert "exactly" in template["spec"]["spec"]["devices"]["requests"][0]
    assert "affinity" not in plain["spec"]["template"]["spec"]

    template, packed = items(text, *H100, "--placement", "Pack")
    like = placed(pod(SIZE))
    assert template["spec"]["spec"] == like.templates[0].claim_spec
    for field in ("affinity", "resourceClaims"):
        assert packed["spec"]["template"]["spec"][field] == like.manifest["spec"][field]

    queued = json.dumps(job(pod_template(SIZE), labels=QUEUE))
    assert items(queued, *H100, "--placement=pack")[0] == items(queued, *H100)[0]


@pytest.mark.parametrize(
    ("manifest", "says"),
    [
        (pod(SIZE, affinity={"podAffinity": [{}]}), "spec.affinity.podAffinity must be a mapping"),
        (pod(SIZE, affinity={"podAffinity": {PREFERRED: {"weight": 9}}}), f"{PREFERRED} must be a list"),
        (pod(SIZE, topologySpreadConstraints=1), "spec.topologySpreadConstraints must be a list"),
        (job(pod_template(SIZE) | {"metadata": {"annotations": SIZE, "labels": ["a"]}}), "labels must be a"),
    ],
)
def test_translate_refuses_a_malformed_field_that_it_would_pack_into(manifest, says):
    result = run(json.dumps(manifest), *H100, "--placement=pack")
    assert (result.exit_code, result.stdout) == (1, "")
    assert says in result.stderr


@pytest.mark.parametrize("claims", [1, "text", [{"resourceClaimTemplateName": ["a"]}]])
def test_translate_packs_beside_a_malformed_pod_template_that_asks_for_nothing(claims):
    manifest = workload("Pair", pod_template(SIZE), "example.com/v1")
    manifest["spec"]["otherTemplate"] = other = pod_template({}, resourceClaims=claims)
    _, packed = items(json.dumps(manifest), *H100, "--placement=pack")
    assert packed["spec"]["otherTemplate"] == other
    assert LABEL in packed["spec"]["template"]["metadata"]["labels"]


def test_the_order_that_newer_schedulers_score_is_by_state_and_then_smallest_first():
    fleet = Fleet([node("large", 80000), node("small", 44000)])

    def order(packing):
        (request,) = requests(placed(pod({"gpu-fraction": "0.5"}), packing, fleet))
        return [each["name"].removeprefix("size-") for each in request["firstAvailable"]]

    assert order(Packing(Placement.NONE)) == ["44000mi", "80000mi"]
    assert order(PACK) == ["44000mi-in-use", "80000mi-in-use", "44000mi-idle", "80000mi-idle"]


@pytest.mark.parametrize(
    ("placement", "sizes", "expected"),
    [
        (Placement.PACK, 2, ["in-use", "idle", "spare", "borrowed"]),
        (Placement.SPREAD, 2, ["idle", "in-use", "spare", "borrowed"]),
        (Placement.AUTO, 4, ["unborrowed", "borrowed"]),
    ],
)
def test_beside_borrowers_each_gpu_meets_one_subrequest_and_the_harmful_come_last(placement, sizes, expected):
    fleet = Fleet([node(f"n{each}", 10000 * (each + 1)) for each in range(sizes)])
    translation = placed(pod({"gpu-fraction": "0.5"}), Packing(placement, around_borrowers=True), fleet)
    (request,), (template,) = requests(translation), translation.templates
    smallest = {
        each["name"].removeprefix("size-10000mi-"): each for each in request["firstAvailable"][::sizes]
    }
    assert list(smallest) == expected

    def met(mode, spare=None):
        attributes = {"computeMode": {"string": mode}} | ({"spareMemoryMiB": {"int": spare}} if spare else {})
        device = {"attributes": attributes, "capacity": {}}
        return [
            name
            for name, each in smallest.items()
            if selects(each["selectors"][-1]["cel"]["expression"], device)
        ]

    found = [*met("sm-sharing"), *met("idle"), *met("sm-sharing", 5000), *met("sm-sharing", 4999)]
    assert found == (
        ["in-use", "idle", "spare", "borrowed"] if sizes == 2 else ["unborrowed"] * 2 + ["borrowed"] * 2
    )
    assert _template_called(template.name, sites_of(translation.manifest)[0]) == template
