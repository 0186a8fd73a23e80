"""What each annotation means, and how a wrong one is refused."""

import json
from pathlib import Path

import pytest

from controller.translation.claims.near_misses import misplaced_in
from controller.translation.model import TranslationError
from controller.translation.workloads import sites_of
from tests.controller.translation.samples import admit, granted, long, pod, pod_template, workload

CASES = json.loads(Path(__file__).with_name("annotation-cases.json").read_text())
PERCENT = "fractions.dra.internal/compute-percent"
NAME = "gpu-fraction-container-name"
SM = {long("app", "compute.mode"): "sm-sharing"}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_sample_cases(case):
    manifest = pod(case["annotations"], case["containers"], case.get("initContainers", ()))
    for container in manifest["spec"]["containers"]:
        container["resources"] = case.get("resources", {}).get(container["name"], {})
    if case["expect"]["valid"]:
        assert granted(admit(manifest)) == case["expect"]["containers"]
    else:
        with pytest.raises(TranslationError) as refusal:
            admit(manifest)
        assert case["expect"]["mentions"] in str(refusal.value)


@pytest.mark.parametrize(
    ("annotations", "says"),
    [
        (
            {"gpu-fraction": "35%"},
            "gpu-fraction: '35%' must be a decimal number above 0 and below 1, like 0.25",
        ),
        ({"gpu-fraction": "0,5"}, "like 0.25"),
        ({"gpu-fraction": "1/2"}, "like 0.25"),
        ({"gpu-fraction": "1e-999999999"}, "like 0.25"),
        ({"gpu-fraction": "0.00001"}, "less than 1Mi"),
        ({"gpu-memory": "1.5"}, "whole number of MiB"),
        ({"gpu-memory": "٤٠٩٦"}, "whole number of MiB"),
        ({"gpu-memory": "9" * 100_000}, "whole number of MiB"),
        ({long("app", "memory.request"): "8Ei"}, "is above 16384Gi"),
        ({long("app", "memory.request"): "4e9"}, "with a unit, like 40Gi"),
        ({long("app", "memory.request"): "4Gi", long("app", "memory.limit"): "3Gi"}, "below the request"),
        ({long("app", "memory.request"): "4Gi", "gpu-memory": "4097"}, "differs from"),
        ({long("app", "memory.request"): "4Gi", "gpu-memory.limit": "5Gi"}, "needs gpu-memory"),
        ({"gpu-memory": "1", "gpu-memory.limit": "5Gi", long("app", "memory.limit"): "6Gi"}, "differs from"),
        ({"gpu-fraction": "0.2", long("app", "memory.limit"): "30Gi"}, "both a portion and a size"),
        ({"gpu-memory": "1", "gpu-fraction-num-devices": "33"}, "from 1 to 32"),
        ({long("app", "memory.requets"): "1Gi"}, f"did you mean {long('app', 'memory.request')}?"),
        ({long("app", "memory.portion.limit"): "0.5"}, "did you mean kai.scheduler/container.app."),
        ({long("ghost", "compute.mode"): "sm-sharing"}, "use one of app, b, c"),
        (
            {"gpu-fraction": "0.2", "kai.scheduler/container.b.gpu-memory.portion.limit": "0.5"},
            "same container",
        ),
        ({"gpu-fraction": "0.2", NAME: "app", long("b", "compute.mode"): "sm-sharing"}, "disagrees with"),
        ({"gpu-memory": "100", NAME: "app", long("b", "memory.request"): "1Gi"}, "disagrees with"),
        (
            {"gpu-memory": "1", long("b", "memory.limit"): "1Gi", long("c", "memory.limit"): "1Gi"},
            "any of b, c",
        ),
        ({"gpu-fraction": "0.2", PERCENT: "50"}, "sm-sharing"),
        ({"gpu-fraction": "0.2", PERCENT: "101", **SM}, "from 1 to 100"),
    ],
)
def test_a_refusal_is_short_and_gives_the_fix(annotations, says):
    with pytest.raises(TranslationError) as refusal:
        admit(pod(annotations, ["app", "b", "c"]))
    assert says in str(refusal.value)
    assert len(str(refusal.value)) < 400


def test_short_keys_follow_a_mode_key_and_take_any_container_name():
    assert list(granted(admit(pod({"gpu-memory": "100", **SM}, ["proxy", "app"])))) == ["app"]
    name = "a" * 63
    translated = admit(pod({"gpu-fraction": "0.5", "gpu-fraction.limit": "0.75"}, [name]))
    assert granted(translated)[name]["limitMiB"] == 60000
    assert len(translated.manifest["spec"]["resourceClaims"][0]["name"]) <= 63


def test_a_pod_holds_64_fractions_at_most():
    def asking(count):
        names = [f"c{index}" for index in range(count)]
        return pod({long(name, "memory.request"): "1Gi" for name in names}, names)

    assert len(granted(admit(asking(64)))) == 64
    with pytest.raises(TranslationError, match="split the pod"):
        admit(asking(65))


def test_the_device_count_applies_to_every_container():
    sizes = {long(name, "memory.request"): "1Gi" for name in "bc"}
    translated = admit(pod({"gpu-memory": "9", NAME: "a", "gpu-fraction-num-devices": "2", **sizes}, "abc"))
    assert {name: (got["requestMiB"], got["devices"]) for name, got in granted(translated).items()} == {
        "a": (9, 2),
        "b": (1024, 2),
        "c": (1024, 2),
    }


@pytest.mark.parametrize(
    ("annotations", "percent"),
    [
        ({"gpu-fraction": "0.29"}, 29),
        ({"gpu-fraction": "0.25", "gpu-fraction.limit": "0.579"}, 57),
        ({"gpu-fraction": "0.005"}, 1),
        ({"gpu-fraction": "0.25", PERCENT: " 100"}, 100),
        ({"gpu-memory": "100", PERCENT: "10"}, 10),
        ({"gpu-memory": "100"}, None),
    ],
)
def test_compute_percent_under_sm_sharing(annotations, percent):
    assert granted(admit(pod(annotations | SM)))["app"].get("percent") == percent


@pytest.mark.parametrize(
    ("annotations", "says"),
    [
        (SM, "has no effect: add nvidia.com/container.app.gpu-memory.request"),
        ({NAME: "app"}, "has no effect"),
        ({"gpu-fraction": " "}, "counts as absent"),
        ({long("app", "compute.portion"): "0.5"}, PERCENT),
        ({"nvidia.com/container.app.gpus.devices": "GPU-1"}, "the claim's allocation"),
        ({"kai.scheduler/container.app.gpu-memory.request": "1Gi"}, "did you mean nvidia.com/"),
        ({"gpu-memory": "80001"}, "a GPU of 80001Mi or more"),
        ({"gpu-fraction": "0.1", "gpu-fraction-num-devices": "9"}, "needs 9 GPUs"),
    ],
)
def test_what_has_no_effect_or_cannot_fit_gets_a_warning_and_still_leaves_the_pod(annotations, says):
    translated = admit(pod(annotations))
    (warning,) = translated.warnings
    assert says in warning
    assert not annotations.keys() & translated.manifest["metadata"]["annotations"].keys()


def test_keys_that_are_not_ours_leave_a_pod_as_it_is():
    manifest = pod({"mps": "true", "nvidia.com/container.app.note": "x", "example.com/gpu-fraction": "2"})
    assert admit(manifest).manifest == manifest
    assert misplaced_in(sites_of(manifest)) == []


@pytest.mark.parametrize(
    ("manifest", "says"),
    [
        (pod({"nvidia.com/gpu.memory": "4096"}), "is a node label"),
        (pod({"GPU_Fraction": "0.5"}), "check its spelling"),
        (pod({"kai.scheduler/gpu-fraction": "0.5"}), "check its spelling"),
        (pod({}) | {"metadata": {"labels": {"gpu-fraction": "0.5"}}}, "in metadata.labels: move it"),
        (
            workload("Deployment", pod_template({}), annotations={"gpu-memory": "100"}),
            "gpu-memory has no effect in metadata.annotations: move it to spec.template.metadata.annotations",
        ),
    ],
)
def test_a_likely_slip_gets_a_warning(manifest, says):
    (warning,) = misplaced_in(sites_of(manifest))
    assert says in warning
