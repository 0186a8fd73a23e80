"""Claim validation, as a pure function."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from controller.cluster.claim_specs import STANDARD_CLASSES, read_class
from controller.validation.rules import ClusterFacts, Findings, validate
from dra_driver import assets
from dra_driver.devices import GpuKind
from dra_driver.names import DRIVER
from dra_driver.sizes import MIB
from dra_driver.versions import parse_version
from tests.controller.fake_api import config

TIME, SM, WHOLE = "fraction-time-slicing", "fraction-sm-sharing", "whole-device"
H100 = GpuKind(80000 * MIB, "NVIDIA H100")
SLOTTED = GpuKind(80000 * MIB, "NVIDIA H100", tier="batch", slots=8)
RESERVED = GpuKind(80000 * MIB, "NVIDIA H100", slots=2, resource_name="nvidia.com/gpu-light")
DISTINCT = {"distinctAttribute": f"{DRIVER}/uuid"}
GPU = f'device.attributes["{DRIVER}"]'
CLASSES = {
    path.stem: read_class(yaml.safe_load(path.read_text()))
    for path in assets.folder("deviceclasses").glob("*.yaml")
} | {
    "capped": read_class({"spec": {"config": [config(computeMode="sm-sharing", memoryLimit="8Gi")]}}),
    "broken": read_class({"spec": {"config": [config(computeMode="turbo")]}}),
}


def ask(memory="10Gi", device_class=TIME, selector=None, **fields):
    return {
        "deviceClassName": device_class,
        **({"capacity": {"requests": {"memory": memory}}} if memory is not None else {}),
        **({"selectors": [{"cel": {"expression": selector}}]} if selector else {}),
        **fields,
    }


def check(*asks, version=(1, 34, 3), gpus=(H100,), classes=CLASSES, **devices):
    """A list among `asks` is a firstAvailable."""
    requests = [
        {"name": f"r{index}", "firstAvailable": [{"name": f"s{n}", **one} for n, one in enumerate(each)]}
        if isinstance(each, list)
        else {"name": f"r{index}", "exactly": each}
        for index, each in enumerate(asks)
    ]
    return validate({"devices": {"requests": requests, **devices}}, ClusterFacts(version, gpus, classes))


def refusal(*asks, **options):
    return "; ".join(check(*asks, **options).errors)


def test_the_documented_forms_pass_in_silence():
    assert check(ask("30Gi", SM), config=[config(memoryLimit="60Gi", computePercent=50)]) == Findings()
    assert check(ask(None, WHOLE)) == Findings()
    assert validate({"devices": {"requests": None, "config": [config()]}}, ClusterFacts()) == Findings()
    assert (
        check(ask(" 10Gi "), config=[config(memoryLimit="10Gi", computeMode=" Time-Slicing")]) == Findings()
    )
    assert check(*[ask()] * 4, constraints=[DISTINCT], config=[config(portionLimit="0.8")]) == Findings()
    assert check(ask(capacity={"requests": {"memory": "1Gi", "shares": 1}})) == Findings()


@pytest.mark.parametrize("wrap", [lambda one: one, lambda one: [ask("1Gi"), one]], ids=["exactly", "option"])
@pytest.mark.parametrize(
    ("asked", "fields", "message"),
    [
        (ask(), {"memoryLimt": "1Gi"}, "did you mean memoryLimit?"),
        (ask(), {"memoryLimit": "lots"}, "like 40Gi"),
        (ask(), {"kind": "Other"}, "kind: FractionConfig"),
        (ask(), {"memoryLimit": "9Gi"}, "memoryLimit 9Gi is below the request of 10Gi"),
        (ask(None), {"memoryLimit": "9Gi"}, "all of a device's memory"),
        (ask(), {"computeMode": "sm-sharing"}, "contradicts the class"),
        (ask(), {"computePercent": 50}, "use the class fraction-sm-sharing"),
        (ask("10Gi", "capped"), {}, "the class's memoryLimit 8Gi"),
        (ask("10Gi", "broken"), {}, "DeviceClass broken is invalid"),
        (ask(capacity={"requests": {f"{DRIVER}/memory": "1Gi"}}), {}, "{requests: {memory: 10Gi}}"),
        (ask(capacity={"requests": {"Memory": "1Gi"}}), {}, "no GPU has a capacity named 'Memory'"),
        (ask(capacity={"requests": {"shares": "2"}}), {}, "remove capacity shares"),
        (ask("0"), {}, "above zero"),
        (ask("-1Gi"), {}, "above zero"),
        (ask(40), {}, "is in bytes"),
        (ask("500m"), {}, "is in bytes"),
        (ask("9223372036854775807"), {}, "more than any GPU has"),
        (ask("10Gi", WHOLE), {}, "remove capacity"),
        (ask(count=2), {}, f"distinctAttribute: {DRIVER}/uuid"),
        (ask(allocationMode="All"), {}, "one request for each GPU"),
    ],
)
def test_a_mistake_is_refused_with_the_right_form(wrap, asked, fields, message):
    assert message in refusal(wrap(asked), config=[config(**fields)] if fields else [])


@pytest.mark.parametrize(
    ("asks", "first_safe"),
    [
        ([ask(None, WHOLE, count=2)], 35),
        ([ask(None, WHOLE, allocationMode="All", adminAccess=True)], 35),
        ([ask(count=2)], 36),
        ([ask(count=2), ask()], 37),
        ([ask(allocationMode="All")], 37),
        ([ask(count=2**62)], 99),
    ],
)
def test_several_devices_in_a_request_need_a_scheduler_that_places_them(asks, first_safe):
    for minor in range(34, 39):
        assert bool(refusal(*asks, version=(1, minor, 3), constraints=[DISTINCT])) == (minor < first_safe)


@pytest.mark.parametrize(
    ("gpus", "selector", "allowed"),
    [
        ([SLOTTED], None, True),
        ([], None, False),
        ([RESERVED], None, False),
        ([SLOTTED, H100], None, False),
        ([SLOTTED, H100], f'{GPU}.tier == "batch"', True),
        ([SLOTTED, H100], f"{GPU}.index > 0 &&\n has({GPU}.slots)", True),
        ([H100], "!device.allowMultipleAllocations", True),
        ([H100], f"{GPU}.slots == 8", True),
        ([H100], f"{GPU}.slots == 8 || {GPU}.index == 0", False),
        ([SLOTTED, H100], f'{GPU}.tier in ["batch"]', True),
        ([SLOTTED, H100], f'{GPU}.tier == "batch" && true || true', False),
        ([SLOTTED, H100], f'!(true && {GPU}.tier == "batch" && true)', False),
    ],
)
def test_a_count_is_allowed_where_only_slots_can_meet_it(gpus, selector, allowed):
    for classes in (CLASSES, STANDARD_CLASSES):
        assert (not refusal(ask(None, selector=selector, count=3), gpus=gpus, classes=classes)) == allowed


def test_a_limit_without_a_unit_is_warned_of_where_it_could_mean_mib():
    (warning,) = check(ask("1Gi"), config=[config(memoryLimit=4096)]).warnings
    assert warning == "config[0]: memoryLimit 4096 has no unit, so it counts bytes: for MiB, write 4096Mi"
    assert check(ask("1Gi"), config=[config(memoryLimit=4096 * MIB)]) == Findings()


def test_two_modes_in_a_claim_must_be_kept_apart():
    both = (ask(), ask(device_class=SM))
    assert "distinctAttribute" in refusal(*both)
    assert refusal(*both, ask(), constraints=[DISTINCT | {"requests": ["r0", "r1"]}])
    assert refusal(*both, constraints=[{"matchAttribute": f"{DRIVER}/uuid"}])
    assert refusal(ask(), list(both))
    assert "1.34.2" in refusal(*both, constraints=[DISTINCT], version=(1, 34, 1))
    assert not refusal(*both, constraints=[DISTINCT])
    assert not refusal(ask(), list(both), constraints=[DISTINCT | {"requests": ["r0", "r1/s1"]}])
    assert not refusal(list(both))
    assert not refusal(ask(), ask(None, WHOLE))


def test_other_drivers_requests_and_config_are_left_alone():
    nic = ask(None, "nic", count=2, capacity={"requests": {"bandwidth": "1G"}})
    theirs = {"opaque": {"driver": "nic.example.com", "parameters": {"mtu": 9000}}}
    assert check(ask(), nic, config=[theirs, config(memoryLimit="20Gi")]) == Findings()
    assert "below the request" in refusal(ask(device_class="home-made"), config=[config(memoryLimit="1Gi")])


@pytest.mark.parametrize(
    ("asked", "fields", "message"),
    [
        (ask("100Mi"), {}, "may not hold a CUDA context"),
        (ask("40Gi"), {}, "one NVIDIA H100, which offers 78.1Gi: two of 39Gi would"),
        (ask("80Gi"), {}, "the largest offers 78.1Gi"),
        (ask(None), {}, "takes all of a GPU"),
        (ask("30Gi"), {"portionLimit": "0.1"}, "less than the request"),
    ],
)
def test_a_likely_slip_is_a_warning(asked, fields, message):
    findings = check(asked, config=[config(**fields)])
    assert not findings.errors
    assert [message in warning for warning in findings.warnings] == [True]


@pytest.mark.parametrize("memory", ["512Mi", "40000Mi", "60Gi", "80000Mi"])
def test_a_sensible_size_gets_no_warning(memory):
    assert check(ask(memory)) == Findings()


def test_versions_as_vendors_write_them():
    assert parse_version("v1.36.2-gke.1200") == parse_version("v1.36.2+k3s1") == (1, 36, 2)
    assert parse_version("") == (1, 34, 0)


JUNK = st.recursive(st.none() | st.integers() | st.floats() | st.text(max_size=8), st.lists, max_leaves=3)
FIELDS = st.sampled_from(["computeMode", "memoryLimit", "portionLimit", "computePercent"])


@given(JUNK, JUNK, st.dictionaries(FIELDS, JUNK))
def test_junk_gives_findings_and_never_an_exception(memory, count, fields):
    for findings in (
        check(ask(memory, SM)),
        check(ask(count=count)),
        check(ask(), config=[config(**fields)]),
    ):
        assert all(0 < len(error) < 1000 for error in findings.errors)
