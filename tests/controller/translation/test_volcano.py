"""What translation adds for Volcano, whose gangs and quota pass over some pods with claims."""

import pytest

from controller.translation.translator import Settings, translate_to_native
from tests.controller.translation.samples import MIXED, UNIFORM, admit, job, pod, pod_from, pod_template

SIZE, PORTION = {"gpu-memory": "4096"}, {"gpu-fraction": "0.5"}


def requests(template):
    return [each.get("resources", {}).get("requests") for each in template["spec"]["containers"]]


def volcano_job(template, **spec):
    return {
        "apiVersion": "batch.volcano.sh/v1alpha1",
        "kind": "Job",
        "metadata": {"name": "train"},
        "spec": {"tasks": [{"name": "worker", "template": template}], **spec},
    }


def test_a_pod_that_requests_nothing_gains_a_token_of_cpu_once():
    admitted = admit(pod(SIZE, ("app", "logs"), schedulerName="volcano")).manifest
    assert requests(admitted) == [{"cpu": "1m"}, None]
    assert admit(admitted).manifest == admitted


@pytest.mark.parametrize("resources", [{"requests": {"memory": "1Gi"}}, {"limits": {"cpu": "2"}}])
def test_a_pods_own_resources_are_left_alone(resources):
    manifest = pod(SIZE, ("app", "logs"), schedulerName="volcano")
    manifest["spec"]["containers"][1]["resources"] = resources
    assert requests(admit(manifest).manifest) == [None, resources.get("requests")]


@pytest.mark.parametrize("scheduler", [{}, {"schedulerName": "kai-scheduler"}])
def test_other_schedulers_pods_gain_nothing(scheduler):
    translated = admit(pod(PORTION, **scheduler), MIXED)
    assert (requests(translated.manifest), translated.warnings) == ([None], ())


def test_a_job_shows_no_drift_and_its_pods_gain_the_token():
    template = admit(job(pod_template(SIZE, schedulerName="volcano"))).manifest["spec"]["template"]
    assert requests(template) == [None]
    assert requests(admit(pod_from(template)).manifest) == [{"cpu": "1m"}]


def test_a_native_volcano_job_gains_it_because_its_pods_are_not_translated():
    native = translate_to_native(volcano_job(pod_template(SIZE)), UNIFORM, Settings()).manifest
    assert requests(native["spec"]["tasks"][0]["template"]) == [{"cpu": "1m"}]


@pytest.mark.parametrize(
    ("manifest", "fleet", "warned"),
    [
        (pod(PORTION, schedulerName="volcano"), MIXED, True),
        (volcano_job(pod_template(PORTION)), MIXED, True),
        (volcano_job(pod_template(PORTION), schedulerName="other"), MIXED, False),
        (pod(PORTION, schedulerName="volcano", nodeSelector={"pool": "h100"}), MIXED, False),
        (pod(PORTION, schedulerName="volcano"), UNIFORM, False),
        (pod(SIZE, schedulerName="volcano"), MIXED, False),
    ],
)
def test_a_fraction_that_escapes_the_quota_gets_a_warning(manifest, fleet, warned):
    warnings = admit(manifest, fleet).warnings
    assert ["Volcano charges its queue nothing" in each for each in warnings] == [True] * warned
