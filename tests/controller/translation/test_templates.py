"""The life of a template, with the API server in memory and a clock that the test turns."""

import copy
from datetime import UTC, datetime, timedelta

import pytest
from opentelemetry.sdk.trace import TracerProvider

from controller.translation.live.template_gc import Collector
from controller.translation.live.template_store import GENERATED_LABEL, TemplateStore
from controller.translation.model import TranslationError
from controller.translation.templates import KEEP_ANNOTATION, name_for
from dra_driver.kube import APPLY_PATCH, CLAIM_TEMPLATES, PODS, ApiError, Resource
from dra_driver.tracing import TRANSLATION_ANNOTATION
from tests.controller.fake_api import FakeApi, catch_up
from tests.controller.translation.samples import MIXED, admit, job, pod, pod_template

GRACE = timedelta(minutes=10)
JOB_PATH = Resource("batch/v1", "jobs").path("team", "train")
ASKS = {"gpu-fraction": "0.25"}
POD, JOB = admit(pod(ASKS), MIXED), admit(job(pod_template(ASKS)), MIXED)
(TEMPLATE,) = POD.templates
PATH = CLAIM_TEMPLATES.path("team", TEMPLATE.name)


class Api(FakeApi):
    def __init__(self):
        super().__init__()
        self.on_list = lambda: None
        self.objects["/apis"] = {"groups": [{"name": "batch", "versions": [{"groupVersion": "batch/v1"}]}]}
        self.objects["/apis/batch/v1"] = {"resources": [{"name": "jobs"}]}

    def pages(self, path, labelSelector="", **selectors):
        (page,) = super().pages(path)
        if labelSelector:
            page["items"] = [
                each for each in page["items"] if GENERATED_LABEL in each["metadata"].get("labels", {})
            ]
        return [page]

    def items(self, path, **selectors):
        items = super().items(path)
        self.on_list()
        return items

    def patch(self, path, changes, content_type=None, **query):
        if content_type == APPLY_PATCH:
            return self.apply(path, changes)
        body = self.find(path) or {"metadata": {}}
        merged = body["metadata"].get("annotations", {}) | changes["metadata"]["annotations"]
        body["metadata"]["annotations"] = {key: value for key, value in merged.items() if value is not None}
        return self._write(path, changes["metadata"]["resourceVersion"], body)

    def apply(self, path, body):
        return self._write(path, None, body)


class World:
    def __init__(self):
        self.api, self.now = Api(), datetime(2030, 1, 1, tzinfo=UTC)
        self.store = TemplateStore(self.api)
        self.collector = Collector(self.api, self.store, GRACE, lambda: self.now)

    def ensure(self, **options):
        catch_up(self.store.watcher)
        self.store.ensure("team", TEMPLATE, **options)

    def tick(self, *waits):
        for wait in waits or [timedelta()]:
            self.now += wait
            catch_up(self.store.watcher)
            self.collector.tick()
        return self.api.find(PATH)


@pytest.fixture
def world():
    return World()


def test_a_template_is_made_once_and_never_by_a_dry_run(world):
    world.ensure(dry_run=True)
    assert world.api.writes == []
    world.ensure()
    world.ensure()
    assert world.api.writes == [PATH]
    assert world.api.find(PATH)["spec"] == {"spec": TEMPLATE.claim_spec}


def test_losing_the_race_to_make_it_is_no_failure(world):
    world.api.before_write = lambda: world.api.put(PATH, TEMPLATE.manifest({}))
    world.ensure()
    assert world.api.writes == []


def test_the_trace_is_on_the_claims_and_outside_the_name(world):
    with TracerProvider().get_tracer("test").start_as_current_span("translate") as span:
        world.ensure()
    traceparent = world.api.find(PATH)["spec"]["metadata"]["annotations"][TRANSLATION_ANNOTATION]
    assert f"{span.get_span_context().span_id:016x}" in traceparent
    world.ensure()
    assert world.api.writes == [PATH]


def test_a_name_does_not_depend_on_how_a_quantity_is_spelt():
    assert name_for({"memory": "1024Gi"}) == name_for({"memory": "1Ti"}) != name_for({"memory": "1Gi"})


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_users_template_of_our_name_is_used_only_if_equal_and_is_never_collected(world, dry_run):
    other = copy.deepcopy(TEMPLATE.manifest({}))
    other["spec"]["spec"]["devices"]["requests"][0]["firstAvailable"][0]["count"] = 2
    world.api.put(PATH, other)
    with pytest.raises(TranslationError, match="was not made by gpufrac"):
        world.ensure(dry_run=dry_run)
    world.api.put(PATH, TEMPLATE.manifest({}))
    world.ensure(dry_run=dry_run)
    assert world.tick(GRACE, GRACE, GRACE)
    assert world.api.writes == []


def test_our_label_does_not_vouch_for_a_template(world):
    world.api.put(PATH, {"metadata": {"labels": {GENERATED_LABEL: "true"}}, "spec": {"spec": {}}})
    world.ensure()
    assert world.api.find(PATH)["spec"]["spec"] == TEMPLATE.claim_spec


def test_a_template_that_the_api_server_strips_is_refused_and_removed(world):
    apply = world.api.apply
    world.api.apply = lambda path, body: apply(path, body | {"spec": {"spec": {"devices": {}}}})
    with pytest.raises(TranslationError, match="DRAConsumableCapacity"):
        world.ensure()
    assert world.api.find(PATH) is None


def test_it_is_collected_only_after_a_whole_grace_without_use(world):
    world.ensure()
    assert world.tick(timedelta(), GRACE / 2)
    world.ensure()
    assert world.tick(GRACE / 2, GRACE / 2)
    assert not world.tick(GRACE / 2)


def test_an_admission_during_the_last_sweep_saves_it(world):
    world.ensure()
    world.tick()
    world.api.on_list = world.ensure
    assert world.tick(GRACE)


def test_nothing_is_collected_while_its_users_cannot_be_listed(world):
    def fail():
        raise ApiError(403, "forbidden")

    world.ensure()
    world.tick()
    world.api.on_list = fail
    with pytest.raises(ApiError):
        world.tick(GRACE)
    assert world.api.find(PATH)


def test_a_job_holds_it_until_the_job_ends_and_so_does_the_keep_annotation(world):
    world.ensure()
    world.api.put(JOB_PATH, JOB.manifest)
    assert world.tick(GRACE, GRACE, GRACE)
    world.api.put(
        JOB_PATH, JOB.manifest | {"status": {"conditions": [{"type": "Complete", "status": "True"}]}}
    )
    assert not world.tick(GRACE, GRACE)

    world.api.put(
        PATH,
        TEMPLATE.manifest({"labels": {GENERATED_LABEL: "true"}, "annotations": {KEEP_ANNOTATION: "true"}}),
    )
    assert world.tick(GRACE, GRACE, GRACE)


def test_it_is_made_again_for_what_still_awaits_a_claim(world):
    # Deleted while no controller was running.
    world.api.put(JOB_PATH, JOB.manifest)
    assert world.tick()["spec"]["spec"] == TEMPLATE.claim_spec
    world.api.put(JOB_PATH, None)
    world.tick()

    served = POD.manifest | {"status": {"resourceClaimStatuses": [{"name": "fraction-app"}]}}
    world.api.put(PODS.path("team", "running"), served)
    world.api.put(PATH, None)
    assert not world.tick()
    # Admitted before the deletion, and stored after it.
    world.api.put(PODS.path("team", "late"), POD.manifest)
    assert world.tick(timedelta(seconds=5))
