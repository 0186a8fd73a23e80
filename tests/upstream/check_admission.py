"""Which writes each release's admission CEL sends to gpufrac. An error there would refuse the write."""

import copy
from dataclasses import dataclass, field

import pytest

from controller.budget.webhook import MOST_NAMED
from controller.translation import keys
from controller.translation.live import match_conditions
from dra_driver.charges import BUDGET_ANNOTATION, GUARANTEE_ANNOTATION
from dra_driver.names import CLASS_OF_MODE, DRIVER
from dra_driver.policy import Policy
from tests.controller.fake_api import allocation
from tests.controller.translation.samples import long, pod, pod_template
from tests.upstream import objects
from tests.upstream.cluster import EXAMPLES, Cluster, caught_by
from tests.upstream.nodes import H100, Node
from tests.upstream.objects import CONTAINER, FRACTION, as_pod, claim, exactly, workloads
from tests.upstream.releases import UpstreamError

CLAIM_KINDS = ("ResourceClaim", "ResourceClaimTemplate")
BUDGET = {BUDGET_ANNOTATION: "100Gi"}


@dataclass
class Setup:
    """A state of the controller that has conditions of its own."""

    flags: tuple = ()
    options: dict = field(default_factory=dict)
    resources: tuple = ()
    # The webhooks that get a new claim or template of ours, beside validation.
    claims_go_to: tuple = ()


SETUPS = {
    "default": Setup(),
    "resource-names": Setup(
        ("--translate-hami", "--translate-whole-gpus", f"--policy={EXAMPLES / 'policies/slots.yaml'}"),
        resources=("nvidia.com/gpu", "nvidia.com/gpumem", "example.com/l40s-quarter"),
    ),
    "hami": Setup(("--translate-hami",), resources=("nvidia.com/gpumem",)),
    "whole-gpus": Setup(("--translate-whole-gpus",), resources=("nvidia.com/gpu",)),
    "reserved": Setup((f"--policy={EXAMPLES / 'policies/reserved.yaml'}",), claims_go_to=("tier-claims",)),
    "a-budget": Setup(options={"namespaces": {"team": BUDGET}}, claims_go_to=("budget-claims",)),
    "most-budgets": Setup(options={"namespaces": {f"{number:063}": BUDGET for number in range(MOST_NAMED)}}),
    "gate-off": Setup(options={"consumable_capacity": False}, claims_go_to=("dropped-fields",)),
}


@pytest.fixture(params=SETUPS)
def setup(request):
    return SETUPS[request.param]


@pytest.fixture
def cluster(judge, setup):
    return Cluster(judge, [Node("a", [H100] * 3)], *setup.flags, **setup.options)


@pytest.fixture
def called(judge, cluster):
    def names(*write, **options):
        return {name.removesuffix(f".{DRIVER}") for name in caught_by(judge, *write, **options)}

    return names


def relabelled(manifest):
    return manifest | {"metadata": manifest.get("metadata", {}) | {"labels": {"changed": "yes"}}}


def limiting(resource, amount, listed="containers"):
    return {
        "spec": {
            "containers": [CONTAINER],
            listed: [CONTAINER | {"resources": {"limits": {resource: amount}}}],
        }
    }


def ordinary_writes():
    """Each is a name, the new object, the old one and a subresource."""
    pairs = []
    bare = objects.POD_TEMPLATES["bare"]
    for shape, template in objects.POD_TEMPLATES.items():
        pairs.append((f"pod, {shape}", as_pod(template), as_pod(bare)))
        yield f"pod, {shape}, debugged", as_pod(template), as_pod(bare), "ephemeralcontainers"
    for shape, template in (objects.POD_TEMPLATES | objects.MALFORMED_TEMPLATES).items():
        before = workloads(bare)
        for place, workload in workloads(template, custom_only=shape in objects.MALFORMED_TEMPLATES).items():
            # An AppWrapper has a place for each other kind's, so it is tried with two shapes only.
            if not place.startswith("AppWrapper") or shape in ("busy", "scalars"):
                pairs.append((f"{place}, {shape}", workload, before[place]))
    for workload in {(each["apiVersion"], each["kind"]): each for each in workloads(bare).values()}.values():
        hollow = {key: value for key, value in workload.items() if key != "spec"}
        pairs.append((f"{workload['kind']} with no spec", hollow, workload))
    for shape, devices in objects.OTHER_DEVICES.items():
        pairs += [(f"{kind}, {shape}", claim(devices, kind), claim({}, kind)) for kind in CLAIM_KINDS]
    for name, new, other in pairs:
        yield f"{name}, created", new, None, ""
        yield f"{name}, updated", new, other, ""
        yield f"{name}, relabelled", relabelled(new), new, ""
        yield f"{name}, deleted", None, new, ""
    for shape, status in objects.OTHER_STATUSES.items():
        yield f"{shape}, written", claim({}) | {"status": status}, claim({}), "status"
        yield f"{shape}, cleared", claim({}), claim({}) | {"status": status}, "status"


def disturbed(judge):
    """The ordinary writes that a hook catches or fails on."""
    found = {}
    for name, new, old, subresource in ordinary_writes():
        try:
            if caught := caught_by(judge, new, old, subresource=subresource):
                found[name] = caught
        except UpstreamError as error:
            found[name] = str(error)
    return found


def test_no_webhook_disturbs_an_ordinary_write(judge, cluster):
    # Only the claim shows whose it is. That webhook fails open.
    assert disturbed(judge) == {"pod, another driver's claim, created": [f"place-pods.{DRIVER}"]}
    assert (
        next(each for each in cluster.entries if each["name"].startswith("place-pods"))["failurePolicy"]
        == "Ignore"
    )


def test_a_pod_with_a_fraction_is_translated(called, cluster):
    for key in (*keys.POD_KEYS, long("app", "memory.request"), keys.RECORD):
        assert "translate-pods" in called(pod({key: "1"})), key
    written = as_pod(FRACTION)
    stored = cluster.admit(written)
    assert called(relabelled(stored), stored) == set()
    assert called(None, stored) == set()
    applied_again = copy.deepcopy(stored)
    applied_again["metadata"]["annotations"] |= written["metadata"]["annotations"]
    assert called(applied_again, stored) == {"translate-pods"}
    assert called(relabelled(written), written) == set(), "a pod from before the install is left alone"


def test_a_resource_name_is_translated_only_if_opted_in_to(called, setup):
    recorded = {"metadata": {"annotations": {keys.RECORD: "{}"}}}
    for resource in SETUPS["resource-names"].resources:
        wanted = resource in setup.resources
        for listed in ("containers", "initContainers"):
            for amount, asks in ((1, True), ("3k", True), (0, False), ("0", False)):
                template = limiting(resource, amount, listed)
                assert ("translate-pods" in called(as_pod(template))) == (wanted and asks), template
                job = workloads(template)["Job.batch spec.template"]
                assert ("translate-workloads" in called(job)) == (wanted and asks), template
        kept, taken_off = as_pod(limiting(resource, 1) | recorded), as_pod(limiting("cpu", 1) | recorded)
        assert called(kept, taken_off) == ({"translate-pods"} if wanted else set())
        assert called(relabelled(kept), kept) == set()


def test_a_workload_with_a_fraction_is_sent_when_its_template_is_new(called):
    others = workloads(pod_template({"gpu-memory": "8192"}))
    for place, workload in workloads(FRACTION).items():
        assert "translate-workloads" in called(workload), place
        assert "translate-workloads" in called(workload, others[place]), place
        assert "translate-workloads" not in called(relabelled(workload), workload), place


def test_slips_and_model_servers_are_sent_for_a_warning(called):
    slip = pod_template({"GPU_Fraction": "0.5"})
    server = FRACTION | {"spec": {"containers": [CONTAINER | {"command": ["vllm", "serve"]}]}}
    for template, webhook in ((slip, "annotation-slips"), (server, "server-advice")):
        for place, manifest in ({"Pod": as_pod(template)} | workloads(template)).items():
            assert webhook in called(manifest) or place.startswith("AppWrapper"), place
    asking = limiting("volcano.sh/vgpu-number", 1)
    for place, manifest in ({"Pod": as_pod(asking)} | workloads(asking)).items():
        assert called(manifest) == {"moving-in"}, place
    by_class = "deviceclass.resource.kubernetes.io/fraction-sm-sharing"
    assert called(as_pod(limiting(by_class, 1))) == {"annotation-slips"}
    assert called(as_pod(limiting(by_class, 0))) == set()


def test_a_namespace_is_sent_only_when_its_budget_or_guarantee_is_set(called):
    def namespace(annotations):
        metadata = {"name": "team"} | ({"annotations": annotations} if annotations else {})
        return {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}

    for key in (BUDGET_ANNOTATION, GUARANTEE_ANNOTATION):
        bad, plain = namespace({key: "80GB"}), namespace(None)
        for old in (None, plain, namespace({key: "80Gi"})):
            assert called(bad, old) == {"namespaces"}
        for write in (
            (relabelled(bad), bad),
            (plain, bad),
            (None, bad),
            (namespace({"a": "b"}), None),
            (plain, None),
        ):
            assert called(*write) == set()


def test_a_claim_for_our_class_is_sent(called, setup):
    expected = {"claims", *setup.claims_go_to}
    for name in CLASS_OF_MODE.values():
        for devices in (exactly(name), objects.first_available("nic.example.com", name)):
            assert called(claim(devices)) == expected
            assert called(claim(devices, "ResourceClaimTemplate")) == expected - {"budget-claims"}
            assert called(relabelled(claim(devices)), claim(devices)) == set()
            assert called(claim(devices), claim(exactly("steered"))) == {"tier-claims"}
    assert called(claim(objects.opaque(DRIVER))) == expected - {"budget-claims", "tier-claims"}


def test_a_claim_is_sent_to_be_placed_only_if_it_is_a_pods_and_has_no_order(called):
    def of_a_pod(devices):
        made = claim(devices)
        return made | {
            "metadata": made["metadata"] | {"annotations": {"resource.kubernetes.io/pod-claim-name": "a"}}
        }

    assert "place-claims" in called(of_a_pod(exactly("fraction-sm-sharing")))
    for devices in (
        exactly("whole-device"),
        objects.first_available("fraction-sm-sharing"),
        *objects.OTHER_DEVICES.values(),
    ):
        assert "place-claims" not in called(of_a_pod(devices))


def test_the_guard_gets_only_a_new_allocation(called):
    waiting = claim(exactly("whole-device"))
    allocated = waiting | {"status": allocation(("gpu-0", "whole"))}
    assert called(allocated, waiting, subresource="status") == {"guard"}
    assert called(allocated, allocated, subresource="status") == set()
    assert called(waiting, allocated, subresource="status") == set()


def test_translation_keeps_to_its_namespaces(judge):
    Cluster(judge, [], "--translate-namespaces=gpus=shared")
    assert caught_by(judge, as_pod(FRACTION)) == []
    assert f"translate-pods.{DRIVER}" in caught_by(judge, as_pod(FRACTION), labels={"gpus": "shared"})


def register_chart(judge, rendered):
    """Whatever the chart renders that holds CEL, as it is before the controller has started."""
    kinds = {each["kind"] for each in rendered.values()}
    assert "MutatingAdmissionPolicy" not in kinds, "judge/hooks.go cannot evaluate one yet"
    judge.ask(
        "register",
        webhooks=[
            webhook
            for each in rendered.values()
            if each["kind"].endswith("WebhookConfiguration")
            for webhook in each.get("webhooks") or ()
        ],
        policies=[each for each in rendered.values() if each["kind"] == "ValidatingAdmissionPolicy"],
    )


def test_the_chart_disturbs_no_ordinary_write(judge, render):
    register_chart(judge, render())
    assert disturbed(judge) == {}


def test_the_chart_refuses_a_fraction_until_it_is_translated(judge, render):
    translated = Cluster(judge, [Node("a", [H100])]).admit(as_pod(FRACTION))
    register_chart(judge, render())
    for key in (*keys.POD_KEYS, long("app", "memory.request")):
        assert caught_by(judge, pod({key: "1"})) == ["gpufrac-untranslated"], key
    assert caught_by(judge, translated) == []
    register_chart(judge, render({"controller": {"translateNamespaces": "gpus=shared"}}))
    assert caught_by(judge, as_pod(FRACTION)) == []
    assert caught_by(judge, as_pod(FRACTION), labels={"gpus": "shared"}) == ["gpufrac-untranslated"]


def test_the_chart_keeps_a_plugin_to_its_own_node(judge, render):
    register_chart(judge, render(namespace="gpufrac"))

    def refuses(node, *write, **options):
        extra = {"authentication.kubernetes.io/node-name": [node]} if node else None
        user = {"name": "system:serviceaccount:gpufrac:gpufrac-plugin", "extra": extra}
        return "gpufrac-own-node" in caught_by(judge, *write, user=user, **options)

    node = Node("node-a", [H100] * 2, withdrawn=("gpu-1",))
    full, empty = node.slices(node.offers(Policy(), consumable_capacity=True))
    for write in ((full, None), (empty, None), (empty, full), (None, full)):
        assert [refuses(name, *write) for name in ("node-a", "node-b", None)] == [False, True, True]
    assert refuses("node-a", full | {"spec": full["spec"] | {"driver": "nic.example.com"}})

    status = allocation(("gpu-0", "time-slicing"), consumedCapacity={"memory": "1Gi"})
    status["reservedFor"] = [{"resource": "pods", "name": "web", "uid": "1"}]
    report = {"devices": [{"driver": DRIVER, "pool": "node-a/gpu-0", "device": "gpu-0", "data": {"a": 1}}]}
    stored, reported = (claim({}) | {"status": each} for each in (status, status | report))
    assert not refuses("node-a", reported, stored, subresource="status")
    assert refuses("node-b", reported, stored, subresource="status")
    assert refuses("node-a", claim({}) | {"status": report}, claim({}), subresource="status")
    for tampered in (status | {"reservedFor": []}, status | allocation(("gpu-1", "time-slicing")), {}):
        assert refuses("node-a", claim({}) | {"status": tampered}, stored, subresource="status")


def test_a_condition_that_does_not_compile_is_reported(judge, monkeypatch):
    monkeypatch.setattr(
        match_conditions, "pod_conditions", lambda _: {"planted": "object.metadata.name.absent()"}
    )
    with pytest.raises(UpstreamError, match=r"translate-pods.*planted.*undeclared reference to 'absent'"):
        Cluster(judge, [])


def test_a_condition_that_fails_on_a_bare_pod_is_reported(judge, monkeypatch):
    careless = {"planted": "'gpu-memory' in object.metadata.annotations"}
    monkeypatch.setattr(match_conditions, "pod_conditions", lambda _: careless)
    Cluster(judge, [])
    found = disturbed(judge)
    assert "no such key: annotations" in found["pod, bare, created"]
    assert "pod, annotated, created" not in found
