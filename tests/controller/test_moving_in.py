"""No request for a GPU changes its meaning in silence: the findings of `translate` and of admission."""

import json
import re
import string
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from controller.advice.findings import findings_for
from controller.advice.webhook import foreseen
from controller.translation import keys
from controller.translation.claims.fleet import Fleet
from controller.translation.claims.near_misses import namespace_keys
from controller.translation.model import TranslationError
from controller.translation.requests import hami
from controller.translation.requests.resources import ResourceNames
from controller.translation.translator import recorded_templates
from controller.translation.workloads import sites_of
from controller.validation.rules import ClusterFacts, validate
from dra_driver.charges import BUDGET_ANNOTATION, GUARANTEE_ANNOTATION
from dra_driver.errors import GpufracError
from tests.cluster.harness import claim_template
from tests.controller.translation.samples import H100, QUEUE, granted, job, long, pod, pod_template, workload
from tests.controller.translation.test_command import items, run
from tests.controller.translation.test_resources import EVERYTHING, GPU, LIGHT, admit, asking, template

INPUTS = Path(__file__).parents[1] / "fixtures/moving-in"
OPTIONS = ("--gpu-memory", "80000Mi", "--translate-hami", "--translate-whole-gpus")
TEN_SLOTS = ("--policy", str(INPUTS / "ten-slots-policy.yaml"))
SMALL = {"gpu-memory": "6000"}
LEFT = "left for the controller"


def text_of(name):
    return (INPUTS / f"{name}.yaml").read_text()


def said(*manifests, options=OPTIONS):
    return run("\n".join(map(json.dumps, manifests)), *options).stderr.splitlines()


def at_admission(manifest, names=EVERYTHING, offered=()):
    """The mutating webhook's warnings, and then those about the object that it made."""
    translated = admit(manifest, names)
    found = findings_for(translated.manifest, names, lambda entry: None, lambda name: (), offered)
    return list(dict.fromkeys([*translated.warnings, *foreseen(translated.manifest, names), *found]))


def assert_says(lines, *parts):
    assert len(lines) == len(parts), lines
    for line, part in zip(lines, parts, strict=True):
        assert re.search(part, line), line


def custom(api_version, kind, **spec):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": "x"}, "spec": spec}


def with_container(annotations=SMALL, *, spec=(), **fields):
    made = pod(annotations, **dict(spec))
    made["spec"]["containers"][0] |= fields
    return made


def env(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


WARNED = {
    "vllm-small-part": ["--gpu-memory-utilization 0.2 is relative to its fraction"],
    "hami-names-as-annotations": [
        f"{name} has no effect .* resources.limits" for name in ("gpumem", "gpucores")
    ],
    "tiny-share": ["12Mi may not hold a CUDA context"],
    "other-names": [
        f"keeps \\S*{name}, which is not translated"
        for name in ("vgpu-number", "vgpu-memory", "gpu-mem", "gpu.shared", "mig-1g.10gb")
    ],
    "quota": [f"{name} in spec.hard stops counting .*memory-budget" for name in ("gpu", "gpumem")],
    "kai-environment": [f"reads {name}.* as 0.25" for name in ("GPU_PORTION", "RUNAI_NUM_OF_GPUS")],
    "privileged": ["securityContext.privileged"],
}


@pytest.mark.parametrize("name", WARNED)
def test_translate_and_admission_warn_alike_and_strict_fails(name):
    result = run(text_of(name), *OPTIONS)
    assert result.exit_code == 0
    assert_says(result.stderr.splitlines(), *WARNED[name])
    names = ResourceNames(hami=True, whole_gpus=True)
    admitted = [each for one in yaml.safe_load_all(text_of(name)) for each in at_admission(one, names)]
    assert_says(admitted, *WARNED[name])
    strict = run(text_of(name), *OPTIONS, "--strict")
    assert (strict.exit_code, strict.stdout) == (1, "")


def test_a_repeated_key_is_read_as_kubectl_reads_it():
    text = text_of("helm-repeated-label")
    (service,) = items(text, "--strict")
    assert service["metadata"]["labels"] == {"app.kubernetes.io/name": "captioner"}
    differing = run(text.replace("captioner\nspec", "last\nspec"))
    assert yaml.safe_load(differing.stdout)["metadata"]["labels"] == {"app.kubernetes.io/name": "last"}
    assert_says(differing.stderr.splitlines(), "<stdin>:7: .* also set on line 6.*later value counts")


def test_the_items_of_the_apis_own_list_need_no_kind():
    listing = {"apiVersion": "v1", "kind": "PodList", "items": [pod_template(SMALL)]}
    assert [each["kind"] for each in items(json.dumps(listing))] == ["ResourceClaimTemplate", "Pod"]


@pytest.mark.parametrize("size", ["300", "41000", "6000"])
def test_an_annotation_gets_the_warnings_of_the_claim_that_it_stands_for(size):
    by_hand = claim_template("t", f"{size}Mi")
    expected = validate(by_hand["spec"]["spec"], ClusterFacts(gpus=list(H100.gpus))).warnings
    texts = [re.escape(each.partition(": ")[2]) for each in expected]
    assert bool(texts) == (size != "6000")
    annotated = pod_template({"gpu-memory": size})
    for manifest in (pod({"gpu-memory": size}), job(annotated), workload("Deployment", annotated)):
        assert_says(at_admission(manifest), *texts)
        assert_says(said(manifest), *texts)
    assert_says(said(by_hand), *texts)


def test_a_hand_written_claim_in_a_file_is_checked_with_its_pod():
    server = with_container(
        {},
        spec={"resourceClaims": [{"name": "g", "resourceClaimTemplateName": "t"}]},
        resources={"claims": [{"name": "g"}]},
        args=["--gpu-memory-utilization=0.2"],
        securityContext={"privileged": True},
    )
    assert_says(said(claim_template("t", "20Gi"), server), "only 4Gi and books 20Gi", "privileged")
    assert_says(said(claim_template("t", "20Gi", device_class="nic.example.com"), server))
    assert_says(said(claim_template("t", device_class="gpu.nvidia.com")), "NVIDIA's DRA driver")
    assert_says(said(claim_template("t", "20Gi", memoryLimit="1Gi")), "^Error: .*below the request")


def test_hamis_renamed_count_is_refused_until_it_is_named():
    text = text_of("hami-renamed-count")
    refused = run(text, *OPTIONS)
    assert (refused.exit_code, refused.stdout) == (1, "")
    assert "--hami-resource count=nvidia.com/vgpu" in refused.stderr
    made, translated = items(text, "--strict", "--hami-resource", "count=nvidia.com/vgpu")
    assert [each["exactly"]["capacity"] for each in made["spec"]["spec"]["devices"]["requests"]] == [
        {"requests": {"memory": "6000Mi"}}
    ] * 2
    assert translated["spec"]["containers"][0]["resources"] == {"claims": [{"name": "fraction-app"}]}


def test_renamed_resources_keep_their_meaning_once_the_option_has_gone():
    roles = ["count=volcano.sh/vgpu-number", " Memory = volcano.sh/vgpu-memory", f"cores={hami.CORES}"]
    names = ResourceNames.of_options({}, False, False, roles)
    written = asking({"volcano.sh/vgpu-number": 2, "volcano.sh/vgpu-memory": "3k"})
    once = admit(written, names)
    assert granted(once)["app"] == {
        "requestMiB": 3000,
        "limitMiB": 3000,
        "mode": "time-slicing",
        "devices": 2,
    }
    assert admit(once.manifest, ResourceNames()).manifest == once.manifest
    written["metadata"] = once.manifest["metadata"]
    assert admit(written, ResourceNames(), old=once.manifest).manifest == once.manifest
    assert recorded_templates(sites_of(once.manifest)[0]) == once.templates
    with pytest.raises(TranslationError, match="sets the same thing"):
        admit(asking({"volcano.sh/vgpu-number": 2, GPU: 1}), names)
    for bad in (["count"], ["size=a.io/b"], ["count=a.io/b", "cores=a.io/b"], [f"count={hami.MEMORY}"]):
        with pytest.raises(GpufracError, match="--hami-resource"):
            hami.parse_renamed(bad)


@pytest.mark.parametrize(
    ("limits", "says"),
    [
        ({GPU: 1, "nvidia.com/vgpumem": 6000}, ["^Error.*memory=nvidia.com/vgpumem"]),
        ({GPU: 1, "gpu.intel.com/i915": 1}, ["only NVIDIA's GPUs"]),
        ({"amd.com/gpu": 1}, ["only NVIDIA's GPUs"]),
        ({"nvidia.com/A100": 1}, ["resourceName in the --policy"]),
        ({"tencent.com/vcuda-core": 50}, ["not translated"]),
        ({"nvida.com/gpu": 1}, ["did you mean nvidia.com/gpu"]),
        ({"gpu-memory": 6000}, ["is a pod annotation"]),
        ({GPU: 1, "nvidia.com/hostdev": 1, "nvidia.com/sriov_rdma": 1, "rdma/ib": 1}, []),
        ({"amd.com/gpu": 0}, []),
    ],
)
def test_a_name_that_is_not_translated_is_named(limits, says):
    assert_says(said(asking(limits)), *says)


def test_a_plain_gpu_is_warned_of_unless_a_node_still_offers_it():
    assert_says(said(asking({GPU: 1}), options=()), "--translate-whole-gpus")
    assert_says(at_admission(asking({GPU: 1}), ResourceNames()), "--translate-whole-gpus")
    assert_says(at_admission(asking({GPU: 1}), ResourceNames(), offered=[GPU]))
    assert_says(said(with_container({}, resources={GPU: 1})), "move it to resources.limits")
    chooser = asking({GPU: 1}, {"nvidia.com/use-gputype": "T4"})
    assert_says(said(chooser, options=["--translate-whole-gpus"]), "use-gputype: 'T4' has no effect")


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("gpu-fracton", "gpu-fraction"),
        ("gpu-memroy", "gpu-memory"),
        ("gpu-mem", "gpu-memory"),
        ("gpu_fraction_num_device", "gpu-fraction-num-devices"),
        ("run.ai/gpu-fraction", "gpu-fraction"),
        ("nvidia.com/gpu-memory.request", long("<name>", "memory.request")),
        ("nvidia.com/gpu-compute.mode", long("<name>", "compute.mode")),
        ("nvidia.com/containers.app.gpu-memory.request", long("app", "memory.request")),
        ("nvdia.com/container.my-gpu-app.gpu_memory.limit", long("my-gpu-app", "memory.limit")),
        ("fractions.dra.internal/compute-precent", keys.COMPUTE_PERCENT),
        ("fractions.dra.internal/idle-timout", "fractions.dra.internal/idle-timeout"),
        *((key, None) for key in ("idle-timeout", "fractions.dra.internal/idle-timeout")),
        *((key, None) for key in ("gpu", "gpu-model", "gpu-type", "cpu-memory", "memory", "gpu-manager")),
        *((key, None) for key in ("nvidia.com/gpu.product", "example.com/gpu-fraction", keys.RECORD)),
    ],
)
def test_a_near_miss_is_told_the_key_that_was_meant(key, meant):
    assert keys.meant_key(key) == meant
    expected = [f"Did you mean {re.escape(meant)}"] if meant else []
    assert_says(said(pod({key: "1"})) if key != keys.RECORD else [], *expected)


def slips_of(word):
    """Each but those that move its slash."""
    for at in (at for at in range(len(word)) if "/" not in word[at : at + 2]):
        yield word[:at] + word[at + 1 :]
        yield word[:at] + word[at + 1 : at + 2] + word[at] + word[at + 2 :]
        for letter in string.ascii_lowercase[::5]:
            yield from (word[:at] + letter + word[at + skipped :] for skipped in (0, 1))


@pytest.mark.parametrize("key", [*keys.POD_KEYS, long("app", "memory.request"), long("app", "compute.mode")])
def test_no_slip_of_one_letter_goes_unnoticed(key):
    unnoticed = {slip for slip in slips_of(key) if not (keys.is_fraction_key(slip) or keys.meant_key(slip))}
    assert unnoticed == set()


@pytest.mark.parametrize("key", [BUDGET_ANNOTATION, GUARANTEE_ANNOTATION])
def test_a_near_miss_on_a_namespace(key):
    def namespace(field, name):
        return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "a", field: {name: "80Gi"}}}

    bare = key.partition("/")[2]
    for slip in {*slips_of(key), *slips_of(bare), bare} - {key}:
        assert_says(
            list(namespace_keys(namespace("annotations", slip))), f"did you mean the annotation {key}"
        )
    assert_says(said(namespace("labels", key)), "no effect in metadata.labels")
    assert_says(said(namespace("annotations", key)))
    assert_says(said(namespace("annotations", "budget-owner")))
    assert_says(said(pod({key: "80Gi"})), "move it to the Namespace")


def ray(**group):
    cluster = yaml.safe_load(text_of("ray-scale-from-zero"))
    cluster["spec"]["workerGroupSpecs"][0] |= group
    return cluster


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        ({}, {"rayStartParams": {"num-gpus": "1"}}),
        ({"rayStartParams": None}, {"rayStartParams": {"num-gpus": "1"}}),
        ({"rayStartParams": {"num-gpus": "4"}}, {"rayStartParams": {"num-gpus": "4"}}),
        ({"resources": {"CPU": "2"}}, {"resources": {"CPU": "2", "GPU": "1"}, "rayStartParams": {}}),
        ({"template": template({GPU: 2, hami.MEMORY: 6000})}, {"rayStartParams": {"num-gpus": "2"}}),
    ],
)
def test_ray_is_told_the_count_that_it_read_from_the_limit(group, expected):
    _, cluster = items(json.dumps(ray(**group)), *OPTIONS, "--strict")
    assert expected.items() <= cluster["spec"]["workerGroupSpecs"][0].items()
    assert "rayStartParams" not in cluster["spec"]["headGroupSpec"]


def test_rays_autoscaler_needs_a_count_for_an_annotation_too():
    assert_says(said(ray(template=pod_template(SMALL))), "set num-gpus")


def test_each_request_outside_a_template_gets_what_its_pod_would():
    result = run(text_of("names-outside-templates"), *OPTIONS)
    assert (result.exit_code, result.stdout) == (1, "")
    refusals = ["gpumem: '6Gi' must be a number of MiB", "use-gputype: 'L40S' cannot be honoured"]
    assert_says(result.stderr.splitlines(), f"TrainJob .*resourcesPerNode .*{LEFT}", *refusals)
    admitted = [at_admission(each) for each in yaml.safe_load_all(text_of("names-outside-templates"))]
    assert_says([line for each in admitted for line in each], *(f"will be refused.*{r}" for r in refusals))


ASKS = {"resources": {"limits": {GPU: 1}}}
UNNAMED = {"metadata": {"annotations": SMALL}, "spec": {"containers": [{"image": "x"}]}}
RUNTIME = {"spec": {"replicatedJobs": [{"template": {"spec": {"template": template({GPU: 2})}}}]}}
KSERVE, ARGO = "serving.kserve.io/v1beta1", "argoproj.io/v1alpha1"


@pytest.mark.parametrize(
    ("manifest", "says"),
    [
        (yaml.safe_load(text_of("knative-service")), [f"Knative.*{LEFT}"]),
        (custom("serving.knative.dev/v1", "Configuration", template=UNNAMED), [f"Knative.*{LEFT}"]),
        (custom("trainer.kubeflow.org/v1alpha1", "TrainingRuntime", template=RUNTIME), ["Trainer"]),
        (custom("example.com/v1", "ClusterThing", template=template({GPU: 1})), ["no namespace"]),
        (custom(KSERVE, "ServingRuntime", containers=[ASKS]), [LEFT]),
        (custom(KSERVE, "InferenceService", predictor={"model": ASKS}), ["spec.predictor.model.resources"]),
        (
            custom(KSERVE, "InferenceService", predictor={"model": {"args": ["--gpu-memory-utilization=.2"]}})
            | {"metadata": {"annotations": {long("kserve-container", "memory.request"): "300Mi"}}},
            [f"in metadata.annotations .*{LEFT}", "CUDA context", "relative to its fraction"],
        ),
        (
            custom(KSERVE, "InferenceService", predictor={"annotations": {"gpu-fracton": "0.5"}}),
            ["gpu-fracton in spec.predictor.annotations"],
        ),
        (custom(ARGO, "Workflow", podMetadata={"annotations": SMALL}, templates=[{"script": {}}]), [LEFT]),
        (custom(ARGO, "Workflow", podSpecPatch=json.dumps({"containers": [ASKS]})), ["spec.podSpecPatch"]),
        (
            custom(ARGO, "Workflow", podSpecPatch=f"limits:\n  {GPU}: '{{{{inputs.parameters.n}}}}'"),
            [LEFT, "from a parameter"],
        ),
        (custom("a.io/v1", "HelmRelease", profiles=[{"extra_resource_limits": {GPU: "1"}}]), [LEFT]),
        (custom("a.io/v1", "SparkApplication", executor={"gpu": {"name": GPU, "quantity": 1}}), [LEFT]),
        (
            custom("a.io/v1", "HelmRelease", values={"resources": {"limits": {"amd.com/gpu": 1}}}),
            ["only NVIDIA"],
        ),
        (custom(ARGO, "Workflow", templates=[{"container": {"resources": {"limits": {"cpu": 1}}}}]), []),
    ],
)
def test_an_operators_object_is_left_as_it_is_and_that_is_said(manifest, says):
    assert items(json.dumps(manifest), *OPTIONS) == [manifest]
    assert_says(said(manifest), *says)


def test_what_else_reads_a_rewritten_template_is_named():
    assert_says(said(custom("example.com/v1", "Thing", template=pod_template(SMALL))), "refuse or drop")
    assert_says(said(job(template({GPU: 1}), labels=QUEUE)), "deviceClassMappings")


@pytest.mark.parametrize(
    ("manifest", "says"),
    [
        (
            custom("v1", "LimitRange", limits=[{"max": {GPU: 1, "cpu": 1}}]),
            ["limits\\[0\\].max does not bound"],
        ),
        (
            custom("scheduling.run.ai/v2", "Queue", resources={"gpu": {"quota": 2, "limit": -1}}),
            ["gpu.quota"],
        ),
        (custom("scheduling.volcano.sh/v1beta1", "Queue", capability={GPU: 8}), ["memory.deviceclass"]),
        (custom("kueue.x-k8s.io/v1", "ClusterQueue", resourceGroups=[{"coveredResources": [GPU]}]), ["Jobs"]),
        (custom("v1", "ResourceQuota", hard={"requests.amd.com/gpu": 1, "cpu": 1}), []),
    ],
)
def test_every_kind_of_quota(manifest, says):
    assert_says(said(manifest), *says)


def mounting(path):
    volumes = {"volumes": [{"name": "host", "hostPath": {"path": path}}]}
    return with_container(spec=volumes, volumeMounts=[{"name": "host", "mountPath": "/x"}])


def with_sidecar(**fields):
    made = pod(SMALL, ("app", "side"))
    made["spec"]["containers"][1] |= fields
    return made


DOWNWARD = {"name": "MIB", "valueFrom": {"fieldRef": {"fieldPath": "metadata.annotations['gpu-memory']"}}}


@pytest.mark.parametrize(
    ("manifest", "says"),
    [
        (with_sidecar(securityContext={"privileged": True}), "container side: securityContext.privileged"),
        (with_container({}, securityContext={"privileged": True}), None),
        (with_container(securityContext={"capabilities": {"add": ["SYS_ADMIN"]}}), "SYS_ADMIN"),
        (mounting("/dev/"), "devices of every GPU"),
        (mounting("/dev/nvidia1"), "devices of every GPU"),
        (mounting("/tmp/nvidia-mps"), "MPS daemon"),
        (mounting("/dev/shm"), None),
        (with_container({}, env=env(NVIDIA_VISIBLE_DEVICES="all")), "no claim and no limit"),
        (with_sidecar(env=env(NVIDIA_VISIBLE_DEVICES="0,1")), "side: .*no claim and no limit"),
        (with_container(env=env(NVIDIA_VISIBLE_DEVICES="all")), "has no effect"),
        (with_container({}, env=env(NVIDIA_VISIBLE_DEVICES="void")), None),
        (pod({}, runtimeClassName="nvidia"), "runtimeClassName: nvidia may give it GPUs"),
        (pod(SMALL, runtimeClassName="nvidia"), None),
        (pod({}, volumes=[{"name": "v", "hostPath": {"path": "/dev/nvidia0"}}]), "no claim and no limit"),
        (pod({"cdi.k8s.io/gpu": "nvidia.com/gpu=all"}), "annotation cdi.k8s.io/gpu may give"),
        (with_container(volumeMounts=[{"mountPath": "/var/run/nvidia-container-devices/all"}]), "the mount"),
        (with_container(env=env(GGML_CUDA_ENABLE_UNIFIED_MEMORY="1")), "managed memory"),
        (with_container(env=env(TF_FORCE_UNIFIED_MEMORY="0")), None),
        (with_container(args=["--optim", "paged_adamw_8bit"]), "paged_adamw_8bit uses managed memory"),
        (with_container(env=env(CUDA_MPS_PIPE_DIRECTORY="/x")), "MPS by hand"),
        (with_container(env=env(CUDA_DISABLE_CONTROL="true")), "HAMi's library"),
        (with_container(args=["--mib=$(CUDA_DEVICE_MEMORY_LIMIT_0)"]), "only HAMi sets"),
        (with_container(env=env(PART="$(GPU_PORTION)")), "only KAI sets"),
        (with_container(env=env(GPU_PORTION="0.1"), args=["$(GPU_PORTION)"]), None),
        (with_container(args=["CUDA_VISIBLE_DEVICES=${NVIDIA_VISIBLE_DEVICES} run"]), "`void`"),
        (with_container(env=[DOWNWARD]), "MIB will be empty"),
        (pod(SMALL, nodeSelector={"pool": "h100", "nvidia.com/gpu.product": "T4-SHARED"}), "T4-SHARED"),
        (
            with_container(
                {},
                spec={"nodeSelector": {"cloud.google.com/gke-gpu-sharing-strategy": "time-sharing"}},
                resources={"limits": {GPU: 1}},
            ),
            "gke-gpu-sharing-strategy, which follows",
        ),
    ],
)
def test_ways_around_the_limit_and_what_the_old_system_gave(manifest, says):
    for lines in (said(manifest), at_admission(manifest)):
        assert_says([each for each in lines if "no node that" not in each], *filter(None, [says]))


def test_a_server_that_left_room_for_its_neighbours_in_slots():
    server = asking({LIGHT: 1})
    server["spec"]["containers"][0]["args"] = ["--gpu-memory-utilization=0.22"]
    assert_says(at_admission(server), "relative to its slots")


def test_slots_prefer_distinct_gpus():
    made, _ = items(text_of("two-slots"), *OPTIONS, *TEN_SLOTS, "--strict")
    devices = made["spec"]["spec"]["devices"]
    choices = devices["requests"][0]["firstAvailable"]
    assert [(each["name"], each["count"]) for each in choices] == [("apart", 2), ("any", 2)]
    assert devices["constraints"] == [
        {"requests": ["gpu/apart"], "matchAttribute": "fractions.dra.internal/slotNumber"}
    ]
    assert "from 1 to 8" in run(text_of("ten-slots"), *OPTIONS, *TEN_SLOTS).stderr


@pytest.mark.parametrize(
    ("manifest", "fleet", "why"),
    [
        (asking({LIGHT: 7}), Fleet(), "more than 6"),
        (asking({LIGHT: 2}), Fleet(plain_claims=True), "--plain-claims"),
        (asking({LIGHT: 2}, schedulerName="volcano"), Fleet(), "Volcano"),
        (asking({LIGHT: 2}) | {"metadata": {"labels": QUEUE}}, Fleet(), "Kueue"),
    ],
)
def test_slots_that_cannot_prefer_that_say_so(manifest, fleet, why):
    translated = admit(manifest, fleet=fleet)
    assert_says(translated.warnings, f"may all be on one GPU, because .*{why}")
    assert "firstAvailable" not in json.dumps(translated.templates[0].claim_spec)
    assert recorded_templates(sites_of(translated.manifest)[0]) == translated.templates


FIELDS = st.sampled_from(
    [
        *("spec", "template", "containers", "container", "name", "metadata", "annotations", "resources"),
        *("limits", "claims", "resourceClaims", "env", "args", "volumes", "podSpecPatch", "quantity", "hard"),
        *("devices", "requests", "labels", "gpu-memory", "gpu-fracton", GPU, hami.MEMORY, keys.CONTAINER),
    ]
)
JUNK = st.recursive(
    st.sampled_from([None, 1, "1", "6000", GPU, True, ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(FIELDS, inner, max_size=3),
    max_leaves=8,
)
WHOLE_OBJECTS = [
    *(
        each
        for path in sorted(INPUTS.iterdir())
        for each in yaml.safe_load_all(path.read_text())
        if "kind" in each
    ),
    claim_template("t", "1Gi"),
    mounting("/dev"),
]


def places_in(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        yield from places_in(item) if isinstance(item, dict | list) else ()


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from(WHOLE_OBJECTS), st.data(), JUNK)
def test_junk_anywhere_in_an_object_gets_an_answer_and_no_crash(whole, data, junk):
    manifest = json.loads(json.dumps(whole))
    holder, key = data.draw(st.sampled_from(list(places_in(manifest))))
    holder[key] = junk
    result = run(json.dumps(manifest), *OPTIONS)
    assert (result.exit_code, bool(result.stdout)) == (0, True) or "Error: " in result.stderr
