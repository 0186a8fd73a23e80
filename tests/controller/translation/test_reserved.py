"""A fraction is planned on the GPUs that its namespace's claims are steered to."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from controller.translation.claims.fleet import DeclaredSize, Fleet
from controller.translation.files.manifests import read_manifests
from controller.translation.files.translate import translate_documents
from controller.translation.live.gpu_nodes import LiveFleet
from controller.translation.model import UnknownSizeError
from controller.translation.translator import Settings
from dra_driver.names import Mode
from dra_driver.sizes import MIB
from tests.controller.translation.samples import L40S, admit, granted, long, node, pod

TIER = {"tier": "production", "reserved": True}
RESERVATIONS = {"production": {"serving"}}
RESERVED = node("h100", 80000, **TIER)
FLEET = Fleet([RESERVED, L40S], reservations=RESERVATIONS)
HALF = {"gpu-fraction": "0.5"}


def amounts(fleet, namespace, annotations=HALF):
    """What the pod would get of an H100 and of an L40S."""
    translated = admit(pod(annotations), fleet.seen_from(namespace))
    assert translated.warnings == ()
    return [(granted(translated, size)["app"] or {}).get("requestMiB") for size in (80000, 44000)]


def test_a_portion_is_of_the_home_tiers_gpus_or_else_of_unreserved_ones():
    assert amounts(FLEET, "serving") == [40000, None]
    assert amounts(FLEET, "research") == [None, 22000]
    assert amounts(replace(FLEET, nodes=[RESERVED]), "serving") == [40000, None]


def test_a_mode_that_the_tier_lacks_is_planned_on_unreserved_gpus():
    fleet = replace(FLEET, nodes=[node("h100", 80000, offers=frozenset({Mode.SM_SHARING}), **TIER), L40S])
    assert amounts(fleet, "serving") == [None, 22000]
    assert amounts(fleet, "serving", HALF | {long("app", "compute.mode"): "sm-sharing"}) == [40000, None]


def test_a_tier_with_no_gpus_yet_needs_a_declared_size():
    fleet = replace(FLEET, nodes=[L40S])
    with pytest.raises(UnknownSizeError, match="--gpu-memory"):
        amounts(fleet, "serving")
    assert amounts(replace(fleet, declared=[DeclaredSize(80000 * MIB)]), "serving") == [40000, None]


def test_only_who_cannot_reach_a_large_enough_gpu_is_warned():
    large = pod({"gpu-memory": "60Gi"})
    assert admit(large, FLEET.seen_from("serving")).warnings == ()
    assert "will wait" in admit(large, FLEET.seen_from("research")).warnings[0]


def test_a_tier_in_slots_is_asked_for_slots():
    fleet = replace(FLEET, nodes=[node("h100", 80000, slots=4, **TIER), L40S])
    (template,) = admit(pod(HALF), fleet.seen_from("serving")).templates
    assert template.claim_spec["devices"]["requests"][0]["exactly"]["count"] == 2


def test_a_file_is_planned_for_the_namespace_that_it_names():
    manifest = pod(HALF)
    manifest["metadata"]["namespace"] = "serving"
    (template, _), _ = translate_documents(
        read_manifests(json.dumps(manifest), "pod.json"), Fleet(), Settings(), lambda: FLEET
    )
    (request,) = template["spec"]["spec"]["devices"]["requests"]
    assert request["exactly"]["capacity"] == {"requests": {"memory": "40000Mi"}}


def test_the_controller_follows_a_change_of_reservations():
    inventory = SimpleNamespace(revision=1, nodes=lambda: {each.name: each.gpus for each in FLEET.nodes})
    policy = SimpleNamespace(reservations=dict, overflowing=frozenset, has_open_slots=bool)
    live = LiveFleet(None, inventory, SimpleNamespace(is_on=True), policy, ())
    assert amounts(live.current(), "serving") == [None, 22000]
    policy.reservations = RESERVATIONS.copy
    assert amounts(live.current(), "serving") == [40000, None]
