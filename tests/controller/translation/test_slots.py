"""Fractions on GPUs that are split into slots."""

import json
import re
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controller.cluster.claim_specs import STANDARD_CLASSES
from controller.translation.claims.fleet import Fleet, GpuNode
from controller.translation.model import TranslationError
from controller.translation.translator import recorded_templates
from controller.translation.workloads import sites_of
from controller.validation.gate_off import would_lose
from controller.validation.rules import ClusterFacts, validate
from dra_driver.devices import GpuKind
from dra_driver.names import Mode
from dra_driver.sizes import MIB, parse_quantity
from tests.controller.translation import test_resources as resources
from tests.controller.translation.samples import (
    H100,
    QUEUE,
    admit,
    job,
    long,
    node,
    pod,
    pod_from,
    pod_template,
)
from tests.controller.translation.test_command import items

NO_SLOT = {"cel": {"expression": '!has(device.attributes["fractions.dra.internal"].slots)'}}
ONE_GPU = [{"matchAttribute": "fractions.dra.internal/uuid"}]


def split(*gpus, fallback=True):
    """A node with a GPU for each (MiB, slots)."""
    offers = frozenset({Mode.TIME_SLICING, Mode.SM_SHARING})
    kinds = (GpuKind(size // n * n * MIB, offers=offers, slots=n, fallback=fallback) for size, n in gpus)
    return GpuNode("slots", {}, dict.fromkeys(kinds, 1))


def gate_off(*gpus):
    return Fleet([split(*gpus)], consumable_capacity=False)


def devices(translated):
    (template,) = translated.templates
    return template.claim_spec["devices"]


def choices(claim):
    (request,) = claim["requests"]
    return request.get("firstAvailable") or [request["exactly"]]


def slots_taken(claim, size, slots):
    """The count of each choice that selects such a GPU."""

    def holds(term):
        if "has(" in term:
            return not term.startswith("!")
        if compared := re.search(r'quantity\("(\w+)"\)\) (\S+) 0', term):
            return (size // slots * MIB >= parse_quantity(compared[1])) == (compared[2] == ">=")
        sign, bound = term.split()[1:]
        return (slots > int(bound)) == (sign == ">")

    return [
        each["count"]
        for each in choices(claim)
        if all(map(holds, each["selectors"][0]["cel"]["expression"].split(" && ")))
    ]


gpus = st.lists(
    st.tuples(st.integers(40, 2000).map(lambda n: n * 100), st.integers(1, 8)), min_size=1, max_size=6
)
asks = st.one_of(
    st.tuples(st.just("gpu-memory"), st.integers(1, 3900)),
    st.tuples(st.just("gpu-fraction"), st.decimals("0.001", "0.999", places=3)),
)


@given(asks, gpus, gpus)
def test_a_fraction_takes_the_fewest_slots_that_cover_it_on_any_gpu_known_or_not(ask, known, unknown):
    key, amount = ask
    fleet = gate_off(*known)
    translated = admit(pod({key: str(amount)}), fleet)
    claim = devices(translated)
    for size, slots in known + unknown:
        taken = slots_taken(claim, size, slots)
        assert len(taken) == 1 or (not taken and (size, slots) not in known)
        slot = size // slots if key == "gpu-memory" else Fraction(1, slots)
        assert all((count - 1) * slot < Fraction(amount) <= count * slot for count in taken)
        assert taken in ([], [1]) or claim["constraints"] == ONE_GPU
    assert would_lose({"devices": claim}, STANDARD_CLASSES) is None
    assert validate({"devices": claim}, ClusterFacts(gpus=[*fleet.nodes[0].gpus, *H100.gpus])).errors == ()
    assert recorded_templates(sites_of(translated.manifest)[0]) == translated.templates
    assert translated.warnings == ()


def test_the_gpu_that_loses_least_comes_first_and_a_portion_needs_no_choice():
    fleet = gate_off((80000, 8), (44400, 8))
    assert [each["count"] for each in choices(devices(admit(pod({"gpu-memory": "11000"}), fleet)))] == [2]
    assert [each["count"] for each in choices(devices(admit(pod({"gpu-memory": "6000"}), fleet)))] == [1, 2]
    assert [each["count"] for each in choices(devices(admit(pod({"gpu-memory": "21000"}), fleet)))] == [4, 3]
    queued = job(pod_template({"gpu-fraction": "0.3"}), labels=QUEUE)
    assert devices(admit(queued, fleet))["requests"][0]["exactly"]["count"] == 3


@pytest.mark.parametrize(
    ("manifest", "fleet", "reason"),
    [
        (pod({"gpu-memory": "1", "gpu-fraction-num-devices": "2"}), gate_off((80000, 8)), "distinct GPUs"),
        (pod({"gpu-memory": "80001"}), gate_off((80000, 8)), "80000Mi at most"),
        (pod({"gpu-fraction": "0.6"}), gate_off((80000, 16)), "needs 10 .* --fallback-slots"),
        (pod({"gpu-memory": "1"}), Fleet(consumable_capacity=False), "--gpu-memory"),
        (job(pod_template({"gpu-memory": "6000"}), labels=QUEUE), gate_off((80000, 8), (44400, 8)), "Kueue"),
    ],
)
def test_what_slots_cannot_express_is_refused(manifest, fleet, reason):
    with pytest.raises(TranslationError, match=f"no consumable capacity.*{reason}"):
        admit(manifest, fleet)


def test_while_gpus_change_over_a_share_comes_first_and_only_it_may_burst():
    annotations = {
        "gpu-fraction": "0.3",
        "gpu-fraction.limit": "0.5",
        long("app", "compute.mode"): "sm-sharing",
    }
    for nodes in ([split((80000, 8))], [H100, split((80000, 8))]):
        translated = admit(pod(annotations), Fleet(nodes))
        claim = devices(translated)
        assert [each["name"] for each in choices(claim)] == ["size-80000mi", "slots-3"]
        assert slots_taken(claim, 80000, 8) == [3]
        assert [(each["requests"], list(each["opaque"]["parameters"])[2:]) for each in claim["config"]] == [
            (["gpu/size-80000mi"], ["portionLimit", "computePercent"]),
            (["gpu/slots-3"], ["computePercent"]),
        ]
        assert "cannot burst" in translated.warnings[0]
        assert recorded_templates(sites_of(translated.manifest)[0]) == translated.templates
        queued = admit(job(pod_template(annotations), labels=QUEUE), Fleet(nodes))
        assert queued.templates == admit(pod(annotations), Fleet([H100], expects_slots=True)).templates


def test_a_job_from_before_the_gate_has_pods_that_get_shares():
    stored = admit(job(pod_template({"gpu-memory": "15000"})), gate_off((80000, 8))).manifest
    assert (
        admit(pod_from(stored["spec"]["template"])).templates == admit(pod({"gpu-memory": "15000"})).templates
    )


def test_a_policys_slots_serve_where_there_is_nothing_else():
    fleet = Fleet([split((80000, 4), fallback=False)])
    assert slots_taken(devices(admit(pod({"gpu-fraction": "0.5"}), fleet)), 80000, 4) == [2]


@pytest.mark.parametrize(
    "fleet", [Fleet([H100, split((80000, 2), fallback=False)]), Fleet([H100], expects_slots=True)]
)
@pytest.mark.parametrize(
    "asked",
    [{"gpu-memory": "2Gi"}, {"gpu-fraction": "0.1"}, {"gpu-memory": "2Gi", "gpu-fraction-num-devices": "2"}],
)
def test_a_share_keeps_off_a_policys_slots_and_stays_a_plain_request(asked, fleet):
    for manifest in (pod(asked), job(pod_template(asked), labels=QUEUE)):
        translated = admit(manifest, fleet)
        assert all(NO_SLOT in each["exactly"]["selectors"] for each in devices(translated)["requests"])
        assert recorded_templates(sites_of(translated.manifest)[0]) == translated.templates
        assert translated.warnings == ()


def test_a_size_has_no_selector_where_it_can_reach_no_slot():
    kept = node("light", 80000, slots=2, resource_name="nvidia.com/gpu-light")
    for fleet in (Fleet(), Fleet([H100]), Fleet([H100, kept])):
        assert "selectors" not in choices(devices(admit(pod({"gpu-memory": "2Gi"}), fleet)))[0]


def test_a_share_that_only_a_slot_could_hold_is_warned_of():
    fleet = Fleet([node("l40s", 44000), split((80000, 1), fallback=False)])
    assert "will wait" in admit(pod({"gpu-memory": "60Gi"}), fleet).warnings[0]


@pytest.mark.parametrize(
    ("rule", "selectors"),
    [("{replicas: 2}", [NO_SLOT]), ("{replicas: 2, modes: [sm-sharing], resourceName: a.io/b}", None)],
)
def test_the_command_avoids_the_slots_of_the_policy_that_it_is_given(rule, selectors, tmp_path):
    path = tmp_path / "policy.yaml"
    path.write_text(f"{{apiVersion: fractions.dra.internal/v1alpha1, kind: SharingPolicy, rules: [{rule}]}}")
    template, _ = items(json.dumps(pod({"gpu-memory": "2Gi"})), "--policy", str(path))
    assert choices(template["spec"]["spec"]["devices"])[0].get("selectors") == selectors


def test_a_whole_gpu_is_all_of_its_slots():
    translated = resources.admit(resources.asking({"nvidia.com/gpu": "1"}), fleet=gate_off((80000, 8)))
    assert (slots_taken(devices(translated), 80000, 8), translated.warnings) == ([8], ())
    assert 'computeMode == "idle"' in choices(devices(translated))[0]["selectors"][1]["cel"]["expression"]


def test_the_command_translates_for_slots():
    flags = ("--fallback-slots", "4", "--gpu-memory", "80000Mi")
    template, _ = items(json.dumps(pod({"gpu-memory": "30000"})), *flags)
    assert slots_taken(template["spec"]["spec"]["devices"], 80000, 4) == [2]


def test_a_claim_that_needs_the_gate_is_told_so():
    spec = {"devices": devices(admit(pod({"gpu-memory": "1000", "gpu-fraction-num-devices": "2"})))}
    assert "request gpu-0 has a capacity" in would_lose(spec, STANDARD_CLASSES)
    assert would_lose(spec, ["another"]) is None
    for request in spec["devices"]["requests"]:
        request["exactly"].pop("capacity", None)
    assert "distinctAttribute" in would_lose(spec, STANDARD_CLASSES)
