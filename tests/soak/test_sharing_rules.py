import pytest

from tests.soak import sharing_rules
from tests.soak.history import Life, Resize, read_claim
from tests.soak.workloads import KINDS

KIND = {kind.name: kind for kind in KINDS}


def life(kind, *resizes, **fields):
    return Life("one", "soak-plain", KIND[kind], resizes=[Resize(*each) for each in resizes], **fields)


def look(*tenants, instance=None):
    """What is found on one GPU. Each tenant is a life, and the soft and hard limit that its container has."""
    lives = {f"{number:036}": each for number, (each, _) in enumerate(tenants)}
    state = {
        "processes": [
            {"cgroup": f"/pod{uid}/c", "memory": {"A": 1}, "mig_device": instance} for uid in lives
        ],
        "limits": [
            {"cgroup": f"/pod{uid}/c", "gpu": "A", "soft": limits[0] << 20, "hard": limits[1] << 20}
            for uid, (_, limits) in zip(lives, tenants, strict=True)
            if limits
        ],
    }
    sizes = {uid: sharing_rules.right_sizes(each) for uid, each in lives.items()}
    return list(sharing_rules.in_driver(state, lives, sizes))


def well_limited(*kinds):
    return [(life(kind), (KIND[kind].request, KIND[kind].limit)) for kind in kinds]


def allocated(pod, mode, memory, *, is_top_up=False):
    devices = {
        "results": [{"pool": "A", **({"consumedCapacity": {"memory": memory}} if memory else {})}],
        "config": [{"opaque": {"parameters": {"mode" if is_top_up else "computeMode": mode}}}],
    }
    labels = {"app.kubernetes.io/component": "top-up"} if is_top_up else {}
    metadata = {"name": "claim", "labels": labels, "ownerReferences": [{"name": pod}]}
    return read_claim({"metadata": metadata, "status": {"allocation": {"devices": devices}}})


def test_mixed_and_overbooked_gpus_are_seen_in_the_driver():
    assert look(*well_limited("shared-large", "shared-large", "shared-burst")) == []
    assert look(*well_limited("shared", "sliced")) == ["in the driver, A mixed sm-sharing and time-slicing"]
    assert look(*well_limited(*["shared-large"] * 3)) == ["in the driver, A was booked to 105000Mi"]


def test_a_resized_container_counts_with_its_new_request():
    grown = life("shared-resized", (10001, 10001, "Done")), (10001, 10001)
    assert look(*well_limited("shared-large", "shared-large"), grown) == [
        "in the driver, A was booked to 80001Mi"
    ]


def test_a_mig_instance_has_one_tenant():
    tenant = life("mig-small"), None
    assert look(tenant, instance="M") == []
    assert look(tenant, tenant, instance="M") == ["in the driver, M was booked to 160000Mi"]


@pytest.mark.parametrize(
    ("resizes", "right"),
    [
        ([], {6000}),
        ([(7000, 7000)], {6000, 7000}),
        ([(7000, 7000, "Refused")], {6000}),
        ([(7000, 7000, "Done")], {7000}),
        ([(7000, 7000, "Done"), (9000, 9000, "Refused"), (8000, 8000)], {7000, 8000}),
        ([(9000, 9000, "Done"), (7000, 7000, "Done")], {7000}),
    ],
)
def test_only_the_limit_in_force_or_on_its_way_is_right(resizes, right):
    tenant = life("sliced-resized", *resizes)
    assert {size for size in (6000, 7000, 8000, 9000) if not look((tenant, (size, size)))} == right
    assert "with the limits None" in look((tenant, None))[0]


@pytest.mark.parametrize(("state", "is_right"), [("", True), ("Done", False), ("Refused", False)])
def test_the_larger_of_each_figure_is_right_only_during_a_resize(state, is_right):
    tenant = life("sliced-resized", (7000, 20000, "Done"), (8000, 8000, state))
    assert (look((tenant, (8000, 20000))) == []) == is_right


def test_a_pod_that_is_ending_may_have_its_first_size_again():
    assert look((life("sliced-resized", (7000, 7000, "Done"), deleted=1), (6000, 6000))) == []


def test_mixed_and_overbooked_gpus_are_seen_in_the_claims():
    claims = [allocated("a", "sm-sharing", "40Gi"), allocated("b", "time-slicing", "40000Mi")]
    assert list(sharing_rules.in_claims(claims)) == [
        "in the API, A mixed sm-sharing and time-slicing",
        "in the API, A was booked to 80960Mi",
    ]
    instances = [allocated(pod, "whole", None) for pod in "ab"]
    assert list(sharing_rules.in_claims(instances)) == ["in the API, A was booked to 160000Mi"]


def test_the_larger_of_a_pods_top_ups_counts():
    def found(*extras):
        top_ups = [allocated("a", "sm-sharing", f"{extra}Mi", is_top_up=True) for extra in extras]
        return list(sharing_rules.in_claims([allocated("a", "sm-sharing", "70000Mi"), *top_ups]))

    assert found(8000, 10000) == []
    assert found(10001, 8000) == found(8000, 10001) == ["in the API, A was booked to 80001Mi"]


def test_a_probe_that_got_its_memory_is_seen():
    lines = ["a sm-sharing 2", "b whole 0", "c mig 0"]
    assert list(sharing_rules.in_probes(lines)) == ["a container of c allocated past its limit as it started"]


def test_only_a_pod_from_after_a_cordon_must_keep_off_its_gpu():
    def found(**fields):
        return list(sharing_rules.past_cordon([life("sliced", **fields)], "A", closed=5))

    assert found(created=4, devices={"A"}) == found(created=6, devices={"B"}) == []
    assert "was placed on A, which was cordoned" in found(created=6, devices={"A"})[0]
