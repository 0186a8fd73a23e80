"""A remembered answer must be the one that a full translation gives."""

import re
from types import SimpleNamespace

import jsonpatch
import pytest
from hypothesis import given
from hypothesis import strategies as st

from controller.serving.review import Review
from controller.translation.live.cache import Replicas
from controller.translation.live.placement import Placer
from controller.translation.live.webhooks import TranslationWebhook
from controller.translation.model import TranslationError
from controller.translation.packing import Packing, Placement, place
from controller.translation.rewriting import Taint
from controller.translation.translator import Settings
from tests.controller.translation.samples import MIXED, UNIFORM, admit, pod
from tests.controller.translation.test_properties import CONTAINERS, INIT, any_annotations, fleets

PACK = Packing(Placement.PACK)
HALF = {"gpu-fraction": "0.5"}


def replica(name, annotations=HALF, **spec):
    """As the webhook gets it, after the API server has added a token."""
    made = pod(annotations, CONTAINERS, INIT, volumes=[{"name": f"token-{name}"}], **spec)
    made["metadata"] |= {"name": name, "managedFields": [{"time": name}]}
    for container in made["spec"]["containers"] + made["spec"]["initContainers"]:
        container["volumeMounts"] = [{"name": f"token-{name}"}]
    return made


@given(
    any_annotations(), fleets, st.sampled_from(Placement), st.sampled_from(["default-scheduler", "volcano"])
)
def test_one_replicas_answer_is_the_full_translation_of_another(annotations, fleet, placement, scheduler):
    replicas, packing = Replicas(fleet, Settings()), Packing(placement)
    first, second = (replica(name, annotations, schedulerName=scheduler) for name in "ab")
    try:
        expected = place(admit(second, fleet), packing)
    except TranslationError as error:
        with pytest.raises(TranslationError, match=f"^{re.escape(str(error))}$"):
            replicas.answer(second, "team", packing)
        return
    answer = replicas.answer(first, "team", packing)
    assert replicas.answer(second, "team", packing) is answer
    assert jsonpatch.apply_patch(second, list(answer.patch)) == expected.manifest
    assert answer.warnings == expected.warnings
    assert answer.template_names == tuple(template.name for template in expected.templates)


class Cluster:
    def __init__(self):
        self.fleet, self.settings, self.templates, self.ensured = UNIFORM, Settings(), set(), 0
        fleet = SimpleNamespace(current=lambda: self.fleet)
        self._translator = TranslationWebhook(fleet, self, Placer(None, PACK), lambda: self.settings)

    def is_in_use(self, namespace, name):
        return (namespace, name) in self.templates

    def ensure(self, namespace, template, dry_run):
        self.ensured += 1
        self.templates.add((namespace, template.name))

    def create(self, manifest, namespace="team"):
        verdict = self._translator.review(Review(uid="1", namespace=namespace, object=manifest))
        spec = jsonpatch.apply_patch(manifest, list(verdict.patch))["spec"]
        assert self.is_in_use(namespace, spec["resourceClaims"][0]["resourceClaimTemplateName"])
        return spec


def test_a_replica_has_its_template_made_only_where_it_is_missing():
    cluster = Cluster()
    cluster.create(replica("a"))
    cluster.create(replica("b"))
    assert cluster.ensured == 1
    cluster.create(replica("c"), namespace="other")
    cluster.templates.clear()
    cluster.create(replica("d"))
    assert cluster.ensured == 3


def test_no_answer_outlasts_the_gpus_or_settings_that_it_was_for():
    cluster = Cluster()
    before = cluster.create(replica("a"))
    cluster.fleet = MIXED
    assert cluster.create(replica("a"))["resourceClaims"] != before["resourceClaims"]
    cluster.settings = Settings([Taint("dedicated")])
    assert [each["key"] for each in cluster.create(replica("a"))["tolerations"]] == ["dedicated"]


def test_a_large_pod_is_translated_without_being_remembered():
    large = replica("a", HALF | {"notes": "x" * 40_000})
    assert Replicas(UNIFORM, Settings()).answer(large, "team", PACK) is None
    assert Cluster().create(large)["resourceClaims"] == Cluster().create(replica("a"))["resourceClaims"]


@pytest.mark.parametrize(
    "damage",
    [
        {"metadata": None},
        {"spec": None},
        {"spec": {"containers": ["x"]}},
        {"spec": {"containers": {"name": "x"}}},
        {"spec": {"containers": CONTAINERS, "initContainers": "x"}},
    ],
)
def test_a_malformed_pod_is_left_to_the_full_translation(damage):
    assert Replicas(UNIFORM, Settings()).answer(replica("a") | damage, "team", PACK) is None
