"""What holds for any annotations on any mix of GPUs."""

import copy
from contextlib import suppress
from fractions import Fraction

from hypothesis import example, given, settings
from hypothesis import strategies as st

from controller.translation.claims.fleet import Fleet
from controller.translation.keys import is_fraction_key
from controller.translation.model import TranslationError
from controller.translation.translator import Settings, translate_to_native
from controller.validation.rules import ClusterFacts, validate
from tests.controller.translation.samples import admit, granted, job, long, node, pod, pod_from, pod_template

CONTAINERS, INIT = ["app", "ranker"], ["setup", "sidecar"]

gpu_sizes = st.lists(st.integers(40, 2000).map(lambda hundreds: hundreds * 100), min_size=1, max_size=12)
fleets = gpu_sizes.map(lambda sizes: Fleet([node("a", *sizes)]))
portions = st.decimals("0.001", "0.999999", places=6)
sizes = st.sampled_from(["1Gi", "1024Mi", "1000M", "0.5Gi", "40Gi", "1Ti", "1k"])
modes = st.sampled_from(["time-slicing", "SM-Sharing"])
own_keys = {
    long(name, field): values
    for name in CONTAINERS + INIT
    for field, values in (("memory.request", sizes), ("memory.limit", sizes), ("compute.mode", modes))
}
short_keys = {
    "gpu-fraction": portions.map(str),
    "gpu-fraction.limit": portions.map(str),
    "gpu-memory": st.integers(1, 99999).map(str),
    "gpu-memory.limit": sizes,
    "gpu-fraction-num-devices": st.integers(1, 32).map(str),
    "gpu-fraction-container-name": st.sampled_from(CONTAINERS + INIT),
    "kai.scheduler/container.app.gpu-memory.portion.limit": portions.map(str),
    "fractions.dra.internal/compute-percent": st.integers(1, 100).map(str),
}


@st.composite
def any_annotations(draw):
    known = short_keys | own_keys
    chosen = draw(st.lists(st.sampled_from(list(known)), min_size=1, max_size=4))
    noise = st.text('0123456789.eE+-GiMkm% \n"²', max_size=8)
    return {key: draw(noise if draw(st.integers(0, 9)) == 9 else known[key]) for key in chosen}


@st.composite
def valid_annotations(draw):
    annotations = {"gpu-fraction-num-devices": str(draw(st.integers(1, 4)))}
    request, limit = sorted(draw(st.tuples(portions, portions)))
    annotations |= {"gpu-fraction": str(request), "gpu-fraction.limit": str(limit)}
    annotations |= {"gpu-fraction-container-name": "app", long("app", "compute.mode"): draw(modes)}
    for name in draw(st.lists(st.sampled_from(["ranker", *INIT]), unique=True)):
        annotations[long(name, "memory.request")] = f"{draw(st.integers(1, 3))}Gi"
    return annotations


@given(valid_annotations(), fleets, fleets)
def test_translation_is_idempotent_and_leaves_its_input_alone(annotations, fleet, later):
    manifest = pod(annotations, CONTAINERS, INIT)
    untouched = copy.deepcopy(manifest)
    once = admit(manifest, fleet)
    assert manifest == untouched
    assert admit(once.manifest, fleet) == once
    assert not any(map(is_fraction_key, once.manifest["metadata"]["annotations"]))

    written = job(pod_template(annotations, CONTAINERS, INIT))
    stored = admit(written, fleet).manifest
    assert admit(stored, fleet).manifest == admit(written, later, old=stored).manifest == stored
    assert admit(pod_from(stored["spec"]["template"]), fleet).manifest["spec"] == once.manifest["spec"]

    native = translate_to_native(stored, fleet, Settings()).manifest
    assert translate_to_native(native, later, Settings()).manifest == admit(native, later).manifest == native


@given(valid_annotations(), gpu_sizes, gpu_sizes)
def test_no_container_gets_more_than_it_asked_on_any_gpu_known_or_not(annotations, known, unknown):
    translated = admit(pod(annotations, CONTAINERS, INIT), Fleet([node("a", *known)]))
    request, limit = Fraction(annotations["gpu-fraction"]), Fraction(annotations["gpu-fraction.limit"])
    for size in known + unknown:
        containers = granted(translated, size)
        if (got := containers.pop("app")) is None:
            assert size not in known
            continue
        assert got["requestMiB"] <= request * size
        assert got["requestMiB"] <= got["limitMiB"] <= limit * size
        assert got.get("percent", 0) <= max(1, limit * 100)
        if len(set(known)) <= 8:
            assert got["requestMiB"] > request * size / Fraction("1.02") - 1
        assert {name: f"{each['limitMiB'] // 1024}Gi" for name, each in containers.items()} == {
            key.split(".")[2]: value for key, value in annotations.items() if key.endswith(".request")
        }


@settings(max_examples=250)
@given(any_annotations() | valid_annotations(), fleets)
@example({"gpu-fraction": "0." + "3" * 60, "gpu-fraction.limit": "." + "9" * 63}, Fleet([node("a", 80000)]))
def test_it_refuses_or_yields_claims_that_our_own_validation_accepts(annotations, fleet):
    facts = ClusterFacts(gpus=list(fleet.nodes[0].gpus))
    templates = ()
    with suppress(TranslationError):
        templates = admit(pod(annotations, CONTAINERS, INIT), fleet).templates
    for template in templates:
        assert validate(template.claim_spec, facts).errors == ()
        requests = template.claim_spec["devices"]["requests"]
        assert len(requests) <= 32
        assert all(len(request.get("firstAvailable", [])) <= 8 for request in requests)
