"""The examples for KAI, Volcano and Kueue get the claims that their pages say. No scheduler runs here."""

import pytest
import yaml

from controller.translation.workloads import sites_of
from dra_driver import assets
from tests.controller.translation.samples import MIXED, admit, granted, pod_from, specs

EXAMPLES = assets.folder("examples") / "schedulers"
DOCS = EXAMPLES.parents[1] / "docs/integrations"

# Its page, its scheduler, its number of pods, and the GPUs of each pod.
CASES = {
    "kai-gang.yaml": ("kai.md", "kai-scheduler", 3, 1),
    "volcano-gang.yaml": ("volcano.md", "volcano", 3, 1),
    "volcano-queue.yaml": ("volcano.md", "volcano", 1, 2),
    "kueue-queue.yaml": ("kueue.md", None, 1, 2),
}


def objects(name):
    return {each["kind"]: each for each in yaml.safe_load_all((EXAMPLES / name).read_text())}


def requests(translation):
    """Kueue and Volcano count only `exactly` requests, by the plain name `memory`."""
    (claim,) = specs(translation).values()
    exact = [request["exactly"] for request in claim["devices"]["requests"]]
    return [(each["deviceClassName"], each["count"], each["capacity"]["requests"]) for each in exact]


def test_every_example_has_a_case():
    assert {path.name for path in EXAMPLES.iterdir()} == CASES.keys()


@pytest.mark.parametrize("name", CASES)
def test_each_pod_gets_30gi_of_each_gpu_in_a_form_that_a_quota_counts(name):
    page, scheduler, pods, gpus = CASES[name]
    assert f"`examples/schedulers/{name}`" in (DOCS / page).read_text()
    job = admit(objects(name)["Job"], MIXED)
    spec = job.manifest["spec"]
    (site,) = sites_of(job.manifest)
    assert site.template["spec"].get("schedulerName", spec.get("schedulerName")) == scheduler
    assert spec.get("minAvailable", spec.get("parallelism", 1)) == pods

    pod = admit(pod_from(site.template), MIXED)
    assert (job.warnings, pod.warnings) == ((), ())
    assert list(granted(pod).values()) == [
        {"requestMiB": 30720, "limitMiB": 30720, "mode": "time-slicing", "devices": gpus}
    ]
    assert requests(pod) == [("fraction-time-slicing", 1, {"memory": "30Gi"})] * gpus


def test_kai_sees_a_gang_and_a_queue_but_no_fraction_of_its_own():
    job = admit(objects("kai-gang.yaml")["Job"], MIXED).manifest
    assert job["metadata"]["annotations"]["kai.scheduler/batch-min-member"] == str(job["spec"]["parallelism"])
    metadata = admit(pod_from(job["spec"]["template"]), MIXED).manifest["metadata"]
    assert metadata["labels"] == {"kai.scheduler/queue": "default-queue"}
    assert list(metadata["annotations"]) == ["fractions.dra.internal/translation"]


def test_volcanos_queue_limits_the_class_that_its_job_asks_for():
    example = objects("volcano-queue.yaml")
    pod = admit(pod_from(admit(example["Job"], MIXED).manifest["spec"]["template"]), MIXED)
    queue = pod.manifest["metadata"]["annotations"]["scheduling.volcano.sh/queue-name"]
    assert queue == example["Queue"]["metadata"]["name"]
    assert example["Queue"]["spec"]["capability"][f"memory.deviceclass/{requests(pod)[0][0]}"] == "100Gi"


def test_kueue_finds_the_claims_in_the_job_and_their_class_in_the_pages_configuration():
    example = objects("kueue-queue.yaml")
    job = admit(example["Job"], MIXED)
    (claim,) = job.manifest["spec"]["template"]["spec"]["resourceClaims"]
    assert claim["resourceClaimTemplateName"] in specs(job)

    configuration = yaml.safe_load((DOCS / "kueue.md").read_text().split("```yaml")[1].split("```")[0])
    (mapping,) = configuration["resources"]["deviceClassMappings"]
    assert requests(job)[0][0] in mapping["deviceClassNames"]
    (group,) = example["ClusterQueue"]["spec"]["resourceGroups"]
    assert group["flavors"][0]["resources"] == [{"name": mapping["name"], "nominalQuota": "100Gi"}]
