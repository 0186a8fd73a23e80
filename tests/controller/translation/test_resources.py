"""GPU resource names in containers' limits: a policy's, HAMi's, and plain nvidia.com/gpu."""

import copy
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from controller.translation.claims.fleet import Fleet
from controller.translation.claims.near_misses import misplaced_in
from controller.translation.live.match_conditions import workload_conditions
from controller.translation.model import TranslationError
from controller.translation.requests import hami
from controller.translation.requests.resources import ResourceNames
from controller.translation.translator import Settings, recorded_templates, translate, translate_to_native
from controller.translation.workloads import sites_of
from controller.validation.rules import ClusterFacts, validate
from dra_driver import assets
from dra_driver.claim_specs import options_of
from dra_driver.names import Mode
from dra_driver.policy import Resource, resource_class_name
from tests.controller.translation.samples import (
    H100,
    QUEUE,
    granted,
    job,
    long,
    node,
    pod_from,
    pod_template,
    workload,
)
from tests.controller.translation.test_command import items, run

GPU, LIGHT, SINGLE = "nvidia.com/gpu", "nvidia.com/gpu-light", "nvidia.com/gpu.shared"
SERVED = {LIGHT: Resource(Mode.TIME_SLICING, False), SINGLE: Resource(Mode.SM_SHARING, True)}
EVERYTHING = ResourceNames(SERVED, hami=True, whole_gpus=True)
FLEET = Fleet([H100, node("light", 80000, slots=2, resource_name=LIGHT)])


def template(limits, annotations=(), **spec):
    made = pod_template(annotations, **spec)
    made["spec"]["containers"][0]["resources"] = {"limits": {"cpu": "1", **limits}, "requests": dict(limits)}
    return made


def asking(*args, **spec):
    return pod_from(template(*args, **spec), owned=False)


def admit(manifest, names=EVERYTHING, old=None, fleet=FLEET):
    return translate(manifest, fleet, Settings(names=names), old)


def requests(translated):
    (made,) = translated.templates
    asks = (options_of(request)[0] for request in made.claim_spec["devices"]["requests"])
    return [(ask["deviceClassName"], ask["count"]) for ask in asks]


def test_a_policys_resource_becomes_slots_of_its_class():
    translated = admit(asking({LIGHT: "2"}))
    assert requests(translated) == [(resource_class_name(LIGHT), 2)]
    assert translated.warnings == ()
    resources = translated.manifest["spec"]["containers"][0]["resources"]
    assert resources == {"limits": {"cpu": "1"}, "claims": [{"name": "fraction-app"}]}
    assert "needs 3 of nvidia.com/gpu-light" in admit(asking({LIGHT: "3"})).warnings[0]


def test_plain_gpus_are_whole_unless_the_policy_serves_that_name():
    assert requests(admit(asking({GPU: 2}))) == [("whole-device", 1)] * 2
    served = ResourceNames({GPU: SERVED[LIGHT]}, whole_gpus=True)
    assert requests(admit(asking({GPU: 2}), served)) == [(resource_class_name(GPU), 2)]


@pytest.mark.parametrize(
    ("limits", "names"),
    [
        ({GPU: "1"}, ResourceNames(SERVED, hami=True)),
        ({LIGHT: "1"}, ResourceNames(hami=True, whole_gpus=True)),
        ({GPU: "0", LIGHT: 0}, EVERYTHING),
        ({GPU: "1", hami.MEMORY: "3k"}, ResourceNames(whole_gpus=True)),
        ({GPU: "1", hami.CORES: "30"}, ResourceNames({GPU: SERVED[LIGHT]})),
    ],
)
def test_nothing_is_translated_without_its_own_opt_in(limits, names):
    translated = admit(asking(limits), names)
    assert (translated.manifest, translated.templates) == (asking(limits), ())
    assert any("--translate-hami" in each for each in translated.warnings) == hami.is_used_by(limits)


@pytest.mark.parametrize(
    ("limits", "expected", "warning"),
    [
        ({GPU: "2", hami.MEMORY: "3k"}, (3000, "time-slicing", 2, None), None),
        ({hami.PERCENTAGE: 25, hami.CORES: 0}, (20000, "time-slicing", 1, None), None),
        ({hami.MEMORY: "0", hami.PERCENTAGE: "25"}, (20000, "time-slicing", 1, None), None),
        ({hami.MEMORY: "4Ki", hami.PERCENTAGE: "25"}, (4096, "time-slicing", 1, None), "no effect beside"),
        ({hami.PERCENTAGE: "25", hami.CORES: "60"}, (20000, "sm-sharing", 1, 60), "reserves none"),
        ({GPU: "1", hami.CORES: "30"}, (80000, "sm-sharing", 1, 30), "reserves none"),
        ({hami.MEMORY: "1k", hami.PRIORITY: "0"}, (1000, "time-slicing", 1, None), "equal priority"),
    ],
)
def test_hamis_names(limits, expected, warning):
    translated = admit(asking(limits))
    got = granted(translated)["app"]
    assert (got["requestMiB"], got["mode"], got["devices"], got.get("percent")) == expected
    assert got["limitMiB"] == got["requestMiB"]
    assert [warning in each for each in translated.warnings] == ([True] if warning else [])


@pytest.mark.parametrize("name", hami.NAMES)
@pytest.mark.parametrize("zero", [0, "0"])
def test_a_zero_in_a_hami_name_counts_as_absent(name, zero):
    only_hami = Settings(names=ResourceNames(hami=True))
    for manifest in (asking({GPU: "1", name: zero}), asking({name: zero})):
        for translated in (
            translate(manifest, FLEET, only_hami),
            translate_to_native(manifest, FLEET, only_hami),
        ):
            assert (translated.manifest, translated.templates, translated.warnings) == (manifest, (), ())
    whole = admit(asking({GPU: "1", name: zero}), ResourceNames(whole_gpus=True))
    assert (requests(whole), whole.warnings) == ([("whole-device", 1)], ())


def test_what_hami_keeps_exclusive_is_a_whole_gpu():
    for limits in ({hami.PERCENTAGE: "100"}, {hami.CORES: "100"}, {hami.CORES: "100", hami.MEMORY: "1k"}):
        translated = admit(asking(limits))
        assert requests(translated) == [("whole-device", 1)]
        assert any("not limited" in each for each in translated.warnings) == (hami.MEMORY in limits)


@pytest.mark.parametrize(
    ("manifest", "reason"),
    [
        (asking({SINGLE: "2"}), "container app: nvidia.com/gpu.shared: '2' .*failRequestsGreaterThanOne"),
        (asking({LIGHT: "9"}), "slots from 1 to 8"),
        (asking({LIGHT: "500m"}), "whole number"),
        (asking({GPU: "-1"}), "not negative"),
        (asking({GPU: "33"}), "1 to 32"),
        (asking({LIGHT: "1", GPU: "1"}), "one kind of GPU"),
        (asking({LIGHT: "1", hami.MEMORY: "1k"}), "one kind of GPU"),
        (asking({hami.MEMORY: "4Gi"}), "MiB, with no unit"),
        (asking({hami.CORES: "101"}), "percentage from 0 to 100"),
        (asking({LIGHT: "1"}, {"gpu-memory": "1000"}), "cannot have both"),
        (asking({hami.MEMORY: "1k"}, {"nvidia.com/nouse-gputype": "T4"}), "cannot be honoured"),
        (job(template({SINGLE: 2})), "spec.template: .*failRequestsGreaterThanOne"),
    ],
)
def test_refusals(manifest, reason):
    with pytest.raises(TranslationError, match=reason):
        admit(manifest)


def test_what_only_hami_acts_on_is_warned_of():
    manifest = asking({hami.MEMORY: "1k"}, {"nvidia.com/numa-bind": "true"}, schedulerName="hami-scheduler")
    assert [each.split()[1] for each in admit(manifest).warnings] == [
        "nvidia.com/numa-bind",
        "hami-scheduler",
    ]
    none = admit(asking({GPU: "0", hami.MEMORY: "1k"}))
    assert none.manifest["spec"]["containers"][0]["resources"] == {"limits": {"cpu": "1"}}
    assert "asks for no GPU" in none.warnings[0]


def test_a_workload_keeps_its_names_for_kueue_and_a_pod_cannot_change_them():
    written = job(template({LIGHT: "1"}), labels=QUEUE)
    assert (admit(written).manifest, admit(written).templates) == (written, ())
    stored = admit(asking({LIGHT: "1"})).manifest
    with pytest.raises(TranslationError, match="cannot change"):
        admit(asking({LIGHT: "2"}), old=stored)
    assert admit(asking({LIGHT: "1"}), old=asking({LIGHT: "1"})).manifest == asking({LIGHT: "1"})


@pytest.mark.parametrize("idle", [{"gpu-fraction": ""}, {long("app", "compute.mode"): "sm-sharing"}])
@pytest.mark.parametrize("limits", [{GPU: "1"}, {LIGHT: "1"}, {hami.MEMORY: "1k"}])
def test_annotations_that_ask_for_nothing_give_a_workload_no_claim_beside_its_names(idle, limits):
    written = job(template(limits, idle), labels=QUEUE)
    translated = admit(written)
    assert (translated.manifest, translated.templates) == (written, ())
    assert admit(written, old=written).manifest == written
    assert admit(pod_from(written["spec"]["template"])).templates == admit(asking(limits)).templates


def test_a_workload_that_moves_from_annotations_to_names_loses_its_claim():
    stored = admit(workload("StatefulSet", template({}, {"gpu-memory": "1000"}), labels=QUEUE)).manifest
    changed = copy.deepcopy(stored)
    del changed["spec"]["template"]["metadata"]["annotations"]["gpu-memory"]
    changed["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"][hami.MEMORY] = "1k"
    after = admit(changed, old=stored).manifest["spec"]["template"]
    assert "resourceClaims" not in after["spec"]
    assert after["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "1", hami.MEMORY: "1k"}
    assert after["metadata"]["annotations"] == {}


def with_second(manifest, limits):
    spec = manifest["spec"].get("template", manifest)["spec"]
    spec["containers"].append({"name": "b", "image": "x", "resources": {"limits": limits}})
    return manifest


@pytest.mark.parametrize(
    ("written", "earlier", "later"),
    [
        (with_second(asking({hami.MEMORY: "1k"}), {GPU: "1"}), ResourceNames(hami=True), EVERYTHING),
        (with_second(asking({}, {"gpu-memory": "1000"}), {LIGHT: "1"}), ResourceNames(), EVERYTHING),
        (with_second(job(template({}, {"gpu-memory": "1000"})), {LIGHT: "1"}), ResourceNames(), EVERYTHING),
        (asking({GPU: "1"}, {"nvidia.com/use-gputype": "T4"}), ResourceNames(whole_gpus=True), EVERYTHING),
        (asking({GPU: "2"}), ResourceNames(whole_gpus=True), ResourceNames({GPU: SERVED[SINGLE]})),
    ],
)
def test_a_later_opt_in_changes_nothing_in_an_update(written, earlier, later):
    stored = admit(written, earlier).manifest
    relabelled = copy.deepcopy(stored)
    relabelled["metadata"]["labels"] = {"team": "vision"}
    assert admit(relabelled, later, old=stored).manifest == relabelled
    assert admit(written, later, old=stored).manifest == stored


amounts = st.sampled_from(
    ["0", "1", 2, " 8", "50", "100", "3k", "1e3", "1Gi", "1.5", "-1", "", None, "x", [1]]
)
any_limits = st.dictionaries(st.sampled_from([LIGHT, SINGLE, *sorted(hami.ALL_NAMES)]), amounts, max_size=3)
fleets = st.sampled_from([FLEET, Fleet([node("a", 80000, 44400, slots=8)], consumable_capacity=False)])


@given(any_limits, st.booleans(), st.booleans(), fleets)
def test_a_name_is_refused_left_alone_or_translated_for_good(limits, with_hami, whole_gpus, fleet):
    names, manifest = ResourceNames(SERVED, with_hami, whole_gpus), asking(limits)
    untouched = copy.deepcopy(manifest)
    try:
        once = admit(manifest, names, fleet=fleet)
    except TranslationError:
        return
    assert manifest == untouched
    left = once.manifest["spec"]["containers"][0]["resources"]["limits"]
    assert left.keys() == {"cpu", *limits} or once.templates or once.warnings
    assert all(left.get(name) in ("0", "", None) for name in SERVED)
    for made in once.templates:
        assert validate(made.claim_spec, ClusterFacts(gpus=list(fleet.nodes[0].gpus))).errors == ()

    # Again, applied over itself, copied after the opt-in has gone, and worked out from its record alone.
    assert admit(once.manifest, names, fleet=fleet).manifest == once.manifest
    assert admit(manifest, names, once.manifest, fleet).manifest == once.manifest
    assert admit(once.manifest, ResourceNames(), fleet=fleet).manifest == once.manifest
    assert recorded_templates(sites_of(once.manifest)[0]) == once.templates
    native = translate_to_native(manifest, fleet, Settings(names=names))
    assert (native.manifest["spec"], native.templates) == (once.manifest["spec"], once.templates)


def test_the_command_takes_the_same_opt_ins():
    examples = assets.folder("examples")
    text = "---\n".join(path.read_text() for path in sorted(examples.glob("migration/*.yaml")))
    flags = ["--policy", str(examples / "policies/device-plugin.yaml"), "--gpu-memory", "80000Mi"]
    translated = items(text, *flags, "--translate-hami", "--translate-whole-gpus")
    assert [each["kind"] for each in translated].count("ResourceClaimTemplate") == 5
    assert all("limits" not in json.dumps(each) for each in translated)
    assert len(items(text)) == 4
    assert "--translate-hami" in run(text).stderr


def test_resource_names_add_little_to_what_the_api_server_must_compile():
    # It compiles in quadratic time, and a test for each kind's templates took it past the request's timeout.
    plain, with_names = ("".join(workload_conditions(names).values()) for names in ((), EVERYTHING.triggers))
    assert 0 < len(with_names) - len(plain) < 1000


def test_the_kueue_page_maps_every_class_that_a_name_becomes():
    page = (Path(__file__).parents[3] / "docs/integrations/kueue.md").read_text()
    blocks = (yaml.safe_load(block.split("```")[0]) for block in page.split("```yaml")[1:])
    mappings = (each for block in blocks for each in block["resources"]["deviceClassMappings"])
    asks = ({GPU: 1}, {LIGHT: 1}, {hami.MEMORY: "1k"}, {hami.CORES: 30})
    assert {name for each in mappings for name in each["deviceClassNames"]} == {
        requests(admit(asking(limits)))[0][0] for limits in asks
    }


@pytest.mark.parametrize(
    ("device_class", "count", "warnings"),
    [
        ("fraction-time-slicing", 1, 1),
        ("fraction-sm-sharing-batch", "2", 1),
        ("fraction-sm-sharing", "0", 0),
        ("whole-device", 1, 0),
        ("gpu.nvidia.com", 1, 0),
    ],
)
def test_a_fraction_class_asked_for_as_a_resource_gets_a_warning(device_class, count, warnings):
    limits = {f"deviceclass.resource.kubernetes.io/{device_class}": count}
    spec = {"containers": [{"name": name, "resources": {"limits": limits}} for name in "ab"]}
    found = misplaced_in(sites_of({"kind": "Job", "spec": {"template": {"spec": spec}}}))
    assert ["books all of a GPU's memory" in each for each in found] == [True] * warnings


MIG_FLEET = Fleet([node("mig", 9984, 9984, offers=frozenset(), slots=1, profile="1g.10gb+me")])
WITH_MIG = Settings(names=ResourceNames(mig=True))


def test_a_mig_name_becomes_a_claim_for_that_profile_and_a_copy_of_the_pod_keeps_it():
    done = translate(pod_from(template({"nvidia.com/mig-1g.10gb.me": 2})), MIG_FLEET, WITH_MIG)
    [request] = done.templates[0].claim_spec["devices"]["requests"]
    assert (request["exactly"]["deviceClassName"], request["exactly"]["count"]) == ("mig-device", 2)
    assert request["exactly"]["selectors"][0]["cel"]["expression"].endswith('.profile == "1g.10gb+me"')
    assert done.warnings == ()
    assert translate(done.manifest, MIG_FLEET, Settings()).templates == done.templates


def test_a_mig_name_is_left_alone_unless_opted_in_and_a_policy_that_serves_it_comes_first():
    name = "nvidia.com/mig-3g.40gb"
    pod = pod_from(template({name: 1}))
    assert translate(pod, MIG_FLEET, Settings()).manifest == pod
    assert "needs 1 of nvidia.com/mig-3g.40gb, and no node" in translate(pod, MIG_FLEET, WITH_MIG).warnings[0]
    served = Settings(names=ResourceNames({name: SERVED[LIGHT]}, mig=True))
    assert resource_class_name(name) in str(translate(pod, MIG_FLEET, served).templates[0].claim_spec)
    shared = pod_from(template({f"{name}.shared": 1}))
    assert translate(shared, MIG_FLEET, WITH_MIG).manifest == shared
