"""Reserved tiers: the policy's key, the classes that follow, and where a claim is sent."""

from dataclasses import replace

import pytest

from controller.cluster.device_classes import StoredClass, classes_for
from controller.tiers.overflow import tier_first
from dra_driver.charges import our_classes
from dra_driver.claim_specs import selectors_of
from dra_driver.devices import GpuKind
from dra_driver.errors import GpufracError
from dra_driver.names import Mode
from dra_driver.policy import GpuFacts, PolicyError, parse_policy
from dra_driver.policy.classes import read_overflowing, read_reservations
from dra_driver.reservations import Reservations, as_stored, check, steer
from dra_driver.selector_terms import allows
from dra_driver.sharing import Sharing
from gpufrac.doctor.cluster_facts import shipped_classes
from kubelet_plugin.devices.offers import Shape
from kubelet_plugin.publish.reconfigure import Shapes

SLICED, SHARED = "fraction-time-slicing", "fraction-sm-sharing"
HEADER = "apiVersion: fractions.dra.internal/v1alpha1\nkind: SharingPolicy\nrules:\n"


def policy(*rules):
    return parse_policy(HEADER + "".join(f"- {rule}\n" for rule in rules), name="policy.yaml")


POLICY = policy(
    "{match: {index: 0}, tier: prod, ReservedFor: [Shop, ' api ']}",
    "{match: {index: 1}, tier: prod}",
    "{match: {index: 2}, tier: batch}",
)
MADE = classes_for(POLICY)
CLASSES = our_classes(shipped_classes() | {name: each["spec"] for name, each in MADE.items()} | {"own": {}})
RESERVED = Reservations(POLICY.reservations, [GpuKind(1, tier="prod", offers=frozenset({Mode.SM_SHARING}))])


def spec(*classes, **fields):
    options = [{"deviceClassName": name, **fields} for name in classes]
    return {"devices": {"requests": [{"exactly": options[0]}, {"firstAvailable": options[1:]}]}}


def test_a_reservation_covers_its_whole_tier_and_is_noted_on_its_classes():
    shared = POLICY.resolve([GpuFacts(index, str(index), "H100") for index in range(4)], {})
    assert [each.reserved for each in shared.values()] == [True, True, False, False]
    noted = read_reservations([*(StoredClass.of(each).reservation for each in MADE.values()), "{damaged"])
    assert noted == POLICY.reservations == {"prod": {"shop", "api"}}
    open_to_it = {
        name for name, selectors in CLASSES.items() if "!has(gpu.reserved)" not in "".join(selectors)
    }
    assert open_to_it == {f"{SLICED}-prod", f"{SHARED}-prod", "whole-device-prod", "own"}


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (["{reservedFor: a}"], ":4: reservedFor needs a tier"),
        (["{tier: default, reservedFor: a}"], ":4: reservedFor needs a tier"),
        (["{tier: a, reservedFor: 'team-*'}"], "exact name"),
        (["{tier: a, reservedFor: []}"], "empty list"),
        ([f"{{tier: a, reservedFor: {[f'n{n}' for n in range(257)]}}}"], "more than 256"),
        (
            ["{match: {index: 0}, tier: a, reservedFor: x}", "{match: {index: 1}, tier: a, reservedFor: y}"],
            "keep one list",
        ),
        (
            ["{tier: a, reservedFor: x}", "{replicas: 2, modes: time-slicing, resourceName: a.b/c}"],
            "remove resourceName",
        ),
    ],
)
def test_a_reservation_that_cannot_hold_is_refused(rules, message):
    with pytest.raises(PolicyError, match=message):
        policy(*rules)


def test_its_namespaces_are_sent_to_the_tier_for_the_modes_that_it_offers():
    written = spec(SHARED, SLICED, SHARED, f"{SHARED}-default", "nic")
    assert steer(written, "shop", RESERVED, CLASSES) == spec(
        f"{SHARED}-prod", SLICED, f"{SHARED}-prod", f"{SHARED}-default", "nic"
    )
    assert steer(written, "lab", RESERVED, CLASSES) == written
    # A pool that has scaled to zero must not send production to the common GPUs.
    assert steer(spec(SLICED), "shop", replace(RESERVED, gpus=[]), CLASSES) == spec(f"{SLICED}-prod")


@pytest.mark.parametrize(("namespace", "tiers"), [("shop", '["prod"]'), ("lab", "[]")])
def test_another_class_is_fenced_once_and_a_second_apply_changes_nothing(namespace, tiers):
    written = spec("own", SHARED, selectors=[{"cel": {"expression": "true"}}])
    stored = steer(written, namespace, RESERVED, CLASSES)
    _, fence = stored["devices"]["requests"][0]["exactly"]["selectors"]
    assert fence["cel"]["expression"].endswith(f".tier in {tiers}")
    assert steer(stored, namespace, RESERVED, CLASSES) == stored == as_stored(written, stored)
    assert as_stored(spec(SLICED, SLICED), stored) == spec(SLICED, SLICED)


def test_only_its_namespaces_and_administrators_may_name_its_classes():
    check(spec(f"{SHARED}-prod"), "shop", RESERVED)
    check(spec(f"{SHARED}-prod", adminAccess=True), "lab", RESERVED)
    with pytest.raises(GpufracError, match="prod is reserved, and not for namespace lab"):
        check(spec(f"{SHARED}-batch", "whole-device-prod"), "lab", RESERVED)


def test_a_gpu_in_use_is_reserved_at_once_and_stays_so_while_it_is_in_the_tier(tmp_path):
    shapes, common, kept = Shapes(tmp_path / "shapes.json"), Sharing(), Sharing(tier="prod", reserved=True)
    for gpu, before, after, expected in (
        ("joins", common, kept, replace(common, reserved=True)),
        ("leaves", kept, common, kept),
        ("opens", kept, Sharing(tier="prod"), Sharing(tier="prod")),
    ):
        for sharing in (before, after):
            shapes.move_towards({gpu: Shape(sharing)}, in_use=lambda gpu: True)
        assert shapes.current[gpu].sharing == expected


def test_a_tier_that_overflows_reaches_the_common_gpus_and_no_other_tier():
    made = classes_for(policy("{match: {index: 0}, tier: prod, reservedFor: shop, Overflow: true}"))
    notes = [StoredClass.of(each).reservation for each in made.values()]
    assert (read_overflowing(notes), read_reservations(notes)) == ({"prod"}, {"prod": {"shop"}})
    gpus = [GpuKind(1, tier="prod", reserved=True), GpuKind(1), GpuKind(1, tier="theirs", reserved=True)]

    def reached(classes):
        return [
            all(allows(term, gpu) for term in selectors_of(classes[f"{SLICED}-prod"]["spec"])) for gpu in gpus
        ]

    assert (reached(made), reached(MADE)) == ([True, True, False], [True, False, False])
    with pytest.raises(PolicyError, match=":4: overflow is for a reserved tier"):
        policy("{tier: prod, overflow: true}")


@pytest.mark.parametrize(("count", "copies"), [(1, 1), (3, 3), (6, 2), (8, 0)])
def test_an_overflowing_claim_tries_its_tier_first_with_the_same_config(count, copies):
    options = [{"name": f"o{n}", "deviceClassName": f"{SLICED}-prod"} for n in range(count)]
    requests = [{"name": "gpu", "firstAvailable": options}, {"name": "plain", "exactly": options[0]}]
    written = {"devices": {"requests": requests, "config": [{"requests": ["gpu/o0"]}, {}]}}
    devices = tier_first(written, {"prod"})["devices"]
    tried = devices["requests"][0]["firstAvailable"]
    assert (tried[copies:], devices["requests"][1]) == (options, requests[1])
    assert all("reserved" in selectors_of(each)[0] for each in tried[:copies])
    assert devices["config"] == [{"requests": ["gpu/o0", "gpu/in-tier-0"][: 1 + bool(copies)]}, {}]
    assert tier_first({"devices": devices}, {"prod"})["devices"] == devices
    assert tier_first(written, {"other"}) == written
